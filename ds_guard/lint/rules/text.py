"""The text of a file, before any key is looked at."""

from __future__ import annotations

import re

from ds_guard.config.document import Span
from ds_guard.config.values import INVALID, show, unquoted
from ds_guard.knowledge.frontends import AUTO, EVERY, LIGHTNING, PLAIN, READ_STRICT_JSON
from ds_guard.lint.key_search import is_named_as_comment
from ds_guard.lint.reviews import usage
from ds_guard.lint.rule import Reports, advice, error, rule, warning
from ds_guard.lint.rules.examples import UNDER_TRAINER, config
from ds_guard.lint.run import Run, dotted

_SUBSTITUTION = re.compile(
    r".*?(\$\{[^${}]+\}|\{\{[^{}]+\}\}|\$[A-Z][A-Z_]+)|<[\w -]+>,?$|%(\(\w+\))?[sdf],?$"
)
_BARE_NAME = re.compile(r"[A-Z][A-Z0-9]*(_[A-Z0-9]+)+,?|[A-Z]{2,},")
_PLAIN_VALUE = re.compile(r"""[ \t]*:[ \t]*("[^"\n]*"|[\w.+-]+)[ \t]*(?:[,}#\r\n]|$)""")
_TRAINER_TEXT = """{
  "train_micro_batch_size_per_gpu": "auto",
  "gradient_accumulation_steps": "auto",
  "gradient_clipping": "auto",
  "zero_optimization": {"stage": 2}%s
}"""


@rule("error", '{"train_batch_size": 2', '{"train_batch_size": 2}', subject="text")
def syntax(run: Run) -> Reports:
    """The file cannot be read as a config.

    DeepSpeed reads UTF-8 Hjson, which is JSON with comments, trailing commas and optional quotes. The top
    level must be an object.
    """
    document = run.document
    if problem := document.unreadable:
        yield error(
            "config", None, problem.message, problem.help, span=problem.span, label="reading stops here"
        )
    elif not isinstance(document.data, dict):
        message = f"the top level must be an object, not {show(document.data)}"
        yield error("config", (), message, 'write the config as {"key": value, ...}')


@rule("error", _TRAINER_TEXT % ",", _TRAINER_TEXT % "", subject="text", options=UNDER_TRAINER)
def strict_json(run: Run) -> Reports:
    """The file is Hjson, and Transformers, Accelerate and Lightning read only strict JSON.

    Comments, trailing commas and unquoted text work with `deepspeed.initialize` alone. In strict JSON, a
    top-level key that starts with `_` can hold a comment.
    """
    if problem := run.document.not_strict_json:
        readers = "Lightning reads" if run.frontends == LIGHTNING else "Transformers and Accelerate read"
        label = f"{readers} strict JSON"
        yield error(
            "config",
            None,
            problem.message,
            problem.help,
            span=problem.span,
            only=READ_STRICT_JSON,
            label=label,
        )


@rule("error", '{"train_batch_size": 2, "train_batch_size": 4}', '{"train_batch_size": 4}', subject="text")
def duplicate_key(run: Run) -> Reports:
    """A key is given twice in one block.

    DeepSpeed refuses such a file. The other front ends, and YAML readers, silently keep the last value,
    which is advice for a comment, or if the earlier one is the same, or "auto".
    """
    document = run.document
    only_deepspeed_reads = document.not_strict_json or "zero_optimization" not in run.data
    refusing = EVERY if only_deepspeed_reads and run.frontends == AUTO else PLAIN
    may_be_refused = document.syntax != "yaml" and (refusing == EVERY or not run.is_for_hugging_face)
    for path, first, again in document.duplicates:
        message, help = f"{show(path[-1])} is given twice", "delete one of the two"
        if may_be_refused:
            label = "DeepSpeed's reader refuses the file"
            yield error(
                "config", path, message, help, span=again, also_span=first, only=refusing, label=label
            )
        only = EVERY if document.syntax == "yaml" else READ_STRICT_JSON
        lost = _value_after(run, first)
        is_comment = is_named_as_comment(path[-1])
        report = advice if is_comment or (lost and lost in ('"auto"', _value_after(run, again))) else warning
        yield report(
            path, message, help, span=again, also_span=first, only=only, label="this one silently wins"
        )


@rule(
    "error", config(gradient_clipping="${CLIP}"), config(gradient_clipping=1.0), reviews=[usage.is_filled_in]
)
def placeholder(run: Run) -> Reports:
    """The file is a template whose placeholders are not filled in.

    DeepSpeed expands no variables. The file gets one finding, however many placeholders it has: an error
    if one of them stands where text cannot.
    """
    for path, text in run.texts:
        is_comment = str(path[0]).startswith(("_", "$"))
        if is_comment or len(text) > 200 or unquoted(text) is not INVALID:
            continue
        if _SUBSTITUTION.match(text) or (_BARE_NAME.fullmatch(text) and not _takes_names(run, dotted(path))):
            message = f"this template still has the placeholder {show(text.removesuffix(','))}"
            yield warning(path, message, "fill it in before the launch, and lint the result")


def _value_after(run: Run, key: Span) -> str:
    """Return the plain value that follows a key. Empty for a block or a list."""
    value = _PLAIN_VALUE.match(run.document.text, key.end)
    return value[1] if value else ""


def _takes_names(run: Run, path: str) -> bool:
    """Whether a word in capitals may be the real value, as for a job's name."""
    setting = run.settings.get(path)
    if setting is None:
        return path.count(".") == 0
    return not {"str", "path"}.isdisjoint(setting.key.types) or path.endswith(("_dir", "_file", "_path"))
