"""The supervisor, with real processes that do not use ds_guard."""

import json
import os
import shutil
import signal
import subprocess
import sys
import textwrap

import pytest

from ds_guard.cli.main import main
from ds_guard.events.models import RestartEvent, StartEvent, StopEvent
from ds_guard.events.writer import EventWriter
from ds_guard.ops.supervisor.diagnosis import Diagnosis
from ds_guard.ops.supervisor.profiles import Recovery
from tests.support.supervising import supervise

PRELUDE = """
import os, signal, subprocess, sys, time
attempt = int(os.environ["DS_GUARD_ATTEMPT"])
"""


def script(text):
    return [sys.executable, "-c", PRELUDE + textwrap.dedent(text)]


def test_restarts_after_a_crash_nan_and_a_stall_then_follows_up(tmp_path):
    command = script("""
        print(f"step {attempt + 1} loss 1.0")
        if attempt == 0:
            raise RuntimeError("lost a peer")
        if attempt == 1:
            print("{'loss': nan}\\n" * 3)
            time.sleep(600)
        while attempt == 2:
            print("WARNING: still waiting")
            time.sleep(0.1)
    """)
    follow_up = 'cp "$DS_GUARD_RUN_DIR/manifest.json" seen.json'
    job = supervise(tmp_path, command, "--stall-timeout", "2", "--on-success", follow_up).finish()
    restarts = job.events("restart")
    assert [(one.attempt, one.cause) for one in restarts] == [(0, "crash"), (1, "nonfinite"), (2, "stall")]
    assert "RuntimeError: lost a peer" in restarts[0].message
    assert [(one.reason, one.step) for one in job.events("stop")] == [("finished", 4)]
    assert len(job.events("notice")) == 3
    assert json.loads((tmp_path / "seen.json").read_text())
    assert "step 4 loss 1.0\n" in job.output
    assert (tmp_path / "run" / "report.html").exists()


def test_slow_phases_are_not_stalls_but_have_a_limit(tmp_path):
    command = script("""
        time.sleep(1.5 if attempt else 600)
        print("step 1/2 loss 1.0\\n***** Running Evaluation *****")
        time.sleep(1.5)
        print("step 2/2 loss 1.0")
        time.sleep(1.5)
    """)
    job = supervise(tmp_path, command, "--stall-timeout", "0.5", "--phase-timeout", "5").finish()
    assert [one.message for one in job.events("restart")] == ["no progress for 5 s in start-up"]


@pytest.mark.parametrize(
    ("body", "flags", "attempts", "reason"),
    [
        ("sys.exit(7)", ["--max-restarts", "50"], 4, "gave-up"),
        ("print('step 5 loss 1'); sys.exit(7)", ["--max-fruitless", "1"], 2, "gave-up"),
        ("print(f'step {attempt + 1} loss 1'); sys.exit(7)", ["--max-restarts", "5"], 6, "gave-up"),
        ("print('loss: nan\\n' * 3)", ["--max-restarts", "0"], 1, "gave-up"),
        ("import ds_guard; raise ds_guard.ConfigError('no such key')", [], 1, "config"),
    ],
)
def test_giving_up(tmp_path, body, flags, attempts, reason):
    job = supervise(tmp_path, script(body), *flags, "--on-success", "touch followed").finish(expected=1)
    assert len(job.events("restart")) == attempts - 1
    assert [one.reason for one in job.events("stop")] == [reason]
    assert not (tmp_path / "followed").exists()


def test_a_failed_follow_up_is_reported_and_not_retried(tmp_path):
    job = supervise(tmp_path, ["true"], "--on-success", "exit 9").finish(expected=9)
    assert not job.events("restart")


def test_a_failure_ends_its_own_tree_and_nothing_else(tmp_path):
    command = script("""
        if attempt:
            sys.exit()
        stubborn = "trap '' TERM; (setsid sleep 600 &); echo ready; sleep 600"
        child = subprocess.Popen(["sh", "-c", stubborn], start_new_session=True, stdout=subprocess.PIPE)
        child.stdout.readline()
        os.kill(os.getpid(), signal.SIGKILL)
    """)
    with subprocess.Popen(["sleep", "600"]) as bystander:
        try:
            job = supervise(tmp_path, command, "--grace", "0.3").finish()
            assert bystander.poll() is None
        finally:
            bystander.kill()
    assert "killed by signal 9" in job.events("restart")[0].message


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_is_passed_on_once_without_a_restart(tmp_path, number):
    command = script("""
        got = []
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda number, _: got.append(number))
        print("ready")
        while not got:
            time.sleep(0.02)
        time.sleep(0.5)
        sys.exit(f"saved after {got}")
    """)
    job = supervise(tmp_path, ["sh", "-c", '"$@"; exit 1', "wrapper", *command])
    job.wait_for("ready\n")
    second = supervise(tmp_path, ["true"], name="second").finish(expected=2)
    job.process.send_signal(number)
    job.finish(expected=128 + number)
    assert f"saved after [{int(number)}]" in job.output
    assert not job.events("restart")
    assert "another supervisor" in second.output


def test_what_a_success_leaves_running_is_left_alone_and_may_still_print(tmp_path):
    def waiting(name):
        return f"(until [ -e go ]; do sleep 0.1; done; echo {name} is done; touch {name}) &"

    job = supervise(tmp_path, ["sh", "-c", waiting("copy")], "--on-success", waiting("upload"))
    assert job.process.wait(60) == 0
    supervise(tmp_path, ["true"], name="next").finish()
    (tmp_path / "go").touch()
    job.wait_for("copy is done")
    job.wait_for("upload is done")


@pytest.mark.parametrize(
    ("error", "step", "attempts"),
    [
        ("KeyError('eval_loss')", "5", 2),
        ("FileNotFoundError('data.json')", "0", 2),
        ("KeyError('eval_loss')", "5 + attempt", 4),
        ("KeyError(f'shard {attempt}')", "5", 4),
        ("ConnectionResetError('the hub is away')", "5", 4),
        ("RuntimeError(\"Error building extension 'cpu_adam'\")", "0", 1),
    ],
)
def test_a_certain_failure_is_not_repeated(tmp_path, error, step, attempts):
    command = script(f"print(f'step {{{step}}} loss 1.0' * bool({step})); raise {error}")
    job = supervise(tmp_path, command, "--max-restarts", 3).finish(expected=1)
    assert len(job.events("restart")) + 1 == attempts


@pytest.mark.skipif(os.geteuid() != 0, reason="mounts a small disk")
@pytest.mark.parametrize(("clean_up", "attempts"), [("pass", 1), ("os.unlink('disk/weights')", 2)])
def test_a_disk_that_is_still_full_ends_the_run(tmp_path, clean_up, attempts):
    (tmp_path / "disk").mkdir()
    mounted = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=4m tmpfs disk && exec "$@"', "sh"]
    command = script(f"""
        try:
            attempt or open("disk/weights", "wb").write(bytes(2**23))
        except OSError:
            {clean_up}
            raise
    """)
    job = supervise(tmp_path, command, "--checkpoint-dir", "disk", under=mounted).finish(2 - attempts)
    assert len(job.events("restart")) + 1 == attempts
    assert ("is still full" in job.output) == (attempts == 1)


def test_a_signal_cuts_the_back_off_short(tmp_path):
    job = supervise(tmp_path, ["false"], "--backoff", "600")
    job.wait_for("restart 1 of 10 in 600 s")
    job.process.terminate()
    assert job.finish(expected=143).events("stop")[0].reason == "signal"


def test_a_requeued_job_keeps_its_profiles(tmp_path):
    overlay = {"gradient_clipping": 0.5, "fp16": {"enabled": False}, "bf16": {"enabled": True}}
    for event in (
        StartEvent(world_size=1, attempt=0),
        RestartEvent(cause="nonfinite", profiles=["clip", "bf16"], overlay=overlay, attempt=0),
        StopEvent(reason="signal", source="supervisor", attempt=1),
    ):
        EventWriter(tmp_path / "run").write(event)
    command = script("open('plan.json', 'w').write(os.environ['DS_GUARD_PLAN'])")
    job = supervise(tmp_path, command, "--recover", "all").finish()
    assert json.loads((tmp_path / "plan.json").read_text())["overlay"] == overlay
    assert job.events("stop")[-1].attempt == 2
    supervise(tmp_path, command, "--recover", "all").finish()  # a finished run's profiles are not kept
    assert json.loads((tmp_path / "plan.json").read_text())["overlay"] == {}


def test_a_profile_that_breaks_start_up_is_withdrawn(tmp_path):
    command = script("""
        from ds_guard.events.models import StartEvent
        from ds_guard.events.writer import EventWriter, resolve_run_dir
        if "bf16" in os.environ["DS_GUARD_PLAN"].partition("overlay")[2]:
            sys.exit("this device has no bf16")
        config = {"train_batch_size": 1, "fp16": {"enabled": True}}
        EventWriter(resolve_run_dir()).write(StartEvent(world_size=1, config=config))
        if attempt == 0:
            import ds_guard
            raise ds_guard.NonFiniteError("ten in a row")
    """)
    job = supervise(tmp_path, command, "--recover", "bf16,clip").finish()
    assert [one.profiles for one in job.events("restart")] == [["bf16"], ["clip"]]


def test_profiles_that_do_not_apply_or_fail_the_linter_are_passed_over():
    recovery = Recovery(["bf16", "clip", "lower-lr"], lambda config: ["no"] * ("gradient_clipping" in config))
    assert recovery.advance({}, Diagnosis("it was so", tuple(recovery.untried))) == [
        "profile bf16 is passed over: the run is not in fp16",
        "profile clip is passed over: no",
        "profile lower-lr: the learning rate is multiplied by 0.5, because it was so",
    ]
    assert list(recovery.in_force) == ["lower-lr"]


@pytest.mark.parametrize(
    ("words", "message"),
    [([], "give the training command"), (["--", "no-such-program"], "no such executable")],
)
def test_bad_usage(tmp_path, capsys, words, message):
    assert main(["supervise", "--run-dir", str(tmp_path / "run"), *words]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def print_unit(directory, monkeypatch, capsys):
    directory.mkdir()
    monkeypatch.chdir(directory)
    words = ["python", "a b.py", "", ";", "50%", "$HOME", 'say "hi"\\', "two\nlines", "it's"]
    assert main(["supervise", "--print-systemd-unit", "--recover", "clip,bf16", "--", *words]) == 0
    assert not list(directory.iterdir())
    return capsys.readouterr().out


def test_the_systemd_unit_quotes_every_word(tmp_path, monkeypatch, capsys):
    unit = print_unit(tmp_path / "100% mine", monkeypatch, capsys)
    assert f"\nWorkingDirectory={tmp_path}/100%% mine\n" in unit
    assert (
        " supervise --recover=clip,bf16 --run-dir=ds_guard_run -- python "
        r""""a b.py" "" ";" 50%% "$$HOME" "say \"hi\"\\" "two\x0alines" "it's"""
        '"\n'
    ) in unit


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_systemd_accepts_the_unit(tmp_path, monkeypatch, capsys):
    path = tmp_path / "training.service"
    path.write_text(print_unit(tmp_path / "100% mine", monkeypatch, capsys))
    environment = {**os.environ, "XDG_RUNTIME_DIR": str(tmp_path)}
    verified = subprocess.run(
        ["systemd-analyze", "verify", path], capture_output=True, text=True, env=environment
    )
    assert verified.returncode == 0
    assert path.name not in verified.stderr
