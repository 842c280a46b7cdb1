"""What a tag's model file says about the whole tag, and which files its ranks must therefore have written."""

from __future__ import annotations

import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

from ds_guard.checkpoints.allowances import GUARD_STATE_KEY

MODEL_STATES = re.compile(r"(?:zero_pp_rank_(\d+)_)?mp_rank_(\d+)_model_states\.pt")
ZERO_STATES = re.compile(r"(bf16_)?zero_pp_rank_(\d+)_mp_rank_(\d+)_?optim_states\.pt")
_MAX_SHARDS = 2**20


def entry_at(value: Any, *keys: str) -> Any:
    """Within nested dicts. None where a key is absent, or a level is no dict."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


class RankFiles(NamedTuple):
    """The files that one rank loads."""

    data_rank: int
    model_rank: int
    model: str
    optimizer: str | None

    @property
    def writes_model(self) -> bool:
        """Such a rank finishes its model file before it begins its optimizer file."""
        return self.data_rank == 0 or self.model.startswith("zero_")


@dataclass
class Description:
    """The defaults stand for a tag that has no readable model file."""

    step: int | None = None
    data_parallel: int = 1
    model_parallel: int = 1
    has_zero_states: bool = False
    config: Any = None
    experts: tuple[int, ...] = ()
    """How many each mixture-of-experts layer has."""
    has_guard_state: bool = False

    @classmethod
    def of(cls, state: Any) -> Description:
        data_parallel = int(state.get("dp_world_size", 1))
        model_parallel = int(state.get("mp_world_size", 1))
        if degrees := state.get("checkpoint_parallel_dimensions"):  # these leave sequence parallelism out
            model_parallel = min(model_parallel, math.prod(map(int, degrees.values())))
        if data_parallel * model_parallel > _MAX_SHARDS:
            raise ValueError("implausible world size")
        has_zero_states = state.get("param_shapes") is not None
        step, config = int(state["global_steps"]), state.get("ds_config")
        experts = tuple(state["num_experts"]) if isinstance(state.get("num_experts"), list) else ()
        if not all(isinstance(count, int) for count in experts) or sum(experts) > _MAX_SHARDS:
            experts = ()  # the user's client state can have such a key too
        return cls(
            step, data_parallel, model_parallel, has_zero_states, config, experts, GUARD_STATE_KEY in state
        )

    def setting(self, *keys: str) -> Any:
        return entry_at(self.config, *keys)

    @property
    def is_node_local(self) -> bool:
        return bool(self.setting("checkpoint", "use_node_local_storage"))

    def rank_files(self, present: Collection[str]) -> list[RankFiles]:
        """A tag can also hold what an earlier save left, with more ranks or another precision."""
        shards = [match for name in present if (match := ZERO_STATES.fullmatch(name))]
        models = [match for name in present if (match := MODEL_STATES.fullmatch(name))]
        stage = self.setting("zero_optimization", "stage")
        is_stage_3 = stage == 3 if isinstance(stage, int) else any(match[1] for match in models)
        has_shards = self.has_zero_states or (bool(shards) and self.step is None)
        prefix = self._shard_prefix({match[1] or "" for match in shards})
        # Before 0.19, Ulysses puts its sequence rank where the model-parallel rank belongs.
        numbered = [(int(match[2]), int(match[3])) for match in shards]
        numbered += [(int(match[1]), int(match[2])) for match in models if match[1]]
        sequence_ranks = dict(sorted(numbered, reverse=True)) if self.model_parallel == 1 else {}
        files = []
        for model_rank in range(self.model_parallel):
            for data_rank in range(self.data_parallel):
                own = f"zero_pp_rank_{data_rank}_mp_rank_{sequence_ranks.get(data_rank, model_rank):02d}"
                model = f"{own if is_stage_3 else f'mp_rank_{model_rank:02d}'}_model_states.pt"
                optimizer = f"{prefix}{own}_optim_states.pt" if has_shards else None
                files.append(RankFiles(data_rank, model_rank, model, optimizer))
        return files

    def _shard_prefix(self, present: set[str]) -> str:
        if len(present) == 1:
            return present.pop()
        return "bf16_" if any(self.setting(name, "enabled") is True for name in ("bf16", "bfloat16")) else ""
