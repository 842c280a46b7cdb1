"""What a feature of the guard is: a `Callback`, and the things that its methods are given."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from torch import Tensor

from ds_guard.events.incident import Findings, Incident
from ds_guard.runtime.policy import StepVerdict
from ds_guard.runtime.status import HostCopy, Reading, StepStatus

if TYPE_CHECKING:
    from ds_guard.runtime.observation.gradients import StepGradients

T = TypeVar("T")


@dataclass(eq=False)
class BackwardPass:
    """One backward pass. Callbacks note their evidence on it, so it goes when the pass is discarded."""

    micro_batch: int
    """From 1, within the step."""
    through_engine: bool
    loss: Tensor | None = None
    """Its share of the step's loss, on the device."""
    accumulates: bool = False
    """Whether it is known to leave gradients, as `torch.autograd.grad` does not."""
    _notes: list[Any] = field(default_factory=list)

    def note(self, evidence: Any) -> None:
        self._notes.append(evidence)

    def notes(self, kind: type[T]) -> list[T]:
        return [evidence for evidence in self._notes if isinstance(evidence, kind)]


OutputListener = Callable[[BackwardPass, str, Tensor], None]


@dataclass(eq=False)
class ForwardCall:
    """One call of the model. Do not keep it: it holds the outputs and their graph."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    """`before_forward` may replace these in a call through the engine."""
    through_engine: bool
    """False for a pipeline stage, and for a loop that calls `engine.module` itself."""
    outputs: dict[str, Tensor] = field(default_factory=dict)
    """Those that take a gradient, by path. Set for `after_forward`."""
    loss_path: str | None = None
    """Which of them is the loss, where the model computes it."""
    listeners: list[OutputListener] = field(default_factory=list)
    """Called with each output's path and gradient, if a backward pass ever reaches it."""


@dataclass(eq=False)
class Step:
    """One optimizer step. `before_update` fills in the reading, and `after_update` sees the rest."""

    number: int
    passes: list[BackwardPass]
    """Those that left gradients for this update."""
    reading: Reading = field(default_factory=Reading)
    host_copies: list[HostCopy] = field(default_factory=list)
    gradients: StepGradients = field(init=False)
    status: StepStatus = field(init=False)
    scale: float = 1.0
    """What the gradients were really multiplied by."""
    grad_norm: float | None = None
    buffer_fault: Findings | None = None
    applied: bool = False
    incident: Incident | None = None

    def fetch(self, vector: Tensor) -> HostCopy:
        """Have a vector copied to the host within the step's one sync."""
        self.host_copies.append(HostCopy(vector))
        return self.host_copies[-1]


@dataclass(eq=False)
class CheckpointCall:
    """One call of `save_checkpoint`, `save_16bit_model` or `load_checkpoint`."""

    arguments: dict[str, Any]
    """Those that were given, by name. A callback may change them on its way in."""
    weights_only: bool = False
    """Whether it is `save_16bit_model`."""
    result: Any = None
    """What DeepSpeed returned, on the way out. A callback that sets it on the way in answers in its place."""

    @property
    def is_warm_start(self) -> bool:
        """Whether it loads weights without the optimizer's state."""
        given = self.arguments
        return bool(given.get("load_module_only")) or not given.get("load_optimizer_states", True)


class Callback:
    """One feature. It defines the methods that it needs, and `Guard` lists it.

    `examine`, `judge`, `remedy`, `recover` and the `around_` methods run on all ranks together, so they may
    use a collective, and their errors are raised. In any other, a failure is logged and passed over.
    """

    def before_forward(self, call: ForwardCall) -> None:
        pass

    def after_forward(self, call: ForwardCall) -> None:
        """In a call through the engine, also after the model has raised."""

    def before_backward(self, backward: BackwardPass) -> None:
        pass

    def before_reduction(self) -> None:
        """DeepSpeed is about to reduce a bucket of gradients."""

    def after_backward(self, backward: BackwardPass) -> None:
        pass

    def before_update(self, step: Step) -> None:
        """The gradients are reduced, and the ranks have not yet compared their readings."""

    def examine(self, step: Step) -> None:
        """The ranks have compared their readings. Look closer at any that is suspect."""

    def judge(self, step: Step, verdict: StepVerdict) -> StepVerdict:
        """Return the verdict on the step, given that of the policy and the earlier callbacks."""
        return verdict

    def remedy(self, step: Step, verdict: StepVerdict, findings: Findings) -> StepVerdict:
        """Return what is to be done about a bad step, now that it has been diagnosed."""
        return verdict

    def after_update(self, step: Step) -> None:
        """The step has been applied or skipped."""

    def recover(self, incident: Incident) -> None:
        """Carry out a remedy that had to wait until the step's gradients were gone."""

    def after_rollback(self, to_step: int) -> None:
        pass

    def after_weights_loaded(self) -> None:
        """By `load_checkpoint`, or by the model's own `load_state_dict`."""

    def around_step(self) -> AbstractContextManager[None]:
        """`engine.step`, which need not update, or a pipeline's `train_batch`."""
        return nullcontext()

    def around_optimizer_step(self) -> AbstractContextManager[None]:
        """The update itself, without the scheduler."""
        return nullcontext()

    def around_pipeline_evaluation(self) -> AbstractContextManager[None]:
        return nullcontext()

    def around_save(self, call: CheckpointCall) -> AbstractContextManager[None]:
        return nullcontext()

    def around_load(self, call: CheckpointCall) -> AbstractContextManager[None]:
        return nullcontext()

    def close(self) -> None:
        """The engine is being destroyed."""

    def state_dict(self) -> dict[str, Any]:
        """Plain values to keep in checkpoints, under keys that no other callback uses."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Given the state of all callbacks. A key may be absent."""
