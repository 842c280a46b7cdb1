"""Real saves over a tag, stopped after each file that any rank writes; and healthy saves that look odd."""

import contextlib
import itertools
import json
import os
import shutil
import time
import types
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from ds_guard.checkpoints.layout import Checkpoint
from ds_guard.checkpoints.overwrites import OVERWRITE_FILE
from ds_guard.checkpoints.scan import scan
from ds_guard.cli.main import main
from tests.integration.runtime.adapters.test_models import mixture_of_experts
from tests.support.choosing import choose_in, repair
from tests.support.ranks import Ranks
from tests.support.training import WIDTH, Net, bad_gradient, make_config, make_engine, train_step

SGD = {"type": "SGD", "params": {"lr": 0.1}}
RESTARTS = {"TORCHELASTIC_MAX_RESTARTS": "1"}


class KilledError(Exception):
    pass


def verdict(folder):
    return sorted({problem.kind for problem in scan(Checkpoint(Path(folder)))})


def next_tick():
    """File times move in ticks of up to 10 ms, and these saves take less."""
    dist.barrier()
    time.sleep(0.012)


def save(engine, directory, tag="last"):
    engine.save_checkpoint(directory, tag)
    dist.barrier()
    if dist.get_rank() == 0:  # older releases write it without waiting for the other ranks
        os.utime(f"{directory}/latest")
    next_tick()


def save_until(engine, directory, limits, tag="last"):
    """Each rank writes its first few files. Returns how many each would have written."""
    write, paths = engine.checkpoint_engine.save, []
    limit = limits[dist.get_rank()]

    def write_some(state_dict, path):
        paths.append(path)
        if len(paths) <= limit:
            write(state_dict, path)

    with (
        mock.patch.object(engine.checkpoint_engine, "save", write_some),
        mock.patch.object(engine.checkpoint_engine, "commit", side_effect=KilledError),
        mock.patch.object(engine, "_copy_recovery_script"),
        pytest.raises(KilledError),
    ):
        engine.save_checkpoint(directory, tag)
    counts = [None] * dist.get_world_size()
    dist.all_gather_object(counts, len(paths))
    return counts


def falling_behind(engine):
    """Rank 1's files are dated after `latest`, as a slow rank's are in older releases."""
    write = engine.checkpoint_engine.save

    def write_late(state_dict, path):
        write(state_dict, path)
        if dist.get_rank() == 1:
            later = time.time_ns() + 60 * 10**9
            os.utime(path, ns=(later, later))

    return mock.patch.object(engine.checkpoint_engine, "save", write_late)


def wrong_verdicts_at_each_point(engine, directory, advance):
    """The limits at which the verdict is wrong. A tag is whole if no file was replaced, or all were."""
    counts = save_until(engine, directory, [99, 99])
    assert sum(counts) > 1
    wrong = {}
    with falling_behind(engine):
        save(engine, directory)
    if found := verdict(f"{directory}/last"):
        wrong["slow rank"] = found
    for limits in itertools.product(*(range(count + 1) for count in counts)):
        advance()
        first = f"{directory}/first/{limits}"
        save_until(engine, first, limits)
        found = verdict(f"{first}/last")
        if found != ([] if list(limits) == counts else ["missing"]):
            wrong["first save", limits] = found
        save(engine, directory)
        advance()
        save_until(engine, directory, limits)
        is_whole = not any(limits) or list(limits) == counts
        if (found := verdict(f"{directory}/last")) != ([] if is_whole else ["torn"]):
            wrong[limits] = found
        dist.barrier()
    return wrong


def stop_a_save_everywhere(directory, config, guarded, model=Net):
    engine = make_engine(config, model, guarded=guarded)
    return wrong_verdicts_at_each_point(engine, directory, lambda: train_step(engine, engine.global_steps))


def without_scheduler(config):
    return {key: value for key, value in config.items() if key != "scheduler"}


@pytest.mark.core
@pytest.mark.parametrize("guarded", [True, False])
@pytest.mark.parametrize(
    ("precision", "stage", "extra"),
    [
        ("fp32", 1, {}),
        ("bf16", 2, {}),
        ("fp16", 2, {"optimizer": SGD}),
        ("bf16", 3, {}),
        ("fp32", 3, {"optimizer": SGD}),
    ],
)
def test_a_save_stopped_after_any_file(two_ranks, tmp_path, precision, stage, extra, guarded):
    config = without_scheduler(make_config(precision, stage, **extra))
    assert two_ranks.run(stop_a_save_everywhere, str(tmp_path), config, guarded) == [{}, {}]


def stop_a_pipelines_save_everywhere(directory, guarded):
    import deepspeed

    import ds_guard

    layers = [torch.nn.Linear(WIDTH, WIDTH) for _ in range(3)]
    module = deepspeed.pipe.PipelineModule(layers, num_stages=2, partition_method="uniform")
    initialize = ds_guard.initialize if guarded else deepspeed.initialize
    engine = initialize(model=module, model_parameters=list(module.parameters()), config=make_config())[0]

    def advance():
        engine.global_steps += 1

    return wrong_verdicts_at_each_point(engine, directory, advance)


def stop_a_tensor_parallel_save_everywhere(directory, stage, guarded):
    import deepspeed

    import ds_guard

    alone = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
    mpu = types.SimpleNamespace()
    for kind, group in (("data", alone), ("model", dist.group.WORLD)):
        setattr(mpu, f"get_{kind}_parallel_group", lambda group=group: group)
        setattr(mpu, f"get_{kind}_parallel_world_size", group.size)
        setattr(mpu, f"get_{kind}_parallel_rank", group.rank)
    torch.manual_seed(dist.get_rank())
    module, config = Net(), make_config("bf16", stage)
    initialize = ds_guard.initialize if guarded else deepspeed.initialize
    engine = initialize(model=module, model_parameters=module.parameters(), config=config, mpu=mpu)[0]
    return wrong_verdicts_at_each_point(engine, directory, lambda: train_step(engine, engine.global_steps))


def test_a_tensor_parallel_save_stopped_after_any_file(tmp_path):
    with contextlib.closing(Ranks(2)) as ranks:  # its groups stay behind in DeepSpeed's globals
        for stage, guarded in ((0, False), (1, False), (1, True)):
            directory = str(tmp_path / f"{stage}-{guarded}")
            assert ranks.run(stop_a_tensor_parallel_save_everywhere, directory, stage, guarded) == [{}, {}]


def test_a_save_of_experts_stopped_after_any_file(tmp_path):
    with contextlib.closing(Ranks(2)) as ranks:  # its groups stay behind in DeepSpeed's globals
        for precision, stage, guarded in (("fp32", 0, False), ("bf16", 2, False), ("fp16", 0, True)):
            arguments = str(tmp_path / precision), make_config(precision, stage), guarded, mixture_of_experts
            assert ranks.run(stop_a_save_everywhere, *arguments) == [{}, {}]


def test_a_pipelines_save_stopped_after_any_file(tmp_path):
    with contextlib.closing(Ranks(2)) as ranks:  # a pipeline leaves its topology behind
        for guarded in (True, False):
            found = ranks.run(stop_a_pipelines_save_everywhere, str(tmp_path / str(guarded)), guarded)
            assert found == [{}, {}]


def tear(directory, config, guarded, limits, steps=2):
    engine = make_engine(config, guarded=guarded)
    train_step(engine, 0)
    save(engine, directory)
    for step in range(steps):
        train_step(engine, step)
    save_until(engine, directory, limits)
    return engine


def only_tear(*arguments):
    tear(*arguments)


@pytest.mark.parametrize(
    ("stage", "guarded", "expected"), [(2, False, "torn"), (3, True, "torn"), (3, False, "unverified")]
)
def test_a_copy_of_a_torn_tag_is_never_clean(two_ranks, tmp_path, stage, guarded, expected):
    two_ranks.run(only_tear, str(tmp_path), make_config("bf16", stage), guarded, [1, int(stage == 3)])
    copy = shutil.copytree(tmp_path / "last", tmp_path / "elsewhere/last")
    assert verdict(copy) == ["torn"]
    for file in copy.iterdir():
        os.utime(file, (1000, 1000))
    assert verdict(copy) == [expected]


def save_each_step(directory, config):
    engine = make_engine(config, guarded=False)
    for step in range(3):
        train_step(engine, step)
        save(engine, directory, None)


@pytest.mark.parametrize(
    "config", [make_config("bf16", 1), make_config("fp32", 2, optimizer=SGD), make_config("bf16", 3)]
)
def test_a_file_from_another_tag(one_rank, tmp_path, config):
    one_rank.run(save_each_step, str(tmp_path / "saves"), config)
    for number, source in enumerate(sorted(tmp_path.glob("saves/global_step[13]/*.pt"))):
        tag = shutil.copytree(tmp_path / "saves", tmp_path / str(number)) / "global_step2"
        shutil.copy(source, tag)
        assert verdict(tag) == ["torn"], source


def tear_twice(directory):
    engine = tear(directory, make_config("fp32", 3), True, [1, 1])
    verdicts = []
    for limits in ([0, 0], [2, 1], [2, 2]):
        next_tick()
        save_until(engine, directory, limits)
        verdicts.append(verdict(f"{directory}/last"))
        dist.barrier()
    save(engine, directory)
    return verdicts


def test_a_torn_tag_stays_torn_until_all_of_it_is_replaced(two_ranks, tmp_path):
    assert two_ranks.run(tear_twice, str(tmp_path)) == [[["torn"], ["torn"], []]] * 2
    assert not (tmp_path / "last" / OVERWRITE_FILE).exists()


def save_the_same_step_again(directory, stage):
    config, verdicts = make_config("bf16", stage), []
    engine = tear(directory, config, True, [1, 0], steps=0)
    verdicts += verdict(f"{directory}/last")
    engine = make_engine(config)
    engine.load_checkpoint(directory)
    save_until(engine, directory, [0, 1])
    return verdicts + verdict(f"{directory}/last")


@pytest.mark.parametrize("stage", [2, 3])
def test_saving_the_same_step_again_tears_nothing(two_ranks, tmp_path, stage):
    assert set(two_ranks.run(save_the_same_step_again, str(tmp_path), stage)[0]) <= {"unverified"}


def load_a_torn_tag(directory):
    config = make_config("fp32", 2)
    tear(directory, config, True, [1, 0])
    with mock.patch.dict(os.environ, RESTARTS):
        engine = make_engine(config)
    with pytest.raises(RuntimeError, match="is from another save"):
        engine.load_checkpoint(directory)
    return engine.load_checkpoint(directory, "last")[0] is not None


def test_a_torn_only_tag_is_neither_loaded_nor_saved_over(two_ranks, tmp_path, capsys):
    assert two_ranks.run(load_a_torn_tag, str(tmp_path)) == [True, True]
    assert main(["check-checkpoint", str(tmp_path), "--format", "json"]) == 1
    assert json.loads(capsys.readouterr().out)["checkpoints"][0]["verdict"] == "torn"
    repair(tmp_path, move_folders=False, say=print)
    assert len(list(tmp_path.glob("unusable-1-last/*.pt"))) == 3
    assert choose_in(tmp_path) == (None, [], None)


def save_oddly(directory, stage, guarded):
    config = make_config("fp16", stage)
    engine = make_engine(config, guarded=guarded)
    save(engine, directory, "untrained")
    train_step(engine, 0)
    train_step(engine, 1, bad_gradient(engine, ranks=(0, 1)))
    train_step(engine, 2)
    save(engine, directory, "skipped")
    for parameter in engine.module.parameters():
        getattr(parameter, "ds_tensor", parameter).data.mul_(0.5)
    save(engine, directory, "averaged")

    engine = make_engine(config, guarded=guarded)
    engine.load_checkpoint(directory, "skipped", load_optimizer_states=False)
    save(engine, directory, "warm, untrained")
    train_step(engine, 3)
    save(engine, directory, "warm")
    with falling_behind(engine):
        save(engine, directory, "warm")
    assert "torn" not in verdict(f"{directory}/warm")
    for tag in ("warm", "bf16", "stage", "fewer ranks"):
        save(engine, directory, tag)
    for tag, other in (("bf16", make_config("bf16", stage)), ("stage", make_config("fp16", 5 - stage))):
        engine = make_engine(other, guarded=guarded)
        train_step(engine, 0)
        save(engine, directory, tag)


def save_once(directory, config, tag):
    engine = make_engine(config)
    train_step(engine, 0)
    save(engine, directory, tag)


@pytest.mark.core
@pytest.mark.parametrize("guarded", [True, False])
@pytest.mark.parametrize("stage", [2, 3])
def test_healthy_tags_are_never_torn(one_rank, two_ranks, tmp_path, stage, guarded):
    saves = tmp_path / "saves"
    two_ranks.run(save_oddly, str(saves), stage, guarded)
    one_rank.run(save_once, str(saves), make_config("fp16", stage), "fewer ranks")
    tags = sorted(tag.name for tag in saves.iterdir() if tag.is_dir())
    # Without the guard's count, nothing under ZeRO-3 tells a warm start from a torn copy.
    doubtful = "warm" if (stage, guarded) == (3, False) else None
    found = {tag: verdict(saves / tag) for tag in tags}
    assert found == {tag: ["unverified"] * (tag == doubtful) for tag in tags}
    # A copy in the worst order: the shards, then `latest`, then the model files.
    tags.remove("stage")  # only the times tell which of its two saves is the last
    files = [file for file in saves.glob("**/*") if file.is_file()]
    for group in ("optim_states", "latest", "model_states"):
        for file in (file for file in files if group in file.name):
            target = tmp_path / "copy" / file.relative_to(saves)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)
        time.sleep(0.012)
    assert [tag for tag in tags if "torn" in verdict(tmp_path / "copy" / tag)] == []


def test_round_robin_gradients_do_not_look_torn(two_ranks, tmp_path):
    config = make_config("bf16", 2, optimizer=SGD)
    config["zero_optimization"]["round_robin_gradients"] = True
    two_ranks.run(save_once, str(tmp_path), config, "last")
    assert verdict(tmp_path / "last") == []


def save_steps(directory, steps):
    with mock.patch.dict(os.environ, RESTARTS):
        engine = make_engine(make_config("fp32", 2))
    engine.load_checkpoint(directory)
    resumed_at = engine.global_steps
    while engine.global_steps < steps:
        train_step(engine, engine.global_steps)
        save(engine, directory, None)
    return resumed_at


def save_all_but_latest(directory):
    engine = make_engine(make_config("fp32", 2))
    engine.load_checkpoint(directory)
    train_step(engine, 9)
    save_until(engine, directory, [99, 99], tag=None)


@pytest.mark.core
def test_latest_is_honoured_but_a_save_that_did_not_reach_it_is_not_lost(two_ranks, tmp_path):
    two_ranks.run(save_steps, str(tmp_path), 5)
    (tmp_path / "latest").write_text("global_step2\n")
    repair(tmp_path, move_folders=True, say=pytest.fail)
    assert two_ranks.run(save_steps, str(tmp_path), 3) == [2, 2]
    assert two_ranks.run(save_steps, str(tmp_path), 0) == [3, 3]
    two_ranks.run(save_all_but_latest, str(tmp_path))
    assert (tmp_path / "latest").read_text() == "global_step3"
    assert two_ranks.run(save_steps, str(tmp_path), 0) == [4, 4]
    (tmp_path / "latest").write_text(str(tmp_path / "global_step1"))
    assert two_ranks.run(save_steps, str(tmp_path), 0) == [1, 1]
    # One that is moved into place is as old as its copy was.
    (tmp_path / "kept").write_text("global_step2")
    os.utime(tmp_path / "kept", (1000, 1000))
    (tmp_path / "kept").rename(tmp_path / "latest")
    assert two_ranks.run(save_steps, str(tmp_path), 0) == [2, 2]
