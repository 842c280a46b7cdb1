"""The fewest parameters that a model can have, from its `config.json` alone.

Only the matrices of the layers and the embedding are counted. The head is not, since a classifier drops it.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

_GATED = {"llama", "mistral", "qwen2", "phi3", "olmo", "olmo2", "granite", "smollm3", "cohere", "stablelm"}
# Their head size has a default of its own, so it must be written.
_GATED_WITH_HEAD_SIZE = {"qwen3", "gemma", "gemma2", "gemma3_text", "glm", "glm4"}
# For each: the keys of the number of experts, and of an expert's width.
_EXPERTS = {
    "mixtral": (("num_local_experts", "num_experts"), "intermediate_size"),
    "olmoe": (("num_experts", "num_local_experts"), "intermediate_size"),
    "qwen2_moe": (("num_experts",), "moe_intermediate_size"),
    "qwen3_moe": (("num_experts", "num_local_experts"), "moe_intermediate_size"),
}
# For each: the keys of the hidden size, the number of layers and, unless it is four times as wide, the MLP.
_UNGATED = {
    "gpt2": ("n_embd", "n_layer", "n_inner"),
    "gptj": ("n_embd", "n_layer", "n_inner"),
    "gpt_neox": ("hidden_size", "num_hidden_layers", "intermediate_size"),
    "phi": ("hidden_size", "num_hidden_layers", "intermediate_size"),
    "bloom": ("hidden_size", "n_layer", ""),
}
KNOWN_TYPES = frozenset({*_GATED, *_GATED_WITH_HEAD_SIZE, *_EXPERTS, *_UNGATED})


def fewest_parameters(config: Mapping[str, Any]) -> int | None:
    """None for an architecture that is not known, or a config that leaves a size to its default."""
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in KNOWN_TYPES or config.get("auto_map"):
        return None
    sizes = {key: value for key, value in config.items() if type(value) is int and 0 < value < 2**31}
    try:
        if kind in _UNGATED:
            hidden_key, layers_key, inner_key = _UNGATED[kind]
            hidden, layers = sizes[hidden_key], sizes[layers_key]
            inner = sizes[inner_key] if inner_key == "intermediate_size" else sizes.get(inner_key, 4 * hidden)
            shared = (
                sizes.get("num_key_value_heads", 1) / sizes["num_attention_heads"]
                if "num_key_value_heads" in sizes
                else 1
            )
            layer = int((2 + 2 * shared) * hidden * hidden) + 2 * hidden * inner
        else:
            hidden, layers = sizes["hidden_size"], sizes["num_hidden_layers"]
            layer = _attention(kind, sizes) + 3 * hidden * _mlp_width(kind, config, sizes)
        return layers * layer + sizes["vocab_size"] * hidden
    except KeyError:
        return None


def _attention(kind: str, sizes: Mapping[str, int]) -> int:
    hidden, heads = sizes["hidden_size"], sizes["num_attention_heads"]
    width = sizes["head_dim"] if kind in _GATED_WITH_HEAD_SIZE else sizes.get("head_dim", hidden // heads)
    shared = sizes.get("num_key_value_heads", heads if kind == "llama" else 1)
    return 2 * hidden * width * (heads + shared)


def _mlp_width(kind: str, config: Mapping[str, Any], sizes: Mapping[str, int]) -> int:
    if kind not in _EXPERTS:
        return sizes["intermediate_size"]
    count_keys, width_key = _EXPERTS[kind]
    width = sizes[next((key for key in count_keys if key in sizes), "")] * sizes[width_key]
    has_dense_layers = config.get("mlp_only_layers") or config.get("decoder_sparse_step", 1) != 1
    return min(width, sizes["intermediate_size"]) if has_dense_layers else width
