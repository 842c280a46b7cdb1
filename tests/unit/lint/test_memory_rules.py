"""The linter's lower bound speaks only where the job surely cannot fit."""

import json

import pytest

from ds_guard.cli.main import main
from ds_guard.lint.api import all_rules
from tests.support.linted_launches import write_files

FILES = all_rules()["exceeds-gpu-memory"].failing
MODEL = json.loads(FILES["model/config.json"])


def rules(tmp_path, monkeypatch, capsys, files, *flags):
    monkeypatch.chdir(tmp_path)
    write_files(FILES | files)
    main(["validate-config", "launch.sh", "--format", "json", *flags])
    return [one["rule"] for one in json.loads(capsys.readouterr().out)["findings"] if "memory" in one["rule"]]


def test_the_size_may_come_from_the_settings(tmp_path, monkeypatch, capsys):
    assert rules(tmp_path, monkeypatch, capsys, {}) == []
    files = {"pyproject.toml": "[tool.ds_guard]\ngpu-memory = 16\n"}
    assert rules(tmp_path, monkeypatch, capsys, files) == ["exceeds-gpu-memory"]


@pytest.mark.parametrize(
    "files",
    [
        {"launch.sh": FILES["launch.sh"].replace("--bf16", f"--bf16 {flags}")}
        for flags in (
            "--lora_r 8",
            "--do_predict",
            "--do_train false",
            "--pre_seq_len 128",
            "--fix_llm True",
            "--load_in_4bit",
            "--freeze_backbone True",
            "--tensor_parallel_size 2",
            '"$@"',
        )
    ]
    + [
        {"launch.sh": FILES["launch.sh"].replace("train.py", "finetune_lora.py")},
        {"train.py": "from peft import get_peft_model\nfrom transformers import Trainer\n"},
        {"model/config.json": json.dumps(MODEL | {"model_type": "brand_new"})},
        {"model/config.json": json.dumps(MODEL | {"quantization_config": {"bits": 4}})},
        {"model/config.json": json.dumps(MODEL | {"hidden_size": "4096"})},
    ],
)
def test_a_doubt_gives_no_finding(tmp_path, monkeypatch, capsys, files):
    assert rules(tmp_path, monkeypatch, capsys, files, "--gpu-memory", "16") == []
