"""The linter's verdicts under Lightning are those of its real Trainer."""

import json

import pytest

from ds_guard.config.reading import parse_document
from ds_guard.lint.api import LintOptions, all_rules, lint_document
from ds_guard.lint.rules.examples import adamw, config, scheduler
from tests.integration.lint.reasons import REASONS, assert_outcome
from tests.support.lightning_oracle import lightning_failure
from tests.support.ranks import Ranks

RULE = all_rules()["lightning-key"]
STAGE_2 = {"zero_optimization": {"stage": 2, "reduce_bucket_size": 1000}}
CONTIGUOUS = {"partition_activations": True, "contiguous_memory_optimization": True, "number_checkpoints": 2}


@pytest.fixture(scope="module")
def rank():
    ranks = Ranks(1)
    yield ranks
    ranks.close()


@pytest.mark.parametrize(
    ("data", "arguments", "reason"),
    [
        (RULE.failing, {}, REASONS["lightning-key"]),
        (RULE.passing, {}, None),
        (config(gradient_accumulation_steps=None), {}, REASONS["lightning-key"]),
        (config(gradient_accumulation_steps="auto"), {}, REASONS["lightning-key"]),
        (STAGE_2, {}, None),
        ({"train_batch_size": 4}, {"accumulate_grad_batches": 2}, None),
        (config(train_batch_size=3), {}, "3 != 2 * 1 * 1"),
        ({"train_micro_batch_size_per_gpu": "auto"} | STAGE_2, {}, "TypeError"),
        (config(gradient_clipping="auto"), {}, REASONS["auto-value"]),
        (config(bf16={"enabled": "auto"}), {}, None),
        ({"data_types": {"grad_accum_dtype": "bf16"}}, {"precision": "bf16-mixed"}, None),
        (config(steps_per_print=0), {}, "ZeroDivisionError"),
        (config(activation_checkpointing=CONTIGUOUS), {}, "Must specify the number of layers"),
        (config(activation_checkpointing={"partition_activations": True}), {}, None),
        (STAGE_2 | {"optimizer": {"params": {}}}, {}, "zero stage 2 requires an optimizer"),
        (adamw(betas=[0.0, 0.9]), {}, None),
        (adamw() | scheduler("WarmupLR", warmup_num_steps=5.0), {}, "warmup_num_steps must be"),
        ('{"steps_per_print": 5,}', {}, "JSONDecodeError"),
        ('{"steps_per_print": 5, "steps_per_print": 6}', {}, None),
    ],
)
def test_verdicts_agree_with_lightning(rank, data, arguments, reason):
    text = data if isinstance(data, str) else json.dumps(data)
    [failure] = rank.run(lightning_failure, text, **arguments)
    assert_outcome(failure, reason)
    findings = lint_document(parse_document(text, "ds.json"), LintOptions(world_size=1, frontend="lightning"))
    assert any(finding.severity == "error" for finding in findings) == bool(failure), findings
