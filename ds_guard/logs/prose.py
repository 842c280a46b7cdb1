"""Tells a metric that a job reports from one that some text only mentions.

A job reports in a record: fields, such as `step 3` or `lr=0.1`, with a tag or a qualifier between them.
A mention stands inside quotes, inside a field that holds text, or inside a sentence.
"""

from __future__ import annotations

import re
from functools import lru_cache

_VALUE = r"(?:[+-]?\.?\d[\w.:/%+-]*|[+-]?(?:nan|inf)\b)"
_QUOTE = re.compile(
    r"""(?P<closed>"(?:[^"\\]|\\.)*"|(?<!\w)[fbr]?'(?:[^'\\]|\\.|(?<=[a-z])'(?=[a-z]))*'(?![a-z])|`[^`]+`)"""
    r"""|["`“‘«「]|(?<!\w)[fbr]?'"""  # noqa: RUF001 (typographic quotes)
)
# A structured logger quotes the whole record.
_LOG_MESSAGE_KEY = re.compile(r"""\b(?:message|msg|event|log)["']?[:=] ?$""")
_TEXT_FIELD = re.compile(
    r"(?<![\w/.-])(?!(?<=0 )\w+s\b)"
    r"(?:\w+_)?(?:sample|prompt|completion|generat(?:ed|ion)|text|input|output|question"
    r"|answer|response|reply|user|assistant|human|q|a|pred(?:iction)?|target|label|reference|example|row"
    r"|content|title|decoded|caption|query|instruction)s?(?:[ #_\[]*\d[\d/]*\]?)?"
    r"(?: *(?::|=|->)|\]|\|?>)(?! *[+-]?[\d.]+(?:[ ,|;]|$))"
)
# A cell of a table that rich has drawn, or a comment.
_FRAMED = re.compile(r"\s*(?:[│┃]|# )")
_BRACKETS = re.compile(r"\[[^\[\]]*\]|\([^()]*\)")
_FIELD = re.compile(
    rf"\b(?:[a-z]+ +){{0,4}}[a-z]+ *[:=] *{_VALUE}|\b[a-z]+ +{_VALUE}"
    r"|\b[a-z]+=\S+|\b[a-z]*(?:[\d_]|[./]\w)[\w./]*"
)
_COUNTER = re.compile(r"(?:^|[^a-z ]) *(?:global.)?(?:steps?|iter(?:ation)?|epoch|batch)[ :=\[]+\d")
# Chinese and Japanese have no spaces, so four characters count as a word.
_WORD = re.compile(r"[\u3040-\u9fff]{4}|[^\W\d\u3040-\u9fff]+")
_PHRASE = re.compile(r"[\w' ]+")
_NEXT_PHRASE = re.compile(r"""["')\]]*(?P<pause>[,.]?) *(?P<words>[\w' ]*)(?P<next>\(\w+\):|.?)""")
_LOG_WORDS = re.compile(
    r"debug|info|warn(?:ing)?|error|root|main|rank|train(?:ing|er)?|val(?:id(?:ation)?)?|eval(?:uation)?|test"
    r"|steps?|iter(?:ations?)?|epochs?|batch(?:es)?|global|local|model|loss|grad|norm|learning|rate|time|tokens"
    r"|avg|average|mean|total|current|running|smoothed|final|last|lm|cross|entropy|metrics|stats|results"
    r"|finished|completed|done|end|skip(?:ped|ping)|at|in|on|of|for|with|per|and"
)
_SENTENCE_WORDS = re.compile(
    r"\b(?:i|my|me|we|our|you|your|it|they|this|that|the|an|is|are|was|be|why|how|what|when|if|but|because"
    r"|not|says?|shows?|prints?|gets?|means?|check(?:s|ing)?|return|assert|raise)\b|[?\uff1f]"
)


@lru_cache(maxsize=256)  # a record begins alike at every step, however its other numbers vary
def is_only_mentioned(before: str, after: str) -> bool:
    """Whether a `name: value` pair is part of some text, given the masks of what stands around it."""
    head = _outside_quotes(before)
    if head is None or _FRAMED.match(head) or _TEXT_FIELD.search(head):
        return True
    counters = list(_COUNTER.finditer(head))
    # Whatever comes before the record's counter may be the logger's preamble.
    start = counters[0].start() if counters else 0
    preamble, record = _without_fields(head[:start]), _without_fields(head[start:])
    return (
        bool(_SENTENCE_WORDS.search(f"{preamble},{record}"))
        or any(_count_strange_words(phrase) > 1 for phrase in _PHRASE.findall(record))
        or _goes_on_as_a_sentence(after, has_counter=bool(counters))
    )


def _outside_quotes(before: str) -> str | None:
    """Return the text with each quoted string as a 0, or None if a quote is still open at its end."""
    parts, done = [], 0
    for quote in _QUOTE.finditer(before):
        if not quote["closed"]:
            is_log_message = _LOG_MESSAGE_KEY.search(before[: quote.start()][-16:])
            return _outside_quotes(before[quote.end() :].replace('\\"', '"')) if is_log_message else None
        parts += [before[done : quote.start()], " 0 "]
        done = quote.end()
    return "".join([*parts, before[done:]])


def _without_fields(text: str) -> str:
    return _FIELD.sub(",", _BRACKETS.sub(" ", text))


def _count_strange_words(phrase: str) -> int:
    return sum(not _LOG_WORDS.fullmatch(word) for word in _WORD.findall(phrase))


def _goes_on_as_a_sentence(after: str, has_counter: bool) -> bool:
    match = _NEXT_PHRASE.match(after)
    assert match is not None
    if match["next"].endswith((":", "=", "/")):  # the words are the next field's name
        return False
    words, has_field, _ = _without_fields(match["words"]).partition(",")
    if _SENTENCE_WORDS.search(words if has_field else words + match["next"]):
        return True
    stands_alone = not (has_counter or match["pause"])
    return stands_alone and (_count_strange_words(words) > 0 or match["words"].startswith("after "))
