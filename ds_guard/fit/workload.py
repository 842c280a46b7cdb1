"""Everything that decides how much memory a job takes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from ds_guard.fit.preparation import Checkpointed, Frozen, Kernel, Loading, Media
from ds_guard.fit.step import Companion, Step

Device = Literal["cuda", "cpu"]
Attention = Literal["sdpa", "eager", "flash"]
Optimizer = Literal["adamw", "adamw-foreach", "adamw-8bit", "adafactor", "sgd"]
ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


@dataclass(frozen=True)
class Lora:
    rank: int
    targets: tuple[str, ...] | None = ("all-linear",)
    """None leaves the choice to PEFT, which has a default for each architecture."""
    dropout: float = 0.0
    also_trained: tuple[str, ...] = ()
    pattern: str | None = None
    """A regular expression for the whole name of a module. It goes before `targets`."""
    parameters: tuple[str, ...] = ()
    """PEFT's `target_parameters`, for experts."""
    is_dora: bool = False
    lists_linear_modules: bool = False
    """The framework spells "all-linear" out itself. PEFT would also adapt the experts' fused weights."""


@dataclass(frozen=True)
class SequenceParallel:
    """Several ranks share each row."""

    ranks: int
    exchange: Literal["heads", "keys"] = "heads"
    """To attend, they trade tokens for heads, as in ms-swift, or gather keys and values, as in axolotl."""
    heads_at_once: int = 1
    """How many heads' keys are gathered at a time."""
    loss_tokens: int | None = None
    """How many tokens ms-swift's loss takes at a time. None for all."""


@dataclass(frozen=True)
class Workload:
    model: str
    """A folder with a `config.json`, a hub name, or FILE.py:NAME."""
    config: Mapping[str, Any]
    """With the micro-batch and the accumulation steps. "auto" is left only in the ZeRO bucket sizes."""
    world_size: int = 1
    ranks_per_node: int = 1
    sequence_length: int | None = None
    """None takes the model's longest, up to 2,048."""
    gradient_checkpointing: bool = False
    is_reentrant: bool = False
    """The form that gradient checkpointing takes."""
    checkpointed: Checkpointed = "all"
    checkpoint_every: int = 1
    offloads_checkpoints: bool = False
    """The inputs of checkpointed layers wait on the host."""
    lora: Lora | None = None
    is_4bit: bool = False
    is_8bit: bool = False
    attention: Attention | None = None
    """None takes the model's default."""
    optimizer: Optimizer = "adamw"
    """Used when the config names none."""
    device: Device = "cuda"
    step: Step = field(default_factory=Step)
    loading: Loading = field(default_factory=Loading)
    frozen: Frozen = field(default_factory=Frozen)
    media: Media = field(default_factory=Media)
    kernels: frozenset[Kernel] = frozenset()
    sequence_parallel: SequenceParallel | None = None
    has_expandable_segments: bool = False
    partitions_at_load: bool = True
    """Under ZeRO-3, Transformers builds the model in shards, with `zero.Init`."""
    trust_remote_code: bool = False
    gpu_bytes: int | None = None
    """DeepSpeed flattens the weights on the host if the GPU has no room for a second copy."""

    @property
    def is_own_model(self) -> bool:
        return self.model.rpartition(":")[0].endswith(".py")

    @property
    def zero(self) -> Mapping[str, Any]:
        return self.config.get("zero_optimization") or {}

    @property
    def stage(self) -> int:
        return int(self.zero.get("stage", 0))

    @property
    def micro_batch(self) -> int:
        return int(self.config["train_micro_batch_size_per_gpu"])

    @property
    def accumulation(self) -> int:
        return int(self.config["gradient_accumulation_steps"])

    @property
    def precision(self) -> str:
        return next((name for name in ("bf16", "fp16") if self.config.get(name, {}).get("enabled")), "fp32")

    @property
    def value_bytes(self) -> int:
        return 4 if self.precision == "fp32" else 2

    def has_own_weights(self, companion: Companion) -> bool:
        """Under LoRA, a companion without a model of its own is the trained one with its adapters off."""
        return companion.model is not None or not self.lora

    def offloads(self, what: Literal["optimizer", "param"]) -> bool:
        return (self.zero.get(f"offload_{what}") or {}).get("device") == "cpu"
