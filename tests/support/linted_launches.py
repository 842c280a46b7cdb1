"""Small projects in the working directory, and the findings on their launches."""

import contextlib
import io
import json
import os
from pathlib import Path
from types import SimpleNamespace

from ds_guard.cli.main import validate_config_main


def write_files(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    return os.getcwd()


def launch_findings(entry, *flags):
    """What `validate-config` reports, but for the training script, which most examples leave out."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert validate_config_main([entry, "--format", "json", *flags]) in (0, 1)
    findings = [SimpleNamespace(**finding) for finding in json.loads(output.getvalue())["findings"]]
    return [one for one in findings if (one.rule, one.key) != ("missing-path", "train.py")]
