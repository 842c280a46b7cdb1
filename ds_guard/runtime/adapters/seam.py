"""Wraps each method of an engine once, and calls the callbacks from there."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from ds_guard.runtime.adapters import autograd, replaying
from ds_guard.runtime.adapters.engine import EngineAdapter
from ds_guard.runtime.adapters.passes import PassTracker
from ds_guard.runtime.adapters.patching import Patches
from ds_guard.runtime.callbacks import Callback, CheckpointCall, ForwardCall, OutputListener, Step
from ds_guard.runtime.failures import log_failure, never_failing
from ds_guard.runtime.tensors.trees import graph_outputs, own_loss_path

Method = Callable[..., Any]
Update = Callable[[Step, Callable[[], None]], Exception | None]
"""Decides a step, given DeepSpeed's way to take it. What it returns is raised once DeepSpeed has finished."""


class Seam:
    """The one place where an engine's methods meet the guard. `engine.destroy()` takes it out again."""

    def __init__(self, adapter: EngineAdapter) -> None:
        self._adapter = adapter
        self.patches = Patches()
        self.passes = PassTracker(adapter, self.notify)
        self._listening: dict[str, list[Callback]] = {}
        self._in_engine_forward = self._in_public_step = False
        self._direct_call: ForwardCall | None = None
        self._pending_error: Exception | None = None
        self.is_open = False

    def open(self, callbacks: Sequence[Callback], update: Update) -> None:
        self._update, self.is_open = update, True
        self._listening = {
            event: [one for one in callbacks if getattr(type(one), event) is not default]
            for event, default in vars(Callback).items()
            if inspect.isfunction(default)
        }
        # A loop that is compiled as a whole would otherwise compile the callbacks with it.
        self._begin_forward = torch.compiler.disable(self._before_forward)
        self._end_forward = torch.compiler.disable(self._after_forward)
        self._wrap_engine()
        self._hook_model()

    def notify(self, event: str, *arguments: Any) -> None:
        for callback in self._listening[event]:
            try:
                getattr(callback, event)(*arguments)
            except Exception as error:
                log_failure(f"{type(callback).__name__}.{event}", error)

    def listeners(self, event: str) -> list[Callback]:
        """Return the callbacks that define a method, for a caller that lets their errors through."""
        return self._listening[event]

    def _wrap_engine(self) -> None:
        adapter, engine, wrap = self._adapter, self._adapter.engine, self.patches.wrap
        # Plain loops, Accelerate and pipelines all come through here, once an optimizer step.
        wrap(engine, "_take_model_step", self._around_update)
        if adapter.is_pipeline:
            wrap(engine, "train_batch", self._around_step)
            wrap(engine, "eval_batch", self._within("around_pipeline_evaluation"))
        else:
            wrap(engine, "forward", self._around_forward)
            wrap(engine, "backward", self._around_backward)
            wrap(engine, "step", self._around_step)
            if hasattr(type(engine), "scale"):
                wrap(engine, "scale", self._around_scale)
        wrap(engine, "save_checkpoint", self._checkpointing("save_checkpoint", "around_save"))
        wrap(engine, "save_16bit_model", self._checkpointing("save_16bit_model", "around_save"))
        wrap(engine, "load_checkpoint", self._checkpointing("load_checkpoint", "around_load"))
        wrap(engine, "destroy", self._around_destroy)
        if self._listening["around_optimizer_step"]:
            wrap(engine.optimizer, "step", self._within("around_optimizer_step"))
        if (reduction := adapter.optimizer.reduction_method()) is not None:
            wrap(*reduction, self._around_reduction)
        adapter.optimizer.add_overflow_flag(self.patches)

    def _hook_model(self) -> None:
        """Pipelines, and loops that call `engine.module`, never reach `engine.forward`.

        The hooks are functions, so that a deep copy of the model does not copy the guard.
        """
        model = self._adapter.engine.module

        def before(module: Any, args: Any, kwargs: Any) -> None:
            if not torch.compiler.is_compiling() and module is model and self._is_direct_call():
                self._direct_call = ForwardCall(args, kwargs, through_engine=False)
                self._before_forward(self._direct_call)

        def after(module: Any, _args: Any, outputs: Any) -> None:
            if not torch.compiler.is_compiling() and module is model and self._is_direct_call():
                call, self._direct_call = self._direct_call, None
                if call is not None:
                    self._after_forward(call, outputs)

        def loaded(module: Any, _keys: Any) -> None:
            if module is model:
                self.notify("after_weights_loaded")

        if not isinstance(model, torch.jit.ScriptModule):
            for handle in (
                model.register_forward_pre_hook(before, prepend=True, with_kwargs=True),
                model.register_forward_hook(after),
                model.register_load_state_dict_post_hook(loaded),
            ):
                self.patches.on_undo(handle.remove)

    def _is_direct_call(self) -> bool:
        is_ours = self._in_engine_forward or replaying.is_replaying
        return not (is_ours or autograd.is_in_backward() or autograd.is_being_traced())

    def _around_forward(self, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
        if replaying.is_replaying:
            return forward(*args, **kwargs)
        if torch.compiler.is_compiling():
            self._adapter.is_called_by_compiled_code = True
        call, outputs = ForwardCall(args, kwargs, through_engine=True), None
        self._begin_forward(call)
        try:
            outputs = forward(*call.args, **call.kwargs)
        finally:
            self._end_forward(call, outputs)
        return outputs

    def _before_forward(self, call: ForwardCall) -> None:
        self._in_engine_forward = call.through_engine
        if not autograd.is_in_backward():
            self.passes.finish()
        self.notify("before_forward", call)

    def _after_forward(self, call: ForwardCall, outputs: Any) -> None:
        self._in_engine_forward = False
        with never_failing("finding the model's outputs"):
            call.outputs = graph_outputs(outputs)
            call.loss_path = own_loss_path(call.outputs)
        self.notify("after_forward", call)
        for path, output in call.outputs.items():
            loss = output.detach() if path == call.loss_path else None
            output.register_hook(self._output_hook(path, loss, call.listeners))

    def _output_hook(
        self, path: str, loss: Tensor | None, listeners: list[OutputListener]
    ) -> Callable[[Tensor | None], None]:
        def hook(gradient: Tensor | None) -> None:
            if torch.compiler.is_compiling() or gradient is None or replaying.is_replaying:
                return
            with never_failing("watching the model's outputs"):
                if autograd.is_batched(gradient):
                    return
                backward = self.passes.running(loss)
                for listener in listeners:
                    listener(backward, path, gradient)

        return hook

    def _around_backward(self, backward: Method, /, *args: Any, **kwargs: Any) -> Any:
        averaged = args[2] if len(args) > 2 else kwargs.get("scale_wrt_gas", True)
        self.passes.begin_in_engine(args[0] if args else kwargs.get("loss"), averaged)
        try:
            return backward(*args, **kwargs)
        finally:
            self.passes.finish()

    def _around_scale(self, scale: Method, /, loss: Any) -> Any:
        self.passes.announce(loss)
        return scale(loss)

    def _around_reduction(self, reduce: Method, /, *args: Any, **kwargs: Any) -> Any:
        self.notify("before_reduction")
        return reduce(*args, **kwargs)

    def _around_step(self, step: Method, /, *args: Any, **kwargs: Any) -> Any:
        """Lets DeepSpeed finish its bookkeeping before any error, so that the engine stays usable."""
        self._in_public_step = True
        try:
            with self._entered("around_step"):
                result = step(*args, **kwargs)
        finally:
            self._in_public_step = False
        self._raise_pending()
        return result

    def _around_update(self, take_step: Method, /, *args: Any, **kwargs: Any) -> None:
        step = Step(self._adapter.engine.global_steps + 1, self.passes.take())
        self._pending_error = self._update(step, lambda: take_step(*args, **kwargs))
        if not self._in_public_step:
            self._raise_pending()

    def _raise_pending(self) -> None:
        error, self._pending_error = self._pending_error, None
        if error is not None:
            raise error

    def _entered(self, event: str, *arguments: Any) -> ExitStack:
        with ExitStack() as stack:
            for callback in self._listening[event]:
                stack.enter_context(getattr(callback, event)(*arguments))
            return stack.pop_all()

    def _within(self, event: str) -> Method:
        def around(method: Method, /, *args: Any, **kwargs: Any) -> Any:
            with self._entered(event):
                return method(*args, **kwargs)

        return around

    def _checkpointing(self, name: str, event: str) -> Method:
        signature = _named_signature(self._adapter.engine, name)

        def around(method: Method, /, *args: Any, **kwargs: Any) -> Any:
            bound = signature.bind(*args, **kwargs)
            call = CheckpointCall(bound.arguments, weights_only=name == "save_16bit_model")
            with self._entered(event, call):
                call.result = call.result or method(*bound.args, **bound.kwargs)
                if event == "around_load":
                    self.notify("after_weights_loaded")
            return call.result

        return around

    def close(self) -> None:
        self.is_open = False
        self.notify("close")
        self.patches.undo()

    def _around_destroy(self, destroy: Method, /, *args: Any, **kwargs: Any) -> Any:
        self.close()
        return destroy(*args, **kwargs)


def _named_signature(engine: Any, name: str) -> inspect.Signature:
    """A subclass or an earlier wrapper may take only *args and **kwargs, which name nothing."""
    inherited = [vars(kind)[name].__get__(engine) for kind in type(engine).__mro__ if name in vars(kind)]
    signatures = [inspect.signature(method) for method in (getattr(engine, name), *inherited)]
    return next(one for one in signatures if not one.parameters.keys().isdisjoint({"save_dir", "load_dir"}))
