"""The lint pages show what the command really prints."""

import re
import shlex

import pytest

from tests.support import ROOT
from tests.support.linting import project_fixture  # noqa: F401

DOCS = ROOT / "docs"


def blocks(page, language):
    found = re.findall(rf"^```{language}\n(.*?)^```", (DOCS / page).read_text(), re.DOTALL | re.MULTILINE)
    assert found
    return found


@pytest.mark.parametrize("page", ["linting.md", "ci.md", "launches.md"])
def test_shown_output_is_real(project, page):
    project.write("ds_config.json", blocks("linting.md", "json")[0])
    project.write("launch.sh", blocks("launches.md", "bash")[0])
    project.write("ds.json", blocks("launches.md", "json")[0])
    project.write("train.py", "")
    for block in blocks(page, "console"):
        command, _, shown = block.partition("\n")
        words = shlex.split(command.removesuffix("2>/dev/null"))[2:]
        assert project.run(*words, "--deepspeed-version", "0.20.3").out == shown


def test_the_shown_settings_are_accepted(project):
    project.write("pyproject.toml", blocks("linting.md", "toml")[0])
    assert project.run()[::2] == (0, "")
