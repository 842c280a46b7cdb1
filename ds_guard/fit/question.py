"""Puts the workload and the machine together, from the job's files and the flags that go before them."""

from __future__ import annotations

import os
import subprocess
from dataclasses import dataclass, replace
from importlib.util import find_spec

from ds_guard.config.values import as_bool
from ds_guard.errors import UsageError
from ds_guard.fit import likely, unmodelled
from ds_guard.fit.assumption import Assumption
from ds_guard.fit.engine_config import engine_config
from ds_guard.fit.estimate import Omission
from ds_guard.fit.frameworks.options import known_variable
from ds_guard.fit.frameworks.reading import describe
from ds_guard.fit.frameworks.training import Training
from ds_guard.fit.preparation import Media
from ds_guard.fit.source import Reading
from ds_guard.fit.step import Loss, Task
from ds_guard.fit.workload import ALLOCATOR_VARIABLES, Attention, Device, Lora, Optimizer, Workload
from ds_guard.lint.derived import nodes
from ds_guard.lint.filling import MICRO, STEPS, TOTAL
from ds_guard.lint.job import Job
from ds_guard.memory.sizes import GIB, GPUS, MIB, gpu_name

MAX_RANKS = 4096
MAX_TOKENS = 2**26
MAX_LORA_RANK = 2**16
USUAL_NODE = 8
_FOUR_BIT_ADAM = "adamw_torch_4bit"
_OPTIMIZERS: dict[str, Optimizer] = {
    **dict.fromkeys(("adamw_torch_fused", "adamw_apex_fused", "paged_adamw_32bit"), "adamw"),
    **dict.fromkeys(
        ("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "adamw_torch_8bit", _FOUR_BIT_ADAM), "adamw-8bit"
    ),
    "adamw_torch": "adamw-foreach",
    "adafactor": "adafactor",
    "sgd": "sgd",
}


@dataclass(frozen=True)
class Flags:
    """What the command line says. None leaves it to the job's files."""

    model: str | None = None
    gpu: str | None = None
    gpu_memory: float | None = None
    host_memory: float | None = None
    ranks_per_node: int | None = None
    micro_batch: int | None = None
    accumulation: int | None = None
    sequence_length: int | None = None
    gradient_checkpointing: bool | None = None
    lora_rank: int | None = None
    load_in_4bit: bool | None = None
    attention: Attention | None = None
    optimizer: Optimizer | None = None
    task: Task | None = None
    loss: Loss | None = None
    logit_share: float | None = None
    images: int | None = None
    image_pixels: int | None = None
    audio_seconds: float | None = None
    device: Device = "cuda"
    trust_remote_code: bool = False


@dataclass(frozen=True)
class Question:
    workload: Workload
    gpu: str | None
    host_bytes: int | None
    assumed: tuple[Assumption, ...]
    omissions: tuple[Omission, ...]
    is_world_size_open: bool = False


def ask(reading: Reading, flags: Flags, seen: Training | None = None) -> Question:
    """`seen` is what a rehearsal saw of the job, and goes before what its files say."""
    job = reading.job
    training, assumed = seen or describe(job, flags.task), list[Assumption]()
    if what := unmodelled.refusal(job, training):
        raise UsageError(f"the job uses {what}, which is not modelled, so there is no estimate")
    fewest = training.sequence_parallel.ranks if training.sequence_parallel else 1
    world_size = _world_size(job, training)
    if not world_size:
        assumed.append(Assumption("one GPU" if fewest == 1 else f"{fewest} GPUs", "--world-size"))
    size, ranks = world_size or fewest, flags.ranks_per_node or nodes.ranks_per_node(job)
    if size > USUAL_NODE and not ranks:
        assumed.append(Assumption(f"{USUAL_NODE} ranks a node", "--ranks-per-node"))
    ranks = min(ranks or USUAL_NODE, size)
    config = engine_config(job, training, size, flags.micro_batch, flags.accumulation, assumed)
    gpu, gpu_bytes, host_bytes = _machine(job, flags, ranks)
    workload = Workload(
        _model(job, training, flags),
        config,
        size,
        ranks,
        sequence_length=flags.sequence_length or training.length,
        optimizer="adamw" if config.get("optimizer") else flags.optimizer or _optimizer(training.optimizer),
        device=flags.device,
        sequence_parallel=training.sequence_parallel,
        has_expandable_segments=_expands_segments(job, training),
        partitions_at_load=job.trainer_reads_config
        or job.accelerate_option("zero3_init_flag", as_bool, True).value is not False,
        trust_remote_code=flags.trust_remote_code,
        gpu_bytes=gpu_bytes,
    )
    if not workload.is_own_model:
        workload = _with_step(_with_model(workload, training, flags, assumed), training, flags, assumed)
    _check(workload, flags)
    settled = {f"--{name.replace('_', '-')}" for name, value in vars(flags).items() if value is not None}
    settled |= {"--optimizer"} if config.get("optimizer") else set()
    assumed += [one for one in training.assumed if one.flag not in settled]
    omissions = list(training.omissions)
    if training.optimizer == _FOUR_BIT_ADAM and workload.optimizer == "adamw-8bit":
        omissions.append(Omission("Adam's state in 4 bits, for which 8 stand in", needs_more=False))
    return Question(workload, gpu, host_bytes, tuple(assumed), tuple(omissions), not world_size)


def _with_model(workload: Workload, training: Training, flags: Flags, assumed: list[Assumption]) -> Workload:
    """Adds how the model is loaded and readied, and what its rows hold beside text."""
    checkpointing, bits = training.checkpointing, training.bits
    if flags.load_in_4bit is not None:
        bits = 4 if flags.load_in_4bit else None if bits == 4 else bits
    if bits not in (None, 4, 8):
        raise UsageError(
            f"the job uses {bits}-bit quantisation, which is not modelled, so there is no estimate"
        )
    is_on = checkpointing.is_on if flags.gradient_checkpointing is None else flags.gradient_checkpointing
    media = Media(
        1 if flags.images is None else flags.images,
        flags.image_pixels or training.pixels,
        likely.AUDIO_SECONDS if flags.audio_seconds is None else flags.audio_seconds,
    )
    assumed += [likely.no_checkpointing()] * (is_on is None) + [likely.images()] * (flags.images is None)
    assumed += [likely.pixels()] * bool(media.images and not media.pixels)
    assumed += [likely.audio()] * (flags.audio_seconds is None)
    assumed += [likely.linear_attention()] * (flags.device == "cuda" and not find_spec("fla"))
    return replace(
        workload,
        gradient_checkpointing=bool(is_on),
        is_reentrant=checkpointing.is_reentrant,
        checkpointed=checkpointing.layers,
        checkpoint_every=checkpointing.every,
        offloads_checkpoints=checkpointing.offloads,
        lora=_lora(training.lora, flags.lora_rank, assumed),
        is_4bit=bits == 4,
        is_8bit=bits == 8,
        attention=flags.attention or training.attention,
        loading=training.loading,
        frozen=training.frozen,
        media=media,
        kernels=training.kernels | {"linear_attention"},
    )


def _with_step(workload: Workload, training: Training, flags: Flags, assumed: list[Assumption]) -> Workload:
    step, length, batch = training.step, workload.sequence_length, training.batch
    if flags.loss and flags.loss != step.loss:
        step = replace(step, loss=flags.loss, trainer=None)
    if flags.logit_share:
        step = replace(step, logit_share=flags.logit_share)
    if completion := step.completion_length:
        if not length:
            length, prompt = likely.prompted_length(completion, training.served_length)
            assumed.append(prompt)
        step = replace(step, completion_length=max(min(completion, length - 1), 1))
    elif not length:
        assumed += likely.lengths()
    rows = (batch.sampled_steps or 0) * workload.micro_batch
    rows = rows or (batch.sampled_rows or 0) // workload.world_size
    if step.generation and rows:
        step = replace(step, generation=replace(step.generation, rows=rows))
    return replace(workload, step=step, sequence_length=length)


def _expands_segments(job: Job, training: Training) -> bool:
    settings = [(known_variable(job, name) or "").replace(" ", "").split(",") for name in ALLOCATOR_VARIABLES]
    return training.expands_segments or any("expandable_segments:True" in one for one in settings)


def _check(workload: Workload, flags: Flags) -> None:
    length = workload.sequence_length or 1
    if length < 1 or length * workload.micro_batch > MAX_TOKENS:
        raise UsageError(
            f"a micro-batch must hold from 1 to {MAX_TOKENS:,} tokens, which is ds_guard's limit"
        )
    if workload.lora and workload.lora.rank > MAX_LORA_RANK:
        raise UsageError(f"the LoRA rank is above {MAX_LORA_RANK:,}, which is ds_guard's limit")
    if split := workload.sequence_parallel:
        if workload.world_size % split.ranks or split.ranks > MAX_RANKS:
            raise UsageError(
                f"a job of {workload.world_size:,} ranks cannot share each row among {split.ranks:,}"
            )
        if workload.is_own_model:
            raise UsageError(f"sequence parallelism is not modelled for {workload.model}")
        if not workload.sequence_length:
            raise UsageError(
                "the job splits its rows among ranks and names no length: give --sequence-length"
            )
    if (workload.is_4bit or workload.is_8bit) and not workload.lora:
        raise UsageError(f"{4 if workload.is_4bit else 8}-bit weights cannot be trained: add --lora-rank")
    if flags.optimizer and workload.config.get("optimizer"):
        raise UsageError("--optimizer is for a config without an optimizer block")
    if workload.is_own_model and (
        flags.lora_rank or flags.load_in_4bit or flags.gradient_checkpointing or flags.attention
    ):
        raise UsageError(
            f"LoRA, 4 bits, checkpointing and attention are for {workload.model} itself to set up"
        )


def _world_size(job: Job, training: Training) -> int | None:
    size = job.world_size.value or training.world_size
    micro, steps, total = (job.run.value(key) for key in (MICRO, STEPS, TOTAL))
    if not size and all(type(value) is int and value > 0 for value in (micro, steps, total)):
        size = total // (micro * steps)
    if size and size > MAX_RANKS:
        raise UsageError(f"the job has more than {MAX_RANKS:,} ranks, which is ds_guard's limit")
    return int(size) if size else None


def _model(job: Job, training: Training, flags: Flags) -> str:
    named = next((path for path in job.launch.paths if path.role == "model"), None)
    model = flags.model or (named and (named.path or named.given.value)) or training.model
    if not isinstance(model, str) or not model:
        cause = f"the value of {named.given.name} cannot be known" if named else "the job names no model"
        raise UsageError(f"{cause}: give --model a folder with a config.json, a hub name, or FILE.py:NAME")
    path = model.rpartition(":")[0] if ".py:" in model else model
    if path.endswith(".py") and path == model:
        raise UsageError(f"name the function too, as --model {model}:NAME")
    is_local = path != model or model.startswith((".", "/", "~")) or model.count("/") > 1
    if (is_local and not os.path.exists(path)) or (
        os.path.isdir(path) and not os.path.isfile(f"{path}/config.json")
    ):
        problem = "holds no config.json" if os.path.isdir(path) else "does not exist here"
        raise UsageError(f"{path} {problem}: give --model a folder with a config.json, or a hub name")
    return model


def _lora(lora: Lora | None, rank: int | None, assumed: list[Assumption]) -> Lora | None:
    if rank is not None:
        return replace(lora or Lora(rank), rank=rank) if rank else None
    if lora and not lora.rank:
        assumed.append(likely.lora_rank())
        return replace(lora, rank=likely.LORA_RANK)
    return lora


def _optimizer(name: str) -> Optimizer:
    if name and name not in _OPTIMIZERS:
        raise UsageError(f"the optimizer {name} is not modelled; --optimizer names one to stand in for it")
    return _OPTIMIZERS[name] if name else "adamw"


def _machine(job: Job, flags: Flags, ranks: int) -> tuple[str | None, int | None, int | None]:
    """The card's name and size, and the host's size."""
    host = int(flags.host_memory * GIB) if flags.host_memory else None
    if flags.gpu == "local":
        import psutil

        return *_local_gpu(), host or psutil.virtual_memory().total
    host = host or nodes.slurm_memory(job, ranks).value or None
    if flags.gpu_memory:
        return None, int(flags.gpu_memory * GIB), host
    name = (
        gpu_name(flags.gpu) if flags.gpu else nodes.slurm_gpu(job).value if flags.device == "cuda" else None
    )
    if flags.gpu and not name:
        if sizes := [one for one in GPUS if one.startswith(f"{flags.gpu.lower()}-")]:
            raise UsageError(f"name the GPU with its size, as {' or '.join(sizes)}")
        raise UsageError(f"unknown GPU {flags.gpu!r}: give --gpu-memory, or one of local, {', '.join(GPUS)}")
    return (name, int(GPUS[name] * GIB), host) if name else (None, None, host)


def _local_gpu() -> tuple[str, int]:
    """Return the smallest card of this machine, without what its driver keeps."""
    query = ["nvidia-smi", "--query-gpu=name,memory.total,memory.reserved", "--format=csv,noheader,nounits"]
    try:
        lines = subprocess.run(
            query, capture_output=True, text=True, timeout=30, check=True
        ).stdout.splitlines()
        cards = (line.rsplit(",", 2) for line in lines)
        size, name = min((int(total) - int(reserved), name) for name, total, reserved in cards)
    except (OSError, ValueError, subprocess.SubprocessError):
        raise UsageError("--gpu local found no GPU through nvidia-smi; give --gpu-memory") from None
    return name, size * MIB
