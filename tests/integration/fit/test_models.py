"""The traced model: its encoders, what is trained, how it is loaded, and its kernels."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from benchmarks.fit_models.cases import TRAINING, case, random_case, workload_of
from benchmarks.fit_models.shapes import Stack, language_model, with_encoder
from benchmarks.measured_memory import measure
from ds_guard.errors import UsageError
from ds_guard.fit.preparation import Frozen, Loading, Media
from ds_guard.fit.step import Step
from ds_guard.fit.tracing import autocast
from ds_guard.fit.workload import Lora

pytestmark = pytest.mark.long
HIDDEN, INNER, LAYERS, LENGTH, VOCABULARY = 512, 2048, 4, 2048, 1024
TEXT, ENCODER = Stack(HIDDEN, INNER, LAYERS, 4, 4, VOCABULARY), Stack(256, 1024, 3, 4, image=224)
STATES = 2 * LENGTH * HIDDEN
"""The bytes of one layer's input."""
LAYER = 4 * HIDDEN**2 + 3 * HIDDEN * INNER + 2 * HIDDEN
"""Its parameters."""


@pytest.fixture
def trace(estimator, tmp_path):
    def traced(model, length=LENGTH, ds=None, **fields):
        workload = workload_of(case("model", model, 2, 4, 1, length, ds), tmp_path)
        return estimator.estimate(replace(workload, **fields))

    return traced


def kept(estimate):
    return estimate.phases["forward"].parts["activations"]


@pytest.mark.parametrize(
    "seeds",
    [
        (2001, 2013, 2017),
        pytest.param(
            (2000, 2002, 2003, 2004, 2005, 2009, 2011, 2016, 2018, 2019, 2020), marks=pytest.mark.extended
        ),
    ],
    ids=str,
)
def test_the_peaks_are_within_five_percent_of_real_training(seeds, estimator, tmp_path):
    workloads = [workload_of(random_case(seed), tmp_path) for seed in seeds]
    for one, real in zip(workloads, measure(workloads, TRAINING), strict=True):
        estimate, start_up = estimator.estimate(one), real.sections["start-up"]["allocated"]
        assert not estimate.model.omissions
        assert estimate.peak.size == pytest.approx(real.peak, rel=0.05), one
        assert estimate.phases["start-up"].size == pytest.approx(start_up, rel=0.05), one


@pytest.mark.extended
def test_eight_bits_are_within_five_percent_of_bitsandbytes(estimator, tmp_path):
    model = language_model("llama", Stack(256, 768, 4, 4, 2, 1024))
    fields = {"device": "cpu", "is_8bit": True, "lora": {"rank": 8}, "gradient_checkpointing": True}
    # Only on a CPU does bitsandbytes unpack a weight in fp32. With one row, that would be the peak.
    workload = workload_of(case("eight", model, 2, 2, 4, 256, **fields), tmp_path)
    (real,) = measure([workload], TRAINING)
    assert estimator.estimate(workload).peak.size == pytest.approx(real.peak, rel=0.05)


@pytest.mark.parametrize(("field", "size"), [("is_4bit", 0.5 + 4 / 64), ("is_8bit", 1)])
def test_quantised_weights_are_smaller_and_count_in_full(trace, field, size):
    model = language_model("llama", TEXT)
    whole, small = trace(model, lora=Lora(1)), trace(model, lora=Lora(1), **{field: True})
    assert small.model.parameters == whole.model.parameters
    assert whole.between_steps - small.between_steps == pytest.approx((2 - size) * LAYERS * LAYER, rel=0.02)


def test_double_quantisation_saves_three_bytes_of_each_scale(trace):
    model, job = language_model("llama", TEXT), {"lora": Lora(1), "is_4bit": True}
    single, double = trace(model, **job), trace(model, loading=Loading(quantizes_scales=True), **job)
    assert single.between_steps - double.between_steps == pytest.approx(3 / 64 * LAYERS * LAYER, rel=0.02)


def test_images_shrink_to_what_a_row_holds(trace):
    model = with_encoder("qwen2_vl", TEXT, ENCODER)
    assert trace(model, media=Media(1, 448**2)).model.assumed == ()
    (assumed,) = trace(model, 256, media=Media(2, 4096**2)).model.assumed
    assert assumed == "2 images of 121 tokens, as a row holds no more"
    fixed = with_encoder("llava", TEXT, ENCODER)
    assert trace(fixed, 600, media=Media(8)).model.assumed == (
        "2 images of 256 tokens, as a row holds no more",
    )


def test_an_encoder_that_cannot_be_run_is_named(trace):
    model = with_encoder("gemma3", TEXT, ENCODER) | {"mm_tokens_per_image": 4096}
    assert trace(model).model.omissions == ()
    (omission,) = trace(model, media=Media(1)).model.omissions
    assert omission.needs_more and "image encoder" in omission.what


def test_media_and_frozen_parts_leave_a_text_model_alone(trace):
    model = language_model("llama", TEXT)
    given = trace(model, media=Media(2, 10**6, 30), frozen=Frozen(("encoders", "projector", "language")))
    assert given == trace(model)


def test_the_three_parts_make_up_the_model_and_frozen_ones_get_no_adapters(trace):
    model, parts = with_encoder("qwen2_vl", TEXT, ENCODER), {"encoders", "projector", "language"}
    facts = {part: trace(model, frozen=Frozen(tuple(parts - {part})), media=Media(1)).model for part in parts}
    assert sum(one.trainable for one in facts.values()) == facts["language"].parameters
    assert facts["projector"].trainable == 2 * 256 + 1025 * (1024 + HIDDEN)  # a norm and two layers
    adapted = trace(model, frozen=Frozen(("encoders", "projector")), lora=Lora(1)).model
    assert adapted.trainable == LAYERS * (8 * HIDDEN + 3 * (HIDDEN + INNER))
    with pytest.raises(UsageError, match="every parameter"):
        trace(model, frozen=Frozen(tuple(parts)))
    with pytest.raises(UsageError, match="no image or audio"):
        trace(model, frozen=Frozen(("language",)))


@pytest.mark.parametrize(
    ("frozen", "trainable"),
    [
        (Frozen(trained_layers=-2, trained_patterns=("lm_head",)), 2 * LAYER + HIDDEN * VOCABULARY),
        (Frozen(share=1.0, also_trained=(r"layers\.1\.",)), LAYER),
    ],
)
def test_what_is_left_to_train(trace, frozen, trainable):
    assert trace(language_model("llama", TEXT), frozen=frozen).model.trainable == trainable


@pytest.mark.parametrize(("pattern", "cause"), [("moe", "no parameter"), ("(", "no regular expression")])
def test_a_pattern_that_cannot_work_is_refused(trace, pattern, cause):
    with pytest.raises(UsageError, match=cause):
        trace(language_model("llama", TEXT), frozen=Frozen(trained_patterns=(pattern,)))


def test_one_pattern_of_several_that_matches_nothing_is_named(trace):
    frozen = Frozen(trained_patterns=("lm_head", "block_sparse_moe"))
    (omission,) = trace(language_model("llama", TEXT), frozen=frozen).model.omissions
    assert omission.needs_more and "block_sparse_moe" in omission.what


def test_a_list_of_linear_modules_leaves_fused_experts_out(trace):
    model = language_model("mixtral", TEXT, num_local_experts=4)
    assert trace(model, lora=Lora(1, lists_linear_modules=True)).model.trainable == LAYERS * 8 * HIDDEN


def test_offloaded_checkpoints_wait_in_pinned_memory(trace):
    model, fields = language_model("llama", TEXT), {"gradient_checkpointing": True, "is_reentrant": True}
    held, moved = trace(model, **fields), trace(model, offloads_checkpoints=True, **fields)
    assert moved.pinned == LAYERS * STATES and held.pinned == 0
    assert held.phases["forward"].size - moved.phases["forward"].size >= (LAYERS - 2) * STATES


def test_what_a_frozen_encoder_keeps_depends_on_who_checkpoints(trace):
    model = with_encoder("llava", TEXT._replace(layers=1), ENCODER._replace(layers=12))
    fields = {"gradient_checkpointing": True, "media": Media(7), "frozen": Frozen(("encoders",))}
    sizes = {
        who: trace(model, checkpointed=who, lora=Lora(1), **fields).peak.size
        for who in ("language", "all", "trained")
    }
    # PEFT makes the encoder's embeddings need gradients, so its layers keep all that is not checkpointed.
    assert sizes["language"] < sizes["all"] < sizes["trained"]


def test_a_model_that_is_loaded_to_the_gpu_is_cast_there(trace):
    model = language_model("llama", TEXT._replace(layers=16))
    estimate = trace(model, loading=Loading(is_on_gpu=True, casts_trained_to_fp32=True))
    assert estimate.phases["start-up"].size >= 4 * estimate.model.parameters > 20 * estimate.host.size


def test_ligers_kernels_keep_less_on_the_models_that_it_patches(trace):
    model = language_model("llama", TEXT)
    plain = kept(trace(model))
    saved = {name: plain - kept(trace(model, kernels=frozenset([name]))) for name in ("glu", "rms_norm")}
    assert saved["glu"] == LAYERS * 2 * LENGTH * INNER  # the activation's output
    # Its input in bf16, for a copy in fp32 and the normalised states.
    assert saved["rms_norm"] == pytest.approx((2 * LAYERS + 1) * 2 * STATES, rel=0.1)
    other = language_model("cohere", TEXT)
    assert trace(other, kernels=frozenset(["glu", "rope", "cross_entropy"])) == trace(other)


def test_ligers_cross_entropy_writes_over_the_logits(trace):
    model = language_model("llama", TEXT._replace(vocabulary=100_000))
    fused = trace(model, kernels=frozenset(["cross_entropy", "rope", "layer_norm"]))
    assert fused.most_logits == pytest.approx((2 + 4) * LENGTH * 100_000, rel=0.01)


def test_ligers_experts_keep_less(trace):
    model = language_model("mixtral", TEXT, num_local_experts=4)
    assert kept(trace(model, kernels=frozenset(["glu"]))) < 0.7 * kept(trace(model))


def test_the_fused_delta_rule_keeps_less_than_torchs(trace):
    model = with_encoder("qwen3_5", TEXT, ENCODER)
    plain, fused = trace(model, 256), trace(model, 256, kernels=frozenset(["linear_attention"]))
    assert plain.model.has_linear_attention and not plain.model.omissions
    assert kept(fused) < 0.8 * kept(plain)


def test_quantised_jamba_is_traced_with_its_fused_scan(trace):
    model = language_model("jamba", TEXT, num_experts=1, num_experts_per_tok=1)
    estimate = trace(model, is_4bit=True, lora=Lora(1, lists_linear_modules=True))
    assert (estimate.model.assumed, estimate.model.omissions) == (("mamba-ssm is installed",), ())
    assert kept(estimate) < LAYERS * 100 * STATES  # torch's scan keeps 64 for each of its tensors


def test_a_model_without_a_class_for_scores_gets_a_head(trace):
    model = with_encoder("qwen2_vl", TEXT._replace(is_tied=True), ENCODER)
    scoring = trace(model, step=Step("reward"), media=Media(1))
    assert scoring.model.parameters == trace(model).model.parameters + HIDDEN


def test_autocast_on_a_gpu_computes_softmax_and_norms_in_fp32(estimator, tmp_path):
    (tmp_path / "own.py").write_text(
        "import torch\n"
        "def model():\n"
        "    layers = torch.nn.Linear(64, 64), torch.nn.Softmax(-1), torch.nn.Linear(64, 64)\n"
        "    return torch.nn.Sequential(*layers, torch.nn.LayerNorm(64)), torch.randn(1, 2**16, 64)\n"
    )
    plain = replace(workload_of(case("own", {}, 2, 4, 1, None), tmp_path), model=f"{tmp_path}/own.py:model")
    cast = replace(plain, config=plain.config | {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}})
    # Softmax's result stays in fp32 beside its copy, and the norm's input is wider. Its result needs no cast.
    more = (4 + 2 - 2) * 2**22
    assert kept(estimator.estimate(cast)) - kept(estimator.estimate(plain)) == pytest.approx(more, rel=0.05)


def test_the_cast_rules_are_those_of_torchs_header():
    header = Path(torch.__file__).with_name("include").joinpath("ATen/autocast_mode.h").read_text()

    def listed(macro):
        return set(re.findall(r"_\((\w+)", re.search(rf"#define {macro}\(_\)(.*?)\n\n", header, re.S)[1]))

    assert listed("AT_FORALL_LOWER_PRECISION_FP") >= autocast.TO_HALF
    assert listed("AT_FORALL_FP32") >= autocast.TO_FP32
    assert listed("AT_FORALL_FP32_SET_OPT_DTYPE") >= autocast.RESULT_IN_FP32
