"""The report and the manifest of a real guarded run."""

import json

import pytest

from ds_guard.ops.manifest import render_manifest
from ds_guard.ops.report.page import render_report


def train_with_one_bad_step(run_dir):
    import torch

    import ds_guard

    model = torch.nn.Sequential()
    model.add_module("<first>", torch.nn.Linear(4, 1))
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-3, "torch_adam": True}},
        "comet": {"enabled": False, "api_key": "s3cret"},
    }
    guard = ds_guard.GuardConfig(run_dir=run_dir, progress_every=1)
    engine, *_ = ds_guard.initialize(
        model=model, model_parameters=model.parameters(), config=config, guard=guard
    )
    for step in range(1, 5):
        factor = float("inf") if (step, engine.global_rank) == (2, 1) else 1.0
        engine.backward(engine(torch.ones(2, 4)).sum() * factor)
        engine.step()
    engine.save_checkpoint(str(run_dir / "saved"))


@pytest.mark.fast
def test_both_tell_what_happened(two_ranks, tmp_path):
    two_ranks.run(train_with_one_bad_step, tmp_path)
    page, text = render_report(tmp_path), render_manifest(tmp_path)
    assert "s3cret" not in page + text
    assert all(part in page for part in ("Step 2", "&lt;first&gt;.weight", 'aria-label="Gradient absmax'))
    manifest = json.loads(text)
    assert (manifest["world_size"], manifest["steps"]["last"], manifest["steps"]["skipped"]) == (2, 4, 1)
    assert [(incident["step"], incident["ranks"]) for incident in manifest["incidents"]] == [(2, [1])]
    assert 10**8 < manifest["memory"]["peak"] < manifest["memory"]["capacity"] and "Peak memory, host" in page
    (checkpoint,) = manifest["checkpoints"]
    assert (checkpoint["path"], len(checkpoint["sha256"])) == ("saved/global_step4", 64)
