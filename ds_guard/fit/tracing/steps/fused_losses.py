"""Stand-ins for the losses that keep no logits. Each allocates what its kernels do on a GPU.

They follow TRL 1.21, Liger Kernel 0.8.7 and Cut Cross Entropy 25. `hidden` has the shape (rows, tokens,
width) and `weight` is the head's. What takes a few bytes for each token is left out.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ds_guard.fit.tracing.tensors import GPU, label

_TRL_TOKENS, _TRL_WORDS = 4096, 32768
_LIGER_GRPO_TOKENS, _LIGER_GRPO_WORDS = 2048, 4096
_LIGER_DISTILLATION_TOKENS = 1024


class Buffer(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


def trl_log_probabilities(hidden: Tensor, weight: Tensor) -> Tensor:
    """One tile of logits at a time, made again in backward, where gradients are summed in fp32."""
    tokens = _gathered(hidden)
    tile = Buffer((min(len(tokens), _TRL_TOKENS), _TRL_WORDS), hidden.dtype)
    in_forward, in_backward = [tile], [tile]
    if hidden.device != GPU:  # torch's operators take the kernels' place, and make fp32 tiles and a mask
        shape = (tile.shape[0], min(len(weight), _TRL_WORDS))
        copy, mask = Buffer(shape, torch.float32), Buffer(shape, torch.bool)
        in_forward, in_backward = [tile, mask, *[copy] * 4], [tile, mask, *[copy] * 7]
    return _recomputed(tokens, weight, None, in_forward, in_backward, torch.float32)


def trl_divergence(hidden: Tensor, weight: Tensor, teacher: Tensor, teacher_head: Sequence[Buffer]) -> Tensor:
    """An fp32 tile for the student and one for the teacher. Backward casts the student's for its products."""
    tokens = _gathered(hidden)
    shape = (min(len(tokens), _TRL_TOKENS), _TRL_WORDS)
    tiles = [Buffer(shape, torch.float32)] * 2 + [*teacher_head]
    casts = [Buffer(shape, hidden.dtype)] * (hidden.dtype != torch.float32)
    return _recomputed(tokens, weight, _gathered(teacher), tiles, tiles + casts, torch.float32)


def cut_cross_entropy(hidden: Tensor, weight: Tensor) -> Tensor:
    """The logits exist only inside the kernels."""
    return _recomputed(hidden.contiguous(), weight, None, [], [], weight.dtype)


def liger_cross_entropy(hidden: Tensor, weight: Tensor) -> Tensor:
    """A chunk of logits about as large as the hidden states, which becomes its own gradient."""
    tokens, (words, width) = hidden.shape[:-1].numel(), weight.shape
    chunks = -(-words // width)
    chunk = min(1 << (-(-tokens // chunks) - 1).bit_length(), tokens)
    logits = Buffer((chunk, words), hidden.dtype)
    return _eager(hidden.contiguous(), weight, lambda: _use([logits], hidden), True)


def liger_preference(hidden: Tensor, weight: Tensor, rows: int, others: Sequence[Buffer] = ()) -> Tensor:
    """A chunk of `rows` whole rows. Its compiled code holds their logits, and the gradient of those."""
    logits = Buffer((rows, hidden.shape[1], len(weight)), hidden.dtype)
    return _compiled_chunks(hidden, weight, [logits, logits, *others])


def liger_divergence(hidden: Tensor, weight: Tensor, teacher_head: Sequence[Buffer]) -> Tensor:
    """Compiled chunks of the student's and the teacher's logits, and the gradient of the first."""
    tokens = hidden.shape[:-1].numel()
    chunk = -(-tokens // max(tokens // _LIGER_DISTILLATION_TOKENS, 1))
    logits = Buffer((chunk, len(weight)), hidden.dtype)
    return _compiled_chunks(hidden, weight, [logits, logits, logits, *teacher_head])


def liger_policy(hidden: Tensor, weight: Tensor) -> Tensor:
    """GRPO's loss takes one row at a time, in fp32 tiles, and sums the head's gradient in fp32."""
    tile = Buffer((min(hidden.shape[1], _LIGER_GRPO_TOKENS), _LIGER_GRPO_WORDS), torch.float32)
    sums = [Buffer(weight.shape, torch.float32), Buffer(weight.shape, weight.dtype)] * weight.requires_grad
    return _eager(hidden, weight, lambda: _use([tile] * 3 + sums, hidden), False)


def _compiled_chunks(hidden: Tensor, weight: Tensor, logits: list[Buffer]) -> Tensor:
    """Each chunk also makes a gradient of the head, which is added to the sum."""
    gradient = [Buffer(weight.shape, weight.dtype)] * weight.requires_grad
    return _eager(hidden, weight, lambda: _use(logits + gradient, hidden), False)


def _gathered(hidden: Tensor) -> Tensor:
    """A copy of the tokens that have a label."""
    return hidden.clone(memory_format=torch.contiguous_format).flatten(0, 1)


def _use(buffers: Sequence[Buffer], like: Tensor) -> list[Tensor]:
    tensors = [like.new_empty(shape, dtype=dtype) for shape, dtype in buffers]
    for tensor in tensors:
        label(tensor, "logits")
    return tensors


class _Recomputed(torch.autograd.Function):
    """Keeps its inputs, and makes the gradients in backward."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        also_kept: Tensor | None,
        in_forward: list[Buffer],
        in_backward: list[Buffer],
        sum_type: torch.dtype,
    ) -> Tensor:
        _use(in_forward, hidden)
        ctx.save_for_backward(hidden, weight, also_kept)
        ctx.buffers, ctx.sum_type, ctx.shapes = in_backward, sum_type, (hidden.shape, weight.shape)
        return hidden.new_empty((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        hidden = ctx.saved_tensors[0]
        sums = [
            hidden.new_empty(shape, dtype=ctx.sum_type) if is_needed else None
            for shape, is_needed in zip(ctx.shapes, ctx.needs_input_grad, strict=False)
        ]
        buffers = _use(ctx.buffers, hidden)
        gradients = [one if one is None else one.to(hidden.dtype) for one in sums]
        del buffers
        return *gradients, None, None, None, None


class _Eager(torch.autograd.Function):
    """Makes the gradients in forward, as Liger does, and only scales them in backward."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, work: Callable[[], object], scales_in_place: bool
    ) -> Tensor:
        gradients = [
            torch.empty_like(one) if is_needed else None
            for one, is_needed in zip((hidden, weight), ctx.needs_input_grad, strict=False)
        ]
        work()
        ctx.save_for_backward(*gradients)
        ctx.scales_in_place = scales_in_place
        return hidden.new_empty((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        gradients = [one if one is None or ctx.scales_in_place else one * 0.5 for one in ctx.saved_tensors]
        return *gradients, None, None


_recomputed: Callable[..., Tensor] = _Recomputed.apply
_eager: Callable[..., Tensor] = _Eager.apply
