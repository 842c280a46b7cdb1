"""What the shell, or the training script's parser, makes of a launch."""

from __future__ import annotations

import re
from dataclasses import replace

from ds_guard.config.values import as_int, show
from ds_guard.launch.command import Place, Script
from ds_guard.launch.launch import Given
from ds_guard.lint.job import Job
from ds_guard.lint.options import LintOptions
from ds_guard.lint.rule import rule
from ds_guard.lint.rules.launch.examples import argparse_script, plain_config, plain_script
from ds_guard.lint.rules.launch.report import LaunchReports, advice, error, launch_rule, warning
from ds_guard.lint.spelling import nearest

_GAP = re.compile(r"(?:\s|#.*\n)*")
_EXITS = "the script exits on it"
_READ_BY_FRAMEWORKS = (
    "NPROC_PER_NODE",
    "NNODES",
    "NODE_RANK",
    "MASTER_ADDR",
    "MASTER_PORT",
    "FORCE_TORCHRUN",
)
_READ_BY_LIBRARIES = ("CUDA_", "NCCL_", "PYTORCH_CUDA_", "PYTORCH_ALLOC_", "TORCH_NCCL_")
_ONLY_FOR_DEBUGGING = re.compile(r"DEBUG|LAUNCH_BLOCKING")
_GENERIC_NAMES = re.compile(
    r"CUDA_(?!VISIBLE_DEVICES|LAUNCH_BLOCKING|DEVICE_)|.*_(HOME|DIR|PATH|ROOT|VERSION)$"
)


def _is_set_aside(place: Place) -> bool:
    """Return whether flags stand apart from a whole command, after a blank line or a comment."""
    *earlier, _ = place.document.text[max(0, place.span.start - 2000) : place.span.start].split("\n")
    lines = [line.strip() for line in earlier]
    code = [line for line in lines if line and not line.startswith("#")]
    return bool(code) and lines[-1] != code[-1] and "\\" not in code[-1][-2:] + lines[-1][-1:]


def _follows_a_cut(script: Script, place: Place) -> bool:
    return any(
        document is place.document and _GAP.fullmatch(document.text, problem.span.end, place.span.start)
        for document, problem in script.cuts
        if problem.span.end <= place.span.start
    )


@rule(
    "error",
    {"launch.sh": 'deepspeed train.py --deepspeed_config "ds.json\n'} | plain_config(),
    plain_script("deepspeed") | plain_config(),
    subject="script",
    options=LintOptions(),
)
def script_syntax(script: Script) -> LaunchReports:
    """The shell cannot read the script as it is meant, as with an open quote or Windows line ends.

    A script that passes one of ds_guard's own limits is a warning.
    """
    for document, problem in script.problems:
        report = warning if problem.over_limit else error
        yield report(Place(document, problem.span), problem.message, problem.help, "")


@rule(
    "warning",
    {"launch.sh": "deepspeed train.py --deepspeed_config ds.json \\\n  # --seed 1 \\\n  --epochs 3\n"}
    | plain_config(),
    {"launch.sh": "deepspeed train.py --deepspeed_config ds.json \\\n  --epochs 3\n"} | plain_config(),
    subject="script",
    options=LintOptions(),
)
def cut_command(script: Script) -> LaunchReports:
    """A line of flags is cut off from its command, by a comment, a blank line or a space after a backslash.

    The job runs without those flags, and the shell complains only when it has ended. A file's cuts of one
    kind share a warning. Flags that stand apart from a whole command are taken for leftovers, and are advice.
    """
    cuts: dict[tuple[str, str, str], list[Place]] = {}
    strays = [one for one in script.commands if one.words and re.match(r"--\w", one.words[0].text)]
    set_aside = [one.place for one in strays if _is_set_aside(one.place)]
    for document, problem in script.cuts:
        if any(
            one.document is document and one.span.start < problem.span.start <= one.span.end
            for one in set_aside
        ):
            continue
        cuts.setdefault((document.name, problem.message, problem.help), []).append(
            Place(document, problem.span)
        )
    for (_, message, help), (first, *others) in cuts.items():
        count = f" (in {len(others) + 1} places)" if others else ""
        also = [(Given("", True, place), "also here") for place in others]
        yield warning(first, message + count, help, "the command ends here", *also)
    for word in (command.words[0] for command in strays):
        if not _follows_a_cut(script, word.place):
            yield (advice if _is_set_aside(word.place) else warning)(
                Given(word.text.partition("=")[0], True, word.place),
                f"{word.text} starts a command of its own",
                "end the line before it with a backslash, with nothing after that and no line between",
                "the launch does not get this, nor what follows it",
            )


@launch_rule(
    "warning",
    plain_script("CUDA_VISIBLE_DEVICES=2,3\ndeepspeed") | plain_config(),
    plain_script("export CUDA_VISIBLE_DEVICES=2,3\ndeepspeed"),
)
def unexported_variable(job: Job) -> LaunchReports:
    """A variable that CUDA, NCCL or the launcher reads is set, and does not reach the launch.

    An assignment on a line of its own needs `export`. One before a command is lost to a blank line or a
    comment after its backslash. A variable that the script itself uses is not reported, and one that only
    serves debugging, such as `NCCL_DEBUG`, is advice. So is a list of the GPUs that the launch takes anyway,
    or picks with `--include`.
    """
    command = job.launch.command
    starts_torchrun = (job.launch.launcher or "").startswith(("swift", "llamafactory"))
    for name, word in command.unexported.items() if command else ():
        is_read = name.startswith(_READ_BY_LIBRARIES) and not _GENERIC_NAMES.match(name)
        is_used = re.search(
            rf"\$\{{?[#!]?{name}\b", word.place.document.text + job.launch.place.document.text
        )
        if (is_read or (starts_torchrun and name in _READ_BY_FRAMEWORKS)) and not is_used:
            help = "export it, or join it to the command with a backslash and no blank line"
            if name == "CUDA_VISIBLE_DEVICES" and "num_gpus" in job.launch.launcher_flags.given:
                help = "export it and delete --num_gpus, with which the launcher drops it"
            picks_the_same = name == "CUDA_VISIBLE_DEVICES" and (
                _lists_the_first_gpus(job, word.text) or "include" in job.launch.launcher_flags.given
            )
            report = advice if picks_the_same or _ONLY_FOR_DEBUGGING.search(name) else warning
            yield report(
                Given(name, word.text, word.place),
                f"{name} is set, and not exported",
                help,
                "the launch does not get it",
            )


def _lists_the_first_gpus(job: Job, text: str) -> bool:
    """Return whether a list begins with the GPUs that the launcher takes, if a flag gives it their number."""
    counts = (job.option(name, as_int).value for name in ("nproc_per_node", "num_gpus", "num_processes"))
    count = min(next((count for count in counts if count), 0), 64)
    return count > 0 and text.split(",")[:count] == [str(number) for number in range(count)]


def _is_accepted(flag: str, accepted: frozenset[str]) -> bool:
    return any(known.startswith(flag) for known in accepted)  # argparse takes abbreviations


@launch_rule(
    "error",
    plain_script("deepspeed --num_gpus 1") | argparse_script("--deepspeed_config") | plain_config(),
    argparse_script("--deepspeed_config", "--local_rank"),
)
def local_rank_flag(job: Job) -> LaunchReports:
    """The launcher adds the local rank as a flag, which the training script's parser does not accept.

    `deepspeed` adds `--local_rank` unless it is given `--no_local_rank`. `python -m torch.distributed.launch`
    adds `--local-rank`, with a hyphen since torch 2.0, unless it is given `--use_env`. It also breaks
    `swift` and `llamafactory-cli`, which take it for their subcommand.
    """
    launch = job.launch
    adding = {
        "deepspeed": ("--local_rank", "no_local_rank"),
        "torch.distributed.launch": ("--local-rank", "use_env"),
    }
    if launch.launcher not in adding or launch.script is None or launch.script.flags is None:
        return
    flag, switch = adding[launch.launcher]
    flag = "--local_rank" if job.pins_before("torch", "2") else flag
    options = launch.launcher_flags
    is_left_out = (
        switch in options.given
        or not options.is_complete
        or job.option("launcher", str, "pdsh").value != "pdsh"
    )
    if not is_left_out and not _is_accepted(flag, launch.script.flags):
        message = f"{launch.launcher} adds {flag}, which {launch.script.document.name} does not accept"
        help = f"add {flag} to the script's parser, or pass --{switch} to the launcher"
        may_be_older = "--local_rank" in launch.script.flags and not job.pins_since("torch", "2")
        report = warning if may_be_older else error
        yield replace(report(Given(flag, True, launch.place), message, help, _EXITS), cause=message)


_FLAGS = ("--deepspeed_config", "--local_rank", "--epochs")


@launch_rule(
    "error",
    {"launch.sh": "deepspeed train.py --deepspeed_config ds.json --epocs 3\n"}
    | argparse_script(*_FLAGS)
    | plain_config(),
    {"launch.sh": "deepspeed train.py --deepspeed_config ds.json --epochs 3\n"},
)
def unknown_flag(job: Job) -> LaunchReports:
    """A flag that the training script's parser does not accept.

    It is reported only where the script's source shows all of its flags. A flag of the launcher that stands
    after the script's name goes to the script. A command's flags share a finding, typos aside.
    """
    script = job.launch.script
    if script is None or script.flags is None:
        return
    flags = [given for given in job.launch.arguments.given.values() if given.name.startswith("--")]
    refusal = f"{script.document.name} does not accept "
    others: list[Given] = []
    for given in (given for given in flags if not _is_accepted(given.name, script.flags)):
        if close := nearest(given.name, sorted(script.flags)):
            message = refusal + given.name
            yield replace(error(given, message, f"did you mean {show(close[0])}?", _EXITS), cause=message)
        else:
            others.append(given)
    if others:
        message = refusal + ", ".join(given.name for given in others)
        help = "delete it, or if it is the launcher's, move it before the script"
        if others[1:]:
            help = "delete them, or move the launcher's before the script"
        also = ((given, "nor this") for given in others[1:])
        yield replace(error(others[0], message, help, _EXITS, *also), cause=message)
