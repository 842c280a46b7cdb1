"""axolotl 0.19."""

from __future__ import annotations

import re
from dataclasses import replace

from ds_guard.config.values import as_bool
from ds_guard.errors import UsageError
from ds_guard.fit.estimate import Omission
from ds_guard.fit.frameworks import trainer
from ds_guard.fit.frameworks.options import Options
from ds_guard.fit.frameworks.training import Batch, Checkpointing, Training
from ds_guard.fit.preparation import Frozen, Kernel, Loading
from ds_guard.fit.step import Companion, Generation, Loss, Step
from ds_guard.fit.workload import Attention, Lora, SequenceParallel

_SAVERS = {
    "tiled_mlp": "tiled MLPs",
    "layer_offloading": "layer offload",
    "quantize_moe_experts": "quantised experts",
    "chunked_cross_entropy": "a chunked loss",
    "torch_compile": "torch.compile",
}
_LIGER: dict[str, Kernel] = {
    "liger_rope": "rope",
    "liger_rms_norm": "rms_norm",
    "liger_layer_norm": "layer_norm",
    "liger_glu_activation": "glu",
    "liger_swiglu": "glu",
    "liger_cross_entropy": "cross_entropy",
}
_ATTENTIONS = {
    **dict.fromkeys(("flash_attention", "flex_attention", "xformers_attention", "sage_attention"), "flash"),
    "sdp_attention": "sdpa",
    "eager_attention": "eager",
}
_LORA_KERNELS = ("lora_mlp_kernel", "lora_qkv_kernel", "lora_o_kernel", "lora_embedding_kernel")
DEFAULTS = {
    **dict.fromkeys((*_SAVERS, *_LIGER, *_ATTENTIONS, *_LORA_KERNELS)),
    "layer_offloading": False,
    "quantize_moe_experts": False,
    "plugins": None,
    "cut_cross_entropy": True,
    "liger_fused_linear_cross_entropy": None,
    "use_ray": False,
    "ray_num_workers": 1,
    "micro_batch_size": 1,
    "gradient_accumulation_steps": 1,
    "sequence_len": 512,
    "sample_packing": None,
    "context_parallel_size": None,
    "heads_k_stride": None,
    "ring_attn_func": None,
    "bf16": "auto",
    "optimizer": "adamw_torch_fused",
    "attn_implementation": None,
    "trust_remote_code": None,
    "gradient_checkpointing": False,
    "gradient_checkpointing_kwargs": None,
    "activation_offloading": False,
    "adapter": None,
    "load_in_4bit": False,
    "load_in_8bit": False,
    "model_quantization_config_kwargs": None,
    "bnb_config_kwargs": None,
    "lora_r": None,
    "lora_dropout": 0.0,
    "lora_target_linear": None,
    "lora_target_modules": None,
    "lora_target_parameters": None,
    "lora_modules_to_save": None,
    "peft_use_dora": None,
    "unfrozen_parameters": None,
    "freeze_mm_modules": None,
    "image_size": None,
    "rl": None,
    "reward_model": None,
    "process_reward_model": None,
    "precompute_ref_log_probs": None,
    "dpo_use_liger_kernel": None,
    "trl.beta": None,
    "trl.sync_ref_model": False,
    "trl.max_completion_length": None,
    "trl.generation_batch_size": None,
    "trl.use_liger_loss": None,
    "trl.use_vllm": False,
    "trl.vllm_mode": None,
    "trl.vllm_enable_sleep_mode": None,
    "vllm.gpu_memory_utilization": 0.9,
}
SPELLINGS = {
    "dpo_use_liger_kernel": ("dpo_use_liger_loss",),
    "context_parallel_size": ("sequence_parallel_degree",),
}
FUSED_LOSS = "liger_fused_linear_cross_entropy"
_PLUGINS = {
    "KernelsPlugin": "fused kernels for experts",
    "SpectrumPlugin": "the layers that Spectrum freezes",
}


def describe(options: Options) -> Training:
    plugins = _plugins(options)
    step, has_adapter = _step(options, plugins), bool(options.text("adapter"))
    kernels = {kernel for name, kernel in _LIGER.items() if "LigerPlugin" in plugins and options.switch(name)}
    if has_adapter and _fuses_lora_mlp(options):
        kernels.add("glu")  # like Liger's, it keeps the two inputs of the gate and not their product
    bits = trainer.bits(options)
    sides = [int(side) for side in options.names("image_size") if side.isdecimal()]
    return Training(
        world_size=options.count("ray_num_workers") if options.switch("use_ray") else None,
        batch=Batch(
            options.count("micro_batch_size"),
            options.count("gradient_accumulation_steps"),
            sampled_rows=options.count("trl.generation_batch_size"),
        ),
        length=None if step.generation else options.count("sequence_len"),  # prompts are not cut
        sequence_parallel=_sequence_parallel(options),
        precision="bf16" if options.value("bf16", str) == "auto" else None,
        checkpointing=_checkpointing(options),
        lora=_lora(options) if has_adapter else None,
        bits=bits,
        attention=_attention(options),
        optimizer=options.text("optimizer"),
        step=step,
        loading=Loading(
            is_on_gpu=True,
            dequantizes=bool(options.mapping("model_quantization_config_kwargs").get("dequantize")),
            quantizes_scales=bool(
                options.mapping("bnb_config_kwargs").get("bnb_4bit_use_double_quant", True)
            ),
        ),
        frozen=Frozen(
            ("encoders", "projector") if options.switch("freeze_mm_modules") else (),
            trained_patterns=tuple(map(_as_axolotl_reads, options.patterns("unfrozen_parameters"))) or None,
        ),
        pixels=sides[0] * sides[-1] if sides else None,
        kernels=frozenset(kernels),
        expands_segments=options.job.launch.launcher == "axolotl"
        and options.variable("PYTORCH_ALLOC_CONF") is None,
        omissions=trainer.savers(options, _SAVERS)
        + trainer.synced_reference(options, "trl.sync_ref_model")
        + [Omission(what, needs_more=False) for name, what in _PLUGINS.items() if name in plugins],
    )


def needed_for_fused_loss(options: Options) -> dict[str, object]:
    """Return the keys to set beside `FUSED_LOSS`. It needs Liger's plugin, and axolotl refuses two losses."""
    keys: dict[str, object] = {}
    if "LigerPlugin" not in _plugins(options):
        keys["plugins"] = [*options.names("plugins"), "axolotl.integrations.liger.LigerPlugin"]
    others = ("liger_cross_entropy", "cut_cross_entropy", "chunked_cross_entropy")
    return keys | {name: False for name in others if options.is_given(name) and options.switch(name)}


def _plugins(options: Options) -> set[str]:
    return {name.rpartition(".")[2] for name in options.names("plugins")}


def _step(options: Options, plugins: set[str]) -> Step:
    kind = options.text("rl")
    if options.switch("reward_model"):
        return Step("reward")
    if options.switch("process_reward_model"):
        return Step("classification")
    if kind in ("grpo", "gdpo", "ebft"):
        return Step(
            "grpo",
            "liger" if options.switch("trl.use_liger_loss") else "logits",
            (Companion("reference"),) * bool(options.number("trl.beta")),
            completion_length=options.count("trl.max_completion_length") or options.count("sequence_len"),
            generation=_generation(options),
        )
    if kind:
        has_reference = kind not in ("orpo", "simpo") and not options.switch("precompute_ref_log_probs")
        loss: Loss = "liger" if options.switch("dpo_use_liger_kernel") else "logits"
        reference = (Companion("reference"),) * has_reference
        return Step("kto" if kind == "kto" else "dpo", loss, reference, holds_logits=has_reference)
    if "CutCrossEntropyPlugin" in plugins and options.switch("cut_cross_entropy"):
        return Step(loss="cut")
    is_fused = "LigerPlugin" in plugins and options.switch(FUSED_LOSS)
    return Step(loss="liger" if is_fused else "logits")


def _generation(options: Options) -> Generation:
    if not options.switch("trl.use_vllm"):
        return Generation()
    is_lora = bool(options.text("adapter"))
    if (mode := options.text("trl.vllm_mode")) != "colocate":
        return Generation("remote" if mode else "colocated", gathers_weights=is_lora)
    share, sleeps = (
        options.share("vllm.gpu_memory_utilization"),
        options.switch("trl.vllm_enable_sleep_mode"),
    )
    return Generation("colocated", gathers_weights=is_lora, share=share, sleeps=sleeps)


def _sequence_parallel(options: Options) -> SequenceParallel | None:
    """Raises UsageError for the ring that rows without packing take."""
    ranks = options.count("context_parallel_size") or 1
    if ranks == 1:
        return None
    kind = options.text("ring_attn_func") or (
        "varlen_llama3" if options.switch("sample_packing") else "batch_ring"
    )
    if kind != "varlen_llama3":
        raise UsageError(
            f"sequence parallelism is not modelled with {kind} attention, so there is no estimate"
        )
    return SequenceParallel(ranks, "keys", options.count("heads_k_stride") or 1)


def _checkpointing(options: Options) -> Checkpointing:
    """Both of its switches also take words, each of which stands for a way to offload."""
    kind, offload = (
        str(options.value(name, str) or False) for name in ("gradient_checkpointing", "activation_offloading")
    )
    offloads = as_bool(offload) is not False or kind.startswith("offload")
    keywords = options.mapping("gradient_checkpointing_kwargs")
    is_reentrant = not (offloads or options.is_given("unfrozen_parameters") or options.text("rl"))
    found = trainer.checkpointing(offloads or as_bool(kind) is not False, keywords, is_reentrant)
    return replace(found, offloads=offloads or found.offloads)


def _lora(options: Options) -> Lora:
    named, pattern = options.targets("lora_target_modules")
    targets = ("all-linear",) * options.switch("lora_target_linear") + named
    return Lora(
        options.count("lora_r") or 0,
        targets or None,
        options.share("lora_dropout"),
        options.names("lora_modules_to_save"),
        pattern,
        options.names("lora_target_parameters"),
        options.switch("peft_use_dora"),
        lists_linear_modules=True,
    )


def _fuses_lora_mlp(options: Options) -> bool:
    if any(map(options.is_given, _LORA_KERNELS)):
        return options.switch("lora_mlp_kernel")
    return not (options.text("rl") or options.switch("trust_remote_code") or options.switch("load_in_8bit"))


def _attention(options: Options) -> Attention | None:
    switched = (name for switch, name in _ATTENTIONS.items() if options.switch(switch))
    return trainer.attention(options.text("attn_implementation") or next(switched, ""))


def _as_axolotl_reads(pattern: str) -> str:
    """A dot stands for itself, and a range of rows at the end only masks the tensor's gradient."""
    name = re.sub(r"(?<=.)\[\d*(?::\d*)?\]$", "", pattern)
    return "^(?:" + re.sub(r"\.(?!\+)", r"\\.", name) + ")"
