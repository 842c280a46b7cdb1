"""The guard's functions on plain tensors and numbers."""

import math
import pickle
import subprocess
import sys

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ds_guard
from ds_guard.runtime.reporting.progress import layer_of
from ds_guard.runtime.tensors.stats import is_finite

NAN, INF = math.nan, math.inf
DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@given(st.lists(st.floats() | st.sampled_from([NAN, INF, -INF]), max_size=40), st.sampled_from(DTYPES))
def test_tensor_stats_agree_with_counting_by_hand(values, dtype):
    tensor = torch.tensor(values, dtype=torch.float64).to(dtype)
    values = tensor.tolist()
    stats = ds_guard.tensor_stats(tensor)
    assert (stats.nan, stats.inf) == (sum(map(math.isnan, values)), sum(map(math.isinf, values)))
    assert stats.finite_absmax == max((abs(value) for value in values if math.isfinite(value)), default=0)
    assert (stats.numel, is_finite(tensor)) == (len(values), all(map(math.isfinite, values)))


@pytest.mark.parametrize(
    ("tensor", "expected"),
    [
        (torch.tensor(NAN), (1, 0, 1, 0)),
        (torch.tensor([[0, INF], [-3, 0]]).to_sparse(), (0, 1, 4, 3)),
        (torch.tensor([[1, NAN, 2], [3, 4, -5]]).t(), (1, 0, 6, 5)),
        (torch.tensor([-128, 3], dtype=torch.int8), (0, 0, 2, 128)),
        (torch.tensor([True]), (0, 0, 1, 1)),
        (torch.tensor([complex(NAN, 2)]), (1, 0, 1, 2)),
        (torch.tensor([NAN, 4]).to(torch.float8_e4m3fn), (1, 0, 2, 4)),
        (torch.tensor([2.0, INF], requires_grad=True), (0, 1, 2, 2)),
    ],
)
def test_tensor_stats_of_unusual_tensors(tensor, expected):
    stats = ds_guard.tensor_stats(tensor)
    assert (stats.nan, stats.inf, stats.numel, stats.finite_absmax) == expected


def test_clean_features_pass_as_the_same_objects():
    features, mask = {"a": torch.ones(2, 3, 4), "ids": torch.ones(2).long(), "none": None}, torch.ones(2, 3)
    assert all(a is b for a, b in zip(ds_guard.sanitize(features, mask), (features, mask), strict=True))


@pytest.mark.parametrize("bad", [NAN, INF, -INF])
@pytest.mark.parametrize("mask_shape", [(2, 3), (2, 3, 1)])
@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.long, torch.float])
def test_sanitize_masks_and_replaces_without_touching_its_input(bad, mask_shape, mask_dtype, caplog):
    features, mask = torch.ones(2, 3, 4, dtype=torch.bfloat16), torch.ones(mask_shape, dtype=mask_dtype)
    features[1, 2, 0] = bad
    cleaned, masked = ds_guard.sanitize(features, mask)
    assert (cleaned.dtype, masked.dtype, masked.shape) == (torch.bfloat16, mask_dtype, mask_shape)
    assert cleaned.sum(-1).tolist() == [[4, 4, 4], [4, 4, 0]]
    assert masked.flatten().tolist() == [1, 1, 1, 1, 1, 0]
    assert mask.all()
    assert not features.isfinite().all()


def test_bad_target_keeps_its_context_and_is_reported(caplog, monkeypatch):
    from ds_guard.runtime.observation import sanitizing

    monkeypatch.setattr(sanitizing, "_reports", sanitizing.RateLimit(1, 1))
    context, target = torch.ones(1, 3, 2), torch.zeros(5, 1, 3, 2)
    target[4, 0, 1] = torch.tensor([NAN, INF])
    cleaned, mask = ds_guard.sanitize({"context": context, "target": target}, torch.ones(1, 3))
    assert cleaned["context"] is context
    assert (mask.tolist(), bool(cleaned["target"].isfinite().all())) == ([[1, 0, 1]], True)
    assert (
        "on rank 0, masked 1 of 3 tokens: target has 2 of 30 values non-finite (1 NaN, 1 inf" in caplog.text
    )
    assert "never written" in caplog.text


def test_sanitize_names_a_shape_that_does_not_fit():
    with pytest.raises(ValueError, match=r"features has shape \(2, 5\).*\(2, 3\)"):
        ds_guard.sanitize(torch.full((2, 5), NAN), torch.ones(2, 3))


def test_token_weighted_loss_ignores_a_masked_nan():
    losses = torch.tensor([1.0, NAN, 3.0], requires_grad=True)
    loss = ds_guard.token_weighted_loss(losses, torch.tensor([True, False, True]))
    loss.backward()
    assert (loss.item(), losses.grad.tolist()) == (2.0, [0.5, 0.0, 0.5])


@pytest.mark.parametrize(
    "value", [NAN, -INF, "nan", numpy.float32("inf"), [1.0, NAN], torch.tensor([NAN]), {"a": INF}]
)
def test_check_metrics_raises_with_step_and_value(value):
    with pytest.raises(ds_guard.NonFiniteError, match=r"step 7: loss(\.a)? is -?(nan|inf)") as caught:
        ds_guard.check_metrics({"fine": 1, "loss": value}, step=7)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (copy.step, math.isfinite(copy.incident.loss)) == (7, False)


def test_check_metrics_passes_over_what_is_no_number_and_needs_no_torch():
    metrics = {"loss": None, "name": "run", "empty": [], "big": 10**400, "fine": 1.5}
    calls = f"ds_guard.check_metrics({metrics}); ds_guard.check_metrics(None)"
    code = f"import ds_guard, sys; {calls}; print('torch' in sys.modules)"
    assert (
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60).stdout
        == "False\n"
    )


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("model.layers.17.mlp.0.weight", "model.layers.17"),
        ("3.bias", "3"),
        ("fc1.weight", "fc1"),
        ("scale", "scale"),
    ],
)
def test_layer_of(name, layer):
    assert layer_of(name) == layer
