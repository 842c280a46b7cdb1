"""The jobs whose memory is measured, as plain data that can be stored beside their peaks."""

from __future__ import annotations

import json
import random
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from benchmarks.measured_memory import KINDS, write_model
from ds_guard.fit.preparation import Loading
from ds_guard.fit.step import Companion, Generation, InstalledTrainer, Step
from ds_guard.fit.workload import Lora, SequenceParallel, Workload

TRAINERS = {"sft": "SFTTrainer", "dpo": "DPOTrainer", "kto": "KTOTrainer", "reward": "RewardTrainer"}
_GENERATING_TRAINERS = {"grpo": "GRPOTrainer", "distillation": "DistillationTrainer"}
_TASKS = {
    None: tuple(TRAINERS),
    "llamafactory": (*TRAINERS, "orpo", "asft"),
    "swift": (*TRAINERS, "orpo", "distillation", "grpo"),
}
BEFORE_ANSWER = 19
"""The tokens of Qwen's template, at one for each letter."""
_LIGER = ("rms_norm", "rope", "glu")


@dataclass(frozen=True)
class Setup:
    name: str
    model: dict[str, Any]
    """Its `config.json`."""
    task: str = "sft"
    loss: str = "tiled"
    """`tiled` is trained by TRL's trainer, and the others by a plain loop."""
    stage: int = 2
    world_size: int = 8
    micro_batch: int = 1
    accumulation: int = 2
    length: int = 2048
    checkpointing: bool = True
    lora: int = 0
    precision: str = "bf16"
    attention: str = "sdpa"
    kernels: tuple[str, ...] = ()
    zero: dict[str, Any] = field(default_factory=dict)
    has_expandable_segments: bool = False
    device: str = "cuda"
    framework: str | None = None
    """`llamafactory` or `swift`, which then trains it."""
    sequence_ranks: int = 1
    loss_tokens: int | None = None
    gib: int = 0
    """Roughly what it needs, which only decides how many run side by side."""

    def workload(self, folder: Path) -> Workload:
        model = folder / self.name
        model.mkdir(parents=True, exist_ok=True)
        (model / "config.json").write_text(json.dumps(self.model))
        config = {
            "train_micro_batch_size_per_gpu": self.micro_batch,
            "gradient_accumulation_steps": self.accumulation,
            "gradient_clipping": 1.0,
            "zero_optimization": {"stage": self.stage} | self.zero,
            "bf16": {"enabled": self.precision == "bf16"},
        }
        return Workload(
            str(model),
            config,
            world_size=self.world_size,
            ranks_per_node=self.world_size,
            sequence_length=self.length,
            gradient_checkpointing=self.checkpointing,
            # LLaMA-Factory's default, and what LoRA needs under the ZeRO-3 of the frameworks' DeepSpeed.
            is_reentrant=self.framework == "llamafactory" or bool(self.framework and self.stage == 3),
            lora=Lora(self.lora) if self.lora else None,
            attention=self.attention,
            device=self.device,
            step=self._step(str(model)),
            loading=Loading(is_on_gpu=self.device == "cuda"),
            kernels=frozenset(self.kernels),
            sequence_parallel=SequenceParallel(self.sequence_ranks, loss_tokens=self.loss_tokens)
            if self.sequence_ranks > 1
            else None,
            has_expandable_segments=self.has_expandable_segments,
        )

    def _step(self, model: str) -> Step:
        if self.framework:
            return self._step_of_framework()
        if self.loss != "tiled":
            return Step(self.task, self.loss)
        companions = (Companion("reference"),) if self.task in ("dpo", "kto", "grpo") else ()
        if self.task in TRAINERS:
            return Step(self.task, self.loss, companions, InstalledTrainer(TRAINERS[self.task], {}))
        arguments = {"beta": 0.04, "num_generations": 2} if self.task == "grpo" else {}
        trainer = InstalledTrainer(_GENERATING_TRAINERS[self.task], arguments)
        companions = companions or (Companion("teacher", model),)
        return Step(self.task, self.loss, companions, trainer, self.length // 8, Generation())

    def _step_of_framework(self) -> Step:
        task = {"orpo": "dpo", "asft": "sft"}.get(self.task, self.task)
        companions = (Companion("reference"),) if self.task in ("dpo", "kto", "grpo", "asft") else ()
        companions += (Companion("teacher"),) * (task == "distillation")
        step = Step(task, self.loss, companions, InstalledTrainer(self.framework, {}))
        if task == "grpo":
            return replace(step, completion_length=self.length // 2, generation=Generation())
        skips_prompt = self.framework == "swift" and self.task in ("sft", "dpo", "kto", "distillation")
        skips_prompt &= self.sequence_ranks == 1
        return replace(step, logit_share=1 - BEFORE_ANSWER / self.length) if skips_prompt else step


def random_setup(seed: int, folder: Path, framework: str | None = None, task: str | None = None) -> Setup:
    """A small job for the CPU. Seeds in a row go through the tasks, and then through the stages."""
    pick, tasks = random.Random(seed).choice, (task,) if task else _TASKS[framework]
    kind, task = "qwen2" if framework else pick(KINDS), tasks[seed % len(tasks)]
    sizes = {"vocab_size": pick([4096, 16384]), "tie_word_embeddings": pick([True, False])}
    model = write_model(folder / f"{seed}", kind, pick([128, 256]), pick([2, 3]), **sizes)
    return Setup(
        f"{seed}-{task}-{kind}",
        json.loads(Path(model, "config.json").read_text()),
        task,
        {None: "tiled", "llamafactory": "fp32_logits", "swift": "logits"}[framework],
        stage=(seed % len(tasks) + seed // len(tasks)) % 4,
        world_size=pick([1, 2, 4, 8]),
        micro_batch=2 if task in ("kto", "grpo") else pick([1, 2]),
        accumulation=pick([1, 2, 3]),
        length=pick([64, 128, 256]),
        checkpointing=pick([True, False]),
        lora=0 if task == "asft" else pick([0, 16]),
        precision=pick(["bf16", "fp32"]),
        attention="eager" if kind == "gemma2" else pick(["sdpa", "eager"]),
        zero={"overlap_comm": pick([True, False]), "reduce_bucket_size": pick([10**5, 10**7])},
        device="cpu",
        framework=framework,
    )


def random_split_setup(seed: int, folder: Path) -> Setup:
    """A small job of ms-swift's with sequence parallelism, whose activations or logits make the peak."""
    pick = random.Random(seed).choice
    setup, ranks = random_setup(seed, folder, "swift"), pick([2, 4])
    heads = {"num_attention_heads": 8, "num_key_value_heads": pick([4, 8]), "head_dim": 32}
    return replace(
        setup,
        name=f"{seed}-split",
        model=setup.model | heads | {"vocab_size": pick([512, 4096])},
        task="sft" if seed % 3 else "dpo",
        stage=seed % 4,
        world_size=ranks * pick([1, 2]),
        length=pick([512, 1024]),
        attention="sdpa",
        zero=setup.zero | {"reduce_bucket_size": 10**5},
        sequence_ranks=ranks,
        loss_tokens=64 if seed % 2 else None,
    )


def _shape(kind: str, *sizes: int, is_tied: bool = False, **more: Any) -> dict[str, Any]:
    names = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    config = dict(zip((*names, "num_key_value_heads"), sizes, strict=True)) | more
    config |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "max_position_embeddings": 32768}
    return {"model_type": kind, "tie_word_embeddings": is_tied} | config


_HALF = _shape("qwen2", 151936, 896, 4864, 24, 14, 2, is_tied=True)
_ONE = _shape("llama", 128256, 2048, 8192, 16, 32, 8, is_tied=True)
_ONE_AND_A_HALF = _shape("qwen2", 151936, 1536, 8960, 28, 12, 2, is_tied=True)
_THREE = _shape("llama", 128256, 3072, 8192, 28, 24, 8, is_tied=True)
_FOUR = _shape("qwen3", 151936, 2560, 9728, 36, 32, 8, is_tied=True, head_dim=128)
_SEVEN = _shape("qwen2", 152064, 3584, 18944, 28, 28, 4)
_EIGHT = _shape("llama", 128256, 4096, 14336, 32, 32, 8)
_AUTO = dict.fromkeys(
    ("reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold"), "auto"
)

REAL_SIZES = (
    Setup("trl-sft-7b-lora-z2", _SEVEN, lora=16, length=8192, gib=27),
    Setup("liger-7b-z3", _SEVEN, loss="liger", stage=3, length=8192, kernels=_LIGER, gib=34),
    Setup("trl-dpo-0.5b-z2", _HALF, "dpo", micro_batch=2, gib=9),
    Setup("cut-0.5b-z1", _HALF, loss="cut", stage=1, length=4096, gib=6),
    Setup("liger-pairs-1b-z2", _ONE, "dpo", "liger", micro_batch=2, gib=14),
    Setup("trl-grpo-0.5b-z2", _HALF, "grpo", micro_batch=4, accumulation=1, length=512, gib=8),
    Setup("trl-distillation-0.5b-z1", _HALF, "distillation", stage=1, micro_batch=4, length=512, gib=8),
    Setup("trl-dpo-3b-z3", _THREE, "dpo", stage=3, zero=_AUTO, gib=17),
    Setup("trl-kto-1b-lora-z2", _ONE, "kto", micro_batch=2, lora=16, checkpointing=False, gib=16),
    Setup("trl-reward-1.5b-z1", _ONE_AND_A_HALF, "reward", stage=1, micro_batch=2, gib=14),
    Setup("liger-1b-lora-z2", _ONE, loss="liger", length=4096, lora=16, kernels=_LIGER, gib=6),
    Setup("liger-loss-1.5b-z2", _ONE_AND_A_HALF, loss="liger", micro_batch=2, length=4096, gib=14),
    Setup("liger-all-0.5b-z0", _HALF, loss="liger", stage=0, checkpointing=False, kernels=_LIGER, gib=14),
    Setup("liger-entropy-0.5b-z2", _HALF, loss="logits", length=4096, kernels=("cross_entropy",), gib=11),
    Setup("cut-3b-z3", _THREE, loss="cut", stage=3, length=4096, gib=16),
    Setup("logits-1b-z2", _ONE, loss="logits", length=4096, gib=18),
    Setup("logits-1b-z2-expandable", _ONE, loss="logits", length=4096, has_expandable_segments=True, gib=16),
    Setup("trl-sft-0.5b-z0", _HALF, stage=0, micro_batch=2, checkpointing=False, gib=18),
    Setup("trl-kto-0.5b-z3", _HALF, "kto", stage=3, micro_batch=2, zero=_AUTO, gib=6),
    Setup("trl-reward-1b-lora-z3", _ONE, "reward", stage=3, lora=16, zero=_AUTO, gib=5),
    Setup("trl-dpo-4b-lora-z3", _FOUR, "dpo", stage=3, lora=16, zero=_AUTO, gib=9),
    Setup("trl-sft-8b-z3", _EIGHT, stage=3, length=4096, zero=_AUTO, gib=34),
    Setup("cut-8b-lora-z2", _EIGHT, loss="cut", length=4096, lora=16, gib=23),
)
