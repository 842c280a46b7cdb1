"""Replays a faulty micro-batch inside the running job, on all ranks together, leaving no trace."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.nn import Module

from ds_guard.config.guard_config import GuardConfig
from ds_guard.runtime.adapters import autograd, modules, replaying
from ds_guard.runtime.adapters.engine import EngineAdapter
from ds_guard.runtime.attempt.plan import current_plan
from ds_guard.runtime.callbacks import BackwardPass, Callback, Step
from ds_guard.runtime.collectives import own_rank
from ds_guard.runtime.diagnosis import halving
from ds_guard.runtime.diagnosis.files import ReplayFile, fingerprint, save_replay
from ds_guard.runtime.diagnosis.held import HeldCall, held_calls
from ds_guard.runtime.diagnosis.lockstep import Lockstep, RanksPartedError
from ds_guard.runtime.diagnosis.rerun import Finding, Rerun
from ds_guard.runtime.diagnosis.tracer import Culprit
from ds_guard.runtime.diagnosis.undo.python_state import PythonState, why_code_cannot_be_watched
from ds_guard.runtime.diagnosis.undo.tensor_state import TensorState
from ds_guard.runtime.diagnosis.undo.values import Budget, IrreversibleError
from ds_guard.runtime.observation.buffers import BufferKeeper
from ds_guard.runtime.tensors.randomness import randomness_kept, without_host_randomness
from ds_guard.runtime.tensors.stats import SMALL_TENSOR_BYTES, is_finite

T = TypeVar("T")
_TOO_LITTLE_MEMORY = "too little memory for a replay"
_RANKS_PARTED = "the ranks made different collective calls in the replay, so it was stopped"


class LiveReplay(Callback):
    """Runs a held micro-batch again under the tracer, and can save it to a file."""

    def __init__(self, adapter: EngineAdapter, settings: GuardConfig, buffers: BufferKeeper) -> None:
        self._adapter = adapter
        self._settings = settings
        self._buffers = buffers
        self._model: Module = adapter.engine.module
        self._fingerprints: dict[str, str] = {}
        self._healthy_calls: list[HeldCall] = []
        # It costs memory, so only a run that acts on the difference keeps one.
        self.keeps_healthy_batch = (
            settings.quarantine or settings.on_divergence == "rollback" or current_plan() is not None
        )

    @property
    def standing_refusal(self) -> str | None:
        """Why this engine never replays."""
        if self._adapter.is_pipeline:
            return "a pipeline stage cannot be replayed by itself"
        if self._adapter.updates_during_backward:
            return "ZenFlow has changed the weights since the faulty pass"
        if self._adapter.uses_deepcompile:
            return "DeepCompile reduces gradients inside the compiled graph, so a replay would leave a trace"
        return None

    def after_update(self, step: Step) -> None:
        if self.keeps_healthy_batch and step.incident is None and step.passes:
            calls, _ = held_calls(step.passes[-1])
            self._healthy_calls = calls or self._healthy_calls

    def healthy_batch_fails_too(self) -> bool | None:
        """Replays the last healthy micro-batch on today's weights. All ranks must call it.

        None if some rank has none, or cannot replay it.
        """
        ranks = self._adapter.ranks
        if ranks.ranks_where(not self._healthy_calls):
            return None
        finding = self._replay_aside(self._healthy_calls, loss_was_bad=False)
        if ranks.ranks_where(bool(finding.culprit or finding.gradients)):
            return True
        return None if ranks.ranks_where(not finding.ran_clean) else False

    def rows_behind(self, backward: BackwardPass | None, culprit: Culprit | None) -> list[int] | None:
        """Return the rows that cause the fault, found by halving, or None. All ranks must call it.

        A rank without a `culprit` replays too, so that the collectives match.
        """
        calls, _ = held_calls(backward)
        count, found = halving.exchangeable_rows(calls) if culprit else 0, None
        search = halving.search(count) if count > 1 else None
        rows = search and next(search)
        while self._adapter.ranks.ranks_where(bool(rows)):
            tried = [halving.with_rows(calls[0], rows)] if rows else calls
            finding = self._replay_aside(tried, has_bad_loss(backward))
            if not (search and rows and culprit) or not (finding.culprit or finding.ran_clean):
                rows = None
                continue
            try:
                rows = search.send(finding.culprit is not None and finding.culprit.place == culprit.place)
            except StopIteration as end:
                rows, found = None, end.value
        return found

    def _replay_aside(self, calls: list[HeldCall], loss_was_bad: bool) -> Finding:
        fingerprints = self._fingerprints
        finding = self._replay(calls, None, loss_was_bad, (), will_save=False)
        self._fingerprints = fingerprints
        return finding

    def diagnose(self, backward: BackwardPass | None, fixed: Collection[str], will_save: bool) -> Finding:
        """This rank's own finding. All ranks must call it. `fixed` gradients are not looked into."""
        return self._replay(*held_calls(backward), has_bad_loss(backward), fixed, will_save)

    def _replay(
        self,
        calls: list[HeldCall],
        failure: str | None,
        loss_was_bad: bool,
        fixed: Collection[str],
        will_save: bool,
    ) -> Finding:
        rerun = Rerun(self._model, self._adapter.device, fixed)

        def run(calls: list[HeldCall]) -> Finding:
            rerun.clear_carried_state()
            return rerun.run(calls, loss_was_bad)

        self._fingerprints = {}
        finding, failure = self._run_together(calls, run, failure, will_save, is_whole_pass=True)
        return finding or rerun.finding_so_far(loss_was_bad, failure or _RANKS_PARTED)

    def without_trace(self, calls: list[HeldCall], run_forward: Callable[[list[HeldCall]], T]) -> T | None:
        """Run forward calls, and undo all that they did. All ranks must call it. None where it failed."""
        return self._run_together(calls, run_forward, None, will_save=False, is_whole_pass=False)[0]

    def _run_together(
        self,
        calls: list[HeldCall],
        run: Callable[[list[HeldCall]], T],
        failure: str | None,
        will_save: bool,
        is_whole_pass: bool,
    ) -> tuple[T | None, str | None]:
        """Return the result, and why this rank or another had to give up."""
        ranks, lockstep = self._adapter.ranks, Lockstep(self._adapter.ranks)
        failure, result = failure or self._passing_refusal(), None
        try:
            if failure is None:
                with self._leaving_no_trace(calls, lockstep, will_save) as calls:
                    result = contextvars.copy_context().run(run, calls)
        except RanksPartedError:
            pass
        except IrreversibleError as error:
            failure = f"a replay could not be undone, since the model or a hook {error}"
        except torch.OutOfMemoryError:
            failure = _TOO_LITTLE_MEMORY
        except Exception as error:
            failure = f"the replay failed ({type(error).__name__}: {str(error)[:200]})"
        lockstep.leave()
        outcomes = ranks.gather_numbers([result is None, failure is not None])
        if not is_whole_pass or any(was_cut_short for was_cut_short, _ in outcomes.values()):
            replaying.forget_interrupted_pass(self._adapter.engine)
        failed = [rank for rank, (_, has_failed) in outcomes.items() if has_failed][:1]
        shared = [f"{text} (rank {failed[0]})" for text in ranks.share_from(failed, failure)]
        return result, failure or next(iter(shared), None)

    def _passing_refusal(self) -> str | None:
        if not modules.can_run_uncompiled():
            return "a replay would leave compiled code uncompiled before torch 2.6"
        return why_code_cannot_be_watched() or _memory_refusal(self._adapter.device)

    @contextmanager
    def _leaving_no_trace(
        self, calls: Sequence[HeldCall], lockstep: Lockstep, will_save: bool
    ) -> Iterator[list[HeldCall]]:
        """Gives the calls to run."""
        engine, budget = self._adapter.engine, Budget(self._settings.max_held_bytes)
        python_state = PythonState(budget, engine)
        # Rewinding a generator that a loader's thread uses would give that thread the same numbers twice.
        if python_state.others.draws_on_host:
            calls = [replace(call, randomness=without_host_randomness(call.randomness)) for call in calls]
        with ExitStack() as stack:
            stack.enter_context(modules.running_uncompiled())
            stack.enter_context(randomness_kept(self._adapter.device, not python_state.others.draws_on_host))
            stack.enter_context(self._buffers.rewound())
            stack.enter_context(replaying.hidden_from_engine(engine))
            stack.enter_context(replaying.confirming_gathers(engine, lockstep.confirm))
            inputs = [("an input", (call.args, call.kwargs)) for call in calls]
            stack.enter_context(python_state.kept([("the model", self._model), *inputs]))
            if will_save and self._adapter.stage == 3:
                self._note_fingerprints(stack)
            tensor_state = TensorState(stack.enter_context(ExitStack()), budget, lockstep, python_state)
            tensor_state.leaves_set_aside.update(map(id, self._model.parameters()))
            with tensor_state, python_state.watching():
                yield list(calls)

    def _note_fingerprints(self, stack: ExitStack) -> None:
        """ZeRO-3 has a weight whole only while its module runs."""
        names = {id(parameter): name for name, parameter in self._model.named_parameters()}

        def note(module: Module, _inputs: Any) -> None:
            with autograd.outside_dispatch_modes():
                for parameter in module.parameters(recurse=False):
                    if parameter.numel() and names[id(parameter)] not in self._fingerprints:
                        self._fingerprints[names[id(parameter)]] = fingerprint(parameter)

        for module in self._model.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                stack.callback(module.register_forward_pre_hook(note).remove)

    def save(self, run_dir: Path, step: int, backward: BackwardPass) -> Path | None:
        calls, _ = held_calls(backward)
        if not calls:
            return None
        fingerprints, self._fingerprints = self._fingerprints, {}
        if self._adapter.stage != 3:
            fingerprints = {name: fingerprint(weights) for name, weights in self._model.named_parameters()}
        with self._buffers.rewound():
            named = self._model.named_buffers()
            buffers = {name: b.detach().clone() for name, b in named if b.nbytes <= SMALL_TENSOR_BYTES}
        replay = ReplayFile(
            step=step,
            rank=own_rank(),
            micro_batch=backward.micro_batch,
            dtype=self._adapter.model_dtype,
            loss_was_bad=has_bad_loss(backward),
            fingerprints=fingerprints,
            buffers=buffers,
            evaluating_modules=[name for name, module in self._model.named_modules() if not module.training],
            calls=calls,
        )
        return save_replay(replay, run_dir, self._settings.save_replays, self._settings.max_replay_bytes)


def has_bad_loss(backward: BackwardPass | None) -> bool:
    """Whether the loss is non-finite. It reads from the device, so ask only after a fault."""
    return backward is not None and backward.loss is not None and not is_finite(backward.loss)


def _memory_refusal(device: torch.device) -> str | None:
    """A replay needs about what a training pass has needed, and a little more for its checks."""
    if device.type != "cuda":
        return None
    allocated = torch.cuda.memory_allocated(device)
    free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - allocated
    needed = 1.05 * (torch.cuda.max_memory_allocated(device) - allocated)
    return _TOO_LITTLE_MEMORY if free < needed else None
