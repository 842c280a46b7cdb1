"""Runs held calls again under the tracer, and says what it found. Knows nothing of DeepSpeed or ranks."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from ds_guard.events.incident import NoOrigin
from ds_guard.runtime.adapters import autograd
from ds_guard.runtime.adapters.redirection import redirecting
from ds_guard.runtime.diagnosis.held import HeldCall, copy_input
from ds_guard.runtime.diagnosis.kept_tensors import kept_tensors
from ds_guard.runtime.diagnosis.tracer import Culprit, Damage, Tracer, damage_of, first_of
from ds_guard.runtime.tensors.copies import map_tensors
from ds_guard.runtime.tensors.randomness import restore_randomness
from ds_guard.runtime.tensors.stats import TensorStats, extremes, is_finite, storage_of, tensor_stats
from ds_guard.runtime.tensors.trees import graph_outputs, own_loss_path


class Reason(NamedTuple):
    """Why no culprit was found."""

    text: str
    kind: NoOrigin | None = None
    ran_clean: bool = False
    """Whether a whole forward and backward pass ran without a fault."""


_NOT_REPRODUCIBLE = Reason(
    "not reproducible: the same micro-batch, weights and random state ran clean, which hints at "
    "hardware or a race (or at a loss term from outside the model, or a change to the model since)",
    NoOrigin.NOT_REPRODUCIBLE,
    ran_clean=True,
)
_GRADIENT_NOT_HELD = Reason(
    "the output's gradient is larger than max_held_bytes, and a stand-in for it ran clean", ran_clean=True
)
_SHARED_GRAPH = Reason(
    "the forward pass is clean, and a backward pass would run into the graph of another call"
)
_NO_GRADIENT = Reason(
    "the forward pass is clean, and no gradient was seen to come back to the model's outputs"
)


@dataclass
class Finding:
    """What one rank has found out about a micro-batch."""

    culprit: Culprit | None = None
    reason: Reason | None = None
    gradients: dict[str, TensorStats] = field(default_factory=dict)
    """The non-finite ones, with the loss scale."""

    @property
    def ran_clean(self) -> bool:
        return self.reason is not None and self.reason.ran_clean


class Rerun:
    """One replay. The gradients of `fixed` parameters are passed over, as they reach no update."""

    def __init__(self, model: Module, device: torch.device, fixed: Collection[str] = ()) -> None:
        self._fixed = fixed
        self._why_no_backward: Reason | None = None
        self._model = model
        self._device = device
        self.tracer = Tracer(model)
        self._in_outputs: list[Culprit | None] = []
        self._in_gradients: list[Culprit | None] = []
        self._in_loss: list[Culprit] = []
        self._in_attributes: list[Culprit | None] = []
        self._outputs_differ = False
        self._bad_gradients: dict[str, TensorStats] = {}

    def run(self, calls: Sequence[HeldCall], loss_was_bad: bool) -> Finding:
        self._why_no_backward = (
            _GRADIENT_NOT_HELD if any(call.oversized_gradients for call in calls) else None
        )
        with self.tracer.following_modules(), self._watching_gradients(), torch.set_grad_enabled(True):
            # One at a time, as memory allows no more. Their gradients are independent once held.
            for call in calls:
                self._run_call(call)
        return self._conclude(loss_was_bad)

    def clear_carried_state(self) -> None:
        """Zero the NaN and inf in hidden states and running means, which would hide where the fault began."""
        for module, name, tensor in kept_tensors(self._model):
            if (damage := damage_of(tensor)) >= Damage.INF and 0 not in tensor.stride():
                tensor.data.nan_to_num_(0, 0, 0)
                detail = f"its attribute {name} is non-finite from an earlier pass"
                self.tracer.carried[storage_of(tensor)] = Culprit(
                    0, "forward", module, damage.non_finite, detail, samples=[]
                )

    def finding_so_far(self, loss_was_bad: bool, reason: str) -> Finding:
        """Return what a replay that was cut short had found in its earlier calls."""
        culprit = (
            first_of(self._in_outputs) if loss_was_bad or self._in_loss else first_of(self._in_gradients)
        )
        return Finding(culprit, None if culprit else Reason(reason), self._bad_gradients)

    def _run_call(self, call: HeldCall) -> None:
        first_node = autograd.next_node_number()
        outputs = call_again(self._model, call, self._device, self.tracer)
        used = {
            path: outputs[path] for path in (*call.gradients, *call.oversized_gradients) if path in outputs
        }
        # A term that the loop takes from an attribute, such as a router's auxiliary loss.
        for _, _, tensor in kept_tensors(self._model):
            if tensor.grad_fn is not None and autograd.node_number(tensor.grad_fn) >= first_node:
                self._in_attributes.append(self.tracer.blame(tensor))
        if not used:
            call, used = self._without_gradients(call, outputs)
        roots, gradients = [], []
        for path, output in outermost(used).items():
            self._outputs_differ |= _differs(call.output_ranges.get(path), output)
            self._in_outputs.append(self.tracer.blame(output))
            if path in call.gradients:
                roots.append(output)
                gradients.append(self._returning_gradient(call.gradients[path], output))
            elif path in call.oversized_gradients:
                roots.append(output)
                gradients.append(self._stand_in(*call.oversized_gradients[path], output))
        if any(autograd.node_number(node) < first_node for node in autograd.nodes_behind(roots, first_node)):
            self._why_no_backward = _SHARED_GRAPH
        elif roots:
            with self.tracer:
                torch.autograd.backward(roots, gradients)

    def _without_gradients(
        self, call: HeldCall, outputs: dict[str, Tensor]
    ) -> tuple[HeldCall, dict[str, Tensor]]:
        """A compiled backward pass shows none. That of the model's own loss is a constant, so 1 will do."""
        if (path := own_loss_path(outputs)) is None:
            self._why_no_backward = _NO_GRADIENT
            return call, outputs
        return replace(call, gradients={path: torch.ones(())}), {path: outputs[path]}

    def _returning_gradient(self, held: Tensor, output: Tensor) -> Tensor:
        return self._blaming_the_loss(held.to(output.device, output.dtype, copy=True))

    def _blaming_the_loss(self, gradient: Tensor) -> Tensor:
        if not is_finite(gradient):
            detail = "its gradient is non-finite, though the model's output is not"
            self._in_loss.append(self.tracer.accuse(gradient, "loss", None, detail))
        return gradient

    def _stand_in(self, low: Tensor, high: Tensor, output: Tensor) -> Tensor:
        """It is zero, finite or non-finite in the rows and tokens where the real gradient was.

        A derivative that is infinite shows under any gradient. The values are small, so that no sum overflows
        that would not have.
        """
        size = torch.maximum(-low, high).to(output.device).float()
        width = output.shape[-1] if output.ndim else 1
        pattern = torch.linspace(-1, 2, width, device=output.device) / math.sqrt(width)
        if size.shape != output.shape[:-1]:
            size = size.max().expand(output.shape[:-1])
        gradient = size.to(output.dtype).unsqueeze(-1) * pattern.to(output.dtype)
        return self._blaming_the_loss(gradient.reshape(output.shape))

    @contextmanager
    def _watching_gradients(self) -> Iterator[None]:
        with ExitStack() as stack:
            for name, parameter in self._model.named_parameters():
                if parameter.requires_grad:
                    stack.callback(parameter.register_hook(self._inspector(name, parameter)).remove)
                    stack.callback(parameter.register_post_accumulate_grad_hook(_drop_gradient).remove)
            yield

    def _inspector(self, name: str, parameter: Parameter) -> Any:
        def inspect(gradient: Tensor | None) -> None:
            with self.tracer.paused():
                if (
                    gradient is None
                    or name in self._bad_gradients
                    or name in self._fixed
                    or is_finite(gradient)
                ):
                    return
                self._bad_gradients[name] = tensor_stats(gradient)
                owner = self.tracer.places.owner_of(parameter).module
                detail = f"the gradient of {name} is non-finite"
                blamed = self.tracer.blame(gradient)
                self._in_gradients.append(
                    blamed or self.tracer.accuse(gradient, "backward", owner, detail, False)
                )

        return inspect

    def _conclude(self, loss_was_bad: bool) -> Finding:
        # Masked logits made by a log leave a -inf in the output that does no harm by itself.
        output_did_harm = loss_was_bad or bool(self._in_loss)
        culprit = first_of(self._in_outputs) if output_did_harm else None
        if culprit is None and loss_was_bad:
            culprit = first_of(self._in_attributes)
        if culprit is None and self.tracer.carried_and_read and not self._in_gradients:
            culprit = self.tracer.carried_and_read[0]
        if culprit is None and self._outputs_differ and output_did_harm:
            # The held gradient is then the echo of a forward fault that has not come back.
            return Finding(reason=_NOT_REPRODUCIBLE)
        culprit = culprit or first_of(self._in_loss) or first_of(self._in_gradients)
        if culprit is None and loss_was_bad:
            culprit = Culprit(0, "loss", None, None, "it is non-finite, though the model's output is not")
        reason = None if culprit else self._why_no_backward or _NOT_REPRODUCIBLE
        return Finding(culprit, reason, self._bad_gradients)


def call_again(
    model: Module, call: HeldCall, device: torch.device, tracer: Tracer | None = None
) -> dict[str, Tensor]:
    """Run a held forward call as it first ran. Returns the outputs that take a gradient."""
    with torch.enable_grad():
        # No leaves, so that a model may write into them as it could into the originals.
        args, kwargs = map_tensors(lambda tensor: copy_input(tensor).clone(), (call.args, call.kwargs))
        if tracer:
            tracer.take_inputs(args, kwargs)
        if call.training not in (None, model.training):
            model.train(bool(call.training))
        restore_randomness(call.randomness, device)
        # A cached cast of a weight would belong to the graph of the real pass.
        autocast = torch.autocast(device.type, call.autocast, call.autocast is not None, cache_enabled=False)
        with redirecting(model, call.method), tracer or nullcontext(), autocast:
            return graph_outputs(_run_forward(model, args, kwargs))


def _run_forward(model: Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    # The search for the model's source line stops at this function's name.
    return model(*args, **kwargs)


def _drop_gradient(parameter: Tensor) -> None:
    parameter.grad = None


def _differs(original: tuple[Tensor, Tensor] | None, output: Tensor) -> bool:
    """Whether the range has changed by more than the order of a sum can explain."""
    if original is None:
        return False
    before, now = (torch.stack(list(bounds)).cpu().double() for bounds in (original, extremes(output)))
    tolerance = 0.05 * float(now.nan_to_num(0, 0, 0).abs().max())
    return not torch.allclose(before, now, rtol=0, atol=tolerance, equal_nan=True)


def outermost(outputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """Leave out outputs that others were computed from, since their held gradient is counted there."""
    nodes = autograd.nodes_behind(outputs.values()) if len(outputs) > 1 else ()
    inner = {earlier for node in nodes for earlier, _ in node.next_functions}
    return {path: output for path, output in outputs.items() if output.grad_fn not in inner}
