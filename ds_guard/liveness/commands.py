"""Tells whether two command lines are the same job, without keeping either."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Sequence

from ds_guard.events.redaction import redact_text

# Where the ranks run and meet changes from one allocation to the next.
_PLACEMENT = re.compile(
    r"(--(?:rdzv[-_](?:id|endpoint)|master[-_](?:addr|port)|main[-_]process[-_](?:ip|port)|local[-_]addr"
    r"|(?:node|machine|local)[-_]rank|(?:deepspeed[-_])?hostfile|nodelist"
    r"|gpu[-_]ids|jobid)[= ]+"
    r"|\b(?:MASTER_(?:ADDR|PORT)|CUDA_VISIBLE_DEVICES)=)\S+"
)
# A script may have flags of these names too.
_LAUNCHERS_NODES = re.compile(r"(--(?:include|exclude)[= ]+)\S+")
# A date with a time of day, after the version that ms-swift puts before it; or Unix time.
_TIME = re.compile(
    r"(?<!\d)(?:(?:v\d+-)?20\d\d[-_]?\d\d[-_]?\d\d[-_T /]?\d\d(?:[-_:]?\d\d){1,2}|[12]\d{9}(?:\.\d+)?)(?!\d)"
)
# Slow enough that the digest cannot be used to guess a secret that redaction has missed.
_ROUNDS = 100_000


def digest_command(words: Sequence[str], salt: str) -> str:
    """Return a digest that leaves out secrets, hosts, ports and device numbers."""
    text = _PLACEMENT.sub(r"\1", redact_text(" ".join(words)))
    launcher, script, arguments = text.partition(".py ")
    text = _LAUNCHERS_NODES.sub(r"\1", launcher) + script + arguments
    return hashlib.pbkdf2_hmac("sha256", text.encode(errors="replace"), salt.encode(), _ROUNDS, 8).hex()


def without_times(text: str) -> str:
    """Remove the time stamps with which scripts name each launch."""
    return _TIME.sub("", text)
