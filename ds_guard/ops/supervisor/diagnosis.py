"""What kind of trouble ended an attempt, and which recovery profiles can help with it."""

from __future__ import annotations

from typing import NamedTuple

from ds_guard.events.summary import RunSummary

_FOR_DATA = ("quarantine", "skip-data")
_FOR_UPDATES = ("clip", "lower-lr", "reset-optimizer")


class Diagnosis(NamedTuple):
    why: str
    first: tuple[str, ...] = ()
    """The profiles that fit it best, in order."""
    others: tuple[str, ...] = ()
    """Those that may help, in the user's order."""
    last: tuple[str, ...] = ()

    def ordered(self, allowed: list[str]) -> list[str]:
        others = [name for name in allowed if name in self.others]
        return [name for name in (*self.first, *others, *self.last) if name in allowed]


DIVERGENCE = Diagnosis("the loss diverged", ("lower-lr",), _FOR_UPDATES)
_UNKNOWN = Diagnosis("the cause of the NaN is not known", (), (*_FOR_UPDATES, "bf16"), _FOR_DATA)


def diagnose(summary: RunSummary, attempt: int) -> Diagnosis:
    """Of an attempt that NaN or inf has ended."""
    incidents = [event.incident for event in summary.faults if event.attempt == attempt]
    if not incidents:
        return _UNKNOWN
    last = incidents[-1]
    explained = (
        one for one in reversed(incidents) if one.origin and one.step >= last.step - last.consecutive
    )
    origin, start = next((one.origin for one in explained), None), summary.main.start
    if origin and origin.phase in ("reference", "generation"):
        return Diagnosis(
            f"the NaN comes from {'the reference model' if origin.phase == 'reference' else 'generation'}",
            (),
            ("bf16",),
            _FOR_DATA[1:],
        )
    # Without a name for its example, there is nothing to put in quarantine.
    is_named = any(one.loader_index is not None and one.is_cause for one in last.examples)
    for_data = _FOR_DATA if is_named else _FOR_DATA[1:]
    if last.kind == "input" or (origin and origin.phase == "input"):
        return Diagnosis("the inputs are non-finite", for_data)
    is_fp16 = start is not None and start.mode.startswith("fp16")
    # fp16 turns a value that is merely large into inf. A NaN from finite values would be one in bf16 too.
    if is_fp16 and (origin is None or "inf" in origin.detail or origin.phase == "reduction"):
        return Diagnosis(
            "fp16 overflowed", ("bf16",), _FOR_UPDATES, for_data * (last.is_data_fault is not False)
        )
    # An attempt that resumed among the bad examples had no healthy batch to compare them with.
    alike = (event.incident for event in summary.faults if origin and event.incident.origin)
    was_data = any(
        one.is_data_fault and one.origin and origin and one.origin.detail == origin.detail for one in alike
    )
    if last.is_data_fault or (last.is_data_fault is None and was_data):
        return Diagnosis("these examples fail where others do not", for_data, ("bf16",))
    if last.is_data_fault is False:
        return Diagnosis("a batch that was healthy fails too", (), (*_FOR_UPDATES, "bf16"))
    return _UNKNOWN._replace(last=for_data)
