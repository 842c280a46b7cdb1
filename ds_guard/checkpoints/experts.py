"""Which files a mixture of experts adds to a tag. Each rank writes those of its own experts."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path

from ds_guard.checkpoints.layout import Checkpoint
from ds_guard.checkpoints.shards import open_shard
from ds_guard.checkpoints.signs import parameter_groups

_EXPERT = re.compile(r"layer_(\d+)_expert_(\d+)_mp_rank_\d+_model_states\.pt")
_EXPERT_GROUP = re.compile(r"ep_size_(\d+)")
_OPTIMIZER = "expp_rank_{}_mp_rank_00_optim_states.pt"


def missing_expert_files(checkpoint: Checkpoint) -> list[str]:
    tag, facts = checkpoint.state_dir, checkpoint.description
    found = [match for file in checkpoint.files if (match := _EXPERT.fullmatch(file.name))]
    if tag is None or not found or not checkpoint.rank_files or facts.is_node_local:
        return []
    present = {(int(match[1]), int(match[2])) for match in found}
    missing = [
        tag / f"layer_{layer}_expert_{expert}_mp_rank_00_model_states.pt"
        for layer, count in enumerate(facts.experts)
        for expert in range(count)
        if (layer, expert) not in present
    ]
    missing += [path for path in expert_optimizers(checkpoint) if not path.exists()]
    return [checkpoint.name_of(path) for path in missing]


def expert_optimizers(checkpoint: Checkpoint) -> list[Path]:
    """Without ZeRO, each expert-parallel rank has an optimizer file. Only a group's name says how many."""
    tag, facts = checkpoint.state_dir, checkpoint.description
    if tag is None or not facts.experts or facts.has_zero_states:
        return []
    paths = [tag / _OPTIMIZER.format(rank) for rank in range(facts.data_parallel)]
    with contextlib.suppress(Exception), open_shard(paths[0]) as shard:  # the scan says what is wrong with it
        names = [_EXPERT_GROUP.fullmatch(str(group.get("name"))) for group in parameter_groups(shard)]
        if sizes := [int(match[1]) for match in names if match]:
            return paths[: max(sizes)]
    return [paths[0], *filter(Path.exists, paths[1:])]
