"""The monitor holds a text log's losses to the guard's own detector."""

import pytest

from ds_guard.curves.divergence import FROM_THE_DATA
from tests.support.logs import parse

COLLAPSE = [3.3] * 100 + [8.2] * 25


def lines(losses, form="step {step}/999 loss {loss}"):
    return "".join(
        form.format(step=step, loss=loss, epoch=step // 30, within=step % 30) + "\n"
        for step, loss in enumerate(losses, 1)
    )


@pytest.mark.parametrize(
    "form",
    [
        "step {step}/999 loss {loss}",
        "{{'loss': {loss}, 'epoch': 0.{step:03}}}",
        "Epoch {epoch}, step {within}, loss: {loss}",
        "[rank0]: step {step} loss {loss}\n[rank1]: step {step} loss 1.0",
    ],
)
def test_a_collapse_reads_as_diverged(form):
    status = parse(lines(COLLAPSE, form))
    assert status.state == "diverged"
    assert "from 3.3 to 8.2" in status.message


@pytest.mark.parametrize(
    "log",
    [
        lines(COLLAPSE + [3.3] * 20),
        lines(COLLAPSE[:100]) + lines(COLLAPSE[100:]),
        lines(COLLAPSE[:110], "step {step} loss {loss}\nstep {step} loss {loss}\nstep {step} loss {loss}"),
        lines(COLLAPSE, "step {step} loss 3.3\n{{'eval_loss': {loss}}}"),
        lines(COLLAPSE) + f"ds_guard: step 121: the loss went from 3.3 to 8.2; {FROM_THE_DATA}\n",
    ],
    ids=["recovered", "another fold", "three ranks", "evaluation", "the guard has tested it"],
)
def test_what_only_looks_like_one(log):
    assert parse(log).state == "running"
