"""A regression on a real loader that resumes from `latest`, with a bad shard or a damaging update."""

import argparse
import itertools
import json
import os
import signal
from pathlib import Path

import torch

from tests.support.cpu import prepare_deepspeed
from tests.support.faulty_loop import skip_the_compiler

SIZE, BATCH, STEPS = 240, 4, 120


class Model(torch.nn.Linear):
    def forward(self, features):
        """A first feature above 50 gives NaN."""
        return super().forward(features) * (50 - features[:, :1]).sqrt() / 7


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--bad-shard", type=int, nargs="?", const=40, help="its last step")
    parser.add_argument("--damage", type=int, help="the step of the update, in the first attempt alone")
    parser.add_argument("--kill", type=int, help="likewise")
    parser.add_argument("--guard", type=json.loads, default={})
    arguments = parser.parse_args()
    skip_the_compiler()
    prepare_deepspeed()
    import ds_guard

    torch.manual_seed(0)
    features, model = torch.randn(SIZE, 4), Model(4, 1)
    targets = features.sum(1, keepdim=True) + 0.3 * torch.randn(SIZE, 1)
    if arguments.bad_shard:
        features[100 : arguments.bad_shard * BATCH, 0] = 100
    optimizer = {"type": "AdamW", "params": {"lr": 0.05, "torch_adam": True}}
    config = {"train_micro_batch_size_per_gpu": BATCH, "optimizer": optimizer}
    engine, *_ = ds_guard.initialize(
        model=model, model_parameters=model.parameters(), config=config, guard=arguments.guard
    )
    engine.load_checkpoint("checkpoints")
    is_first = not Path("starts").exists()
    with open("starts", "a") as file:
        print(engine.global_steps, file=file)
    loader = ds_guard.track(torch.utils.data.DataLoader(list(zip(features, targets, strict=True)), BATCH))
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    for inputs, wanted in itertools.islice(batches, engine.global_steps, STEPS):
        step = engine.global_steps + 1
        if is_first and step == arguments.kill:
            os.kill(os.getpid(), signal.SIGKILL)
        engine.optimizer.param_groups[0]["lr"] = 100.0 if is_first and step == arguments.damage else 0.05
        engine.backward((engine(inputs) - wanted).square().mean())
        engine.step()
        if step % 10 == 0:
            engine.save_checkpoint("checkpoints")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
