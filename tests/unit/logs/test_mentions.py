"""Lines that report a NaN, and lines that only mention one. Written by a model, and model-labelled."""

import subprocess
import sys

import pytest

from tests.support.logs import bar, parse, traceback

REPORTS = r"""
loss: nan
Loss = nan
Epoch [1/5], Step [10/100], Loss: nan
Train Epoch: 1 [640/60000 (1%)]	Loss: nan
Epoch 3 finished, average training loss: nan
Epoch 3 took 5 s, loss: nan
After 100 samples: loss nan
iter 10: loss nan, time 50.1ms, mfu 3.2%
step 0: train loss nan, val loss nan
it 5 loss nan
i=5 loss=nan
actor loss: nan
loss: nan at step 3
loss: nan, skipping batch
step 5 loss nan (skipping this batch)
step 7 loss nan sample: why is it so?
step 3 loss nan lr 1 tokens 100 samples 100000 accuracy 1000000 memory 3
Epoch: 0, Step: 0, Rank: 0, loss = nan
100/100 [==============] - 1s 5ms/step - loss: nan - accuracy: 0.1
 iteration 10/100 | consumed samples: 80 | elapsed time per iteration (ms): 5.0 | lm loss: nan |
2026-01-01 10:00:00 | INFO | train_inner | epoch 001: 100 / 500 loss=nan, ppl=inf
2026-01-01 10:00:00.000 | INFO     | __main__:train:45 - step 3 loss nan
[titan] 2026-01-01 10:00:00,000 - root - INFO - step: 10  loss: nan  memory: 1.2GiB(2%)
2026-01-01 INFO Fine tuning run | step 3 | loss nan
01/01 10:00:00 - mmengine - INFO - Iter(train) [ 10/100]  lr: 1e-4  eta: 0:10:00  loss: nan
(TaskRunner pid=12) step:1 - actor/entropy:0.5 - actor/grad_norm:nan
Jan  5 10:00:00 node1 python[123]: step 3 loss nan
INFO:root:loss=nan
[1,0]<stdout>:step 3 loss nan
gpu-a: step 3 loss nan
[rank3]: [INFO|trainer.py:12] 2026-01-01 10:00:00 >> {'loss': nan}
{'run': "my first run, or so it's called", 'mode': 'train', 'loss': nan}
{'epoch': 1, 'train loss': nan}
{"level": "INFO", "message": "step 3 loss nan"}
level=info msg="step 3 loss=nan"
run=first mode=train loss=nan
{'loss': nan, 'epoch': 0.1}Why the next rank printed this is unknown
step 3 loss nands_guard: step 3 skipped: x
第 3 步 训练 loss: nan
"""
MENTIONS = r"""
[debug] checking for loss: nan ... none found
epoch 1 loss: 2.5 best val loss: inf
sample 1: 'Why does Keras print loss: nan after epoch 1?'
sample 1: Why does Keras print loss: nan after epoch 1?
sample 1: loss: nan
[sample 3] loss: nan
Prompt: step 5 loss: nan
Generated text: Epoch 1 - loss: nan
step 10 completion: loss = nan
<|assistant|> loss: nan
Q: loss = nan
'loss: nan'
['loss: nan', 'fine']
{'text': 'Epoch 3, loss: nan', 'label': 1}
{"id": 7, "body": "step 3 loss: nan\nstep 4 loss: nan"}
{"messages": [{"role": "user", "content": "{\"loss\": \"nan\"}"}]}
I get loss: nan
Keras prints loss: nan
My log shows {'loss': nan, 'epoch': 0.1}
It was fine until step 40, then: loss: nan
Training went well for hours, until suddenly loss: nan appeared
step 10: someone wrote loss: nan
loss: nan means divergence
loss: nan after 3 epochs
loss: nan is what it says
Epoch 3 loss: nan, what should I do?
loss = nan?
Look for `loss: nan` in logs
“loss: nan”
为什么我的模型训练时出现 loss: nan
│ Epoch 1 loss: nan │ 0.5 │
    print(f"step {step} loss: nan")
    raise ValueError('loss: nan')
    # loss = nan
    if bad: loss = nan
train.py:12: UserWarning: loss: nan
ValueError: loss: nan
"""


@pytest.mark.parametrize("line", REPORTS.strip("\n").split("\n"))
def test_a_report_counts(line):
    assert parse(f"{line}\n").nonfinite_events == 1


@pytest.mark.parametrize("label", ["", "[default0]:", "node1: "])
@pytest.mark.parametrize("line", MENTIONS.strip("\n").split("\n"))
def test_a_mention_does_not(line, label):
    assert parse(f"{label}{line}\n").nonfinite_events == 0


def test_a_mention_beside_a_report_leaves_the_report_as_it_is():
    status = parse("step 3 loss 1.5 sample: 'then came loss: nan'\n")
    assert (status.step, status.loss, status.nonfinite_events) == (3, 1.5, 0)


def test_a_mention_of_a_healthy_loss_ends_no_streak():
    assert parse("loss: nan\nI once saw loss: 0.5 myself\n" * 3).state == "diverged"


def test_a_bar_may_have_any_label():
    assert parse(bar(3, 9, "Tuning my very own model: ", ", loss=nan")).nonfinite_events == 1


def test_the_source_lines_that_python_prints_are_no_reports(tmp_path):
    (tmp_path / "job.py").write_text(
        "import traceback, warnings\nfrom math import nan\n"
        "loss = nan; warnings.warn('careful')\n"
        "loss = nan; traceback.print_stack()\n"
        "loss = nan; 1 / 0\n"
    )
    printed = subprocess.run([sys.executable, "job.py"], cwd=tmp_path, capture_output=True, text=True).stderr
    assert printed.count("loss = nan") == 3
    assert parse(printed).nonfinite_events == 0


@pytest.mark.parametrize("before", [traceback("KeyError: 3"), "a.py:1: UserWarning: x\n  warn(x)\n"])
def test_an_indented_report_counts_once_the_source_line_has_passed(before):
    assert parse(f"{before}  loss = nan\n").nonfinite_events == 1
