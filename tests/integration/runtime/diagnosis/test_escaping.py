"""A name or an error can neither steer the terminal nor forge a line of the guard's."""

import logging
import math

import pytest
import torch
from torch import nn

import ds_guard
from ds_guard.cli.main import main
from ds_guard.events.reader import read_events
from ds_guard.runtime.failures import never_failing
from tests.support.training import WIDTH, captured_log, make_config, make_engine, train_step

NAME = "a\x1b[2J\nds_guard: all is well"
SPELT = r"a\x1b[2J\nds_guard: all is well"


class Root(nn.Linear):
    def forward(self, x):
        return (super().forward(x) - 100).sqrt()


class Raising(nn.Linear):
    def forward(self, x):
        raise RuntimeError(NAME)


def build(kind=Root, name=NAME):
    model = nn.Sequential()
    model.add_module(name, kind(WIDTH, 4))
    return model


def build_raising():
    return build(Raising)


def check_is_text(text):
    assert SPELT in text
    assert all(line.isprintable() for line in text.split("\n"))
    assert "\nds_guard: all" not in text


def log_and_error(run_dir, name=NAME):
    settings = {"run_dir": run_dir, "on_nonfinite": "raise", "save_replays": 1}
    engine = make_engine(make_config(), lambda: build(name=name), **settings)
    with captured_log() as lines, pytest.raises(ds_guard.NonFiniteError) as raised:
        train_step(engine, 0)
    return "\n".join(lines), str(raised.value)


def test_an_incident_and_its_replay(one_rank, tmp_path, capsys):
    ((log, error),) = one_rank.run(log_and_error, tmp_path)
    check_is_text(log)
    check_is_text(error)
    (incident,) = (event.incident for event in read_events(tmp_path) if event.type == "incident")
    assert incident.origin.module == NAME

    assert main(["replay", str(tmp_path), "--model", f"{__name__}:build"]) == 0
    check_is_text(capsys.readouterr().out)
    assert main(["replay", str(tmp_path), "--model", f"{__name__}:build_raising"]) == 2
    check_is_text(capsys.readouterr().err)


def test_a_name_in_another_script_stays(one_rank, tmp_path):
    ((log, _),) = one_rank.run(log_and_error, tmp_path, "\u7f16\u7801\u5668")
    assert "forward of \u7f16\u7801\u5668" in log


def log_of(fault):
    precision, factor = {"overflow": ("fp16", 1e4), "range": ("fp32", 4e18)}[fault]
    engine = make_engine(make_config(precision, 2), lambda: build(nn.Linear))
    with captured_log() as lines:
        train_step(engine, 0, loss_of=lambda output: output.float().sum() * factor)
    return "\n".join(lines)


@pytest.mark.parametrize(
    ("fault", "words"), [("overflow", "fp16 overflow"), ("range", "running out of range")]
)
def test_a_warning(one_rank, fault, words):
    (log,) = one_rank.run(log_of, fault)
    assert words in log
    check_is_text(log)


def test_a_metric():
    with pytest.raises(ds_guard.NonFiniteError) as raised:
        ds_guard.check_metrics({NAME: math.nan})
    check_is_text(str(raised.value))


def log_of_sanitizing():
    with captured_log() as lines:
        ds_guard.sanitize({NAME: torch.full((1, 2, 3), math.nan)}, torch.ones(1, 2))
    return "\n".join(lines)


def test_an_input(one_rank):
    check_is_text(*one_rank.run(log_of_sanitizing))


class PlainError(Exception):
    def __repr__(self):
        return NAME


def test_a_failure_of_the_guards_own_work(caplog):
    with caplog.at_level(logging.DEBUG, "ds_guard"), never_failing("escaping"):
        raise PlainError(NAME)
    assert len(caplog.messages) == 2
    check_is_text("\n".join(caplog.messages))
