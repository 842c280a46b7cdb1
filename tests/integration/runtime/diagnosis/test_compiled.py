"""Compiled code stays compiled, is compiled no more often, and gives the same weights."""

import itertools

import pytest
import torch
from torch import nn

from tests.support.training import WIDTH, make_config, make_engine, mean_square
from tests.support.twins import Block, origins, outcome, poisoned_batch, train


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])
        self.norm = nn.LayerNorm(WIDTH)
        self.run_blocks = run_blocks

    def forward(self, x):
        return self.norm(self.run_blocks(self.blocks, x))


def run_blocks(blocks, x):
    return blocks[1](blocks[0](x).clamp(max=1))


class Backend:
    """Counts compilations, and the calls of what it compiled."""

    def __init__(self):
        self.compilations = self.calls = 0

    def __call__(self, graph, _inputs):
        self.compilations += 1

        def run(*arguments):
            self.calls += 1
            return graph(*arguments)

        return run


def each_block(model, **options):
    for block in model.blocks:
        block.compile(**options)


def wrapped_blocks(model, **options):
    model.blocks = nn.ModuleList(torch.compile(block, **options) for block in model.blocks)


WAYS = {
    "model": lambda model, backend: model.compile(backend=backend),
    "regional": lambda model, backend: each_block(model, backend=backend),
    "fullgraph": lambda model, backend: each_block(model, backend=backend, fullgraph=True),
    "wrapped": lambda model, backend: wrapped_blocks(model, backend=backend, fullgraph=True),
    "function": lambda model, backend: setattr(
        model, "run_blocks", torch.compile(run_blocks, backend=backend, fullgraph=True)
    ),
}


def compiled_run(way, guarded, precision, can_replay):
    torch._dynamo.reset()
    backend = Backend()

    def build():
        model = Stack()
        if not can_replay:
            counter = itertools.count()
            model.norm.register_forward_hook(torch.compiler.disable(lambda *_: (next(counter), None)[1]))
        WAYS.get(way, lambda *_: None)(model, backend)
        return model

    engine = make_engine(
        make_config(precision, 2), build, diagnose=guarded, range_warning=0.5 if guarded else None
    )
    if way == "engine":
        engine.compile(backend=backend, compile_kwargs={})
    train(engine, 5, bad_steps=(2, 4))
    return (backend.compilations, backend.calls, outcome(engine)), origins(engine)


@pytest.mark.parametrize(("precision", "can_replay"), [("fp32", True), ("fp16", True), ("fp32", False)])
@pytest.mark.parametrize("way", [*WAYS, "engine"])
def test_compiled_code_runs_as_without_diagnosis(one_rank, way, precision, can_replay):
    ((ours, found),), ((plain, _),) = (
        one_rank.run(compiled_run, way, guarded, precision, can_replay) for guarded in (True, False)
    )
    assert ours == plain
    assert plain[1] >= 5
    assert (found[0] is not None) == can_replay
    assert found[1][0] == "forward"
    if can_replay:
        assert found[0][1].replace("._orig_mod", "") == "blocks.0.fragile"


def loop_compiled_as_a_whole(guarded):
    torch._dynamo.reset()
    backend, engine = Backend(), make_engine(make_config(stage=2), Block, guarded)
    loss_of = torch.compile(lambda batch: mean_square(engine(batch)), backend=backend)
    compilations = []
    for step in range(1, 7):
        engine.backward(loss_of(poisoned_batch(engine, step, step == 3)))
        engine.step()
        compilations.append(backend.compilations)
    assert compilations[0] > 0
    return (compilations, outcome(engine)), guarded and origins(engine)


def test_engine_inside_a_compiled_function(one_rank):
    ((ours, found),), ((plain, _),) = (one_rank.run(loop_compiled_as_a_whole, on) for on in (True, False))
    assert (ours, found) == (plain, [("forward", "fragile", [2])])


class ReusesItsOutput(torch.autograd.Function):
    """As a CUDA graph does: each run returns the same memory, in forward and in backward."""

    memory = {}

    @staticmethod
    def forward(ctx, values):
        return (
            ReusesItsOutput.memory.setdefault(values.shape, torch.empty_like(values)).copy_(values).detach()
        )

    @staticmethod
    def backward(ctx, gradient):
        return ReusesItsOutput.memory.setdefault((gradient.shape, 1), torch.empty_like(gradient)).copy_(
            gradient
        )


def losses_in_reused_memory():
    engine = make_engine(make_config(stage=2, accumulation=2), Block)
    for number in (1, 2):
        output = ReusesItsOutput.apply(engine(poisoned_batch(engine, number, False)))
        loss = (
            (output * output.new_tensor([[1.0], [1.0], [1.0 if number == 2 else torch.inf], [1.0]]))
            .square()
            .mean()
        )
        engine.backward(ReusesItsOutput.apply(loss))
        engine.step()
    (incident,) = engine.ds_guard.incidents
    return incident.loss, incident.origin.micro_batch, origins(engine)


def test_kept_values_outlast_the_next_run_of_a_graph(one_rank):
    assert one_rank.run(losses_in_reused_memory) == [(torch.inf, 1, [("loss", None, [2])])]
