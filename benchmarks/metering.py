"""What every measured training shares: a job whose collectives only copy, and the meter of its memory."""

from __future__ import annotations

import os
from typing import Any

import accelerate
import deepspeed
import torch
import transformers
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.measured_memory import Measured
from ds_guard.fit.workload import Workload

STEPS = 3
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


class Meter:
    """Keeps the peak of each section of a run. Without a GPU, the allocations come from torch's profiler."""

    def __init__(self, is_cuda: bool) -> None:
        self.sections: dict[str, dict[str, int]] = {}
        self.between_steps = 0
        self._section = "start-up"
        self._profile = None
        if is_cuda:  # DeepSpeed would forget the peak whenever it empties the cache
            deepspeed.get_accelerator().reset_peak_memory_stats = lambda *_: None
        else:
            activities = [torch.profiler.ProfilerActivity.CPU]
            self._profile = torch.profiler.profile(profile_memory=True, activities=activities)
            self._profile.start()

    def begin(self, section: str) -> None:
        if self._profile:
            with torch.profiler.record_function(f"section {section}"):
                return
        self._note(allocated=torch.cuda.max_memory_allocated(), reserved=torch.cuda.max_memory_reserved())
        # Above 0, other processes filled the card, and the allocator gave its cache back.
        self._note(retries=torch.cuda.memory_stats().get("num_alloc_retries", 0))
        if self._section == "start-up":
            torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        self._section, self.between_steps = section, torch.cuda.memory_allocated()

    def finish(self) -> None:
        if not self._profile:
            self.begin("end")
            return
        self._profile.stop()
        live = 0
        for event in sorted(self._profile.profiler.kineto_results.events(), key=lambda one: one.start_ns()):
            if event.name().startswith("section "):
                self._section = event.name().removeprefix("section ")
            elif event.name() == "[memory]":
                live += event.nbytes()
                self._note(allocated=live)
        self.between_steps = live

    def result(self, engine: Any, deepspeed_estimate: int | None = None) -> Measured:
        assert not engine.skipped_steps, "DeepSpeed skipped a step"
        peak = self.sections["training"]["allocated"]
        return Measured(peak, self.between_steps, deepspeed_estimate, self.sections)

    def _note(self, **sizes: int) -> None:
        peaks = self.sections.setdefault(self._section, {})
        peaks |= {name: max(size, peaks.get(name, 0)) for name, size in sizes.items()}


def join_fake_job(workload: Workload) -> None:
    """Makes this process rank 0. With `gpu_bytes`, torch's allocator gets no more than that."""
    ranks, local = str(workload.world_size), str(workload.ranks_per_node)
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=ranks, LOCAL_SIZE=local, LOCAL_WORLD_SIZE=local)
    if workload.gpu_bytes:
        torch.cuda.set_per_process_memory_fraction(workload.gpu_bytes / torch.cuda.mem_get_info()[1])
    torch.distributed.init_process_group("fake", rank=0, world_size=workload.world_size, store=FakeStore())
    # An unwritten result could hold NaN, and DeepSpeed would then skip the step.
    for name in ("reduce_scatter_tensor", "reduce_scatter_single"):
        setattr(torch.distributed, name, _write_zeros)
    deepspeed.init_distributed("gloo" if workload.device == "cpu" else "nccl", verbose=False)
    if workload.device == "cuda":  # torch 2.11's fake group refuses the shapes that Accelerate gathers
        torch.distributed.all_gather_into_tensor = _repeat_own
        torch.distributed.all_gather_object = _repeat_own_object
    else:  # Trainer takes DeepSpeed's path only on what it believes is an accelerator
        deepspeed.get_accelerator().is_fp16_supported = lambda: True
        transformers.training_args.is_torch_bf16_gpu_available = lambda: True
        choose = accelerate.PartialState._prepare_backend
        accelerate.PartialState._prepare_backend = lambda state, *_, **__: choose(state, cpu=True)


def _write_zeros(output: Any, *args: Any, **kwargs: Any) -> None:
    output.zero_()


def _repeat_own(output: Any, own: Any, *args: Any, **kwargs: Any) -> None:
    output.detach().view(-1, own.numel()).copy_(own.detach().reshape(-1))


def _repeat_own_object(objects: list[Any], own: Any, *args: Any, **kwargs: Any) -> None:
    objects[:] = [own] * len(objects)
