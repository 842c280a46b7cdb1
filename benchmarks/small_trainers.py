"""A Llama of letters, and real trainers for it on DeepSpeed. All of it runs inside a rank."""

from __future__ import annotations

import os
import string
from typing import Any

import torch

LETTERS = ["<pad>", "<eos>", "<unk>", *string.printable[:95]]


def letter_tokenizer() -> Any:
    import tokenizers
    import transformers

    vocabulary = {letter: number for number, letter in enumerate(LETTERS)}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Split("", "isolated")
    inner.decoder = tokenizers.decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="<pad>", eos_token="<eos>")


def letter_model(hidden: int = 32, seed: int = 0) -> Any:
    import transformers

    torch.manual_seed(seed)
    sizes = {
        "hidden_size": hidden,
        "intermediate_size": 2 * hidden,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    special = {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": 1}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=len(LETTERS), **sizes, **special)
    )


def arguments(kind: Any, directory: Any, stage: int = 2, **more: Any) -> Any:
    """`kind` is `TrainingArguments`, or one of TRL's configs. Accelerate's global state starts anew."""
    from accelerate.state import AcceleratorState
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    AcceleratorState._reset_state(reset_partial_state=True)
    unset_hf_deepspeed_config()
    os.environ.pop("ACCELERATE_USE_DEEPSPEED", None)
    auto = dict.fromkeys(
        ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"), "auto"
    )
    zero = {"stage": stage, "reduce_bucket_size": 10**5, "allgather_bucket_size": 10**5}
    zero |= {"stage3_gather_16bit_weights_on_model_save": True} if stage == 3 else {}
    quiet = {"disable_tqdm": True, "report_to": [], "save_strategy": "no", "logging_strategy": "no"}
    plain = {"bf16": False, "gradient_checkpointing": False, "per_device_train_batch_size": 2}
    device = {"use_cpu": not torch.cuda.is_available(), "deepspeed": auto | {"zero_optimization": zero}}
    return kind(str(directory), **quiet | plain | device | more)
