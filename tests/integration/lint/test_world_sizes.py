"""The world size that the linter derives is the one that the real launcher starts."""

import argparse
import base64
import json
import os
import shlex
import subprocess
from pathlib import Path

import pytest

from ds_guard.knowledge.launchers import SYNTAX
from ds_guard.launch.flag_names import flag_name
from tests.support.launches import read_launches
from tests.support.linting import project_fixture  # noqa: F401
from tests.support.ranks import free_port
from tests.support.supervising import BIN

# With --no_ssh, DeepSpeed reaches for none of these hosts.
HOSTS = "# three nodes\nnode-a slots=4\nnode-b slots=4\n\nnode-c slots=2\n"
ON_HOSTS = "--hostfile hosts --no_ssh --node_rank 0 --master_addr 127.0.0.1"
ACCELERATE = """compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_processes: 6
num_machines: 1
machine_rank: 0
deepspeed_config:
  zero_stage: 2
  deepspeed_multinode_launcher: standard
"""


def derived(project, command):
    project.write("launch.sh", f"{command}\n")
    (launch,) = read_launches("launch.sh")
    return launch.world_size


def real_parser(launcher, monkeypatch):
    from accelerate.commands.launch import launch_command_parser
    from deepspeed.launcher import runner
    from torch.distributed import launch

    if launcher == "accelerate":
        return launch_command_parser()
    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", lambda self, *args, **kwargs: self)
    return (runner if launcher == "deepspeed" else launch).parse_args([])


@pytest.mark.parametrize("launcher", ["deepspeed", "torchrun", "accelerate"])
def test_the_table_says_which_options_take_a_value(launcher, monkeypatch):
    syntax = SYNTAX[launcher]
    actions = real_parser(launcher, monkeypatch)._actions
    options = {flag_name(flag): action.nargs == 0 for action in actions for flag in action.option_strings}
    assert {name: syntax.short.get(name, name) in syntax.switches for name in options} == options


@pytest.mark.parametrize(
    ("variables", "flags"),
    [
        ({}, "--num_gpus 3"),
        ({}, "--num_gpus=2 --num_nodes 1 --no_local_rank"),
        ({}, "--num_accelerators 2"),
        ({}, "--num_g 2"),
        ({}, "--include localhost:0,2,2"),
        ({}, "-ilocalhost:1"),
        ({"CUDA_VISIBLE_DEVICES": "1,3"}, "--master_port 1234"),
        ({"CUDA_VISIBLE_DEVICES": "1,3"}, "--num_gpus 3"),
        ({"CUDA_VISIBLE_DEVICES": "1"}, ON_HOSTS),
        ({}, f"{ON_HOSTS} --num_nodes 2"),
        ({}, f"{ON_HOSTS} --num_nodes 5 --num_gpus 3"),
        ({}, f"{ON_HOSTS} --num_gpus 1"),
        ({}, f"{ON_HOSTS} --include node-a@node-c:1"),
        ({}, f"{ON_HOSTS} --exclude node-b@node-c:0"),
    ],
)
def test_deepspeed_plans_the_derived_ranks(project, monkeypatch, variables, flags):
    from deepspeed.launcher import runner

    def stop_at_the_plan(command, **kwargs):
        (plan,) = (word.partition("=")[2] for word in command if word.startswith("--world_info="))
        raise SystemExit(sum(map(len, json.loads(base64.urlsafe_b64decode(plan)).values())))

    project.write("hosts", HOSTS)
    prefix = " ".join(f"{name}={value}" for name, value in variables.items())
    size = derived(project, f"{prefix} deepspeed {flags} train.py --num_gpus 7")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(runner.get_accelerator(), "device_count", lambda: 4)
    monkeypatch.setattr(runner, "DLTS_HOSTFILE", "absent")
    monkeypatch.setattr(subprocess, "Popen", stop_at_the_plan)
    with pytest.raises(SystemExit) as planned:
        runner.main([*shlex.split(flags), "train.py", "--num_gpus", "7"])
    assert planned.value.code == size


@pytest.mark.parametrize(
    "flags",
    [
        "--standalone",
        "--nproc-per-node=3",
        "--nproc_per 2 --nnodes 4",
        "--nnodes=2:2 --nproc_per_node 8 -t 3 --rdzv_backend c10d",
        "--nproc_per_node 2 --nproc_per_node 5 -m",
    ],
)
def test_torchrun_plans_the_derived_ranks(project, monkeypatch, flags):
    from torch.distributed import run

    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    plan = run.config_from_args(run.parse_args([*shlex.split(flags), "train.py", "--nnodes", "9"]))[0]
    assert derived(project, f"torchrun {flags} train.py --nnodes 9") == plan.max_nodes * plan.nproc_per_node


@pytest.mark.parametrize(
    "flags",
    ["", "--num_processes 4", "--num-processes=3", "--num_machines 2", "--num_machines 4 --num_processes 10"],
)
def test_accelerate_plans_the_derived_ranks(project, flags):
    from accelerate.commands import launch

    project.write("a.yaml", ACCELERATE)
    words = f"--config_file a.yaml --main_process_port {free_port()} {flags} train.py"
    plan = launch._validate_launch_command(launch.launch_command_parser().parse_args(words.split()))[0]
    plan.deepspeed_fields_from_accelerate_config = ""
    launch.prepare_deepspeed_cmd_env(plan)
    ranks = int(plan.nproc_per_node) * int(getattr(plan, "nnodes", 1))
    assert derived(project, f"accelerate launch {words}") == ranks


@pytest.mark.parametrize(
    "launcher",
    [
        "torchrun --master_port $PORT --nproc_per_node $((N + 1))",
        "deepspeed --master_port $PORT --hostfile none --include localhost:0,$N",
        "accelerate launch --main_process_port $PORT --config_file a.yaml --num_processes $N",
    ],
)
def test_the_real_launcher_starts_the_derived_ranks(project, launcher):
    project.write("a.yaml", ACCELERATE)
    project.write("train.py", "import os\nopen('rank' + os.environ['RANK'], 'w').close()\n")
    size = derived(project, f"N=2\nPORT={free_port()}\n{launcher} train.py")
    environment = {**os.environ, "PATH": f"{BIN}:{os.environ['PATH']}", "LOCAL_SIZE": "4"}
    done = subprocess.run(["bash", "launch.sh"], env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert len(list(Path().glob("rank*"))) == size
