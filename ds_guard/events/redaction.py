"""Keeps secrets out of the record of a run."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

REDACTED = "[redacted]"

# A name is judged by its last word, so that `tokenizer`, `max_tokens` and `token_budget` stay.
_SECRET_WORD = (
    r"(?:(?:api|access|secret|private|account|license|auth|signing|encryption|wandb|comet)[_.-]?keys?(?:_id)?"
    r"|token|secrets?|password|passwd|passphrase|credentials?|authorization|cookie"
    r"|connection[_.-]?string|webhook(?:_url)?|(?<![a-z])(?:auth|pwd|dsn))"
)
_SECRET_NAME = re.compile(rf"{_SECRET_WORD}$", re.IGNORECASE)
_VOCABULARY_NAME = re.compile(r"(?:^|[_.-])(?:[be]os|pad|unk|sep|cls|mask|eod)_token$", re.IGNORECASE)

# In each pattern, group 1 stays and the rest of the match goes.
_SECRETS_IN_TEXT = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(://)[^/\s@]{1,512}(?=@)",
        r"(\bBearer\s+)[\w.~+/=-]{8,}",
        rf"""((?:{_SECRET_WORD}|[?&](?:sig|key)|signature)=)(?:"[^"]*"|'[^']*'|[^\s&]+)""",
        rf"""({_SECRET_WORD}["']\s*:\s*)(?:"[^"]*"|'[^']*')""",
        rf"(--[\w-]{{0,40}}?{_SECRET_WORD}\s+)(?!-)\S+",
        r"()\b(?:hf_|gh[pousr]_)[a-z0-9]{30,}",
        r"()\b(?:github_pat_|glpat-|xox[abprs]-|sk-)[\w-]{20,}",
        r"()\b(?-i:(?:AKIA|ASIA)[A-Z0-9]{16})\b",
    )
]


def redact(config: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of a config in which passwords, tokens and API keys read "[redacted]"."""
    return {
        key: REDACTED if _is_secret(key, value) else _redact_value(value) for key, value in config.items()
    }


def redact_text(text: str) -> str:
    """Removes the secrets that can be recognised in a URL, a command line or an error message."""
    for pattern in _SECRETS_IN_TEXT:
        text = pattern.sub(rf"\1{REDACTED}", text)
    return text


def _is_secret(key: object, value: Any) -> bool:
    if value is None or isinstance(value, bool) or (isinstance(value, str) and not value):
        return False
    return bool(_SECRET_NAME.search(str(key))) and not _VOCABULARY_NAME.search(str(key))


def _redact_value(value: Any) -> Any:
    if isinstance(value, Mapping):
        return redact(value)
    if isinstance(value, list | tuple):
        return [_redact_value(item) for item in value]
    return redact_text(value) if isinstance(value, str) else value
