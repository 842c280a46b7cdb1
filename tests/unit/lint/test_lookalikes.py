"""Sound projects that look like a fault, each beside the twin that has the fault."""

import json

import pytest

from ds_guard.lint.rules.examples import adamw, config, scheduler, trainer, zero
from tests.support.linting import project_fixture, report_fixture  # noqa: F401

TRAINS = """\
from transformers import HfArgumentParser, Trainer, TrainingArguments
(args,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
Trainer(args=args).train()
"""
PLAIN = "import deepspeed, json\nconfig = json.load(file)\ndeepspeed.initialize(model=model, config=config)\n"
NO_DEEPSPEED = "import torch\n"
TRAINER_LAUNCH = "torchrun --nproc_per_node 2 train.py --deepspeed ds.json --output_dir out "
PLAIN_LAUNCH = "deepspeed %s train.py --deepspeed_config ds.json"
FROM_GIT = "git+https://example.com/fork/DeepSpeed.git"
OFFICIAL = "git+https://github.com/deepspeedai/DeepSpeed.git"
OFFLOADS = zero(2, offload_optimizer={"device": "cpu"}) | {"train_micro_batch_size_per_gpu": "auto"}
ACCELERATE = "distributed_type: DEEPSPEED\ndeepspeed_config:\n  zero_stage: %d\n  %s\n"
OTHER_BACKEND = "distributed_type: MULTI_GPU\ndeepspeed_config:\n  zero_stage: 2\n"
WITH_AMP = config(amp={"enabled": False})
SWIFT = "CUDA_VISIBLE_DEVICES=0,1,2,3 %s swift rlhf --model a/b --deepspeed zero2 "
TWICE = '{"train_batch_size": %s, "train_batch_size": 8, "zero_optimization": {"stage": 1}}'
ERROR, WARNING, ADVICE = ["error"], ["warning"], ["advice"]


def optimizer_with(**keys):
    return config(optimizer={"type": "AdamW", **keys})


CASES = {
    "no code starts DeepSpeed": (
        "strict-json",
        {"ds.json": '{"train_batch_size": 8, "zero_optimization": {"stage": 1},}'},
        ({"train.py": NO_DEEPSPEED}, ADVICE),
        ({"train.py": TRAINS}, WARNING),
    ),
    "a copy of TRL is not the project's front end": (
        "offload-needs-cpu-optimizer",
        {"ds.json": zero(2, offload_optimizer={"device": "cpu"}), "train.py": TRAINS},
        ({"trl/trainer/utils.py": PLAIN}, []),
        ({"own/trainer/utils.py": PLAIN}, WARNING),
    ),
    "an old Lightning builds its Trainer from arguments": (
        "batch-size",
        {"ds.json": {"zero_optimization": {"stage": 2}}},
        ({"train.py": "from pytorch_lightning import Trainer\nTrainer.from_argparse_args(args)"}, []),
        ({"train.py": PLAIN}, ERROR),
    ),
    "a key is set through a variable for its block": (
        "scheduler-value",
        {"ds.json": adamw(lr=0.1) | scheduler("WarmupLR", warmup_num_steps=0.08)},
        ({"train.py": PLAIN + "p = config['scheduler'].get('params')\np['warmup_num_steps'] = 5"}, WARNING),
        ({"train.py": PLAIN + "p = config['other'].get('values')\np['warmup_num_steps'] = 5"}, ERROR),
    ),
    "one of several front ends passes its own optimizer": (
        "optimizer-type",
        {"ds.json": config(optimizer={"type": "FusedAdam"}), "other.py": TRAINS},
        ({"train.py": PLAIN.replace("model=model", "optimizer=own")}, ADVICE),
        ({"train.py": PLAIN}, ERROR),
    ),
    "a copy of an old Trainer does without Accelerate": (
        "missing-zero-block",
        {"ds.json": trainer(zero_optimization=None), "train.py": TRAINS},
        ({"own.py": "from transformers.deepspeed import deepspeed_init\ndeepspeed_init(self)"}, []),
        ({"own.py": NO_DEEPSPEED}, ERROR),
    ),
    "no pipeline is built": (
        "incompatible-features",
        {"ds.json": zero(2) | {"pipeline": {"activation_checkpoint_interval": 1}}},
        ({"train.py": PLAIN}, ADVICE),
        ({"train.py": PLAIN + "deepspeed.pipe.PipelineModule(layers)"}, WARNING),
    ),
    "the script turns checkpointing on by a keyword": (
        "activation-checkpointing",
        {"ds.json": trainer(activation_checkpointing={"cpu_checkpointing": True}), "run.sh": TRAINER_LAUNCH},
        ({"train.py": TRAINS + "TrainingArguments(gradient_checkpointing=True)"}, ADVICE),
        ({"train.py": TRAINS}, WARNING),
    ),
    "an ignored key says what to save": (
        "unknown-key",
        {"train.py": PLAIN},
        ({"ds.json": config(save_optimizer=True)}, ADVICE),
        ({"ds.json": config(optimizer_kind="lion")}, WARNING),
    ),
    "a misplaced parameter has Adam's default": (
        "misplaced-key",
        {},
        ({"ds.json": optimizer_with(eps=1e-8)}, ADVICE),
        ({"ds.json": optimizer_with(eps=1e-6)}, WARNING),
    ),
    "the stage is misspelt, and so unknown": (
        "upstream-bug",
        {},
        ({"ds.json": config(fp16={"enabled": True}, zero_optimization={"state": 2})}, []),
        ({"ds.json": config(fp16={"enabled": True}, zero_optimization={"stage": 0})}, WARNING),
    ),
    "a key is given twice with one value": (
        "duplicate-key",
        {"train.py": TRAINS},
        ({"ds.json": TWICE % 8}, ADVICE),
        ({"ds.json": TWICE % 4}, WARNING),
    ),
    'a later value replaces "auto"': (
        "duplicate-key",
        {"train.py": TRAINS},
        ({"ds.json": TWICE % '"auto"'}, ADVICE),
        ({"ds.json": TWICE % '"4"'}, WARNING),
    ),
    "an ignored key is of another stage": (
        "accelerate-key",
        {},
        ({"a.yaml": ACCELERATE % (2, "zero_hpz_partition_size: 8")}, ADVICE),
        ({"a.yaml": ACCELERATE % (3, "zero_hpz_partition_size: 8")}, WARNING),
    ),
    "an ignored key has its stage's default": (
        "accelerate-key",
        {},
        ({"a.yaml": ACCELERATE % (2, "overlap_comm: false")}, ADVICE),
        ({"a.yaml": ACCELERATE % (3, "overlap_comm: false")}, WARNING),
    ),
    "an ignored block repeats the stage": (
        "accelerate-key",
        {},
        ({"a.yaml": ACCELERATE % (2, "zero_optimization: {stage: 2}")}, ADVICE),
        ({"a.yaml": ACCELERATE % (1, "zero_optimization: {stage: 2}")}, WARNING),
    ),
    "the block is left over beside FSDP": (
        "accelerate-effect",
        {},
        ({"a.yaml": OTHER_BACKEND.replace("MULTI_GPU", "FSDP") + "fsdp_config: {fsdp_version: 2}"}, ADVICE),
        ({"a.yaml": OTHER_BACKEND}, WARNING),
    ),
    "the unexported GPUs are the first ones": (
        "unexported-variable",
        {"ds.json": trainer()},
        ({"run.sh": f"CUDA_VISIBLE_DEVICES=0,1\n{TRAINER_LAUNCH}"}, ADVICE),
        ({"run.sh": f"CUDA_VISIBLE_DEVICES=2,3\n{TRAINER_LAUNCH}"}, WARNING),
    ),
    "ms-swift keeps a GPU for vLLM": (
        "swift-devices",
        {},
        ({"run.sh": SWIFT % "NPROC_PER_NODE=3" + "--use_vllm true"}, []),
        ({"run.sh": SWIFT % "NPROC_PER_NODE=3" + "--use_vllm true --vllm_mode colocate"}, ERROR),
    ),
    "a page leaves a variable to its reader": (
        "swift-devices",
        {},
        ({"faq.md": f"```sh\n{SWIFT % ''}\n```\n"}, ADVICE),
        ({"run.sh": SWIFT % ""}, WARNING),
    ),
    "the script's flag stands after its name": (
        "launcher-conflict",
        {"ds.json": config()},
        ({"run.sh": "deepspeed --num_gpus 2 train.py --deepspeed_config=ds.json"}, []),
        ({"run.sh": "deepspeed --num_gpus 2 --deepspeed_config=ds.json train.py"}, ERROR),
    ),
    "the README lists an old release": (
        "removed-key",
        {"ds.json": WITH_AMP},
        ({"README.md": "Dependencies:\n  - deepspeed == 0.16.1\n"}, []),
        ({"README.md": "| Package | Least |\n| deepspeed | 0.16.1 |\n- deepspeed 0.16.1 or later\n"}, ERROR),
    ),
    "a variable holds the release": (
        "removed-key",
        {"ds.json": WITH_AMP},
        ({"setup.sh": 'if a; then V="0.14.0"; else V=0.18.3; fi\npip install "deepspeed==${V}"\n'}, []),
        ({"setup.sh": 'V=0.20.4\npip install "deepspeed==${V}"\n'}, ERROR),
    ),
    "a later installation upgrades pydantic": (
        "release-conflict",
        {"ds.json": trainer(), "run.sh": TRAINER_LAUNCH},
        ({"setup.sh": "pip install pydantic==1.10.0\npip install deepspeed==0.17.1\n"}, []),
        ({"setup.sh": "pip install deepspeed==0.17.1\npip install pydantic==1.10.0\n"}, ERROR),
    ),
    "the code mends what plain DeepSpeed would refuse": (
        "strict-json",
        {"ds.json": '{"train_micro_batch_size_per_gpu": "auto", // a comment\n"zero_optimization": {}}'},
        ({"other.py": TRAINS, "train.py": PLAIN + "config['train_micro_batch_size_per_gpu'] = 2"}, WARNING),
        ({"other.py": TRAINS, "train.py": PLAIN}, ERROR),
    ),
    "no front end is seen, so that none is said to fail": (
        "missing-zero-block",
        {"ds.json": trainer(zero_optimization=None)},
        ({"train.py": NO_DEEPSPEED}, WARNING),
        ({"train.py": TRAINS}, ERROR),
    ),
    "the config's rate is never read": (
        "scheduler-overrides-lr",
        {"ds.json": adamw(lr=1e-5) | scheduler("WarmupLR", warmup_max_lr=0.01)},
        ({"train.py": PLAIN.replace("model=model", "optimizer=own")}, ADVICE),
        ({"train.py": PLAIN}, WARNING),
    ),
    "an unknown key stands in a pipeline that is not built": (
        "unknown-key",
        {"ds.json": config(pipeline={"offload": True})},
        ({"train.py": PLAIN}, ADVICE),
        ({"train.py": PLAIN + "deepspeed.pipe.PipelineModule(layers)"}, WARNING),
    ),
    "the first Trainers take no batch size": (
        "batch-size",
        {"ds.json": {"zero_optimization": {"stage": 2}}, "train.py": TRAINS},
        ({"requirements.txt": "transformers==4.3.2"}, []),
        ({"requirements.txt": "transformers==4.6.0"}, ERROR),
    ),
    "inference takes no batch size": (
        "batch-size",
        {"inference.json": {"zero_optimization": {"stage": 2}}},
        ({"train.py": PLAIN + "deepspeed.init_inference(model)"}, []),
        ({"train.py": PLAIN}, ERROR),
    ),
    "the Trainer accumulates on its own": (
        "trainer-argument-ignored",
        {
            "ds.json": trainer(gradient_accumulation_steps=None),
            "run.sh": TRAINER_LAUNCH + "--gradient_accumulation_steps 4",
        },
        ({"requirements.txt": "accelerate==1.8.0"}, []),
        ({"requirements.txt": "transformers==4.45.2"}, WARNING),
    ),
    "offload keeps every backward pass": (
        "trainer-argument-ignored",
        {
            "ds.json": trainer(gradient_accumulation_steps=None) | OFFLOADS,
            "run.sh": TRAINER_LAUNCH + "--gradient_accumulation_steps 4",
        },
        ({"requirements.txt": "deepspeed==0.19.0"}, []),
        ({"requirements.txt": "deepspeed==0.18.9"}, WARNING),
    ),
    "the optimizer gets the Trainer's rate": (
        "trainer-argument-ignored",
        {"run.sh": TRAINER_LAUNCH + "--learning_rate 2e-5"},
        ({"ds.json": trainer(optimizer={"type": "AdamW", "params": {"lr": "auto"}})}, []),
        ({"ds.json": trainer(optimizer={"type": "AdamW"})}, WARNING),
    ),
    "the Trainer adds the new name of bf16": (
        "deprecated-key",
        {"ds.json": trainer(bfloat16={"enabled": True}, bf16=None)},
        ({"run.sh": TRAINER_LAUNCH + "--bf16"}, ADVICE),
        ({"run.sh": TRAINER_LAUNCH}, WARNING),
    ),
    "the launcher picks the GPUs": (
        "unexported-variable",
        {"ds.json": config()},
        ({"run.sh": f"CUDA_VISIBLE_DEVICES=2\n{PLAIN_LAUNCH % '--include localhost:2'}"}, ADVICE),
        ({"run.sh": f"CUDA_VISIBLE_DEVICES=2\n{PLAIN_LAUNCH % ''}"}, WARNING),
    ),
    "the command has ended before the cut": (
        "cut-command",
        {"ds.json": config()},
        ({"run.sh": f"N=1 ; \\ \n{PLAIN_LAUNCH % ''}"}, []),
        ({"run.sh": f"N=1 \\ \n{PLAIN_LAUNCH % ''}"}, WARNING),
    ),
    "a page leaves a value blank": (
        "trainer-value",
        {"ds.json": trainer()},
        ({"README.md": f"```sh\n{TRAINER_LAUNCH} --save_steps\n```\n"}, []),
        ({"run.sh": f"{TRAINER_LAUNCH} --save_steps"}, ERROR),
    ),
    "an empty config turns DeepSpeed off": (
        "batch-size",
        {},
        ({"run.sh": TRAINER_LAUNCH.replace("ds.json", "'{}'")}, []),
        ({"run.sh": TRAINER_LAUNCH.replace("ds.json", """'{"zero_optimization": {}}'""")}, ERROR),
    ),
    "Accelerate is given its own file": (
        "launcher-conflict",
        {"run.sh": "accelerate launch --config_file a.json train.py"},
        ({"a.json": {"distributed_type": "DEEPSPEED", "deepspeed_config": {"zero_stage": 2}}}, []),
        ({"a.json": zero(2)}, ERROR),
    ),
    "a config's path has its key": (
        "accelerate-key",
        {},
        ({"a.yaml": "distributed_type: DEEPSPEED\ndeepspeed_config: {deepspeed_config_file: ds.json}"}, []),
        ({"a.yaml": "distributed_type: DEEPSPEED\ndeepspeed_config: {ds.json}"}, WARNING),
    ),
    "a revision may be as old as any release": (
        "removed-key",
        {"ds.json": WITH_AMP},
        ({"setup.sh": f"pip install {FROM_GIT}@6ba9628"}, ADVICE),
        ({"setup.sh": f"pip install {FROM_GIT}@master"}, ERROR),
    ),
    "a revision refuses what every release does": (
        "unknown-key",
        {"requirements.txt": f"{FROM_GIT}@1.17.0"},
        ({"ds.json": config(fp16={"enabled": True, "hysteresys": 2})}, WARNING),
        ({"ds.json": zero(2, overlap_com=True)}, ERROR),
    ),
    "true clips at 1": (
        "wrong-type",
        {},
        ({"ds.json": config(gradient_clipping=True)}, ADVICE),
        ({"ds.json": config(gradient_predivide_factor=True)}, WARNING),
    ),
    "the other nodes' GPUs are not this one's": (
        "visible-devices-ignored",
        {"ds.json": config()},
        ({"run.sh": f"CUDA_VISIBLE_DEVICES=0,1 {PLAIN_LAUNCH % '--include localhost:0,1@b:0,1'}"}, []),
        ({"run.sh": f"CUDA_VISIBLE_DEVICES=2,3 {PLAIN_LAUNCH % '--include localhost:0,1@b:0,1'}"}, WARNING),
    ),
    "a release's tag is a pin": (
        "removed-key",
        {"ds.json": WITH_AMP},
        ({"requirements.txt": f"deepspeed @ {OFFICIAL}@v0.16.9"}, []),
        ({"setup.sh": f"pip install {OFFICIAL}@v0.20.4"}, ERROR),
    ),
    "a sentence about a release is no pin": (
        "removed-key",
        {"ds.json": WITH_AMP},
        ({"README.md": "- DeepSpeed (0.15.1)\n"}, []),
        ({"README.md": "- DeepSpeed 0.15.1 is no longer supported.\n"}, ERROR),
    ),
    "a switch is abbreviated": (
        "launcher-conflict",
        {"ds.json": config()},
        ({"run.sh": PLAIN_LAUNCH % "--no_local"}, []),
        ({"run.sh": PLAIN_LAUNCH % "--no_local --bf16 1"}, ERROR),
    ),
}


@pytest.mark.parametrize("twin", [2, 3], ids=["sound", "faulty"])
@pytest.mark.parametrize("name", CASES)
def test_a_lookalike_and_its_twin(report, name, twin):
    rule, shared = CASES[name][:2]
    files, expected = CASES[name][twin]
    assert [one["severity"] for one in report(rule, shared | files)["findings"]] == expected


def launches(report, files):
    return [(one["file"], one["config"]) for one in report("syntax", files)["launches"]]


def test_a_module_is_looked_for_under_src(report):
    files = {"src/own/train.py": PLAIN, "run.sh": "torchrun -m own.train"}
    assert launches(report, files) == [("run.sh", None)]


def test_asking_for_help_starts_nothing(report):
    assert launches(report, {"train.py": PLAIN, "run.sh": "python train.py --help"}) == []


@pytest.mark.parametrize(("folder", "found"), [("set/sft", "configs/set/sft/ds.json"), ("other/sft", None)])
def test_another_machines_path_is_matched_by_its_last_three_names(report, folder, found):
    launch = TRAINER_LAUNCH.replace("ds.json", f"/cluster/renamed/{folder}/ds.json")
    assert launches(report, {"configs/set/sft/ds.json": trainer(), "run.sh": launch}) == [("run.sh", found)]


def test_a_notebook_on_one_line_lists_each_launch(report):
    cell = {"cell_type": "code", "source": ["!deepspeed train.py --deepspeed ds.json"]}
    assert len(launches(report, {"a.ipynb": json.dumps({"cells": [cell, cell]})})) == 2


def test_a_makefile_gives_python_a_file_of_settings(report):
    files = {"train.py": TRAINS, "own.yml": "deepspeed_config: ds.json\n"}
    assert ("Makefile", None) in launches(report, files | {"Makefile": "all:\n\tpython train.py own.yml\n"})


@pytest.mark.parametrize(
    "files",
    [
        {"run.sh": '"$INTERPRETER" -m torch.distributed.run train.py --deepspeed ds.json'},
        {"run.sh": '[[ -z "${MODEL:-}" ]] && exit 1\npython -m openrlhf.cli.train_sft --pretrain $MODEL'},
        {"README.md": f"```sh\n{TRAINER_LAUNCH} --use_wandb {{wandb_token}}\n```\n"},
        {"notes.md": f"Train it:\n\n{TRAINER_LAUNCH}\\\n  --bf16\n"},
        {"own.yaml": "base_model: a\ndatasets: []\ntraining_args:\n  deepspeed: ds.json\n"},
        {
            "run.sh": "torchrun train.py",
            "train.py": TRAINS + "more = dict(deepspeed='ds.json')\nTrainingArguments(**more)",
        },
        {
            "run.sh": "torchrun train.py",
            "train.py": "import hydra\nhydra.main(config_name='train')",
            "configs/train.yaml": "defaults:\n  - strategy: deepspeed\n",
            "configs/trainer/train.yaml": "",
        },
    ],
    ids=[
        "interpreter",
        "required input",
        "token",
        "bare",
        "nested key",
        "unpacked dict",
        "Hydra's main file",
    ],
)
def test_a_launch_is_found(report, files):
    assert next(iter(files)) in dict(launches(report, files))


@pytest.mark.parametrize(
    "files",
    [
        {"run.sh": "deepspeed --version"},
        {"run.sh": "export ACCELERATE_USE_DEEPSPEED=true\npython check.py a.yaml", "check.py": ""},
        {"run.sh": "torchrun train.py", "train.py": TRAINS + "print(dict(deepspeed='ds.json'))"},
        {"args.json": {"deepspeed": False, "deepspeed_config": "ds.json", "output_dir": "out"}},
        {".history/run_2026.sh": TRAINER_LAUNCH},
        {"notes.md": "deepspeed a.py gets --deepspeed by `b`\n\ndeepspeed a.py --deepspeed ds.json.\n"},
        {
            "run.sh": "torchrun train.py --config own.json",
            "own.json": {"output_dir": "out", "learning_rate": 1, "_comment": {"ds_config": "ds.json"}},
        },
    ],
    ids=[
        "version",
        "inherited variable",
        "other dict",
        "switched off",
        "editor's backup",
        "prose",
        "comment",
    ],
)
def test_what_only_looks_like_a_launch_is_not_listed(report, files):
    assert launches(report, files) == []


def test_a_record_of_wandb_is_not_parsed(report):
    record = "_wandb:\n  value: 1\ndeepspeed:\n  value: [" + "1, " * 6000 + "]\n"
    assert report("syntax", {"wandb/config.yaml": record})["unknown"] == []
    assert report("syntax", {"wandb/config.yaml": record.replace("_wandb", "other")})["unknown"] != []
