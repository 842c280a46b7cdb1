"""Launches that get DeepSpeed from their script, or from a file of its own, beside twins that do not."""

import json

import pytest

from ds_guard.lint.rules.examples import trainer
from tests.support.linting import project_fixture  # noqa: F401

TRAINER = "from transformers import Trainer, TrainingArguments\n%s\nTrainer(args=TrainingArguments(%s))\n"
LIGHTNING = "import lightning as L\nfrom lightning.pytorch.strategies import DeepSpeedStrategy\n%s\n"
PARSER = (
    "import argparse\nparser = argparse.ArgumentParser()\nparser.add_argument(%s)\nargs = parse(parser)\n"
)
SWITCHED = "import deepspeed\nif args.enable_deepspeed:\n    start = deepspeed.initialize\n"
IN_FUNCTION = "import transformers\ndef run():\n    transformers.TrainingArguments(deepspeed='ds.json')\n"
PLUGIN = "from accelerate import Accelerator, DeepSpeedPlugin\n"
STRATEGY = PARSER + "L.Trainer(strategy=args.how)\n# deepspeed\n"


@pytest.fixture
def report(project):
    def report(files):
        for name, content in ({"ds.json": trainer()} | files).items():
            project.write(name, content if isinstance(content, str) else json.dumps(content))
        return project.report(".")

    return report


def configs(report, file="run.sh"):
    return [launch["config"] for launch in report["launches"] if launch["file"] == file]


@pytest.mark.parametrize(
    ("command", "script", "expected"),
    [
        ("torchrun train.py", TRAINER % ("", "deepspeed='ds.json'"), ["ds.json"]),
        ("python train.py", TRAINER % ("", "deepspeed='ds.json'"), ["ds.json"]),
        ("python -m train", TRAINER % ("CONFIG = 'ds.json'", "deepspeed=CONFIG"), ["ds.json"]),
        ("python train.py", TRAINER % ("", "deepspeed={'train_batch_size': 8}"), [None]),
        ("python train.py", TRAINER % ("", "deepspeed='elsewhere.json'"), [None]),
        ("torchrun train.py", TRAINER % ("", "deepspeed=None"), []),
        ("torchrun train.py", TRAINER % ("", "deepspeed='ds.json' if large else None"), []),
        ("torchrun train.py", TRAINER % ("C = None\nif large:\n    C = 'ds.json'", "deepspeed=C"), []),
        ("torchrun train.py", TRAINER % ("# deepspeed='ds.json'", ""), []),
        ("torchrun train.py --zero ds.json", TRAINER % ("", "deepspeed=args.zero"), ["ds.json"]),
        ("torchrun train.py", TRAINER % ("", "deepspeed=args.zero"), []),
        (
            "python train.py",
            TRAINER % (PARSER % "'--zero', default='ds.json'", "deepspeed=args.zero"),
            [None],
        ),
        ("python train.py", LIGHTNING % "L.Trainer(strategy=DeepSpeedStrategy(stage=2))", [None]),
        ("python train.py", LIGHTNING % "L.Trainer(strategy='deepspeed_stage_2')", [None]),
        ("python train.py", LIGHTNING % "L.Trainer(strategy=DeepSpeedStrategy() if large else 'ddp')", []),
        ("python train.py", LIGHTNING % (STRATEGY % "'--how', default='deepspeed_stage_1'"), [None]),
        ("python train.py --how ddp", LIGHTNING % (STRATEGY % "'--how', default='deepspeed_stage_1'"), []),
        ("python train.py", LIGHTNING % (STRATEGY % "'--how', default='ddp'"), []),
        (
            "accelerate launch train.py",
            PLUGIN + "Accelerator(deepspeed_plugin={'a': DeepSpeedPlugin()})",
            [None],
        ),
        ("accelerate launch train.py", PLUGIN + "if large:\n    plugin = DeepSpeedPlugin()", []),
        ("torchrun train.py --enable_deepspeed", SWITCHED, [None]),
        ("torchrun train.py", PARSER % "'--enable_deepspeed', default=True" + SWITCHED, [None]),
        ("torchrun train.py", PARSER % "'--enable_deepspeed', action='store_true'" + SWITCHED, []),
        ("torchrun train.py ++use_deepspeed=false ++deepspeed_config=ds.json", SWITCHED, []),
        ("torchrun train.py --use_deepspeed False --deepspeed_config ds.json", SWITCHED, []),
        ("python train.py --zero-stage 2", "import deepspeed\n", [None]),
        ("python train.py --zero-stage 2", "import colossalai\n", []),
        ("python train.py", "def main():\n    run()\nmain()\n" + IN_FUNCTION, ["ds.json"]),
        ("python train.py", IN_FUNCTION + "if args.backend == 'ds':\n    run()\n", [None]),
        ("python train.py", IN_FUNCTION + "os.chdir(here)\nrun()\n", [None]),
        ("python train.py", IN_FUNCTION + "json.dump(made, open('ds.json', 'w'))\nrun()\n", [None]),
        (
            "torchrun train.py",
            "C = 'ds.json'\n" + IN_FUNCTION.replace("()", "(C)").replace("'ds.json'", "C"),
            [],
        ),
        ("python train.py --zero ds.json", TRAINER % ("args.zero = None", "deepspeed=args.zero"), []),
        ("torchrun train.py --engine ds.json", "import library\n", [None]),
        ("python train.py --input ds.json", "import library\n", []),
    ],
)
def test_a_script_may_choose_deepspeed_itself(report, command, script, expected):
    found = report({"run.sh": command, "train.py": script})
    assert configs(found) == expected
    assert [one for one in found["findings"] if one["severity"] == "error"] == []


def test_a_page_that_only_names_such_a_script_is_read(report):
    files = {"README.md": "```\npython train.py\n```\n", "train.py": TRAINER % ("", "deepspeed='ds.json'")}
    assert configs(report(files), "README.md") == ["ds.json"]


def test_the_config_in_the_code_is_held_against_the_flags(report):
    script = TRAINER % ("", "deepspeed='ds.json', max_grad_norm=args.max_grad_norm")
    files = {"ds.json": trainer(gradient_clipping=1.0), "train.py": script}
    for norm, rules in ((0.5, ["trainer-mismatch"]), (1.0, [])):
        found = report(files | {"run.sh": f"torchrun train.py --max_grad_norm {norm}"})
        assert [one["rule"] for one in found["findings"]] == rules


@pytest.mark.parametrize(
    ("settings", "count"),
    [
        ("deepspeed:\n  zero_optimization:\n    stage: 2\n", 1),
        ("run:\n  deepspeed: ds.json\n", 1),
        ("use_deepspeed: false\nrun:\n  deepspeed: ds.json\n", 0),
        ("deepspeed:\n  desc: null\n  value: ds.json\n", 0),
        ("jobs:\n  deepspeed:\n    runs-on: linux\n", 0),
    ],
)
def test_a_file_of_the_programs_own_is_a_launch_whose_config_is_unknown(report, settings, count):
    found = report({"run.sh": "torchrun train.py --base a.yaml b.yaml", "train.py": "", "b.yaml": settings})
    assert (configs(found), configs(found, "b.yaml")) == ([None] * count, [None] * count)
    assert [one["what"] for one in found["unknown"]] == ["config"] * 2 * count


@pytest.mark.parametrize(
    ("cells", "rules"),
    [
        (["NORM = '0.5'"], ["trainer-mismatch"]),
        (["NORM = 2  # for now"], ["trainer-mismatch"]),
        (["NORM = 1"], []),
        (["NORM = 2", "NORM = 1"], []),
        (["NORM = 2", "NORM -= 1"], []),
        (["NORM = 2", "for NORM in [1]: pass"], []),
        (["NORM = 2", "NORM, other = 1, 1"], []),
        (["NORM = 2 - 1"], []),
        (["NORM = 2", "if large: NORM = 1"], []),
        (["NORM = 2", "from settings import NORM"], []),
        (["%%writefile settings.py\nNORM = 2"], []),
    ],
)
def test_a_notebooks_constant_is_filled_in_if_it_is_bound_once(report, cells, rules):
    launch = "!torchrun train.py --deepspeed ds.json --output_dir out --max_grad_norm {NORM}"
    notebook = {"cells": [{"cell_type": "code", "source": source} for source in [*cells, launch]]}
    found = report({"ds.json": trainer(gradient_clipping=1.0), "run.ipynb": notebook, "train.py": ""})
    assert configs(found, "run.ipynb") == ["ds.json"]
    assert [one["rule"] for one in found["findings"]] == rules


def test_a_loops_rounds_are_listed_once_where_they_look_alike(report):
    script = "for seed in 1 2 3; do deepspeed train.py --deepspeed ds.json --seed $seed; done"
    assert configs(report({"run.sh": script})) == ["ds.json"]


OWN_FIELD = "from transformers import *\nclass Own(%s):\n    deepspeed: str = %s\nTrainer(args=parse(Own))\n"
SWITCHED_VALUE = TRAINER % ("", "deepspeed='ds.json' if args.use_deepspeed else None")


@pytest.mark.parametrize(
    ("command", "script", "expected"),
    [
        ("torchrun train.py", OWN_FIELD % ("TrainingArguments", "field(default='ds.json')"), [None]),
        ("torchrun train.py", OWN_FIELD % ("TrainingArguments", "None"), []),
        ("torchrun train.py", OWN_FIELD % ("object", "'ds.json'"), []),
        ("torchrun train.py --use_deepspeed", SWITCHED_VALUE, ["ds.json"]),
        ("torchrun train.py", SWITCHED_VALUE, []),
        (
            "torchrun train.py --z ds.json",
            TRAINER % ("", "deepspeed=args.z if args.z else None"),
            ["ds.json"],
        ),
        ("torchrun train.py +trainer.deepspeed=ds.json", TRAINER % ("", "**cfg.trainer"), ["ds.json"]),
        ("torchrun train.py deepspeed=a.json deepspeed=ds.json", TRAINER % ("", "**cfg"), ["ds.json"]),
        ("torchrun train.py a.deepspeed=a.json b.deepspeed=ds.json", TRAINER % ("", "**cfg"), [None]),
        ("torchrun train.py -m deepspeed=ds.json,a.json", TRAINER % ("", "**cfg"), [None]),
        ("torchrun train.py trainer.deepspeed=null", TRAINER % ("", "**cfg.trainer"), []),
    ],
)
def test_a_field_a_conditional_value_or_an_override_names_the_config(report, command, script, expected):
    assert configs(report({"run.sh": command, "train.py": script})) == expected


@pytest.mark.parametrize(("key", "expected"), [("deepspeed", ["ds.json"]), ("logging_dir", [])])
def test_plain_python_is_given_its_arguments_as_json(report, key, expected):
    arguments = {"output_dir": "out", "learning_rate": 1e-5, key: "ds.json"}
    files = {"run.sh": "python train.py args.json", "train.py": TRAINER % ("", ""), "args.json": arguments}
    assert configs(report(files)) == expected


@pytest.mark.parametrize(("code", "expected"), [("import deepspeed\n", [None]), ("'deepspeed'\n", [])])
def test_shared_settings_make_a_launch_only_of_a_script_that_uses_deepspeed(report, code, expected):
    files = {"run.sh": "python step.py --config all.yaml", "all.yaml": "deepspeed: ds.json", "step.py": code}
    assert configs(report(files)) == expected


@pytest.mark.parametrize(
    ("choice", "expected"), [("deepspeed_stage_2", [None]), ("ddp", []), ("deepspeed-mii", [])]
)
def test_settings_may_choose_deepspeed_by_a_value(report, choice, expected):
    assert configs(report({"own.yaml": f"strategy: {choice}\n# deepspeed\n"}), "own.yaml") == expected


def test_a_config_in_a_wrapper_is_still_a_config(project):
    project.write("ds.json", json.dumps({"deepspeed": trainer()}))
    assert "batch-size" in project.rules("ds.json")


def test_a_programs_own_json_settings_are_no_config_even_if_they_are_named(project):
    project.write("own.json", json.dumps({"seed": 1, "deepspeed": {"deepspeed_config_file": "ds.json"}}))
    found = project.report("own.json")
    assert found["findings"] == []
    assert configs(found, "own.json") == [None]


@pytest.mark.parametrize(
    ("flag", "default", "expected"),
    [("", "'ds.json'", [None]), ("", "None", []), ("--zero none", "'ds.json'", [])],
)
def test_fire_makes_an_option_of_a_parameter(report, flag, default, expected):
    script = (
        f"import fire, transformers\ndef train(seed, zero={default}):\n"
        "    transformers.Trainer(args=transformers.TrainingArguments(deepspeed=zero))\nfire.Fire(train)\n"
    )
    assert configs(report({"run.sh": f"torchrun train.py {flag}", "train.py": script})) == expected


@pytest.mark.parametrize(
    "text", ["backend: deepspeed", "strategy:\n  _target_: lightning.pytorch.strategies.DeepSpeedStrategy"]
)
def test_a_walk_lists_settings_that_name_deepspeed_as_a_backend_or_a_class(report, text):
    assert configs(report({"own.yaml": text}), "own.yaml") == [None]
