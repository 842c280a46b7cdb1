"""A job with no fault of its own, whose weights depend on every step. It notes what it does in `marks`.

Usage: python -m tests.support.steady_job KIND PRECISION STAGE

It waits before any step past the one in the file `last-step`, and at its end until `may-finish` exists.
"""

import contextlib
import fcntl
import hashlib
import os
import sys
import time
from pathlib import Path
from typing import NamedTuple

STEPS, SAVE_EVERY, WIDTH = 48, 2, 256
PARTS, STEPS_OF_A_PART = 3, 8
"""Stages or folds."""

DIRECTORIES = {
    "loop": ["saves"],
    "one-tag": ["saves"],
    "trainer": ["saves"],
    "stages": [f"saves/stage-{part}" for part in range(PARTS)],
    "folds": [f"saves/fold-{part}" for part in range(PARTS)],
    "folds-in-one-folder": ["saves"] * PARTS,
    "engines": ["saves/actor", "saves/critic"],
}
"""Where each kind of job saves each of its trainings."""
TRAINER_KINDS = ("trainer", "folds", "folds-in-one-folder")


class Mark(NamedTuple):
    word: str
    step: int
    part: int
    pid: int
    time: float


def mark(word, step=0, part=0):
    with open("marks", "a") as file:
        file.write(f"{word} {step} {part} {os.getpid()} {time.time()}\n")


def read_marks(directory):
    (directory / "marks").touch()
    lines = map(str.split, (directory / "marks").read_text().split("\n")[:-1])
    return [Mark(word, *map(int, numbers), float(moment)) for word, *numbers, moment in lines]


def begin_step(step, part):
    with contextlib.suppress(FileNotFoundError):
        while step > int(Path("last-step").read_text() or 0):
            time.sleep(0.05)
    mark("stepping", step, part)


def build_model(seed=0):
    import torch

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = torch.nn.Linear(WIDTH, WIDTH), torch.nn.Linear(WIDTH, WIDTH)

        def forward(self, features):
            features = features.to(self.first.bias.dtype)
            hidden = torch.nn.functional.dropout(self.first(features).tanh(), 0.1)
            return {"loss": (self.last(hidden) - features).float().square().mean()}

    torch.manual_seed(seed)
    return Model()


def weights_of(engine):
    shards = [getattr(parameter, "ds_tensor", parameter) for parameter in engine.module.parameters()]
    return b"".join(one.float().numpy(force=True).tobytes() for one in shards)


def train_in_a_loop(engines, directories, steps=STEPS, part=0, tag=None):
    """Each engine's batch depends on the loss of the one before it."""
    import torch

    for engine, directory in zip(engines, directories, strict=True):
        engine.load_checkpoint(directory)
    mark("resumed", engines[0].global_steps, part)
    for step in range(engines[0].global_steps + 1, steps + 1):
        begin_step(step, part)
        torch.manual_seed(1000 * part + 2 * step + engines[0].global_rank)
        scale = 1.0
        for engine in engines:
            engine.backward(loss := engine(scale * torch.randn(4, WIDTH))["loss"])
            engine.step()
            scale = loss.item()
        if step % SAVE_EVERY == 0:
            mark("saving", step, part)
            for engine, directory in zip(engines, directories, strict=True):
                engine.save_checkpoint(directory, tag)
            mark("saved", step, part)
    return b"".join(map(weights_of, engines))


def train_in_stages(build_engine):
    """Each stage begins with the weights that the one before has ended with."""
    import deepspeed

    model, weights = build_model(), b""
    for part, directory in enumerate(DIRECTORIES["stages"]):
        engine = build_engine(model)
        weights += train_in_a_loop([engine], [directory], STEPS_OF_A_PART, part)
        model = build_model()
        with deepspeed.zero.GatheredParameters(list(engine.module.parameters())):
            model.load_state_dict({name: one.data for name, one in engine.module.named_parameters()})
    return weights


def train_with_trainer(config, callbacks, directory, steps, part):
    import torch
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Marks(TrainerCallback):
        def on_train_begin(self, args, state, control, **_):
            mark("resumed", state.global_step, part)

        def on_step_begin(self, args, state, control, **_):
            begin_step(state.global_step + 1, part)

        def on_step_end(self, args, state, control, **_):
            if control.should_save:
                # Trainer rotates by number, and so deletes the newest, if all were saved within a second.
                time.sleep(0.6 if directory == "saves" and steps == STEPS_OF_A_PART else 0)
                mark("saving", state.global_step, part)

        def on_save(self, args, state, control, **_):
            torch.distributed.barrier()
            mark("saved", state.global_step, part)

    model = build_model()
    rows = [{"features": row} for row in torch.randn(PARTS, 100, WIDTH)[part]]
    arguments = TrainingArguments(
        directory,
        max_steps=steps,
        per_device_train_batch_size=4,
        save_steps=SAVE_EVERY,
        save_total_limit=2,
        bf16="bf16" in config,
        disable_tqdm=True,
        report_to=[],
        use_cpu=True,
        deepspeed={key: config[key] for key in ("train_micro_batch_size_per_gpu", "zero_optimization")}
        | {"bf16": {"enabled": "auto"}},
    )
    trainer = Trainer(model, arguments, train_dataset=rows, callbacks=[Marks(), *callbacks])
    trainer.train()
    return weights_of(trainer.model_wrapped)


def job_config(precision, stage):
    from tests.support.training import make_config

    config = make_config(precision, int(stage))
    config["zero_optimization"] |= {"reduce_bucket_size": 200_000, "allgather_bucket_size": 200_000}
    return config


def train(kind, precision, stage, guarded=True):
    """Return a digest of this rank's weights, over all of the job's trainings."""
    import ds_guard
    from tests.support.cpu import prepare_deepspeed

    deepspeed, directories = prepare_deepspeed(), DIRECTORIES[kind]

    def build_engine(model):
        initialize = (ds_guard if guarded else deepspeed).initialize
        return initialize(
            model=model, model_parameters=model.parameters(), config=job_config(precision, stage)
        )[0]

    if kind in TRAINER_KINDS:
        from ds_guard.integrations.transformers import GuardCallback

        steps = STEPS if kind == "trainer" else STEPS_OF_A_PART
        weights = b"".join(
            train_with_trainer(
                job_config(precision, stage), [GuardCallback()] * guarded, directory, steps, part
            )
            for part, directory in enumerate(directories)
        )
    elif kind == "stages":
        weights = train_in_stages(build_engine)
    else:
        engines = [build_engine(build_model(seed)) for seed in range(len(directories))]
        weights = train_in_a_loop(engines, directories, tag="last" if kind == "one-tag" else None)
    return hashlib.sha256(weights).hexdigest()


def _train_unguarded(directory, *setup):
    os.chdir(directory)
    return train(*setup, guarded=False)


def undisturbed_weights(directory, *setup):
    """Return each rank's digest from a run on plain DeepSpeed."""
    from tests.support.ranks import Ranks

    directory.mkdir()
    with contextlib.closing(Ranks(2, "cpu")) as ranks:
        return ranks.run(_train_unguarded, directory, *setup, timeout=400)


def main():
    # ZeRO imports Muon, which would load all of torch's compiler.
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    rank = os.environ["RANK"]
    with open(f"rank-{rank}.lock", "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            mark("doubled")
        mark("starting")
        digest = train(*[word for word in sys.argv[1:] if not word.startswith("--local_rank")])
        mark("trained", STEPS)
        while not Path("may-finish").exists():
            time.sleep(0.05)
        Path(f"weights-{rank}").write_text(digest)


if __name__ == "__main__":
    main()
