"""Follows one command: its assignments and redirections, and the function, script or program it names."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from ds_guard.launch.shell import paths, slurm, syntax, wrappers
from ds_guard.launch.shell.assignments import as_item, assign, declare
from ds_guard.launch.shell.builtins import BUILTINS
from ds_guard.launch.shell.context import FROM_OUTSIDE, NAME
from ds_guard.launch.shell.control import ControlFlow
from ds_guard.launch.shell.dialect import OTHER_LANGUAGE
from ds_guard.launch.shell.expansion import Field
from ds_guard.launch.shell.limits import Budget
from ds_guard.launch.shell.results import Results
from ds_guard.launch.shell.sources import Sources
from ds_guard.launch.shell.state import ARGUMENTS, UNSURE, Variable
from ds_guard.launch.shell.text import Text, is_known

_ACTIVATES_ENVIRONMENT = re.compile(r"activate|conda|bashrc|profile")
_SIZES_A_STEP = re.compile(r"-[Nn]|--nodes|--ntasks|--gres|--gpus|--cpus")


class Interpreter(ControlFlow):
    """A shell that starts nothing, and notes what it would start."""

    def __init__(self, sources: Sources, budget: Budget, follows_script: Callable[[str], bool]) -> None:
        super().__init__(sources, budget)
        self._follows_script = follows_script
        self.results = Results(self)
        self._carrier: list[Field] = []
        """`srun` and its options, while the shell that it starts is followed."""
        self._running: dict[object, int] = {}
        """The functions and files that have been entered, each with `undecided` as it was then."""

    def name_script(self, path: Text | None, *names: str) -> None:
        for name in names:
            value = self.unknown(name) if path is None else path
            self.state.variables[name] = Variable.of([value], self.span, frozenset("a"))

    def run_simple(self, command: syntax.Simple) -> None:
        self.span = command.span
        if command.cut:
            self.sources.report(command.cut, is_cut=True)
        self.state.status = True
        arguments: list[Field | syntax.Assignment] = []
        for word in command.words:
            arguments += [word] if isinstance(word, syntax.Assignment) else self.expander.fields([word])
        if not arguments:
            for assignment in command.assignments:
                assign(self, assignment)
            self.run_redirected(command.redirects, lambda: None)
            return
        self.run_redirected(command.redirects, partial(self._run_with, command.assignments, arguments))

    def run_redirected(self, redirects: list[syntax.Redirect], action: Callable[[], None]) -> None:
        outer_input, outer_output, span = self.input, self.state.output, self.span
        path, appends = None, False
        for redirect in redirects:
            target = self.expander.string(redirect.target.parts)
            if redirect.operator.startswith("<") and redirect.descriptor in ("", "0"):
                self.input = self._input_from(redirect.operator, target)
            elif redirect.descriptor in ("", "1") and target.chars != "1":
                is_descriptor = redirect.operator == ">&" and re.fullmatch(r"\d+|-", target.chars)
                path = "/dev/fd" if is_descriptor else paths.resolve(self.state.directory, target.chars)
                appends = redirect.operator.endswith(">>")

        def close() -> None:
            self.span = span
            self.write_file(path or "", self.state.output, appends)
            self.state.output = outer_output

        if path is None:
            action()
        else:
            self.state.output = Text()
            with self.on_leaving(close):
                action()
        if any(redirect.operator.startswith("<") for redirect in redirects):
            self.input = outer_input

    def _input_from(self, operator: str, target: Text) -> Text | None:
        if operator == "<<<":
            return target + self.made("\n")
        if operator.startswith("<<"):
            return target
        file = self.file_at(target)
        return file.text if file and file.is_whole else None

    def _run_with(
        self, assignments: list[syntax.Assignment], arguments: list[Field | syntax.Assignment]
    ) -> None:
        with self._restoring([assignment.name for assignment in assignments]):
            for assignment in assignments:
                assign(self, assignment)
                self.state.variables[assignment.name] = self.state.variables[assignment.name].exported()
            self.state.status = True
            fields = [argument for argument in arguments if isinstance(argument, Field)]
            if fields[0].chars in syntax.DECLARATIONS:
                declare(self, fields[0].chars, arguments[1:])
            elif fields[0].chars in self.state.functions:
                self._call(fields)
            else:
                self._start(fields)

    @contextmanager
    def _restoring(self, names: list[str]) -> Iterator[None]:
        saved = {name: self.state.variables.get(name, FROM_OUTSIDE) for name in names}
        with self.on_leaving(partial(self._restore, saved)):
            yield

    def _restore(self, saved: dict[str, Variable]) -> None:
        for name, variable in saved.items():
            self.state.variables[name] = variable
            if variable is FROM_OUTSIDE:
                del self.state.variables[name]

    def _end_locals(self) -> None:
        variables, suffix = self.state.variables, f" {self.call_depth}"
        self.budget.spend(len(variables) // 4)
        hidden = [name for name in variables if name.endswith(suffix)]
        self._restore({name.removesuffix(suffix): variables.pop(name) for name in hidden})

    @contextmanager
    def _entering(self, what: object) -> Iterator[None]:
        outer, span = dict(self._running), self.span
        self._running[what] = self.undecided
        with self.catching("return"):
            yield
        self._running, self.span = outer, span

    def _may_stop(self, what: object) -> bool:
        """Whether this is a recursion that an undecided branch may end, as a retry does."""
        return self._running.get(what, self.undecided) < self.undecided

    def _call(self, fields: list[Field]) -> None:
        body = self.state.functions[fields[0].chars]
        if body is None or self._may_stop(id(body)):
            self.forget_variables()
            self._unknown_effect()
            return
        self.call_depth += 1
        with (
            self.budget.deeper("functions, `source` and `eval`"),
            self._restoring([ARGUMENTS]),
            self.on_leaving(self._end_locals),
            self._entering(id(body)),
        ):
            self.set_arguments([as_item(self, field) for field in fields[1:]])
            self.run(body)
        self.call_depth -= 1

    def _start(self, fields: list[Field]) -> None:
        name = wrappers.program(fields[0])
        with self.budget.deeper("commands"):
            if fields[0].chars in ("source", "."):
                self._source(fields[1:])
            elif name in BUILTINS and posixpath.dirname(fields[0].chars) in ("", "/bin", "/usr/bin"):
                BUILTINS[name](self, fields[1:])
            elif wrapped := wrappers.unwrap(fields):
                self._unwrap(name, *wrapped)
            elif name == "sbatch" and (job := wrappers.split_option(fields[1:], "--wrap"))[1] is not None:
                self._submit(job[0], job[1])
            elif name == "sbatch" and self.input and all(one.chars.startswith("-") for one in fields[1:]):
                header = [Field(word, word.span(self.span)) for word in slurm.header(self.input)]
                self._submit([*header, *fields[1:]], self.input)
            elif index := wrappers.carried_from(fields):
                self._carry(fields[:index], fields[index:])
            elif not self._run_shell(fields):
                self.commands.append(self.results.command([*self._carrier, *fields]))
                self._unknown_effect()

    def _unknown_effect(self) -> None:
        self.emit(None)
        self.state.status = None

    def _unwrap(self, name: str, options: list[Field], command: list[Field]) -> None:
        if not command:
            self._unknown_effect()
        elif name == "env":
            with self.subshell():
                self._change_environment(options)
                self._start(command)
        else:
            self._start(command)
            if name == "exec" and self.state.is_reached:
                self.jump("exit")

    def _change_environment(self, options: list[Field]) -> None:
        variables = self.state.variables
        for before, option in zip(["", *(each.chars for each in options)], options, strict=False):
            name, equals, _ = option.chars.partition("=")
            value = option.text[len(name) + 1 :] if equals else option.text
            if before in ("-u", "--unset") or (equals and name == "--unset"):
                variables[value.chars if NAME.fullmatch(value.chars) else "_"] = Variable({}, option.span)
            elif before in ("-C", "--chdir") or (equals and name == "--chdir"):
                self.state.directory = paths.resolve(self.state.directory, value.chars)
            elif name in ("-", "-i", "--ignore-environment"):
                variables.update(
                    {key: replace(old, attributes=old.attributes - {"x"}) for key, old in variables.items()}
                )
            elif equals and NAME.fullmatch(name):
                variables[name] = Variable.of([value], option.span, frozenset("x"))

    def _carry(self, carrier: list[Field], command: list[Field]) -> None:
        outer = self._carrier, self.slurm_variables
        self._carrier = [*self._carrier, *carrier]
        if carrier[0].chars == "srun" and (
            self.slurm_variables is None or any(_SIZES_A_STEP.match(field.chars) for field in carrier)
        ):
            self.slurm_variables = {}
        self._start(command)
        self._carrier, self.slurm_variables = outer

    def _run_shell(self, fields: list[Field]) -> bool:
        """Follows `bash -c`, and a script that is started. Returns whether it could."""
        if wrappers.program(fields[0]) in wrappers.SHELLS:
            letters, operands = wrappers.shell_arguments(fields[1:])
        elif wrappers.is_script_path(fields[0]):
            letters, operands = "", fields
        else:
            return False
        source: Text | None
        found = None
        if "c" in letters and operands:
            source, operands = operands[0].text, operands[1:]
        elif operands:
            found, source = self._script_at(operands[0], is_wanted=self._follows_script)
        else:
            source, self.input = self.input, None
        if not source or (found and self._may_stop(found)):
            return False
        if OTHER_LANGUAGE.match(source.chars):
            self.sources.pass_over(source[:2].span(self.span))
            return False
        name = self.made(paths.absolute(found)) if found else operands[0].text if operands else None
        with self._new_shell(name, operands[1:]), self._entering(found):
            self.run_text(source, is_script=wrappers.program(fields[0]) != "ksh")
        return True

    def _submit(self, options: list[Field], script: Text) -> None:
        """Follows a job that `sbatch` gets from `--wrap` or stdin. It has only the options given here."""
        outer = self._carrier, self.slurm_options, self.slurm_variables, self.input
        output, self.state.output = self.state.output, None
        self._carrier, self.input = [], None
        self.slurm_options = tuple(self.results.word(one.chars, one.span, one.may_split) for one in options)
        known = [] if any(option.may_split for option in options) else [option.text for option in options]
        self.slurm_variables = slurm.job_variables(known, self.made(paths.absolute(self.state.directory)))
        with self._new_shell(None, []):
            if directory := wrappers.split_option(options, "--chdir", "-D")[1]:
                self.state.directory = paths.resolve(self.state.directory, directory.chars)
            exported = wrappers.split_option(options, "--export")[1]
            if exported and "ALL" not in exported.chars.upper().split(","):
                self.forget_variables()
            for name in (*self.slurm_variables, "CUDA_VISIBLE_DEVICES"):  # Slurm sets these anew
                self.state.variables.pop(name, None)
            self.run_text(script, is_script=True)
        self._carrier, self.slurm_options, self.slurm_variables, self.input = outer
        self.state.output = output
        self._unknown_effect()

    @contextmanager
    def _new_shell(self, name: Text | None, arguments: list[Field]) -> Iterator[None]:
        """Runs the block in another shell, which gets only the exported variables."""
        call_depth, self.call_depth = self.call_depth, 0
        with self.subshell():
            state = self.state
            state.variables = {
                name: self._inherited(name, variable)
                for name, variable in state.variables.items()
                if ("x" in variable.attributes or not variable.items)
                and not variable.is_array
                and " " not in name
            }
            self.budget.spend(10 * len(state.variables))
            state.options = frozenset()
            self.name_script(name, "0", "BASH_SOURCE")
            self.set_arguments([as_item(self, field) for field in arguments])
            yield
        self.call_depth = call_depth

    def _inherited(self, name: str, variable: Variable) -> Variable:
        if UNSURE in variable.attributes:
            return Variable.of([self.unknown(name)], variable.span, frozenset({"x", UNSURE}))
        return replace(variable, attributes=frozenset("x") if variable.items else frozenset())

    def _script_at(self, name: Field, is_wanted: Callable[[str], bool] = bool) -> tuple[str, Text | None]:
        """The path and the text of a file that this script has written, or else of one of the project's."""
        path = paths.resolve(self.state.directory, name.chars)
        if file := self.state.files.get(path):
            return path, file.text if file.is_whole else None
        found = self.sources.find(path)
        return (found, self.sources.open(found)) if found and is_wanted(found) else ("", None)

    def _source(self, arguments: list[Field]) -> None:
        if not arguments:
            return
        found, source = self._script_at(arguments[0])
        if source is None or self._may_stop(found):
            path = paths.resolve(self.state.directory, arguments[0].chars)
            name = posixpath.basename(path)
            is_settings = found or paths.is_relative(path) or not is_known(name)
            if is_settings and not _ACTIVATES_ENVIRONMENT.search(arguments[0].chars):
                self.forget_variables()
            self.emit(None)
            return
        with self._restoring(["BASH_SOURCE", *([ARGUMENTS] if arguments[1:] else [])]), self._entering(found):
            self.name_script(self.made(paths.absolute(found)), "BASH_SOURCE")
            if arguments[1:]:
                self.set_arguments([as_item(self, field) for field in arguments[1:]])
            self.run_text(source, is_script=True)
