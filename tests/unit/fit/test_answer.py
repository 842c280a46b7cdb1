"""From estimates to a verdict and its words. A formula stands in for the tracer, so sizes are exact."""

import contextlib
import json
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ds_guard.errors import UsageError
from ds_guard.fit.answer import answer, answer_question
from ds_guard.fit.as_json import as_json
from ds_guard.fit.assumption import Assumption
from ds_guard.fit.estimate import PARTS, Allowance, Estimate, Omission, Peak, TracedModel
from ds_guard.fit.gpu_count import count_gpus, counts_to_try
from ds_guard.fit.judge import Judge
from ds_guard.fit.question import Flags, Question
from ds_guard.fit.source import Source
from ds_guard.fit.step import Companion, Step
from ds_guard.fit.text import render
from ds_guard.fit.verdict import CUDA_AND_NCCL
from ds_guard.fit.workload import SequenceParallel, Workload
from ds_guard.memory.sizes import GIB, MIB

CONFIG = {
    "train_micro_batch_size_per_gpu": 1,
    "gradient_accumulation_steps": 1,
    "bf16": {"enabled": True},
    "zero_optimization": {"stage": 3},
}
WORKLOAD = Workload("model", CONFIG, sequence_length=1024, gpu_bytes=80 * GIB)


class Formula:
    """The ranks share the model's states, and each holds 10 MiB for each token."""

    def __init__(self, states_gib=10, allowances=()):
        self.states, self.allowances, self.traced = int(states_gib * GIB), allowances, []

    def try_each(self, workloads):
        self.traced += workloads
        return [self.estimate(workload) for workload in workloads]

    def estimate(self, workload):
        if workload.sequence_length > 10**6:
            return UsageError("too long")
        fixed = self.states // workload.world_size
        growing = 10 * MIB * workload.sequence_length * workload.micro_batch
        size, count = fixed + growing, self.states // 16
        peak = Peak(size, "backward", dict.fromkeys(PARTS, 0) | {"weights": fixed, "activations": growing})
        model = TracedModel("Model", count, count, workload.sequence_length, allowances=self.allowances)
        phases = {"start-up": Peak(), "backward": peak}
        return Estimate(model, "0.20.3", phases, fixed, size, size, Peak(), 0, 0, ((fixed, growing),))


@pytest.fixture
def formula(monkeypatch):
    formula = Formula()
    monkeypatch.setattr("ds_guard.fit.answer.Estimator", lambda: contextlib.nullcontext(formula))
    return formula


def ask(*assumed, omissions=(), **changes):
    question = Question(replace(WORKLOAD, **changes), None, None, assumed, omissions)
    return answer_question(question, looks_further=False)


def length(least, most):
    return Assumption(
        "a length",
        "--sequence-length",
        lambda workload: replace(workload, sequence_length=least),
        lambda workload: replace(workload, sequence_length=most),
    )


def rows(most):
    def change(workload):
        return replace(workload, config={**workload.config, "train_micro_batch_size_per_gpu": most})

    return Assumption("one row", "--micro-batch", most=change)


def flags_named(result):
    return [one["flag"] for one in as_json(result)["depends_on"]]


@pytest.mark.parametrize(
    ("assumed", "least", "most", "fits", "traced"),
    [
        (1024, 256, 2048, True, 2048),
        (1024, 256, 16384, None, 16384),
        (16384, 256, 32768, None, 256),
        (16384, 12288, 32768, False, 12288),
    ],
)
def test_only_the_side_that_could_turn_the_verdict_is_traced(formula, assumed, least, most, fits, traced):
    result = ask(length(least, most), sequence_length=assumed)
    assert result.fits is fits
    assert [one.sequence_length for one in formula.traced] == [assumed, traced]
    assert flags_named(result) == ["--sequence-length"] * (fits is None)


def test_an_open_verdict_gives_the_range_and_the_flag(formula):
    result = ask(length(256, 16384))
    assert "the GPU has 80.0 GiB, and needs 21.8 GiB as assumed but up to 171.8 GiB" in render(result)
    assert "Give --sequence-length to settle it." in render(result)
    assert as_json(result)["far_end"]["peak_allocated_mib"] == 170 * 1024


def test_assumptions_that_turn_the_verdict_only_together_leave_it_open(formula):
    assert ask(length(256, 4096)).fits and ask(rows(3)).fits
    assert ask(rows(3), length(256, 4096)).fits is None


@pytest.mark.parametrize(("most", "flags"), [(2, []), (12, ["--micro-batch"])])
def test_a_flag_is_named_only_if_it_is_needed_to_settle_the_verdict(formula, most, flags):
    assert flags_named(ask(rows(most), length(256, 16384))) == ["--sequence-length", *flags]


def test_a_far_end_that_cannot_be_traced_leaves_the_verdict_open(formula):
    result = ask(length(256, 10**7))
    assert result.fits is None
    assert "could not be traced" in render(result)


def test_a_far_end_within_the_margin_is_too_close_to_call(formula):
    result = ask(length(256, 6900))
    assert (result.fits, as_json(result)["too_close_to_call"]) == (True, True)
    assert "as assumed but up to 79.1 GiB, which is within the estimate's margin" in render(result)


def test_an_assumption_that_does_not_bear_on_the_model_is_dropped(formula):
    result = ask(replace(length(256, 16384), applies=lambda model: bool(model.encoders)))
    assert (result.fits, as_json(result)["assumed"], len(formula.traced)) == (True, [], 1)


@pytest.mark.parametrize(("needs_more", "fits"), [(True, None), (False, True)])
def test_what_is_not_modelled_leaves_only_its_own_side_open(formula, needs_more, fits):
    assert ask(omissions=(Omission("a part", needs_more),)).fits is fits


@pytest.mark.parametrize(
    ("gib", "lasts", "needed", "when"),
    [(24, True, 44, "in backward"), (4, False, 20, "in backward"), (24, False, 34, "between steps")],
)
def test_an_allowance_adds_to_the_peak_or_to_what_stays_between_steps(formula, gib, lasts, needed, when):
    formula.allowances = (Allowance("a server", gib * GIB, lasts),)
    result = ask()
    assert result.verdict.gpu.size == needed * GIB + CUDA_AND_NCCL
    assert f"with the peak {when}" in render(result)
    assert f"allowed for: a server; {gib}.0 GiB" in render(result)
    assert [one["mib"] for one in as_json(result)["allowances"]] == [gib * 1024]


@settings(max_examples=60)
@given(st.floats(1, 20_000), st.integers(1, 8192), st.sampled_from([1, 4, 8]))
def test_the_fewest_gpus_are_those_that_trying_every_number_finds(states_gib, tokens, node):
    workloads = {
        count: replace(WORKLOAD, world_size=count, ranks_per_node=min(count, node), sequence_length=tokens)
        for count in counts_to_try(node)
    }
    every = Judge(Formula(states_gib), None)
    expected = next((one for one in workloads.values() if every.verdict(one).fits_clearly), None)
    formula = Formula(states_gib)
    fewest = count_gpus(workloads, Judge(formula, None)).fewest
    assert (fewest and fewest.workload) == expected
    assert len(formula.traced) <= 6


@pytest.mark.parametrize(
    ("states_gib", "tokens", "fits", "fewest", "words"),
    [
        (10, 1024, True, 1, "It fits on 1 GPU."),
        (150, 1024, None, 3, "It needs 3 GPUs. On 2, "),
        (1200, 1024, None, 24, "It needs 24 GPUs. On 16, "),
        (10, 16384, False, None, "It does not fit on any number of GPUs up to 512."),
    ],
)
def test_a_job_without_a_number_of_gpus_gets_the_fewest(
    formula, tmp_path, states_gib, tokens, fits, fewest, words
):
    formula.states = states_gib * GIB
    Path(tmp_path, "ds.json").write_text(json.dumps(CONFIG))
    flags = Flags(model="model", gpu_memory=80, sequence_length=tokens, gradient_checkpointing=False)
    result = answer(Source(f"{tmp_path}/ds.json"), flags, looks_further=False)
    data = as_json(result)
    assert (data["fits"], data["fewest_gpus"], data["job"]["world_size"]) == (fits, fewest, fewest or 8)
    assert flags_named(result) == ["--world-size"] * (fits is None)
    assert words in render(result)


def test_a_question_without_files_gets_the_fewest_gpus_and_names_no_flag(formula):
    formula.states = 150 * GIB
    result = answer_question(Question(WORKLOAD, None, None, (), (), is_world_size_open=True))
    assert result.fewest_gpus == 3
    assert "--world-size" not in render(result)


def test_a_saving_that_is_not_modelled_may_lower_the_fewest_gpus(formula):
    formula.states = 150 * GIB
    question = Question(WORKLOAD, None, None, (), (Omission("Unsloth", False),), is_world_size_open=True)
    assert "It may need fewer" in render(answer_question(question))


def test_generation_can_set_the_largest_micro_batch(formula):
    trace = formula.estimate

    def with_generation(workload):
        formula.allowances = (Allowance("generation", workload.micro_batch * 10 * GIB, lasts=False),)
        return trace(workload)

    formula.estimate = with_generation
    question = Question(replace(WORKLOAD, sequence_length=64), None, None, (), ())
    largest = answer_question(question).largest.workload
    assert largest.micro_batch == 5  # 10 + 50 + 1.75 GiB leaves the margin, and 10 more do not fit


def test_numbers_of_gpus_on_which_the_job_cannot_run_are_passed_over(formula):
    trace, formula.states = formula.estimate, 150 * GIB
    formula.estimate = lambda one: UsageError("uneven") if one.world_size % 2 else trace(one)
    assert answer_question(Question(WORKLOAD, None, None, (), (), is_world_size_open=True)).fewest_gpus == 4


def test_a_host_that_holds_one_rank_but_not_eight_leaves_the_verdict_open(formula):
    question = Question(replace(WORKLOAD, gpu_bytes=None), None, 8 * GIB, (), (), is_world_size_open=True)
    result = answer_question(question)
    assert result.fits is None
    assert "the host has 8.0 GiB, and needs 2.0 GiB as assumed but up to 16.0 GiB" in render(result)


@pytest.mark.parametrize("tokens", [1024, 16384])
def test_an_assumption_without_a_range_leaves_either_verdict_open(formula, tokens):
    result = ask(Assumption("a task", "--task", has_range=False), sequence_length=tokens)
    assert (result.fits, flags_named(result)) == (None, ["--task"])
    assert "Cannot tell" in render(result)


def test_a_job_that_is_itself_too_close_to_call_gets_no_range(formula):
    result = ask(length(7200, 16384), sequence_length=7500)
    assert "Too close to call: the GPU is 5.0 GiB short" in render(result)


@pytest.mark.parametrize(
    ("limit", "given", "is_said"), [(16384, None, True), (64, None, False), (64, 16384, False)]
)
def test_a_job_that_does_not_fit_at_its_limit_says_so(formula, tmp_path, limit, given, is_said):
    Path(tmp_path, "ds.json").write_text(json.dumps(CONFIG))
    source = Source(None, f"deepspeed --num_gpus 2 a.py --deepspeed {tmp_path}/ds.json --max_length {limit}")
    result = answer(source, Flags(model="model", gpu_memory=80, sequence_length=given), looks_further=False)
    assert ("rows at the launch's limit" in render(result)) == is_said


def test_split_rows_are_shown(formula):
    result = ask(sequence_parallel=SequenceParallel(2), world_size=2)
    assert "each row on 2 ranks" in render(result)
    assert as_json(result)["job"]["sequence_parallel_size"] == 2


def test_the_task_and_a_second_model_are_shown(formula):
    result = ask(step=Step("dpo", "tiled", (Companion("reference"),)))
    assert "Task: dpo, with a reference model and a loss in tiles" in render(result)
    assert as_json(result)["job"].items() >= {"task": "dpo", "loss": "tiled"}.items()
    assert "Task" not in render(ask())


def test_the_largest_micro_batch_names_the_length_that_was_assumed(formula):
    question = Question(WORKLOAD, None, None, (length(256, 2048),), ())
    assert "only if no row is longer than 1,024 tokens" in render(answer_question(question))
