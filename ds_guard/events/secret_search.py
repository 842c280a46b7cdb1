"""Finds passwords, tokens and keys in text.

The search takes linear time: a pattern either looks at a bounded stretch, or consumes what it has read.
"""

from __future__ import annotations

import bisect
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ds_guard.events.secret_names import LAST_WORDS, Secrecy, secrecy_of

REDACTED = "[redacted]"
_LOOK = 128
"""How many characters of a name or a value are judged."""


class Secret(NamedTuple):
    start: int
    end: int
    name: str
    """Its flag, variable or header, or else what kind of secret it is. It holds nothing of the value."""


def find_secrets(text: str) -> list[Secret]:
    """Return the secrets in order of position. They may overlap."""
    return sorted(
        [*_named_secrets(text), *_secrets_in_urls(text), *_known_forms(text, _FORMS + _COMMAND_FORMS)]
    )


def is_secret(name: str, value: str) -> bool:
    """Whether `value`, given whole as in a config, is a secret under this name."""
    return bool(value) and _qualifies(secrecy_of(name), name, value[:_LOOK])


def find_secret_words(words: Sequence[str]) -> dict[int, str]:
    """Return the place and name of each word of a command that the words before it make a secret."""
    found = {
        place: before
        for place, (before, word) in enumerate(itertools.pairwise(words), 1)
        if re.fullmatch(r"-[\w.-]+", before) and not word.startswith("-") and is_secret(before, word)
    }
    starts = list(itertools.accumulate((len(word) + 1 for word in words), initial=0))
    for secret in _known_forms(" ".join(words), _COMMAND_FORMS):
        found[bisect.bisect(starts, secret.start) - 1] = secret.name
    return found


# Values that are no secrets.

_END = r"""(?=[,;.)\]}"'`\\]*(?:\s|$)|["'&]|[,;][\w-]+=)"""
_PLACEHOLDER = (
    rf"{re.escape(REDACTED)}|(?:\$(?-i:[A-Z_][A-Z0-9_]*|[a-z_]+|\d)|\$?\{{[\w.]*(?::\?[^}}]*)?\}}"
    rf"|<[\w /|-]+>|\*+|\.\.\.){_END}|\$\(|`"
)
_NO_VALUE = re.compile(
    rf"{_PLACEHOLDER}|(?:true|false|none|null|yes|no|auto|[01]|str){_END}"
    r"|os\.(?:environ|getenv)|(?:self|args|config|cfg)\.",
    re.IGNORECASE,
)
_NUMBER = re.compile(rf"[+-]?(?:\d{{1,9}}(?:\.\d+)?(?:e[+-]?\d+)?|nan|inf){_END}", re.IGNORECASE)
# A key in base64 may begin with a slash too, but hardly with a folder in lower case.
_PATH = re.compile(
    r"(?:(?:~|\.\.?|\$\{?\w+\}?|/[a-z0-9_.-]+)(?=/)[\w./-]+|/[a-z_]+|[\w./~-]+\.(?:json|pem|key|txt|ya?ml))"
    + _END
)
_PLAUSIBLE = re.compile(r"""[\w+/-]\S{3}|\(["']""")
_RANDOM = re.compile(r"[\w+/-]*?(?:(?=[a-z]*\d)(?=\d*[a-z])[a-z\d]{16}|[a-f\d]{8}(?:-[a-f\d]{4}){3})", re.I)
_PLAIN_WORD = re.compile(rf"[A-Za-z_.-]{{1,19}}(?::|{_END})")


def _qualifies(secrecy: Secrecy, name: str, value: str) -> bool:
    """`value` begins with the value, and may go on with the text after it."""
    if secrecy is Secrecy.NONE or _NO_VALUE.match(value) or _repeats_name(name, value):
        return False
    if _PATH.match(value) and "pass" not in name.lower():
        return False
    if secrecy is Secrecy.IF_RANDOM:
        return bool(_RANDOM.match(value))
    return secrecy is Secrecy.ALL or bool(_PLAUSIBLE.match(value) and not _NUMBER.match(value))


def _repeats_name(name: str, value: str) -> bool:
    """Whether it is argparse's `--hub_token HUB_TOKEN`, or a source line's `api_key=api_key`."""
    word = _PLAIN_WORD.match(value)
    own = name.strip("-").replace("-", "_")
    return word is not None and word[0] in (own.upper(), own if "pass" not in own else None)


# Secrets that follow their name.

_QUOTE = r"""\\{0,7}["']"""
_ANNOTATION = r": ?(?:Optional\[str\]|str(?: \| None)?|SecretStr)(?= ?=)"
_NAME_END = re.compile(
    rf"(?:{LAST_WORDS})(?P<separator>"
    rf"(?:{_QUOTE}\]?|{_ANNOTATION}| provided)?[ \t]{{0,40}}(?P<sign>=(?!=)|:(?![:?=]))[ \t]{{0,40}}"
    rf"|(?P<comma>{_QUOTE},\s{{0,40}})(?=b?{_QUOTE})"
    r"|(?:[ \t]|\\\n){1,40}(?!-))(?=\S)",
    re.IGNORECASE,
)
_REVERSED_NAME = re.compile(r"([\w.-]*)(?: ([A-Za-z]+))?")
_OPENING_QUOTE = re.compile(rf"[bfr]?({_QUOTE})")
_GOES_ON_IN_PROSE = re.compile(r"(?:is|was|must|to|or|and|for|with|if)\s")
_SCHEME_AND_PLACEHOLDER = re.compile(rf"[A-Za-z]{{1,12}} (?:{_PLACEHOLDER})")
_CODE = re.compile(r"[A-Za-z_][\w.]*[(\[]")
_PROSE_OR_CALL = re.compile(r"[A-Z]?[a-z]{2,14} [a-z]{2,14}\b(?![=:])|[a-z_.]+\(")
_BARE_VALUE = re.compile(r"(?:\[[^\]\n]*|\([^)\n]*|\{[^}\n]*)?(?:\\ |\S)*")
_QUERY_VALUE = re.compile(r"[^\s&]*")
_PARAMETERS = r"""(?:="[^"\n]*|\S)+"""
_HEADER_VALUES = {
    "authorization": re.compile(
        rf"(?:(?:[A-Z][\w-]*|[a-z-]+) +(?=[^\s-]))?{_PARAMETERS}(?:(?<=,) +(?=\w+=){_PARAMETERS})*"
    ),
    "cookie": re.compile(r"\S+(?:(?<=;) +[\w.-]+=\S*)*"),
}
_CLOSERS = ",;.)]}\"'\\"


class _Name(NamedTuple):
    text: str
    word_before: str
    """In prose, the word that stands one space before it."""
    char_before: str

    @classmethod
    def ending_at(cls, text: str, end: int, earliest: int) -> _Name:
        backwards = text[max(earliest, end - _LOOK) : end][::-1]
        match = _REVERSED_NAME.match(backwards)
        assert match is not None
        return cls(match[1][::-1], (match[2] or "")[::-1], backwards[match.end(1) :][:1])

    @property
    def is_flag(self) -> bool:
        return self.text.startswith("-")

    @property
    def header_value(self) -> re.Pattern[str] | None:
        """The form of its value, if it is a header whose value has several words."""
        return _HEADER_VALUES.get(re.split("[-_.]", self.text.lower())[-1])


def _named_secrets(text: str) -> Iterator[Secret]:
    position = earliest = 0
    while match := _NAME_END.search(text, position):
        name = _Name.ending_at(text, match.start("separator"), earliest)
        quote = _OPENING_QUOTE.match(text, match.end())
        position = match.end()
        start = quote.end() if quote else position
        if _introduces_secret(name, match, text[start : start + _LOOK], quote and quote[1]):
            end = _closing_quote(text, start, quote[1]) if quote else _end_of_value(text, start, name, match)
            if end > start:
                # Without quotes its end is a guess, and may have taken in the next secret's name.
                position = earliest = end if quote else max(start, end - _LOOK // 4)
                yield Secret(start, end, name.text)


def _introduces_secret(name: _Name, match: re.Match[str], value: str, quote: str | None) -> bool:
    """Whether the name and its separator give a value, and that value is a secret."""
    if quote and value.startswith(quote):
        return False
    if name.header_value and _SCHEME_AND_PLACEHOLDER.match(value):
        return False
    secrecy = secrecy_of(name.text)
    if match["comma"]:  # a flag in an argument list, or a header in a tuple
        is_header = name.header_value or name.text.lower().startswith("x-")
        if value.startswith("-") or not (name.is_flag or is_header):
            return False
    elif match["sign"] is None:
        if not name.is_flag or (_GOES_ON_IN_PROSE.match(value) and not quote):
            return False
    elif match["sign"] == "=":
        if name.text == "PWD" or (match["separator"].endswith(" ") and _CODE.match(value) and not quote):
            return False
        if name.char_before in ("?", "&") and secrecy is Secrecy.IF_RANDOM:
            secrecy = Secrecy.ALL
    elif name.is_flag and not quote:  # argparse's "argument --token: expected one argument"
        return False
    elif name.header_value and (name.text[0].isupper() or value[:1].isupper()):
        secrecy = Secrecy.ALL
    elif name.word_before and secrecy is not Secrecy.ALL:  # "access token: abc", or "bad token: abc"
        secrecy = secrecy_of(f"{name.word_before} {name.text}")
        if secrecy is not Secrecy.ALL and _PLAIN_WORD.match(value):
            return False
    elif secrecy is not Secrecy.ALL and not (quote or name.header_value) and _PROSE_OR_CALL.match(value):
        return False
    return _qualifies(secrecy, name.text, value)


def _closing_quote(text: str, start: int, quote: str) -> int:
    """Return where a quoted value ends, or its line if it is never closed."""
    # A shell writes a quote inside quotes as '"'"' or as '\''.
    body = re.compile(rf"""(?:\\?'"'"'|'\\''|(?!{re.escape(quote)})\\?.)*""")
    return _end_of(body, text, start)


def _end_of_value(text: str, start: int, name: _Name, match: re.Match[str]) -> int:
    """Return where a value without quotes of its own ends."""
    is_in_quotes = name.char_before in ("'", '"') and match["separator"][0] in "=:"
    if is_in_quotes and (name.is_flag or name.header_value or "pass" in name.text.lower()):
        return _closing_quote(text, start, name.char_before)
    form = _QUERY_VALUE if name.char_before in ("?", "&") else name.header_value or _BARE_VALUE
    value = text[start : _end_of(form, text, start)]
    return start + len(value if value.startswith(("[", "(", "{")) else value.rstrip(_CLOSERS))


def _end_of(pattern: re.Pattern[str], text: str, start: int) -> int:
    match = pattern.match(text, start)
    return match.end() if match else start


# Secrets in URLs.

_URL_TAIL = re.compile(r"""://(?:(?!',)[^\s"])*""")
_USER = re.compile(r"://(?P<user>[^/:@]*(?:@[^/:@]*(?=:))?)(?P<sign>[:@])")
_PORT = re.compile(r"\[|(?:localhost|[^:]*\.[^:]*):\d{1,5}[/?,;]")
_URL_NAME = "a URL's password"


def _secrets_in_urls(text: str) -> Iterator[Secret]:
    """A password may hold `/`, `:` and `@`, so it is taken to reach up to the URL's last `@`."""
    for url in _URL_TAIL.finditer(text):
        last_at = text.rfind("@", url.start(), url.end())
        for match in _USER.finditer(text, url.start(), last_at + 1):
            start, user = match.start("user"), match["user"][:_LOOK]
            if match["sign"] == "@":
                # Git hosts take a token in place of the user's name.
                is_http = text.endswith(("http", "https"), 0, match.start())
                is_name = _PLAIN_WORD.match(user) or _NO_VALUE.match(user) or not user
                if _RANDOM.match(user) or (is_http and not is_name):
                    yield Secret(start, match.end("user"), _URL_NAME)
            elif not _PORT.match(text[start : start + _LOOK]):
                password = text[match.end() : min(last_at, match.end() + _LOOK)]
                if not re.match(_PLACEHOLDER, password.partition("@")[0]):
                    yield Secret(start, last_at, _URL_NAME)
                    break


# Secrets that are known by their form, or by the words before them. Group 1 is the secret.

_FORMS = [
    (name, re.compile(pattern))
    for name, pattern in (
        ("a Hugging Face token", r"(hf_[A-Za-z0-9]{30,})"),
        ("a GitHub token", r"(gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{20,})"),
        (
            "an API token",
            r"\b((?:glpat-|xox[abprs]-|wandb_v1_|AIza|sk-(?=[\w-]{0,80}?[^\W_]{16}))[\w-]{20,})",
        ),
        ("an AWS key", r"\b((?:AKIA|ASIA)[A-Z0-9]{16})\b"),
        ("a JSON web token", r"(?<![\w-])(eyJ[\w-]{8,}\.eyJ[\w-]+\.[\w-]*)"),
        ("a bearer token", r"\b[Bb]earer {1,40}(?![a-z]{1,19}(?:[\s.,]|$))([\w.~+/=-]{8,})"),
        ("a private key", r"(?s)-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----\s*(.+?)(?=\s?-----END|\Z)"),
        (
            "a webhook's address",
            r"(?:hooks\.slack\.com/services|discord(?:app)?\.com/api/webhooks)/([\w/-]+)",
        ),
        ("a Telegram token", r"api\.telegram\.org/bot(\d+:[\w-]+)"),
        (
            "an XML element",
            r"(?i)<\w{0,40}(?:password|secret|secretaccesskey|sessiontoken|apikey)>(?!\[r)([^<\s]+)(?=</)",
        ),
    )
]
# In these, a space also stands for what parts the words of a printed list.
_COMMAND_FORMS = [
    (name, re.compile(before.replace(" ", r"""(?: |["'], ["'])""") + r"""["']?(?![$\[<-])([^\s"']+)"""))
    for name, before in (
        ("the key of `wandb login`", r"wandb login (?:--\w{1,20} ){0,3}(?=[\w-]{20})"),
        ("curl's --user", r"""curl(?: .{0,200}?)? (?:-u|--user)(?: |=)["']?[\w.@-]{1,80}:"""),
        ("the password of `sshpass`", r"sshpass -p(?: |(?!['\"]))"),
        (
            "the password of a `login`",
            r"(?:docker|podman|registry) login(?: (?:(?!-p)[^;|&\n]){0,200}?)? -p ",
        ),
        ("the key of `aws configure`", r"configure set [\w.-]{0,80}aws_(?:secret_access_key|session_token) "),
    )
]


def _known_forms(text: str, forms: list[tuple[str, re.Pattern[str]]]) -> Iterator[Secret]:
    for name, form in forms:
        for match in form.finditer(text):
            yield Secret(*match.span(1), name)
