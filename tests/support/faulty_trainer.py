"""A Trainer script on DeepSpeed that suffers the faults it is told to."""

import argparse
import json
import os
import signal
import time
from pathlib import Path

import torch

from tests.support.cpu import prepare_deepspeed
from tests.support.faulty_loop import SAVE_EVERY, Faults, skip_the_compiler


def parse_arguments():
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--fault", action="append", default=[])
    parser.add_argument("--evaluation-seconds", type=float, default=0)
    parser.add_argument("--resume", action="store_true", help="ask for the last checkpoint, if there is one")
    parser.add_argument("--no-bar", action="store_true")
    parser.add_argument("--unguarded", action="store_true")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    skip_the_compiler()
    prepare_deepspeed()
    if not arguments.unguarded:
        import ds_guard

        ds_guard.install()
    from transformers import Trainer, TrainerCallback, TrainingArguments

    checkpoints, faults = arguments.out / "checkpoints", Faults(arguments.fault, arguments.out)

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(8, 1)
            self.factor = 1.0

        def forward(self, features, labels):
            return {"loss": (self.layer(features).squeeze(-1) - labels).pow(2).mean() * self.factor}

    class Saboteur(TrainerCallback):
        def on_train_begin(self, args, state, control, **kwargs):
            if state.is_world_process_zero:
                with open(arguments.out / "starts.jsonl", "a") as file:
                    print(json.dumps({"step": state.global_step}), file=file)

        def on_step_begin(self, args, state, control, **kwargs):
            fault = faults.strikes(state.global_step + 1)
            if fault == "nan":
                model.factor = float("nan")
            if fault == "tear":
                newest = checkpoints / f"checkpoint-{state.global_step // SAVE_EVERY * SAVE_EVERY}"
                os.truncate(max(newest.glob("*/*_states.pt")), 1000)
            if fault in ("kill", "tear"):
                os.kill(os.getpid(), signal.SIGKILL)

        def on_evaluate(self, args, state, control, **kwargs):
            if state.global_step < state.max_steps:
                time.sleep(arguments.evaluation_seconds)

    torch.manual_seed(0)
    model = Model()
    rows = [{"features": torch.randn(8), "labels": torch.randn(())} for _ in range(200)]
    settings = TrainingArguments(
        output_dir=str(checkpoints),
        max_steps=arguments.steps,
        per_device_train_batch_size=2,
        per_device_eval_batch_size=2,
        logging_steps=1,
        logging_nan_inf_filter=False,
        save_steps=SAVE_EVERY,
        eval_strategy="steps",
        eval_steps=14,
        disable_tqdm=arguments.no_bar,
        report_to=[],
        use_cpu=True,
        deepspeed={"train_micro_batch_size_per_gpu": "auto", "zero_optimization": {"stage": 2}},
    )
    trainer = Trainer(model, settings, train_dataset=rows, eval_dataset=rows, callbacks=[Saboteur()])
    if arguments.resume:
        trainer.train(resume_from_checkpoint=any(checkpoints.glob("checkpoint-*")))
    else:
        trainer.train()
    trainer.log_metrics("eval", trainer.evaluate())
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
