"""Node-local storage, NVMe offload and Ulysses, as real DeepSpeed saves them."""

import contextlib
import json
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from ds_guard.checkpoints.layout import read_latest
from ds_guard.cli.main import main
from tests.integration.checkpoints.test_overwrites import RESTARTS, next_tick, verdict
from tests.support.choosing import choose_in, repair
from tests.support.ranks import Ranks
from tests.support.swap_files import swapping_to_files
from tests.support.training import RELEASE, WIDTH, Net, make_config, make_engine, train_step

pytestmark = pytest.mark.core


def save_two_steps(engine, directory):
    """The second save stops short of moving `latest`, and of its record."""
    for step in (1, 2):
        train_step(engine, step)
        engine.save_checkpoint(directory, save_latest=step == 1)
        next_tick()
    (Path(directory) / "global_step2/ds_guard_save.json").unlink(missing_ok=True)
    dist.barrier()


def repaired(directory):
    repair(directory, move_folders=False, say=print)
    return read_latest(directory)


def node_local_engine(stage, nodes):
    """With two nodes, each rank is the first of its own."""
    engine = make_engine(make_config("fp32", stage, checkpoint={"use_node_local_storage": True}))
    if nodes == 2:
        engine.local_rank = 0
        engine._configure_checkpointing(*[None] * (RELEASE < (0, 17)))
    return engine


def save_on_nodes(directory, stage, nodes):
    save_two_steps(node_local_engine(stage, nodes), f"{directory}/{dist.get_rank() % nodes}")


def resume_on_nodes(directory, stage):
    with mock.patch.dict(os.environ, RESTARTS):
        engine = node_local_engine(stage, 2)
    if RELEASE >= (0, 19):  # it loads no ZeRO shard unless all are on the node
        engine._load_zero_checkpoint = lambda *_, **__: True
    engine.load_checkpoint(f"{directory}/{dist.get_rank()}")
    return engine.global_steps


@pytest.mark.parametrize("stage", [2, 3])
def test_node_local_storage_on_one_node(two_ranks, tmp_path, stage):
    two_ranks.run(save_on_nodes, str(tmp_path), stage, 1)
    saves = tmp_path / "0"
    assert choose_in(saves).checkpoint.tag == "global_step2"
    for shard in sorted((saves / "global_step2").glob("*.pt")):
        kept = shard.read_bytes()
        shard.unlink()
        assert verdict(shard.parent)
        assert repaired(saves) == "global_step1"
        shard.write_bytes(kept)


@pytest.mark.parametrize("stage", [2, 3])
def test_node_local_storage_on_two_nodes(two_ranks, tmp_path, capsys, stage):
    two_ranks.run(save_on_nodes, str(tmp_path), stage, 2)
    first, second = tmp_path / "0", tmp_path / "1"
    for node in (first, second):
        assert main(["check-checkpoint", str(node), "--format", "json"]) == 0
        report = json.loads(capsys.readouterr().out)
        assert [(one["verdict"], one["problems"]) for one in report["checkpoints"]] == [
            ("unverified", [])
        ] * 2
    assert choose_in(first).checkpoint.tag == "global_step1"
    assert repaired(first) == "global_step1"
    assert repaired(second) != "global_step2"
    # Together the ranks see every shard.
    assert two_ranks.run(resume_on_nodes, str(tmp_path), stage) == [2, 2]
    (first / "latest").write_text("global_step2")
    next((second / "global_step2").glob("*optim_states.pt")).unlink()
    assert verdict(second / "global_step2") == ["missing", "unverified"]
    assert two_ranks.run(resume_on_nodes, str(tmp_path), stage) == [1, 1]
    shutil.rmtree(second / "global_step2")
    assert two_ranks.run(resume_on_nodes, str(tmp_path), stage) == [1, 1]


def test_node_local_storage_without_zero(two_ranks, tmp_path):
    two_ranks.run(save_on_nodes, str(tmp_path), 0, 2)
    os.truncate(next(tmp_path.glob("1/global_step2/*.pt")), 100)
    assert verdict(tmp_path / "0/global_step2") == ["unverified"]
    assert repaired(tmp_path / "0") == "global_step1"
    assert two_ranks.run(resume_on_nodes, str(tmp_path), 0) == [1, 1]
    shutil.rmtree(tmp_path / "1/global_step1")
    two_ranks.run(fail_to_resume_on_nodes, str(tmp_path))


def fail_to_resume_on_nodes(directory):
    with pytest.raises(RuntimeError, match="No other checkpoint is usable"):
        resume_on_nodes(directory, 0)


def wide_net():
    """DeepSpeed keeps what is smaller than 1 MiB in memory."""
    return torch.nn.Sequential(
        torch.nn.Linear(WIDTH, 2**16), torch.nn.Linear(2**16, 8), torch.nn.Linear(8, 4)
    )


def nvme_engine(directory):
    config = make_config("fp32", 3)
    offload = {"device": "nvme", "nvme_path": f"{directory}/nvme"}
    config["zero_optimization"] |= {"offload_optimizer": offload, "sub_group_size": 2**18}
    config["zero_optimization"]["reduce_bucket_size"] = 2**20
    return make_engine(config, wide_net)


def save_from_nvme(directory):
    with swapping_to_files():
        save_two_steps(nvme_engine(directory), f"{directory}/saves")


def resume_onto_nvme(directory):
    with swapping_to_files(), mock.patch.dict(os.environ, RESTARTS):
        engine = nvme_engine(directory)
        engine.load_checkpoint(f"{directory}/saves")
        resumed_at = engine.global_steps
        train_step(engine, 2)
        engine.save_checkpoint(f"{directory}/saves")
        next_tick()
        train_step(engine, 3)
        with pytest.raises(FileExistsError):
            engine.save_checkpoint(f"{directory}/saves", "global_step2")
    return resumed_at


@pytest.mark.skipif(RELEASE < (0, 18), reason="before this, ranks cannot both save their offload files")
def test_nvme_offload(two_ranks, tmp_path, capsys):
    two_ranks.run(save_from_nvme, str(tmp_path), timeout=600)
    saves, newest = tmp_path / "saves", tmp_path / "saves/global_step2"
    assert main(["check-checkpoint", str(saves)]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line for line in lines if not line.startswith(" ")] == [
        "global_step2: unverified",
        "global_step1: unverified",
        "`latest` names global_step1, so a restart resumes from it",
        "newest clean tag: none",
    ]
    files = sorted(newest.glob("offloaded_tensors/*/*"))
    assert len(files) == 2 * 2 * 3  # ranks, sub-groups on NVMe, and weights with two moments
    for file in files:
        kept = file.read_bytes()
        os.truncate(file, len(kept) // 2)
        assert verdict(newest) == ["truncated", "unverified"]
        file.unlink()
        assert verdict(newest) == ["missing", "unverified"]
        file.write_bytes(kept)
    assert repaired(saves) == "global_step1"
    assert two_ranks.run(resume_onto_nvme, str(tmp_path)) == [1, 1]
    assert (saves / "unusable-1-global_step2").is_dir()
    assert "torn" in verdict(newest)
    repair(saves, move_folders=True, say=print)
    assert read_latest(saves) == "global_step1"
    assert not newest.exists()


def save_with_ulysses(directory, stage):
    import deepspeed
    from deepspeed.runtime.sequence_parallel import parallel_state_sp as mpu

    if not mpu._SEQUENCE_PARALLEL_GROUP:
        mpu.initialize_sequence_parallel(2)
    module = Net()
    config = make_config("bf16", stage, sequence_parallel_size=2)
    engine = deepspeed.initialize(model=module, model_parameters=module.parameters(), config=config, mpu=mpu)[
        0
    ]
    engine.optimizer.step = torch.no_grad()(engine.optimizer.step)
    train_step(engine, 1)
    engine.save_checkpoint(directory)


def assert_complete_only_with_every_file(tag):
    assert verdict(tag) == []
    for shard in sorted(tag.glob("*.pt")):
        shard.rename(aside := tag.with_name("aside"))
        assert "missing" in verdict(tag), shard.name
        aside.rename(shard)


@pytest.mark.skipif(RELEASE < (0, 18), reason="this release cannot save with its own Ulysses")
def test_ulysses(tmp_path):
    with contextlib.closing(Ranks(2)) as ranks:  # its groups stay behind in DeepSpeed's globals
        for stage in (2, 3):
            ranks.run(save_with_ulysses, str(tmp_path / str(stage)), stage)
            assert_complete_only_with_every_file(tmp_path / str(stage) / "global_step1")
