"""A healthy step changes nothing that the model is given."""

import collections
import dataclasses
import gc
import types
import weakref
from collections.abc import MutableMapping

import pytest
import torch
from torch import nn

from tests.support.training import WIDTH, captured_log, make_batch, make_config, make_engine, mean_square
from tests.support.twins import Block, origins, outcome, poisoned_batch, train


class Fields(MutableMapping):
    def __init__(self, **fields):
        self.fields = fields

    def __getitem__(self, key):
        return self.fields[key]

    def __setitem__(self, key, value):
        raise AssertionError("the guard wrote into the batch")

    __delitem__ = __setitem__

    def __iter__(self):
        return iter(self.fields)

    def __len__(self):
        return len(self.fields)


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    x: torch.Tensor


class Plain:
    def __init__(self, x):
        self.x, self.owner = x, self


class Attributes(dict):
    __getattr__ = dict.__getitem__


class Rows(list):
    def __init__(self, x):
        super().__init__([x])


def batch_encoding(x):
    from transformers import BatchEncoding

    return BatchEncoding({"x": x})


CLASSES = {
    "mapping": lambda x: Fields(x=x),
    "dataclass": Record,
    "object": Plain,
    "namespace": lambda x: types.SimpleNamespace(x=x),
    "named tuple": collections.namedtuple("Named", "x"),
    "dict subclass": lambda x: Attributes(x=x),
    "list subclass": Rows,
    "UserDict": lambda x: collections.UserDict(x=x),
    "defaultdict": lambda x: collections.defaultdict(list, x=x),
    "read-only": lambda x: types.MappingProxyType({"x": x}),
    "BatchEncoding": batch_encoding,
}


class Unpacking(Block):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(WIDTH, WIDTH)

    def forward(self, batch):
        x = batch[0] if isinstance(batch, list) else batch["x"] if hasattr(type(batch), "keys") else batch.x
        self.given = batch, x
        return super().forward(x)


def train_on(name, guarded):
    def loss_of(engine, rows):
        x = rows + engine.module.encoder(rows).tanh()
        batch = CLASSES[name](x)
        loss = mean_square(engine(batch))
        assert engine.module.given[0] is batch
        assert engine.module.given[1] is x
        return loss

    engine = train(make_engine(make_config(stage=2), Unpacking, guarded), 3, (2,), loss_of)
    return outcome(engine), guarded and origins(engine)


@pytest.mark.parametrize("name", CLASSES)
def test_a_batch_of_any_class_arrives_as_it_is_and_can_be_replayed(one_rank, name):
    ((ours, found),), ((plain, _),) = (one_rank.run(train_on, name, on) for on in (True, False))
    assert (ours, found) == (plain, [("forward", "fragile", [2])])


class Featured(Block):
    def forward(self, hidden_states, loss_mask, extra):
        self.given = hidden_states["x"], extra
        return super().forward(hidden_states["x"]) * loss_mask[:, None]


def features_in_a_mapping():
    engine = make_engine(make_config(), Featured)
    x, extra = make_batch(engine, 0, (WIDTH, 4)).t(), Fields(x=torch.ones(1))
    x[1, 1] = torch.nan
    features = Fields(x=x)
    engine.backward(
        mean_square(
            engine(hidden_states=features, loss_mask=torch.ones(4, device=engine.device), extra=extra)
        )
    )
    engine.step()
    seen, seen_extra = engine.module.given
    assert features["x"] is x
    assert (seen_extra is extra, seen.stride(), seen[1].tolist()) == (True, x.stride(), [0] * WIDTH)
    return [incident.action for incident in engine.ds_guard.incidents]


def test_only_features_and_their_masks_are_replaced(one_rank):
    assert one_rank.run(features_in_a_mapping) == [["masked"]]


def with_torchscript(guarded):
    def build():
        model = Block()
        model.first = nn.Sequential(model.first, torch.jit.script(nn.Sequential(nn.GELU(), nn.Tanh())))
        return model

    engine = train(make_engine(make_config("fp16", 2), build, guarded), 3, (2,))
    return outcome(engine), guarded and origins(engine)


def test_torchscript_submodules_under_fp16(one_rank):
    one_rank.run(with_torchscript, False)  # TorchScript's first runs in a process take other kernels
    ((ours, found),), ((plain, _),) = (one_rank.run(with_torchscript, on) for on in (True, False))
    assert (ours, found) == (plain, [("forward", "fragile", [2])])


def copies_alive_after_a_step():
    engine, copies = make_engine(make_config(), Block), []

    class Noting(torch.Tensor):
        def clone(self):
            copies.append(weakref.ref(copy := super().clone()))
            return copy

    loss = mean_square(engine(poisoned_batch(engine, 0, False).as_subclass(Noting)))
    engine.backward(loss)
    engine.step()
    train(engine, 8)  # the last few micro-batches are held for the test of divergence
    gc.collect()
    return [copy() is not None for copy in copies[:1]], loss.grad_fn is not None


def test_a_loop_that_keeps_its_losses_keeps_no_inputs(one_rank):
    assert one_rank.run(copies_alive_after_a_step) == [([False], True)]


def model_is_freed(run_dir, stage, is_destroyed):
    settings = {"on_divergence": "rollback", "quarantine": True, "run_dir": run_dir}
    engine = train(make_engine(make_config(stage=stage), Block, **settings), 3, (2,))
    weights = weakref.ref(engine.module.first.weight)
    if is_destroyed:
        engine.destroy()
    del engine
    gc.collect()
    return weights() is None


@pytest.mark.parametrize(("stage", "is_destroyed"), [(0, False), (0, True), (2, True), (3, True)])
def test_the_guard_keeps_no_finished_engine_alive(one_rank, tmp_path, stage, is_destroyed):
    assert one_rank.run(model_is_freed, tmp_path, stage, is_destroyed) == [True]


class Lazy(Fields):
    def __getitem__(self, key):
        assert key != "sample", "the guard computed an output that nobody asked for"
        return super().__getitem__(key)


class LazyOutputs(Block):
    def forward(self, x):
        return Lazy(loss=mean_square(super().forward(x)), sample=None)


def with_lazy_outputs():
    engine = make_engine(make_config("fp16", 2), LazyOutputs)
    return origins(train(engine, 2, (2,), lambda _, batch: engine(batch)["loss"]))


def test_a_mapping_of_outputs_is_not_asked_for_its_values(one_rank):
    assert one_rank.run(with_lazy_outputs) == [[("forward", "fragile", [2])]]


def traces_and_jacobian(guarded):
    from torch.fx.experimental.proxy_tensor import make_fx

    engine = make_engine(make_config(), guarded=guarded)
    batch = make_batch(engine, 0)
    with captured_log() as log:
        jacobian = torch.autograd.functional.jacobian(engine.module, batch, vectorize=True)
        graphs = (
            torch.jit.trace(engine.module, batch).inlined_graph.nodes(),
            make_fx(engine.module)(batch).graph.nodes,
        )
    return jacobian.tolist(), [len(list(nodes)) for nodes in graphs], log


def test_tracers_and_transforms_see_only_the_model(one_rank):
    assert one_rank.run(traces_and_jacobian, True) == one_rank.run(traces_and_jacobian, False)
