"""The verdicts on launches are those of real bash, launchers, Accelerate and Trainer."""

import json
import subprocess
import sys

import pytest

from ds_guard.knowledge.models import WITHOUT_HIDDEN_SIZE
from ds_guard.launch.trainer_arguments import ARGUMENTS
from ds_guard.lint.api import all_rules
from ds_guard.lint.rules.launch.examples import (
    ZERO_3,
    argparse_script,
    plain_config,
    plain_script,
    trainer_config,
    trainer_script,
)
from tests.integration.lint.reasons import assert_outcome
from tests.support.launch_oracle import launch_outcome
from tests.support.lightning_oracle import lightning_failure
from tests.support.linted_launches import launch_findings, write_files
from tests.support.ranks import Ranks

REASONS = {
    "accelerate-file-as-config": "Expecting value",
    "auto-without-hidden-size": "has neither `hidden_size` nor `hidden_sizes`",
    "config-given-twice": "the following accelerate config variables will be ignored",
    "launcher-conflict": "Cannot specify num_nodes/gpus with include/exclude",
    "local-rank-flag": "unrecognized arguments: --local_rank=0",
    "missing-path": "sd.json",
    "precision-mismatch": "cannot be set to `bf16` when `fp16` is set",
    "removed-trainer-flag": "--evaluation_strategy",
    "resume-without-state": "Can't find a valid checkpoint",
    "script-syntax": "unexpected EOF",
    "trainer-conflict": "can't be used with `save_only_model`",
    "trainer-mismatch": "ds gradient_clipping=1.0 vs hf max_grad_norm=0.5",
    "trainer-value": "invalid choice: 'epochs'",
    "unknown-flag": "unrecognized arguments: --epocs",
    "zero3-conflict": "`auto_find_batch_size` isn't supported yet",
}
TESTED_APART = {
    "removed-trainer-flag",
    "resume-layout",
    "resume-without-state",
    "lightning-conflict",
    "exceeds-gpu-memory",
}
NEED_OTHER_SOFTWARE = {
    *("llamafactory-conflict", "axolotl-conflict", "swift-devices", "generation-batch"),
    *("fractional-bucket-size", "too-few-gpus", "release-conflict"),
}
LAUNCH_RULES = {name: rule for name, rule in all_rules().items() if rule.subject == "launch"}


def own_ranks(size):
    @pytest.fixture(scope="module")
    def fixture():
        ranks = Ranks(size)
        yield ranks
        ranks.close()

    return fixture


rank, pair = own_ranks(1), own_ranks(2)


@pytest.fixture(autouse=True)
def in_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def outcome(ranks, files):
    """The real run's failure and settings, and the linter's findings."""
    if "ds.json" in files and "zero_optimization" in (config := json.loads(files["ds.json"])):
        config["zero_optimization"].setdefault("reduce_bucket_size", 1000)  # the default takes gigabytes
        files = files | {"ds.json": json.dumps(config)}
    project = write_files(files)
    findings = launch_findings(next(iter(files)))
    return *ranks.run(launch_outcome, project)[0], findings


def failures(findings):
    """A default that a script may change is a warning here, where there is no script."""
    return {one.rule for one in findings if one.severity == "error" or "unless the script" in one.message}


def check(ranks, files, rule, reason):
    failure, _, findings = outcome(ranks, files)
    assert_outcome(failure, reason)
    assert failures(findings) == ({rule} if reason else set()), findings


def test_every_error_rule_is_accounted_for():
    errors = {name for name, rule in LAUNCH_RULES.items() if rule.severity == "error"}
    assert errors == REASONS.keys() | TESTED_APART | NEED_OTHER_SOFTWARE


@pytest.mark.parametrize("name", sorted(REASONS.keys() - TESTED_APART))
def test_error_rule_examples(rank, name):
    check(rank, LAUNCH_RULES[name].failing, name, REASONS[name])
    check(rank, LAUNCH_RULES[name].passing, name, None)


def test_a_removed_trainer_flag(rank):
    rule = LAUNCH_RULES["removed-trainer-flag"]
    # The example's script has no model to train.
    check(rank, {name: text for name, text in rule.passing.items() if name != "train.py"}, rule.name, None)
    check(rank, rule.failing, rule.name, REASONS[rule.name])


def adam(**params):
    return {"optimizer": {"type": "AdamW", "params": {"lr": "auto", "torch_adam": True} | params}}


def decay(**params):
    return {"scheduler": {"type": "WarmupDecayLR", "params": {"total_num_steps": "auto"} | params}}


@pytest.mark.parametrize(
    ("flags", "keys", "reason"),
    [
        ("--per_device_train_batch_size 2", {"train_micro_batch_size_per_gpu": 4}, "per_gpu=4 vs"),
        ("", {"train_micro_batch_size_per_gpu": 4}, "per_device_train_batch_size=8"),
        ("--gradient_accumulation_steps=2", {"gradient_accumulation_steps": 4}, "steps=4 vs"),
        ("--per_device_train_batch_size 2", {"train_batch_size": 4}, "train_batch_size=4 vs"),
        ("--learning_rate 1e-4", adam(lr=2e-4), "params.lr=0.0002 vs"),
        ("--adam_beta2 0.95", adam(betas=[0.9, 0.999]), "params.betas"),
        ("--adam_epsilon 1e-6", adam(eps=1e-8), "params.eps"),
        ("", adam(weight_decay=0.1), "params.weight_decay"),
        ("--learning_rate 1e-4", decay(warmup_max_lr=1e-3), "params.warmup_max_lr"),
        ("--warmup_steps 1", decay(warmup_num_steps=5), "params.warmup_num_steps"),
        ("", decay(total_num_steps=9), "params.total_num_steps"),
        ("--bf16", {"bf16": {"enabled": False}}, "ds bf16.enabled=False vs"),
        ("--fp16 False", {"fp16": {"enabled": True}}, "ds fp16.enabled=True vs"),
        ("--bf16_full_eval", {"bf16": {"enabled": True}}, None),
        ("--bf16", {}, None),
        (
            "--per_device_train_batch_size 2 --learning-rate 0.0001 --adam_beta2 .95 --warmup_steps 1",
            {"train_batch_size": 2} | adam(lr=1e-4, betas=[0.9, 0.95], eps=1e-8) | decay(warmup_num_steps=1),
            None,
        ),
    ],
)
def test_values_that_the_trainer_compares(rank, flags, keys, reason):
    check(rank, trainer_script(flags) | trainer_config(**keys), "trainer-mismatch", reason)


BEST = "--load_best_model_at_end --eval_strategy steps"


@pytest.mark.parametrize(
    ("flags", "rule", "reason"),
    [
        ("--fp16 --bf16", "trainer-conflict", "At most one of fp16 and bf16"),
        ("--fp16_full_eval --bf16_full_eval", "trainer-conflict", "for full eval"),
        ("--fsdp full_shard", "trainer-conflict", "--fsdp xxx together with --deepspeed"),
        ("--load_best_model_at_end", "trainer-conflict", "save and eval strategy to match"),
        (f"{BEST} --eval_steps 2 --save_steps 3", "trainer-conflict", "round multiple"),
        (f"{BEST} --logging_steps 2 --save_steps 3", "trainer-conflict", "round multiple"),
        (f"{BEST} --eval_steps 0.3 --save_steps 0.5", "trainer-conflict", "not a multiple of 0.3"),
        (f"{BEST} --eval_steps 0.3 --save_steps 2", "trainer-conflict", "mixing ratio and absolute"),
        (f"{BEST} --eval_steps 0.3 --save_steps 0.9", "trainer-conflict", None),
        ("--lr_scheduler_type reduce_lr_on_plateau", "trainer-conflict", "requires an eval strategy"),
        ("--dataloader_prefetch_factor 2", "trainer-conflict", "dataloader_num_workers > 0"),
        ("--do_eval", "trainer-conflict", "ZeRO inference only makes sense with ZeRO Stage 3"),
        ("--per_device_train_batch_size 2.0", "trainer-value", "invalid int value"),
        ("--learning_rate 1e-4,", "trainer-value", "invalid float value"),
        ("--learning_rate", "trainer-value", "expected one argument"),
        ("--bf16 maybe", "trainer-value", "Truthy value expected"),
        ("--logging_steps 0", "trainer-value", "requires non-zero --logging_steps"),
        ("--save_steps 2.5", "trainer-value", "must be an integer if bigger than 1"),
        ("--warmup_steps -1", "trainer-value", "Expected value warmup_steps >= 0"),
    ],
)
def test_the_trainers_own_refusals(rank, flags, rule, reason):
    check(rank, trainer_script(flags) | trainer_config(), rule, reason)


def under_accelerate(flags, inside, top="", options=""):
    command = (
        f"accelerate launch --config_file a.yaml {options} train.py --output_dir out --max_steps 2 {flags}"
    )
    file = f"distributed_type: DEEPSPEED\nnum_processes: 1\n{top}deepspeed_config:\n  {inside}\n"
    return {"launch.sh": command + "\n", "a.yaml": file}


WITH_FILE, INLINE = "deepspeed_config_file: ds.json", "zero_stage: 0"
TWO_STEPS = "--gradient_accumulation_steps 2"


@pytest.mark.parametrize(
    ("files", "rule", "reason"),
    [
        (under_accelerate(TWO_STEPS, INLINE), None, None),
        (
            under_accelerate(TWO_STEPS, f"{INLINE}\n  gradient_accumulation_steps: 4"),
            "trainer-mismatch",
            "steps=4 vs",
        ),
        (under_accelerate("", INLINE, options=TWO_STEPS), "trainer-mismatch", "steps=2 vs"),
        (under_accelerate("", f"{INLINE}\n  gradient_clipping: 0.5"), "trainer-mismatch", "clipping=0.5 vs"),
        (under_accelerate("", INLINE, "mixed_precision: bf16\n"), "trainer-mismatch", "bf16.enabled=True vs"),
        (under_accelerate("--bf16", INLINE, "mixed_precision: fp16\n"), None, None),
        (under_accelerate("--bf16", WITH_FILE) | trainer_config(), None, None),
        (
            under_accelerate(TWO_STEPS, WITH_FILE) | trainer_config(gradient_accumulation_steps=None),
            "trainer-mismatch",
            "steps=1 vs",
        ),
        (
            under_accelerate("", WITH_FILE, options="--mixed_precision bf16")
            | trainer_config(fp16={"enabled": True}),
            "precision-mismatch",
            "cannot be set to `bf16`",
        ),
        (
            under_accelerate("", WITH_FILE, "mixed_precision: bf16\n", "--mixed_precision no")
            | trainer_config(),
            None,
            None,
        ),
        (
            under_accelerate("", INLINE, options="--deepspeed_config_file ds.json") | trainer_config(),
            "config-given-twice",
            REASONS["config-given-twice"],
        ),
        (
            under_accelerate("", INLINE, options="--multi_gpu --use_deepspeed"),
            "launcher-conflict",
            "only use one of",
        ),
        (
            under_accelerate("", INLINE, options="--multi_gpu --num_processes 1"),
            "launcher-conflict",
            "at least 2",
        ),
        (
            plain_script("deepspeed --include localhost:0 --exclude localhost:1") | plain_config(),
            "launcher-conflict",
            "mutually exclusive",
        ),
        (
            trainer_script(TWO_STEPS)
            | trainer_config(train_batch_size="auto", gradient_accumulation_steps=None),
            "batch-mismatch",
            "16 != 8 * 1 * 1",
        ),
        (
            plain_script("deepspeed --no_local_rank")
            | argparse_script("--deepspeed_config_path")
            | plain_config(),
            None,
            None,
        ),
    ],
)
def test_verdicts_agree_with_the_launchers(rank, files, rule, reason):
    check(rank, files, rule, reason)


@pytest.mark.parametrize(
    ("files", "rule", "reason"),
    [
        (
            trainer_script("--device_map auto") | trainer_config(zero_optimization=ZERO_3),
            "zero3-conflict",
            "not compatible with passing a `device_map`",
        ),
        (
            under_accelerate("", INLINE, options="--multi_gpu --num_processes 2"),
            "launcher-conflict",
            "without DeepSpeed",
        ),
        (
            under_accelerate("", INLINE, options="--deepspeed_config_file ds.json")
            | {"a.yaml": "distributed_type: MULTI_GPU\nnum_processes: 2\n"}
            | trainer_config(),
            "launcher-conflict",
            "without DeepSpeed",
        ),
    ],
)
def test_warnings_of_failures(rank, files, rule, reason):
    failure, _, findings = outcome(rank, files)
    assert_outcome(failure, reason)
    assert [(one.rule, one.severity) for one in findings] == [(rule, "warning")]


@pytest.mark.parametrize(
    ("name", "shows", "failing", "passing"),
    [
        ("argument-overridden", lambda used: used["scheduler"], "WarmupLR", "NoneType"),
        ("visible-devices-ignored", lambda used: used["devices"], "0,1", "2,3"),
        ("unexported-variable", lambda used: used["devices"], "0,1,2,3", "2,3"),
        ("cut-command", lambda used: "--epochs" in used["words"], False, True),
    ],
)
def test_warning_rule_examples(rank, name, shows, failing, passing):
    for files, expected in ((LAUNCH_RULES[name].failing, failing), (LAUNCH_RULES[name].passing, passing)):
        failure, used, _ = outcome(rank, files)
        assert (failure, shows(used)) == (None, expected)


@pytest.mark.parametrize(
    ("files", "setting", "value"),
    [
        (trainer_script("--optim sgd") | trainer_config(**adam()), "optimizer", "AdamW"),
        (under_accelerate("", WITH_FILE, options="--zero_stage 1") | trainer_config(), "stage", 2),
    ],
)
def test_the_config_wins_over_these_flags(rank, files, setting, value):
    _, used, findings = outcome(rank, files)
    assert used[setting] == value
    assert [one.rule for one in findings] == ["argument-overridden"]


def test_resuming(rank, pair, tmp_path):
    def on(ranks, flags, zero=None):
        script = trainer_script(flags, f"torchrun --nproc_per_node {ranks.size}")
        return script | trainer_config(zero_optimization=zero or {"stage": 2})

    def resume(ranks, path, rule, reason, zero=None):
        check(ranks, on(ranks, f"--resume_from_checkpoint {path} --save_strategy no", zero), rule, reason)

    check(pair, on(pair, "--save_steps 1 --output_dir two"), None, None)
    resume(pair, "two/checkpoint-1", None, None)
    resume(rank, "two/checkpoint-1", "resume-layout", "used a DP world size of 2")
    check(rank, on(rank, "--save_steps 1 --output_dir one"), None, None)
    resume(pair, "one/checkpoint-1", "resume-layout", "used a DP world size of 1")
    resume(rank, "one/checkpoint-1", None, None, {"stage": 1})
    resume(rank, "one/checkpoint-1", "resume-layout", "AssertionError", ZERO_3)
    check(rank, on(rank, "--save_steps 1 --output_dir three", ZERO_3), None, None)
    resume(rank, "three/checkpoint-1", "resume-layout", "AssertionError")

    without_state = "resume-without-state"
    check(rank, on(rank, "--save_steps 1 --output_dir weights --save_only_model"), None, None)
    resume(rank, "weights/checkpoint-1", without_state, REASONS[without_state])
    resume(rank, "one", without_state, "trainer_state.json")
    resume(rank, "one/checkpoint-1/global_step1", without_state, "trainer_state.json")
    (tmp_path / "one/checkpoint-1/latest").unlink()
    resume(rank, "one/checkpoint-1", without_state, "failed to resume")


@pytest.mark.parametrize(
    ("keys", "arguments", "rule", "reason"),
    [
        ({"fp16": {"enabled": True}}, {"precision": "bf16-mixed"}, "precision-mismatch", "simultaneously"),
        ({}, {"gradient_clip_algorithm": "value"}, "lightning-conflict", "clipping gradients by value"),
        ({"train_batch_size": 2}, {"accumulate_grad_batches": 2}, "batch-mismatch", "2 != 2 * 2 * 1"),
        ({"train_batch_size": 4}, {"accumulate_grad_batches": 2}, None, None),
    ],
)
def test_verdicts_agree_with_lightning(rank, keys, arguments, rule, reason):
    config = json.dumps({"train_micro_batch_size_per_gpu": 2, **keys})
    strategy = {"class_path": "DeepSpeedStrategy", "init_args": {"config": "ds.json"}}
    recipe = json.dumps({"devices": 1, "strategy": strategy, **arguments})
    write_files({"fit.yaml": f"trainer: {recipe}\n", "ds.json": config})
    assert_outcome(rank.run(lightning_failure, config, **arguments)[0], reason)
    assert failures(launch_findings("fit.yaml")) == ({rule} if reason else set())


def test_torchrun_waits_in_vain_when_it_stands_alone():
    flags = "--standalone --nnodes 2 --local_addr 127.0.0.1 --rdzv_conf join_timeout=1"
    write_files(plain_script(f"torchrun {flags}") | plain_config())
    assert failures(launch_findings("launch.sh")) == {"launcher-conflict"}
    command = [sys.executable, "-m", "torch.distributed.run", *flags.split(), "train.py"]
    assert (
        "RendezvousTimeoutError"
        in subprocess.run(command, capture_output=True, text=True, timeout=200).stderr
    )


def words_from_torch_launch(flags):
    from torch.distributed import launch, run

    return run.config_from_args(launch.parse_args([*flags.split(), "train.py"]))[2]


@pytest.mark.parametrize("flags", ["", "--use_env"])
def test_torchs_old_launcher_adds_a_flag_with_a_hyphen(rank, flags):
    files = plain_script(f"python -m torch.distributed.launch {flags}") | plain_config()
    write_files(files | argparse_script("--deepspeed_config", "--local_rank"))
    added = [word.partition("=")[0] for word in rank.run(words_from_torch_launch, flags)[0][2:]]
    assert [one.key for one in launch_findings("launch.sh")] == added == ([] if flags else ["--local-rank"])


def transformers_facts():
    import dataclasses

    from transformers import CONFIG_MAPPING, TrainingArguments

    configs = [CONFIG_MAPPING[name]() for name in WITHOUT_HIDDEN_SIZE]
    parts = [part for config in configs for part in (config, getattr(config, "text_config", None))]
    sized = [
        part.model_type for part in parts if hasattr(part, "hidden_size") or hasattr(part, "hidden_sizes")
    ]
    return sized, {
        field.name: field.default
        for field in dataclasses.fields(TrainingArguments)
        if field.name in ARGUMENTS
    }


def test_what_is_known_of_transformers(rank):
    [(sized, defaults)] = rank.run(transformers_facts)
    assert sized == []
    known = {name: default for name, (_, default) in ARGUMENTS.items() if name != "optim"}
    assert {name: defaults[name] for name in known} == known
