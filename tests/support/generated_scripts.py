"""Seeded bash scripts, and what real bash starts when it runs one.

Each `show` has a number of its own as its first argument, so that the two sides can be paired.
"""

import os
import random
import subprocess
from typing import NamedTuple

TEXTS = ("A", "B", "C")
NUMBERS = ("M", "N")
DIRECTORIES = ("a", "a/b", "c")
_LITERALS = ("x", "--lr", "2e-5", "ds.json", "runs/a.b/c.json", "Qwen", "k=v", "a,b", "7", "é")
_SHOW = r"""#!/bin/sh
written=-
[ -f out.json ] && written=$(cat out.json)
printf '%s\037' "$(pwd)" "${A--}" "$written" "$@" >> "$SHOW_LOG"
printf '\036' >> "$SHOW_LOG"
"""


class Start(NamedTuple):
    directory: str
    exported: str
    """The value of A, or a dash."""
    written: str
    """What out.json holds, or a dash."""
    words: tuple


class ScriptWriter:
    """With `is_open`, a script also depends on its arguments, its environment, files and programs."""

    def __init__(self, seed, is_open):
        self._draw = random.Random(seed)
        self._is_open = is_open
        self._shows = 0
        self._functions = []

    def script(self):
        start = ["A=one", "B='two words'", "C=", "M=2", "N=3", "L=(p 'q r')", "unset U"]
        body = [self.statement(2) for _ in range(self._draw.randint(3, 8))]
        return "\n".join([*start, *body, self.show(), ""])

    def _pick(self, *choices, open_ones=()):
        choice = self._draw.choice([*choices, *(open_ones if self._is_open else ())])
        return choice() if callable(choice) else choice

    def _text_name(self):
        return self._pick(*TEXTS)

    def number(self, depth=2):
        if not depth:
            return self._pick("1", "2", "8", "M", "N", "$M", "${N}", "${#A}", open_ones=["$COUNT"])
        left, right = self.number(depth - 1), self.number(self._draw.randrange(depth))
        operator = self._pick("+", "-", "*", "<", "==", "&&", "||", "&")
        return self._pick(
            f"{left} {operator} {right}", f"({left}) / 2", f"({left}) % 3", f"({left}) ? {right} : 4"
        )

    def expansion(self):
        name, literal = self._text_name(), self._pick(*_LITERALS)
        pattern = self._pick("*/", ".*", "o", "?", "[a-m]", "*o")
        return self._pick(
            f"${{{name}}}",
            f"${{{name}}}",
            f"${{{name}{self._pick(':-', '-', ':+', '+')}{literal}}}",
            f"${{U{self._pick(':-', '-', ':+')}${name}}}",
            f"${{{name}{self._pick('#', '##', '%', '%%')}{pattern}}}",
            f"${{{name}{self._pick('/', '//')}{pattern}/{self._pick('_', '')}}}",
            f"${{{name}{self._pick(':1', ':0:2', ': -1')}}}",
            f"${{L[{self._pick('0', '1', '@', '*')}]}}",
            "${#L[@]}",
            lambda: f"$(({self.number()}))",
            f"$(echo {literal} ${self._pick(*NUMBERS)})",
            f"`basename /x/{literal}`",
            open_ones=["${1}", "${@}", "${OUTSIDE}", "$(printenv OUTSIDE)", "${#}"],
        )

    def word(self):
        def part():
            return self._pick(
                lambda: self._pick(*_LITERALS),
                self.expansion,
                lambda: f'"{self.expansion()}"',
                lambda: f'"{self._pick(*_LITERALS)} {self.expansion()}"',
                lambda: self._pick("'$A b'", "''", r"\ z", r"\$", r'"\$B"', "/", "-", r"$'\t'"),
            )

        return "".join(part() for _ in range(self._pick(1, 1, 1, 2, 3)))

    def words(self):
        special = ('"${L[@]}"', "{1..3}", "r{a,b}", "$A/$B-$C")
        return [self._pick(*[self.word] * 12, *special) for _ in range(self._draw.randint(0, 4))]

    def show(self):
        self._shows += 1
        gap = self._pick(" ", " ", "\t", " \\\n    ")
        return gap.join(["show", str(self._shows), *self.words()])

    def condition(self):
        name, number = self._text_name(), self._pick(*NUMBERS)
        return self._pick(
            f'[ -{self._pick("z", "n")} "${name}" ]',
            f'[ "${name}" {self._pick("=", "!=")} one ]',
            f"[[ ${name} == {self._pick('t*', '*.json', 'one')} || ${number} -gt 2 ]]",
            f"[ ${number} -{self._pick('eq', 'lt', 'ge')} 3 ]",
            f"! (({self.number(1)}))",
            open_ones=["[ -f flag ]", '[ -n "$OUTSIDE" ]', "[ $# -gt 1 ]", "printenv OUTSIDE > /dev/null"],
        )

    def _block(self, depth):
        return "\n".join(self.statement(depth - 1) for _ in range(self._draw.randint(1, 3)))

    def _function(self, depth):
        body = self._pick("", f"local {self._text_name()}={self.word()}\n") + self._block(depth)
        self._shows += 1
        name = f"f{self._shows}"
        return f'{name}() {{\n{body}\nshow {self._shows} "$@" $1\n}}\n{name} x {" ".join(self.words())}'

    def _built_up(self):
        self._shows += 1
        run = self._pick("$CMD", "eval $CMD", 'bash -c "$CMD"', "nohup $CMD", "env A=set $CMD")
        return f'CMD="show {self._shows}"\nCMD+=" --n $M"\n{self.condition()} && CMD="$CMD --more"\n{run}'

    def _here_document(self):
        opener = self._pick("cat > out.json <<END", "cat <<'END' > out.json", "cat <<END | tee out.json")
        return f'{opener}\n{{"a": "{self.expansion()}",\n "n": $(({self.number(1)})), "b": "\\$x"}}\nEND'

    def statement(self, depth):
        name, directory = self._text_name(), self._pick(*DIRECTORIES)
        simple = [
            *[self.show] * 4,
            lambda: f"{self._pick('', '', 'export ')}{name}={self.word()}",
            lambda: f"{name}+={self.word()}  # appended",
            lambda: f"{self._pick(*NUMBERS)}=$(({self.number()}))",
            lambda: f"L{self._pick('=', '+=')}({' '.join(self.words())})",
            lambda: f"A={self.word()} {self.show()}",
            lambda: f"{self.condition()} {self._pick('&&', '||')} {name}={self.word()}",
            f': "${{{name}:=filled}}"',
            "export A",
            "source settings.sh",
            self._built_up,
            self._here_document,
            lambda: f"(cd {directory} && {self.show()})",
            lambda: f"pushd {directory}; {self.show()}; popd",
        ]
        if not depth:
            return self._pick(*simple)
        return self._pick(
            *simple,
            lambda: f"if {self.condition()}; then\n{self._block(depth)}\nelse\n{self._block(depth)}\nfi",
            lambda: f"if {self.condition()}\nthen\n{self._block(depth)}\nfi",
            lambda: f"for {name} in {self._pick('u v', '$B', '$(seq 2)')}; do\n{self._block(depth)}\ndone",
            lambda: f"for ((i{depth} = 0; i{depth} < 2; i{depth}++)); do\n{self._block(depth)}\ndone",
            lambda: (
                f'case "${name}" in\n one|x) {self._block(depth)}\n;;\n *) {self._block(depth)}\n;;\nesac'
            ),
            lambda: f"(\n{self._block(depth)}\n)",
            lambda: self._function(depth),
        )


def prepare(directory):
    for name in (*DIRECTORIES, "bin"):
        (directory / name).mkdir()
    (directory / "settings.sh").write_text('B="from $A"\nM=$((M + 1))\n')
    (directory / "bin/show").write_text(_SHOW)
    (directory / "bin/show").chmod(0o755)


def run_in_bash(script, arguments=(), environment=None):
    directory, log = script.parent, script.with_name("log")
    log.write_text("")
    script.with_name("out.json").unlink(missing_ok=True)
    variables = {"PATH": f"{directory}/bin:{os.defpath}", "SHOW_LOG": str(log), "LC_ALL": "C.UTF-8"}
    result = subprocess.run(
        ["bash", script.name, *arguments],
        cwd=directory,
        env=variables | (environment or {}),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=60,
    )
    assert not result.stderr, result.stderr
    rows = [record.split("\x1f")[:-1] for record in log.read_text().split("\x1e")[:-1]]
    return [Start(os.path.relpath(row[0], directory), row[1], row[2], tuple(row[3:])) for row in rows]
