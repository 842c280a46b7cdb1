"""Reads and discards gradients inside each of DeepSpeed's optimizer wrappers."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Parameter

from ds_guard.runtime.adapters.patching import Patches, do_nothing, replaced


class PlainAdapter:
    """A torch optimizer with no wrapper: fp32 or autocast under ZeRO-0."""

    partitioned = False
    """Whether each rank holds only a slice of the reduced gradient."""
    reduces_in_place = False
    """Whether a reduction in the middle of a backward pass overwrites the gradients that autograd made."""

    def __init__(self, engine: Any) -> None:
        self.optimizer = engine.optimizer
        self._engine = engine
        self._model_parameters: list[Parameter] = list(engine.module.parameters())
        self._layout: list[Any] = []
        self._updated: list[Parameter] = []

    def add_overflow_flag(self, patches: Patches) -> None:
        """The engine reads it after a step, and Accelerate looks for it once, when it prepares the model."""
        if not hasattr(self.optimizer, "overflow"):
            self.optimizer.overflow = False
            patches.on_undo(lambda: vars(self.optimizer).pop("overflow", None))

    def held_parameters(self) -> list[Parameter]:
        """Those that the optimizer updates, as the model knows them."""
        return [p for group in self.optimizer.param_groups for p in group["params"]]

    def updated_parameters(self) -> list[Parameter]:
        """Those whose gradient reaches the update: the optimizer's, and through clipping the model's."""
        groups, clips = self.optimizer.param_groups, self._engine.gradient_clipping() > 0
        # Groups can be added in the middle of a run.
        if (
            layout := [clips, *((id(group["params"]), len(group["params"])) for group in groups)]
        ) != self._layout:
            found = [p for group in groups for p in group["params"]] + (
                self._model_parameters if clips else []
            )
            self._layout, self._updated = layout, list({id(p): p for p in found}.values())
        return self._updated

    def named_reduced(self) -> list[tuple[Parameter, Tensor]]:
        """This rank's part of each parameter's accumulated and reduced gradient."""
        return [(p, p.grad) for p in self.updated_parameters() if p.grad is not None]

    def reduced(self) -> list[Tensor]:
        """The same values, in whatever pieces are quickest to read."""
        return [gradient for p in self.updated_parameters() if (gradient := p.grad) is not None]

    def is_known_empty(self) -> bool:
        """Whether no gradient is waiting for the update."""
        return all(p.grad is None for p in self._model_parameters)

    def accumulated(self) -> tuple[list[int], list[Tensor]]:
        """The gradients on the model's parameters, and those parameters' places in the model."""
        found = {
            place: grad for place, p in enumerate(self._model_parameters) if (grad := p.grad) is not None
        }
        return list(found), list(found.values())

    def reduction_method(self) -> tuple[Any, str] | None:
        """The object and the method through which local gradients go into their reduction."""
        return self._engine, "buffered_allreduce_fallback"

    def shows_reduction(self, accumulation_steps: int) -> bool:
        """Whether `about_to_be_reduced` gives each micro-batch's gradients, and not a sum of several."""
        return accumulation_steps == 1

    def about_to_be_reduced(self) -> tuple[list[int], list[Tensor]]:
        """As `accumulated`, at the start of `reduction_method`."""
        return self.accumulated()

    def reduction_stream(self) -> AbstractContextManager[Any]:
        """Within this block a kernel runs after `about_to_be_reduced` is written, and before it is reused."""
        return nullcontext()

    def same_norm(self) -> list[Tensor]:
        """The cheapest tensors whose joint norm is that of `reduced`."""
        return self.reduced()

    def master_weights(self) -> list[Tensor]:
        return []

    def without_padding(self, weights: Tensor, values: Tensor) -> list[Tensor]:
        """The real part of `values`, which are laid out like the master `weights`."""
        return [values]

    @contextmanager
    def skipping(self, back_off: bool) -> Iterator[None]:
        """Within this block `optimizer.step()` changes no state and drops the step's gradients."""
        with replaced(self.optimizer, step=do_nothing):
            self.optimizer.overflow = True
            yield
        self._discard(back_off)

    def _discard(self, back_off: bool) -> None:
        for parameter in self._model_parameters:
            parameter.grad = None
        self.optimizer.zero_grad()


class HalfAdapter(PlainAdapter):
    """`FP16_Optimizer` and `FP16_UnfusedOptimizer`: fp16 or bf16 under ZeRO-0."""

    def held_parameters(self) -> list[Parameter]:
        return [p for group in self.optimizer.fp16_groups for p in group]

    def updated_parameters(self) -> list[Parameter]:
        return self.held_parameters()

    def master_weights(self) -> list[Tensor]:
        unfused = [weights for group in getattr(self.optimizer, "fp32_groups", []) for weights in group]
        return unfused or list(getattr(self.optimizer, "fp32_groups_flat", []))

    def _discard(self, back_off: bool) -> None:
        super()._discard(back_off)
        if back_off:
            self.optimizer._update_scale(True)


class BFloatAdapter(PlainAdapter):
    """`BF16_Optimizer`, which accumulates in buffers of its own."""

    def held_parameters(self) -> list[Parameter]:
        return [p for group in self.optimizer.bf16_groups for p in group]

    def named_reduced(self) -> list[tuple[Parameter, Tensor]]:
        groups = zip(self.optimizer.bf16_groups, self.optimizer.fp32_groups_gradients, strict=True)
        return [pair for group, gradients in groups for pair in zip(group, gradients, strict=False)]

    def reduced(self) -> list[Tensor]:
        return list(self.optimizer.fp32_groups_gradients_flat)

    def is_known_empty(self) -> bool:
        return not any(map(any, self.optimizer.fp32_groups_has_gradients))

    def shows_reduction(self, accumulation_steps: int) -> bool:
        return False

    def master_weights(self) -> list[Tensor]:
        return list(self.optimizer.fp32_groups_flat_partition)

    def _discard(self, back_off: bool) -> None:
        self.optimizer.clear_hp_grads()
        self.optimizer.clear_lp_grads()


class _ZeroAdapter(PlainAdapter):
    """What ZeRO's stages have in common."""

    partitioned = True
    _REDUCE_BUCKET: str

    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
        # A contiguous bucket is a copy, and the reduction overwrites that instead.
        self.reduces_in_place = not self.optimizer.contiguous_gradients

    def is_known_empty(self) -> bool:
        return False

    def reduction_method(self) -> tuple[Any, str] | None:
        return (self.optimizer, self._REDUCE_BUCKET) if hasattr(self.optimizer, self._REDUCE_BUCKET) else None

    def shows_reduction(self, accumulation_steps: int) -> bool:
        return False

    def same_norm(self) -> list[Tensor]:
        # With offload, DeepSpeed takes each norm on the device, while the copy to the host is in flight.
        norms = list(getattr(self.optimizer, "norm_for_param_grads", {}).values())
        return norms if norms and all(isinstance(norm, Tensor) for norm in norms) else self.reduced()

    @contextmanager
    def skipping(self, back_off: bool) -> Iterator[None]:
        # Every release updates the scale, then takes its own overflow exit if the flag is set.
        # Going through that exit leaves the clean-up to the code that knows the release's state.
        update_scale = self.optimizer._update_scale

        def force_overflow(_overflow: bool = False) -> None:
            if back_off:
                update_scale(True)
            self.optimizer.overflow = True

        with replaced(self.optimizer, _update_scale=force_overflow):
            yield
        self._discard(back_off)

    def _discard(self, back_off: bool) -> None:
        # Older releases reuse these as they are for a parameter that the next step leaves unused.
        for buffer in self._reused_buffers():
            if buffer is not None:
                buffer.detach().zero_()

    def _reused_buffers(self) -> list[Tensor | None]:
        raise NotImplementedError


class ZeroAdapter(_ZeroAdapter):
    """ZeRO stages 1 and 2."""

    _REDUCE_BUCKET = "reduce_ipg_grads"

    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
        numbers = self.optimizer.param_id
        self._places = {
            numbers[id(p)]: place for place, p in enumerate(self._model_parameters) if id(p) in numbers
        }

    def held_parameters(self) -> list[Parameter]:
        return [p for group in self.optimizer.bit16_groups for p in group]

    def shows_reduction(self, accumulation_steps: int) -> bool:
        optimizer = self.optimizer
        # With offload, the stream that reduces a bucket would not wait for a kernel that reads it.
        is_readable = hasattr(optimizer, "ipg_buckets") and not optimizer.cpu_offload
        is_in_model = len(self._places) == len(optimizer.param_id)
        return is_readable and is_in_model and (optimizer.partition_gradients or accumulation_steps == 1)

    def about_to_be_reduced(self) -> tuple[list[int], list[Tensor]]:
        buckets, places = self.optimizer.ipg_buckets.values(), self._places
        indices = [places[number] for bucket in buckets for _, _, number in bucket.params]
        return indices, [gradient for bucket in buckets for gradient in bucket.grads]

    def named_reduced(self) -> list[tuple[Parameter, Tensor]]:
        optimizer = self.optimizer
        pairs = []
        for group, parameters in enumerate(optimizer.params_in_partition):
            if optimizer.cpu_offload:
                flat = self._offloaded()[group].view(-1)
                places = (optimizer.grad_position[optimizer.get_param_id(p)] for p in parameters)
                pieces = [flat.narrow(0, offset, size) for _, _, offset, size in places]
            else:
                pieces = optimizer.averaged_gradients.get(group) or []
                pieces = [piece for piece in pieces if not getattr(piece, "_zero_padding", False)]
            pairs += list(zip(parameters, pieces, strict=False))
        return pairs

    def reduced(self) -> list[Tensor]:
        if self.optimizer.cpu_offload:
            return self._offloaded()
        pieces: list[Tensor] = []
        for group in self.optimizer.averaged_gradients.values():
            flat = getattr(group, "flat_partition", None)
            pieces += [flat] if flat is not None else [piece for piece in group or () if piece is not None]
        return pieces

    def _offloaded(self) -> list[Tensor]:
        getattr(self.optimizer, "_wait_for_offload_copies", do_nothing)()
        return [partition.grad for partition in self.optimizer.single_partition_of_fp32_groups]

    def master_weights(self) -> list[Tensor]:
        return list(self.optimizer.single_partition_of_fp32_groups)

    def _discard(self, back_off: bool) -> None:
        super()._discard(back_off)
        # With offload, some releases forget these in their overflow exit, and add to them ever after.
        for sums in (self.optimizer.averaged_gradients, getattr(self.optimizer, "all_grad_tensors", {})):
            sums.update(dict.fromkeys(sums))

    def _reused_buffers(self) -> list[Tensor | None]:
        buffers: list[Tensor | None] = [getattr(self.optimizer, "grads_in_partition", None)]
        if self.optimizer.cpu_offload:
            buffers += self._offloaded()
            # A dict in the releases that reuse it unchecked; later ones track what is stale.
            if isinstance(self.optimizer.accumulated_grads_in_cpu, dict):
                buffers += self.optimizer.accumulated_grads_in_cpu.values()
        return buffers


class Zero3Adapter(_ZeroAdapter):
    """ZeRO stage 3."""

    _REDUCE_BUCKET = "_DeepSpeedZeroOptimizer_Stage3__reduce_and_partition_ipg_grads"

    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
        self._places = {id(p): place for place, p in enumerate(self._model_parameters)}

    def held_parameters(self) -> list[Parameter]:
        return [p for group in self.optimizer.fp16_groups for p in group]

    def shows_reduction(self, accumulation_steps: int) -> bool:
        is_in_model = all(id(p) in self._places for group in self.optimizer.fp16_groups for p in group)
        return is_in_model and hasattr(self.optimizer, "ipg_buckets")

    def about_to_be_reduced(self) -> tuple[list[int], list[Tensor]]:
        waiting = [p for bucket in self.optimizer.ipg_buckets.values() for p in bucket.params]
        return [self._places[id(p)] for p in waiting], [p.grad for p in waiting]

    def reduction_stream(self) -> AbstractContextManager[Any]:
        # DeepSpeed fills and reduces its buckets on this stream, and waits for it at the end of each pass.
        if (stream := self.optimizer.reduce_and_partition_stream) is None:
            return nullcontext()
        on_stream: AbstractContextManager[Any] = torch.get_device_module(stream.device).stream(stream)
        return on_stream

    def named_reduced(self) -> list[tuple[Parameter, Tensor]]:
        partitions = self.optimizer._DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition
        return [(p, partitions[p.ds_id]) for group in self.optimizer.fp16_groups for p in group]

    def reduced(self) -> list[Tensor]:
        by_dtype = getattr(self.optimizer, "grad_partitions_flat_buffers", None)
        return list(by_dtype.values()) if by_dtype else [self.optimizer.grad_partitions_flat_buffer]

    def master_weights(self) -> list[Tensor]:
        return list(self.optimizer.fp32_partitioned_groups_flat)

    def without_padding(self, weights: Tensor, values: Tensor) -> list[Tensor]:
        groups = zip(self.master_weights(), self.optimizer.fp16_groups, strict=True)
        parameters: list[Any] = next((group for flat, group in groups if flat is weights), [])
        sizes = [parameter.partition_numel() for parameter in parameters]
        if not sizes or sum(sizes) != values.numel():
            return [values]
        shards = values.detach().view(-1).split(sizes)
        return [shard[: _real_values(p)] for p, shard in zip(parameters, shards, strict=True)]

    def _reused_buffers(self) -> list[Tensor | None]:
        return [*self.reduced(), *(weights.grad for weights in self.master_weights())]


_WRAPPERS: dict[str, type[PlainAdapter]] = {
    "DeepSpeedZeroOptimizer_Stage3": Zero3Adapter,
    "DeepSpeedZeroOptimizer": ZeroAdapter,
    "BF16_Optimizer": BFloatAdapter,
    "FP16_Optimizer": HalfAdapter,
    "FP16_UnfusedOptimizer": HalfAdapter,
}


def _real_values(parameter: Any) -> int:
    """ZeRO-3 pads a shard to an equal size, and older releases leave that memory as they found it."""
    before = parameter.partition_numel() * dist.get_rank(parameter.ds_process_group)
    return int(max(0, parameter.ds_numel - before))


def local_part(parameter: Tensor) -> Tensor:
    """This rank's values. Under ZeRO-3 the parameter itself is empty."""
    shard: Tensor | None = getattr(parameter, "ds_tensor", None)
    return parameter if shard is None else shard.detach().view(-1)[: _real_values(parameter)]


def full_size(parameter: Tensor) -> int:
    """ZeRO-3 leaves an empty tensor in the place of a partitioned parameter."""
    return int(getattr(parameter, "ds_numel", parameter.numel()))


def full_shape(parameter: Tensor) -> torch.Size:
    shape: torch.Size = getattr(parameter, "ds_shape", parameter.shape)
    return shape


def is_partitioned(parameter: Tensor) -> bool:
    return hasattr(parameter, "ds_id")


def optimizer_state(optimizer: Any) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Name, weights and values of each state tensor of the torch optimizer under any wrappers."""
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    for weights, state in getattr(optimizer, "state", {}).items():
        for key, value in state.items() if isinstance(state, dict) else ():
            if isinstance(value, Tensor):
                yield key, weights, value


def adapter_for(engine: Any) -> PlainAdapter:
    kinds = (_WRAPPERS.get(base.__name__) for base in type(engine.optimizer).__mro__)
    return next(filter(None, kinds), PlainAdapter)(engine)


def why_gradients_are_hidden(engine: Any) -> str | None:
    """Names what holds the reduced gradient where no adapter can read or drop it."""
    optimizer = engine.optimizer
    kind = type(optimizer).__name__
    if vars(engine).get("zenflow"):
        return "ZenFlow updates some weights before the step is decided"
    if optimizer is not getattr(engine, "basic_optimizer", optimizer) and kind not in _WRAPPERS:
        return f"ds_guard does not know how {kind} holds its gradients"
    if getattr(type(engine), "amp_enabled", None) and engine.amp_enabled():
        return "Apex amp keeps a loss scale and gradients of its own"
    return None


def why_skipping_is_unsafe(engine: Any) -> str | None:
    """Names what changes state before the step, where no skip could take it back."""
    if hidden := why_gradients_are_hidden(engine):
        return hidden
    optimizer = engine.optimizer
    kind = type(optimizer).__name__
    uses_muon = any(getattr(p, "use_muon", False) for p in engine.module.parameters())
    if uses_muon and "Muon" in type(getattr(optimizer, "optimizer", None)).__name__:
        waits_for_step = hasattr(optimizer, "_commit_muon_momentum")
        if kind.startswith("DeepSpeedZero") and not waits_for_step:
            return "Muon updates its momentum before the step is decided"
    return None


def mark_norm_as_overflowed(optimizer: Any) -> None:
    """Otherwise the last healthy step's norm would be logged for the skipped one."""
    if hasattr(optimizer, "_global_grad_norm"):
        optimizer._global_grad_norm = math.inf
