"""Estimates and lower bounds, against the peaks of real training."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers

from benchmarks.measured_memory import measure, random_workload, write_model
from benchmarks.memory_setups import random_setup
from ds_guard.fit.workload import Lora
from ds_guard.memory.bounds import States
from ds_guard.memory.parameters import KNOWN_TYPES, fewest_parameters
from tests.support.fitting import fit_error_under

pytestmark = pytest.mark.long


@pytest.mark.parametrize(
    "seeds",
    [
        range(4),
        pytest.param(range(4, 8), marks=[pytest.mark.core, pytest.mark.extended]),
        pytest.param(range(8, 12), marks=pytest.mark.extended),
    ],
    ids=str,
)
def test_the_peak_is_within_five_percent_and_above_the_lower_bound(seeds, estimator, tmp_path):
    workloads = [random_workload(seed, tmp_path) for seed in seeds]
    for workload, real in zip(workloads, measure(workloads), strict=True):
        estimate = estimator.estimate(workload)
        assert estimate.peak.size == pytest.approx(real.peak, rel=0.05), workload
        assert estimate.between_steps == pytest.approx(real.between_steps, rel=0.02), workload
        assert sum(estimate.peak.parts.values()) == estimate.peak.size
        parameters = fewest_parameters(json.loads(Path(workload.model, "config.json").read_text()))
        states = States(
            parameters,
            trainable=0 if workload.lora else parameters,
            stage=max(workload.stage, 1),
            world_size=workload.world_size,
            optimizer_bytes=8 * (workload.optimizer == "adamw"),
            has_fp32_copy=workload.precision != "fp32",
        )
        assert 0 < states.on_gpu() < real.between_steps + states.gradients <= real.peak


@pytest.mark.parametrize(
    "seeds",
    [
        (7, 1, 2, 12),
        pytest.param((16, 17, 18, *range(20, 32)), marks=pytest.mark.extended),
        pytest.param(
            (19,), marks=[pytest.mark.extended, pytest.mark.xfail(reason="2.7 MiB low", strict=True)]
        ),
    ],
    ids=str,
)
def test_the_peak_of_trl_s_trainers_is_within_five_percent(seeds, estimator, tmp_path):
    workloads = [random_setup(seed, tmp_path).workload(tmp_path) for seed in seeds]
    assert (
        len({one.step.task for one in workloads})
        == len({one.stage for one in workloads})
        == min(len(seeds), 4)
    )
    for workload, real in zip(workloads, measure(workloads), strict=True):
        estimate = estimator.estimate(workload)
        assert estimate.peak.size == pytest.approx(real.peak, rel=0.05), workload
        assert estimate.between_steps == pytest.approx(real.between_steps, rel=0.05), workload


@pytest.mark.extended
def test_the_peak_of_trl_s_grpo_is_within_five_percent(estimator, tmp_path):
    workloads = [random_setup(seed, tmp_path, task="grpo").workload(tmp_path) for seed in range(1000, 1004)]
    for workload, real in zip(workloads, measure(workloads), strict=True):
        assert estimator.estimate(workload).peak.size == pytest.approx(real.peak, rel=0.05), workload


@pytest.mark.extended
@pytest.mark.parametrize("framework", ["llamafactory", "swift"])
def test_the_peak_of_each_task_of_a_framework_is_within_five_percent(framework):
    done = fit_error_under(framework, f"--framework={framework}", "--seed=2000", "--cases=7")
    assert re.search(r"^allocated +7 of 7 within 5%", done.stdout, re.M), done.stdout + done.stderr[-2000:]


def test_the_stand_ins_hold_what_bitsandbytes_does(estimator, tmp_path):
    base = random_workload(0, tmp_path)
    config = base.config | {
        "bf16": {"enabled": True},
        "fp16": {},
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 1000},
    }
    base = replace(
        base,
        model=write_model(tmp_path / "llama", "llama", 512),
        config=config,
        lora=None,
        sequence_length=16,
    )
    workloads = [
        replace(base, optimizer="adamw-8bit"),
        replace(base, optimizer="adamw", lora=Lora(8), is_4bit=True),
    ]
    for workload, real in zip(workloads, measure(workloads), strict=True):
        assert estimator.estimate(workload).between_steps == pytest.approx(real.between_steps, rel=0.02)


@pytest.mark.parametrize("kind", sorted(KNOWN_TYPES))
def test_the_count_from_a_config_is_just_below_the_real_one(kind):
    config = transformers.AutoConfig.for_model(
        kind, tie_word_embeddings=True, num_hidden_layers=4, pad_token_id=0
    )
    with torch.device("meta"):
        real = sum(
            weight.numel() for weight in transformers.AutoModelForCausalLM.from_config(config).parameters()
        )
    assert 0.65 * real < fewest_parameters(config.to_dict()) <= real
