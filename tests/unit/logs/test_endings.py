"""Logs that only look as if training had ended, begun or failed."""

import os

import pytest

from ds_guard.ops.monitor.text_log import TextLog
from tests.support.logs import read

STEPS = "step 1/9 loss 2.0\nstep 2/9 loss 1.9\n"


def full_bar(label, postfix=""):
    return f"{label}: 100%|###| 20/20 [00:02<00:00, 9.6it/s{postfix}]\n"


@pytest.mark.parametrize(
    ("text", "at_once", "when_quiet"),
    [
        (full_bar("Epoch 10/10", ", loss=0.1"), "finished", "finished"),
        (full_bar("Epoch 9/10", ", loss=0.1"), "running", "finished"),
        (full_bar("Epoch 1/10", ", loss=0.1"), "running", "stalled"),
        (full_bar("Epoch 0", ", train_loss=0.1"), "running", "finished"),
        (
            full_bar("Epoch 0", ", train_loss=0.1") + "`Trainer.fit` stopped: reached.\n",
            "finished",
            "finished",
        ),
        ("Epoch 1/10 step 20/20 loss 0.1\n", "running", "stalled"),
        ("epoch 2.5 step 20/20 loss 0.1\n", "finished", "finished"),
        (full_bar("Train dataset reference log probs"), "running", "stalled"),
        (full_bar("Capturing CUDA graph shapes"), "running", "stalled"),
        (
            STEPS + "--- Logging error ---\nTraceback (most recent call last):\nTypeError: x\n",
            "running",
            "stalled",
        ),
        (STEPS + "Exception ignored in: <f>\nOSError: x\nKeyError: y\n", "stopped", "stopped"),
    ],
)
def test_state(tmp_path, text, at_once, when_quiet):
    path = tmp_path / "train.log"
    path.write_text(text)
    states = []
    for _ in range(2):
        log = TextLog(path)
        states.append(log.status(stall_timeout=600).state)
        log.close()
        os.utime(path, (1e9, 1e9))
    assert states == [at_once, when_quiet]


@pytest.mark.parametrize(
    ("text", "phase"),
    [
        ("Step 1/3: preparing the dataset\n", "start-up"),
        ("Step 1/3: 40 ms\n", "training"),
        (STEPS + "Evaluating iter 7/25\n", "evaluation"),
        (STEPS + "Evaluating iter 25/25\nstep 3/9 loss 1.8\n", "training"),
    ],
)
def test_phase(text, phase):
    assert read(text).progress.phase == phase
