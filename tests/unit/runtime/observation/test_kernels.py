"""Both kernels give what plain arithmetic gives."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ds_guard.runtime.observation import kernels

KERNELS = [kernels.FusedKernel(), kernels.HostKernel()]
LAYOUTS = [
    lambda tensor: tensor,
    lambda tensor: tensor.expand(2, -1),
    lambda tensor: torch.stack([tensor, tensor]).t(),
    lambda tensor: tensor.to_sparse(),
]
values = st.floats(-6e4, 6e4) | st.sampled_from([math.nan, math.inf, -math.inf])
tensors = st.builds(
    lambda numbers, dtype, layout: layout(torch.tensor(numbers, dtype=dtype)),
    st.lists(values, max_size=5),
    st.sampled_from([torch.float16, torch.bfloat16, torch.float32, torch.float64]),
    st.sampled_from(LAYOUTS[:1] * 4 + LAYOUTS),
)


def numbers_in(tensor):
    return tensor.to_dense().flatten().tolist()


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: type(kernel).__name__)
@given(st.lists(tensors, min_size=1, max_size=6))
def test_absmax_and_norm(kernel, some):
    some += [tensor * factor for factor in (0.5, -1) for tensor in some[:2]]  # alike enough to be stacked
    for tensor, largest in zip(some, kernel.absmax_each(some).tolist(), strict=True):
        numbers = numbers_in(tensor)
        if all(map(math.isfinite, numbers)):
            assert largest == max(map(abs, numbers), default=0)
        else:
            assert not math.isfinite(largest)
    numbers, norm = [number for tensor in some for number in numbers_in(tensor)], float(kernel.norm(some))
    if all(map(math.isfinite, numbers)):
        assert norm == pytest.approx(math.hypot(*numbers), rel=0.02, abs=1e-6)
    else:
        assert not math.isfinite(norm)


def test_a_tensor_too_long_for_a_fused_call_never_gets_one(monkeypatch):
    monkeypatch.setattr(kernels, "_MAX_FUSED_VALUES", 4)
    sizes, norms = [], kernels.foreach.norms
    monkeypatch.setattr(
        kernels.foreach, "norms", lambda some, *rest: sizes.extend(map(len, some)) or norms(some, *rest)
    )
    some = [torch.tensor([0.0] * 8 + [3, -4]), torch.zeros(2)]
    assert (KERNELS[0].absmax_each(some).tolist(), KERNELS[0].norm(some).item()) == ([4, 0], 5)
    assert max(sizes) == 2
    assert KERNELS[0].norm([torch.full((16,), 6e4, dtype=torch.half)]).item() == pytest.approx(24e4)
