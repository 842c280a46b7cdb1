"""Keeps examples that caused a fault out of later batches. Others take their places, so no batch shrinks."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Mapping, Set
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ds_guard.config.guard_config import GuardConfig
from ds_guard.errors import ConfigError
from ds_guard.events.examples import describe_example
from ds_guard.events.incident import Example, Findings, Incident
from ds_guard.events.quarantine_file import (
    Entry,
    QuarantineList,
    append_to_quarantine,
    quarantine_path,
    read_quarantines,
    remove_from_quarantine,
)
from ds_guard.runtime.adapters.engine import EngineAdapter
from ds_guard.runtime.callbacks import Callback, ForwardCall, Step
from ds_guard.runtime.collectives import own_rank
from ds_guard.runtime.data import samplers
from ds_guard.runtime.data.batches import Batches, all_tracked
from ds_guard.runtime.data.rereading import digest_examples
from ds_guard.runtime.failures import never_failing
from ds_guard.runtime.policy import Policy, StepVerdict
from ds_guard.runtime.reporting.recorder import Recorder
from ds_guard.runtime.reporting.wording import describe_origin

_Owner = int | None
"""The rank whose own dataset a list is for, or None for the one that the ranks split."""


class Quarantine(Callback):
    """Every rank holds the same lists, because they change only by findings, which all share."""

    def __init__(
        self, adapter: EngineAdapter, settings: GuardConfig, policy: Policy, recorder: Recorder
    ) -> None:
        """All ranks must call it."""
        self._model = weakref.ref(adapter.engine.module)  # the loaders may hold on to this for longer
        self._ranks, self._limit = adapter.ranks, settings.max_quarantined
        self._policy, self._recorder = policy, recorder
        self._run_dir, self._leads = recorder.run_dir, own_rank() == self._ranks.leader
        self._trains_on_after_a_fault = settings.on_nonfinite != "raise" and not adapter.unsafe_to_skip
        (read,) = self._ranks.share_from([self._ranks.leader], self._read() if self._leads else None)
        if not isinstance(read, dict):
            raise ConfigError(str(read))
        self._lists: dict[_Owner, QuarantineList] = defaultdict(QuarantineList, read)
        self._not_met_yet: set[tuple[_Owner, Entry]] = set()
        """Those that were listed after the checkpoint that this run has resumed from."""
        self._listed_at: dict[tuple[_Owner, Entry], int] = {}
        """The steps of those that hold no NaN themselves, and so may have failed for the weights' sake."""
        self._met_again: set[tuple[_Owner, Entry]] = set()
        self._digests = weakref.WeakKeyDictionary[Batches, dict[int, str | None]]()
        self._left_out = weakref.WeakKeyDictionary[Batches, list[Set[int]]]()
        self._warnings: set[str] = set()
        self._is_checked = False
        samplers.exclusions.append(self._left_out_of)
        if self._run_dir is None:
            self._warn("without a run_dir, the quarantine ends with this process")
        elif count := self._count:
            self._warn(f"{self._path(next(iter(read)))} leaves out {count:,} of the examples")

    def _read(self) -> dict[_Owner, QuarantineList] | str:
        try:
            return read_quarantines(self._run_dir) if self._run_dir else {}
        except (ValueError, OSError) as error:
            return str(error)

    def _path(self, owner: _Owner) -> Path:
        return quarantine_path(self._run_dir or Path(), owner)

    def _warn(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            self._recorder.warn(text)

    @property
    def _count(self) -> int:
        return sum(map(len, self._lists.values()))

    @property
    def has_room(self) -> bool:
        return self._count < self._limit and not any(listed.is_half_full for listed in self._lists.values())

    def remedy(self, step: Step, verdict: StepVerdict, findings: Findings) -> StepVerdict:
        """List the examples that caused the step. If it cannot come again, it does not count as bad."""
        causes = {
            place: example
            for place, example in enumerate(findings.examples if findings.is_data_fault else ())
            if example.is_cause and example.loader_index is not None and example.dataset_size is not None
        }
        is_news, listed = False, set()
        for place, example in causes.items():
            key = example.dataset_rank, self._entry_for(example)
            is_news |= self._take(key, example, findings)
            if key[1] in self._lists[key[0]]:
                listed.add(place)
        verdict = replace(verdict, quarantined=frozenset(listed))
        if is_news and len(listed) == len(findings.examples) and (verdict.is_at_limit or not verdict.stop):
            self._policy.excuse(verdict)
            return verdict.excused()
        return verdict

    def _entry_for(self, example: Example) -> Entry:
        """All ranks must call it."""
        index, digest = example.loader_index or 0, None
        # With `dispatch_batches`, only the first rank has drawn it.
        readers = list(dict.fromkeys([example.rank, self._ranks.leader]))
        source = max(
            all_tracked(),
            key=lambda one: (one.size == example.dataset_size, one.last_held(index)),
            default=None,
        )
        if own_rank() in readers and source and source.last_held(index) >= 0:
            (digest,) = digest_examples(source, [index])
        return Entry(index, next(filter(None, self._ranks.share_from(readers, digest)), None))

    def _take(self, key: tuple[_Owner, Entry], example: Example, findings: Findings) -> bool:
        """List an example. Returns whether that is a change, after which its fault will not come again."""
        (owner, entry), size = key, example.dataset_size or 0
        listed = self._lists[owner]
        self._left_out.clear()
        if key in self._not_met_yet:
            self._not_met_yet.remove(key)
        elif not listed.adopt(size) and entry.content is None:
            self._warn(
                f"nothing is quarantined: {self._path(owner)} is for a dataset of {listed.dataset_size:,} "
                f"examples, and this one has {size:,}; delete it if the data have changed"
            )
            return False
        elif entry in listed:
            is_first_time = key not in self._met_again  # workers may have drawn it before it was listed
            self._met_again.add(key)
            return is_first_time
        elif self.has_room:
            listed.add(entry)
            with never_failing("writing the quarantine"):
                if self._leads and self._run_dir:
                    append_to_quarantine(self._path(owner), size, [(entry, _remark(findings, example))])
        if not self.has_room:
            self._warn(f"the quarantine is full at {self._count:,} (max_quarantined, or half of the data)")
        if entry in listed and not example.holds_nan:
            self._listed_at[key] = findings.step
        return entry in listed

    def recover(self, incident: Incident) -> None:
        """Release the examples that have failed only on weights which are now given up."""
        if incident.healthy_until is None or incident.action == "applied":
            return
        last_kept = incident.healthy_until if incident.rolled_back_to is None else incident.rolled_back_to
        # A step runs on the weights of the step before it.
        released = [key for key, step in self._listed_at.items() if step > last_kept + 1]
        for owner, entry in released:
            del self._listed_at[owner, entry]
            self._met_again.discard((owner, entry))
            self._lists[owner].discard(entry)
        self._left_out.clear()
        for owner in {owner for owner, _ in released} if self._leads and self._run_dir else ():
            with never_failing("writing the quarantine"):
                remove_from_quarantine(self._path(owner), {entry for of, entry in released if of == owner})
        if released:
            self._recorder.warn(
                f"{len(released):,} examples leave the quarantine: they failed on the damaged weights"
            )

    def _by_content(self) -> list[tuple[_Owner, Entry]]:
        return [(owner, entry) for owner, listed in self._lists.items() for entry in listed.by_content]

    def state_dict(self) -> dict[str, Any]:
        return {
            "quarantined": [
                [owner, entry.index, entry.content]
                for owner, entry in self._by_content()
                if (owner, entry) not in self._not_met_yet
            ]
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """An undisturbed run has met the later entries, so this one meets them too, and draws as that did."""
        self._left_out.clear()
        self._not_met_yet.clear()
        if "quarantined" in state and self._trains_on_after_a_fault:
            known = {(owner, Entry(*entry)) for owner, *entry in state["quarantined"]}
            self._not_met_yet = set(self._by_content()) - known

    def before_forward(self, call: ForwardCall) -> None:
        # A newer guard has set it aside, in case that this engine was done with.
        if self._left_out_of not in samplers.exclusions and torch.is_grad_enabled():
            samplers.exclusions.append(self._left_out_of)

    def before_update(self, step: Step) -> None:
        """Warn once of a list that cannot work as it is written."""
        if self._is_checked:
            return
        self._is_checked = True
        sizes = [batches.size for batches in all_tracked() if batches.size and batches.is_trained_on]
        for owner in (None, own_rank()):
            listed, path = self._lists[owner], self._path(owner)
            fitting = [size for size in sizes if listed.dataset_size in (None, size)]
            if len(listed) and not sizes:
                self._warn(f"{path} has no effect: no loader is tracked")
            elif not listed.indices:
                continue
            elif not fitting:
                cause = f"no loader has a dataset of {listed.dataset_size:,} examples"
                self._warn(f"{path} has no effect: {cause}; delete it if the data have changed")
            elif all(index in listed.indices for index in range(fitting[0])):
                self._warn(f"{path} has no effect: it lists every example, and none is left to train on")
            elif max(listed.indices) >= fitting[0]:
                self._warn(f"{path} lists {max(listed.indices)}, but the last index is {fitting[0] - 1}")

    def close(self) -> None:
        if self._left_out_of in samplers.exclusions:
            samplers.exclusions.remove(self._left_out_of)

    def _left_out_of(self, loader: Batches) -> list[Set[int]]:
        """Evaluation keeps its examples. Until a loader has been trained on, the model's mode must tell."""
        model = self._model()
        if model is None or not (loader.is_trained_on or (model.training and torch.is_grad_enabled())):
            return []
        if loader not in self._left_out:
            self._left_out[loader] = [self._recognised(loader, owner) for owner in (None, own_rank())]
        own = (self._lists[None], self._lists[own_rank()])
        by_index = [one.indices for one in own if one.indices and one.dataset_size in (None, loader.size)]
        alike = (one for one in all_tracked() if one.is_trained_on and one.size == loader.size)
        if by_index and loader.is_trained_on and any(one.dataset_id != loader.dataset_id for one in alike):
            self._warn(
                f"the quarantine cannot tell datasets of {loader.size:,} examples apart, and holds for each"
            )
        return [*by_index, *self._left_out[loader]]

    def _recognised(self, loader: Batches, owner: _Owner) -> set[int]:
        """Return the indices at which a loader's dataset still has the listed examples."""
        listed, digests = self._lists[owner], self._digests.setdefault(loader, {})
        entries = [one for one in listed.by_content if (owner, one) not in self._not_met_yet]
        if unread := sorted(
            {one.index for one in entries if one.index < (loader.size or 0)} - digests.keys()
        ):
            digests.update(zip(unread, digest_examples(loader, unread), strict=True))
        # One that cannot be read as it could before is known by its place.
        unreadable = None if listed.dataset_size == loader.size else ""
        found = {one.index for one in entries if digests.get(one.index, "-") in (one.content, unreadable)}
        if (changed := len({one.index for one in entries} - found)) and len(all_tracked()) == 1:
            self._warn(
                f"{changed:,} of the examples in {self._path(owner)} have changed, and are trained on again"
            )
        return found


def _remark(findings: Findings, example: Example) -> str:
    text = f"step {findings.step}: {describe_example(example.model_copy(update={'text': None}))}"
    if findings.origin:
        text += f"; {describe_origin(findings.origin.model_copy(update={'micro_batch': None}))}"
    return text
