"""Real launchers and real DeepSpeed ranks under the real supervisor. Each test packs several faults in."""

import json

import pytest

from ds_guard.cli.main import main
from tests.support.ranks import free_port
from tests.support.supervising import Job, supervise, torchrun

pytestmark = pytest.mark.long

TIMEOUT = 600
LOOP = ["-m", "tests.support.faulty_loop", "--out", ".", "--config", "ds.json"]
TRAINER = ["-m", "tests.support.faulty_trainer", "--out", "."]


def write_config(directory, **blocks):
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "optimizer": {"type": "Adam", "params": {"lr": 0.01, "torch_adam": True}},
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 4096, "allgather_bucket_size": 4096},
        **blocks,
    }
    (directory / "ds.json").write_text(json.dumps(config))


def faults(*specifications):
    return [f"--fault={one}" for one in specifications]


def starts(directory, key="step"):
    return [json.loads(line)[key] for line in (directory / "starts.jsonl").read_text().splitlines()]


def test_a_nan_storm_a_killed_rank_and_a_hung_rank(tmp_path, capsys):
    write_config(tmp_path, ds_guard={"max_consecutive": 3})
    command = [*torchrun(2), *LOOP, "--steps", 25, *faults("nan@7", "kill@13", "hang@16")]
    job = supervise(tmp_path, command, "--stall-timeout", 10, "--grace", 2).finish(timeout=TIMEOUT)
    assert starts(tmp_path) == [0, 5, 10, 15]
    storm, kill, hang = job.events("restart")
    assert (storm.cause, kill.cause, hang.cause) == ("nonfinite", "crash", "stall")
    assert hang.resume_from == str(tmp_path / "checkpoints" / "global_step15")
    assert hang.stalled_rank == 1
    assert "wait_for_data_that_never_comes" in hang.stack.splitlines()[-2]
    assert main(["check-checkpoint", str(tmp_path / "checkpoints")]) == 0
    assert capsys.readouterr().out.count(": clean") == 5
    for source in ("run", "job.log"):
        assert main(["monitor", str(tmp_path / source), "--once", "--format", "json"]) == 0
        status = json.loads(capsys.readouterr().out)
        assert (status["state"], status["step"], status["consecutive_nonfinite"]) == ("finished", 25, 0)
        # The rank raises within its third bad step, before it prints that loss.
        assert status["nonfinite_events"] == (3 if source == "run" else 2)


def test_a_lasting_fp16_overflow_finishes_in_bf16(tmp_path):
    write_config(tmp_path, fp16={"enabled": True, "initial_scale_power": 4}, ds_guard={"max_consecutive": 3})
    written = (tmp_path / "ds.json").read_bytes()
    command = ["deepspeed", "--master_port", free_port(), "--num_accelerators", 2, "--module", *LOOP[1:]]
    job = supervise(tmp_path, [*command, "--large-from", 7], "--recover", "bf16").finish(timeout=TIMEOUT)
    assert (starts(tmp_path), starts(tmp_path, "bf16")) == ([0, 5], [False, True])
    (restart,) = job.events("restart")
    assert (restart.cause, restart.profiles, restart.overlay["bf16"]) == (
        "nonfinite",
        ["bf16"],
        {"enabled": True},
    )
    assert [one.attempt for one in job.events("incident")] == [0] * 3
    assert job.events("progress")[-1].step == 20
    assert (tmp_path / "ds.json").read_bytes() == written


def test_a_config_error_is_not_retried(tmp_path):
    write_config(tmp_path, fp16={"enabled": True}, bf16={"enabled": True})
    job = supervise(tmp_path, [*torchrun(1), *LOOP]).finish(expected=1, timeout=TIMEOUT)
    assert not job.events("restart")
    assert job.events("stop")[-1].reason == "config"
    assert "fp16-and-bf16" in job.events("stop")[-1].message


def test_trainer_resumes_unasked_past_a_torn_checkpoint_and_may_evaluate_slowly(tmp_path):
    command = [*torchrun(1), *TRAINER, *faults("tear@12"), "--evaluation-seconds", 7]
    job = supervise(tmp_path, command, "--stall-timeout", 6).finish(timeout=TIMEOUT)
    assert starts(tmp_path) == [0, 5]
    assert [one.resume_from for one in job.events("restart")] == [
        str(tmp_path / "checkpoints" / "checkpoint-5")
    ]


def test_a_trainer_without_ds_guard_resumes_past_a_torn_checkpoint(tmp_path):
    command = [*torchrun(1), *TRAINER, "--unguarded", "--resume", *faults("tear@12")]
    job = supervise(tmp_path, command, "--no-guard").finish(timeout=TIMEOUT)
    assert starts(tmp_path) == [0, 5]
    assert (tmp_path / "checkpoints" / "unusable-1-checkpoint-10" / "trainer_state.json").exists()
    assert (job.events("progress")[-1].step, job.events("progress")[-1].total_steps) == (20, 20)


def test_two_elastic_agents_restart_together_past_a_torn_latest(tmp_path):
    write_config(tmp_path)
    rendezvous = ["--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{free_port()}", "--rdzv-id", "job"]
    # With the agents' own store, restarted ranks read their predecessors' addresses and cannot connect.
    variables = ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1", "DS_GUARD_RUN_DIR=run"]
    agent = ["env", *variables, "torchrun", "--nnodes", 2, "--max-restarts", 3, *rendezvous]
    command = [*agent, "--local-addr", "127.0.0.1", *LOOP, *faults("tear@12")]
    first, second = (Job(tmp_path, command, name) for name in ("first", "second"))
    try:
        first.finish(timeout=TIMEOUT)
    finally:
        second.finish()
    assert starts(tmp_path) == [0, 5]
    assert (
        "global_step10: zero_pp_rank_1_mp_rank_00_optim_states.pt is truncated"
        in first.output + second.output
    )
    assert first.events("progress")[-1].step == 20
