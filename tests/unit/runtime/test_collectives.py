import pytest
import torch

from ds_guard.runtime.collectives import device_kind


@pytest.mark.parametrize(
    ("backends", "has_gpu", "kind"),
    [
        ("cuda:nccl", True, "cuda"),
        ("cpu:gloo,cuda:nccl", True, "cuda"),
        ("cpu:gloo,cuda:nccl", False, "cpu"),
        ("cpu:gloo,cuda:gloo", True, "cpu"),
        ("cuda:gloo", True, "cuda"),
        ("cpu:gloo", True, "cpu"),
    ],
)
def test_a_group_takes_tensors_on_the_device_that_has_a_backend(monkeypatch, backends, has_gpu, kind):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    assert device_kind(backends) == kind
