"""Weighs an estimate against the card and the host."""

from __future__ import annotations

from dataclasses import dataclass

from ds_guard.fit.estimate import Estimate, Peak
from ds_guard.fit.workload import Workload
from ds_guard.memory.sizes import GIB

# Allowances for what no trace of tensors shows. They vary with the driver, the card and the network.
# DeepSpeed starts NCCL even for one rank, which with CUDA then took 1.68 GiB of an H200.
CUDA_AND_NCCL = int(1.75 * GIB)
_PROCESS = {"cuda": 2 * GIB, "cpu": GIB // 2}
# The band of "too close to call", as a share of the estimate. Four in five published GPU jobs were measured
# within it (docs/benchmarks.md). The CPU's is the error that the tests allow.
_MARGINS = {"cuda": 0.12, "cpu": 0.05}


@dataclass(frozen=True)
class Need:
    """What the job needs in one place, and what there is."""

    size: int
    capacity: int | None
    margin: float

    @property
    def fits(self) -> bool:
        return self.capacity is None or self.size <= self.capacity

    @property
    def is_close(self) -> bool:
        return self.capacity is not None and abs(self.size - self.capacity) < self.margin * self.size

    @property
    def fits_clearly(self) -> bool:
        return self.fits and not self.is_close


@dataclass(frozen=True)
class Verdict:
    workload: Workload
    estimate: Estimate
    host_bytes: int | None

    @property
    def context(self) -> int:
        return 0 if self.workload.device == "cpu" else CUDA_AND_NCCL

    @property
    def margin(self) -> float:
        return _MARGINS[self.workload.device]

    @property
    def overhead(self) -> int:
        """What the card holds all the time beside training."""
        return self.context + sum(one.size for one in self.estimate.model.allowances if one.lasts)

    @property
    def between_steps(self) -> int:
        """What training keeps between two steps, and what is allowed for then."""
        passing = sum(one.size for one in self.estimate.model.allowances if not one.lasts)
        return self.estimate.between_steps + passing

    @property
    def gpu(self) -> Need:
        size = max(self.estimate.needed, self.between_steps) + self.overhead
        return Need(size, self.workload.gpu_bytes, self.margin)

    @property
    def host_peak(self) -> Peak:
        """Of one rank. On the CPU, everything is on the host."""
        if self.workload.device == "cuda":
            return self.estimate.host
        return max(self.estimate.phases.values(), key=lambda peak: peak.size)

    @property
    def processes(self) -> int:
        return self.workload.ranks_per_node * _PROCESS[self.workload.device]

    @property
    def host(self) -> Need:
        size = self.workload.ranks_per_node * self.host_peak.size + self.processes
        return Need(size, self.host_bytes, self.margin)

    @property
    def has_sizes(self) -> bool:
        return bool(self.workload.gpu_bytes or self.host_bytes)

    @property
    def fits(self) -> bool:
        return self.gpu.fits and self.host.fits

    @property
    def fits_clearly(self) -> bool:
        return self.gpu.fits_clearly and self.host.fits_clearly

    @property
    def is_close(self) -> bool:
        """An error within the margin would turn the answer."""
        return not self.fits_clearly and all(need.fits or need.is_close for need in (self.gpu, self.host))
