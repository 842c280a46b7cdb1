"""No value in a launch, or in a file that it names, ends in a traceback."""

import json
import random

import pytest

from ds_guard.knowledge.launchers import SYNTAX
from ds_guard.launch.trainer_arguments import ARGUMENTS
from ds_guard.lint.rules.accelerate_file import BLOCK_KEYS, TOP_LEVEL_KEYS
from ds_guard.lint.rules.examples import trainer
from tests.support.linting import project_fixture  # noqa: F401

ODD = [
    "auto",
    "gpu",
    "",
    "1:4",
    "0,1",
    "${X}",
    -1,
    0,
    1,
    2,
    1.5,
    1e400,
    True,
    False,
    None,
    [],
    [0, "a"],
    {"a": 1},
]
LIGHTNING = (
    "devices",
    "num_nodes",
    "precision",
    "accelerator",
    "gradient_clip_val",
    "accumulate_grad_batches",
)
HEAD = "#!/bin/bash\n#SBATCH --gpus-per-node=2\nexport CUDA_VISIBLE_DEVICES=0,1\n"


def odd_keys(draw, names):
    return {name: draw.choice(ODD) for name in draw.sample(sorted(names), 3)}


def as_flags(keys):
    return " ".join(f"--{name} '{value}'" for name, value in keys.items())


@pytest.mark.parametrize("seed", range(4))
def test_odd_values(project, seed):
    draw = random.Random(seed)
    project.write("ds.json", json.dumps(trainer()))
    for _ in range(25):
        sizes = {name: draw.choice(ODD) for name in ("num_processes", "num_machines")}
        block = {"distributed_type": "DEEPSPEED", "deepspeed_config": odd_keys(draw, BLOCK_KEYS)}
        arguments = odd_keys(draw, ARGUMENTS) | {"deepspeed": "ds.json", "output_dir": "out"}
        files = {
            "accelerate.yaml": odd_keys(draw, TOP_LEVEL_KEYS) | sizes | block,
            "factory.yaml": {"model_name_or_path": "m", "stage": "sft"} | arguments,
            "fit.yaml": {"trainer": odd_keys(draw, LIGHTNING) | {"strategy": "deepspeed_stage_2"}},
        }
        for name, data in files.items():
            project.write(name, "".join(f"{key}: {json.dumps(value)}\n" for key, value in data.items()))
        launcher = draw.choice(["deepspeed", "torchrun"])
        options = as_flags(odd_keys(draw, SYNTAX[launcher].abbreviable))
        commands = [
            "accelerate launch --config_file accelerate.yaml train.py --do_train",
            f"{launcher} {options} train.py {as_flags(arguments)}",
            "llamafactory-cli train factory.yaml",
        ]
        project.write("run.sh", HEAD + "\n".join(commands))
        assert project.report(".", "--advice", "--gpu-memory", "80")["launches"]
