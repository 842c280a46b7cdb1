"""What an optimizer's or a scheduler's constructor takes."""

from __future__ import annotations

from typing import Any, NamedTuple


class Signature(NamedTuple):
    required: list[str]
    defaults: dict[str, Any]
    takes_any: bool = False
    """It has `**kwargs`."""

    @property
    def names(self) -> list[str]:
        return [*self.required, *self.defaults]


def signature_of(constructor: Any) -> Signature:
    """The keywords that a config may give; DeepSpeed itself fills the first parameter."""
    import inspect

    parameters = list(inspect.signature(constructor).parameters.values())
    named = [p for p in parameters[1:] if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    return Signature(
        required=[p.name for p in named if p.default is p.empty],
        defaults={p.name: p.default for p in named if p.default is not p.empty},
        takes_any=any(p.kind is p.VAR_KEYWORD for p in parameters),
    )


def signatures_in(module: Any, prefix: str) -> dict[str, Signature]:
    """The signature of every class in `module` that can take a step, as `prefix.Name`."""
    return {
        f"{prefix}.{name}": signature_of(member)
        for name, member in vars(module).items()
        if isinstance(member, type) and hasattr(member, "step") and name != "Optimizer"
    }
