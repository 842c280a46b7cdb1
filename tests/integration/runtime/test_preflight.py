"""The validation half of `initialize`, on real ranks."""

import base64
import copy
import json
import logging
from argparse import Namespace
from unittest import mock

import pytest

from ds_guard import ConfigError, GuardConfig
from tests.support import oracle
from tests.support.cpu import prepare_deepspeed

BATCH = {"train_micro_batch_size_per_gpu": 2}
BAD_OPTIMIZER = {"optimizer": {"type": "Nope", "params": {"lr": "x"}}}
BAD_SCHEDULER = {"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": "x"}}}


def verdict(guard=None, **arguments):
    """The keys of the errors that `check` raises, and the lines that it logs."""
    prepare_deepspeed()
    from ds_guard.runtime import preflight

    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    preflight.logger.addHandler(handler)
    before = copy.deepcopy(arguments.get("config"))
    try:
        preflight.check(arguments, guard)
        keys = []
    except ConfigError as error:
        keys = [finding.key for finding in error.findings]
        assert all(finding.message in str(error) for finding in error.findings)
    finally:
        preflight.logger.removeHandler(handler)
    assert arguments.get("config") == before
    return keys, lines


def errors(ranks, config, **arguments):
    answers = ranks.run(verdict, config=config, **arguments)
    assert all(keys == answers[0][0] for keys, _ in answers)
    return answers[0][0]


class OneReplica:
    def get_data_parallel_world_size(self):
        return 1


@pytest.mark.core
def test_every_rank_gets_every_error_and_one_rank_logs(two_ranks):
    config = {**BATCH, **BAD_OPTIMIZER, "zero_optimization": {"stag": 2}, "gradient_cliping": 1}
    (keys, lines), (other_keys, other_lines) = two_ranks.run(verdict, config=config)
    assert sorted(keys) == sorted(other_keys) == ["optimizer.type", "zero_optimization.stag"]
    assert len(lines) == 1 and "gradient_clipping" in lines[0]
    assert other_lines == []


@pytest.mark.core
def test_blocks_that_arguments_replace_are_passed_over(one_rank):
    config = {**BATCH, **BAD_OPTIMIZER, **BAD_SCHEDULER}
    assert errors(one_rank, config, optimizer="own") == ["scheduler.params.warmup_num_steps"]
    assert errors(one_rank, config, lr_scheduler="own") == ["optimizer.type"]
    assert errors(one_rank, config, optimizer="own", lr_scheduler="own") == []


def infer(config):
    import torch

    import ds_guard

    prepare_deepspeed()
    engine, *_ = ds_guard.initialize(model=oracle.tiny_model(), config=config)
    return tuple(engine(torch.ones(2, 8, device=engine.device)).shape)


@pytest.mark.core
def test_inference_is_not_blocked_by_what_only_training_reads(one_rank):
    config = {**BATCH, **BAD_SCHEDULER, "gradient_clipping": "auto", "zero_optimization": {"stage": 3}}
    assert one_rank.run(infer, config) == [(2, 1)]
    assert "gradient_clipping" in errors(one_rank, config, optimizer="own")


@pytest.mark.core
def test_the_data_parallel_size_comes_from_the_mpu_or_the_mesh(two_ranks):
    config = {**BATCH, "train_batch_size": 2, "gradient_accumulation_steps": 1}
    assert errors(two_ranks, config) == ["train_batch_size"]
    assert errors(two_ranks, config, mpu=OneReplica()) == []
    assert errors(two_ranks, config, mpu=Namespace()) == []
    assert errors(two_ranks, config, mesh_param=(1, 2)) == []
    assert errors(two_ranks, config | {"sequence_parallel_size": 2, "data_parallel_size": 1}) == []
    assert errors(two_ranks, config | {"train_batch_size": 4}, mpu=OneReplica()) == ["train_batch_size"]


def pipeline_verdict(config):
    import torch

    model = prepare_deepspeed().PipelineModule([torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)], num_stages=2)
    return verdict(config=config, model=model)[0]


def test_pipeline_stages_are_no_replicas(two_ranks):
    config = {**BATCH, "train_batch_size": 2, "gradient_accumulation_steps": 1}
    assert two_ranks.run(pipeline_verdict, config) == [[], []]


@pytest.mark.core
def test_the_fp16_checks_hold_unless_ignored(one_rank):
    config = {**BATCH, "fp16": {"enabled": True, "loss_scale_window": 0, "loss_scale": 0}}
    assert errors(one_rank, config, optimizer="own") == ["fp16.loss_scale_window"]
    guard = GuardConfig(ignore=["loss-scale-window"])
    assert errors(one_rank, config, optimizer="own", guard=guard) == []
    block = {"ds_guard": {"ignore": ["loss-scale-window"]}}
    assert errors(one_rank, config | block, optimizer="own") == []
    config["fp16"]["loss_scale"] = float("inf")
    assert errors(one_rank, config, optimizer="own") == ["fp16.loss_scale"]


@pytest.mark.core
@pytest.mark.parametrize(
    "settings",
    [
        {"min_loss_scale": 0.5},
        {"min_loss_scale": 0},
        {"min_loss_scale": -1},
        {"min_loss_scale": True},
        {"loss_scale_window": -1},
        {"loss_scale": -8},
        {"opt_level": "O2"},
        {"enabled": False, "loss_scale_window": "x"},
        {"hysteresis": 0},
    ],
)
def test_an_fp16_block_is_refused_only_if_the_release_fails_on_it(one_rank, settings):
    config = {**BATCH, "fp16": {"enabled": True, **settings}, "zero_optimization": {"stage": 1}}
    [failure] = one_rank.run(oracle.failure, config)
    assert bool(errors(one_rank, config, optimizer="own")) == bool(failure)
    assert bool(one_rank.run(oracle.guarded_failure, config)[0]) == bool(failure)


def verdict_with_a_stricter_model(config):
    from pydantic import Field

    from ds_guard.config import fp16_model

    class Stricter(fp16_model.GuardedFP16Config):
        hysteresis: int = Field(2, le=3)

    with mock.patch.object(fp16_model, "GuardedFP16Config", Stricter):
        return verdict(config=config)[0]


def test_the_fp16_block_really_goes_through_the_model(one_rank):
    config = {**BATCH, "fp16": {"enabled": True, "hysteresis": 4}}
    assert one_rank.run(verdict_with_a_stricter_model, config) == [["fp16.hysteresis"]]


def verdict_of_an_extended_deepspeed(config):
    import torch
    from deepspeed.runtime.zero import config as zero

    class Extended(zero.DeepSpeedZeroConfig):
        brand_new: bool = False

    class Ours(torch.optim.SGD):
        def __init__(self, params, gusto=1):
            super().__init__(params)

    with (
        mock.patch.object(zero, "DeepSpeedZeroConfig", Extended),
        mock.patch.object(torch.optim, "Ours", Ours, create=True),
    ):
        return verdict(config=config)


@pytest.mark.core
def test_the_installed_deepspeed_outranks_the_data(one_rank):
    optimizer = {"type": "Ours", "params": {"gusto": 2}}
    config = {**BATCH, "zero_optimization": {"stage": 0, "brand_new": True}, "optimizer": optimizer}
    [(keys, lines)] = one_rank.run(verdict_of_an_extended_deepspeed, config)
    assert keys == []
    assert "brand_new" in lines[0]
    assert sorted(errors(one_rank, config)) == ["optimizer.type", "zero_optimization.brand_new"]


def verdict_as_release(version, config):
    with mock.patch.object(prepare_deepspeed(), "__version__", version):
        return verdict(config=config, optimizer="own")[0]


@pytest.mark.parametrize("version", ["0.99.0+abc123", "0.14.5", "[none]"])
def test_a_release_outside_the_data_blocks_only_on_what_it_confirms(one_rank, version):
    config = {**BATCH, "gradient_clipping": "1"}
    assert one_rank.run(verdict_as_release, version, config) == [[]]
    config["zero_optimization"] = {"stage": 9}
    assert one_rank.run(verdict_as_release, version, config) == [["zero_optimization.stage"]]


def loaded(arguments):
    from ds_guard.runtime.preflight import load_config

    config = load_config(arguments)
    assert config is not arguments.get("config") or config is None
    return config


def test_every_way_of_giving_a_config(one_rank, tmp_path):
    config = {**BATCH, "zero_optimization": {"stage": 9}}
    path = tmp_path / "named_like.yaml"
    path.write_text("// Hjson\n" + json.dumps(config))
    for arguments in (
        {"config": config},
        {"config_params": config},
        {"config": str(path)},
        {"config": base64.urlsafe_b64encode(json.dumps(config).encode()).decode()},
        {"args": Namespace(deepspeed_config=str(path))},
    ):
        assert one_rank.run(loaded, arguments) == [config]
        assert one_rank.run(verdict, **arguments)[0][0] == ["zero_optimization.stage"]
    assert one_rank.run(loaded, {}) == [None]
    assert one_rank.run(verdict) == [([], [])]
    assert errors(one_rank, str(tmp_path / "gone.json")) == [None]


def settings_of(config, guard):
    from ds_guard.runtime.preflight import resolve_settings

    try:
        return resolve_settings(config, guard)
    except ConfigError as error:
        return [finding.key for finding in error.findings]


def test_fields_set_on_the_guard_outrank_the_block(one_rank):
    config = {"ds_guard": {"max_consecutive": 3, "on_nonfinite": "raise"}}
    [settings] = one_rank.run(settings_of, config, GuardConfig(on_nonfinite="skip"))
    assert (settings.max_consecutive, settings.on_nonfinite) == (3, "skip")
    assert one_rank.run(settings_of, {"ds_guard": {"max_consecutiv": 3}}, None) == [
        ["ds_guard.max_consecutiv"]
    ]
    assert one_rank.run(settings_of, {"ds_guard": 3}, None) == [["ds_guard"]]
