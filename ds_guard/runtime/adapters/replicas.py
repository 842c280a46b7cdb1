"""Which ranks DeepSpeed expects to hold the same weights, and which to read different data."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.nn import Module

from ds_guard.runtime.adapters.engine import EngineAdapter
from ds_guard.runtime.adapters.optimizers import is_partitioned
from ds_guard.runtime.collectives import group_members

ReplicaSet = tuple[str, int]
"""Names the ranks that hold copies of a parameter: its group of experts, or "", and the first of them."""


def data_peers(engine: Any) -> tuple[int, int]:
    """Return a value that just those ranks share that should each train on other batches."""
    from deepspeed.utils import groups

    splits_sequences = vars(engine).get("sequence_parallel_size", 1) > 1
    place = int(groups._get_sequence_parallel_rank()) if splits_sequences else 0
    return min(group_members(engine.seq_data_parallel_group)), place


def is_expert(parameter: Tensor) -> bool:
    """Whether it is marked as one that only some ranks hold."""
    return not getattr(parameter, "allreduce", True)


def replica_sets(adapter: EngineAdapter, parameters: Mapping[str, Tensor]) -> dict[str, ReplicaSet]:
    """Return, by name, the parameters of which other ranks must hold the very same bits."""
    engine = adapter.engine
    # ZenFlow and 0/1 Adam let ranks run ahead of each other.
    if adapter.updates_during_backward or type(engine.basic_optimizer).__name__ == "ZeroOneAdam":
        return {}
    groups = {"": engine.seq_data_parallel_group, **(vars(engine).get("expert_data_parallel_group") or {})}
    members = {name: group_members(group) for name, group in groups.items()}
    # A GPU adds up sparse gradients in no fixed order.
    sparse = vars(engine).get("sparse_tensor_module_names", ())
    found = {}
    for name, parameter in parameters.items():
        group = getattr(parameter, "group_name", "unknown") if is_expert(parameter) else ""
        is_shard = is_partitioned(parameter) or hasattr(parameter, "ds_optim_param")
        if len(members.get(group, ())) > 1 and not is_shard and name not in sparse:
            found[name] = group, min(members[group])
    return found


def tensor_parallel_group(engine: Any) -> Any:
    """Return the ranks that split each layer, or None. Megatron's model group spans the stages too."""
    names = ("get_tensor_model_parallel_group", "get_model_parallel_group")
    getter = next(filter(None, (getattr(engine.mpu, name, None) for name in names)), None)
    return getter() if getter and engine.mp_world_size > 1 else None


def unsplit_norm_weights(model: Module) -> dict[str, Tensor]:
    """Return the scales of the normalisation layers, in a model that marks its tensor-parallel shards."""
    if not any(map(_is_tensor_parallel, model.parameters())):
        return {}
    return {
        f"{path}.weight": weight
        for path, module in model.named_modules()
        if isinstance(weight := getattr(module, "weight", None), Tensor)
        and (weight.ndim == 1 and weight.requires_grad and type(module).__name__.endswith("Norm"))
        and not (_is_tensor_parallel(weight) or is_partitioned(weight) or is_expert(weight))
    }


def _is_tensor_parallel(parameter: Tensor) -> bool:
    return any(getattr(parameter, mark, False) for mark in ("tensor_model_parallel", "model_parallel"))
