"""The rules about launches, through `validate-config`."""

import json
import random
import subprocess
import sys

import pytest

from ds_guard.cli.main import main
from ds_guard.config.schema import known_releases
from ds_guard.launch.trainer_arguments import ARGUMENTS
from ds_guard.lint.api import all_rules
from ds_guard.lint.rules.examples import config
from ds_guard.lint.rules.launch.examples import (
    ZERO_3,
    as_json,
    plain_config,
    plain_script,
    trainer_config,
    trainer_script,
)
from tests.support.linted_launches import launch_findings, write_files

LAUNCH_RULES = [rule for rule in all_rules().values() if rule.subject == "launch"]
STOCK = """\
from transformers import HfArgumentParser, Trainer, TrainingArguments
(args,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
Trainer(args=args).train()
"""
PINNED = trainer_config(gradient_clipping=0.3)
MISMATCH = trainer_script("--max_grad_norm 0.5") | PINNED


@pytest.fixture(autouse=True)
def in_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def lint(files, *flags):
    write_files(files)
    release = () if "requirements.txt" in files else ("--deepspeed-version", known_releases()[-1])
    return launch_findings(next(iter(files)), *release, *flags)


def brief(files, *flags):
    return [(one.severity, one.rule, one.key) for one in lint(files, *flags)]


@pytest.mark.parametrize("rule", LAUNCH_RULES, ids=lambda rule: rule.name)
def test_each_rule_tells_its_examples_apart(rule, capsys):
    sizes = ("--gpu-memory", "16") if rule.options.gpu_memory else ("--host-memory", "64")
    failing = lint(rule.failing, *sizes)
    assert {(one.rule, one.severity) for one in failing} == {(rule.name, rule.severity)}
    assert all(one.line and one.help for one in failing)
    assert lint(rule.failing, *sizes, "--ignore", rule.name) == [] or rule.name == "precision-mismatch"
    assert lint(rule.passing, *sizes) == []
    assert main(["rule", rule.name]) == 0
    shown = capsys.readouterr().out
    assert all(name in shown for name in rule.passing)


def test_a_conflict_points_at_both_places():
    [finding] = lint(MISMATCH)
    assert (finding.file, finding.line, finding.column, finding.key) == ("launch.sh", 2, 3, "--max_grad_norm")
    assert [(place["file"], place["line"]) for place in finding.related] == [("ds.json", 4)]


@pytest.mark.parametrize(
    ("files", "flags"),
    [
        ({}, ("--ignore", "trainer-mismatch")),
        ({}, ("--select", "trainer-conflict")),
        ({"launch.sh": "# ds_guard: ignore[trainer-mismatch]\n" + MISMATCH["launch.sh"]}, ()),
        (trainer_config(gradient_clipping=0.3, ds_guard={"ignore": ["trainer-mismatch"]}), ()),
        ({"pyproject.toml": '[tool.ds_guard]\nignore = ["trainer-mismatch"]\n'}, ()),
    ],
)
def test_a_rule_can_be_turned_off(files, flags):
    assert lint(MISMATCH | files, *flags) == []


SUBCLASS = STOCK.replace("(args,)", "class Own(TrainingArguments):\n    max_grad_norm: float = 0.3\n(args,)")


@pytest.mark.parametrize(
    ("script", "flags", "severity"),
    [
        (STOCK, "", "error"),
        (None, "", "warning"),
        (STOCK.replace(", TrainingArguments\n", "\nfrom own import TrainingArguments\n"), "", "warning"),
        (SUBCLASS, "", None),
        (SUBCLASS, "--max_grad_norm 1", "error"),
        (STOCK.replace("Trainer(args", "args.max_grad_norm = 0.3\nTrainer(args"), "--max_grad_norm 1", None),
        (STOCK, '"$@"', None),
        (STOCK, "--max_grad_norm $NORM", None),
        (STOCK, "--max_grad 0.3", None),
    ],
)
def test_a_default_is_an_error_only_where_it_is_known(script, flags, severity):
    findings = lint(trainer_script(flags) | PINNED | ({"train.py": script} if script else {}))
    assert [one.severity for one in findings] == ([severity] if severity else [])


def llamafactory(lines, **keys):
    text = "model_name_or_path: ./model\nstage: sft\nfinetuning_type: lora\ndeepspeed: ds.json\n"
    return {"sft.yaml": f"{text}{lines}\n", "model/config.json": "{}"} | trainer_config(**keys)


def axolotl(lines, **keys):
    return {"a.yml": f"base_model: a/b\nmicro_batch_size: 2\ndeepspeed: ds.json\n{lines}\n"} | trainer_config(
        **keys
    )


def swift(flags, **keys):
    return {
        "launch.sh": f"NPROC_PER_NODE=2 swift sft --model a/b --deepspeed ds.json {flags}\n"
    } | trainer_config(**keys)


def quantized(method):
    return {"model/config.json": as_json({"quantization_config": {"quant_method": method}})}


ON = {"enabled": True}
STAGE_3 = {"zero_optimization": ZERO_3}
DECAY = {"type": "AdamW", "params": {"lr": "auto", "weight_decay": 0.1}}


@pytest.mark.parametrize(
    ("files", "key"),
    [
        (llamafactory("", bf16=ON), "bf16.enabled"),
        (llamafactory("learning_rate: 1e-4", optimizer={"type": "AdamW", "params": {"lr": 1e-4}}), None),
        (llamafactory("use_galore: true"), "use_galore"),
        (llamafactory("use_badam: true"), "use_badam"),
        (llamafactory("use_badam: true", **STAGE_3), None),
        (llamafactory("use_unsloth: true", **STAGE_3), "use_unsloth"),
        (llamafactory("quantization_bit: 8", **STAGE_3), "quantization_bit"),
        (llamafactory("quantization_bit: 4", **STAGE_3), None),
        (llamafactory("quantization_bit: 4\nquantization_method: hqq", **STAGE_3), "quantization_method"),
        (llamafactory("", **STAGE_3) | quantized("awq"), "model_name_or_path"),
        (llamafactory("", **STAGE_3) | quantized("fp8"), None),
        (llamafactory("") | quantized("awq"), None),
        (llamafactory("do_eval: true"), "do_eval"),
        (axolotl("", train_micro_batch_size_per_gpu=4), "micro_batch_size"),
        (axolotl("bf16: auto", bf16=ON), None),
        (axolotl("bf16: true\nfp16: true", bf16=ON), None),
        (axolotl("fp16: true", bf16=ON), "fp16"),
        (axolotl("batch_size: 8", gradient_accumulation_steps=4), None),
        (axolotl("batch_size: 8\ngradient_accumulation_steps: 4"), "batch_size"),
        (axolotl("fsdp: [full_shard]"), "fsdp"),
        (swift("", optimizer=DECAY, train_micro_batch_size_per_gpu=1, gradient_accumulation_steps=8), None),
        (swift("--weight_decay 0", optimizer=DECAY), "--weight_decay"),
        (swift("--torch_dtype bfloat16", fp16=ON), "--torch_dtype"),
        (swift("--load_best_model_at_end true"), None),
        (swift("--gradient_accumulation_steps 3 --num_generations 4"), "--num_generations"),
    ],
)
def test_each_framework_has_its_own_names_and_defaults(files, key):
    assert [(one.severity, one.key) for one in lint(files)] == ([("error", key)] if key else [])


@pytest.mark.parametrize(
    ("flags", "script", "is_error"),
    [
        ("", None, True),
        ("--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2", None, False),
        ("--tensor-model-parallel-size 2", None, True),
        ("--model-parallel-size 4", None, False),
        ("--tensor-model-parallel-size $TP", None, False),
        ("", "import deepspeed\ndeepspeed.initialize(args=args, mpu=mpu)\n", False),
        ("", "import deepspeed\nown['train_batch_size'] = 16\ndeepspeed.initialize(config=own)\n", False),
    ],
)
def test_batch_sizes_are_held_against_the_data_parallel_ranks(flags, script, is_error):
    files = {
        "launch.sh": f"deepspeed --num_gpus 8 train.py --deepspeed --deepspeed_config ds.json {flags}\n",
        "ds.json": as_json(config(train_batch_size=4, gradient_accumulation_steps=1)),
    }
    findings = lint(files | ({"train.py": script} if script else {}))
    assert [one.rule for one in findings] == ["batch-mismatch"] * is_error
    assert all("launch.sh" in [place["file"] for place in one.related] for one in findings)


def test_a_total_that_fits_no_world_size():
    files = trainer_script("--per_device_train_batch_size 3 --gradient_accumulation_steps 2", "deepspeed")
    assert [one.rule for one in lint(files | trainer_config(train_batch_size=32))] == ["trainer-mismatch"]
    assert lint(files | trainer_config(train_batch_size=24)) == []


@pytest.mark.parametrize(
    ("flag", "keys", "release"),
    [
        ("--gradient_accumulation_steps 4", {}, "0.18.2"),
        ("--fp16", {"fp16": {"enabled": "auto"}, "zero_optimization": {"stage": 0}}, "0.20.3"),
        ("--bf16", {"zero_optimization": {"stage": 0}}, "0.18.2"),
    ],
)
def test_a_flag_switches_a_release_bug_on(flag, keys, release):
    files = trainer_config(**keys) | {"requirements.txt": f"deepspeed=={release}\n"}
    [finding] = lint(trainer_script(flag) | files)
    assert (finding.rule, finding.severity) == ("upstream-bug", "warning")
    assert "launch.sh" in [place["file"] for place in finding.related]
    assert lint(trainer_script() | files) == []


def test_a_release_bug_in_accelerates_own_flags():
    command = "accelerate launch --use_deepspeed --zero_stage 2 --gradient_accumulation_steps 4 train.py\n"
    files = {"launch.sh": command, "requirements.txt": "deepspeed==0.18.2\n"}
    assert brief(files) == [("warning", "upstream-bug", "--zero_stage")]


def test_a_missing_key_matters_only_if_its_argument_differs():
    files = trainer_config(gradient_accumulation_steps=None) | {"requirements.txt": "accelerate==1.7.0"}
    assert lint(trainer_script() | files) == []
    [finding] = lint(trainer_script("--gradient_accumulation_steps 4") | files)
    assert (finding.rule, finding.related[-1]["file"]) == ("trainer-argument-ignored", "launch.sh")


@pytest.mark.parametrize(
    ("launcher", "expected"),
    [
        ("CUDA_VISIBLE_DEVICES=0,1 deepspeed --num_gpus 2", None),
        ("CUDA_VISIBLE_DEVICES=2,3 deepspeed --include localhost:0,1", "visible-devices-ignored"),
        ("CUDA_VISIBLE_DEVICES=2,3 accelerate launch --gpu_ids 0,1", "visible-devices-ignored"),
        ("CUDA_VISIBLE_DEVICES=2,3\ndeepspeed --include localhost:$CUDA_VISIBLE_DEVICES", None),
        ("CUDA_VISIBLE_DEVICES=$GPUS torchrun --nproc_per_node 8", None),
        ("#SBATCH --gres=gpu:a100:2\ntorchrun --nproc_per_node 4", "too-few-gpus"),
        ("#SBATCH --ntasks-per-node=8\ntorchrun --nproc_per_node 8", None),
        ("#SBATCH --ntasks-per-node=8\nsrun --ntasks-per-node 1 torchrun --nproc_per_node 8", None),
        ("torchrun --nnodes 2 --node_rank 2", "launcher-conflict"),
        ("torchrun --nnodes 2 --node_rank 2 --rdzv_backend c10d", None),
    ],
)
def test_launcher_traps(launcher, expected):
    assert [one.rule for one in lint(plain_script(launcher) | plain_config())] == (
        [expected] if expected else []
    )


ODD = (
    "0",
    "-1",
    "1",
    "2.5",
    "1e999",
    "nan",
    "9" * 400,
    "''",
    "auto",
    "true",
    "'a b'",
    "$X",
    "[1]",
    "{a: 1}",
    "",
)
OTHERS = (
    "num_generations",
    "device_map",
    "fsdp",
    "quantization_bit",
    "optimizer",
    "tensor_model_parallel_size",
)
OPTIONS = (
    "nnodes",
    "node_rank",
    "nproc_per_node",
    "num_gpus",
    "include",
    "zero_stage",
    "mixed_precision",
    "gpu_ids",
)
KEYS = (
    "train_batch_size",
    "gradient_accumulation_steps",
    "fp16",
    "bf16",
    "scheduler",
    "optimizer",
    "zero_optimization",
)
BLOCKS = (
    "auto",
    0,
    -1,
    1e300,
    None,
    [],
    {"enabled": "auto"},
    {"stage": "auto"},
    {"type": 1, "params": {"lr": "auto"}},
)


def test_odd_values_never_crash_a_rule():
    rng = random.Random(11)
    for _ in range(150):
        pairs = [(name, rng.choice(ODD)) for name in rng.sample([*ARGUMENTS, *OTHERS], 14)]
        options = " ".join(f"--{name}={rng.choice(ODD[:12])}" for name in rng.sample(OPTIONS, 3))
        launcher = rng.choice(("torchrun", "deepspeed", "accelerate launch --use_deepspeed"))
        lines = "\n".join(f"{name}: {value}" for name, value in pairs)
        flags = " ".join(f"--{name} {value}" for name, value in pairs)
        files = rng.choice(
            (
                trainer_script(flags, f"{launcher} {options}"),
                llamafactory(lines),
                axolotl(lines),
                swift(flags),
            )
        )
        keys = {name: rng.choice(BLOCKS) for name in rng.sample(KEYS, 2)}
        assert all(one.line for one in lint(files | trainer_config(**keys)))


def test_linting_a_config_does_not_load_these_rules():
    write_files(plain_config())
    code = "import sys, ds_guard; ds_guard.validate_config('ds.json'); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120).stdout
    assert "ds_guard.lint.rules.batch" in loaded and "rules.launch" not in loaded


def test_the_autotuner_rewrites_the_config_before_the_trainer_reads_it():
    config = trainer_config(zero_optimization=None, autotuning={"enabled": True})

    def errors(launcher):
        return [one.rule for one in lint(trainer_script("", launcher) | config) if one.severity == "error"]

    assert errors("deepspeed") == ["missing-zero-block"]
    assert errors("deepspeed --autotuning run") == []


def test_a_script_that_imports_the_cpu_optimizer_may_offload():
    config = {
        "train_batch_size": 8,
        "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}},
    }
    files = plain_script("deepspeed") | {"ds.json": json.dumps(config)}
    script = "import deepspeed\nfrom deepspeed.ops.adam import %s\ndeepspeed.initialize(args=args)\n"
    rules = [
        [one.rule for one in lint(files | {"train.py": script % name})]
        for name in ("FusedAdam", "DeepSpeedCPUAdam")
    ]
    assert rules == [["offload-needs-cpu-optimizer"], []]
