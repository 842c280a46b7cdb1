"""The scanner's reading of single files, checked against torch itself."""

import collections
import json
import os
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from ds_guard.checkpoints.floats import FORMATS, count_nonfinite
from ds_guard.checkpoints.layout import Checkpoint, read_latest
from ds_guard.checkpoints.scan import scan
from ds_guard.checkpoints.verdicts import Verdicts
from ds_guard.cli.main import main
from tests.support.choosing import choose_in, repair

NAN, INF = float("nan"), float("inf")
MODEL_FILE = "mp_rank_00_model_states.pt"


def save(folder, module, step=1, zipped=True, **extra):
    folder.mkdir(parents=True, exist_ok=True)
    state = {"module": collections.OrderedDict(module), "global_steps": step, **extra}
    torch.save(state, folder / MODEL_FILE, _use_new_zipfile_serialization=zipped)
    return folder


def bad_tensors(folder):
    return {problem.tensor: (problem.nan, problem.inf) for problem in scan(Checkpoint(folder))}


def kinds(folder):
    return [problem.kind for problem in scan(Checkpoint(folder))]


@pytest.mark.parametrize("dtype", FORMATS)
@given(
    st.lists(
        st.sampled_from([0, 1, 0x7B, 0x7C, 0x7E, 0x7F, 0x80, 0xF0, 0xFC, 0xFF]), min_size=64, max_size=64
    )
)
def test_counts_agree_with_torch(dtype, data):
    values = torch.tensor(data, dtype=torch.uint8).view(getattr(torch, dtype)).double()
    assert count_nonfinite(bytes(data), FORMATS[dtype]) == (values.isnan().sum(), values.isinf().sum())


@pytest.mark.parametrize("zipped", [True, False])
def test_views_count_only_their_own_values(tmp_path, zipped):
    flat = torch.zeros(600_000)
    flat[[3, 400_000]] = torch.tensor([NAN, -INF])
    labelled = torch.nn.Parameter(torch.tensor([INF]))
    labelled.stale_gradient = torch.tensor([NAN])
    module = {
        "first": flat[:8].view(2, 4).T,
        "column": flat[:8].view(2, 4)[:, 3],
        "other column": flat[:8].view(2, 4)[:, 2],
        "middle": flat[8:400_000],
        "whole": flat,
        "empty": flat[:0],
        "scalar": torch.tensor(NAN, dtype=torch.bfloat16),
        "labelled": labelled,
        "complex": torch.tensor([complex(1, NAN)]),
        "sparse": torch.tensor([0, NAN]).to_sparse(),
        "integers": torch.full((4,), -1),
    }
    assert bad_tensors(save(tmp_path, module, zipped=zipped)) == {
        "first": (1, 0),
        "column": (1, 0),
        "whole": (1, 1),
        "scalar": (1, 0),
        "labelled": (0, 1),
        "complex": (1, 0),
        "sparse.1": (1, 0),
    }


def test_fp8(tmp_path):
    assert bad_tensors(save(tmp_path, {"w": torch.tensor([1, NAN]).to(torch.float8_e4m3fn)})) == {"w": (1, 0)}


def test_masks_and_client_state_may_be_infinite(tmp_path):
    buffers = {"attn.bias": -INF, "norm.running_var": INF, "broken": NAN}
    module = {name: torch.tensor([value]) for name, value in {**buffers, "linear.bias": -INF}.items()}
    save(tmp_path, module, buffer_names=list(buffers), best_loss=torch.tensor(INF))
    assert set(bad_tensors(tmp_path)) == {"norm.running_var", "broken", "linear.bias"}


@pytest.mark.parametrize("zipped", [True, False])
def test_a_file_cut_anywhere_is_truncated(tmp_path, zipped):
    path = save(tmp_path, {"w": torch.ones(40)}, zipped=zipped) / MODEL_FILE
    for size in range(path.stat().st_size - 1, -1, -7):
        os.truncate(path, size)
        assert kinds(tmp_path) == ["truncated"], size


def test_a_hole_in_the_data_is_corruption(tmp_path):
    path = save(tmp_path, {"w": torch.ones(40)}) / MODEL_FILE
    path.write_bytes(path.read_bytes().replace(b"\x00\x00\x80\x3f" * 40, bytes(160)))
    assert kinds(tmp_path) == ["corrupt"]


@settings(max_examples=200)
@given(st.booleans(), st.integers(0, 900), st.binary(min_size=1, max_size=3))
def test_damage_is_a_finding_and_never_an_exception(tmp_path_factory, zipped, place, damage):
    folder = save(tmp_path_factory.getbasetemp() / "damaged", {"w": torch.tensor([NAN, 1])}, zipped=zipped)
    with open(folder / MODEL_FILE, "r+b") as file:
        file.seek(place)
        file.write(damage)
    assert set(kinds(folder)) <= {"non-finite", "corrupt", "truncated", "missing", "unreadable"}


class Calls:
    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


@pytest.mark.parametrize("writer", ["zip", "stream", "pickle"])
def test_nothing_in_a_pickle_is_run(tmp_path, writer):
    marker = tmp_path / "marker"
    payload = [Calls(os.mkdir, str(marker)), Calls(marker.touch)]
    save(tmp_path, {"w": torch.tensor([NAN])}, zipped=writer == "zip", payload=payload)
    if writer == "pickle":
        (tmp_path / MODEL_FILE).write_bytes(pickle.dumps({"module": {}, "payload": payload}))
    assert kinds(tmp_path) == (["unsafe"] if writer == "pickle" else ["unsafe", "non-finite"])
    assert not marker.exists()


def test_a_loop_may_name_its_folders_as_trainer_does(tmp_path):
    save(tmp_path / "checkpoint-5" / "global_step5", {"w": torch.ones(1)})
    assert choose_in(tmp_path).checkpoint.tag == "checkpoint-5"
    assert choose_in(tmp_path / "checkpoint-5").checkpoint.tag == "global_step5"


def test_trainer_folders(tmp_path):
    folder = tmp_path / "checkpoint-5"
    folder.mkdir()
    torch.save({}, folder / "training_args.bin")
    weights = folder / "model-00001-of-00002.safetensors"
    save_file({"a": torch.tensor([1, INF]).half(), "causal_mask": torch.tensor([-INF])}, weights)
    index = {"weight_map": {"a": weights.name, "b": "model-00002-of-00002.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert [str(problem) for problem in scan(Checkpoint(folder))] == [
        "model-00002-of-00002.safetensors is missing",
        "trainer_state.json is missing",
        f"a (weights) has 0 nan, 1 inf of 2 in {weights.name}",
    ]
    (folder / "model.safetensors.index.json").unlink()
    (folder / "trainer_state.json").write_text('{"global_step": ')
    os.truncate(weights, weights.stat().st_size - 1)
    assert kinds(folder) == ["truncated", "truncated"]


def test_the_command_names_tensors_and_the_newest_clean_tag(tmp_path, capsys):
    for tag, step, value in [("global_step9", 9, 1.0), ("best", 10, 1.0), ("global_step100", 100, NAN)]:
        save(tmp_path / tag, {"head\x1b[2J": torch.tensor([value])}, step)
    (tmp_path / "global_step200").mkdir()
    (tmp_path / "latest").write_text("global_step100")
    assert main(["check-checkpoint", str(tmp_path)]) == 1
    assert capsys.readouterr().out.splitlines() == [
        "global_step200: missing",
        f"  {MODEL_FILE} is missing",
        "global_step100: non-finite",
        rf"  head\x1b[2J (weights) has 1 nan, 0 inf of 1 in {MODEL_FILE}",
        "best: clean",
        "global_step9: clean",
        "warning: `latest` names global_step100, so load_checkpoint would pick it",
        "newest clean tag: best",
    ]
    assert main(["check-checkpoint", str(tmp_path / "best"), "--format", "json"]) == 0
    assert json.loads(capsys.readouterr().out)["newest_clean"] == "best"


@pytest.mark.parametrize("name", ["absent", "."])
def test_no_checkpoint_is_a_usage_error(tmp_path, name):
    assert main(["check-checkpoint", str(tmp_path / name)]) == 2


def test_the_resume_point_is_not_an_earlier_runs_higher_step(tmp_path):
    (tmp_path / "latest").write_text("global_step10")
    pointed_at = (tmp_path / "latest").stat().st_mtime
    for age, step in enumerate([20, 10, 900]):
        folder = save(tmp_path / f"global_step{step}", {"w": torch.ones(1)}, step)
        os.utime(folder / MODEL_FILE, (pointed_at + 0.5 - age,) * 2)
    assert choose_in(tmp_path, Verdicts(tmp_path / "cache")).checkpoint.tag == "global_step20"
    save(tmp_path / "global_step20", {"w": torch.tensor([NAN])}, 20)
    assert choose_in(tmp_path, Verdicts(tmp_path / "cache")).checkpoint.tag == "global_step10"
    assert choose_in(tmp_path, Verdicts(tmp_path / "cache", pytest.fail)).checkpoint.tag == "global_step10"


def test_repair_moves_the_pointer_and_deletes_nothing(tmp_path):
    def repaired():
        repair(tmp_path, move_folders=True, say=lambda _: None)
        return sorted(path.name for path in tmp_path.iterdir()), read_latest(tmp_path)

    tags = ["global_step1", "global_step2"]
    save(tmp_path / tags[0], {"w": torch.ones(1)}, 1)
    save(tmp_path / tags[1], {"w": torch.tensor([NAN])}, 2)
    for pointer in ("global_step2", "global_st", ""):
        (tmp_path / "latest").write_text(pointer)
        assert repaired() == ([*tags, "latest"], "global_step1")
    os.truncate(tmp_path / tags[0] / MODEL_FILE, 100)
    assert repaired() == ([*tags, "unusable-1-latest"], None)


@pytest.mark.parametrize("weights", [None, b"", b"\x40" + bytes(20)])
def test_trainers_first_save_cut_off_at_its_weights_is_moved_away(tmp_path, weights):
    (folder := tmp_path / "checkpoint-5").mkdir()
    (folder / "config.json").write_text("{}")
    if weights is not None:
        (folder / "model.safetensors").write_bytes(weights)
    repair(tmp_path, move_folders=True, say=print)
    assert [path.name for path in tmp_path.iterdir()] == ["unusable-1-checkpoint-5"]


@given(st.recursive(st.none() | st.integers() | st.text(max_size=2), st.lists, max_leaves=3))
@settings(max_examples=30)
def test_client_state_may_have_experts_of_its_own(tmp_path_factory, experts):
    folder = save(tmp_path_factory.getbasetemp() / "experts", {"w": torch.ones(1)}, num_experts=experts)
    assert kinds(folder) == []
