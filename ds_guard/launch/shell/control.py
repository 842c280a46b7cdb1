"""Follows branches and loops. Where the way cannot be decided, it takes both, and merges what they leave."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from ds_guard.launch.command import Command
from ds_guard.launch.shell import syntax
from ds_guard.launch.shell.assignments import as_item
from ds_guard.launch.shell.conditions import any_of, double_brackets, negate
from ds_guard.launch.shell.context import NAME, Context, JumpKind
from ds_guard.launch.shell.dialect import is_plain_bash
from ds_guard.launch.shell.expansion import Expander
from ds_guard.launch.shell.limits import MAX_ROUNDS, MAX_ROUNDS_OF_ONE_LOOP, Budget
from ds_guard.launch.shell.parser import parse
from ds_guard.launch.shell.sources import Sources
from ds_guard.launch.shell.state import ALIASES, Merger, State
from ds_guard.launch.shell.text import Kind, Text, is_known, kinds_in

_PASSES_TO_SETTLE = 6


@dataclass
class _Jump:
    """A path that has left its statement early."""

    kind: JumpKind
    levels: int
    state: State


class ControlFlow(Context):
    """Everything but the single command."""

    def __init__(self, sources: Sources, budget: Budget) -> None:
        super().__init__(sources, budget)
        self.expander = Expander(self)
        self.commands: list[Command] = []
        self.undecided = 0
        """How many times the path has forked so far."""
        self.has_skipped = False
        """Whether some statement was not on the path."""
        self._merge = Merger(self.unknowns, budget).merge
        self._jumps: list[_Jump] = []
        self._parsed: dict[Text, tuple[syntax.Block, syntax.Broken | None]] = {}
        """A loop may start the same script, or run the same `$(...)`, many times."""
        self._rounds = 0
        self._loops = 0

    @abstractmethod
    def run_simple(self, command: syntax.Simple) -> None: ...

    @abstractmethod
    def run_redirected(self, redirects: list[syntax.Redirect], action: Callable[[], None]) -> None: ...

    def run_text(self, source: Text, is_script: bool = False) -> None:
        self.budget.spend(len(source))
        if source not in self._parsed:
            self._parsed[source] = parse(source, self.budget)
        block, broken = self._parsed[source]
        with self.budget.deeper("functions, `source` and `eval`"):
            self.run(block)
        if broken is None or not self.state.is_reached:  # bash reads nothing after `exit`
            return
        # An unknown part, or an alias, may stand for any syntax.
        is_literal = is_known(source.chars) and ALIASES not in self.state.options
        name = self.sources.place(broken.problem.span).document.name
        if is_script and broken.is_certain and is_literal and is_plain_bash(source.chars, name):
            self.sources.report(broken.problem)
        else:
            self.sources.pass_over(broken.problem.span)
        self.forget_variables()
        self.emit(None)
        self.state.status = None

    def capture(self, source: Text) -> Text:
        return self._printed(lambda: self.run_text(source))

    def jump(self, kind: JumpKind, levels: int = 1) -> None:
        if kind in ("return", "exit") or self._loops:
            self._jumps.append(_Jump(kind, max(1, min(levels, self._loops)), self.state))
            self.state = State(is_reached=False)

    def run(self, statement: syntax.Statement) -> None:
        if not self.state.is_reached:
            self.has_skipped = True
            return
        self.budget.step(not isinstance(statement, syntax.Block))
        match statement:
            case syntax.Simple():
                self.run_simple(statement)
            case syntax.Block(body, is_subshell=True):
                with self.subshell():
                    self.run(syntax.Block(body))
            case syntax.Block(body):
                self.state.status = self.state.status if body else True
                for each in body:
                    self.run(each)
            case syntax.Test(words):
                self.state.status = double_brackets(self, words)
            case syntax.Arithmetic(parts, span):
                self.span = span
                value = self.expander.number(parts)
                self.state.status = None if value is None else value != 0
            case syntax.Chain() | syntax.Not():
                self.state = self._merge(*self._outcomes(statement))
            case syntax.Pipeline(stages):
                self._pipeline(stages)
            case syntax.If(branches):
                self._if(branches)
            case syntax.Case():
                self._case(statement)
            case syntax.For():
                self._for(statement)
            case syntax.While():
                self._while(statement)
            case syntax.Function(name, body):
                self.state.functions[name] = body
                self.state.status = True
            case syntax.Redirected(body, redirects):
                self.run_redirected(redirects, lambda: self.run(body))

    @contextmanager
    def on_leaving(self, restore: Callable[[], None]) -> Iterator[None]:
        """Calls `restore` on each path that leaves the block, those that jump out of it included."""
        first = len(self._jumps)
        yield
        current = self.state
        for state in (current, *(jump.state for jump in self._jumps[first:])):
            if state.is_reached:
                self.state = state
                restore()
        self.state = current

    @contextmanager
    def catching(self, *kinds: JumpKind) -> Iterator[None]:
        """Lets the paths that jump out of the block go on after it."""
        first = len(self._jumps)
        yield
        self.state = self._merge(self.state, *self._take_jumps(first, kinds))

    @contextmanager
    def subshell(self) -> Iterator[None]:
        """Runs the block in a subshell. Only files, output and the status outlast it."""
        parent, loops = self.state, self._loops
        self.state, self._loops = parent.copy(self.budget), 0
        with self.catching("exit", "return"):
            yield
        child, self._loops = self.state, loops
        if child.is_reached:
            parent = replace(parent, files=child.files, output=child.output, status=child.status)
        self.state = parent

    def _take_jumps(self, first: int, kinds: tuple[JumpKind, ...]) -> list[State]:
        taken, left = [], []
        for jump in self._jumps[first:]:
            if jump.kind not in kinds:
                left.append(jump)
            elif jump.levels > 1:
                left.append(replace(jump, levels=jump.levels - 1))
            else:
                taken.append(jump.state)
        self._jumps[first:] = left
        return taken

    def _printed(self, action: Callable[[], None]) -> Text:
        outer, self.state.output = self.state.output, Text()
        with self.subshell():
            action()
        printed, self.state.output = self.state.output, outer
        return printed

    def _pipeline(self, stages: list[syntax.Statement]) -> None:
        outer, failures = self.input, []
        for stage in stages[:-1]:
            self.input = self._printed(partial(self.run, stage))
            failures.append(negate(self.state.status))
        with self.subshell():
            self.run(stages[-1])
        if "|" in self.state.options:
            self.state.status = negate(any_of([*failures, negate(self.state.status)]))
        self.input = outer

    def _fork(self, outcome: bool | None) -> tuple[State, State]:
        """The current path where the outcome is true, and where it is false."""
        nowhere = State(is_reached=False)
        if outcome is not None or not self.state.is_reached:
            return (self.state, nowhere) if outcome else (nowhere, self.state)
        self.undecided += 1
        return replace(self.state.copy(self.budget), status=True), replace(self.state, status=False)

    def _outcomes(self, statement: syntax.Statement) -> tuple[State, State]:
        """Runs a statement, and keeps the paths on which it succeeds apart from those on which it fails."""
        match statement:
            case syntax.Block([*before, last], is_subshell=False):
                self.run(syntax.Block(before))
                return self._outcomes(last)
            case syntax.Not(body):
                succeeded, failed = self._outcomes(body)
                return replace(failed, status=True), replace(succeeded, status=False)
            case syntax.Chain(first, rest):
                succeeded, failed = self._outcomes(first)
                for on_success, following in rest:
                    self.state, skipped = (succeeded, failed) if on_success else (failed, succeeded)
                    succeeded, failed = self._outcomes(following)
                    if on_success:
                        failed = self._merge(skipped, failed)
                    else:
                        succeeded = self._merge(skipped, succeeded)
                return succeeded, failed
        self.run(statement)
        return self._fork(self.state.status)

    def _if(self, branches: list[tuple[syntax.Block, syntax.Block]]) -> None:
        ends = []
        for condition, body in branches:
            self.state, otherwise = self._outcomes(condition)
            self.run(body)
            ends.append(self.state)
            self.state = otherwise
        self.state.status = True
        self.state = self._merge(*ends, self.state)

    def _case(self, statement: syntax.Case) -> None:
        word = self.expander.string(statement.word.parts).chars
        ends, falling = [], State(is_reached=False)
        for item in statement.items:
            matches = [self._matches(word, each) for each in item.patterns] if self.state.is_reached else []
            matched, otherwise = self._fork(any_of(matches))
            self.state, falling = self._merge(matched, falling), State(is_reached=False)
            self.run(item.body)
            if item.terminator == ";&":
                falling = self.state
            elif item.terminator == ";;&":
                otherwise = self._merge(otherwise, self.state)
            else:
                ends.append(self.state)
            self.state = otherwise
        self.state.status = None
        self.state = self._merge(*ends, falling, self.state)

    def _matches(self, word: str, raw: syntax.RawWord) -> bool | None:
        pattern = self.expander.pattern(raw.parts)
        return pattern.matches(word) if pattern and (is_known(word) or pattern.glob == "*") else None

    def _for(self, loop: syntax.For) -> None:
        items = [as_item(self, field) for field in self.expander.fields(loop.words)]
        if not NAME.fullmatch(loop.name):
            return
        with self._loop() as ends:
            for index, item in enumerate(items):
                if not self.state.is_reached:
                    break
                if Kind.LIST in kinds_in(item.chars) or not self._may_unroll(index):
                    self._any_number_of_rounds(partial(self._for_round, loop, None, ends))
                    ends.append(self.state)
                    self.state = State(is_reached=False)
                    break
                self._for_round(loop, item, ends)

    def _for_round(self, loop: syntax.For, item: Text | None, ends: list[State]) -> None:
        self.span = loop.span
        self.assign(loop.name, self.unknown(loop.name) if item is None else item, loop.span)
        self._body(loop.body, ends)

    def _while(self, loop: syntax.While) -> None:
        def round_(ends: list[State]) -> None:
            is_endless = isinstance(loop.condition, syntax.Arithmetic) and not loop.condition.parts
            self.state, left = self._fork(True) if is_endless else self._outcomes(loop.condition)
            ends.append(left)
            self._body(loop.body, ends)
            if loop.step:
                self.run(loop.step)

        if loop.start:
            self.run(loop.start)
        self.input = None  # each round would read further
        with self._loop() as ends:
            index = 0
            while (
                self.state.is_reached and not any(end.is_reached for end in ends) and self._may_unroll(index)
            ):
                jumps, before = len(self._jumps), self.state.copy(self.budget)
                round_(ends)
                index += 1
                if len(self._jumps) > jumps and self.state.outline() == before.outline():
                    break  # it waits for something, and the next round would be the same
            if self.state.is_reached:
                self._any_number_of_rounds(partial(round_, ends))
                self.state = State(is_reached=False)

    @contextmanager
    def _loop(self) -> Iterator[list[State]]:
        """Yields a list for the paths that leave the loop."""
        ends: list[State] = []
        self._loops += 1
        yield ends
        self._loops -= 1
        self.state = self._merge(*ends, self.state)
        self.state.status = None

    def _body(self, body: syntax.Block, ends: list[State]) -> None:
        first = len(self._jumps)
        with self.catching("continue"):
            self.run(body)
        ends += self._take_jumps(first, ("break",))

    def _may_unroll(self, index: int) -> bool:
        self._rounds += 1
        return (
            index < MAX_ROUNDS_OF_ONE_LOOP and self._rounds <= MAX_ROUNDS and self.budget.allows_more_rounds
        )

    def _any_number_of_rounds(self, round_: Callable[[], None]) -> None:
        """Repeats a round until all that it changes is unknown. Only the last one's commands are kept."""
        commands = len(self.commands)
        for attempt in range(_PASSES_TO_SETTLE):
            del self.commands[commands:]
            if attempt == _PASSES_TO_SETTLE - 1:
                self.forget_variables()
            before = self.state.copy(self.budget)
            round_()
            self.state = self._merge(before, self.state)
            self.budget.spend(5 * len(before.variables))
            if self.state.outline() == before.outline():
                break
