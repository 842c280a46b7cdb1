"""What real bash, launchers and Trainer do with a project's launch.sh. These run on a rank of their own."""

import contextlib
import dataclasses
import io
import os
import runpy
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

from tests.support.frontend_oracle import _failure, _model_and_rows

_LAUNCHERS = ("torchrun", "deepspeed", "accelerate")
_STUB = """#!/bin/sh\nprintf '%s\\0' "$CUDA_VISIBLE_DEVICES" "${0##*/}" "$@"\n"""


def started_by_bash(project, stubs):
    """CUDA_VISIBLE_DEVICES and the words that the launcher gets."""
    for name in _LAUNCHERS:
        Path(stubs, name).write_text(_STUB)
        Path(stubs, name).chmod(0o755)
    environment = {"PATH": f"{stubs}:/usr/bin:/bin"}
    done = subprocess.run(
        ["bash", "launch.sh"], cwd=project, env=environment, capture_output=True, timeout=60
    )
    if not done.stdout:
        raise RuntimeError(done.stderr.decode())
    devices, *words = done.stdout.decode().split("\0")[:-1]
    return devices, words


class _StartedError(Exception):
    """Stops a launcher at the moment when it starts a process."""


def _first_process(main, argv):
    def stop(command, env, **_):
        raise _StartedError(command, env)

    with mock.patch.object(subprocess, "Popen", stop), mock.patch.object(sys, "argv", argv):
        try:
            main()
        except _StartedError as started:
            return started.args
    raise AssertionError("no process was started")


def _through_deepspeed(words):
    from deepspeed.accelerator import get_accelerator
    from deepspeed.launcher import launch, runner

    accelerator = get_accelerator()
    with mock.patch.object(type(accelerator), "device_count", lambda _: 4):
        command, environment = _first_process(runner.main, ["deepspeed", *words])
        with mock.patch.dict(os.environ, environment, clear=True):
            command, environment = _first_process(launch.main, command[3:])
    return command[2:], environment.get(accelerator.visible_devices_envs()[0])


def _through_accelerate(words):
    from accelerate.commands import launch

    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        mock.patch.object(launch, "deepspeed_launcher") as start,
        mock.patch.object(
            launch, "multi_gpu_launcher", side_effect=RuntimeError("started without DeepSpeed")
        ),
        mock.patch.object(launch, "default_config_file", "absent.yaml"),
    ):
        # The launcher connects to its port to see whether it is free, so it gets one of ours.
        port = ["--main_process_port", str(server.getsockname()[1])]
        launch.launch_command(launch.launch_command_parser().parse_args([*port, *words[1:]]))
        arguments = start.call_args.args[0]
        os.environ.update(launch.prepare_deepspeed_cmd_env(arguments)[1])
    return [arguments.training_script, *arguments.training_script_args], None


def _through_torchrun(words):
    from torch.distributed import run

    _, _, command = run.config_from_args(run.parse_args(words))
    return command[1:], os.environ.get("CUDA_VISIBLE_DEVICES")


def _program(project, stubs):
    """The training program's words, and the devices that it sees."""
    from deepspeed.accelerator import get_accelerator

    devices, (launcher, *words) = started_by_bash(project, stubs)
    if devices:
        os.environ[get_accelerator().visible_devices_envs()[0]] = devices
    through = {
        "deepspeed": _through_deepspeed,
        "accelerate": _through_accelerate,
        "torchrun": _through_torchrun,
    }
    return through[launcher](words)


@dataclasses.dataclass
class _ModelArguments:
    model_name_or_path: str | None = None
    device_map: str | None = None


def _model(settings, directory):
    from transformers import AutoModelForCausalLM, BertConfig, EncoderDecoderConfig, EncoderDecoderModel

    if settings.model_name_or_path:
        sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 4}
        towers = [BertConfig(vocab_size=16, max_position_embeddings=4, **sizes) for _ in range(2)]
        start = {"decoder_start_token_id": 0, "pad_token_id": 0}
        return EncoderDecoderModel(EncoderDecoderConfig.from_encoder_decoder_configs(*towers, **start))
    model = _model_and_rows()[0]
    if settings.device_map:
        model.save_pretrained(directory)
        return AutoModelForCausalLM.from_pretrained(directory, device_map=settings.device_map)
    return model


def _train(flags, directory, used):
    """What Transformers' example scripts do."""
    from transformers import HfArgumentParser, Trainer, TrainingArguments

    parser = HfArgumentParser((_ModelArguments, TrainingArguments))
    settings, arguments = parser.parse_args_into_dataclasses([*flags, "--use_cpu", "--disable_tqdm", "1"])
    rows = _model_and_rows()[1]
    trainer = Trainer(_model(settings, directory), arguments, train_dataset=rows * 4, eval_dataset=rows)
    if arguments.do_eval and arguments.eval_strategy == "no" and not arguments.do_train:
        trainer.evaluate()
    else:
        trainer.train(resume_from_checkpoint=arguments.resume_from_checkpoint)
        engine = trainer.model_wrapped
        used.update(
            stage=engine.zero_optimization_stage(),
            scheduler=type(engine.lr_scheduler).__name__,
            optimizer=type(engine.basic_optimizer).__name__,
            steps=engine.gradient_accumulation_steps(),
            clipping=engine.gradient_clipping(),
            fp16=bool(engine.fp16_enabled()),
            bf16=bool(engine.bfloat16_enabled()),
        )


def _launch(directory, project, used):
    before, errors = os.getcwd(), io.StringIO()
    os.chdir(project)
    try:
        with contextlib.redirect_stderr(errors):
            words, used["devices"] = _program(project, directory)
            used["words"] = words
            if os.path.exists("train.py"):
                with mock.patch.object(sys, "argv", words):
                    runpy.run_path("train.py", run_name="__main__")
            elif "--output_dir" in words:
                _train(words[1:], directory, used)
    except SystemExit:
        raise RuntimeError(errors.getvalue().splitlines()[-1]) from None
    finally:
        os.chdir(before)


def launch_outcome(project):
    """Why the launch fails, or None; and what it ran with. The Trainer stands in for an absent train.py."""
    used = {}
    return _failure(_launch, project, used), used
