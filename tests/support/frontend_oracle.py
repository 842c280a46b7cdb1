"""What the real Trainer and Accelerate do with a config. These functions run on a rank of their own."""

import contextlib
import os
import socket
import tempfile
from pathlib import Path
from unittest import mock

from tests.support.cpu import prepare_deepspeed


@contextlib.contextmanager
def _fresh_state():
    """Both libraries keep the last run's settings in globals and in the environment."""
    from accelerate.state import AcceleratorState, GradientState
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    prepare_deepspeed()
    with mock.patch.dict(os.environ), tempfile.TemporaryDirectory() as directory:
        try:
            yield Path(directory)
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()
            unset_hf_deepspeed_config()


def _model_and_rows():
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = GPT2Config(
        vocab_size=16, n_positions=4, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0
    )
    tokens = torch.arange(4)
    return GPT2LMHeadModel(sizes), [{"input_ids": tokens, "labels": tokens}] * 8


def _failure(train, *args):
    with _fresh_state() as directory:
        try:
            train(directory, *args)
        except Exception as error:
            return f"{type(error).__name__}: {error}"
    return None


def _train_with_trainer(directory, text, arguments, wrap=lambda model: model):
    from transformers import Trainer, TrainingArguments

    (directory / "ds.json").write_text(text)
    model, rows = _model_and_rows()
    settings = TrainingArguments(
        output_dir=str(directory),
        deepspeed=str(directory / "ds.json"),
        use_cpu=True,
        max_steps=2,
        per_device_train_batch_size=2,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        optim="adamw_torch",
        **arguments,
    )
    trainer = Trainer(model=wrap(model), args=settings, train_dataset=rows)
    trainer.train()
    assert type(trainer.model_wrapped).__name__ == "DeepSpeedEngine"
    return trainer


def sizes_of_saved_weights(text, has_adapter):
    """Return the number of elements of each tensor that `save_model` writes."""
    from peft import LoraConfig, get_peft_model
    from safetensors.torch import load_file

    def wrap(model):
        return get_peft_model(model, LoraConfig(r=2, fan_in_fan_out=True)) if has_adapter else model

    with _fresh_state() as directory:
        _train_with_trainer(directory, text, {}, wrap).save_model()
        return [one.numel() for path in directory.glob("*.safetensors") for one in load_file(path).values()]


def weights_after_trainer(text, **arguments):
    import torch

    with _fresh_state() as directory:
        torch.manual_seed(0)
        model = _train_with_trainer(directory, text, arguments).model
        return torch.cat([weight.detach().flatten() for weight in model.parameters()]).tolist()


def trainer_failure(text, **arguments):
    return _failure(_train_with_trainer, text, arguments)


def _train_with_accelerator():
    import torch
    from accelerate import Accelerator
    from accelerate.utils import DummyOptim, DummyScheduler

    accelerator = Accelerator()
    config = accelerator.state.deepspeed_plugin.deepspeed_config
    model, rows = _model_and_rows()
    optimizer = (DummyOptim if "optimizer" in config else torch.optim.AdamW)(model.parameters(), lr=1e-3)
    schedulers = [DummyScheduler(optimizer, total_num_steps=9)] if "scheduler" in config else []
    loader = torch.utils.data.DataLoader(rows, batch_size=2)
    model, _, loader, *_ = accelerator.prepare(model, optimizer, loader, *schedulers)
    for batch in loader:
        accelerator.backward(model(**batch).loss)


def _launch(directory, launch_text, config_text):
    """`accelerate launch` up to the point where it starts processes; this rank then plays the script."""
    from accelerate.commands import launch

    (directory / "launch.yaml").write_text(launch_text.replace("ds.json", str(directory / "ds.json")))
    (directory / "ds.json").write_text(config_text)
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        mock.patch.object(launch, "deepspeed_launcher") as start,
    ):
        # The launcher connects to its port to see whether it is free, so it gets one of ours.
        words = [
            "--config_file",
            str(directory / "launch.yaml"),
            "--main_process_port",
            str(server.getsockname()[1]),
        ]
        launch.launch_command(launch.launch_command_parser().parse_args([*words, "train.py"]))
        _, environment = launch.prepare_deepspeed_cmd_env(start.call_args.args[0])
    os.environ.update(environment)
    _train_with_accelerator()


def accelerate_failure(launch_text, config_text):
    return _failure(_launch, launch_text, config_text)
