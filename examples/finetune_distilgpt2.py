"""Fine-tunes distilgpt2 with Trainer and DeepSpeed on precomputed embeddings, one batch of them poisoned.

torchrun --standalone --nproc-per-node 2 examples/finetune_distilgpt2.py [--no-sanitize]
"""

import argparse
import math
import tempfile
from pathlib import Path

import torch
from cpu_setup import prepare_deepspeed
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from ds_guard.integrations.transformers import GuardCallback

MODEL = "distilbert/distilgpt2"
TEXT = Path(__file__).parents[1] / "LICENSE"
TOKENS, SAMPLES = 48, 48
DEEPSPEED = {
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_clipping": "auto",
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 50_000_000},
}


def embed_text(model: torch.nn.Module) -> list[dict[str, Tensor]]:
    words = " ".join(TEXT.read_text().split())
    tokens = AutoTokenizer.from_pretrained(MODEL)(words, return_tensors="pt", verbose=False).input_ids[0]
    rows = tokens[: len(tokens) // TOKENS * TOKENS].view(-1, TOKENS)[:SAMPLES]
    with torch.no_grad():
        return [{"inputs_embeds": model.get_input_embeddings()(row), "labels": row} for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-sanitize", action="store_true", help="skip the step instead of masking tokens")
    sanitize = not parser.parse_args().no_sanitize
    prepare_deepspeed()
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    clean, poisoned = embed_text(model), embed_text(model)
    poisoned[7]["inputs_embeds"][10:14] = math.nan
    with torch.no_grad():
        sample = {name: torch.stack([row[name] for row in clean[:8]]) for name in clean[0]}
        before = model(**sample).loss.item()

    with tempfile.TemporaryDirectory() as output:
        arguments = TrainingArguments(
            output,
            deepspeed=DEEPSPEED,
            use_cpu=not torch.cuda.is_available(),
            per_device_train_batch_size=2,
            num_train_epochs=1,
            learning_rate=1e-4,
            logging_steps=2,
            save_strategy="no",
            report_to=[],
        )
        trainer = Trainer(
            model, arguments, train_dataset=poisoned, callbacks=[GuardCallback(sanitize_inputs=sanitize)]
        )
        trainer.train()
        after = trainer.evaluate(clean[:8])["eval_loss"]
    if trainer.is_world_process_zero():
        print(f"loss on clean copies of 8 training samples: {before:.2f} before, {after:.2f} after")
    if not after < before:
        raise SystemExit("the loss did not fall")


if __name__ == "__main__":
    main()
