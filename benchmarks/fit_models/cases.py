"""The set-ups. Each is plain JSON: a model's config, DeepSpeed's, and the fields of a `Workload`."""

from __future__ import annotations

import json
import random
from pathlib import Path
from typing import Any

from benchmarks.fit_models.shapes import KINDS, Stack, language_model, with_encoder
from ds_guard.fit.preparation import Frozen, Loading, Media
from ds_guard.fit.workload import Lora, Workload

Case = dict[str, Any]
TRAINING = "benchmarks.fit_models.training"
"""The module that trains these."""
_AUTOCAST = {"torch_autocast": {"enabled": True, "dtype": "torch.bfloat16"}}
_BF16_STATES = {"enabled": True, "bf16_master_weights_and_grads": True, "bf16_optimizer_states": True}
_LIGER = ["rms_norm", "layer_norm", "rope", "glu"]
_GROUPS = {"lora": Lora, "frozen": Frozen, "loading": Loading, "media": Media}


def workload_of(case: Case, folder: Path) -> Workload:
    model = folder / case["name"]
    model.mkdir(parents=True, exist_ok=True)
    (model / "config.json").write_text(json.dumps(case["model"]))
    fields = dict(case["workload"])
    for name, group in _GROUPS.items():
        if fields.get(name) is not None:
            given = {key: tuple(one) if isinstance(one, list) else one for key, one in fields[name].items()}
            fields[name] = group(**given)
    fields["kernels"] = frozenset(fields.get("kernels", ()))
    return Workload(str(model), ranks_per_node=min(fields["world_size"], 8), **fields)


def case(
    name: str, model: Any, stage: int, ranks: int, rows: int, length: int, ds: Any = None, **fields: Any
) -> Case:
    config = {"train_micro_batch_size_per_gpu": rows, "gradient_accumulation_steps": 2}
    config |= {"gradient_clipping": 1.0, "bf16": {"enabled": True}}  # type: ignore[dict-item]
    bucket = 10**5 if fields.get("device") == "cpu" else 2 * 10**8
    zero = {"zero_optimization": {"stage": stage, "reduce_bucket_size": bucket}}
    sizes = {"config": config | zero | (ds or {}), "world_size": ranks, "sequence_length": length}
    return {"name": name, "model": model, "workload": sizes | fields}


def random_case(seed: int) -> Case:
    """A small one for the CPU. The kind of model follows the seed, so that a run of seeds covers all."""
    pick = random.Random(seed).choice
    kinds = (*KINDS, "llama", "qwen3", "phi3", "gemma2")
    kind, hidden, width = kinds[seed % len(kinds)], pick([128, 256]), pick([128, 256])
    text = Stack(hidden, 3 * hidden, pick([2, 4]), hidden // 64, 2, pick([1024, 2048]), pick([True, False]))
    encoder = Stack(width, 4 * width, pick([2, 3]), 2, image=pick([112, 224]))
    fields: dict[str, Any] = {"device": "cpu", "attention": "eager" if kind == "gemma2" else "sdpa"}
    if kind in KINDS:
        tiled = ("llava_next", "idefics3", "smolvlm", "mllama")
        model = with_encoder(kind, text, encoder._replace(image=112) if kind in tiled else encoder)
        fields["media"] = {"images": 1, "pixels": 224**2, "audio_seconds": pick([2, 5])}
        parts = pick([[], ["encoders"], ["encoders", "projector"], ["language"]])
        fields["frozen"] = {"parts": parts}
    else:
        model, parts = language_model(kind, text), []
        fields["frozen"] = pick([{}, {"patterns": [r"embed_tokens|layers\.0\."]}, {"trained_layers": 1}])
    if not fields["frozen"].get("trained_layers") and parts != ["language"]:
        named = {"targets": ["q_proj", "down_proj", "fc2"], "dropout": 0.1}
        adapters = pick(
            [None, None, {}, named, {"is_dora": True}, {"pattern": r".*layers\.1\..*\.(._proj|fc1)"}]
        )
        if kind == "gemma4" and adapters and not parts:
            adapters = {}  # PEFT refuses the modules of its encoder that have these names
        fields["lora"] = None if adapters is None else {"rank": 16} | adapters
    fields |= {"gradient_checkpointing": pick([True, True, False]), "is_reentrant": pick([True, False])}
    fields["checkpoint_every"] = pick([1, 1, 2])
    stage = pick([0, 1, 2, 2, 3, 3])
    ds = pick([{}, {}, _AUTOCAST, _AUTOCAST | {"bf16": {"enabled": False}}])
    if stage < 3:
        fields["loading"] = pick([{}, {"dtype": "fp32"}, {"casts_trained_to_fp32": True}])
    return case(f"{seed}-{kind}", model, stage, pick([1, 2, 8]), pick([1, 2]), 400, ds, **fields)


def gpu_cases() -> list[Case]:
    """Shaped as public models of 0.5 to 8 billion parameters. `gib` is the room that a case is given."""
    half = Stack(896, 4864, 24, 14, 2, 151936, True)
    small = Stack(1536, 8960, 28, 12, 2, 151936, True)
    two = Stack(2048, 6144, 28, 16, 8, 151936, True)
    three = Stack(2048, 11008, 36, 16, 2, 151936, True)
    qwen, llama = language_model("qwen2", small), language_model("llama", Stack(2048, 8192, 16, 32, 8, 32000))
    qwen3, eight = (
        language_model("qwen3", two),
        language_model("llama", Stack(4096, 14336, 32, 32, 8, 128256)),
    )
    gemma = language_model("gemma2", Stack(2304, 9216, 26, 8, 4, 32000, True), head_dim=256)
    phi = language_model("phi3", Stack(3072, 8192, 16, 32, 32, 32064))
    experts = {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 768}
    moe = language_model("qwen3_moe", Stack(2048, 6144, 8, 16, 4, 32000), **experts)
    qwen2_vl = with_encoder("qwen2_vl", small, Stack(1280, 5120, 32, 16))
    qwen2_5_vl = with_encoder("qwen2_5_vl", three, Stack(1280, 3420, 32, 16))
    qwen3_vl = with_encoder("qwen3_vl", two, Stack(1024, 4096, 24, 16))
    qwen3_5 = with_encoder("qwen3_5", Stack(1024, 3584, 24, 8, 2, 248320, True), Stack(768, 3072, 12, 12))
    llava = with_encoder("llava", Stack(4096, 11008, 32, 32, 32, 32064), Stack(1024, 4096, 24, 16, image=336))
    internvl = with_encoder("internvl", half, Stack(1024, 4096, 24, 16, image=448))
    siglip = Stack(1152, 4304, 27, 16, image=896)
    gemma3 = with_encoder("gemma3", Stack(2560, 10240, 34, 10, 5, 262208, True), siglip)
    smolvlm = with_encoder("smolvlm", Stack(960, 2560, 32, 15, 5, 49280), Stack(768, 3072, 12, 12, image=448))
    audio = Stack(1280, 5120, 32, 20)
    whisper = with_encoder("whisper", Stack(1280, 5120, 32, 20, vocabulary=51866), audio)
    qwen2_audio = with_encoder("qwen2_audio", small, audio)

    kept: dict[str, Any] = {"gradient_checkpointing": True}
    reentrant: dict[str, Any] = kept | {"is_reentrant": True}
    image: dict[str, Any] = {"media": {"images": 1, "pixels": 896**2}}
    lora: dict[str, Any] = {"lora": {"rank": 16}}
    frozen: dict[str, Any] = {"frozen": {"parts": ["encoders", "projector"]}}
    upcast = {"is_on_gpu": True, "casts_trained_to_fp32": True}
    fp32 = _AUTOCAST | {"bf16": {"enabled": False}}
    sized = [
        (13, case("liger", llama, 2, 8, 2, 2048, kernels=_LIGER)),
        (14, case("liger-cross-entropy", qwen, 3, 8, 1, 4096, kernels=[*_LIGER, "cross_entropy"], **kept)),
        (14, case("liger-qwen3-lora", qwen3, 2, 4, 1, 2048, kernels=_LIGER, **lora)),
        (24, case("liger-gemma2", gemma, 3, 8, 1, 2048, kernels=_LIGER)),
        (16, case("liger-phi3", phi, 3, 8, 1, 2048, kernels=_LIGER)),
        (12, case("liger-experts", moe, 2, 8, 1, 4096, kernels=_LIGER)),
        (19, case("liger-8b", eight, 3, 16, 1, 4096, kernels=[*_LIGER, "cross_entropy"], **reentrant)),
        (18, case("autocast-fp32", llama, 2, 8, 1, 2048, fp32)),
        (20, case("autocast-bf16-states", qwen, 3, 4, 1, 2048, _AUTOCAST | {"bf16": _BF16_STATES})),
        (11, case("upcast", qwen, 2, 32, 1, 256, loading=upcast, **reentrant)),
        (10, case("from-host", llama, 2, 8, 1, 1024, loading={"dtype": "fp32"})),
        (9, case("last-layers", qwen, 2, 4, 1, 1024, frozen={"trained_layers": 4})),
        (9, case("offloaded", llama, 2, 8, 4, 2048, offloads_checkpoints=True, **lora, **kept)),
        (9, case("dora", llama, 2, 2, 1, 1024, lora={"rank": 16, "is_dora": True, "dropout": 0.05})),
        (29, case("qwen2-vl", qwen2_vl, 3, 8, 1, 2048, **image)),
        (15, case("qwen2.5-vl-lora", qwen2_5_vl, 2, 4, 1, 2048, **image, **lora, **frozen, **reentrant)),
        (20, case("qwen2.5-vl-liger", qwen2_5_vl, 3, 8, 1, 2048, kernels=_LIGER, **image, **kept)),
        (17, case("qwen3-vl", qwen3_vl, 2, 8, 2, 1536, **image, **frozen, **kept)),
        (12, case("qwen3.5", qwen3_5, 2, 8, 1, 2048, **image, **kept)),
        (12, case("llava-7b-lora", llava, 3, 8, 2, 2048, **image, **lora, **frozen, **kept)),
        (18, case("internvl", internvl, 1, 8, 1, 2048, **image)),
        (19, case("gemma3-lora", gemma3, 2, 8, 1, 2048, **image, **lora, **kept)),
        (14, case("smolvlm", smolvlm, 2, 4, 1, 2048, **image)),
        (14, case("whisper", whisper, 2, 8, 2, 256)),
        (15, case("qwen2-audio", qwen2_audio, 3, 8, 2, 1024, media={"audio_seconds": 20}, **kept)),
    ]
    for _, one in sized:
        one["workload"].setdefault("loading", {"is_on_gpu": True})
    return [one | {"gib": gib} for gib, one in sized]
