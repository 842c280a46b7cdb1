"""Scanning and hashing show progress on a terminal, and nowhere else."""

import hashlib
import os
import pty
import sys

import pytest
import torch

from ds_guard.cli.main import main
from ds_guard.events.models import CheckpointEvent
from ds_guard.events.writer import EventWriter
from ds_guard.ops.hashes import list_files

COMMANDS = [("check-checkpoint", "scanning global_step1 ["), ("manifest", "hashing global_step1 [")]


@pytest.fixture
def run_dir(tmp_path):
    (tag := tmp_path / "global_step1").mkdir()
    torch.save({"module": {"w": torch.ones(4)}, "global_steps": 1}, tag / "mp_rank_00_model_states.pt")
    EventWriter(tmp_path).write(CheckpointEvent(action="saved", directory=str(tmp_path), tag=tag.name))
    return str(tmp_path)


@pytest.mark.parametrize(("command", "label"), COMMANDS)
def test_a_terminal_gets_a_line_that_is_erased(run_dir, monkeypatch, command, label):
    screen, device = pty.openpty()
    with open(device, "w") as terminal, open(screen, "rb", buffering=0) as shown:
        monkeypatch.setattr(sys, "stderr", terminal)
        assert main([command, run_dir]) == 0
        print("end", file=terminal, flush=True)
        text = shown.readline().decode()
    assert label in text
    assert text.endswith("\r\x1b[Kend\r\n")


@pytest.mark.parametrize("command", dict(COMMANDS))
def test_a_log_gets_nothing(run_dir, capsys, command):
    assert main([command, run_dir]) == 0
    out, err = capsys.readouterr()
    assert err == ""
    assert "%" not in out


def test_hashes_keep_the_order_of_the_names(tmp_path):
    contents = {f"{index:02}": os.urandom(index * 300_000) for index in range(12)}
    for name, data in contents.items():
        (tmp_path / name).write_bytes(data)
    assert list_files(tmp_path, hashes=True)["files"] == [
        {"path": name, "bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}
        for name, data in contents.items()
    ]
