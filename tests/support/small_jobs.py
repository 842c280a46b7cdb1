"""Parts for the small scripts that the supervisor's tests run, on one rank with no launcher."""

import json
import os
import sys
import textwrap
from pathlib import Path

ATTEMPT = int(os.environ.get("DS_GUARD_ATTEMPT", 0))
ZERO = {"stage": 2, "reduce_bucket_size": 4096, "allgather_bucket_size": 4096}


def script(directory, text, name="job.py"):
    """Write a script that can use all of this module, and return its command."""
    start = "import os\nfrom pathlib import Path\nfrom tests.support.small_jobs import *\nset_up()\n"
    (directory / name).write_text(start + textwrap.dedent(text))
    return [sys.executable, name]


def notes(directory):
    """Return what the attempts have noted, in order."""
    return [json.loads(line) for line in (directory / "notes").read_text().splitlines()]


def note(*values):
    with open("notes", "a") as file:
        print(json.dumps(values), file=file)


def set_up():
    from tests.support.cpu import prepare_deepspeed

    os.environ.update(TORCHDYNAMO_DISABLE="1", MASTER_ADDR="127.0.0.1")
    for name, value in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_PORT": "0"}.items():
        os.environ.setdefault(name, value)
    prepare_deepspeed()


def once(name):
    """Whether this is the first time in the life of the directory."""
    is_first = not Path(f"once-{name}").exists()
    Path(f"once-{name}").touch()
    return is_first


def model(width=4):
    import torch

    class Model(torch.nn.Linear):
        def forward(self, features):
            return {"loss": (super().forward(features) - features.sum(1, keepdim=True)).square().mean()}

    torch.manual_seed(0)
    return Model(width, 1)


def features(seed, rows=8, width=4):
    import torch

    return torch.randn(rows, width, generator=torch.Generator().manual_seed(seed))


def engine(width=4, **guard):
    import ds_guard

    module, optimizer = model(width), {"type": "Adam", "params": {"lr": 0.01, "torch_adam": True}}
    config = {"train_micro_batch_size_per_gpu": 8, "optimizer": optimizer, "zero_optimization": ZERO}
    arguments = {"model": module, "model_parameters": module.parameters(), "config": config}
    return ds_guard.initialize(**arguments, guard=guard)[0]


def step(engine, factor=1.0):
    engine.backward(engine(factor * features(engine.global_steps, width=engine.module.in_features))["loss"])
    engine.step()


def train(engine, until, saves=None, tag=None, every=5):
    while engine.global_steps < until:
        step(engine)
        if saves and engine.global_steps % every == 0:
            engine.save_checkpoint(saves, tag)


def trainer(data_seed=0, dies_at=None, guard=None, **arguments):
    """Return a guarded Trainer that notes its data and its first step. It is killed once, at `dies_at`."""
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Watcher(TrainerCallback):
        def on_train_begin(self, args, state, control, **_):
            note("begins", data_seed, state.global_step)

        def on_step_end(self, args, state, control, **_):
            if state.global_step == dies_at and once(f"death-{dies_at}"):
                os._exit(1)

    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    usual = {"output_dir": "out", "max_steps": 12, "save_steps": 4, "learning_rate": 0.01, "use_cpu": True}
    usual |= {"report_to": [], "disable_tqdm": True, "optim": "adamw_torch", "lr_scheduler_type": "constant"}
    usual["deepspeed"] = {"train_micro_batch_size_per_gpu": "auto", "zero_optimization": ZERO}
    rows = [{"features": row} for row in features(data_seed, 64)]
    callbacks = [Watcher()]
    if guard is not False:
        from ds_guard.integrations.transformers import GuardCallback

        callbacks.append(GuardCallback(**guard or {}))
    return Trainer(model(), TrainingArguments(**usual | arguments), train_dataset=rows, callbacks=callbacks)


def weights(owner):
    module = getattr(owner, "module", None) or owner.model
    return module.weight.flatten().tolist()
