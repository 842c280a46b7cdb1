"""The config that Accelerate builds from a file that names none."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ds_guard.config.reading import dict_document
from ds_guard.config.schema import Release
from ds_guard.knowledge.accelerate_config import built_config
from ds_guard.knowledge.frontends import HUGGING_FACE
from ds_guard.lint.run import Run


def built_by_accelerate(settings: Mapping[str, Any], release: Release) -> Run:
    return Run(dict_document(built_config(settings), "<accelerate>"), release, HUGGING_FACE)
