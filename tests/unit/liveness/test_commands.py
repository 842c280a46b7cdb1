"""Which command lines are the same job."""

import shlex

import pytest

from ds_guard.liveness.commands import digest_command, without_times


def is_same(one, other):
    return digest_command(shlex.split(one), "salt") == digest_command(shlex.split(other), "salt")


@pytest.mark.parametrize(
    "command",
    [
        "srun torchrun --rdzv-endpoint node{0}:29500 --rdzv_id={0} train.py",
        "srun bash -c 'torchrun --master_addr node{0} --master-port 2950{0} train.py'",
        "env CUDA_VISIBLE_DEVICES={0} accelerate launch --main_process_port {0} train.py",
        "deepspeed --hostfile hosts.{0} train.py --hub_token hf_rotated{0}",
    ],
)
def test_hosts_ports_and_secrets_make_no_other_job(command):
    assert is_same(command.format(1), command.format(2))


@pytest.mark.parametrize(
    "command", ["python train{}.py", "python train.py --fold {}", "torchrun --nnodes {} a.py"]
)
def test_any_other_word_does(command):
    assert not is_same(command.format(1), command.format(2))


@pytest.mark.parametrize(
    "stamp", ["v3-20261231-101500", "2026-12-31_10-15-00", "2026-12-31T10:15", "1798712100"]
)
def test_time_stamps_are_removed(stamp):
    assert without_times(f"out/{stamp}/model") == "out//model"


@pytest.mark.parametrize("name", ["fold-1", "v2-large", "data-20261231", "seed-1234", "checkpoint-20000000"])
def test_other_numbers_stay(name):
    assert without_times(name) == name
