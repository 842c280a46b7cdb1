"""Trains a case by a plain loop, with its media and frozen parts. It shares no code with the tracer."""

from __future__ import annotations

import contextlib
import gc
import re
import shutil
from typing import Any

import deepspeed
import peft
import torch
import transformers

from benchmarks.fit_models.shapes import batch
from benchmarks.measured_memory import Measured
from benchmarks.metering import DTYPES, STEPS, Meter, join_fake_job
from ds_guard.fit.workload import Workload

_PROJECTOR = r"multi_modal_projector|merger|connector|embed_vision|image_newline|audio_tower\.proj"
_ENCODERS = r"visual\.|vision_tower|vision_model|audio_tower|^model\.encoder\."
_LIGER_SWITCHES = {"glu": ("swiglu", "geglu")}


def train(workload: Workload) -> Measured:
    join_fake_job(workload)
    meter = Meter(workload.device == "cuda")
    engine = _start(workload)
    meter.begin("training")
    _steps(engine, workload)
    meter.finish()
    return meter.result(engine)


def _steps(engine: Any, workload: Workload) -> None:
    media, dtype = workload.media, DTYPES[workload.precision]
    sizes = (workload.micro_batch, workload.sequence_length or 0, media.images, media.pixels or 0)
    for _ in range(STEPS):  # as Trainer, which fetches a step's batches at once and casts each for forward
        made = (
            batch(engine.module.config, *sizes, media.audio_seconds) for _ in range(workload.accumulation)
        )
        fetched = [{name: one.to(workload.device) for name, one in inputs.items()} for inputs in made]
        for inputs in fetched:
            engine.backward(engine(**{name: _cast(one, dtype) for name, one in inputs.items()}).loss)
            engine.step()
        del fetched, inputs


def _cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


def _start(workload: Workload) -> Any:
    config = dict(workload.config) | {"zero_allow_untested_optimizer": True}
    partitioning = transformers.integrations.HfDeepSpeedConfig(config) if workload.stage == 3 else None
    model = _load(workload)
    if workload.is_8bit:
        _quantize(model, workload.device)
    if workload.kernels:
        from liger_kernel.transformers.monkey_patch import _apply_liger_kernel_to_instance

        names = ("rms_norm", "layer_norm", "rope", "glu", "cross_entropy")
        switches = {
            key: name in workload.kernels for name in names for key in _LIGER_SWITCHES.get(name, [name])
        }
        _apply_liger_kernel_to_instance(model, fused_linear_cross_entropy=False, **switches)
    frozen = _freeze(model, workload)
    if workload.gradient_checkpointing:
        more = {"every_n_layers": workload.checkpoint_every, "offload": workload.offloads_checkpoints}
        is_usual = workload.checkpoint_every == 1 and not workload.offloads_checkpoints
        model.gradient_checkpointing_enable(
            {"use_reentrant": workload.is_reentrant}, **{} if is_usual else more
        )
    if workload.lora:
        model = _with_adapters(model, workload, frozen)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    for weight in trained if workload.loading.casts_trained_to_fp32 else ():
        weight.data = weight.data.float()
    optimizer = torch.optim.AdamW(trained, lr=1e-6, fused=True)
    engine = deepspeed.initialize(model=model.train(), optimizer=optimizer, config=config)[0]
    del partitioning
    return engine


def _load(workload: Workload) -> Any:
    config = transformers.AutoConfig.from_pretrained(workload.model)
    config.use_cache = config.get_text_config(decoder=True).use_cache = False
    options = {"dtype": DTYPES[workload.loading.dtype or workload.precision]}
    options |= {"attn_implementation": workload.attention} if workload.attention else {}  # type: ignore[dict-item]
    if config.architectures:
        kind = getattr(transformers, config.architectures[0])
    else:
        kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    is_on_gpu = workload.device == "cuda" and workload.loading.is_on_gpu and workload.stage < 3
    with torch.device("cuda") if is_on_gpu else contextlib.nullcontext():
        model = kind._from_config(config, **options)
    if not is_on_gpu:
        return model
    # Through a checkpoint, since loading one lays the weights out in its own way.
    model.save_pretrained(saved := f"{workload.model}/saved")
    del model
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    model = kind.from_pretrained(saved, device_map={"": 0}, **options)
    shutil.rmtree(saved)
    return model


def _quantize(model: Any, device: str) -> None:
    from bitsandbytes.nn import Linear8bitLt

    for name, module in list(model.named_modules()):
        if type(module) is torch.nn.Linear and module is not model.get_output_embeddings():
            layer = Linear8bitLt(module.in_features, module.out_features, False, has_fp16_weights=False)
            model.set_submodule(name, layer.to(device))
    model.is_loaded_in_8bit = True


def _freeze(model: Any, workload: Workload) -> set[str]:
    """Returns the names of the frozen parameters."""
    frozen, names = workload.frozen, set()
    layers = getattr(model.config, "num_hidden_layers", 0)
    for name, weight in model.named_parameters(remove_duplicate=False):
        part = "encoders" if re.search(_ENCODERS, name) else "language"
        part = "projector" if re.search(_PROJECTOR, name) else part
        number = re.search(r"layers\.(\d+)\.", name)
        is_left_out = frozen.trained_layers and (
            not number or int(number[1]) < layers - frozen.trained_layers
        )
        if part in frozen.parts or is_left_out or any(re.search(one, name) for one in frozen.patterns):
            weight.requires_grad_(False)
            names.add(name)
    return names


def _with_adapters(model: Any, workload: Workload, frozen: set[str]) -> Any:
    lora = workload.lora
    assert lora is not None and lora.targets is not None
    targets = []
    for name, module in model.named_modules():
        if not isinstance(module, torch.nn.Linear) or f"{name}.weight" in frozen:
            continue
        if lora.pattern:
            is_target = bool(re.fullmatch(lora.pattern, name))
        elif lora.targets == ("all-linear",):
            is_target = module is not model.get_output_embeddings()
        else:
            is_target = name.rpartition(".")[2] in lora.targets
        targets += [name] * is_target
    options: dict[str, Any] = {"r": lora.rank, "lora_dropout": lora.dropout, "use_dora": lora.is_dora}
    return peft.get_peft_model(model, peft.LoraConfig(target_modules="|".join(targets), **options))
