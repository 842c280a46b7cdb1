"""`check-checkpoint` on exported models and adapters, alone and inside Trainer's checkpoints."""

import json
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

from ds_guard.cli.main import main
from tests.support.choosing import choose_in

NAN, INF = float("nan"), float("inf")
SOUND = {"embed.weight": torch.ones(4, 2)}
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
INDEX = "model.safetensors.index.json"


def write(path, tensors):
    path.parent.mkdir(parents=True, exist_ok=True)
    (save_file if path.suffix == ".safetensors" else torch.save)(tensors, path)


def write_shards(folder, first=SOUND, second=None):
    parts = [first, second or {"head.weight": torch.ones(2)}]
    listed = {}
    for name, tensors in zip(SHARDS, parts, strict=True):
        write(folder / name, tensors)
        listed |= dict.fromkeys(tensors, name)
    (folder / INDEX).write_text(json.dumps({"weight_map": listed}))


def write_trainer_folder(folder, export, has_state=True):
    write(folder / "model.safetensors", export)
    (folder / "trainer_state.json").write_text("{}")
    if has_state:
        write(folder / "global_step1/mp_rank_00_model_states.pt", {"module": SOUND, "global_steps": 1})
        (folder / "latest").write_text("global_step1")


@pytest.fixture
def check(capsys):
    def run(path):
        status = main(["check-checkpoint", str(path)])
        return status, capsys.readouterr().out.splitlines()

    return run


@pytest.mark.parametrize("name", ["model.safetensors", "adapter_model.bin", "pytorch_model.bin"])
@pytest.mark.parametrize(
    ("tensors", "verdict", "said"),
    [
        (SOUND | {"q.weight": torch.empty(0)}, "empty", "q.weight is empty in"),
        ({"anything": torch.empty(0, 4)}, "empty", "anything is empty in"),
        ({}, "empty", "it holds no tensor"),
        ({"q.lora_A.weight": torch.ones(2, 2)}, "missing", "q.lora_B.weight is missing from"),
        ({"scale": torch.tensor([1, NAN])}, "non-finite", "scale (weights) has 1 nan, 0 inf of 2"),
        ({"q.weight": torch.tensor([[1, 7e4]]).half()}, "non-finite", "q.weight (weights) has 0 nan, 1 inf"),
    ],
)
def test_bad_tensors_fail(tmp_path, check, name, tensors, verdict, said):
    write(tmp_path / name, tensors)
    status, lines = check(tmp_path)
    assert status == 1
    assert lines[0] == f"{name}: {verdict}"
    assert said in lines[1]


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize(
    ("tensors", "verdict"),
    [
        ({"causal_mask": torch.tensor([0, -INF]), "q.input_max": torch.tensor(INF)}, "clean"),
        ({"q.g_idx": torch.empty(0, dtype=torch.int32)}, "clean"),
        ({"attn.bias": torch.full((2, 2), -INF).triu(1), "edges": torch.tensor([0, INF])}, "unverified"),
        ({"device_tracker": torch.empty(0)}, "unverified"),
        ({"pruned.weight": torch.empty(0, 4), "pruned.bias": torch.empty(0)}, "unverified"),
        ({"q.lora_A": torch.empty(0, 4), "q.lora_B": torch.empty(4, 0)}, "unverified"),
    ],
)
def test_what_may_be_so_by_design_passes(tmp_path, check, name, tensors, verdict):
    write(tmp_path / name, SOUND | tensors)
    status, lines = check(tmp_path)
    assert status == 0
    assert lines[0] == f"{name}: {verdict}"


def test_packed_weights_pass_with_their_state_in_another_shard(tmp_path, check):
    state = {"q.weight.quant_state.bitsandbytes__nf4": torch.ones(4, dtype=torch.uint8)}
    write_shards(tmp_path, {"q.weight": torch.full((64, 1), NAN).bfloat16()}, state)
    assert check(tmp_path) == (0, ["model.safetensors: clean"])


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda folder: (folder / SHARDS[1]).unlink(), f"{SHARDS[1]} is missing"),
        (lambda folder: [(folder / name).unlink() for name in SHARDS], f"{SHARDS[0]} is missing"),
        (lambda folder: (folder / INDEX).unlink(), f"{INDEX} is missing"),
        (lambda folder: (folder / INDEX).write_text('{"weight_map": [1'), f"{INDEX} is corrupt"),
        (lambda folder: (folder / INDEX).write_text('{"weight_map": {"a": 1}}'), f"{INDEX} is corrupt"),
        (lambda folder: (folder / INDEX).write_text('{"weight_map": {"a": "\\u0000"}}'), "is missing"),
        (lambda folder: write(folder / SHARDS[1], {"other": torch.ones(1)}), "head.weight is missing from"),
        (lambda folder: os.truncate(folder / SHARDS[0], 20), f"{SHARDS[0]} is truncated"),
        (lambda folder: (folder / SHARDS[0]).write_text("version https://git-lfs"), "is corrupt"),
    ],
)
def test_damaged_shards_fail(tmp_path, check, damage, said):
    write_shards(tmp_path)
    assert check(tmp_path)[0] == 0
    damage(tmp_path)
    status, lines = check(tmp_path)
    assert status == 1
    assert said in lines[1]


def test_an_index_left_by_an_earlier_save_is_ignored(tmp_path, check):
    write_shards(tmp_path)
    for name in SHARDS:
        (tmp_path / name).unlink()
    write(tmp_path / "model.safetensors", SOUND)
    assert check(tmp_path) == (0, ["model.safetensors: clean"])


@pytest.mark.parametrize("config", ["adapter_config.json", "config.json"])
def test_a_config_without_weights_fails(tmp_path, check, config):
    (tmp_path / config).write_text('{"architectures": ["LlamaForCausalLM"]}')
    status, lines = check(tmp_path)
    assert status == 1
    assert lines[0].endswith("model.safetensors: missing")


def test_a_file_of_any_name_can_be_given(tmp_path, check):
    write(tmp_path / "final.pt", {"q.weight": torch.tensor([NAN])})
    (tmp_path / "notes.txt").touch()
    assert check(tmp_path / "final.pt")[1][0] == "final.pt: non-finite"
    assert check(tmp_path / "notes.txt")[0] == 2


def test_exports_beside_and_inside_checkpoints_are_listed(tmp_path, capsys):
    write_trainer_folder(tmp_path / "checkpoint-1", SOUND)
    write(tmp_path / "checkpoint-1/critic/adapter_model.safetensors", {"w": torch.tensor([NAN])})
    write(tmp_path / "model.safetensors", SOUND)
    write(tmp_path / "final/adapter_model.safetensors", {})
    assert main(["check-checkpoint", str(tmp_path), "--format", "json"]) == 1
    answer = json.loads(capsys.readouterr().out)
    verdicts = {export["name"]: export["verdict"] for export in answer["exports"]}
    assert verdicts == {"model.safetensors": "clean", "final/adapter_model.safetensors": "empty"}
    assert answer["checkpoints"][0]["problems"][0]["file"] == "critic/adapter_model.safetensors"


@pytest.mark.parametrize(("has_state", "resumed"), [(True, "checkpoint-2"), (False, "checkpoint-1")])
def test_an_empty_copy_rules_a_resume_out_only_without_the_engines_state(tmp_path, check, has_state, resumed):
    write_trainer_folder(tmp_path / "checkpoint-1", SOUND, has_state)
    write_trainer_folder(tmp_path / "checkpoint-2", {"embed.weight": torch.empty(0)}, has_state)
    assert choose_in(tmp_path).checkpoint.tag == resumed
    status, lines = check(tmp_path)
    assert status == 1
    assert lines[0] == "checkpoint-2: empty"
    assert lines.count("  embed.weight is empty in model.safetensors") == 1
    assert any("can still resume" in line for line in lines) == has_state


def test_no_torch_is_needed(tmp_path):
    write(tmp_path / "pytorch_model.bin", {"q.weight": torch.empty(0)})
    code = "import sys; from ds_guard.cli.main import main; print(main(sys.argv[1:]), 'torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code, "check-checkpoint", tmp_path], capture_output=True)
    assert done.stdout.splitlines()[-1] == b"1 False"
