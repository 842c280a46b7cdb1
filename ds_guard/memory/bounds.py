"""What a job needs before any activation, buffer or temporary. The real peak is always higher."""

from __future__ import annotations

from typing import NamedTuple

_FP32 = 4


class States(NamedTuple):
    """What decides the size of a model's weights, gradients and optimizer state."""

    parameters: int
    trainable: int
    stage: int
    world_size: float
    """Infinite if it is not known, since a shard may then be as small as one likes."""
    ranks_per_node: int = 1
    value_bytes: int = 2
    optimizer_bytes: int = 8
    """For each trainable parameter, without the fp32 copy of the weights."""
    has_fp32_copy: bool = True
    offloads_optimizer: bool = False
    offloads_parameters: bool = False

    def _shard(self, size: float, from_stage: int) -> float:
        return size / self.world_size if self.stage >= from_stage else size

    @property
    def weights(self) -> float:
        return self._shard(self.parameters * self.value_bytes, from_stage=3)

    @property
    def gradients(self) -> float:
        return self._shard(self.trainable * self.value_bytes, from_stage=2)

    @property
    def optimizer(self) -> float:
        copy = _FP32 if self.has_fp32_copy and self.value_bytes < _FP32 else 0
        return self._shard(self.trainable * (self.optimizer_bytes + copy), from_stage=1)

    def on_gpu(self) -> float:
        weights = 0 if self.offloads_parameters and self.stage == 3 else self.weights
        return weights + (0 if self.offloads_optimizer and self.stage else self.gradients + self.optimizer)

    def on_host(self) -> float:
        """For one node."""
        weights = self.weights if self.offloads_parameters and self.stage == 3 else 0
        gradients = self.trainable * (_FP32 if self.has_fp32_copy else self.value_bytes) / self.world_size
        offloaded = self.optimizer + gradients if self.offloads_optimizer and self.stage else 0
        return (weights + offloaded) * self.ranks_per_node
