"""Less usual ways to name a config, misspelt keys of recipes, and what is said to be unknown."""

import ast
import importlib.util
import json
from pathlib import Path

import pytest
import yaml

from ds_guard.knowledge.launchers import TRL_PRESETS
from tests.support.linting import CLEAN, WITH_ERROR, project_fixture  # noqa: F401
from tests.unit.cli.test_pages import CONFIG, FLAG, RIGHT, START, WRONG, lint, said

LLAMAFACTORY = (
    "model_name_or_path: a/b\nfinetuning_type: full\nper_device_train_batch_size: 2\ndeepspeed: ds.json\n"
)
RECIPES = {
    "llamafactory": LLAMAFACTORY,
    "swift": "model: a/b\ntuner_type: full\ndeepspeed: zero2\n",
    "axolotl": "base_model: a/b\nmicro_batch_size: 2\ndeepspeed: ds.json\n",
    "trainer": "output_dir: out\nper_device_train_batch_size: 2\ndeepspeed: ds.json\n",
}


def test_json_under_a_yaml_name_is_found_and_fixed(project):
    project.write("ds.yaml", WITH_ERROR)
    assert project.rules() == ["unknown-key"]
    project.run("--fix")
    assert Path("ds.yaml").read_text() == CLEAN


@pytest.mark.parametrize(
    ("command", "source", "is_launch"),
    [
        ("python fit.py --strategy deepspeed_stage_2", "", True),
        ("python fit.py --strategy deepspeed_stage_$STAGE", "", True),
        ("srun python fit.py", "import pytorch_lightning as pl\npl.Trainer.from_argparse_args(args)\n", True),
        ("python fit.py", "import lightning as L\nL.Trainer(strategy='deepspeed')\n", True),
        ("python fit.py --strategy ddp", "import lightning as L\nL.Trainer()\n", False),
        ("python fit.py", "import json\n", False),
    ],
)
def test_lightning_takes_its_config_from_its_variable(project, command, source, is_launch):
    script = f"export PL_DEEPSPEED_CONFIG_PATH=ds.json\n{command}\n"
    report = lint(
        project, {"run.sh": script, "fit.py": source, "ds.json": '{"zero_optimization": {"stage": 2}}'}
    )
    assert [one["config"] for one in report["launches"]] == ["ds.json"] * is_launch
    assert said(report) == [("ds.json", "error", "batch-size")] * (source == "import json\n")


@pytest.mark.parametrize("size", [2, 3, None])
def test_nested_flags_are_the_trainers(project, size):
    flags = "--training_arguments.deepspeed ds.json --training_arguments.output_dir out --learning_rate 1"
    flags += f" --training_arguments.{FLAG[2:]} {size}" if size else f" {WRONG}"
    report = lint(project, {"run.sh": f"python -m main {flags}\n"})
    assert [one["config"] for one in report["launches"]] == ["ds.json"]
    assert [one["key"] for one in report["findings"]] == [f"--training_arguments.{FLAG[2:]}"] * (size == 3)


@pytest.mark.parametrize(
    ("command", "configs"),
    [
        ("xtuner train recipe.py --deepspeed deepspeed_zero2", [None]),
        ("srun $OPTIONS mytool fit --deepspeed ds.json", ["ds.json"]),
        ("$LAUNCHER train.py --deepspeed_config ds.json", ["ds.json"]),
        ("python main.py --use_deepspeed", [None]),
        ("python main.py --deepspeed_stage 3", [None]),
        ("torchrun main.py --backend deepspeed", [None]),
        ("python main.py trainer.strategy=deepspeed_stage_2", [None]),
        ("deepspeed main.py --config own.yaml", ["ds.json"]),
        ("torchrun main.py --config own.yaml", [None]),
        ("yq own.yaml; vim own.yaml; deepspeed --help", []),
        ("accelerate launch --config_file /elsewhere/zero3.yaml main.py", [None]),
        ("accelerate launch --config_file /deepspeed/ddp.yaml main.py", []),
        ("python main.py --use_deepspeed false", []),
        ("python convert.py --deepspeed_checkpoint out", []),
        ("python -m pip install --no-binary deepspeed deepspeed", []),
        ("pytest tests --deepspeed", []),
        ("bash absent.sh --deepspeed ds.json", []),
        ("docker run image torchrun main.py --deepspeed ds.json", []),
    ],
)
def test_a_programs_own_ways_to_ask_for_deepspeed(project, command, configs):
    files = {
        "run.sh": command + "\n",
        "main.py": "",
        "own.yaml": "engine:\n  ds_config: ds.json\n",
        "ds.json": CLEAN,
    }
    report = lint(project, files | {"train.py": ""})
    commands = [one for one in report["launches"] if one["file"] == "run.sh"]
    assert ([one["config"] for one in commands], said(report)) == (configs, [])


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_trls_presets_hold_what_its_files_do(project, stage):
    folder = Path(importlib.util.find_spec("trl").origin).parent / "accelerate_configs"
    real, ours = yaml.safe_load((folder / f"zero{stage}.yaml").read_text()), dict(TRL_PRESETS[f"zero{stage}"])
    assert ours.pop("deepspeed_config").items() <= real["deepspeed_config"].items()
    assert ours.items() <= real.items()
    start = f"trl sft --model_name_or_path a/b --accelerate_config zero{stage}"
    report = lint(project, {"run.sh": f"{start}\n{start} --num_processes 2\n{start[:-5]}fsdp1\n"})
    assert [one["world_size"] for one in report["launches"]] == [8, 2]
    assert (said(report), report["unknown"]) == ([], [])


@pytest.mark.parametrize(
    ("directory", "is_here"),
    [
        ("$ROOT", True),
        ("$WORK/project", True),
        ("/home/me/project", True),
        ("$WORK/other", False),
        ("/opt/other", False),
        ("../other", False),
    ],
)
def test_a_directory_of_another_name_is_another_project(project, directory, is_here):
    files = {
        "project/run.sh": f"cd {directory}\n{START} {WRONG}\n",
        "project/ds.json": CONFIG,
        "project/train.py": "",
    }
    report = lint(project, files | {"project/.git/HEAD": ""}, "project")
    assert said(report) == [("project/run.sh", "error", "trainer-mismatch")] * is_here


@pytest.mark.parametrize(
    ("name", "text", "is_overridden"),
    [
        ("run.sh", "for one in recipes/*.yaml; do\n  llamafactory-cli train $one %s=2\ndone\n", True),
        ("run.sh", "llamafactory-cli train recipes/${NAME}.yaml %s=2\n", True),
        ("README.md", "```bash\nllamafactory-cli train recipes/sft.yaml %s=2\n```\n", True),
        ("run.sh", "deepspeed train.py $FLAGS --%s 2\n", False),
        ("run.sh", "llamafactory-cli train others/${NAME}.yaml %s=2\n", False),
        ("run.sh", "llamafactory-cli train recipes/${NAME}.yaml seed=2 # %s\n", False),
    ],
)
def test_what_a_loop_or_a_page_overrides_is_unknown_in_the_recipe(project, name, text, is_overridden):
    report = lint(project, {"recipes/sft.yaml": LLAMAFACTORY.replace(": 2", ": 3"), name: text % FLAG[2:]})
    assert said(report) == [("recipes/sft.yaml", "error", "trainer-mismatch")] * (not is_overridden)


@pytest.mark.parametrize("framework", RECIPES)
@pytest.mark.parametrize("slip", ["lerning_rate", "learning_rtae", "learnning_rate", "Learning_rate"])
def test_a_slip_in_a_recipes_key_is_a_warning(project, framework, slip):
    report = lint(project, {"sft.yaml": f"{RECIPES[framework]}{slip}: 1.0e-5\n"})
    assert [(one["severity"], one["line"], one["help"]) for one in report["findings"]] == [
        ("warning", RECIPES[framework].count("\n") + 1, 'did you mean "learning_rate"?')
    ]


@pytest.mark.parametrize(
    ("framework", "key"),
    [
        ("llamafactory", "evaluation_strategy"),  # of older releases
        ("swift", "lora_lr_ratio"),
        ("swift", "learning_rat"),  # argparse takes these two
        ("swift", "learning-rate"),
        ("trainer", "adam_beta3"),
        ("trainer", "my_own_setting"),
        ("axolotl", "save_stepz"),  # the plugin's
    ],
)
def test_a_real_key_is_no_slip(project, framework, key):
    files = {
        "sft.yaml": f"{RECIPES[framework]}{key}: 1\n",
        "src/plugin.py": "class Arguments:\n    save_stepz: int\n",
    }
    assert "misspelt-recipe-key" not in [rule for _, _, rule in said(lint(project, files))]


def test_a_recipe_is_found_although_its_key_for_deepspeed_is_misspelt(project):
    report = lint(project, {"sft.yaml": RECIPES["axolotl"].replace("deepspeed", "deepseed")})
    assert [one["help"] for one in report["findings"]] == ['did you mean "deepspeed"?']


def test_no_key_of_the_installed_trainer_is_a_slip(project):
    source = Path(importlib.util.find_spec("transformers").origin).with_name("training_args.py").read_text()
    (block,) = [node for node in ast.parse(source).body if getattr(node, "name", "") == "TrainingArguments"]
    fields = {line.target.id for line in block.body if isinstance(line, ast.AnnAssign)}
    assert "learning_rate" in fields
    recipe = "".join(f"{name}: ${{value}}\n" for name in fields - {"deepspeed"}) + "deepspeed: ds.json\n"
    report = lint(project, {"sft.yaml": recipe}, "--select", "misspelt-recipe-key")
    assert (len(report["launches"]), report["findings"]) == (1, [])


@pytest.mark.parametrize(
    ("script", "what", "words"),
    [
        ("deepspeed train.py --deepspeed $CONFIG", "config", "the config of 1 launch"),
        (f'{START} {RIGHT} "$@"', "flags", "some flags of 1 launch"),
        ("deepspeed main.py --deepspeed_config total.json", "world-size", "the world size of 1 launch"),
        ("#!/bin/zsh\ndeepspeed train.py", "commands", "the rest of 1 script"),
    ],
)
def test_the_summary_says_what_was_passed_over(project, script, what, words):
    files = {"run.sh": script + "\n", "main.py": "", "total.json": json.dumps({"train_batch_size": 8})}
    assert [(one["file"], one["what"]) for one in lint(project, files)["unknown"]] == [("run.sh", what)]
    outcome = project.run()
    assert outcome.status == 0
    assert outcome.out.startswith("No problems")
    assert f"Passed over as unknown: {words}" in outcome.out


@pytest.mark.parametrize(
    "call", ["bash jobs/middle.sh", 'N=middle\nbash "jobs/$N.sh"', "source jobs/middle.sh"]
)
@pytest.mark.parametrize("walked", [".", "outer"])
def test_a_script_that_leads_to_a_launch_through_others_is_followed(project, call, walked):
    files = {"outer/all.sh": f"export MICRO=3\n{call}\n", "jobs/middle.sh": "bash jobs/inner.sh\n"}
    files["jobs/inner.sh"] = f"{START} {FLAG} ${{MICRO:-2}}\n"
    assert ("jobs/inner.sh", "error", "trainer-mismatch") in said(lint(project, files, walked))


def test_the_summary_leaves_out_the_pin_of_a_folder_in_which_nothing_was_checked(project):
    files = {"requirements.txt": "deepspeed==0.18.9\n", "vendored/requirements.txt": "deepspeed==0.17.6\n"}
    lint(project, files | {"run.sh": f"{START} {RIGHT}\n", "vendored/README.md": "It supports DeepSpeed.\n"})
    summary = project.run().out
    assert ("0.18.9" in summary, "0.17" in summary) == (True, False)


def test_a_makefile_is_read_like_a_page(project):
    report = lint(project, {"Makefile": f"train:\n\t{START} --seed $(SEED) \\\n\t\t{WRONG}\n"})
    assert said(report) == [("Makefile", "warning", "trainer-mismatch")]


def test_a_launch_that_is_wholly_known_has_nothing_passed_over(project):
    assert lint(project, {"run.sh": f"{START} {RIGHT}\n"})["unknown"] == []
    assert "Passed over" not in project.run().out


@pytest.mark.parametrize(
    ("helper", "rules"), [("sed -i s/2/3/ ds.json", []), ("echo 'a slots=2' > hosts", ["trainer-mismatch"])]
)
def test_a_started_script_is_followed_if_it_may_edit_a_config(project, helper, rules):
    launch = f"deepspeed --hostfile hosts train.py --deepspeed ds.json {WRONG}"
    report = lint(project, {"run.sh": f"bash prepare.sh\n{launch}\n", "prepare.sh": helper + "\n"})
    assert [rule for _, _, rule in said(report)] == rules
