"""The files in logs/ are the output of tests/support/faulty_*.py on two real ranks, with paths shortened."""

import math
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.logs import bar, parse

LOGS = Path(__file__).with_name("logs")


def counts(*lines):
    status = parse("".join(f"{line}\n" for line in lines))
    return status.nonfinite_events, status.consecutive_nonfinite


@pytest.mark.parametrize("piece", [1, 97, 2**20])
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        # Steps 18 to 20, the evaluation at step 20, and the one after training.
        ("trainer_with_bar", {"step": 20, "total_steps": 20, "nonfinite_events": 5, "skipped_steps": 3}),
        ("trainer_two_nodes", {"step": None, "nonfinite_events": 5, "consecutive_nonfinite": 5}),
        (
            "deepspeed_two_ranks_fp16",
            {
                "step": 20,
                "nonfinite_events": 4,
                "consecutive_nonfinite": 4,
                "skipped_steps": 6,
                "loss_scale": 4096,
            },
        ),
    ],
)
def test_real_logs(name, expected, piece):
    status = parse((LOGS / f"{name}.log").read_bytes(), piece)
    assert status.model_dump(include=set(expected)) == expected
    assert status.state == "diverged"


def test_a_real_log_cut_off_during_evaluation_keeps_the_training_step():
    data = (LOGS / "trainer_with_bar.log").read_bytes()
    status = parse(data[: data.index(b"{'eval_loss'")])
    assert (status.state, status.step, status.total_steps, status.loss) == ("running", 14, 20, 5.343)
    assert (status.nonfinite_events, status.consecutive_nonfinite) == (0, 0)


@pytest.mark.parametrize(
    "line",
    [
        "{'loss': nan, 'grad_norm': inf, 'eval_loss': -inf}",
        "{'loss': 'NaN'}",
        '{"eval_loss": Infinity}',
        '{"loss": 0.5, "grad_norm": "+INF"}',
        r'{"message": "{\"loss\": \"nan\"}"}',
        "step 3 | loss=-nan | lr=1e-4",
        "2026-01-01 10:00:00 INFO train/loss: Inf.",
        "loss: tensor(nan, device='cuda:0')",
        "{'loss': np.float32(nan)}",
        "steps: 10 loss: nan iter time (s): 0.1",
        "iter 5 loss nan lr 0.001",
        "lm loss: 2.5E+00 | loss scale: 1.0 | grad norm: nan |",
        "\x1b[1mloss\x1b[0m: \x1b[31mnan\x1b[0m",
        "  eval_loss               =        nan",
    ],
)
def test_one_event(line):
    assert counts(line) == (1, 1)


@pytest.mark.parametrize(
    "line",
    [
        "[INFO] loss: info about inference with nanoGPT",
        "loss=nanoGPT grad_norm: infinite eval_loss=inference",
        "logging_nan_inf_filter=True,",
        "max_grad_norm=inf, best_loss=inf, best loss: inf, loss_scale: inf, --max-grad-norm inf",
        "{'loss': 0.5, 'perplexity': inf, 'learning_rate': nan}",
        "loss nan detection is on",
        "loss: nan_to_num, loss=inf-loss, loss: nan.py",
        "{'loss': 1e999}",
        '    loss = float("nan")',
        "WARNING:ds_guard:ds_guard: step 4 skipped: loss=nan\n  hint     loss: nan, so try bf16",
        "[rank1]: ds_guard.errors.NonFiniteError: step 4: loss=nan",
    ],
)
def test_no_event(line):
    assert counts(line)[0] == 0


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["{'loss': nan}"] * 3, (3, 3)),
        (["{'loss': nan}", "ds_guard: step 1 skipped: loss=nan", "{'eval_loss': inf}"], (2, 2)),
        (["{'loss': nan}", "{'eval_loss': 0.5}", "{'loss': nan}", "unrelated"], (2, 1)),
        (["{'loss': nan}", "{'train_runtime': 1.0, 'train_loss': nan}"], (1, 1)),
        (["step 1 loss=nan"] * 4 + ["step 2 loss=nan"] * 4, (2, 2)),
        (["epoch 1 step 1 loss=nan", "epoch 2 step 1 loss=nan"], (2, 2)),
        (["[rank0]: {'loss': nan}", "[rank1]: {'loss': nan}"] * 2, (2, 2)),
        (["0: loss=nan", "0: loss=nan", "1: loss=nan", "1: loss=nan"], (2, 2)),
        (["node1: loss=nan", "node2: loss=1", "node1: loss=1", "node2: loss=1", "node2: loss=nan"], (2, 1)),
        ([f"rank {r} step {s} loss {'nan' if r else 1}" for s in (1, 2, 3) for r in (0, 1)], (3, 3)),
        ([f"rank 0 step {step} loss nan" for step in (7, 8, 7, 8)], (4, 4)),
        (["step 7 loss nan", "RuntimeError: lost a peer", "step 7 loss nan"], (2, 2)),
        # A rounded epoch is shared by several steps.
        (
            ["{'loss': 2, 'epoch': 0.1}", "{'loss': 1, 'epoch': 0.1}", *["{'loss': nan, 'epoch': 0.1}"] * 2],
            (2, 2),
        ),
        ([bar(step, 9) + "{'loss': nan, 'epoch': 0.1}" for step in (1, 2)], (2, 2)),
        ([bar(step, 9, postfix=", loss=nan") for step in (1, 1, 1, 2)], (2, 2)),
        (["[n0]:ds_guard: step 1 raised: x", "[n0]:  stopped  loss=nan", "[n0]:loss=nan"], (1, 1)),
        (["step 7 loss nan", "ds_guard: restart 1 of 3 in 1 s", "step 7 loss nan"], (2, 2)),
        (["ds_guard: step 1 skipped: x", "  hint     loss=nan", "  step 1 loss=nan"], (1, 1)),
        (["{'loss': 1, 'epoch': 0.1}"] * 32 + ["{'loss': nan, 'epoch': 0.2}"] * 32, (1, 1)),
        (["{'loss': nan, 'epoch': 0.2}"] * 32, (4, 4)),
        (["no metrics here"], (0, 0)),
    ],
)
def test_repeats_and_streaks(lines, expected):
    assert counts(*lines) == expected


@pytest.mark.parametrize("before", ["", bar(4, 4, "Loading checkpoint shards: "), bar(900, 900)])
@pytest.mark.parametrize(
    "after", ["", bar(3, 500), bar(3, 100) + "\x1b[A", bar(8, 8) + "\n{'eval_loss': 1}\n{'loss': 2}\n"]
)
def test_steps_come_from_the_training_bar(before, after):
    status = parse(f"{before}\n{bar(0, 100)}{bar(40, 100)}\n{{'loss': 1}}\n{bar(45, 100)}\n{after}")
    assert (status.step, status.total_steps, status.state) == (45, 100, "running")
    assert (status.steps_per_second, status.eta_seconds) == (0.5, 3690)


def test_without_a_bar_the_rate_comes_from_timestamps():
    lines = [f"[2026-01-01 10:00:{2 * step:02},000] step {step}/50 loss {step}\n" for step in range(5, 11)]
    status = parse(bar(3, 3) + "\n" + "".join(lines))
    status.fill_in_eta()
    assert (status.step, status.total_steps, status.eta_seconds, status.loss) == (10, 50, 80, 10)


@pytest.mark.parametrize(
    ("line", "step"),
    [
        ("Step 7/9", 7),
        ("2026-01-01 10:00:00 - INFO - epoch 2, step 7", 7),
        ("[rank 0] iteration 7 done", 7),
        ("Resuming training from checkpoint with epoch 0 and global step 7", None),
        ("  Total optimization steps = 7", None),
    ],
)
def test_steps_without_a_metric(line, step):
    assert parse(line + "\n").step == step


def test_fp16_scale_search_is_not_divergence():
    assert parse("{'loss': 2.5, 'grad_norm': nan}\n" * 16).state == "running"
    assert parse("{'loss': 2.5, 'grad_norm': nan}\n" * 30).state == "diverged"
    assert parse("{'loss': 0.0, 'grad_norm': nan}\n" * 3).state == "diverged"


@settings(max_examples=25)
@given(
    bad=st.sets(st.integers(1, 900), max_size=30),
    tail=st.integers(0, 5),
    evaluating=st.booleans(),
    piece=st.sampled_from([4096, 40_000, 2**20]),
)
def test_a_long_log_is_counted_exactly(bad, tail, evaluating, piece):
    bad = bad | set(range(901 - tail, 901))
    text = bar(7, 7) + "\n"
    for step in range(1, 901):
        text += f"{bar(step, 1000)}\r  \r{{'loss': {'nan' if step in bad else step}, 'epoch': 0.1}}\n"
        text += "[INFO] inference on nanoGPT\n" * (step % 3)
        text += f"ds_guard: step {step} skipped: x\n  w   1   2\n  hint  loss=nan\n" * (step in bad)
    text += bar(905, 1000) + "".join(f"\n{bar(done, 2000)}\x1b[A" for done in range(1500 * evaluating))
    status = parse(text, piece)
    streak = next(count for count in range(901) if 900 - count not in bad)
    assert (status.nonfinite_events, status.consecutive_nonfinite) == (len(bad), streak)
    assert (status.step, status.total_steps) == (905, 1000)
    assert math.isnan(status.loss) if streak else status.loss == 900


FRAGMENTS = [
    "loss",
    "nan",
    ": ",
    "step ",
    "9" * 20,
    "0",
    "/",
    " [",
    "00:01<",
    "1:",
    ", ",
    "s/it",
    "]",
    "%|",
    "|",
]


@given(st.lists(st.one_of(st.binary(max_size=4), st.sampled_from([*FRAGMENTS, "\n"]).map(str.encode))))
def test_any_bytes_give_a_status(parts):
    status = parse(b"".join(parts) + b"\n")
    status.fill_in_eta()
    assert str(status).isprintable()
