"""Traps of `deepspeed`, `torchrun`, `accelerate launch` and `srun`."""

from __future__ import annotations

import re
from itertools import combinations

from ds_guard.config.values import as_int
from ds_guard.knowledge.launchers import OTHER_ACCELERATE_MODES, TRAINER_FLAGS
from ds_guard.launch.launch import Given
from ds_guard.launch.trainer_arguments import Value, as_text, read
from ds_guard.lint.job import Job, key_in
from ds_guard.lint.rules.launch.examples import plain_config, plain_script
from ds_guard.lint.rules.launch.report import LaunchReports, advice, error, launch_rule, refusal, warning

_TORCHRUN = ("torchrun", "torch.distributed.launch")
_COUNTS, _FILTERS = ("num_gpus", "num_nodes"), ("include", "exclude")
_ACCELERATE_MODES = ("use_deepspeed", *OTHER_ACCELERATE_MODES)
_NO_DEEPSPEED = "the job runs without DeepSpeed"
_FAILS = "the launcher fails"


@launch_rule(
    "error",
    plain_script("deepspeed --num_gpus 1 --include localhost:0") | plain_config(),
    plain_script("deepspeed --include localhost:0"),
)
def launcher_conflict(job: Job) -> LaunchReports:
    """Flags that the launcher refuses together, or with which it cannot start every rank.

    `deepspeed` takes either counts or one of `--include` and `--exclude`, and has no `-m` for `--module`.
    `accelerate launch` takes one of `--use_deepspeed`, `--multi_gpu`, `--use_fsdp` and `--cpu`, and
    with one of the last three passes over its file's DeepSpeed settings. Its `--config_file` takes no
    DeepSpeed config, and `--deepspeed_config_file` alone does not turn DeepSpeed on. `torchrun` waits in
    vain for other nodes under `--standalone`, and needs a `--node_rank` below `--nnodes`. Neither it nor
    `deepspeed` takes the script's flags, such as `--deepspeed_config`, before the script's name.
    """
    launcher, flags = job.launch.launcher, job.launch.launcher_flags.given
    pairs: list[tuple[str, str]] = []
    if launcher == "deepspeed":
        pairs = [
            _FILTERS,
            *((count, choice) for count in _COUNTS for choice in _FILTERS),
            ("no_python", "module"),
        ]
        if "module" in flags and flags["module"].name == "-m":
            yield error(flags["module"], "deepspeed has no -m", "use --module", _FAILS)
        nodes = job.option("num_nodes", as_int)
        has_hostfile = "hostfile" in flags or not job.launch.launcher_flags.is_complete
        if nodes.given and (nodes.value or 1) > 1 and not has_hostfile:
            message = f"{nodes.value} nodes need a hostfile, and the default is /job/hostfile"
            yield advice(nodes.given, message, "pass --hostfile if the machine has none", "")
    elif launcher == "accelerate":
        pairs = list(combinations(_ACCELERATE_MODES, 2))
        yield from _accelerate_mode(job)
    elif launcher in _TORCHRUN:
        yield from _torchrun_nodes(job)
    if launcher in ("deepspeed", *_TORCHRUN) and job.launch.launcher_flags.is_complete:
        of_script = (flags[name] for name in flags if name.startswith("deepspeed") or name in TRAINER_FLAGS)
        if given := next(of_script, None):
            yield error(given, f"{launcher} has no {given.name}", "move it after the script's name", _FAILS)
    for pair in pairs:
        if all(name in flags and flags[name].value and flags[name].value != "-1" for name in pair):
            first, second = (flags[name] for name in pair)
            message = f"{first.name} and {second.name} exclude each other"
            yield error(first, message, "delete one of the two", _FAILS, (second, "together with this"))


def _accelerate_mode(job: Job) -> LaunchReports:
    flags = job.launch.launcher_flags.given
    processes, kind = job.option("num_processes", as_int), key_in(job.launch.accelerate, "distributed_type")
    if "config_file" in flags and kind is None and key_in(job.launch.accelerate, "zero_optimization"):
        message = "--config_file takes Accelerate's own file, and this is a DeepSpeed config"
        yield error(
            flags["config_file"], message, "give it with --use_deepspeed --deepspeed_config_file", _FAILS
        )
    elif "multi_gpu" in flags and processes.value == 1:
        causes = (Value(True, flags["multi_gpu"]), processes)
        yield refusal(job, causes, "--multi_gpu needs at least two processes", "delete --multi_gpu", _FAILS)
    elif kind and kind.value == "DEEPSPEED" and "use_deepspeed" not in flags and not job.trainer_reads_config:
        for mode in (flags[name] for name in _ACCELERATE_MODES if name in flags):
            message = f"{mode.name} replaces the file's distributed_type"
            yield warning(
                mode, message, f"delete {mode.name}", _NO_DEEPSPEED, (kind, "DeepSpeed is asked for here")
            )
    elif "deepspeed_config_file" in flags and "use_deepspeed" not in flags and not job.trainer_reads_config:
        yield from _config_file_without_deepspeed(job, flags["deepspeed_config_file"], kind)


def _config_file_without_deepspeed(job: Job, flag: Given, kind: Given | None) -> LaunchReports:
    """Without a file of the launch's own, the one in the user's home may ask for DeepSpeed."""
    options, script = job.launch.launcher_flags, job.launch.script
    if (
        not options.is_complete
        or job.variable("ACCELERATE_USE_DEEPSPEED")
        or (script and script.starts.starts)
    ):
        return
    message, help = f"{flag.name} does not turn DeepSpeed on", "add --use_deepspeed"
    if mode := next((options.given[name] for name in OTHER_ACCELERATE_MODES if name in options.given), None):
        yield warning(flag, message, f"write --use_deepspeed instead of {mode.name}", _NO_DEEPSPEED)
    elif kind:
        yield warning(flag, message, help, _NO_DEEPSPEED, (kind, "this is used"))
    elif "config_file" not in options.given:
        yield advice(flag, message, help, "the machine's default Accelerate file decides")


def _torchrun_nodes(job: Job) -> LaunchReports:
    nodes, rank = job.option("nnodes", as_int, 1), job.option("node_rank", as_int)
    standalone = job.option("standalone", bool)
    is_static = job.option("rdzv_backend", as_text, "static").value == "static" and not standalone.value
    if standalone.value and (nodes.value or 1) > 1:
        message = f"--standalone meets no other node, and --nnodes is {nodes.value}"
        help, label = "give --rdzv_endpoint instead of --standalone", "torchrun waits until it times out"
        yield refusal(job, (standalone, nodes), message, help, label)
    elif is_static and nodes.is_known and rank.is_known and rank.value >= nodes.value:
        message = f"the node rank is {rank.value}, and --nnodes is {nodes.value}"
        yield refusal(
            job, (rank, nodes), message, "count the nodes from 0, up to --nnodes", "the ranks never meet"
        )


@launch_rule(
    "warning",
    plain_script("CUDA_VISIBLE_DEVICES=2,3 deepspeed --num_gpus 2") | plain_config(),
    plain_script("deepspeed --include localhost:2,3"),
)
def visible_devices_ignored(job: Job) -> LaunchReports:
    """The launcher drops `CUDA_VISIBLE_DEVICES`, so the job lands on other GPUs.

    `deepspeed` does so when it is given `--num_gpus`, `--include` or `--exclude`, and `accelerate launch`
    when it is given `gpu_ids`. Nothing is reported when the GPUs are the same either way, or when the
    training script sets the variable itself.
    """
    devices, launcher = job.visible_devices, job.launch.launcher
    if not devices.given or not devices.value:
        return
    chosen, used = Value(), []
    if launcher == "accelerate":
        chosen = job.accelerate_option("gpu_ids", str, "all")
        used = [] if chosen.value == "all" else re.findall(r"\d+", chosen.value or "")
    elif launcher == "deepspeed" and (chosen := job.option("num_gpus", as_int)).value:
        used = [str(number) for number in range(min(chosen.value, 64))]
    elif launcher == "deepspeed" and (chosen := job.option("include", as_text)).value:
        local = re.match(r"localhost:([\d,]+)", chosen.value)
        used = local[1].split(",") if local else []
    elif launcher == "deepspeed" and (chosen := job.option("exclude", as_text)).value:
        used = [f"all but {chosen.value}"]
    if chosen.given and not set(used) <= set(devices.value):
        message = f"with {chosen.given.name}, the launcher drops CUDA_VISIBLE_DEVICES"
        label = f"the job runs on GPUs {','.join(used)}"
        yield warning(
            chosen.given, message, f"delete {chosen.given.name}", label, (devices.given, "this is dropped")
        )


def _processes_per_node(job: Job) -> Value:
    launcher = job.launch.launcher or ""
    if launcher in _TORCHRUN:
        return job.option("nproc_per_node", as_int)
    if launcher == "deepspeed":
        return job.option("num_gpus", as_int)
    if launcher == "accelerate" and job.accelerate_option("num_machines", as_int, 1).value == 1:
        return job.accelerate_option("num_processes", as_int, None)
    given = job.variable("NPROC_PER_NODE") if launcher.startswith(("swift", "llamafactory")) else None
    return Value(as_int(given.value) or None, given) if given else Value()


def _slurm_gpus_per_node(job: Job) -> Value:
    def count(text: object) -> object:
        found = re.fullmatch(r"(?:gpu:)?(?:[\w.-]+:)?(\d{1,4})", str(text))
        return int(found[1]) if found else None

    slurm = job.launch.slurm
    resources = read(slurm, "gres", lambda text: count(text) if str(text).startswith("gpu:") else None)
    return resources if resources.value else read(slurm, "gpus_per_node", count)


@launch_rule(
    "error",
    plain_script("CUDA_VISIBLE_DEVICES=0,1 torchrun --nproc_per_node 4") | plain_config(),
    plain_script("CUDA_VISIBLE_DEVICES=0,1 torchrun --nproc_per_node 2"),
)
def too_few_gpus(job: Job) -> LaunchReports:
    """A node starts more ranks than it has GPUs.

    Each rank takes the GPU of its own number. The rule counts `CUDA_VISIBLE_DEVICES`, and as a warning the
    GPUs that `#SBATCH` asks for, since `sbatch` may be given others.
    """
    processes, devices, launcher = _processes_per_node(job), job.visible_devices, job.launch.launcher
    if not processes.given or not processes.value:
        return
    is_dropped = launcher == "deepspeed" or job.accelerate_option("gpu_ids", str, "all").value not in (
        "all",
        Value().value,
    )
    label = "the other ranks find no device"
    if devices.value and not is_dropped and processes.value > len(devices.value) and devices.value != ["-1"]:
        message = f"{processes.value} ranks start on a node, and it shows {len(devices.value)} of its GPUs"
        yield refusal(job, (processes, devices), message, "start one rank for each visible GPU", label)
    elif (asked := _slurm_gpus_per_node(job)).value and processes.value > asked.value:
        message = f"{processes.value} ranks start on a node, and Slurm is asked for {asked.value} of its GPUs"
        yield warning(
            processes.given, message, "start one rank for each GPU", label, (asked.given, "asked for here")
        )


_SLURM = """\
#!/bin/bash
#SBATCH --ntasks-per-node=%d
srun torchrun --nproc_per_node 8 train.py --deepspeed_config ds.json
"""


@launch_rule("warning", {"job.slurm": _SLURM % 8} | plain_config(), {"job.slurm": _SLURM % 1})
def launcher_per_task(job: Job) -> LaunchReports:
    """`srun` starts a launcher for each of several tasks on a node, and each launcher starts every rank.

    The rule rests on Slurm's manual, and is not tested by running it.
    """
    launch = job.launch
    if launch.command is None or not any(word.text.endswith("srun") for word in launch.command.words[:1]):
        return
    tasks, total = read(launch.slurm, "ntasks_per_node", as_int), read(launch.slurm, "ntasks", as_int)
    if total.given:  # it wins, and the tasks for a node are then only an upper bound
        nodes = read(launch.slurm, "nodes", as_int)
        tasks = total._replace(value=total.value // nodes.value) if total.value and nodes.value else Value()
    processes = _processes_per_node(job)
    if tasks.given and (tasks.value or 1) > 1 and (processes.value or 1) > 1:
        message = f"srun starts {tasks.value} launchers on each node, and each starts {processes.value} ranks"
        help, label = "ask for one task on each node", "they fight over the port and the GPUs"
        yield warning(tasks.given, message, help, label, (processes.given, "for each task"))
