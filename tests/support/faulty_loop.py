"""A plain DeepSpeed loop that resumes from `latest` and suffers the faults it is told to.

Each fault, as in --fault nan@8, strikes the last rank once in the life of the output directory.
"""

import argparse
import json
import os
import signal
import time
from pathlib import Path

import torch

from tests.support.cpu import prepare_deepspeed

SAVE_EVERY = 5


class Faults:
    def __init__(self, specifications, out):
        self._due = {int(step): name for name, step in (text.split("@") for text in specifications)}
        self._out = out

    def strikes(self, step):
        if step not in self._due or int(os.environ["RANK"]) != int(os.environ["WORLD_SIZE"]) - 1:
            return None
        marker = self._out / f"struck-{step}"
        if marker.exists():
            return None
        marker.touch()
        return self._due[step]


def skip_the_compiler():
    """ZeRO imports Muon, which loads all of torch's compiler although nothing here is ever compiled."""
    os.environ["TORCHDYNAMO_DISABLE"] = "1"


def wait_for_data_that_never_comes():
    time.sleep(3600)


def parse_arguments():
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--config", required=True)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--fault", action="append", default=[])
    parser.add_argument("--large-from", type=int, help="from this step on, activations exceed fp16's range")
    parser.add_argument("--unguarded", action="store_true")
    parser.add_argument("--local_rank")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    skip_the_compiler()
    initialize = prepare_deepspeed().initialize
    if not arguments.unguarded:
        from ds_guard import initialize
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 1))
    engine, *_ = initialize(model=model, model_parameters=model.parameters(), config=arguments.config)
    checkpoints = arguments.out / "checkpoints"
    engine.load_checkpoint(str(checkpoints))
    rank, faults, is_poisoned = engine.global_rank, Faults(arguments.fault, arguments.out), False
    if rank == 0:
        with open(arguments.out / "starts.jsonl", "a") as file:
            print(
                json.dumps({"step": engine.global_steps, "bf16": bool(engine.bfloat16_enabled())}), file=file
            )
    for step in range(engine.global_steps + 1, arguments.steps + 1):
        fault = faults.strikes(step)
        is_poisoned |= fault == "nan"
        if fault == "tear":
            shard = max((checkpoints / (checkpoints / "latest").read_text()).glob("*optim_states.pt"))
            os.truncate(shard, shard.stat().st_size // 2)
        if fault in ("kill", "tear"):
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "hang":
            wait_for_data_that_never_comes()
        inputs = torch.randn(4, 8, generator=torch.Generator().manual_seed(step))
        output = engine(inputs.half() if arguments.large_from else inputs.to(model[0].weight.dtype))
        if arguments.large_from and step >= arguments.large_from:
            output = (output.abs() + 1) * 1e3 * 1e3 / 1e6
        loss = output.float().pow(2).mean() * (float("nan") if is_poisoned else 1)
        engine.backward(loss)
        engine.step()
        print(f"rank {rank} step {step}/{arguments.steps} loss {loss.item():.4f}\n", end="", flush=True)
        if step % SAVE_EVERY == 0:
            engine.save_checkpoint(str(checkpoints))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
