"""Saving a faulty micro-batch, and `ds-guard replay`."""

import os
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from ds_guard.cli.main import main
from tests.support.training import Net, make_batch, make_config, make_engine, mean_square, same_on_all

MODEL = f"{__name__}:Fragile"
STORED = Path(__file__).parent / "stored/replay-v1.pt"


class Logarithm(nn.Module):
    def forward(self, hidden, weights):
        return hidden * weights.log()


class Fragile(Net):
    def __init__(self):
        super().__init__()
        self.weighting = Logarithm()

    def forward(self, x, weights):
        hidden = nn.functional.dropout(self.first(x), 0.5)
        return self.last(self.weighting(self.middle(hidden), weights))


def run_with_faults(stage, run_dir, **settings):
    engine = make_engine(make_config("bf16", stage), Fragile, run_dir=run_dir, **settings)
    for step in range(1, 7):
        batch = make_batch(engine, step)
        weights = torch.full_like(batch, 2)
        if step % 2 == 0 and dist.get_rank() == 1:
            weights[3, 0] = -1
        if step == 2:
            engine.save_16bit_model(run_dir, "weights.bin")
        engine.backward(mean_square(engine(batch, weights=weights)))
        engine.step()
    return [incident.replay_file for incident in engine.ds_guard.incidents]


@pytest.mark.parametrize("stage", [2, 3])
def test_replay_shows_layers_operation_and_source(two_ranks, tmp_path, stage, capsys):
    files = same_on_all(two_ranks.run(run_with_faults, stage, tmp_path, save_replays=2))
    assert [file and Path(file).name for file in files] == ["step2-rank1.pt", "step4-rank1.pt", None]

    assert main(["replay", str(tmp_path), "--model", MODEL, "--weights", str(tmp_path / "weights.bin")]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[:2] == ["step 2, rank 1, micro-batch 1", "the weights are those of the incident"]
    assert [(row.split()[0], row.split()[2]) for row in lines[4:-4]] == [
        ("first", "0"),
        ("middle", "0"),
        ("weighting", "1"),
    ]
    assert lines[-3] == "origin   forward of weighting, sample 3: log gave NaN"
    assert lines[-1].strip() == "return hidden * weights.log()"

    assert main(["replay", files[1], "--model", f"{__file__}:Fragile"]) == 0
    assert "not the weights of the incident: 6 of 6 tensors differ" in capsys.readouterr().out


@pytest.mark.parametrize("settings", [{}, {"save_replays": 1, "max_replay_bytes": 100}])
def test_nothing_is_saved_unasked_or_past_the_limit(two_ranks, tmp_path, settings):
    assert two_ranks.run(run_with_faults, 0, tmp_path, **settings) == [[None] * 3] * 2
    assert not list(tmp_path.glob("replays/*"))


def test_format_version_1_still_opens(capsys):
    assert main(["replay", str(STORED), "--model", MODEL]) == 0
    assert "forward of weighting, sample 3" in capsys.readouterr().out


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize(
    ("damage", "model", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:500]), MODEL, "truncated"),
        (lambda path: path.write_bytes(b""), MODEL, "truncated"),
        (lambda path: path.unlink(), MODEL, "no such file"),
        (lambda path: torch.save({"a": 1}, path), MODEL, "not a ds_guard replay file"),
        (lambda path: torch.save({**torch.load(path), "version": 99}, path), MODEL, "upgrade ds_guard"),
        (lambda path: torch.save(MakesAFolder(f"{path}.ran"), path), MODEL, "objects other than tensors"),
        (lambda path: None, "absent_module:build", "No module named 'absent_module'"),
        (lambda path: None, "builtins:dict", "not a torch module"),
        (lambda path: None, "tests.support.training:Net", "the model failed on the saved batch"),
    ],
)
def test_bad_input_is_refused_with_its_cause(tmp_path, capsys, damage, model, message):
    path = Path(shutil.copy(STORED, tmp_path))
    damage(path)
    assert main(["replay", str(path), "--model", model]) == 2
    assert message in capsys.readouterr().err
    assert not Path(f"{path}.ran").exists()
