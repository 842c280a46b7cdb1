"""Each check meets a set-up on which the real job fails, and a sound one that looks like it."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import psutil
import pydantic.v1
import pytest

from tests.support.broken_machines import BIN, Trial, Trials, doctor, has_namespaces, job_variables
from tests.support.ranks import free_port

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler"),
]
needs_namespaces = pytest.mark.skipif(not has_namespaces(), reason="needs user and mount namespaces")
HAS_LIBAIO = (
    subprocess.run("echo '#include <libaio.h>' | c++ -E -x c++ -", shell=True, capture_output=True).returncode
    == 0
)
MIB = 2**20

NO_BACKEND_OP = 'deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False'
LOOP = f"""
import argparse
import deepspeed
import torch

{NO_BACKEND_OP}
args = deepspeed.add_config_arguments(argparse.ArgumentParser()).parse_args()
model = torch.nn.Linear(8, 8)
engine, *_ = deepspeed.initialize(args=args, model=model, model_parameters=model.parameters())
engine.backward(engine(torch.ones(1, 8)).sum())
engine.step()
print("trained")
"""
TRAINER = f"""
import deepspeed
import torch
from transformers import AutoConfig, AutoModelForCausalLM, HfArgumentParser, Trainer, TrainingArguments

{NO_BACKEND_OP}
args, _ = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses(return_remaining_strings=True)
model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained("model"))
rows = [dict(input_ids=torch.arange(4), labels=torch.arange(4))] * 8
Trainer(model, args, train_dataset=rows).train()
print("trained")
"""
PLAIN = "loop.py --deepspeed --deepspeed_config ds.json"
TRAINS = "trainer.py --deepspeed ds.json --model_name_or_path ./model --max_steps 1 --output_dir out"
ON_CPU = f"{TRAINS} --use_cpu"
OFFLOAD = {"stage": 2, "offload_optimizer": {"device": "cpu"}, "reduce_bucket_size": 2**20}
TORCH_ADAM = {"type": "AdamW", "params": {"torch_adam": True}}


@pytest.fixture(scope="module")
def trials(tmp_path_factory):
    server = Trials(tmp_path_factory.mktemp("server"))
    yield server
    server.close()


@pytest.fixture
def project(tmp_path):
    (tmp_path / "loop.py").write_text(LOOP)
    (tmp_path / "trainer.py").write_text(TRAINER)
    configure(tmp_path)
    size_model(tmp_path, vocabulary=64)
    return tmp_path


def configure(project, **keys):
    config = {
        "train_micro_batch_size_per_gpu": 8,
        "zero_optimization": OFFLOAD,
        "optimizer": {"type": "AdamW"},
    }
    config = {key: value for key, value in (config | keys).items() if value}
    (project / "ds.json").write_text(json.dumps(config))


def size_model(project, vocabulary, width=64):
    sizes = {"vocab_size": vocabulary, "hidden_size": width, "intermediate_size": width}
    config = {"model_type": "llama", "num_hidden_layers": 1, "num_attention_heads": 2, **sizes}
    (project / "model").mkdir(exist_ok=True)
    (project / "model/config.json").write_text(json.dumps(config))


def path_with(project, *programs):
    (project / "bin").mkdir()
    for name in programs:
        (project / "bin" / name).symlink_to(shutil.which(name, path=f"{BIN}:{os.environ['PATH']}"))
    return project / "bin"


def compiler(project, body):
    (project / "g++").write_text(f"#!/bin/sh\n{body}\n")
    (project / "g++").chmod(0o755)
    return project / "g++"


def mount(folder, options):
    return f"mkdir -p {folder}; mount -t tmpfs -o {options} none {folder}"


def assert_fails(trial, verdict, symptom):
    assert trial.verdicts == [verdict], trial.findings
    assert trial.status != 0
    assert symptom in trial.output, trial.output[-3000:]


def assert_trains(trial):
    assert trial.findings == []
    assert (trial.status, "trained" in trial.output) == (0, True), trial.output[-3000:]


def test_a_path_without_ninja(trials, project):
    trial = trials.run(project, PLAIN, PATH=path_with(project, "c++", "as", "ld"))
    assert_fails(trial, "error[ninja]", "inja")
    assert trial.findings[0]["key"] == "zero_optimization.offload_optimizer.device"


def test_a_path_without_a_compiler(trials, project):
    trial = trials.run(project, PLAIN, PATH=path_with(project, "ninja"))
    assert_fails(trial, "error[compiler]", "c++: not found")


def test_torchs_own_adam_needs_neither(trials, project):
    configure(project, optimizer=TORCH_ADAM)
    assert_trains(trials.run(project, PLAIN, PATH=path_with(project)))


def test_the_scripts_own_optimizer_replaces_the_configs(trials, project):
    own = LOOP.replace(
        "model_parameters=model.parameters()", "optimizer=torch.optim.Adam(model.parameters())"
    )
    (project / "loop.py").write_text(own)
    configure(project, zero_optimization={"stage": 2})
    assert_trains(trials.run(project, PLAIN, PATH=path_with(project)))


def test_without_a_gpu_deepspeed_builds_its_backend(trials, project):
    (project / "loop.py").write_text(LOOP.replace(NO_BACKEND_OP, ""))
    configure(project, optimizer=TORCH_ADAM)
    trial = trials.run(project, PLAIN, PATH=path_with(project, "ninja"))
    assert_fails(trial, "error[compiler]", "Error building extension 'deepspeed_shm_comm'")


def test_accelerate_turns_the_trainers_optimizer_into_cpu_adam(trials, project):
    configure(project, optimizer=None)
    trial = trials.run(project, ON_CPU, PATH=path_with(project, "ninja"))
    assert_fails(trial, "error[compiler]", "Error building extension 'cpu_adam'")


def test_unless_the_config_forbids_that(trials, project):
    configure(project, optimizer=None)
    config = json.loads((project / "ds.json").read_text()) | {"zero_force_ds_cpu_optimizer": False}
    (project / "ds.json").write_text(json.dumps(config))
    assert_trains(trials.run(project, ON_CPU, PATH=path_with(project, "ninja")))


def test_a_compiler_that_stops_at_an_old_standard(trials, project):
    old = compiler(project, 'exec c++ "$@" -std=c++14 -Wfatal-errors')
    trial = trials.run(project, PLAIN, CXX=old)
    assert_fails(trial, "error[compiler]", "C++17 or later")
    assert "C++17 is not supported" in trial.message


def test_a_compiler_without_openmp(trials, project):
    lacks = compiler(
        project, 'case "$*" in *-fopenmp*) echo "error: no OpenMP"; exit 1;; esac; exec c++ "$@"'
    )
    trial = trials.run(project, PLAIN, CXX=lacks)
    assert_fails(trial, "error[compiler]", "error: no OpenMP")
    assert "has no OpenMP" in trial.message


def test_a_wrapper_around_a_sound_compiler(trials, project):
    wrapper = compiler(project, 'exec c++ "$@"')
    assert trials.run(project, PLAIN, runs_job=False, CXX=wrapper).findings == []


def test_a_compiler_that_lacks_its_own_parts(trials, project):
    (project / "copy").mkdir()
    trial = trials.run(project, PLAIN, CXX=shutil.copy(shutil.which("c++"), project / "copy"))
    assert_fails(trial, "error[compiler]", "cc1plus")
    assert "cc1plus" in trial.message


@needs_namespaces
def test_a_python_without_headers(trials, project):
    trial = trials.run(project, PLAIN, mounts=mount(sysconfig.get_path("include"), "size=4k"))
    assert_fails(trial, "error[compiler]", "Python.h: No such file")
    assert "python3-dev" in trial.findings[0]["help"]


@needs_namespaces
def test_a_read_only_build_directory(trials, project):
    trial = trials.run(project, PLAIN, mounts=mount("built", "ro"))
    assert_fails(trial, "error[build-directory]", "Read-only file system")


def test_the_lock_of_a_killed_build(trials, project):
    os.mkfifo(project / "started")
    slow = compiler(
        project, f'case "$*" in *-MMD*) echo > {project}/started; sleep 600;; esac; exec c++ "$@"'
    )
    rank = {
        "RANK": 0,
        "LOCAL_RANK": 0,
        "WORLD_SIZE": 1,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": free_port(),
    }
    variables = job_variables(project, CXX=slow, **rank)
    words = ["timeout", "300", "sh", "-c", f"{sys.executable} {PLAIN}; echo > started"]
    build = subprocess.Popen(words, cwd=project, env=variables, start_new_session=True)
    try:
        (project / "started").read_text()
        while_building = doctor("--command", f"python {PLAIN}", directory=project, variables=variables)
    finally:
        processes = psutil.Process(build.pid).children(recursive=True)
        os.killpg(build.pid, signal.SIGKILL)
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        build.wait()
    assert while_building == []

    # The job would wait for ever, so it is ended once it has waited twice.
    watch = "import time\nnaps = iter(range(2))\ntime.sleep = lambda seconds: next(naps)\nargs ="
    (project / "loop.py").write_text(LOOP.replace("args =", watch))
    trial = trials.run(project, PLAIN)
    assert_fails(trial, "error[build-lock]", "file_baton.py")
    assert trial.findings[0]["help"] == f"rm {project}/built/cpu_adam/lock"

    configure(project, optimizer=TORCH_ADAM)
    assert_trains(trials.run(project, PLAIN))


@pytest.mark.extended
def test_a_cached_op_needs_ninja_but_no_compiler(trials, project):
    assert_trains(trials.run(project, PLAIN))
    assert_trains(trials.run(project, PLAIN, PATH=path_with(project, "ninja")))
    assert_fails(trials.run(project, PLAIN, PATH="/nowhere"), "error[ninja]", "inja")
    assert_fails(trials.run(project, PLAIN, CXX="g++-1"), "error[compiler]", "not found")


def swap_to(project, path, what="optimizer", **keys):
    zero = {"stage": 3, f"offload_{what}": {"device": "nvme", "nvme_path": str(path), **keys}}
    configure(project, zero_optimization=zero, optimizer=TORCH_ADAM)


def about(trial, rule):
    """NVMe offload also draws findings on what this machine happens to lack."""
    return trial._replace(findings=[finding for finding in trial.findings if finding["rule"] == rule])


@needs_namespaces
@pytest.mark.parametrize("path", ["nvme", "nvme/missing"])
def test_a_read_only_nvme_path(trials, project, path):
    swap_to(project, path)
    trial = trials.run(project, PLAIN, mounts=mount("nvme", "ro"))
    assert_fails(about(trial, "nvme-path"), "error[nvme-path]", "Read-only file system")


@needs_namespaces
@pytest.mark.parametrize(("kind", "said"), [("tmpfs", "is on"), ("ramfs", "has no direct I/O")])
def test_an_nvme_path_that_is_on_no_drive(trials, project, kind, said):
    """The extended test below runs the job there."""
    swap_to(project, "nvme")
    trial = trials.run(project, PLAIN, mounts=f"mkdir nvme; mount -t {kind} none nvme", runs_job=False)
    message = about(trial, "nvme-path").message
    assert kind in message
    assert said in message


def test_deepspeed_creates_a_missing_nvme_path(trials, project):
    swap_to(project, "nvme/missing")
    trial = trials.run(project, PLAIN, PATH=path_with(project))  # it ends at the build, which comes next
    assert "error[nvme-path]" not in trial.verdicts
    assert (project / "nvme/missing/zero_stage_3").is_dir()


@pytest.mark.skipif(HAS_LIBAIO, reason="libaio is installed")
def test_without_libaio(trials, project):
    swap_to(project, "nvme")
    # The op for pinning is built first, takes half a minute, and has no part in this.
    skip = "deepspeed.ops.op_builder.pin_memory.PinMemoryBuilder.load = lambda *_, **__: None\nargs ="
    (project / "loop.py").write_text(LOOP.replace("args =", skip))
    trial = trials.run(project, PLAIN)
    assert_fails(about(trial, "libaio"), "error[libaio]", "Unable to JIT load the async_io op")


def test_libaio_in_a_folder_of_the_users(trials, project):
    swap_to(project, "nvme")
    (project / "libaio.h").write_text('extern "C" int io_submit(void*, long, void*);\n')
    (project / "aio.c").write_text("int io_submit(void) { return 0; }\n")
    subprocess.run(["cc", "-shared", "-fPIC", "aio.c", "-o", "libaio.so"], cwd=project, check=True)
    trial = trials.run(project, PLAIN, runs_job=False, CPATH=project, LIBRARY_PATH=project)
    assert about(trial, "libaio").findings == []


# In a user namespace, root is held to the limit too.
LOW_MEMLOCK = {"mounts": "true", "limits": {"RLIMIT_MEMLOCK": 64 * 1024}}


@needs_namespaces
def test_a_low_limit_on_locked_memory(trials, project):
    swap_to(project, "nvme", "param", buffer_size=2**18)
    # The call that DeepSpeed's op makes. The extended test below builds the op itself.
    lock = f"import ctypes\nassert not ctypes.CDLL(None).mlock(bytes({5 * MIB}), {5 * MIB}), 'mlock failed'"
    (project / "loop.py").write_text(LOOP.replace("args =", f"{lock}\nargs ="))
    trial = about(trials.run(project, PLAIN, **LOW_MEMLOCK), "locked-memory")
    assert_fails(trial, "error[locked-memory]", "mlock failed")
    assert "locks 5 MiB" in trial.message


@needs_namespaces
def test_cpu_offload_locks_no_memory(trials, project):
    pinned = {"stage": 2, "offload_optimizer": {"device": "cpu", "pin_memory": True}}
    configure(project, zero_optimization=pinned, optimizer=TORCH_ADAM)
    assert_trains(trials.run(project, PLAIN, **LOW_MEMLOCK))


@needs_namespaces
@pytest.mark.extended
@pytest.mark.skipif(not HAS_LIBAIO, reason="needs libaio")
def test_nvme_offload_with_its_real_op(trials, project):
    swap_to(project, "nvme", "param", buffer_size=2**18)
    assert_trains(trials.run(project, PLAIN, mounts="true", limits={"RLIMIT_MEMLOCK": 8 * MIB}))
    assert_fails(trials.run(project, PLAIN, **LOW_MEMLOCK), "error[locked-memory]", "mlock failed")
    swap_to(project, "nvme")
    (project / "loop.py").write_text(LOOP.replace("8", "540"))  # less than 1 MiB is never swapped
    assert about(trials.run(project, PLAIN), "nvme-path")[:2] == ([], 0)
    trial = trials.run(project, PLAIN, mounts="mount -t ramfs none nvme")
    assert_fails(about(trial, "nvme-path"), "error[nvme-path]", "open for write")


@needs_namespaces
@pytest.mark.parametrize(
    "runs_job",
    [
        False,
        pytest.param(
            True, marks=[pytest.mark.extended, pytest.mark.skipif(not HAS_LIBAIO, reason="needs libaio")]
        ),
    ],
)
def test_an_nvme_path_without_room_for_the_optimizer(trials, project, runs_job):
    # One embedding a group, so that the buffers fit under the usual limit on locked memory.
    zero = {"stage": 3, "sub_group_size": 2**18, "offload_optimizer": {"device": "nvme", "nvme_path": "nvme"}}
    configure(project, zero_optimization=zero, optimizer=TORCH_ADAM)
    size_model(project, vocabulary=4096)
    command = f"{ON_CPU} --save_strategy no"
    small = about(
        trials.run(project, command, mounts=mount("nvme", "size=1m"), runs_job=runs_job), "nvme-path"
    )
    if "no direct I/O" in small.message:
        pytest.skip("this kernel's tmpfs cannot stand in for a drive")
    large = about(
        trials.run(project, command, mounts=mount("nvme", "size=200m"), runs_job=runs_job), "nvme-path"
    )
    assert small.verdicts == ["error[nvme-path]"]
    assert "has 1 MiB free, and needs" in small.message
    assert "free" not in large.message
    if runs_job:
        assert_fails(small, "error[nvme-path]", "No space left on device")
        assert (large.status, "trained" in large.output) == (0, True), large.output[-3000:]


FULL_SHM = f"{mount('/dev/shm', 'size=4k')}; head -c 4096 /dev/zero > /dev/shm/left-over"


@needs_namespaces
def test_a_full_dev_shm_matters_only_with_workers(trials, project):
    configure(project, optimizer=TORCH_ADAM)
    trial = trials.run(project, f"{ON_CPU} --dataloader_num_workers 1", mounts=FULL_SHM)
    assert_fails(trial, "error[shared-memory]", "No space left on device")
    assert_trains(trials.run(project, ON_CPU, mounts=FULL_SHM))


@needs_namespaces
@pytest.mark.parametrize(("size", "verdicts"), [("64m", ["warning[shared-memory]"]), ("1g", [])])
def test_dockers_dev_shm_is_a_doubt(trials, project, size, verdicts):
    configure(project, optimizer=TORCH_ADAM)
    trial = trials.run(
        project, f"{ON_CPU} --dataloader_num_workers 1", mounts=mount("/dev/shm", f"size={size}")
    )
    assert (trial.verdicts, trial.status) == (verdicts, 0)


@needs_namespaces
@pytest.mark.extended
def test_ranks_on_the_cpu_train_with_a_tiny_dev_shm(project):
    (project / "loop.py").write_text(LOOP.replace(NO_BACKEND_OP, ""))
    configure(project, optimizer=TORCH_ADAM)
    launch = f"deepspeed --num_gpus 2 --no_local_rank --master_port {free_port()} {PLAIN}"
    check = f"ds-guard doctor --strict --timeout 60 --command '{launch}'"
    words = ["unshare", "-rm", "sh", "-ec", f"{mount('/dev/shm', 'size=1m')}; {check}; timeout 600 {launch}"]
    done = subprocess.run(words, cwd=project, env=job_variables(project), capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("trained")) == (0, 2), done.stdout + done.stderr


@needs_namespaces
def test_a_read_only_output_directory(trials, project):
    configure(project, optimizer=TORCH_ADAM)
    trial = trials.run(project, ON_CPU, mounts=mount("out", "ro"))
    assert_fails(trial, "error[output-directory]", "Read-only file system")


@needs_namespaces
def test_an_output_disk_without_room_for_a_checkpoint(trials, project):
    configure(project, optimizer=TORCH_ADAM)
    size_model(project, vocabulary=8192)
    trial = trials.run(project, ON_CPU, mounts=mount("out", "size=2m"))
    assert_fails(trial, "error[output-directory]", "No space left on device")
    assert_trains(trials.run(project, ON_CPU, mounts=mount("out", "size=100m")))


def test_more_is_offloaded_than_a_rank_may_allocate(trials, project):
    configure(project, optimizer=TORCH_ADAM, bf16={"enabled": "auto"})
    limits = {"RLIMIT_DATA": 8192 * MIB}
    assert_trains(trials.run(project, f"{ON_CPU} --bf16", limits=limits))
    size_model(project, vocabulary=2**23, width=256)
    assert_fails(trials.run(project, f"{ON_CPU} --bf16", limits=limits), "error[host-memory]", "allocate")


def test_the_trainer_refuses_bf16_without_a_gpu(trials, project):
    configure(project, optimizer=TORCH_ADAM, bf16={"enabled": "auto"})
    assert_fails(trials.run(project, f"{TRAINS} --bf16"), "error[no-gpu]", "doesn't support bf16/gpu")


def test_a_release_that_deepspeed_cannot_be_imported_with(project):
    # pydantic 2 carries the whole of release 1, which is installed here under its own name.
    old = Path(pydantic.v1.__file__).parent
    (project / "site/pydantic").mkdir(parents=True)
    for path in old.glob("*.py"):
        (project / "site/pydantic" / path.name).write_text(
            path.read_text().replace("pydantic.v1", "pydantic")
        )
    (metadata := project / f"site/pydantic-{pydantic.v1.VERSION}.dist-info").mkdir()
    (metadata / "METADATA").write_text(f"Name: pydantic\nVersion: {pydantic.v1.VERSION}\n")
    configure(project, optimizer=TORCH_ADAM)
    command, variables = f"PYTHONPATH=site python {PLAIN}", job_variables(project)

    findings = doctor("--command", command, directory=project, variables=variables)
    job = subprocess.run(command, shell=True, cwd=project, env=variables, capture_output=True, text=True)
    assert_fails(Trial(findings, job.returncode, job.stderr), "error[release-conflict]", "from 'pydantic'")
    assert doctor("--command", f"python {PLAIN}", directory=project, variables=variables) == []


def conflicts_of_a_resume(project, release, before="", **variables):
    """Return the messages for a job that resumes on this DeepSpeed, of which only the metadata is there."""
    (metadata := project / f"{release}/deepspeed-{release}.dist-info").mkdir(parents=True, exist_ok=True)
    (metadata / "METADATA").write_text(f"Name: deepspeed\nVersion: {release}\n")
    configure(project, zero_optimization={"stage": 2})
    command = f"{before} PYTHONPATH={release} python {ON_CPU} --resume_from_checkpoint out/checkpoint-1"
    arguments = ("--select", "release-conflict", "--command", command)
    findings = doctor(*arguments, directory=project, variables=job_variables(project, **variables))
    return "\n".join(finding["message"] for finding in findings)


def test_a_release_older_than_the_schemas_is_judged_and_named_as_itself(project):
    assert "with DeepSpeed 0.14.4 and torch" in conflicts_of_a_resume(project, "0.14.4")
    assert "DeepSpeed cannot be imported" in conflicts_of_a_resume(project, "0.14.2")


def test_a_conflict_is_lifted_by_its_switch_in_the_shell_or_in_the_launch(project):
    switch = "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"
    assert not conflicts_of_a_resume(project, "0.15.4", **{switch: "1"})
    assert not conflicts_of_a_resume(project, "0.15.4", f"export {switch}=True;")
    for before in (f"{switch}=0", f"unset {switch};"):
        assert "torch.load refuses" in conflicts_of_a_resume(project, "0.15.4", before, **{switch: "1"})
