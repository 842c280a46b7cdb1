"""Other ways to write a launch: each is found, and judged with the values that it will really have."""

import json

import pytest

from tests.support.linting import project_fixture  # noqa: F401
from tests.unit.cli.test_validate_launches import AUTO, LAUNCH, PINNED, RECIPE, errors

START = LAUNCH.replace("%d", "${MICRO:-4}")
SHARDS = [f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in range(4)]
FOR_LIGHTNING = '{"zero_optimization": {"stage": 2}}'


def lint(project, files, *flags):
    script = "from transformers import Trainer, TrainingArguments\nTrainer()\n"
    for name, text in ({"ds.json": PINNED, "train.py": script} | files).items():
        project.write(name, text)
    return project.report(*flags)


@pytest.mark.parametrize(
    "caller",
    [
        "MICRO=%d\nsource inner.sh",
        "MICRO=%d bash inner.sh",
        "export MICRO=%d\nsrun ./inner.sh",
        "#SBATCH --export=ALL,MICRO=%d\n" + START,
        "for m in %d; { MICRO=$m; }\n" + START,
        "coproc LOG { sleep 1; }\nfor ((MICRO = 0; MICRO < %d; MICRO++)) { :; }\n" + START,
        "read -r -d '' COMMAND <<END\n" + LAUNCH.replace(" --", "\n  --") + "END\n$COMMAND",
    ],
)
@pytest.mark.parametrize("micro", [2, 3])
def test_the_callers_value_decides(project, caller, micro):
    inner = {"inner.sh": START} if "inner.sh" in caller else {}
    report = lint(project, {"outer.sh": f"#!/bin/bash\n{caller % micro}\n", **inner})
    assert [rule for _, rule in errors(report)] == ["trainer-mismatch"] * (micro == 3)
    assert [launch["config"] for launch in report["launches"]] == ["ds.json"]


def test_a_sweep_past_the_limits_leaves_its_scripts_to_be_judged_alone(project):
    report = lint(project, {"all.sh": "bash inner.sh\n" * 3000, "inner.sh": "A=1\n" * 10 + START})
    assert [(one["file"], one["rule"]) for one in report["findings"]] == [("inner.sh", "trainer-mismatch")]


@pytest.mark.parametrize(
    ("before", "is_changed"),
    [
        ("python - <<END\nedit('ds.json')\nEND", True),
        ("python make_config.py --out ds.json", True),
        ("git clone $OTHER other\ncd other", True),
        ("python prepare.py --out other_ds.json", False),
        ("python evaluate.py --deepspeed ds.json", False),
    ],
)
def test_a_config_that_may_be_another_by_then_is_unknown(project, before, is_changed):
    report = lint(project, {"run.sh": f"{before}\n{START}"})
    assert errors(report) == [("run.sh", "trainer-mismatch")] * (not is_changed)


def test_a_recipe_that_is_edited_first_is_not_judged(project):
    files = {"sft.yaml": RECIPE % 4, "run.sh": "sed -i s/4/2/ sft.yaml\nllamafactory-cli train sft.yaml\n"}
    assert errors(lint(project, files)) == []


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "run.sh",
            "python fit.py fit --trainer.strategy DeepSpeedStrategy --trainer.strategy.config ds.json",
        ),
        ("run.sh", "PL_DEEPSPEED_CONFIG_PATH=ds.json python fit.py fit --trainer.strategy deepspeed"),
        (
            "fit.yaml",
            "fit:\n  trainer:\n    strategy:\n      class_path: DeepSpeedStrategy\n      dict_kwargs:"
            "\n        config: ds.json\n",
        ),
        ("fit.yaml", "_target_: a.Trainer\nstrategy:\n  _target_: a.DeepSpeedStrategy\n  config: ds.json\n"),
    ],
)
@pytest.mark.parametrize("flags", [(), ("--discover", "ds.json")])
def test_lightning_needs_no_batch_size(project, name, text, flags):
    report = lint(project, {"ds.json": FOR_LIGHTNING, name: text}, *flags)
    assert errors(report) == []
    assert [(one["launcher"], one["config"]) for one in report["launches"]] == [("lightning", "ds.json")]


def test_the_last_checkpoint_is_the_one_that_is_resumed(project):
    files = {f"out/checkpoint-10/t/{name}": "" for name in (*SHARDS, "mp_rank_00_model_states.pt")}
    files |= {"out/checkpoint-10/latest": "t", "out/checkpoint-9/trainer_state.json": ""}
    files["sft.yaml"] = RECIPE % 2 + "output_dir: out\nresume_from_checkpoint: true\n"
    for ranks in (2, 4):
        report = lint(project, files | {"run.sh": f"NPROC_PER_NODE={ranks} llamafactory-cli train sft.yaml"})
        assert (("sft.yaml", "resume-layout") in errors(report)) == (ranks == 2)


@pytest.mark.parametrize(
    ("command", "key"),
    [
        ("swift sft --model a/b --deepspeed zero3 --zero_hpz_partition_size 2", "--zero_hpz_partition_size"),
        (f"{(LAUNCH % 2).strip()} --gradient_accumulation_steps 0", "--gradient_accumulation_steps"),
    ],
)
def test_a_value_that_only_a_flag_gives_is_blamed_on_it(project, command, key):
    files = {"ds.json": json.dumps(AUTO), "run.sh": command}
    report = lint(project, files, "run.sh", "--deepspeed-version", "0.16.9")
    assert key in [finding["key"] for finding in report["findings"]]


def test_a_programs_own_hyperparameters_are_neither_found_nor_fixed(project):
    text = '{"model": "m", "train_batch_size": 32, "gradient_accumulation_steps": 2, "lr": 1, "fp16": false}'
    project.write("hparams.json", text)
    assert project.report()["files"] == []
    project.run("hparams.json", "--fix")
    with open("hparams.json") as file:
        assert file.read() == text
