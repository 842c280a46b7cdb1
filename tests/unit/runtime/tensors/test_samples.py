"""The estimate of a loss that is computed outside the model, against the loss itself."""

import pytest
import torch
from torch.nn import functional

from ds_guard.runtime.tensors.samples import estimate_worsening, sample_rows


def estimated_and_real(loss_of, shape, move):
    torch.manual_seed(0)
    before = (3 * torch.randn(shape)).requires_grad_()
    loss_of = loss_of(before.detach())
    (loss := loss_of(before)).backward()
    now = before.detach() + move * torch.randn(shape)
    samples = [sample_rows(one) for one in (before, now, before.grad)]
    estimate = estimate_worsening(*samples, samples[0].numel() / before.numel())
    return estimate, (loss_of(now) - loss).item()


def cross_entropy(logits):
    targets = torch.distributions.Categorical(logits=logits).sample()
    return lambda values: functional.cross_entropy(values.flatten(0, -2), targets.flatten())


def squared_error(outputs):
    targets = outputs + 0.1 * torch.randn(outputs.shape)
    return lambda values: functional.mse_loss(values, targets)


@pytest.mark.parametrize("move", [0.3, 3, 100])
@pytest.mark.parametrize("shape", [(64, 2), (4, 16, 1000)])
def test_it_is_exact_where_all_rows_fit(shape, move):
    estimate, real = estimated_and_real(cross_entropy, shape, move)
    assert estimate == pytest.approx(real, rel=0.01)


@pytest.mark.parametrize("shape", [(64,), (64, 2), (8, 4096)])
def test_another_loss_is_not_taken_for_a_cross_entropy(shape):
    assert estimated_and_real(squared_error, shape, 3)[0] == 0


def test_a_few_rows_of_large_logits_are_enough():
    estimate, real = estimated_and_real(cross_entropy, (2, 128, 50_000), 5)
    assert real / 2 < estimate < 2 * real
    assert sample_rows(torch.empty(2, 128, 50_000)).shape == (2, 8, 50_000)
