"""Unusual models and engines: each trains as without the guard, and skips one rank's fault cleanly."""

import contextlib
import copy
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import ds_guard
from benchmarks.planted_faults import clean_batch, tiny_llama
from tests.support.ranks import DEVICE, Ranks
from tests.support.training import (
    RELEASE,
    WIDTH,
    Net,
    assert_same_state,
    bad_gradient,
    captured_log,
    clears_gradients,
    is_finite,
    make_batch,
    make_config,
    make_engine,
    mean_square,
    same_on_all,
    train_step,
    training_state,
)
from tests.support.twins import Block, origins


class Odd(Net):
    """Has tied, frozen, unused and empty parameters."""

    def __init__(self, empty=True):
        super().__init__()
        self.again = nn.Linear(WIDTH, WIDTH)
        self.again.weight = self.middle.weight
        self.first.bias.requires_grad = False
        self.unused = nn.Linear(4, 4)
        self.empty = nn.Parameter(torch.zeros(0)) if empty else torch.zeros(0)

    def forward(self, x):
        return self.last(self.again(self.middle(self.first(x)).tanh())) + self.empty.sum()


class OddWithoutEmpty(Odd):
    def __init__(self):
        super().__init__(empty=False)


class Checkpointed(Net):
    reentrant = False

    def forward(self, x):
        return self.last(checkpoint(self.middle, self.first(x), use_reentrant=self.reentrant))


class Reentrant(Checkpointed):
    reentrant = True


class Normalized(Net):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH)
        self.register_buffer("average", torch.zeros(WIDTH))

    def forward(self, x):
        self.average = 0.9 * self.average + 0.1 * x.mean(0)
        return super().forward(self.norm(x))


class Sparse(Net):
    def __init__(self):
        super().__init__()
        self.middle = nn.EmbeddingBag(20, WIDTH, sparse=True)

    def forward(self, x):
        return self.last(self.middle((x.abs() * 5).long() % 20) * self.first(x))


def mixture_of_experts():
    from deepspeed.moe.layer import MoE

    class Mixture(Net):
        def __init__(self):
            super().__init__()
            self.experts = MoE(WIDTH, nn.Linear(WIDTH, WIDTH), num_experts=2, ep_size=2, use_rts=False)

        def forward(self, x):
            return self.last(self.middle(self.experts(self.first(x))[0]))

    return Mixture()


def skip_and_compare(config, model, fault=None):
    engines = [make_engine(config, model), make_engine(config, model, guarded=False)]
    guarded, reference = engines
    for seed in range(4):
        if seed == 2:
            before = training_state(guarded)
            train_step(guarded, 9, (fault or bad_gradient)(guarded))
            assert_same_state(before, training_state(guarded))
        for engine in engines:
            torch.manual_seed(seed)
            train_step(engine, seed)
    assert_same_state(training_state(guarded), training_state(reference))
    (incident,) = guarded.ds_guard.incidents
    return incident


def check_blames_middle(results):
    incident = same_on_all(results)
    assert (incident.action, incident.ranks) == ("skipped", [1])
    assert [tensor.name for tensor in incident.tensors] == ["middle.weight"]
    return incident


@pytest.mark.core
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@pytest.mark.parametrize("model", [OddWithoutEmpty, Checkpointed, Reentrant, Normalized])
def test_model_shapes(two_ranks, model, stage):
    incident = check_blames_middle(two_ranks.run(skip_and_compare, make_config("fp32", stage, 2), model))
    assert (incident.origin.phase, incident.origin.module) == ("backward", "middle")


@pytest.mark.parametrize("stage", [0, 2])
def test_empty_parameter(two_ranks, stage):
    check_blames_middle(two_ranks.run(skip_and_compare, make_config("fp32", stage), Odd))


@contextlib.contextmanager
def _poisoned_input(engine):
    def poison(_module, inputs):
        return (
            inputs[0].index_fill(0, torch.tensor(1, device=engine.device), math.nan)
            if dist.get_rank() == 1
            else inputs[0]
        )

    with engine.module.register_forward_pre_hook(poison):
        yield


def bad_batch(engine):
    return lambda: _poisoned_input(engine)


@pytest.mark.core
@pytest.mark.parametrize("stage", [0, 2, 3])
def test_buffers_that_a_bad_batch_poisoned_are_restored(two_ranks, stage):
    results = two_ranks.run(skip_and_compare, make_config("fp32", stage, 2), Normalized, bad_batch)
    assert same_on_all(results).samples == [1]


def bad_sparse_gradient(engine):
    factor = math.inf if dist.get_rank() == 1 else 1.0
    return lambda: engine.module.middle.weight.register_hook(lambda gradient: gradient * factor)


@pytest.mark.core
def test_sparse_gradients(two_ranks):
    config = make_config(gradient_clipping=0, optimizer={"type": "SGD", "params": {"lr": 0.01}})
    if RELEASE < (0, 19, 8):
        config["sparse_gradients"] = True
    incident = check_blames_middle(two_ranks.run(skip_and_compare, config, Sparse, bad_sparse_gradient))
    assert incident.tensors[0].inf > 0
    assert incident.origin.module == "middle"


@pytest.mark.parametrize("stage", [0, 2])
def test_mixture_of_experts(two_ranks, stage):
    incident = check_blames_middle(
        two_ranks.run(skip_and_compare, make_config("fp32", stage), mixture_of_experts)
    )
    assert incident.origin.module == "middle"


class Branching(Net):
    use_middle = True

    def forward(self, x):
        hidden = self.first(x)
        return self.last(self.middle(hidden) if self.use_middle else hidden)


def leave_the_bad_parameter_unused(config):
    engine = make_engine(config, Branching)
    train_step(engine, 0)
    train_step(engine, 1, bad_gradient(engine, ranks=(0, 1), fill=math.nan))
    engine.module.use_middle = False
    train_step(engine, 2)
    return engine.was_step_applied(), is_finite(training_state(engine))


@pytest.mark.core
@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize(("stage", "offload"), [(1, False), (2, False), (2, True), (3, False), (3, True)])
def test_no_nan_waits_in_reused_buffers(two_ranks, stage, offload, accumulation):
    config = make_config("fp32", stage, accumulation, offload)
    assert two_ranks.run(leave_the_bad_parameter_unused, config) == [(True, True)] * 2


def sums_all_micro_batches(config):
    engine = make_engine(config, guarded=False)
    scale = getattr(engine.optimizer, "loss_scale", 1) if engine.zero_optimization() else None
    with bad_gradient(engine, ranks=(0, 1), values=(1000.0,))():
        train_step(engine, 0)
    return scale is None or engine.get_global_grad_norm() * scale > 3500


def overflow_the_sum(config, largest):
    engine = make_engine(config)
    train_step(engine, 0)
    before = training_state(engine)
    with bad_gradient(engine, values=(largest,))():
        train_step(engine, 1)
    assert_same_state(before, training_state(engine))
    train_step(engine, 2)
    assert engine.was_step_applied()
    (incident,) = engine.ds_guard.incidents
    return incident


@pytest.mark.core
@pytest.mark.parametrize(("precision", "largest"), [("fp32", 3e38), ("bf16", 3e38), ("fp16-static", 6e4)])
@pytest.mark.parametrize(("stage", "offload"), [(0, False), (1, False), (2, False), (2, True), (3, False)])
def test_finite_gradients_whose_sum_overflows(two_ranks, stage, offload, precision, largest):
    config = make_config(precision, stage, 4, offload)
    if not two_ranks.run(sums_all_micro_batches, config)[0]:
        pytest.skip("this release drops micro-batches in this mode, so the sum stays finite")
    incident = same_on_all(two_ranks.run(overflow_the_sum, config, largest))
    assert (incident.kind, incident.action, incident.ranks) == ("gradient", "skipped", [1])
    assert (incident.origin.phase, incident.counts_from) == ("reduction", "reduced gradient")
    assert [(t.name, t.rank, t.nan + t.inf, t.numel) for t in incident.tensors] == [
        ("middle.weight", 1, 1, 64)
    ]


def huge_but_finite(stage):
    engine = make_engine(make_config("fp32", stage))
    with captured_log() as log:
        train_step(engine, 0, bad_gradient(engine, values=(1e30,)))
    return engine.was_step_applied(), engine.ds_guard.incidents, log


def test_overflowing_norm_is_reported_as_what_deepspeed_made_of_it(two_ranks):
    applied, incidents, log = two_ranks.run(huge_but_finite, 0)[1]
    assert (applied, incidents) == (True, [])
    assert "the gradient of middle.weight is running out of range" in log[0]

    applied, (incident,), _ = two_ranks.run(huge_but_finite, 2)[1]
    assert (applied, incident.action, incident.ranks, incident.consecutive) == (False, "skipped", [1], 1)


def skip_in_compiled_model():
    engine = make_engine(make_config("fp32", 2), Normalized)
    engine.compile(backend="eager", compile_kwargs={})
    train_step(engine, 0)
    before = training_state(engine)
    train_step(engine, 1, bad_gradient(engine))
    assert_same_state(before, training_state(engine))
    train_step(engine, 2)
    assert engine.was_step_applied()
    return engine.ds_guard.incidents[0]


def test_compiled_model(two_ranks):
    assert check_blames_middle(two_ranks.run(skip_in_compiled_model)).origin.module == "middle"


class Unholdable(tuple):
    def __new__(cls, first, second):
        return super().__new__(cls, (first, second))


class TakesAPair(Net):
    def forward(self, pair):
        return super().forward(pair[0] + pair[1])


def train_on_unholdable_inputs():
    engine = make_engine(make_config(), TakesAPair)
    batch = make_batch(engine, 0)
    with bad_gradient(engine)():
        engine.backward(mean_square(engine(Unholdable(batch, batch))))
        engine.step()
    return engine.ds_guard.incidents[0]


def test_inputs_that_cannot_be_held_only_cost_the_origin(two_ranks):
    assert "could not be held" in check_blames_middle(two_ranks.run(train_on_unholdable_inputs)).origin_reason


def unfreeze_later():
    engine = make_engine(make_config(), OddWithoutEmpty)
    train_step(engine, 0)
    engine.module.first.bias.requires_grad = True
    train_step(engine, 1, bad_gradient(engine, "first.bias"))
    return engine.ds_guard.incidents[0].tensors[0].name


def test_parameter_unfrozen_during_the_run(two_ranks):
    assert two_ranks.run(unfreeze_later) == ["first.bias"] * 2


def two_engines():
    engines = [make_engine(make_config("fp32", stage)) for stage in (2, 3)]
    with bad_gradient(engines[1])():
        losses = [mean_square(engine(make_batch(engine, 0))) for engine in engines]
        for engine, loss in zip(engines, losses, strict=True):
            engine.backward(loss)
        for engine in engines:
            engine.step()
    return [(engine.was_step_applied(), len(engine.ds_guard.incidents)) for engine in engines]


def test_two_engines_are_judged_apart(two_ranks):
    assert two_ranks.run(two_engines) == [[(True, 0), (False, 1)]] * 2


@pytest.fixture(scope="module")
def pipeline_ranks():
    """Model parallelism leaves global process groups behind, which would spoil other tests."""
    with contextlib.closing(Ranks(2)) as ranks:
        yield ranks


def make_pipeline(config, guarded):
    from deepspeed.pipe import PipelineModule

    def build():
        layers = [
            nn.Linear(WIDTH, WIDTH),
            nn.BatchNorm1d(WIDTH, affine=False),
            nn.Linear(WIDTH, WIDTH),
            nn.Linear(WIDTH, 2),
        ]
        return PipelineModule(
            layers, 2, loss_fn=lambda out, target: mean_square(out - target), partition_method="uniform"
        )

    return make_engine(config, build, guarded, max_consecutive=2)


def pipeline_step(engine, seed, bad=None):
    batches = [[make_batch(engine, seed + number), make_batch(engine, seed, (4, 2))] for number in range(2)]
    if bad is not None:
        batches[1][bad][0, 0] = math.nan
    engine.train_batch(iter(batches))


def skip_in_pipeline(config, bad):
    guarded, reference = make_pipeline(config, True), make_pipeline(config, False)
    for seed in range(4):
        if seed == 2:
            before = training_state(guarded)
            pipeline_step(guarded, 9, bad)
            assert_same_state(before, training_state(guarded))
        pipeline_step(guarded, seed)
        pipeline_step(reference, seed)
    if clears_gradients(guarded):
        assert_same_state(training_state(guarded), training_state(reference))
    pipeline_step(guarded, 9, bad)
    with pytest.raises(ds_guard.NonFiniteError, match="step 7 raised"):
        pipeline_step(guarded, 9, bad)
    return guarded.ds_guard.incidents[:2]


@pytest.mark.core
@pytest.mark.parametrize("bad", [0, 1], ids=["bad input", "bad label"])
@pytest.mark.parametrize(("precision", "stage"), [("fp32", 0), ("bf16", 0), ("fp32", 1), ("fp16-static", 1)])
def test_pipeline(pipeline_ranks, precision, stage, bad):
    incident, repeat = same_on_all(
        pipeline_ranks.run(skip_in_pipeline, make_config(precision, stage, 2), bad)
    )
    assert (incident.step, incident.action, incident.ranks) == (3, "skipped", [bad])
    assert math.isnan(incident.loss)
    assert incident.origin is None
    assert "pipeline" in incident.origin_reason
    origin = repeat.origin
    assert (origin.phase, origin.rank, origin.micro_batch) == (["input", "loss"][bad], bad, 2)
    assert repeat.samples == [0]


def fault_inside_a_stage(layer, phase):
    from deepspeed.pipe import PipelineModule

    def build():
        layers = [Block(phase) if place == layer else nn.Identity() for place in range(4)]
        layers[3 - layer] = Shifted()
        return PipelineModule(layers, 2, loss_fn=lambda out, _: mean_square(out), partition_method="uniform")

    engine = make_engine(make_config("fp32", 1, 2), build)
    for seed in range(2):
        batches = [[make_batch(engine, seed + number), torch.zeros(4)] for number in range(2)]
        batches[0][0][2, 0] = 100
        engine.train_batch(iter(batches))
    return origins(engine), engine.ds_guard.incidents[1].ranks


class Shifted(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def forward(self, x):
        return x + super().forward(x).tanh()


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("layer", [1, 2])
def test_pipeline_names_the_module_when_a_fault_repeats(pipeline_ranks, layer, phase):
    found = same_on_all(pipeline_ranks.run(fault_inside_a_stage, layer, phase))
    assert found == ([None, (phase, f"{layer}.fragile", [2])], [layer - 1])


def skip_in_tensor_parallel(stage):
    config = make_config("fp32", stage, tensor_parallel={"autotp_size": 2})
    engine = make_engine(config, tiny_llama)
    batch = {name: one.to(engine.device) for name, one in clean_batch(0, torch.float).items()}
    dist.broadcast(batch["input_ids"], 0)
    batch["labels"] = batch["input_ids"]
    states = []
    for ranks in ((), (1,), ()):
        with bad_gradient(engine, "model.layers.1.mlp.up_proj.weight", ranks)():
            engine.backward(engine(**copy.deepcopy(batch)).loss)
            engine.step()
        states.append(training_state(engine))
    assert_same_state(states[0], states[1])
    assert engine.was_step_applied()
    return engine.ds_guard.incidents


def test_tensor_parallel():
    with contextlib.closing(Ranks(2)) as ranks:
        for stage in (0, 2):
            (incident,) = same_on_all(ranks.run(skip_in_tensor_parallel, stage))
            assert (incident.ranks, incident.origin.module) == ([1], "model.layers.1.mlp.up_proj")


@torch.compiler.set_stance("force_eager")  # compiling Muon's kernel would take half a minute
def fault_under_muon(stage):
    with captured_log() as log:
        engine = make_engine(
            make_config("fp32", stage, optimizer={"type": "Muon", "params": {"lr": 0.01, "torch_adam": True}})
        )
    train_step(engine, 0)
    before = training_state(engine)
    try:
        train_step(engine, 1, bad_gradient(engine))
    except ds_guard.NonFiniteError as error:
        return log, str(error)
    assert_same_state(before, training_state(engine))
    return log, None


@pytest.mark.core
@pytest.mark.skipif(RELEASE < (0, 18), reason="DeepSpeed has no Muon yet")
def test_mode_that_cannot_be_skipped_says_so_and_raises(two_ranks):
    (log, error), (_, peer_error) = two_ranks.run(fault_under_muon, 2)
    assert error == peer_error
    if RELEASE >= (0, 20):
        assert error is None
    elif error or RELEASE < (0, 19):
        assert "cannot be skipped safely: Muon" in error
        assert any("a bad step will raise" in line for line in log)


class CountingAdam(torch.optim.AdamW):
    """Takes ZenFlow's extra argument, as DeepSpeed's CPU kernel does, which takes a minute to build."""

    def step(self, step_id):
        return super().step()


def fault_under_zenflow(precision, stage, policy):
    config = make_config(precision, stage, offload=True)
    config["zero_optimization"]["zenflow"] = {
        "topk_ratio": 0.5,
        "select_strategy": "step",
        "select_interval": 4,
        "update_interval": 2,
        "full_warm_up_rounds": 0,
        "overlap_step": False,
    }
    torch.manual_seed(0)  # from some starting weights, ZenFlow's own update is not finite in fp16
    model = Net()
    optimizer = CountingAdam(model.parameters())
    engine = ds_guard.initialize(
        model=model, optimizer=optimizer, config=config, guard={"on_nonfinite": policy}
    )[0]
    train_step(engine, 0)
    with contextlib.suppress(ds_guard.NonFiniteError):
        train_step(engine, 1, bad_gradient(engine, ranks=(0,), fill=math.inf), micro_batch=2)
    (incident,) = engine.ds_guard.incidents
    return incident.kind, incident.action


@pytest.mark.skipif(RELEASE < (0, 18, 2), reason="DeepSpeed has no ZenFlow under ZeRO-3 yet")
@pytest.mark.skipif(RELEASE < (0, 20) and DEVICE == "cpu", reason="this release's ZenFlow needs CUDA")
@pytest.mark.parametrize(
    ("precision", "policy", "outcome"),
    [
        ("fp32", "skip", ("gradient", "raised")),
        ("fp32", "warn", ("gradient", "applied")),
        ("fp16", "skip", ("overflow", "applied")),
    ],
)
def test_zenflow_never_reports_a_skip(one_rank, precision, policy, outcome):
    assert one_rank.run(fault_under_zenflow, precision, 3, policy) == [outcome]
