"""Replays a faulty micro-batch inside the running job, on all ranks together, leaving no trace."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch.nn import Module

from ds_guard.config.guard_config import GuardConfig
from ds_guard.runtime.adapters.engine import EngineAdapter
from ds_guard.runtime.adapters.replaying import PeerStoppedError, engine_looking_away, gathering_in_step
from ds_guard.runtime.collectives import gather_numbers, own_rank, share_from
from ds_guard.runtime.diagnosis.files import ReplayFile, fingerprint, save_replay
from ds_guard.runtime.diagnosis.held import Holder
from ds_guard.runtime.diagnosis.randomness import randomness_kept
from ds_guard.runtime.diagnosis.rerun import Finding, Rerun
from ds_guard.runtime.observation.gradients import GradientWatch
from ds_guard.runtime.recovery.buffers import BufferKeeper

_SMALL_BUFFER_BYTES = 2**20


class LiveReplay:
    def __init__(
        self, adapter: EngineAdapter, settings: GuardConfig, watch: GradientWatch, buffers: BufferKeeper
    ) -> None:
        self._adapter = adapter
        self._settings = settings
        self._watch = watch
        self._buffers = buffers
        self._model: Module = adapter.engine.module
        self._fingerprints: dict[str, str] = {}
        self.holder = Holder(settings.max_held_bytes, adapter.device)
        self.holds_inputs = not adapter.is_pipeline and (settings.diagnose or settings.save_replays > 0)

    @property
    def standing_refusal(self) -> str | None:
        """Why this engine never replays."""
        if not self._settings.diagnose:
            return "diagnose is off"
        if self._adapter.is_pipeline:
            return "a pipeline stage cannot be replayed by itself"
        if self._adapter.uses_deepcompile:
            return "DeepCompile reduces gradients inside the compiled graph, so a replay would leave a trace"
        return None

    def diagnose(self, micro_batch: int, loss_was_bad: bool, will_save: bool) -> Finding:
        """Collective. The finding is this rank's own."""
        calls = self.holder.calls_of(micro_batch)
        refusal = self.holder.refusal(micro_batch) or _memory_refusal(self._adapter.device)
        rows = gather_numbers([bool(refusal), any(call.oversized_gradients for call in calls)])
        if refusing := [rank for rank, (refuses, _) in enumerate(rows) if refuses]:
            return Finding(reason=f"{share_from(refusing[:1], refusal)[0]} (rank {refusing[0]})")
        rerun = Rerun(self._model, self._adapter.device)
        self._fingerprints = {}
        try:
            with (
                self._leaving_no_trace(),
                gathering_in_step(self._adapter.engine, rerun.tracer.paused),
                self._noting_fingerprints(rerun) if will_save else nullcontext(),
            ):
                return rerun.run(calls, not any(oversized for _, oversized in rows), loss_was_bad)
        except PeerStoppedError:
            return Finding(reason="the replay failed on another rank")
        except torch.OutOfMemoryError:
            return Finding(reason="too little memory for a replay")
        except Exception as error:
            return Finding(reason=f"the replay failed ({type(error).__name__}: {str(error)[:200]})")

    @contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        with ExitStack() as stack:
            # Models also keep counters, caches and auxiliary losses in plain attributes.
            for module in self._model.modules():
                stack.callback(_reset_attributes, module, dict(vars(module)))
            if self._adapter.is_compiled and hasattr(torch.compiler, "set_stance"):
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(randomness_kept(self._adapter.device))
            stack.enter_context(self._buffers.rewound())
            stack.enter_context(engine_looking_away(self._adapter.engine, self._watch.handles))
            yield

    @contextmanager
    def _noting_fingerprints(self, rerun: Rerun) -> Iterator[None]:
        """ZeRO-3 has a weight whole only while its module runs."""
        names = {id(parameter): name for name, parameter in self._model.named_parameters()}

        def note(module: Module, _inputs: Any) -> None:
            with rerun.tracer.paused():
                for parameter in module.parameters(recurse=False):
                    if parameter.numel() and names[id(parameter)] not in self._fingerprints:
                        self._fingerprints[names[id(parameter)]] = fingerprint(parameter)

        with ExitStack() as stack:
            for module in self._model.modules() if self._adapter.stage == 3 else ():
                stack.callback(module.register_forward_pre_hook(note).remove)
            yield

    def save(self, run_dir: Path, step: int, micro_batch: int, loss_was_bad: bool) -> Path | None:
        calls = self.holder.calls_of(micro_batch)
        if not calls:
            return None
        fingerprints, self._fingerprints = self._fingerprints, {}
        if self._adapter.stage != 3:
            fingerprints = {name: fingerprint(weights) for name, weights in self._model.named_parameters()}
        with self._buffers.rewound():
            named = self._model.named_buffers()
            buffers = {name: b.detach().clone() for name, b in named if b.nbytes <= _SMALL_BUFFER_BYTES}
        replay = ReplayFile(
            step=step,
            rank=own_rank(),
            micro_batch=micro_batch,
            dtype=self._adapter.model_dtype,
            loss_was_bad=loss_was_bad,
            fingerprints=fingerprints,
            buffers=buffers,
            evaluating_modules=[name for name, module in self._model.named_modules() if not module.training],
            calls=calls,
        )
        return save_replay(replay, run_dir, self._settings.save_replays, self._settings.max_replay_bytes)


def _reset_attributes(module: Module, attributes: dict[str, Any]) -> None:
    own = vars(module)
    for name in own.keys() - attributes.keys():
        del own[name]
    own.update(attributes)


def _memory_refusal(device: torch.device) -> str | None:
    """A replay needs about what a training pass has needed, and a little more for its checks."""
    if device.type != "cuda":
        return None
    allocated = torch.cuda.memory_allocated(device)
    free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - allocated
    needed = 1.05 * (torch.cuda.max_memory_allocated(device) - allocated)
    return "too little memory for a replay" if free < needed else None
