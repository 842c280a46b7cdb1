"""After a fault, the run goes on exactly as it would have with `diagnose=False`."""

import collections
import contextvars
import cProfile
import dataclasses
import functools
import itertools
import multiprocessing
import os
import queue
import random
import signal
import sys
import threading
import types

import numpy
import pytest
import torch
from torch import nn

from tests.support.ranks import DEVICE
from tests.support.training import WIDTH, make_config, make_engine, mean_square
from tests.support.twins import Block, origins, outcome, plain_loss, train

FOUND = ("forward", "fragile", [2])
GLOBAL_COUNT = 0
GLOBAL_LIST = []


def counts_in(make_state, advance):
    """A model whose output depends on a state that each of its calls advances."""

    class Stateful(Block):
        def __init__(self):
            super().__init__()
            self.state = make_state()

        def forward(self, x):
            return super().forward(x) * (1 + 0.1 * float(advance(self.state)))

    return Stateful


def hooked(make_hook, register=lambda model, hook: model.first.register_forward_hook(hook)):
    def build():
        model = Block()
        register(model, make_hook())
        return model

    return build


@dataclasses.dataclass(slots=True)
class Slotted:
    count: int = 0

    def advance(self):
        self.count += 1
        return self.count


def bump(table, key):
    table[key] += 1
    return table[key]


def bump_attribute(owner, name="count"):
    setattr(owner, name, getattr(owner, name, 0) + 1)
    return getattr(owner, name)


def rebind_data(tensor):
    tensor.data = tensor.data + 1
    return tensor.sum()


def bump_global(_):
    global GLOBAL_COUNT
    GLOBAL_COUNT += 1
    GLOBAL_LIST.append(0)
    return GLOBAL_COUNT + len(GLOBAL_LIST)


def reset_globals():
    global GLOBAL_COUNT
    GLOBAL_COUNT = 0
    GLOBAL_LIST.clear()


def class_counter():
    class Counter:
        count = 0

        @classmethod
        def advance(cls):
            cls.count += 1
            return cls.count

    return Counter()


class PythonIterator:
    count = 0

    def __next__(self):
        self.count += 1
        return self.count


def nonlocal_hook():
    calls = 0

    @torch.enable_grad()
    def hook(_module, _inputs, output):
        nonlocal calls
        calls += 1
        return output * (1 + calls / 10)

    return hook


def list_hook():
    seen = []
    return lambda _module, _inputs, output: output * (1 + len(seen.append(output.detach()) or seen) / 10)


def default_hook():
    return lambda _module, _inputs, output, seen=[]: output * (1 + len(seen.append(0) or seen) / 10)


def partial_hook():
    return functools.partial(lambda table, _module, _inputs, output: output * bump(table, "n"), {"n": 0})


def method_hook():
    class Scaler:
        def __init__(self):
            self.seen = collections.defaultdict(list)

        def hook(self, module, _inputs, output):
            self.seen[type(module)].append(0)
            return output * len(self.seen[type(module)])

    return Scaler().hook


def gradient_hook():
    seen = []
    return lambda gradient: gradient * len(seen.append(0) or seen)


def module_backward_hook():
    seen = []
    return lambda _module, inputs, _outputs: (inputs[0] * len(seen.append(0) or seen),)


def renormalizing():
    class Renormalizing(Block):
        def forward(self, x):
            with torch.no_grad():
                self.last.weight.mul_(0.9)
            return super().forward(x)

    return Renormalizing()


LARGE = 2**19
STATES = {
    "list": counts_in(list, lambda state: state.append(0) or len(state)),
    "dict": counts_in(lambda: {"n": 0}, lambda state: bump(state, "n")),
    "nested": counts_in(lambda: ({"a": [[0]]},), lambda state: bump(state[0]["a"][0], 0)),
    "deque": counts_in(
        lambda: collections.deque([0], 3), lambda state: state.append(sum(state) + 1) or state[0]
    ),
    "set": counts_in(set, lambda state: state.add(len(state)) or len(state)),
    "Counter": counts_in(collections.Counter, lambda state: bump(state, "n")),
    "ordered": counts_in(
        lambda: collections.OrderedDict.fromkeys(range(5)),
        lambda s: s.move_to_end(next(iter(s))) or next(iter(s)),
    ),
    "UserDict": counts_in(lambda: collections.UserDict(n=0), lambda state: bump(state, "n")),
    "namespace": counts_in(types.SimpleNamespace, bump_attribute),
    "thread-local": counts_in(threading.local, bump_attribute),
    "slots": counts_in(Slotted, lambda state: state.advance()),
    "class attribute": counts_in(class_counter, lambda state: state.advance()),
    "iterator class": counts_in(PythonIterator, next),
    "global": counts_in(reset_globals, bump_global),
    "tensor": counts_in(lambda: torch.zeros((), device=DEVICE), lambda state: state.add_(1)),
    "large tensor": counts_in(lambda: torch.zeros(LARGE, device=DEVICE), lambda state: state[5:9].add_(1)[0]),
    "tensor data": counts_in(lambda: torch.zeros(2), rebind_data),
    "tensor through numpy": counts_in(lambda: torch.zeros(2), lambda state: bump(state.numpy(), 0)),
    "array": counts_in(lambda: numpy.zeros(2), lambda state: bump(state, 0)),
    "bytearray": counts_in(lambda: bytearray(2), lambda state: bump(state, 0)),
    "torch generator": counts_in(
        lambda: torch.Generator(DEVICE).manual_seed(0), lambda g: torch.rand((), generator=g, device=DEVICE)
    ),
    "Random": counts_in(lambda: random.Random(0), lambda state: state.random()),
    "numpy Generator": counts_in(lambda: numpy.random.default_rng(0), lambda state: state.random()),
    "RandomState": counts_in(lambda: numpy.random.RandomState(0), lambda state: state.rand()),
    "hidden BatchNorm": counts_in(
        lambda: [nn.BatchNorm1d(2)], lambda s: (s[0](torch.eye(2)), s[0].running_mean[0])[1]
    ),
    "unused generator": counts_in(lambda: types.SimpleNamespace(batches=iter([])), bump_attribute),
    "computed name": counts_in(
        lambda: types.SimpleNamespace(of_1={"n": 0}),
        lambda state: bump(getattr(state, f"of_{len('x')}"), "n"),
    ),
    "every attribute": counts_in(
        lambda: types.SimpleNamespace(a=[0]),
        lambda state: sum(bump(part, 0) for part in vars(state).values()),
    ),
    "Sobol": counts_in(lambda: torch.quasirandom.SobolEngine(1), lambda state: state.draw()[0, 0]),
    "cached singleton": counts_in(lambda: functools.cache(lambda: {"n": 0}), lambda get: bump(get(), "n")),
    "context variable": counts_in(
        lambda: contextvars.ContextVar("n", default=0),
        lambda state: state.set(state.get() + 1) and state.get(),
    ),
    "weights": renormalizing,
    "hook's variable": hooked(nonlocal_hook),
    "hook's list": hooked(list_hook),
    "hook's default": hooked(default_hook),
    "hook's partial": hooked(partial_hook),
    "hook's object": hooked(method_hook),
    "gradient hook": hooked(gradient_hook, lambda model, hook: model.last.weight.register_hook(hook)),
    "backward hook": hooked(
        module_backward_hook, lambda model, hook: model.last.register_full_backward_hook(hook)
    ),
}


def writes_to_a_file():
    return counts_in(lambda: open(os.devnull, "w"), lambda file: print(file=file) or 1)()


def opens_a_file(_):
    with open(os.devnull, "w"):
        return 1


IRREVERSIBLE = {
    "generator": (counts_in(lambda: (n for n in range(99)), next), "uses `state`, a generator"),
    "count": (counts_in(itertools.count, next), "uses `state`, a count"),
    "bound next": (counts_in(lambda: itertools.cycle([1, 2, 3]).__next__, lambda f: f()), "a cycle"),
    "queue": (counts_in(queue.Queue, lambda state: state.put(0) or state.qsize()), "another thread"),
    "loader": (counts_in(lambda: iter(torch.utils.data.DataLoader(range(99))), next), "a generator"),
    "shared memory": (
        counts_in(lambda: multiprocessing.Value("i", 0), lambda state: bump_attribute(state, "value")),
        "cannot be rewound",
    ),
    "file": (writes_to_a_file, "a TextIOWrapper"),
    "new file": (counts_in(list, opens_a_file), "opens a file"),
}


def with_and_without_diagnosis(model, stage=2, bad_steps=(2,), loss_of=plain_loss):
    engines = []
    for diagnose in (True, False):
        engines.append(
            train(make_engine(make_config(stage=stage), model, diagnose=diagnose), 5, bad_steps, loss_of)
        )
        assert engines[-1].skipped_steps == len(bad_steps)
    assert outcome(engines[0]) == outcome(engines[1])
    return origins(engines[0]), engines[0].ds_guard.incidents[0].origin_reason


def compare_state(name, stage):
    return with_and_without_diagnosis(STATES[name], stage)


@pytest.mark.parametrize("name", STATES)
def test_state_is_put_back_and_the_first_fault_has_its_origin(one_rank, name):
    assert one_rank.run(compare_state, name, 2) == [([FOUND], None)]


@pytest.mark.core
@pytest.mark.parametrize("name", ["list", "large tensor", "hook's variable", "torch generator"])
def test_state_is_put_back_under_zero3(two_ranks, name):
    assert two_ranks.run(compare_state, name, 3) == [([FOUND], None)] * 2


def compare_irreversible(name, stage):
    return with_and_without_diagnosis(IRREVERSIBLE[name][0], stage, bad_steps=(2, 4))


@pytest.mark.parametrize(
    ("name", "stage"), [*((name, 2) for name in IRREVERSIBLE), ("generator", 3), ("queue", 3)]
)
def test_what_cannot_be_undone_is_not_run_and_a_repeat_is_traced(two_ranks, name, stage):
    for found, reason in two_ranks.run(compare_irreversible, name, stage):
        assert found == [None, FOUND]
        assert reason.startswith("a replay could not be undone")
        assert IRREVERSIBLE[name][1] in reason


def under_a_profiler():
    with cProfile.Profile() as profile:
        found = with_and_without_diagnosis(Block, bad_steps=(2, 3))
        mean_square(torch.ones(1))
    calls = [entry.callcount for entry in profile.getstats() if entry.code is mean_square.__code__]
    return found[0], calls


def test_a_profiler_keeps_running(one_rank):
    # From Python 3.12 on, cProfile leaves the profile hook free for a replay.
    found = [None, FOUND] if sys.version_info < (3, 12) else [FOUND, None]
    assert one_rank.run(under_a_profiler) == [(found, [11])]


class Auxiliary(Block):
    def __init__(self):
        super().__init__()
        self.losses = []

    def forward(self, x):
        self.losses.append(mean_square(self.first(x)))
        return super().forward(x)


def with_auxiliary_losses(engine, batch):
    total = plain_loss(engine, batch) + sum(engine.module.losses)
    engine.module.losses.clear()
    return total


def test_auxiliary_losses_in_a_list(one_rank):
    assert one_rank.run(with_and_without_diagnosis, Auxiliary, loss_of=with_auxiliary_losses) == [
        ([FOUND], None)
    ]


def gradients_of_another_model(diagnose, through_engine):
    other = make_engine(make_config(stage=1 if through_engine else 0), lambda: nn.Linear(WIDTH, WIDTH))
    call_other = other if through_engine else other.module

    class Borrowing(Block):
        def forward(self, x):
            return super().forward(x) + call_other(x.clamp(max=1)).sum()

    engine = make_engine(make_config(), lambda: Borrowing("backward"), diagnose=diagnose)
    for bad_steps in ((), (1,), ()):
        train(engine, 1, bad_steps)
        other.step()
    return outcome(engine), outcome(other), origins(engine)


@pytest.mark.parametrize("through_engine", [False, True])
def test_another_model_gets_no_gradient_from_a_replay(one_rank, through_engine):
    (ours,), (plain,) = (one_rank.run(gradients_of_another_model, on, through_engine) for on in (True, False))
    assert ours[:2] == plain[:2]
    assert ours[2] == [None if through_engine else ("backward", "fragile", [2])]


class Conditioned(Block):
    def forward(self, x):
        return super().forward(x) + self.context


def with_context(engine, batch):
    engine.module.context = engine.module.first(batch).tanh()
    return plain_loss(engine, batch)


def compare_conditioned():
    return with_and_without_diagnosis(lambda: Conditioned("backward"), 0, (2, 3), with_context)


def test_the_graph_of_another_call_is_left_alone(one_rank):
    ((found, reason),) = one_rank.run(compare_conditioned)
    assert found == [None, ("backward", "fragile", [2])]
    assert "the graph of another call" in reason


def signal_during_replay():
    flags = types.SimpleNamespace(calls=0, must_save=False)

    def on_signal(*_):
        flags.must_save = True

    class Interrupted(Block):
        def forward(self, x):
            if bump_attribute(flags, "calls") == 2:
                signal.raise_signal(signal.SIGUSR1)
            return super().forward(x)

    before = signal.signal(signal.SIGUSR1, on_signal)
    try:
        engine = train(make_engine(make_config(), Interrupted), 1, (1,))
    finally:
        signal.signal(signal.SIGUSR1, before)
    return origins(engine), flags


def test_a_signal_that_arrives_during_a_replay_is_not_undone(one_rank):
    assert one_rank.run(signal_during_replay) == [([FOUND], types.SimpleNamespace(calls=1, must_save=True))]


def replay_beside_a_producer():
    """The replay waits until the thread has produced, so that the two overlap for certain."""
    produced, draws, requests, done = [], [], threading.Semaphore(0), threading.Semaphore(0)

    def produce():
        for _ in range(3):
            requests.acquire()
            produced.append(0)
            draws.append(random.random())
            done.release()

    class Reading(Block):
        def forward(self, x):
            requests.release()
            done.acquire()
            return super().forward(x) * len(produced)

    threading.Thread(target=produce, daemon=True).start()
    return origins(train(make_engine(make_config(), Reading), 2, (1,))), len(produced), len(set(draws))


def test_another_threads_work_is_not_undone(one_rank):
    assert one_rank.run(replay_beside_a_producer) == [([FOUND], 3, 3)]
