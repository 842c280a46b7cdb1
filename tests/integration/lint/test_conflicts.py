"""The table of conflicts says of the imported DeepSpeed what running it shows."""

import pytest

from ds_guard.knowledge import trainer_flags
from ds_guard.knowledge.conflicts import all_conflicts
from ds_guard.knowledge.versions import Versions
from tests.support import oracle, release_faults

BF16 = {"bf16": {"enabled": True}}
FP32_GRADIENTS = BF16 | {"data_types": {"grad_accum_dtype": "fp32"}, "zero_optimization": {"stage": 1}}
OFFLOAD = {"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu", "pin_memory": False}}}
SAVES = {"stage": 3, "stage3_gather_16bit_weights_on_model_save": True}


@pytest.fixture(scope="module")
def is_listed(two_ranks):
    release = Versions.exactly(two_ranks.run(oracle.deepspeed_version)[0])
    return lambda *names: any(all_conflicts()[name].releases["deepspeed"].covers(release) for name in names)


@pytest.mark.core
def test_fp32_gradients_under_zero1(two_ranks, is_listed):
    is_right = two_ranks.run(
        release_faults.update_is_right, FP32_GRADIENTS | {"gradient_accumulation_steps": 4}
    )
    assert all(is_right) != is_listed("zero1-fp32-gradients-not-reduced", "zero1-fp32-gradients-scaled")


@pytest.mark.core
def test_several_backward_passes_with_offload(two_ranks, is_listed):
    is_right = two_ranks.run(release_faults.sums_several_backward_passes, OFFLOAD)
    assert all(is_right) != is_listed("zero2-offload-several-backwards")


@pytest.mark.core
def test_checkpointing_under_zero3(two_ranks, is_listed):
    gathered = two_ranks.run(release_faults.gathered_blocks_in_backward, False, False)[0]
    assert (gathered > 2) == is_listed("zero3-checkpointing-keeps-weights")
    gathered = two_ranks.run(release_faults.gathered_blocks_in_backward, True, True)[0]
    assert (gathered > 2) == is_listed("zero3-lora-keeps-weights")
    outcome = two_ranks.run(release_faults.gathered_blocks_in_backward, True, False)[0]
    assert (all_conflicts()["zero3-lora-checkpointing"].error in str(outcome)) == is_listed(
        "zero3-lora-checkpointing"
    )


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (FP32_GRADIENTS, "last micro-batch out of the average"),
        (OFFLOAD, "only the last backward pass"),
        ({"zero_optimization": SAVES}, "releases frozen weights"),
    ],
)
def test_initialize_warns_of_what_is_imported_and_lets_the_run_start(two_ranks, config, words):
    config = config | {"train_micro_batch_size_per_gpu": 1}
    [message] = two_ranks.run(release_faults.conflicts_at_initialize, config, {"deepspeed": "0.18.9"})[0]
    assert words in message
    assert two_ranks.run(release_faults.conflicts_at_initialize, config, {"deepspeed": "0.19.3"})[0] == []


def test_initialize_is_silent_on_what_a_front_end_wrote(two_ranks):
    logged = two_ranks.run(release_faults.warnings_under_frontends, timeout=300)[0]
    assert len(logged) == 6
    for name, messages in logged.items():
        assert bool(messages) == name.endswith("by hand"), (name, messages)


def test_the_flags_are_those_of_the_installed_transformers():
    import transformers

    installed = Versions.exactly(transformers.__version__)
    fields = transformers.TrainingArguments.__dataclass_fields__
    for name in {*fields, *trainer_flags.REPLACEMENTS, *trainer_flags.REPLACEMENTS.values()}:
        is_lacking = any(gap.releases.covers(installed) for gap in trainer_flags.gaps(name))
        assert is_lacking == (name not in fields), name
