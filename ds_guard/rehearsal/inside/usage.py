"""For `--gpu`, notes which models a rank runs, what it trains of them, and on how many tokens."""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import sys
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch

from ds_guard.fit.preparation import Dtype
from ds_guard.fit.workload import ALLOCATOR_VARIABLES, Lora
from ds_guard.knowledge.frontends import FILLED_FROM_THE_MODEL
from ds_guard.rehearsal.inside import engine_config
from ds_guard.rehearsal.inside.figures import LAYER_NUMBER, PEFT_PARTS
from ds_guard.rehearsal.inside.launchers import asked_ranks
from ds_guard.rehearsal.inside.wrapping import Original, wrap, wrap_class_method
from ds_guard.rehearsal.notes import note, present_phase
from ds_guard.rehearsal.usage import LoadedModel, MicroBatch, TrainedParts, Usage

_DTYPES: dict[torch.dtype, Dtype] = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}
_ARGUMENTS = (
    *("optim", "use_liger_kernel", "num_generations", "max_completion_length"),
    *("use_vllm", "vllm_mode", "vllm_gpu_memory_utilization"),
)
_FUSED_OPTIMIZERS = {"FusedAdam": "adamw_torch_fused", "DeepSpeedCPUAdam": "adamw_torch_fused"}
_CHANNELS = 3

_loaded: dict[str, tuple[LoadedModel, set[str]]] = {}
"""Each model and the names of its parameters, by the name that it was loaded under."""
_arguments: dict[str, Any] = {}
_left_to_trainer: set[str] = set()
_engines: list[Any] = []


def change_loading(module: Any) -> None:
    wrap_class_method(module.PreTrainedModel, "from_pretrained", _around_loading)


def change_arguments(module: Any) -> None:
    def keep(check: Original, arguments: Any) -> None:
        given = {name: getattr(arguments, name) for name in _ARGUMENTS if hasattr(arguments, name)}
        for name, value in given.items():
            _arguments.setdefault(name, getattr(value, "value", value))
        check(arguments)

    wrap(module.TrainingArguments, "__post_init__", keep)


def change_accelerate(module: Any) -> None:
    def keep(read: Original, owner: Any, /, *args: Any, **kwargs: Any) -> None:
        read(owner, *args, **kwargs)
        zero = owner.config.get("zero_optimization") or {}
        _left_to_trainer.update(key for key, value in zero.items() if value == "auto")

    wrap(module.HfDeepSpeedConfig, "__init__", keep)


def change_deepspeed(deepspeed: Any) -> None:
    def initialize(original: Original, /, *args: Any, **kwargs: Any) -> Any:
        from ds_guard.runtime.adapters.engine import can_train

        model = _pretrained_in(kwargs.get("model", args[1] if args[1:] else None))
        parts = model is not None and _trained_parts(model)  # before DeepSpeed casts them
        result = original(*args, **kwargs)
        if can_train(result[0]):
            _engines.append(result[0])
            if parts and len(_engines) == 1:
                _Watch(result[0], model, parts)
        return result

    wrap(deepspeed, "initialize", initialize)


def _around_loading(
    load: Original, kind: Any, /, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any
) -> Any:
    from transformers.utils import cached_file

    name, result = pretrained_model_name_or_path, load(kind, pretrained_model_name_or_path, *args, **kwargs)
    model = result[0] if isinstance(result, tuple) else result
    # Loading may have added it to the config, and the rehearsal quantises nothing.
    options = kwargs | (getattr(kwargs.get("quantization_config"), "to_dict", dict)())
    with contextlib.suppress(OSError):
        file = cached_file(str(name), "config.json", subfolder=kwargs.get("subfolder", ""))
        weight = next(model.parameters())
        facts = LoadedModel(
            folder=os.path.dirname(os.path.abspath(file or name)),
            is_classifier=kind.__name__.endswith("ForSequenceClassification"),
            has_own_code=kind.__module__.startswith("transformers_modules"),
            dtype=_DTYPES.get(weight.dtype),
            is_on_gpu=kwargs.get("device_map") not in (None, "cpu"),
            is_partitioned=hasattr(weight, "ds_id"),
            bits=4 if options.get("load_in_4bit") else 8 if options.get("load_in_8bit") else None,
        )
        _loaded[str(name)] = facts, {one for one, _ in model.named_parameters(remove_duplicate=False)}
    return result


def _is_pretrained(module: Any) -> bool:
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return isinstance(module, kind) and str(module.config.name_or_path) in _loaded


def _pretrained_in(module: Any) -> Any:
    """Return the outermost model that Transformers has loaded."""
    return next(filter(_is_pretrained, module.modules()), None) if module is not None else None


def _any_layer(name: str) -> str:
    return r"\d+".join(map(re.escape, LAYER_NUMBER.split(name)))


def _trained_parts(model: Any) -> TrainedParts:
    facts, names = _loaded[str(model.config.name_or_path)]
    adapted = [name for name, module in model.named_modules() if hasattr(module, "lora_A")]
    adapters = next(iter(getattr(model, "peft_config", {}).values()), None)
    weights = {
        PEFT_PARTS.sub("", name): weight
        for name, weight in model.named_parameters()
        if not (adapters and re.search(r"\.(lora_\w+|modules_to_save)\.", name))
    }
    trained, frozen = (
        {_any_layer(name) for name in weights.keys() & names if weights[name].requires_grad == is_trained}
        for is_trained in (True, False)
    )
    lora = None
    if adapted and adapters:
        lora = Lora(
            adapters.r,
            dropout=adapters.lora_dropout,
            also_trained=tuple(adapters.modules_to_save or ()),
            pattern="|".join(sorted(set(map(_any_layer, adapted)))),
            is_dora=getattr(adapters, "use_dora", False),
        )
    dtypes = {weight.dtype for weight in weights.values() if weight.requires_grad}
    trains_layers = lora or any(r"\d+" in name for name in trained)
    return TrainedParts(
        lora=lora,
        trained=tuple(sorted(trained)),
        has_frozen=bool(frozen),
        chooses_layers=bool(trained & frozen or (frozen and not trains_layers and weights.keys() <= names)),
        has_added=not weights.keys() <= names,
        is_cast_to_fp32=facts.dtype != "fp32" and dtypes == {torch.float32},
    )


class _Watch:
    """Notes each different micro-batch of one engine. Its hook is global, so that no model is changed."""

    def __init__(self, engine: Any, model: Any, parts: TrainedParts) -> None:
        self._engine, self._model = engine, model
        added = set(engine.module.parameters()) - set(model.parameters())
        self._parts = parts.model_copy(update={"has_added": parts.has_added or bool(added)})
        self._known = set(engine.module.modules())
        self._embedding, self._head = model.get_input_embeddings(), model.get_output_embeddings()
        self._companions: list[LoadedModel] = []
        self._counts: Counter[str] = Counter()
        self._noted: set[str] = set()
        self._is_in_backward = False
        torch.nn.modules.module.register_module_forward_hook(self._after_forward, with_kwargs=True)
        torch.nn.modules.module.register_module_forward_pre_hook(self._before_forward)
        wrap(engine, "backward", self._around_backward)

    def _before_forward(self, module: Any, _args: Any) -> None:
        if module not in self._known and present_phase() == "training" and _is_pretrained(module):
            self._known.update(module.modules())
            self._companions.append(_loaded[str(module.config.name_or_path)][0])

    def _after_forward(self, module: Any, args: Any, kwargs: Mapping[str, Any], output: Any) -> None:
        if self._is_in_backward or not torch.is_grad_enabled():
            return
        if module is self._embedding and output.dim() == 3:
            self._counts.update(rows=len(output), tokens=math.prod(output.shape[:2]), passes=1)
        elif module is self._head:
            self._counts["head_calls"] += 1
        elif _is_pretrained(module) and module.config is self._model.config:
            self._counts |= self._media(kwargs)

    def _media(self, inputs: Mapping[str, Any]) -> Counter[str]:
        counts = Counter(has_audio=int(inputs.get("input_features") is not None))
        values, grids = inputs.get("pixel_values"), inputs.get("image_grid_thw")
        if torch.is_tensor(grids) and len(grids):
            patch = self._model.config.vision_config.patch_size
            counts.update(images=len(grids), pixels=int(grids.prod(-1).max()) * patch**2)
        elif torch.is_tensor(values):
            pixels = math.prod(values.shape[-2:])
            counts.update(images=max(values.numel() // (_CHANNELS * pixels), 1), pixels=pixels)
        return counts

    def _around_backward(self, backward: Original, /, *args: Any, **kwargs: Any) -> Any:
        text = self._usage(MicroBatch.model_validate(self._counts)).model_dump_json()
        if self._counts["tokens"] and text not in self._noted:
            self._noted.add(text)
            note("usage", "micro-batch", text)
        self._counts, self._is_in_backward = Counter(), True
        try:
            return backward(*args, **kwargs)
        finally:
            self._is_in_backward = False

    def _usage(self, batch: MicroBatch) -> Usage:
        model = self._model
        checkpoints = (getattr(module, "_gradient_checkpointing_func", None) for module in model.modules())
        keywords = getattr(next(filter(None, checkpoints), None), "keywords", {})
        return Usage(
            model=_loaded[str(model.config.name_or_path)][0],
            companions=tuple(self._companions),
            parts=self._parts,
            batch=batch,
            config=self._real_config(),
            rehearsed_micro_batch=engine_config.lowered_by_trainer.get(engine_config.MICRO),
            world_size=asked_ranks(),
            trained_engines=len(_engines),
            has_head=self._head is not None,
            is_eager=getattr(model.config, "_attn_implementation", "eager") == "eager",
            checkpointing=model.is_gradient_checkpointing and model.training,
            is_reentrant=keywords.get("use_reentrant", True),
            optimizer=self._optimizer(),
            arguments=_arguments,
            has_expandable_segments=any(
                "expandable_segments:True" in os.environ.get(name, "").replace(" ", "")
                for name in ALLOCATOR_VARIABLES
            ),
        )

    def _real_config(self) -> dict[str, Any]:
        """Undo what Trainer has filled in from the toy's width and the lowered batch."""
        engine = self._engine
        config: dict[str, Any] = json.loads(json.dumps(engine._config._param_dict, default=str))
        config.pop(engine_config.TOTAL, None)
        config.pop("steps_per_print", None)  # Accelerate makes it infinite
        config.get("zero_optimization", {}).update(
            dict.fromkeys(_left_to_trainer.intersection(FILLED_FROM_THE_MODEL), "auto")
        )
        config[engine_config.MICRO] = engine.train_micro_batch_size_per_gpu()
        config[engine_config.ACCUMULATION] = engine.gradient_accumulation_steps()
        return config | engine_config.replaced_by_trainer

    def _optimizer(self) -> str:
        if "optim" in _arguments:
            return str(_arguments["optim"])
        optimizer = self._engine.basic_optimizer
        name = type(optimizer).__name__
        if name in ("Adam", "AdamW"):
            return "adamw_torch_fused" if optimizer.defaults.get("fused") else "adamw_torch"
        return _FUSED_OPTIMIZERS.get(name, name.lower())
