"""The shell commands in a Markdown page."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import TYPE_CHECKING

from ds_guard.config.document import BOM
from ds_guard.knowledge.launchers import LAUNCH_LINE
from ds_guard.launch.excerpt import Excerpt

if TYPE_CHECKING:
    from markdown_it import MarkdownIt

TextFilter = Callable[[str], bool]

_SHELL_LANGUAGE = re.compile(r"|(?:ba|z)?sh|shell.*|console|terminal|commandline|slurm|sbatch", re.IGNORECASE)
_LANGUAGE = re.compile(r"[{.\s]*([\w-]*)")
_CARRIAGE_RETURN = re.compile(r"\r\n?")
_LINE = re.compile(r".*\n|.+")
# As in `$ `, `(env) $ `, `me@node:~/x$ `, `[root@node x]# `, and the `!` of a notebook.
_PROMPT = r"[ \t]*(?:(?:\([\w.-]+\) ?)?(?:[$%\u276f] |\[?[\w.-]+@[^\n$#]{1,80}[$#] )|!(?=\w))"
_CONTINUED = r"(?:.*\\[ \t]*\n)*.*\n?"
_PROMPTED_COMMAND = re.compile(rf"^{_PROMPT}({_CONTINUED})", re.MULTILINE)
_SECOND_PROMPT = re.compile(r"(?<=\\\n)> ")
_LAUNCH = re.compile(rf"^(?:{_PROMPT})?((?={LAUNCH_LINE}){_CONTINUED})", re.MULTILINE)
# The tabs and admonitions of MkDocs indent a fenced block, which makes its fences part of the code.
_FENCE = re.compile(r"[ \t]*(?:```|~~~)")
_DIFF_MARK = re.compile(r"^(?:-(?!-\w).*\n?|@@.*\n?|\+)", re.MULTILINE)
_QUOTE_MARKS = re.compile(r"^(?:[ \t]*>)+ ?", re.MULTILINE)
_PROSE = re.compile(r"`|\w[.,:!?](?:\s|$)")
_CODE_TAG = re.compile(r"</?(?:pre|code|b)\b[^<>]*>")


@cache
def _parser() -> MarkdownIt:
    from markdown_it import MarkdownIt  # slow to import

    return MarkdownIt().disable("inline")


def code_blocks(page: Excerpt, is_wanted: TextFilter) -> Iterator[Excerpt]:
    """Yield the commands of each block that may hold a launch, without prompts, output or list marks."""
    if not is_wanted(page.text):
        return
    page = page[page.text.startswith(BOM) :].sub(_CARRIAGE_RETURN, "\n")
    lines = [line.span() for line in _LINE.finditer(page.text)]
    for token in _parser().parse(page.text):
        is_html = token.type == "html_block" and not token.content.lstrip().startswith("<!--")
        if token.type == "paragraph_open" and token.map:
            yield from _bare_commands(page[lines[token.map[0]][0] : lines[token.map[1] - 1][1]], is_wanted)
        if token.map is None or not (is_html or token.type in ("fence", "code_block")):
            continue
        if not is_wanted(token.content):
            continue
        first = token.map[0] + (token.type == "fence")
        # Each line of the content is the end of its line in the page.
        block = Excerpt.join(
            page[max(start, end - len(content)) : end]
            for content, (start, end) in zip(
                _LINE.findall(token.content), lines[first : token.map[1]], strict=False
            )
            if not _FENCE.match(content)
        )
        language = _LANGUAGE.findall(token.info)[0]
        if is_html:
            yield from launch_lines(block.sub(_CODE_TAG, ""))
        elif prompted := list(block.matches(_PROMPTED_COMMAND, 1)):
            yield Excerpt.join(prompted).sub(_SECOND_PROMPT, "")
        elif _SHELL_LANGUAGE.fullmatch(language):
            yield block
        elif language == "diff":
            yield block.sub(_DIFF_MARK, "")
        else:
            yield from launch_lines(block)


def _bare_commands(paragraph: Excerpt, is_wanted: TextFilter) -> Iterator[Excerpt]:
    """Yield the commands of a paragraph. Unlike prose, they have a flag and no punctuation."""
    for command in launch_lines(paragraph.sub(_QUOTE_MARKS, "")) if is_wanted(paragraph.text) else ():
        if " --" in command.text and not _PROSE.search(command.text):
            yield command


def launch_lines(text: Excerpt) -> Iterator[Excerpt]:
    """Yield each command that begins like a launch, from text that is not all shell."""
    return text.sub(_CARRIAGE_RETURN, "\n").matches(_LAUNCH, 1)
