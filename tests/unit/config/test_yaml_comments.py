"""The YAML reader skips comments faster than PyYAML, and must find the same tokens in the same places."""

import random

import yaml

from ds_guard.config.yaml_parser import _LocatingLoader

PIECES = [
    "a: ",
    "- ",
    "b",
    "#",
    "# c",
    " ",
    "  ",
    "\t",
    "\n",
    "\n",
    "\r\n",
    "\x85",
    "[",
    "]",
    ",",
    "'",
    "|",
    "\ufeff",
]


def tokens(text, loader):
    try:
        return [(repr(one), one.start_mark.index, one.start_mark.column) for one in yaml.scan(text, loader)]
    except yaml.YAMLError as error:
        return str(error)


def test_the_tokens_are_pyyamls():
    draw = random.Random(0)
    for _ in range(5000):
        text = "".join(draw.choices(PIECES, k=draw.randrange(1, 14)))
        assert tokens(text, _LocatingLoader) == tokens(text, yaml.SafeLoader), repr(text)
