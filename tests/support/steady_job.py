"""A job with no fault of its own, whose weights depend on every step. It notes what it does in `marks`.

Usage: python -m tests.support.steady_job loop|one-tag|trainer PRECISION STAGE
"""

import fcntl
import hashlib
import os
import sys
import time
from pathlib import Path

STEPS, SAVE_EVERY, WIDTH = 48, 2, 256


def mark(word, step=0):
    with open("marks", "a") as file:
        file.write(f"{word} {step} {os.getpid()} {time.time()}\n")


def build_model():
    import torch

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = torch.nn.Linear(WIDTH, WIDTH), torch.nn.Linear(WIDTH, WIDTH)

        def forward(self, features):
            features = features.to(self.first.bias.dtype)
            hidden = torch.nn.functional.dropout(self.first(features).tanh(), 0.1)
            return {"loss": (self.last(hidden) - features).float().square().mean()}

    torch.manual_seed(0)
    return Model()


def train_in_a_loop(config, initialize, tag):
    import torch

    model = build_model()
    engine = initialize(model=model, model_parameters=model.parameters(), config=config)[0]
    engine.load_checkpoint("saves")
    mark("resumed", engine.global_steps)
    for step in range(engine.global_steps + 1, STEPS + 1):
        mark("stepping", step)
        torch.manual_seed(2 * step + engine.global_rank)
        engine.backward(engine(torch.randn(4, WIDTH))["loss"])
        engine.step()
        if step % SAVE_EVERY == 0:
            mark("saving", step)
            engine.save_checkpoint("saves", tag)
            mark("saved", step)
    return engine


def train_with_trainer(config, callbacks):
    import torch
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Marks(TrainerCallback):
        def on_train_begin(self, args, state, control, **_):
            mark("resumed", state.global_step)

        def on_step_begin(self, args, state, control, **_):
            mark("stepping", state.global_step + 1)

        def on_step_end(self, args, state, control, **_):
            if control.should_save:
                mark("saving", state.global_step)

        def on_save(self, args, state, control, **_):
            torch.distributed.barrier()
            mark("saved", state.global_step)

    model = build_model()
    rows = [{"features": row} for row in torch.randn(100, WIDTH)]
    arguments = TrainingArguments(
        "saves",
        max_steps=STEPS,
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
    return trainer.model_wrapped


def train(kind, precision, stage, guarded=True):
    """Returns a digest of this rank's weights."""
    import ds_guard
    from tests.support.cpu import prepare_deepspeed
    from tests.support.training import make_config

    deepspeed, config = prepare_deepspeed(), make_config(precision, int(stage))
    config["zero_optimization"] |= {"reduce_bucket_size": 200_000, "allgather_bucket_size": 200_000}
    if kind == "trainer":
        from ds_guard.integrations.transformers import GuardCallback

        engine = train_with_trainer(config, [GuardCallback()] * guarded)
    else:
        initialize = (ds_guard if guarded else deepspeed).initialize
        engine = train_in_a_loop(config, initialize, "last" if kind == "one-tag" else None)
    shards = [getattr(parameter, "ds_tensor", parameter) for parameter in engine.module.parameters()]
    return hashlib.sha256(b"".join(one.float().numpy(force=True).tobytes() for one in shards)).hexdigest()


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
