"""Warnings that would change nothing if they were acted on, beside the twins in which they would."""

import pytest

from ds_guard.lint.rules.examples import config, trainer, zero
from tests.support.linting import project_fixture, report_fixture  # noqa: F401

TRAINS = """\
from transformers import HfArgumentParser, Trainer, TrainingArguments
(args,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
Trainer(args=args).train()
"""
WITH_LORA = "from peft import LoraConfig\nLoraConfig()\n" + TRAINS
MAY_USE_LORA = WITH_LORA + "if args.mode != 'full':\n    get_peft_model(model)\n"
PLAIN = "import deepspeed\ndeepspeed.initialize(args=args, model=model)\n"
PARSES = "import argparse\nargparse.ArgumentParser()"
ACCELERATES = "from accelerate import Accelerator\naccelerator = Accelerator()\n"
LAUNCH = "torchrun --nproc_per_node 2 train.py --deepspeed ds.json --output_dir out "
ACCELERATE_FILE = "distributed_type: %s\nnum_processes: 2\ndeepspeed_config:\n  %s\n"
RECIPE = "model_name_or_path: org/model\nstage: sft\nfinetuning_type: full\ndeepspeed: ds.json\n"
STAGE_3 = trainer(zero_optimization={"stage": 3})


@pytest.fixture
def severities(report):
    return lambda rule, files: [one["severity"] for one in report(rule, files)["findings"]]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"train.py": WITH_LORA}, "advice"),
        ({"train.py": WITH_LORA, "run.sh": LAUNCH}, "advice"),
        ({"run.sh": LAUNCH + "--use_peft --max_steps 9"}, "advice"),
        ({"sft.yaml": RECIPE.replace("full", "lora")}, "advice"),
        ({"train.py": TRAINS}, "warning"),
        ({"train.py": MAY_USE_LORA, "run.sh": LAUNCH + "--use_lora true"}, "advice"),
        ({"train.py": MAY_USE_LORA, "run.sh": LAUNCH + "--lora_r 8 --mode full"}, "warning"),
        ({"train.py": MAY_USE_LORA}, "warning"),
        ({"train.py": TRAINS, "demo.py": WITH_LORA}, "warning"),
        ({"train.py": WITH_LORA, "requirements.txt": "transformers<5"}, "warning"),
        ({"sft.yaml": RECIPE}, "warning"),
    ],
)
def test_the_trainer_saves_an_adapter_without_the_key(severities, files, expected):
    assert severities("zero3-save", {"ds.json": STAGE_3} | files) == [expected]


@pytest.mark.parametrize(("script", "expected"), [(WITH_LORA, "advice"), (TRAINS, "warning")])
@pytest.mark.parametrize("launch", [{}, {"run.sh": "accelerate launch --config_file a.yaml train.py"}])
def test_the_same_holds_for_an_accelerate_file(severities, script, launch, expected):
    files = {"a.yaml": ACCELERATE_FILE % ("DEEPSPEED", "zero_stage: 3"), "train.py": script}
    assert severities("accelerate-effect", files | launch) == [expected]


@pytest.mark.parametrize(
    ("saving", "expected"),
    [
        ("tokenizer.save_pretrained(out)", []),
        ("accelerator.save_model(m)", ["warning"]),
        ("accelerator.unwrap_model(m).save_pretrained(out)", ["warning"]),
    ],
)
def test_only_some_of_accelerates_saves_look_at_the_key(severities, saving, expected):
    assert severities("zero3-save", {"ds.json": STAGE_3, "train.py": ACCELERATES + saving}) == expected


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("os.environ['CUDA_VISIBLE_DEVICES'] = '4,5'", []),
        ("os.environ.setdefault('CUDA_VISIBLE_DEVICES', '4,5')", ["warning"]),
        ("if args.debug:\n    os.environ['CUDA_VISIBLE_DEVICES'] = '0'", ["warning"]),
        ("os.environ['CUDA_VISIBLE_DEVICES'] = os.getenv('CUDA_VISIBLE_DEVICES', '0')", ["warning"]),
        ("print(os.environ['CUDA_VISIBLE_DEVICES'])", ["warning"]),
    ],
)
def test_a_script_may_pick_its_gpus_itself(severities, line, expected):
    files = {
        "run.sh": "CUDA_VISIBLE_DEVICES=2,3 deepspeed --num_gpus 2 train.py --deepspeed_config ds.json",
        "train.py": f"import os\n{line}\n{PLAIN}",
        "ds.json": zero(2),
    }
    assert severities("visible-devices-ignored", files) == expected


@pytest.mark.parametrize(
    ("keys", "code", "expected"),
    [
        ({"model_parallel_size": 4}, "", "advice"),
        ({"tensor_parallel_size": 4}, "", "warning"),
        ({"mixed_precision": "bf16", "bf16": {"enabled": True}}, "", "advice"),
        ({"mixed_precision": "bf16"}, "", "warning"),
        ({"downcast_bf16": "no"}, "", "advice"),
        ({"comms_config": {"verbose": False}}, "", "advice"),
        ({"comms_config": {"enabled": True}}, "", "warning"),
        ({"activation_checkpointing": {"cpu_checkpointng": True}}, "", "advice"),
        (
            {"activation_checkpointing": {"cpu_checkpointng": True}},
            "deepspeed.checkpointing.configure(None)",
            "warning",
        ),
    ],
)
def test_an_ignored_key_must_stand_for_a_setting_that_would_work(severities, keys, code, expected):
    assert severities("unknown-key", {"ds.json": zero(2) | keys, "train.py": PLAIN + code}) == [expected]


def test_a_key_for_the_engine_is_still_lost_in_an_unused_block(severities):
    files = {"ds.json": zero(2) | {"pipeline": {"gradient_clipping": 0.5}}, "train.py": PLAIN}
    assert severities("misplaced-key", files) == ["warning"]


@pytest.mark.parametrize(("key", "expected"), [("monitor_config", "advice"), ("min_lr", "warning")])
def test_a_framework_counts_as_known_code(severities, key, expected):
    assert severities("unknown-key", {"ds.json": trainer() | {key: 0.5}, "sft.yaml": RECIPE}) == [expected]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"model.py": "import torch"}, []),
        ({"other.py": TRAINS}, []),
        ({}, ["warning"]),
        ({"train.py": TRAINS}, ["error"]),
    ],
)
def test_the_defaults_of_a_script_that_the_project_has_lost_are_unknown(severities, files, expected):
    files |= {"ds.json": trainer(gradient_clipping=0.5), "run.sh": LAUNCH}
    assert severities("trainer-mismatch", files) == expected


@pytest.mark.parametrize(
    ("launcher", "script", "expected"),
    [("deepspeed", PARSES, []), ("python", PARSES, ["error"]), ("deepspeed", "import runner", ["error"])],
)
def test_a_rank_with_a_parser_reads_a_frameworks_recipe_in_its_own_way(
    severities, launcher, script, expected
):
    files = {
        "ds.json": trainer(gradient_clipping=0.5),
        "sft.yaml": RECIPE,
        "train.py": script,
        "run.sh": f"{launcher} train.py --config sft.yaml",
    }
    assert severities("trainer-mismatch", files) == expected


@pytest.mark.parametrize(
    ("settings", "expected"), [("output_dir: out\ndeepspeed: gone.json\n", "advice"), (RECIPE, "warning")]
)
def test_a_missing_config_matters_if_something_is_known_to_read_its_name(severities, settings, expected):
    assert severities("missing-path", {"sft.yaml": settings}) == [expected]


@pytest.mark.parametrize(("code", "expected"), [(ACCELERATES + TRAINS, "advice"), (ACCELERATES, "warning")])
def test_auto_accumulation_is_for_the_projects_trainer(severities, code, expected):
    file = ACCELERATE_FILE % ("DEEPSPEED", "gradient_accumulation_steps: auto")
    assert severities("accelerate-value", {"a.yaml": file, "train.py": code}) == [expected]


@pytest.mark.parametrize(("own", "expected"), [(", optimizer=adam", "warning"), ("", "error")])
def test_an_optimizer_is_no_sure_failure_if_one_front_end_replaces_it(severities, own, expected):
    files = {
        "ds.json": trainer(optimizer={"type": "DeepSpeedCPUAdam"}),
        "plain.py": f"import deepspeed\ndeepspeed.initialize(model=model{own})",
        "train.py": TRAINS,
    }
    assert severities("optimizer-type", files) == [expected]


@pytest.mark.parametrize(
    ("stage", "release", "expected"),
    [(0, "0.20.4", "advice"), (1, "0.20.4", "warning"), (0, "0.17.6", "warning")],
)
def test_a_loss_scale_that_is_never_applied_does_not_overflow(severities, stage, release, expected):
    settings = config(fp16={"enabled": True, "initial_scale_power": 32}, zero_optimization={"stage": stage})
    files = {"ds.json": settings, "requirements.txt": f"deepspeed=={release}"}
    assert severities("initial-scale-power", files) == [expected]


@pytest.mark.parametrize(
    ("options", "kind", "expected"),
    [
        ("--config_file a.yaml", "MULTI_GPU", ["warning"]),
        ("--multi_gpu", "MULTI_GPU", ["warning"]),
        ("", "MULTI_GPU", ["advice"]),
        ("--config_file a.yaml", "DEEPSPEED", []),
        ("--config_file a.yaml --use_deepspeed", "MULTI_GPU", []),
        ("--config_file $FILE", "MULTI_GPU", []),
    ],
)
def test_a_config_file_alone_does_not_turn_deepspeed_on(severities, options, kind, expected):
    files = {
        "run.sh": f"accelerate launch {options} --deepspeed_config_file ds.json train.py",
        "a.yaml": f"distributed_type: {kind}\nnum_processes: 2\n",
        "ds.json": trainer(),
    }
    assert severities("launcher-conflict", files) == expected


@pytest.mark.parametrize(
    ("line", "expected"), [("cfg['optimizer'] = {}", []), ("cfg['zero'] = 2", ["warning"])]
)
def test_the_code_may_add_the_optimizer_for_offload(severities, line, expected):
    files = {"ds.json": zero(2, offload_optimizer={"device": "cpu"})}
    files["train.py"] = f"import json\ncfg = json.load(file)\n{line}\n{PLAIN}"
    assert severities("offload-needs-cpu-optimizer", files) == expected


@pytest.mark.parametrize(("key", "expected"), [("//", "advice"), ("gradient_clipping", "warning")])
def test_a_comment_may_be_given_twice(severities, key, expected):
    text = f'{{"{key}": 1, "{key}": 2, "train_batch_size": "auto", "zero_optimization": {{"stage": 2}}}}'
    assert severities("duplicate-key", {"ds.json": text}) == [expected]


@pytest.mark.parametrize(("ids", "expected"), [("0,1,2,3", "advice"), ("0,2", "warning"), ("1", "warning")])
def test_the_first_gpus_are_taken_without_the_variable(severities, ids, expected):
    files = {"ds.json": trainer(), "run.sh": f"CUDA_VISIBLE_DEVICES={ids}\n{LAUNCH}"}
    assert severities("unexported-variable", files) == [expected]


@pytest.mark.parametrize(("stage", "expected"), [(2, "advice"), (3, "warning")])
def test_a_slip_in_an_accelerate_file_is_judged_by_the_key_that_was_meant(severities, stage, expected):
    file = ACCELERATE_FILE % ("DEEPSPEED", f"zero_stage: {stage}\n  offload_param_dvice: cpu")
    assert severities("accelerate-key", {"a.yaml": file}) == [expected]


@pytest.mark.parametrize(("folder", "expected"), [("tests", []), ("experiments", ["error"])])
def test_a_copy_of_deepspeed_brings_configs_that_are_not_the_projects(severities, folder, expected):
    files = {"fork/deepspeed/git_version_info.py": "", f"fork/{folder}/ds.json": zero(2, overlap_com=True)}
    assert severities("unknown-key", files) == expected


@pytest.mark.parametrize(
    ("files", "expected"), [({"src/train.py": TRAINS}, []), ({"src/other.py": TRAINS}, ["error"])]
)
def test_trls_trainer_is_not_assumed_for_a_script_that_may_be_the_projects(severities, files, expected):
    flags = "--per_device_train_batch_size 1 --gradient_accumulation_steps 1 --num_generations 8"
    files |= {"ds.json": trainer(), "run.sh": f"cd $ELSEWHERE\n{LAUNCH}{flags}"}
    assert severities("generation-batch", files) == expected


def test_a_launcher_without_a_count_takes_every_gpu(severities):
    files = {"ds.json": zero(2), "run.sh": "CUDA_VISIBLE_DEVICES=0,1\ndeepspeed train.py --deepspeed ds.json"}
    assert severities("unexported-variable", files) == ["warning"]


def test_a_script_may_turn_deepspeed_on_without_accelerates_flag(severities):
    command = "accelerate launch --multi_gpu --deepspeed_config_file ds.json train.py"
    assert severities("launcher-conflict", {"run.sh": command, "ds.json": zero(2), "train.py": PLAIN}) == []


@pytest.mark.parametrize(("own", "expected"), [(", optimizer=adam", "advice"), ("", "error")])
def test_the_projects_code_stands_in_for_a_script_that_is_not_found(severities, own, expected):
    files = {
        "run.sh": "deepspeed $BASE/train.py --deepspeed --deepspeed_config ds.json",
        "ds.json": config(optimizer={"type": "AdamW", "params": {"relative_step": False}}),
        "src/train.py": f"import deepspeed\ndeepspeed.initialize(model=model{own})",
    }
    assert severities("optimizer-parameter", files) == [expected]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("from transformers.integrations.deepspeed import deepspeed_init\ndeepspeed_init(self)", []),
        ("", ["error"]),
    ],
)
def test_a_copy_of_the_trainer_fills_what_the_trainer_fills(severities, line, expected):
    files = {
        "ds.json": trainer(optimizer={"type": "AdamW", "params": {"eps": "auto"}}),
        "train.py": f"{ACCELERATES}class Trainer: ...\n{line}",
        "run.sh": LAUNCH,
    }
    assert severities("auto-value", files) == expected


@pytest.mark.parametrize(("twin", "expected"), [("true", "advice"), ("false", "warning")])
def test_deepspeeds_key_for_saving_may_stand_beside_accelerates(severities, twin, expected):
    lines = (
        f"zero_stage: 3\n  zero3_save_16bit_model: {twin}\n  stage3_gather_16bit_weights_on_model_save: true"
    )
    assert severities("accelerate-key", {"a.yaml": ACCELERATE_FILE % ("DEEPSPEED", lines)}) == [expected]


@pytest.mark.parametrize(
    ("parser", "expected"), [("from absl import app\napp.run(main)\n", []), ("", ["warning"])]
)
def test_absls_flags_have_none_of_the_trainers_defaults(severities, parser, expected):
    script = f"{parser}from transformers import Trainer\nTrainer(args=settings)"
    files = {"ds.json": trainer(gradient_clipping=0.5), "train.py": script, "run.sh": LAUNCH}
    assert severities("trainer-mismatch", files) == expected


@pytest.mark.parametrize(
    "launch",
    [{"run.sh": LAUNCH.replace("ds.json", "a.yaml")}, {"sft.yaml": RECIPE.replace("ds.json", "a.yaml")}],
)
def test_an_accelerate_file_in_place_of_a_config_is_one_error_and_is_left_as_it_is(project, launch):
    text = ACCELERATE_FILE % ("DEEPSPEED", "zero_stage: 2\n  gradient_clipping: 1.0")
    for name, content in (launch | {"train.py": TRAINS}).items():
        project.write(name, content)
    file = project.write("a.yaml", text)
    assert project.rules(".") == ["accelerate-file-as-config"]
    project.run(".", "--fix", "--unsafe-fixes")
    assert file.read_text() == text


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("cfg.pop('scheduler')", "warning"),
        ("cfg.pop('tensorboard')", "error"),
        ("del checkpoint['scheduler']", "error"),
    ],
)
def test_the_code_may_remove_the_block_around_a_wrong_value(severities, line, expected):
    files = {"ds.json": config(scheduler={"type": "Annealing"})}
    files["train.py"] = f"import json\ncfg = json.load(file)\n{line}\n{PLAIN}"
    assert severities("scheduler-type", files) == [expected]


@pytest.mark.parametrize(
    ("launch", "script", "expected"),
    [
        (LAUNCH + "--save_strategy no", TRAINS, "advice"),
        (LAUNCH + "--save_strategy no", TRAINS + "trainer.save_model()", "warning"),
        (LAUNCH + "--save_strategy no", TRAINS + "safe_save_for_trainer(trainer)", "warning"),
        (LAUNCH + "--save_strategy no --push_to_hub", TRAINS, "warning"),
        (LAUNCH + "--save_strategy epoch", TRAINS, "warning"),
    ],
)
def test_a_launch_may_save_nothing(severities, launch, script, expected):
    assert severities("zero3-save", {"ds.json": STAGE_3, "run.sh": launch, "train.py": script}) == [expected]


@pytest.mark.parametrize(
    ("constructor", "expected"),
    [
        ("self.accelerator = Accelerator()", []),
        ("super().__init__()", ["error"]),
        ("self.set_up()\n    def set_up(self):\n        super().__init__()", ["error"]),
        ("pass\nTrainer(args=args).train()", ["error"]),
        ("pass\nchosen = Own if custom else Trainer", ["error"]),
    ],
)
def test_a_trainer_that_is_never_set_up_compares_nothing(severities, constructor, expected):
    own = f"class Own(Trainer):\n    def __init__(self):\n        {constructor}\n"
    files = {
        "run.sh": "accelerate launch --config_file a.yaml train.py --output_dir out --max_grad_norm 2",
        "a.yaml": ACCELERATE_FILE % ("DEEPSPEED", "deepspeed_config_file: ds.json"),
        "ds.json": trainer(gradient_clipping=1.0),
        "train.py": "from accelerate import Accelerator\n" + TRAINS.replace("Trainer(args", own + "Own(args"),
    }
    assert severities("trainer-mismatch", files) == expected


@pytest.mark.parametrize(("field", "expected"), [("generation_batch_size", []), ("chunk", ["error"])])
def test_a_generation_batch_of_the_scripts_own_is_not_trls(severities, field, expected):
    script = f"import trl\nclass Own(trl.GRPOConfig):\n    {field}: int = 4\ntrl.GRPOTrainer(args=Own())\n"
    launch = LAUNCH + "--num_generations 16 --generation_batch_size 8"
    assert (
        severities("generation-batch", {"run.sh": launch, "ds.json": trainer(), "train.py": script})
        == expected
    )


@pytest.mark.parametrize(("pin", "expected"), [("0.9.2", "advice"), ("0.16.9", "error")])
def test_an_old_release_rounds_a_fraction(severities, pin, expected):
    files = {"ds.json": zero(2, reduce_bucket_size=1e6 + 0.4), "requirements.txt": f"deepspeed=={pin}"}
    assert severities("wrong-type", files) == [expected]


@pytest.mark.parametrize(("written", "expected"), [(None, "advice"), (0, "warning")])
def test_null_leaves_a_key_to_the_code_that_sets_it(severities, written, expected):
    code = "import json\nconfig = json.load(file)\nconfig['train_batch_size'] = 8\n" + PLAIN
    assert severities("batch-size", {"ds.json": {"train_batch_size": written}, "train.py": code}) == [
        expected
    ]


@pytest.mark.parametrize(
    ("stage", "expected"), [(2, "advice"), ("2", "advice"), ("auto", "advice"), (3, "warning")]
)
def test_an_ignored_key_may_contradict_the_one_that_counts(severities, stage, expected):
    assert severities("unknown-key", {"ds.json": zero(2) | {"zero_stage": stage}, "train.py": PLAIN}) == [
        expected
    ]


@pytest.mark.parametrize(
    ("flag", "code", "count"),
    [
        ("", "args.evaluation_strategy = 'no'", 0),
        ("", "import dataclasses\ndataclasses.replace(own, evaluation_strategy='no')", 0),
        ("", "TrainingArguments(evaluation_strategy='no')", 1),
        ("--evaluation_strategy no", "args.evaluation_strategy = 'no'", 1),
    ],
)
def test_setting_an_attribute_is_no_use_of_a_removed_flag(severities, flag, code, count):
    files = {"run.sh": LAUNCH + flag, "ds.json": trainer(), "requirements.txt": "transformers==5.27.1"}
    assert len(severities("removed-trainer-flag", files | {"train.py": TRAINS + code})) == count
