"""initialize, attach, install and `python -m ds_guard.run`."""

import argparse
import base64
import copy
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import ds_guard
from ds_guard.events.reader import read_events
from tests.support import ROOT
from tests.support.ranks import free_port
from tests.support.training import Net, bad_gradient, captured_log, make_config, make_engine, train_step


def initialize_from(form, directory):
    import deepspeed

    config = make_config("bf16", 2, ds_guard={"max_consecutive": 4, "window": 7})
    untouched = copy.deepcopy(config)
    path = Path(directory, "ds.json")
    path.write_text(json.dumps(config))
    given = {
        "dict": {"config": config},
        "path": {"config": str(path)},
        "Path": {"config": path},
        "base64": {"config": base64.urlsafe_b64encode(path.read_bytes()).decode()},
        "config_params": {"config_params": config},
        "args": {"args": argparse.Namespace(deepspeed_config=str(path))},
    }[form]
    model = Net()
    engine, optimizer, loader, scheduler = ds_guard.initialize(
        model=model, model_parameters=model.parameters(), guard=ds_guard.GuardConfig(window=9), **given
    )
    assert type(engine) is deepspeed.DeepSpeedEngine
    assert (optimizer, loader, scheduler) == (engine.optimizer, None, engine.lr_scheduler)
    assert config == untouched
    return engine.ds_guard.settings.max_consecutive, engine.ds_guard.settings.window


@pytest.mark.core
@pytest.mark.parametrize("form", ["dict", "path", "Path", "base64", "config_params", "args"])
def test_initialize_takes_every_form_of_config(one_rank, tmp_path, form):
    assert one_rank.run(initialize_from, form, tmp_path) == [(4, 9)]


def initialize_broken(run_dir):
    config = make_config("fp16")
    config["fp16"]["loss_scale_window"] = 0
    config["zero_optimization"]["stgae"] = 2
    with pytest.raises(ds_guard.ConfigError) as caught:
        make_engine(config, run_dir=run_dir)
    return sorted(finding.key for finding in caught.value.findings)


def test_one_config_error_holds_every_error(two_ranks, tmp_path):
    assert (
        two_ranks.run(initialize_broken, tmp_path)
        == [["fp16.loss_scale_window", "zero_optimization.stgae"]] * 2
    )
    assert [(event.type, event.reason) for event in read_events(tmp_path)] == [("stop", "config")]


def initialize_with_settings_in_the_config(run_dir, mistake):
    with pytest.raises(ds_guard.ConfigError):
        make_engine(
            make_config(**mistake | {"ds_guard": {"run_dir": run_dir, **mistake.get("ds_guard", {})}})
        )


@pytest.mark.parametrize("mistake", [{"train_batch_size": 3}, {"ds_guard": {"window": 0}}])
def test_a_run_dir_in_the_config_gets_the_stop_event(two_ranks, tmp_path, mistake):
    two_ranks.run(initialize_with_settings_in_the_config, str(tmp_path), mistake)
    assert [(event.type, event.reason) for event in read_events(tmp_path)] == [("stop", "config")]


def attach_twice():
    engine = make_engine(make_config(), guarded=False)
    guard = ds_guard.attach(engine, {"max_consecutive": 2})
    with captured_log() as log:
        assert ds_guard.attach(engine) is guard is engine.ds_guard
        assert ds_guard.attach(engine, ds_guard.GuardConfig()) is guard
    train_step(engine, 0, bad_gradient(engine, ranks=(0,)))
    with pytest.raises(TypeError, match="takes a DeepSpeed engine"):
        ds_guard.attach(engine.module)
    return len(guard.incidents), guard.settings.max_consecutive, log


def test_attach_keeps_the_first_guard(one_rank):
    warning = "ds_guard: this engine has a guard already, which keeps its settings"
    assert one_rank.run(attach_twice) == [(1, 2, [warning])]


def install_and_undo():
    import deepspeed

    def is_guarded(initialize, config):
        model = Net()
        parameters = model.parameters() if "optimizer" in config else None
        return hasattr(initialize(model=model, model_parameters=parameters, config=config)[0], "ds_guard")

    original = deepspeed.initialize
    ds_guard.install()
    ds_guard.install()
    imported = deepspeed.initialize
    inference = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
    during = [
        is_guarded(imported, make_config()),
        is_guarded(imported, inference),
        is_guarded(ds_guard.initialize, make_config()),
    ]
    ds_guard.uninstall()
    assert deepspeed.initialize is original
    return during, is_guarded(imported, make_config())


def test_install_can_be_undone_and_leaves_inference_alone(one_rank):
    assert one_rank.run(install_and_undo) == [([True, False, True], False)]


SCRIPT = """
import sys
from tests.support.cpu import prepare_deepspeed
from tests.support.training import bad_gradient, make_config, make_engine, train_step
import sibling

prepare_deepspeed()
assert __name__ == "__main__" and sys.argv[-2:] == ["--flag", "two words"], sys.argv
engine = make_engine(make_config(), guarded=False)
for step in range(3):
    train_step(engine, step, bad_gradient(engine, ranks=(0,) if step == 1 else ()))
if "--crash" in sys.argv:
    raise KeyError("the loader broke")
"""


@pytest.mark.parametrize("launcher", ["torchrun", "deepspeed", "accelerate"])
def test_run_guards_an_unchanged_script(tmp_path, launcher):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "sibling.py").touch()
    port, crash = str(free_port()), launcher == "torchrun"
    words = {
        "torchrun": [
            "torch.distributed.run",
            "--nproc-per-node=1",
            "--master-addr=127.0.0.1",
            "--master-port",
            port,
            "-m",
        ],
        "deepspeed": [
            "deepspeed.launcher.runner",
            "--num_gpus=1",
            "--master_addr=127.0.0.1",
            "--master_port",
            port,
            "--module",
        ],
        "accelerate": ["accelerate.commands.launch", "--cpu", "--num_processes=1", "-m"],
    }[launcher]
    environment = os.environ | {
        "DS_GUARD_RUN_DIR": str(tmp_path),
        "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)])),
        "DS_ACCELERATOR": "cpu",
    }
    if launcher == "accelerate":
        environment |= {
            "RANK": "0",
            "LOCAL_RANK": "0",
            "WORLD_SIZE": "1",
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": port,
        }
    script = [str(tmp_path / "train.py"), *["--crash"] * crash, "--flag", "two words"]
    done = subprocess.run(
        [sys.executable, "-m", *words, "ds_guard.run", *script],
        env=environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert (done.returncode != 0) == crash, done.stderr
    assert "ds_guard: step 2 skipped" in done.stderr
    stop = list(read_events(tmp_path))[-1]
    assert (stop.step, stop.reason, "the loader broke" in stop.message) == (
        3,
        "error" if crash else "finished",
        crash,
    )


def test_run_refuses_a_missing_script():
    done = subprocess.run(
        [sys.executable, "-m", "ds_guard.run", "absent.py"], capture_output=True, text=True, timeout=60
    )
    assert (done.returncode, done.stderr) == (2, "ds_guard.run: error: no such script: absent.py\n")
