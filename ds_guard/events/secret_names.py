"""Decides from a name, such as `hub_token` or `eos_token`, whether its value is a secret."""

from __future__ import annotations

import enum
import re


class Secrecy(enum.Enum):
    """Which values of a name are secrets."""

    NONE = enum.auto()
    IF_RANDOM = enum.auto()
    """Those that look generated. `key` usually names a dict's entry."""
    IF_PLAUSIBLE = enum.auto()
    """All but numbers, symbols and very short ones. `token` often names a part of a vocabulary."""
    ALL = enum.auto()


_PASSWORDS = "password|passwd|passphrase|secrets?|connection_?string|webhook(?:_?url)?"
_CREDENTIALS = "credentials?|authorization|cookies?|auth|pwd|dsn|signature|sig"
_KEYS = "keys?(?:_?id)?|pass"
LAST_WORDS = rf"(?:{_PASSWORDS}|{_CREDENTIALS}|{_KEYS}|token|pat)(?:_?\d{{1,2}})?".replace("_?", "[_.-]?")
"""A pattern for the end of every name that may be a secret's."""

_ISSUERS = (
    "api|access|secret|private|account|license|auth|oauth|signing|encryption|subscription|session|refresh"
    "|bearer|security|hf|huggingface|hub|wandb|comet|neptune|mlflow|openai|anthropic|aws|azure|github|gitlab"
    "|slack|db|redis|smtp|admin"
)
_VOCABULARY = (
    "[be]os|pad|padding|unk|sep|cls|class|mask|eo[dt]|start|end|stop|special|image|img|video|audio|vision"
    "|next|last|first|new|per|think|thinking|response|prompt|placeholder|initializer|instance|trigger"
)
_DATA_FIELDS = (
    "text|input|output|label|target|prompt|question|answer|response|chosen|rejected|messages?|content|image"
    "|json|data|dataset|column|metric|reward|loss|model|sort|cache|primary|partition|public|forward|backward"
)

# The first that matches the end of a name decides. Names are written as `lower_case_words`.
_RULES = [
    (re.compile(f"(?:{pattern})$"), secrecy)
    for pattern, secrecy in (
        (f"(?:^|_)(?:(?:{_VOCABULARY})_?token|(?:{_DATA_FIELDS})_(?:{_KEYS}))", Secrecy.NONE),
        (f"{_PASSWORDS}|(?:{_ISSUERS})_?(?:token|pat|{_KEYS})", Secrecy.ALL),
        (f"token|_pat|(?:^|_)(?:{_CREDENTIALS})", Secrecy.IF_PLAUSIBLE),
        (f"(?:^|_)(?:{_KEYS}|pat|tokens)", Secrecy.IF_RANDOM),
    )
]
_WORD_BORDER = re.compile(r"[\W_]+|(?<=[a-z])(?=[A-Z])")


def secrecy_of(name: str) -> Secrecy:
    """Judge a key, variable, flag or header by its last words, so `tokenizer` and `token_file` pass."""
    words = _WORD_BORDER.sub("_", name).rstrip("_0123456789").lstrip("_").lower()
    secrecy = next((secrecy for rule, secrecy in _RULES if rule.search(words)), Secrecy.NONE)
    # A variable such as ACME_KEY belongs to a service that no list here can know.
    is_variable = name.isupper() and "_" in name
    return Secrecy.IF_PLAUSIBLE if secrecy is Secrecy.IF_RANDOM and is_variable else secrecy
