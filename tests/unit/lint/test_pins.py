"""What follows from the releases that a project pins."""

import json
import os

import pytest

from ds_guard.config.schema import known_releases
from ds_guard.fit.source import Source
from ds_guard.lint.api import target_release
from ds_guard.lint.options import LintOptions
from ds_guard.lint.project.requirements import Pins
from ds_guard.lint.rules.examples import trainer, zero
from tests.support import ROOT
from tests.support.linting import CLEAN, project_fixture  # noqa: F401

STOCK = """\
from transformers import HfArgumentParser, Trainer, TrainingArguments
(args,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
Trainer(args=args).train()
"""
MICS = json.dumps(zero(3, mics_shard_size=2, stage3_gather_16bit_weights_on_model_save=True))


def launch_findings(project, pins, flags="", stage=2, script=STOCK, launcher="torchrun --nproc_per_node 2"):
    project.write("requirements.txt", pins.replace(" ", "\n"))
    project.write("train.py", script)
    project.write("ds.json", json.dumps(trainer(zero_optimization={"stage": stage})))
    project.write("run.sh", f"{launcher} train.py --deepspeed ds.json --output_dir out {flags}\n")
    rules = "release-conflict,removed-trainer-flag,upstream-bug"
    return project.report("run.sh", "--select", rules)["findings"]


def loud(findings):
    return [(one["severity"], one["key"]) for one in findings if one["severity"] != "advice"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("requirements.txt", "deepspeed==0.16.9\n"),
        ("requirements/train.txt", "\ufeffDeepSpeed >=0.15, <0.17  # MiCS\r\n"),
        ("pyproject.toml", '[project]\ndependencies = ["deepspeed~=0.16.1"]\n'),
        ("pyproject.toml", '[tool.poetry.dependencies]\ndeepspeed = { version = "^0.16.1" }\n'),
        ("pyproject.toml", '[project.optional-dependencies]\ndeepspeed = ["deepspeed>=0.10,<=0.16.9"]\n'),
        ("requirements.txt", 'deepspeed<0.17\ndeepspeed==0.19.9; sys_platform == "darwin"\n'),
        ("setup.py", "setup(install_requires=['deepspeed<=0.16.9'])\n"),
    ],
)
def test_a_pin_holds_for_a_config_that_nothing_launches(project, name, content):
    project.write("configs/mics.json", MICS)
    assert project.rules("configs/mics.json") == ["removed-key"]
    project.write(name, content)
    for target in (".", "configs/mics.json"):
        outcome = project.run(target)
        assert outcome.status == 0
        assert "(DeepSpeed 0.16.9)" in outcome.out
        assert "the project pins DeepSpeed" in outcome.err
    assert project.rules(".", "--deepspeed-version", known_releases()[-1]) == ["removed-key"]


TORCH = "torch==2.4.0"


@pytest.mark.parametrize(
    ("files", "pinned"),
    [
        ({"requirements.txt": "DeepSpeed[x] == 0.18.2 ; os_name=='posix' # a\r\n"}, "deepspeed 0.18.2"),
        ({"requirements.txt": "deepspeed==0.18.2\n".encode("utf-16")}, "deepspeed 0.18.2"),
        ({"requirements.txt": "tqdm\rdeepspeed==0.18.2\r"}, "deepspeed 0.18.2"),
        ({"pyproject.toml": 'dependencies = ["tqdm", "deepspeed==0.17.6"]'}, "deepspeed 0.17.6"),
        ({"environment.yml": "dependencies:\n  - pip:\n    - deepspeed==0.17.6"}, "deepspeed 0.17.6"),
        (
            {"environment.yml": "dependencies:\n- pytorch::pytorch=2.4.0=py3\n- pytorch-cuda=12"},
            "torch 2.4.0",
        ),
        ({"requirements.txt": "# deepspeed==0.18.2\ndeepspeed-mii==0.1.0"}, ""),
        (
            {"requirements.txt": "deepspeed==0.18.2", "setup.py": "['deepspeed==0.17.6']"},
            "deepspeed >=0.17.6,<0.18.3",
        ),
        (
            {"requirements.txt": "deepspeed==0.18.2", "jobs/requirements.txt": "deepspeed>=0.19"},
            "deepspeed >=0.19.0",
        ),
        (
            {"requirements.txt": "-r a/b.txt", "a/b.txt": "-c c.txt\n-r b.txt", "a/c.txt": TORCH},
            "torch 2.4.0",
        ),
        ({"requirements.txt": "# -r b.txt\n-r absent.txt", "b.txt": TORCH}, ""),
        ({"requirements.txt": "deepspeed", "requirements-vllm.txt": TORCH}, ""),
        ({"requirements.txt": TORCH, "requirements-train.txt": "deepspeed"}, "torch 2.4.0"),
        ({"requirements/base.txt": TORCH, "requirements/train.txt": "deepspeed\n-r base.txt"}, "torch 2.4.0"),
    ],
)
def test_which_requirements_count(project, files, pinned):
    os.mkdir(".git")
    for name, content in files.items():
        project.write(name, content)
    pins = Pins().options_for("jobs/launch.sh", LintOptions()).requirements
    assert "; ".join(f"{name} {releases}" for name, releases in pins) == pinned


def test_the_summary_names_each_release_that_was_checked(project):
    for folder, release in (("a", "0.16.9"), ("b", "0.19.9")):
        project.write(f"{folder}/ds.json", CLEAN)
        project.write(f"{folder}/requirements.txt", f"deepspeed=={release}")
    assert "(DeepSpeed 0.16.9; 0.19.9)" in project.run(".").out
    stand_in = f"(DeepSpeed 0.99.0, checked as {known_releases()[-1]})"
    assert stand_in in project.run(".", "--deepspeed-version", "0.99.0").out


def test_a_fraction_is_no_error_under_a_pin_that_rounds_it(project):
    project.write("ds.json", json.dumps(zero(2, reduce_bucket_size=1000.5)))
    assert project.run("ds.json").status == 1
    project.write("requirements.txt", "deepspeed==0.12.6")
    assert project.run("ds.json").status == 0


LORA = "--use_peft --gradient_checkpointing"
REENTRANT = """--gradient_checkpointing_kwargs '{"use_reentrant": true}'"""


@pytest.mark.parametrize(
    ("pins", "flags", "stage", "expected"),
    [
        ("deepspeed==0.14.0 torch>=2.4", "", 2, [("error", None)]),
        ("deepspeed==0.14.0 torch>=2.3", "", 2, []),
        ("deepspeed==0.14.0", "", 2, []),
        ("deepspeed pydantic<2", "", 2, []),
        ("deepspeed>=0.15 pydantic<2", "", 2, [("error", None)]),
        ("deepspeed>=0.14.0 torch>=2.4", "", 2, []),
        ("transformers==4.57.1 accelerate==1.2.1", "", 2, [("error", None)]),
        ("transformers==4.57.1 accelerate>=1.2.1", "", 2, []),
        ("transformers==4.57.1 torch==2.5.1", "", 2, []),
        ("transformers==4.57.1 torch==2.10.0", "--use_peft", 2, [("warning", "--use_peft")]),
        ("transformers==4.57.1 torch==2.10.0", "", 2, []),
        ("transformers==5.1.0 torch==2.10.0", "--use_peft", 2, []),
        ("deepspeed==0.19.1", LORA, 3, [("warning", "--gradient_checkpointing")]),
        ("deepspeed==0.19.1", f"{LORA} {REENTRANT}", 3, []),
        ("deepspeed==0.19.1 transformers==4.57.1", LORA, 3, []),
        ("deepspeed==0.19.1", LORA, 2, []),
    ],
)
def test_a_conflict_needs_every_allowed_release_and_its_settings(project, pins, flags, stage, expected):
    assert loud(launch_findings(project, pins, flags, stage)) == expected


def test_the_page_shows_a_real_finding(project):
    [finding] = launch_findings(project, "deepspeed==0.14.0 torch>=2.4")
    assert f"error[release-conflict]: {finding['message']}\n" in (ROOT / "docs/releases.md").read_text()


OLD = "--evaluation_strategy no"
OWN_FIELD = STOCK.replace("(args,)", "class Own:\n    evaluation_strategy: str\n(args,)")
IMPORTED = "from options import Own\n" + STOCK.replace("(TrainingArguments)", "((Own, TrainingArguments))")
KEEPS_THE_REST = STOCK.replace("dataclasses()", "dataclasses(return_remaining_strings=True)")


@pytest.mark.parametrize(
    ("pins", "flags", "script", "severity"),
    [
        ("transformers==4.51.0", OLD, STOCK, "error"),
        ("transformers>=5", OLD, STOCK, "error"),
        ("transformers==4.50.3", OLD, STOCK, None),
        ("transformers>=4.40", OLD, STOCK, "advice"),
        ("transformers==4.40.2", "--eval_strategy no", STOCK, "error"),
        ("transformers>=4.40", "--eval_strategy no", STOCK, None),
        ("transformers==5.27.1", OLD, OWN_FIELD, None),
        ("transformers==5.27.1", OLD, KEEPS_THE_REST, None),
        ("transformers==5.27.1", OLD, IMPORTED, "warning"),
    ],
)
def test_a_flag_that_the_pinned_trainer_lacks(project, pins, flags, script, severity):
    found = [one for one in launch_findings(project, pins, flags, script=script) if "flag" in one["rule"]]
    assert [one["severity"] for one in found] == [severity] * bool(severity)


@pytest.mark.parametrize(
    ("launcher", "rules"), [("deepspeed", ["local-rank-flag"]), ("deepspeed --no_local_rank", [])]
)
def test_the_local_rank_is_taken_for_a_subcommand(project, launcher, rules):
    assert project.rules("--command", f"{launcher} /opt/bin/swift pt --deepspeed zero2") == rules


def test_fit_takes_the_pins_but_reads_the_config_for_the_release_that_it_traces(project):
    launch_findings(project, "deepspeed==0.16.9 transformers==4.57.1")
    reading = Source("run.sh").read()
    assert str(reading.pinned_deepspeed) == "0.16.9"
    assert reading.job.pins_before("transformers", "5")
    assert reading.job.release.name == target_release(LintOptions())


def pins_of(project, files, path="ds.json"):
    project.write(".git/HEAD", "")
    for name, content in files.items():
        project.write(name, content)
    return {name: str(pin) for name, pin in Pins().options_for(path, LintOptions()).requirements}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("install.sh", "pip3 install torch==2.5.1;\npip3 install deepspeed==0.16.9  # not 0.17\n"),
        ("scripts/env.sh", "\ufeff#!/bin/sh\r\nuv pip install \\\r\n 'deepspeed==0.16.9' torch==2.5.1\r\n"),
        (
            "setup.sh",
            "pip install torch==2.5.1+cu121 && DS_BUILD_OPS=1 pip install deepspeed==0.16.9 torch\n",
        ),
        (
            "docker/Dockerfile.train",
            "FROM a\nRUN pip install torch==1.13\nFROM b\nRUN python3 -m pip install torch==2.5.1 && \\\n"
            '  # the trainer\n  pip install -U "deepspeed[sd]==0.16.9"\n',
        ),
    ],
)
def test_what_is_installed_beside_deepspeed_is_a_pin(project, name, content):
    assert pins_of(project, {name: content}) == {"deepspeed": "0.16.9", "torch": "2.5.1"}


@pytest.mark.parametrize(
    "content",
    [
        "pip install transformers==4.46.2 lmms-eval\n",
        "# pip install deepspeed==0.16.9\n",
        "echo 'try pip install deepspeed==0.16.9'\n",
        "pip install deepspeed==$VERSION\n",
        "pip install deepspeed==0.16.9\npip install -U deepspeed\n",
        "pip install deepspeed==0.16.9\npip install git+https://example.org/x/DeepSpeed.git@main\n",
        "conda activate serve\npip install torch==2.5.1\nconda activate train\npip install deepspeed\n",
        "pip install deepspeed==0.16.9\ndeepspeed train.py\n",
    ],
)
def test_other_installations_say_nothing_of_the_project(project, content):
    assert pins_of(project, {"other.sh": content}) == {}


@pytest.mark.parametrize(("required", "expected"), [(">=0.15", "0.16.9"), ("==0.18.2", "0.18.2")])
def test_an_installation_narrows_the_requirements_and_never_contradicts_them(project, required, expected):
    files = {"requirements.txt": f"deepspeed{required}", "Dockerfile": "RUN pip install deepspeed==0.16.9"}
    assert pins_of(project, files) == {"deepspeed": expected}


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ('pip install "transformers==4.51.3"\nswift sft --deepspeed zero2\n', "4.51.3"),
        ("deepspeed train.py\npip install transformers==4.51.3\n", "4.40.0"),
        ("pip install transformers==4.51.3\nconda activate train\ndeepspeed train.py\n", "4.40.0"),
        ("pip install -U transformers\ndeepspeed train.py\n", ""),
    ],
)
def test_what_a_script_installs_before_its_launch_holds_for_that_launch(project, script, expected):
    files = {"requirements.txt": "transformers==4.40.0", "run.sh": script}
    assert pins_of(project, files, "run.sh") == {"transformers": expected}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"setup/pip-requirements.txt": "deepspeed==0.16.9"}, {"deepspeed": "0.16.9"}),
        ({"environments/environment-gpu.yaml": "- pip:\n  - deepspeed==0.16.9"}, {"deepspeed": "0.16.9"}),
        ({"deepspeed_reqs.txt": "deepspeed==0.16.9"}, {"deepspeed": "0.16.9"}),
        ({"docs_reqs.txt": "torch==2.5.1"}, {}),
        ({"docker/requirements.txt": "torch==2.5.1"}, {}),
        ({"src/requirements.txt": "deepspeed==0.16.9\ntorch==2.5.1"}, {"deepspeed": "0.16.9"}),
        ({"docker/gpu/requirements.txt": "deepspeed==0.16.9"}, {"deepspeed": "0.16.9"}),
        ({"src/requirements.txt": "deepspeed==0.16.9", "requirements.txt": "deepspeed"}, {}),
        ({"demo/requirements.txt": "deepspeed==0.16.9"}, {}),
        ({"version.txt": "0.16.9\n", "deepspeed/runtime/engine.py": ""}, {"deepspeed": "0.16.9"}),
        ({"version.txt": "0.16.9\n", "deepspeed/zero2.json": "{}"}, {}),
        (
            {"requirements.txt": "deepspeed>=0.16", "dev-requirements.txt": "torch==2.5.1"},
            {"deepspeed": ">=0.16.0"},
        ),
    ],
)
def test_requirements_in_a_set_up_folder_hold_for_the_project_if_they_name_deepspeed(
    project, files, expected
):
    assert pins_of(project, files) == expected


@pytest.mark.parametrize(("pin", "expected"), [("0.6.5", []), ("0.7.0", ["unknown-key"])])
def test_zero_refuses_no_key_before_it_was_a_pydantic_model(project, pin, expected):
    project.write("requirements.txt", f"deepspeed=={pin}")
    project.write("ds.json", json.dumps(zero(2, cpu_offload_params=True)))
    assert project.rules("ds.json") == expected


@pytest.mark.parametrize(("pin", "expected"), [("4.18.0", []), ("4.30.0", ["trainer-argument-ignored"])])
def test_without_accelerate_the_accumulation_follows_from_the_total_batch(project, pin, expected):
    project.write("requirements.txt", f"transformers=={pin}")
    project.write("ds.json", json.dumps(trainer(gradient_accumulation_steps=None, train_batch_size="auto")))
    assert project.rules("ds.json", "--frontend", "transformers") == expected
    project.write("train.py", STOCK)
    project.write("run.sh", "deepspeed train.py --deepspeed ds.json --gradient_accumulation_steps 4")
    assert project.rules("run.sh") == (["trainer-mismatch", *expected] if expected else [])


@pytest.mark.parametrize(
    ("library", "expected"),
    [
        ("def train():\n    HfArgumentParser(Own).parse_args_into_dataclasses()", ["warning"]),
        (
            "def train():\n    parser.parse_args_into_dataclasses(return_remaining_strings=True)",
            [],
        ),
        ("    evaluation_strategy: str = 'no'\ndef train():\n    HfArgumentParser(Own)", []),
    ],
)
def test_a_removed_flag_is_judged_with_the_code_that_the_script_imports(project, library, expected):
    head = "from transformers import HfArgumentParser, Trainer, TrainingArguments\n"
    project.write(
        "library.py", f"{head}class Own(TrainingArguments):\n    size: int = 1\n{library}\n    Trainer()"
    )
    script = "from library import train\ntrain()\n"
    findings = launch_findings(project, "transformers==4.51.0", "--evaluation_strategy no", script=script)
    assert [one["severity"] for one in findings] == expected
