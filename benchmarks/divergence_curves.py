"""Records healthy and damaged runs of real trainers, and says what the guard made of each.

Start it with torchrun. The model reads letters, and its texts are the help topics that come with Python.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import itertools
import json
import math
import random
import statistics
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
import trl
from datasets import Dataset

from benchmarks.engines import print_once, start_rank
from benchmarks.small_trainers import arguments, letter_model, letter_tokenizer
from ds_guard import NonFiniteError
from ds_guard.events.models import ProgressEvent
from ds_guard.events.reader import read_events
from ds_guard.integrations.transformers import GuardCallback

STEPS, DAMAGED_AT = 240, 150
TEXT = " ".join(" ".join(topics.values()).split())
# The batch size, the learning rate, the schedule, the warm-up and the number of epochs.
SET_UPS = [
    (8, 3e-3, "cosine", 30, 1),
    (1, 1e-3, "constant", 0, 1),
    (4, 3e-3, "linear", 100, 4),
    (2, 2e-3, "cosine_with_restarts", 10, 12),
    (4, 1e-3, "constant", 0, 40),
    (16, 5e-3, "constant_with_warmup", 60, 3),
]
DAMAGES = (
    "one huge update",
    "two large updates",
    "a high rate from then on",
    "noise in the weights",
    "a grown head",
)


class Damage(transformers.TrainerCallback):
    def __init__(self, kind: str) -> None:
        self._kind = kind

    def on_step_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        since = state.global_step + 1 - DAMAGED_AT
        rates = {
            DAMAGES[0]: 3.0 * (since == 0),
            DAMAGES[1]: 1.0 * (since in (0, 1)),
            DAMAGES[2]: 1.0 * (since >= 0),
        }
        for group in given["optimizer"].param_groups:
            group["lr"] = rates.get(self._kind) or group["lr"]
        for name, weights in given["model"].named_parameters() if since == 0 else ():
            if self._kind == DAMAGES[3]:
                weights.data += torch.randn(weights.shape, generator=torch.Generator().manual_seed(0))
            elif self._kind == DAMAGES[4] and "lm_head" in name:
                weights.data *= 100


def pieces(count: int, length: int, seed: int) -> list[str]:
    starts = random.Random(seed).sample(range(len(TEXT) - length), count)
    return [TEXT[start : start + length] for start in starts]


def train(kind: str, number: int, base: Any, damage: str | None) -> tuple[Any, dict[str, Any]]:
    batch, rate, schedule, warm_up, epochs = SET_UPS[number]
    batch = max(batch, 4) if kind == "GRPO" else batch
    texts = pieces(STEPS * batch // epochs, 48, number)
    model = letter_model(64, number) if kind == "pre-training" else copy.deepcopy(base)
    options = {"per_device_train_batch_size": batch, "lr_scheduler_type": schedule, "warmup_steps": warm_up}
    options |= {"max_steps": STEPS, "learning_rate": rate / {"DPO": 5, "GRPO": 30}.get(kind, 1)}
    with tempfile.TemporaryDirectory() as folder:
        guard = GuardCallback(run_dir=Path(folder), progress_every=1)
        shared = {
            "processing_class": letter_tokenizer(),
            "callbacks": [guard, *([Damage(damage)] if damage else [])],
        }
        if kind == "DPO":
            pairs = [
                {"prompt": one[:24], "chosen": one[24:], "rejected": other[24:]}
                for one, other in zip(texts, texts[::-1], strict=True)
            ]
            settings = arguments(trl.DPOConfig, folder, 0, **options)
            trainer = trl.DPOTrainer(
                model, copy.deepcopy(base), settings, train_dataset=Dataset.from_list(pairs), **shared
            )
        elif kind == "GRPO":
            base.save_pretrained(folder)
            model.config._name_or_path = folder
            settings = arguments(
                trl.GRPOConfig,
                folder,
                0,
                **options,
                num_generations=4,
                max_completion_length=6,
                beta=0.04 * (number % 2 or bool(damage)),
            )
            prompts = Dataset.from_dict({"prompt": [one[:12] for one in texts]})
            trainer = trl.GRPOTrainer(model, _count_of_e, settings, prompts, **shared)
        else:
            rows = [
                {"prompt": one[:24], "completion": one[24:].upper()} if kind == "SFT" else {"text": one}
                for one in texts
            ]
            trainer = trl.SFTTrainer(
                model,
                arguments(trl.SFTConfig, folder, 0, **options),
                train_dataset=Dataset.from_list(rows),
                **shared,
            )
        trainer.remove_callback(transformers.PrinterCallback)
        with contextlib.suppress(NonFiniteError):  # damage may end in NaN
            trainer.train()
        steps = [event for event in read_events(Path(folder)) if isinstance(event, ProgressEvent)]
    steps = list(itertools.takewhile(lambda one: math.isfinite(one.loss + one.grad_norm), steps))
    assert guard.guard is not None
    return model, {
        "name": f"{kind} {number}" + (f", {damage}" if damage else ""),
        "damaged_at": damage and DAMAGED_AT,
        "noticed_at": next((one.step for one in guard.guard.incidents if one.kind == "divergence"), None),
        "losses": [float(f"{one.loss:.3g}") for one in steps],
        "norms": [float(f"{one.grad_norm:.2g}") for one in steps],
    }


def _count_of_e(completions: list[str], **_: Any) -> list[float]:
    return [float(text.count("e")) for text in completions]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", type=Path, help="write the curves here, one a line")
    path = parser.parse_args().save
    start_rank()
    torch.set_flush_denormal(True)
    base, curves = None, []
    for kind in ("pre-training", "SFT", "DPO", "GRPO"):
        runs = [*((number, None) for number in range(len(SET_UPS))), *enumerate(DAMAGES)]
        for number, damage in runs + list(enumerate(DAMAGES, start=1)) * (kind in ("pre-training", "SFT")):
            model, curve = train(kind, number, base, damage)
            if base is None:
                base = letter_model(64)
                base.load_state_dict(model.state_dict())
            curves.append(curve)
            before, after = (
                statistics.median(curve["losses"][at : at + 21] or [math.nan])
                for at in (DAMAGED_AT - 25, DAMAGED_AT + 20)
            )
            print_once(f"{curve['name']:45}{before:10.3g}{after:10.3g}   noticed at {curve['noticed_at']}")
    if path:
        path.write_text("".join(json.dumps(curve, separators=(",", ":")) + "\n" for curve in curves))


if __name__ == "__main__":
    main()
