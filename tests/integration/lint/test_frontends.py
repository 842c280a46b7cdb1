"""The linter's verdicts under Transformers and Accelerate are those of the real libraries."""

import json

import pytest

from ds_guard.config.reading import parse_document
from ds_guard.knowledge.frontends import FILLED
from ds_guard.lint.api import LintOptions, all_rules, lint_document
from ds_guard.lint.rule_docs import example_text
from ds_guard.lint.rules.examples import trainer
from tests.integration.lint.reasons import REASONS, assert_outcome
from tests.support import ROOT
from tests.support.frontend_oracle import (
    accelerate_failure,
    sizes_of_saved_weights,
    trainer_failure,
    weights_after_trainer,
)
from tests.support.ranks import Ranks

EXAMPLES = ROOT / "examples/ds_configs"
LAUNCH = "distributed_type: DEEPSPEED\nnum_processes: 1\n%sdeepspeed_config:\n  %s\n"
WITH_FILE = LAUNCH % ("", "deepspeed_config_file: ds.json")
SMALL = {"stage": 2, "reduce_bucket_size": 1000}
ADAM = {"type": "AdamW", "params": {"lr": "auto", "weight_decay": "auto", "torch_adam": True}}
WARMUP = dict.fromkeys(("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto")


@pytest.fixture(scope="module")
def rank():
    ranks = Ranks(1)
    yield ranks
    ranks.close()


def small(text):
    """The default buckets take gigabytes."""
    return text.replace('{"stage": 2}', json.dumps(SMALL))


def has_error(text, frontend, name="ds.json"):
    findings = lint_document(parse_document(text, name), LintOptions(world_size=1, frontend=frontend))
    return any(finding.severity == "error" for finding in findings)


def everything_auto():
    config = trainer(
        optimizer={"type": "AdamW", "params": {"torch_adam": True}},
        scheduler={"type": "WarmupDecayLR", "params": {}},
    )
    for dotted in FILLED:
        *parents, name = dotted.split(".")
        block = config
        for parent in parents:
            block = block.setdefault(parent, {})
        block[name] = "auto"
    return config


def unfilled(key):
    return f"`{key}` not found in kwargs"


def both(reason):
    return reason, reason


# Each config, with why the Trainer refuses it and why Accelerate does.
CONFIGS = [
    (everything_auto(), (None, "` not found in kwargs")),  # the key that comes first varies
    (trainer(optimizer=ADAM, scheduler={"type": "WarmupDecayLR", "params": WARMUP}), both(None)),
    (trainer(optimizer={"params": {}}), both("zero stage 2 requires an optimizer")),
    (trainer(steps_per_print="auto"), both(None)),
    (trainer(steps_per_print=0), both(None)),
    (trainer(wall_clock_breakdown="auto"), both(unfilled("wall_clock_breakdown"))),
    (trainer(_note="auto"), both(unfilled("_note"))),
    (trainer(pipeline={"stages": "auto"}), both(unfilled("pipeline.stages"))),
    (trainer(bfloat16={"enabled": "auto"}), both(unfilled("bfloat16.enabled"))),
    (trainer(bf16={"enabled": "false"}), ("ds bf16.enabled=false vs hf bf16", None)),
    (trainer(bf16={"enabled": 0}), both(None)),
    (
        trainer(train_batch_size="auto", train_micro_batch_size_per_gpu=None),
        (None, unfilled("train_batch_size")),
    ),
    (
        trainer(train_batch_size=4, train_micro_batch_size_per_gpu=2, gradient_accumulation_steps=None),
        ("ds train_batch_size=4 vs hf train_batch_size", "4 != 2 * 1 * 1"),
    ),
    (trainer(zero_optimization=True), both("'bool' object has no attribute 'get'")),
    (trainer(zero_optimization=SMALL | {"stage": "2"}), both(None)),
    (
        trainer(zero_optimization=SMALL | {"sub_group_size": "auto"}),
        both(unfilled("zero_optimization.sub_group_size")),
    ),
    (
        trainer(zero_optimization=SMALL | {"prefetch_bucket_size": "auto"}),
        both(unfilled("zero_optimization.prefetch_bucket_size")),
    ),
    (
        trainer(zero_optimization=SMALL | {"offload_optimizer": None}),
        both("'NoneType' object has no attribute 'get'"),
    ),
    (
        trainer(optimizer=ADAM, scheduler={"type": "WarmupLR", "params": {"warmup_num_steps": 1.0}}),
        both("warmup_num_steps must be a positive integer"),
    ),
]


@pytest.mark.parametrize(("config", "reasons"), CONFIGS)
def test_verdicts_agree_with_the_trainer_and_with_accelerate(rank, config, reasons):
    text = small(json.dumps(config))
    [failure] = rank.run(trainer_failure, text)
    assert_outcome(failure, reasons[0])
    assert has_error(text, "transformers") == bool(failure), failure
    [failure] = rank.run(accelerate_failure, WITH_FILE, text)
    assert_outcome(failure, reasons[1])
    assert has_error(text, "accelerate") == bool(failure), failure


@pytest.mark.parametrize(
    ("top", "inside", "reason"),
    [
        ("mixed_precision: 'no'\n", "deepspeed_config_file: ds.json", REASONS["accelerate-conflict"]),
        ("", "deepspeed_config_file: ds.json\n  zero3_init_flag: false", None),
        ("mixed_precision: bf16\n", "zero_stage: 0\n  gradient_clipping: 1e-1\n  unheard_of: 1", None),
        ("mixed_precision: bfloat16\n", "zero_stage: 0", "Unknown mixed_precision mode: bfloat16"),
        ("zero_stage: 0\n", "zero_stage: 0", "had unknown keys (['zero_stage'])"),
        ("", "zero_stage: 4", "stage\n  Input should be 0, 1, 2"),
        ("", "zero_stage: auto", "int() with base 10: 'auto'"),
        ("", "zero_stage: 0\n  offload_param_device: gpu", "offload_param.device\n  Input should be"),
        ("", "zero_stage: 0\n  offload_param_device: None", None),
        ("", "zero_stage: 0\n  gradient_clipping: none", "could not convert string to float: 'none'"),
        ("", "zero_stage: 0\n  gradient_accumulation_steps: 0", "Train batch size: 0 has to be greater"),
        ("", "zero_stage: 0\n  gradient_accumulation_steps: auto", "int() with base 10: 'auto'"),
        ("", "zero_stage: 0\n  zero3_init_flag: maybe", "invalid truth value maybe"),
    ],
)
def test_verdicts_agree_with_the_launcher(rank, top, inside, reason):
    text = LAUNCH % (top, inside)
    [failure] = rank.run(accelerate_failure, text, small(json.dumps(trainer())))
    assert_outcome(failure, reason)
    assert has_error(text, "accelerate", "launch.yaml") == bool(failure), failure


@pytest.mark.parametrize(
    "rule",
    [
        rule
        for rule in all_rules().values()
        if rule.severity == "error" and rule.options.frontend in ("transformers", "accelerate")
    ],
    ids=lambda rule: rule.name,
)
def test_error_rule_examples(rank, rule):
    def failure(example):
        if rule.subject == "accelerate":
            text = example.replace("zero_stage: 2", "zero_stage: 0")
            return rank.run(accelerate_failure, text, small(json.dumps(trainer())))[0]
        return rank.run(trainer_failure, small(example_text(example)))[0]

    assert_outcome(failure(rule.failing), REASONS[rule.name])
    assert failure(rule.passing) is None


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("transformers_*.json")), ids=lambda path: path.stem)
def test_the_trainer_trains_with_the_examples(rank, path):
    assert rank.run(trainer_failure, path.read_text(), bf16=True) == [None]


@pytest.mark.parametrize(("params", "is_ignored"), [({}, True), ({"lr": "auto"}, False)])
def test_the_trainers_rate_needs_its_key(rank, params, is_ignored):
    config = trainer(optimizer={"type": "AdamW", "params": {"torch_adam": True, **params}})
    slow, fast = (
        rank.run(weights_after_trainer, small(json.dumps(config)), learning_rate=rate)
        for rate in (1e-5, 1e-2)
    )
    assert (slow == fast) is is_ignored


@pytest.mark.parametrize(("has_adapter", "expected"), [(True, [16, 48]), (False, [])])
def test_the_trainer_gathers_only_an_adapter_unasked(rank, has_adapter, expected):
    config = trainer(zero_optimization={"stage": 3, "reduce_bucket_size": 1000})
    assert rank.run(sizes_of_saved_weights, json.dumps(config), has_adapter) == [expected]


def test_the_trainer_accumulates_without_the_key(rank):
    with_key, without_key = trainer(), trainer(gradient_accumulation_steps=None)
    expected, weights, unaccumulated = (
        rank.run(weights_after_trainer, small(json.dumps(config)), gradient_accumulation_steps=steps)
        for config, steps in [(with_key, 2), (without_key, 2), (without_key, 1)]
    )
    assert weights == expected
    assert weights != unaccumulated
