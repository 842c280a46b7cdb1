"""The options of the programs that start ranks, and the configs that frameworks have built in."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple


class Syntax(NamedTuple):
    """A launcher's options, without dashes and with underscores."""

    switches: frozenset[str]
    """Those that take no value. Any other option takes one."""
    short: Mapping[str, str]
    """One-letter and older spellings."""
    abbreviable: frozenset[str] = frozenset()
    """Those with a value that the linter reads, where the launcher accepts prefixes, of switches too."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_TORCHRUN = Syntax(
    _names("standalone module no_python run_path virtual_local_rank use_env help"),
    {"m": "module", "r": "redirects", "t": "tee", "h": "help"},
    _names("nnodes nproc_per_node node_rank master_addr master_port"),
)
# With one of these, `accelerate launch` passes over the DeepSpeed settings in its file.
OTHER_ACCELERATE_MODES = ("multi_gpu", "use_fsdp", "cpu", "tpu")
SYNTAX = {
    "deepspeed": Syntax(
        _names(
            "module no_python no_local_rank no_ssh no_ssh_check force_multi save_pid bind_cores_to_rank "
            "elastic_training quiet help"
        ),
        {"H": "hostfile", "i": "include", "e": "exclude", "q": "quiet", "h": "help"}
        | {"num_accelerators": "num_gpus", "m": "module"},  # it refuses -m, and a rule says so
        _names("hostfile include exclude num_nodes num_gpus node_rank master_addr master_port"),
    ),
    "torchrun": _TORCHRUN,
    "torch.distributed.launch": _TORCHRUN,
    "accelerate": Syntax(
        _names(
            "quiet cpu multi_gpu tpu ipex use_xpu use_mps_device fp16 enable_cpu_affinity "
            "dynamo_use_fullgraph dynamo_use_dynamic dynamo_use_regional_compilation use_deepspeed use_fsdp "
            "use_parallelism_config use_megatron_lm same_network module no_python tpu_cluster no_tpu_cluster "
            "tpu_use_sudo downcast_bf16 fp8_use_autocast_during_eval debug help"
        ),
        {"m": "module", "q": "quiet", "t": "tee", "h": "help"},
        _names("config_file num_processes num_machines"),
    ),
    # Slurm's options with an optional value take it only after `=`, so they count as switches.
    "srun": Syntax(
        _names(
            "label unbuffered verbose quiet exclusive overlap overcommit oversubscribe exact pty contiguous "
            "kill_on_bad_exit no_kill immediate preserve_env multi_prog spread_job use_min_nodes test_only "
            "requeue no_requeue hold parsable nice get_user_env propagate reboot x11 bcast compress "
            "disable_status container_mount_home no_container_mount_home container_writable "
            "container_readonly container_remap_root no_container_remap_root container_entrypoint "
            "no_container_entrypoint help"
        ),
        {"N": "nodes", "n": "ntasks", "c": "cpus_per_task", "G": "gpus", "p": "partition", "D": "chdir"}
        | {"l": "label", "u": "unbuffered", "v": "verbose", "Q": "quiet", "K": "kill_on_bad_exit"}
        | {"k": "no_kill", "O": "overcommit", "s": "oversubscribe", "E": "preserve_env", "H": "hold"}
        | {"I": "immediate", "J": "job_name", "o": "output", "e": "error", "t": "time", "A": "account"}
        | {"w": "nodelist", "C": "constraint", "a": "array", "tasks_per_node": "ntasks_per_node"},
    ),
}

LAUNCHER_MODULES = {
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torch.distributed.launch",
    "deepspeed.launcher.runner": "deepspeed",
    "accelerate.commands.launch": "accelerate",
}
# Each runs the rest of its command line in the same directory: after one of these verbs, if it has any.
WRAPPERS = {
    **dict.fromkeys(_names("uv poetry pdm pipenv pixi conda mamba micromamba"), _names("run")),
    **dict.fromkeys(_names("singularity apptainer"), _names("exec run")),
    "ray": _names("submit"),
    **dict.fromkeys(_names("numactl nsys ds-guard"), _names("")),
}
# Their arguments name packages or files, and start nothing.
TOOLS = _names("pip pip3 pipx apt apt-get yum dnf git which echo cat ls cp grep sed pkill pgrep pytest")
# They hand their arguments to a script or a machine that the linter does not see.
RELAYS = _names("bash sh zsh sbatch qsub bsub ssh pdsh docker podman kubectl make validate-config")
MPI_LAUNCHERS = _names("mpirun mpiexec")

# The keys under which a scheduler's YAML file holds its commands.
JOB_COMMAND_KEYS = ("command", "commands", "entrypoint", "run", "args", "arguments", "script")
JOB_COMMANDS = re.compile(rf"^[ \t-]*(?:{'|'.join(JOB_COMMAND_KEYS)}):", re.MULTILINE)
# Code that uses one of these, and a module of such a name, trains with DeepSpeed whatever it is told.
ALWAYS_DEEPSPEED = re.compile(
    r"deepspeed\.launcher\.(?:runner\.main|launch)|determined\.launch\.deepspeed"
    r"|sat\.(?:\w+\.)*training_main|openrlhf\.cli\.train_\w+|oat\.(?:interface|experiment)\.\w+"
)

# How a line that starts training begins, for text that is not known to be shell.
LAUNCH_LINE = (
    r"[ \t]*(?:\w+=\S*[ \t]+(?:\\\n[ \t]*)?|nohup |time |uv run )*"
    r"(?:deepspeed|torchrun|accelerate|srun|mpirun|python[\d.]*|swift|trl|[a-z][\w-]* (?:train|fit)\b)"
    r" +[\w./$<{\"'\\-]"
)
_DEEPSPEED_WORDS = (
    *("deepspeed", "zero_optimi", "--zero_stage", "--zero-stage", "openrlhf.cli."),
    *("ds_config", "ds-config", "ds_cfg", "ds_stage"),
)
_RANK_STARTERS = ("torchrun", "torch.distributed", "accelerate")
_FRAMEWORKS = ("llamafactory", "lmf ", "axolotl", "swift ", "trl ")
STARTS_A_PROGRAM = re.compile(
    r"^[^#\n]*?(?:\.py\b|python|PYTHON|torchrun|accelerate|llamafactory|axolotl|swift |trl "
    r"|\w (?:train|fit)\b|deepspeed +[^\s=])",
    re.MULTILINE,
)


def may_show_launch(text: str, is_script: bool = False) -> bool:
    """Return whether text names DeepSpeed, or gives a program a file that may. This spares parsing the rest.

    In a script a launcher is enough, since its program may start DeepSpeed through a module that it imports.
    """
    text = text.lower().replace("\0", "")  # a script in UTF-16 is an error, and must be found

    def has(*words: str) -> bool:
        return any(word in text for word in words)

    if has(*_DEEPSPEED_WORDS) or (is_script and has(*_RANK_STARTERS)):
        return True
    if has(".yaml", ".yml"):
        return has("python", *_RANK_STARTERS, *_FRAMEWORKS)
    return has(".json", "accelerate_config") and has(*_RANK_STARTERS, *_FRAMEWORKS)


# Scripts with parsers of their own often copy the names of Trainer's other flags, but seldom these.
TRAINER_ONLY_FLAGS = _names(
    "do_train do_eval do_predict eval_strategy evaluation_strategy save_strategy logging_strategy "
    "save_total_limit overwrite_output_dir load_best_model_at_end save_only_model remove_unused_columns "
    "ddp_timeout ddp_find_unused_parameters dataloader_drop_last logging_first_step tf32 max_steps"
)
TRAINER_FLAGS = TRAINER_ONLY_FLAGS | _names(
    "per_device_train_batch_size per_device_eval_batch_size gradient_accumulation_steps learning_rate "
    "num_train_epochs output_dir model_name_or_path logging_steps save_steps warmup_ratio warmup_steps "
    "lr_scheduler_type max_grad_norm report_to gradient_checkpointing resume_from_checkpoint bf16 fp16"
)


def zero_config(stage: Any, optimizer: str | None = None, param: str | None = None) -> dict[str, Any]:
    """A config that holds a ZeRO stage, and the devices that it offloads to."""
    offloads = {"offload_optimizer": optimizer, "offload_param": param}
    blocks = {name: {"device": device} for name, device in offloads.items() if device}
    return {"zero_optimization": {"stage": stage, **blocks}}


_LEFT_TO_TRAINER = {
    "fp16": {"enabled": "auto"},
    "bf16": {"enabled": "auto"},
    **dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu"), "auto"),
    **dict.fromkeys(("gradient_accumulation_steps", "gradient_clipping"), "auto"),
}
# Only what all releases agree on, and a rule can use.
SWIFT_PRESETS = {
    **{f"zero{stage}": zero_config(stage) | _LEFT_TO_TRAINER for stage in range(4)},
    "zero2_offload": zero_config(2, "cpu") | _LEFT_TO_TRAINER,
    "zero3_offload": zero_config(3, "cpu", "cpu") | _LEFT_TO_TRAINER,
}
# The Accelerate files that `trl sft --accelerate_config NAME` has built in.
TRL_PRESETS = {
    f"zero{stage}": {
        "distributed_type": "DEEPSPEED",
        "num_machines": 1,
        "num_processes": 8,
        "deepspeed_config": {"zero_stage": stage, **more},
    }
    for stage, more in {1: {}, 2: {}, 3: {"zero3_init_flag": True, "zero3_save_16bit_model": True}}.items()
}
LIGHTNING_PRESETS = {
    "deepspeed": zero_config(2),
    **{f"deepspeed_stage_{stage}": zero_config(stage) for stage in (1, 2, 3)},
    "deepspeed_stage_2_offload": zero_config(2, "cpu"),
    "deepspeed_stage_3_offload": zero_config(3, "cpu", "cpu"),
    "deepspeed_stage_3_offload_nvme": zero_config(3, "nvme", "nvme"),
}
