"""What Transformers, Accelerate and Lightning do to a config before DeepSpeed sees it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any, Literal

Frontend = Literal["auto", "deepspeed", "transformers", "accelerate", "lightning"]
FRONTENDS: tuple[Frontend, ...] = ("auto", "deepspeed", "transformers", "accelerate", "lightning")

PLAIN = frozenset({"deepspeed"})
TRANSFORMERS = frozenset({"transformers"})
ACCELERATE = frozenset({"accelerate"})
HUGGING_FACE = TRANSFORMERS | ACCELERATE
LIGHTNING = frozenset({"lightning"})
AUTO = PLAIN | HUGGING_FACE
"""What `--frontend auto` stands for."""
EVERY = AUTO | LIGHTNING
READ_STRICT_JSON = HUGGING_FACE | LIGHTNING
FILL_NO_AUTO = PLAIN | LIGHTNING
NONE: frozenset[str] = frozenset()

LIGHTNING_VARIABLE = "PL_DEEPSPEED_CONFIG_PATH"
"""The variable from which Lightning takes a config's path."""
FILLED_FROM_THE_MODEL = (
    "reduce_bucket_size",
    "stage3_prefetch_bucket_size",
    "stage3_param_persistence_threshold",
)
"""The ZeRO keys whose "auto" the Trainer fills from the model's width."""

# Libraries whose trainers derive from Transformers' Trainer.
TRAINER_LIBRARIES = (
    "transformers",
    "trl",
    "sentence_transformers",
    "unsloth",
    "optimum",
    "swift",
    "llamafactory",
)
LIBRARIES = frozenset(
    {*TRAINER_LIBRARIES, "deepspeed", "accelerate", "lightning", "pytorch_lightning", "torch", "argparse"}
)
# The names through which code starts DeepSpeed. TRL's old PPOTrainer, which is no Trainer, is left open.
# A copy of the Trainer's source shows itself by `deepspeed_init`.
STARTED_BY: dict[Frontend, re.Pattern[str]] = {
    "deepspeed": re.compile(r"deepspeed\.initialize"),
    "transformers": re.compile(
        rf"(?:{'|'.join(TRAINER_LIBRARIES)})\.(?:\w+\.)*(?:\w*(?<!PPO)Trainer|deepspeed_init)"
    ),
    "accelerate": re.compile(r"accelerate\.(?:accelerator\.)?Accelerator"),
    "lightning": re.compile(
        r"(?:pytorch_)?lightning\.(?:\w+\.)*(?:Trainer(?:\.from_argparse_args)?|LightningCLI)"
    ),
}

_TITLES = {
    "deepspeed": "plain DeepSpeed",
    "transformers": "Transformers",
    "accelerate": "Accelerate",
    "lightning": "Lightning",
}

# The Trainer fills these, and refuses any other value than its argument's.
TRAINER_ARGUMENTS = {
    "train_micro_batch_size_per_gpu": "per_device_train_batch_size",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "train_batch_size": "the total batch size",
    "gradient_clipping": "max_grad_norm",
    "optimizer.params.lr": "learning_rate",
    "optimizer.params.betas": "adam_beta1 and adam_beta2",
    "optimizer.params.eps": "adam_epsilon",
    "optimizer.params.weight_decay": "weight_decay",
    "scheduler.params.warmup_max_lr": "learning_rate",
    "scheduler.params.warmup_num_steps": "warmup_steps",
    "scheduler.params.total_num_steps": "the number of training steps",
    "fp16.enabled": "fp16",
    "bf16.enabled": "bf16",
}
# The amp block is filled before Transformers 5.
_ONLY_TRAINER_FILLS = {"optimizer.params.betas", "optimizer.params.eps", "amp.enabled", "amp.opt_level"}
# The Trainer runs on Accelerate, so it gets these too.
FILLED = {
    *TRAINER_ARGUMENTS,
    "scheduler.params.warmup_min_lr",
    "zero_optimization.stage",
    "zero_optimization.reduce_bucket_size",
    "zero_optimization.stage3_prefetch_bucket_size",
    "zero_optimization.stage3_param_persistence_threshold",
    "zero_optimization.stage3_gather_16bit_weights_on_model_save",
    "zero_optimization.offload_optimizer.device",
    "zero_optimization.offload_optimizer.nvme_path",
    "zero_optimization.offload_param.device",
    "zero_optimization.offload_param.nvme_path",
}
# Lightning's Trainer adds these where they are absent. It also adds the fp16 or bf16 block of its precision.
LIGHTNING_ADDS = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")


def fillers(dotted: str, config: Mapping[str, Any]) -> frozenset[str]:
    """The front ends that replace an "auto" at this key, spelled exactly so."""
    if dotted == "steps_per_print":
        return HUGGING_FACE  # overwritten, whatever it holds
    if dotted == "train_batch_size" and config.get("train_micro_batch_size_per_gpu") is None:
        return TRANSFORMERS
    if dotted in _ONLY_TRAINER_FILLS:
        return TRANSFORMERS
    return HUGGING_FACE if dotted in FILLED else NONE


def frontends_using(names: Iterable[str]) -> frozenset[Frontend]:
    """Return the front ends that code starts, given the full names of what it uses."""
    return frozenset(
        frontend for name in names for frontend, entry in STARTED_BY.items() if entry.fullmatch(name)
    )


def titles(frontends: frozenset[str]) -> str:
    return " and ".join(title for name, title in _TITLES.items() if name in frontends)
