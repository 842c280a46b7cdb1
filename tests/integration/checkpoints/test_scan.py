"""The scanner on checkpoints that real DeepSpeed wrote."""

import os

import pytest
import torch
import torch.distributed as dist

from ds_guard.checkpoints.layout import find_checkpoints
from ds_guard.checkpoints.scan import scan
from tests.support.choosing import choose_in
from tests.support.ranks import Ranks
from tests.support.training import RELEASE, WIDTH, Net, make_config, make_engine, train_step


class Masked(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("causal", torch.full((3, 3), -torch.inf).triu(1))
        self.first.bias.requires_grad = False


def save_clean_then_poisoned(directory, precision, stage):
    from deepspeed.utils import safe_get_full_fp32_param, safe_set_full_fp32_param

    engine = make_engine(make_config(precision, stage), Masked, guarded=False)
    train_step(engine, 1)
    engine.save_checkpoint(directory)
    train_step(engine, 2)
    parameter = engine.module.middle.weight
    values = safe_get_full_fp32_param(parameter).clone() if stage else parameter.data
    values[0, 0], values[-1, -1] = torch.nan, torch.inf
    if stage:
        safe_set_full_fp32_param(parameter, values)
    engine.save_checkpoint(directory)


def problems_in(directory):
    return {checkpoint.tag: list(scan(checkpoint)) for checkpoint in find_checkpoints(directory)}


def assert_every_lost_shard_is_noticed(directory, checkpoint):
    for shard in sorted(checkpoint.glob("*.pt")):
        kept = shard.read_bytes()
        os.truncate(shard, len(kept) // 2)
        assert ("truncated", shard.name) in [
            (p.kind, p.file) for p in problems_in(directory)[checkpoint.name]
        ]
        shard.unlink()
        assert ("missing", shard.name) in [(p.kind, p.file) for p in problems_in(directory)[checkpoint.name]]
        shard.write_bytes(kept)


@pytest.mark.parametrize(
    ("precision", "stage"),
    [("fp32", 0), ("bf16", 0), ("fp16", 0), ("bf16-accumulate-fp32", 1), ("fp16", 2), ("bf16", 3)],
)
def test_names_the_bad_parameter(two_ranks, tmp_path, precision, stage):
    if RELEASE == (0, 17, 6) and precision.startswith("bf16") and stage < 2:
        pytest.skip("this release saves no optimizer state here, and cannot load the checkpoint")
    two_ranks.run(save_clean_then_poisoned, str(tmp_path), precision, stage)
    found = problems_in(tmp_path)
    assert found["global_step1"] == []
    bad = [one for one in found["global_step2"] if one.role == ("fp32 weights" if stage else "weights")]
    assert {one.tensor for one in found["global_step2"]} == {"middle.weight"}
    assert (sum(one.nan for one in bad), sum(one.inf for one in bad)) == (1, 1)
    assert choose_in(tmp_path).checkpoint.tag == "global_step1"
    assert_every_lost_shard_is_noticed(tmp_path, tmp_path / "global_step1")


def save_poisoned_moment(directory, stage):
    import deepspeed
    from deepspeed.utils import safe_set_full_optimizer_state

    torch.manual_seed(0)
    module = Net()
    config = make_config("bf16", stage)
    config["zero_optimization"]["sub_group_size"] = 20
    groups = [{"params": [p for p in module.parameters() if p.dim() == dim]} for dim in (2, 1)]
    engine = deepspeed.initialize(model=module, model_parameters=groups, config=config)[0]
    engine.optimizer.step = torch.no_grad()(engine.optimizer.step)
    train_step(engine, 1)
    if stage == 3:
        safe_set_full_optimizer_state(
            module.last.bias, torch.full((4,), torch.inf, device=engine.device), "exp_avg_sq"
        )
    elif mapping := module.last.bias._hp_mapping:  # the setter fails for a second group under ZeRO-2
        moments = engine.basic_optimizer.state[engine.optimizer.single_partition_of_fp32_groups[1]]
        place = mapping.hp_fragment_address
        moments["exp_avg_sq"].narrow(0, place.start, place.numel).fill_(torch.inf)
    engine.save_checkpoint(directory)


@pytest.mark.core
@pytest.mark.parametrize("stage", [2, 3])
def test_names_optimizer_state_across_groups(two_ranks, tmp_path, stage):
    two_ranks.run(save_poisoned_moment, str(tmp_path), stage)
    found = problems_in(tmp_path)["global_step1"]
    assert {(one.tensor, one.role) for one in found} == {("last.bias", "exp_avg_sq")}
    assert sum(one.inf for one in found) == 4


class OddSizes(torch.nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.bias.requires_grad = False


def save_with_nan_in_the_last_places(directory):
    engine = make_engine(make_config(stage=3), OddSizes, guarded=False)
    for tag, rank in (("padding", 1), ("values", 0)):
        if dist.get_rank() == rank:
            engine.optimizer.fp32_partitioned_groups_flat[0].data[-1] = torch.nan
            engine.module.bias.ds_tensor.data[-1] = torch.nan
        engine.save_checkpoint(directory, tag)


@pytest.mark.core
def test_zero3_padding_may_hold_anything(two_ranks, tmp_path):
    two_ranks.run(save_with_nan_in_the_last_places, str(tmp_path))
    found = problems_in(tmp_path)
    assert found["padding"] == []
    assert {(one.tensor, one.nan) for one in found["values"]} == {("weight", 1), ("bias", 1)}


def save_pipeline(directory):
    import deepspeed

    layers = [Masked(), torch.nn.Linear(2, WIDTH), torch.tanh, torch.nn.Linear(WIDTH, 2)]
    module = deepspeed.pipe.PipelineModule(layers, num_stages=2, partition_method="uniform")
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    engine = deepspeed.initialize(model=module, model_parameters=trained, config=make_config())[0]
    for step in (1, 2, 3):
        if step == 3 and dist.get_rank() == 1:
            layers[3].weight.data[0, 0] = torch.nan
        engine.global_steps = step
        engine.save_checkpoint(directory)


def test_a_pipeline(tmp_path):
    ranks = Ranks(2)  # a pipeline leaves its topology behind in DeepSpeed's globals
    try:
        ranks.run(save_pipeline, str(tmp_path))
    finally:
        ranks.close()
    found = problems_in(tmp_path)
    assert found["global_step1"] == found["global_step2"] == []
    assert [(one.tensor, one.nan) for one in found["global_step3"]] == [("3.weight", 1)]
    assert_every_lost_shard_is_noticed(tmp_path, tmp_path / "global_step2")
