"""What one line of a training log says."""

from __future__ import annotations

import math
import re
from datetime import datetime
from functools import lru_cache
from typing import NamedTuple

GUARD_PREFIX = "ds_guard:"

_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\)|\(B)")
_BAR = re.compile(
    r"(?:\d%\|[^|]{0,512}\| *|(?<![\w.,/]))(\d{1,12})/(\d{1,12}) "
    r"\[[\d:]+<([\d:]+|\?)(?:, *([\d.]+|\?) ?(s/)?([^,\]]*))?([^\]]*)\]"
)
_VALUE = r"[+-]?(?:nan|inf(?:inity)?|\d+\.?\d*(?:e[+-]?\d+)?|\.\d+)"
_METRIC = re.compile(
    r"(?=[elg])(?<![\w-])(?<!best )(?<!min )(?<!max )"
    r"(eval[_/ ]loss|loss|grad[_ ]norm)(?:\\?[\"'])?( *[:=] *| +)"
    rf"(?:\\?[\"']|[\w.]+\(\[?)?({_VALUE})(?![\w/-]|\.\w)"
)
_STEP = re.compile(
    r"(?<![\w-])(?<!per )(?<!max )(?<!total )(?<!warmup )(?:global[_ ])?(?:steps?|iter(?:ation)?)"
    r"[\"']?[ :=\[]+[\"']?(\d{1,12})(?![\d]|\.\d)(?: */ *(\d{1,12}))?"
)
_EPOCH = re.compile(r"epoch(?<![\w-]epoch)[\"']?[ :=\[]+[\"']?([\d.]+(?:e-\d+)?)")
# Those of torch and torchrun --tee, of mpirun, of srun --label and of pdsh.
_RANK_PREFIX = re.compile(r"\[[a-z_]*(\d+)\]:|\[\d+,(\d+)\]<\w+>:| *(\d+): |([\w.-]*\d): ")
_RANK_WORD = re.compile(r"rank(?<![a-z0-9_]rank)[\"']?[ _:=]*(\d+)")
# With no metric beside it, a step counts only at the head of the message, not in a sentence.
_STEP_MESSAGE = re.compile(
    r"(?:\[[^\]]*\]|[^a-z\[]|rank|epoch|training|train|info|root|__main__|finished|completed){0,80}?"
    r"(?:global_)?(?:step|iter(?:ation)?)\b"
)
_LOSS_SCALE = re.compile(
    r"(?:loss[_ ]scale[\"']?[ :=]+[\"']?(?:from [\d.]+ to |[\d.]+, reducing to )?|cur_scale[ :=]+)"
    r"(\d+\.?\d*(?:e[+-]?\d+)?)"
)
_POLICY_METRIC = re.compile(
    r"(?:reward|advantage|policy|\bkl)[\w/]*(?: loss)?(?:\\?[\"'])?[ :=]+(?:\\?[\"'])?[+-]?\.?\d"
)
_NO_SCALE_SEARCH = re.compile(
    r"skipping step\.(?: gradients are non-finite| *$)|using static loss scale"
    r"|creating (?:torch\.bfloat16 zero|bf16 optimizer)|bfloat16_(?:enabled \.+ |config \.+ enabled=)true"
    r"|(?<!\w)bf16=true,|--bf16 (?:true|-)"
)
_SCALE_SEARCH = re.compile(r"attempted loss scale|dynamic loss scale (?:from|at)")
# The last words of DeepSpeed's launcher, torchrun, pdsh, mpirun and Slurm.
_LAUNCHER_EXIT = re.compile(
    r"exits with return code = -?[1-9]\d*|Main process received SIG\w+, exiting"
    r"|failed \(exitcode: -?\d+\) local_rank: \d+|pdsh@\S+: \S+: ssh exited with exit code \d+"
    r"|mpirun noticed that process rank \d+.*|srun: error: \S+: tasks? [\d,-]+: .+"
    r"|\*\*\* (?:JOB|STEP) \S+ ON \S+ CANCELLED AT [^*]+"
)
_TIMING = re.compile(r"(?:runtime|_per_second|_time)[\"']?[:=] ?[\"']?[\d.e+-]+")
_TABLE_ROW = re.compile(r"  eval_loss +=  +\S+ *$")
_REPORT_ROW = re.compile(r"  (?!\d%\|)\S+  ")  # a bar below 10% is indented alike
_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(?:[.,]\d{3})?")
_OTHER_WORK = re.compile(
    r"eval|valid|\bval\b|test|predict|infer|generat|load|fetch|writ|sav|token|\bmap\b|filter|process|pack"
    r"|convert|extract|resolv|shard|sanity|build|comput|format|cast|truncat|apply|captur|dataset"
)
_NUMBERED_EPOCH = re.compile(r"epoch(?<![\w-]epoch)[ :\[]*(\d{1,9})(?![\d.])(?: */ *(\d{1,9}))?")
# As in "Step 1/3: preparing the dataset".
_STAGE_TITLE = re.compile(r"\d[:.)\]] +[a-z]{3,}ing\b\D*$|\d: +[a-z]+ +[a-z]+\D*$")


class Bar(NamedTuple):
    step: int
    total: int
    remaining: float | None
    rate: float | None
    is_other_work: bool
    """It is labelled as something else, or nested under another bar as Trainer's evaluation is."""
    is_labelled_training: bool
    epochs_left: float = 0
    """Infinite if it is one epoch's, of an unknown number."""


class Metrics(NamedTuple):
    loss: float | None
    grad_norm: float | None
    is_policy: bool
    """Its loss of 0 stands beside a finite reward or the like, as in training on rewards or preferences."""
    is_bad: bool
    is_evaluation: bool
    step: int | None
    total: int | None
    epoch: str | None
    rank: str | None
    text: str
    """What another rank would print alike: the line without its prefix and its timings."""
    is_table_row: bool


def plain(line: str) -> str:
    return _ESCAPE.sub("", line) if "\x1b" in line else line


def split_bar(line: str, is_nested: bool) -> tuple[Bar | None, str, str]:
    """A lower-case line's tqdm bar, the text inside the bar, and the text that follows it."""
    match = _BAR.search(line) if "<" in line else None
    if match is None:
        return None, "", line
    step, total, remaining, rate, inverted, unit, postfix = match.groups()
    label = line[: match.start()].rstrip("0123456789 ")
    speed = _number(rate or "")
    is_other_work, is_training = _read_label(label, unit or "")
    bar = Bar(
        step=int(step),
        total=int(total),
        remaining=_seconds(remaining),
        rate=1 / speed if speed and inverted else speed,
        is_other_work=is_other_work or (is_nested and not is_training),
        is_labelled_training=is_training,
        epochs_left=epochs_left(label, if_unknown=math.inf),
    )
    return bar, f"{label} {postfix}", line[match.end() :]


@lru_cache(maxsize=64)
def _read_label(label: str, unit: str) -> tuple[bool, bool]:
    """Whether a bar says that it is about something else, and whether it says that it is training."""
    if label.lstrip().startswith("train") and "dataset" not in label:
        return False, True
    is_other_work = bool(_OTHER_WORK.search(label)) or unit.strip().startswith(("examples", "file"))
    return is_other_work, not is_other_work and ("train" in label or "step" in label)


@lru_cache(maxsize=64)  # a diverged run prints the same line again and again
def find_metrics(line: str) -> Metrics | None:
    """The losses and gradient norm in a lower-case line."""
    values = {}
    is_bad = False
    start = len(line)
    for match in _METRIC.finditer(line):
        name, separator, value = match.groups()
        # Without a colon or an equals sign it could be prose: "loss nan detection is on".
        if separator.isspace() and re.match(r" +[a-z]+(?: +[a-z]|$)", line[match.end() :]):
            continue
        start = min(start, match.start())
        values[name[0]] = float(value)
        is_bad |= value[-1].isalpha()
    if not values:
        return None
    step = _STEP.search(line) if "step" in line or "iter" in line else None
    rank = _RANK_PREFIX.match(line) or _RANK_WORD.search(line)
    epoch = _EPOCH.search(line)
    text = line[start:].partition("}")[0].strip()
    return Metrics(
        loss=values.get("l"),
        grad_norm=values.get("g"),
        is_policy=values.get("l") == 0 and bool(_POLICY_METRIC.search(line)),
        is_bad=is_bad,
        is_evaluation="e" in values and "l" not in values,
        step=int(step[1]) if step else None,
        total=int(step[2]) if step and step[2] else None,
        epoch=epoch[1] if epoch else None,
        rank=rank[rank.lastindex or 0] if rank else None,
        text=_TIMING.sub("", text) if "time" in text or "second" in text else text,
        is_table_row=is_table_row(line),
    )


def find_step(line: str) -> tuple[int, int | None] | None:
    match = _STEP.search(line)
    return (int(match[1]), int(match[2]) if match[2] else None) if match else None


def epochs_left(text: str, if_unknown: float = 0) -> float:
    """How many follow the one that a lower-case text names, as in "epoch 2/5"."""
    match = _NUMBERED_EPOCH.search(text) if "epoch" in text else None
    if match is None:
        return 0
    return max(0, int(match[2]) - int(match[1])) if match[2] else if_unknown


def announces_step(line: str) -> bool:
    is_numbered = ("step" in line or "iter" in line) and bool(_STEP_MESSAGE.match(line))
    return is_numbered and not _STAGE_TITLE.search(line[:300])


def is_table_row(line: str) -> bool:
    return "  eval_loss " in line and bool(_TABLE_ROW.search(line))


def is_continuation(line: str) -> bool:
    """Whether the line can belong to the guard's report above it."""
    prefix = _RANK_PREFIX.match(line)
    return bool(_REPORT_ROW.match(line, prefix.end() if prefix else 0)) and not is_table_row(line)


def find_loss_scale(line: str) -> float | None:
    match = _LOSS_SCALE.search(line) if "scale" in line else None
    return _number(match[1]) if match else None


def has_scale_search(line: str) -> bool | None:
    """What a lower-case line shows of whether the run has a dynamic loss scale, if anything."""
    if not ("bf" in line or "skipping" in line or "scale" in line):
        return None
    return True if _SCALE_SEARCH.search(line) else False if _NO_SCALE_SEARCH.search(line) else None


def find_launcher_exit(text: str) -> str | None:
    could_match = "exit" in text or "error: " in text or "mpirun" in text
    match = _LAUNCHER_EXIT.search(text) if could_match else None
    return match[0].strip()[:300] if match else None


def find_time(line: str) -> float | None:
    match = _TIMESTAMP.search(line[:80].upper())
    try:
        return datetime.fromisoformat(match[0].replace(",", ".")).timestamp() if match else None
    except (ValueError, OverflowError):
        return None


def _number(text: str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def _seconds(clock: str) -> float | None:
    seconds = 0.0
    for part in clock.split(":"):
        if not part.isdecimal() or len(clock) > 16:
            return None
        seconds = 60 * seconds + int(part)
    return seconds
