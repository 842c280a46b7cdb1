"""Pieces of the example projects of the rules about launches."""

from __future__ import annotations

import json
from typing import Any

from ds_guard.lint.rules.examples import SAVES, config, trainer
from ds_guard.lint.rules.launch.report import Files

ZERO_3 = {"stage": 3, **SAVES}
TORCHRUN = "torchrun --nproc_per_node 1"


def as_json(data: dict[str, Any]) -> str:
    return "{\n" + ",\n".join(f'  "{name}": {json.dumps(value)}' for name, value in data.items()) + "\n}\n"


def trainer_script(flags: str = "", launcher: str = TORCHRUN) -> Files:
    common = "--deepspeed ds.json --output_dir out --max_steps 2"
    return {"launch.sh": f"{launcher} train.py {common}" + (f" \\\n  {flags}\n" if flags else "\n")}


def trainer_config(**keys: Any) -> Files:
    return {"ds.json": as_json(trainer(**keys))}


def plain_script(launcher: str) -> Files:
    return {"launch.sh": f"{launcher} train.py --deepspeed_config ds.json\n"}


def plain_config() -> Files:
    return {"ds.json": as_json(config())}


def argparse_script(*flags: str) -> Files:
    added = "".join(f'parser.add_argument("{flag}")\n' for flag in flags)
    return {
        "train.py": f"import argparse\n\nparser = argparse.ArgumentParser()\n{added}parser.parse_args()\n"
    }
