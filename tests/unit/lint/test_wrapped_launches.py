"""Launches inside other commands, and commands that only name a launcher."""

import pytest

from tests.support.launches import read_launches
from tests.support.linting import CLEAN, project_fixture  # noqa: F401

TRAIN = "train.py --deepspeed ds.json"


@pytest.mark.parametrize(
    ("text", "size"),
    [
        (f"sbatch -N 2 --ntasks-per-node 4 --wrap 'srun python {TRAIN}'", 8),
        (f"#SBATCH -n 16\nsbatch -n 2 --wrap='srun python {TRAIN}'", 2),
        (f"sbatch -n 2 $MORE --wrap 'srun python {TRAIN}'", None),
        (f"sbatch -N 2 --wrap 'srun torchrun --nnodes $SLURM_NNODES --nproc_per_node 4 {TRAIN}'", 8),
        (f"singularity exec --nv image.sif deepspeed --num_gpus 2 {TRAIN}", 2),
        (f"singularity exec image.sif conda run -n pip deepspeed --num_gpus 2 {TRAIN}", 2),
        (f"env | grep NCCL | sort\nmkdir out || exit 1\ndeepspeed --num_gpus 2 {TRAIN}", 2),
    ],
)
def test_a_launch_is_found_with_its_ranks(project, text, size):
    project.write("ds.json", CLEAN)
    project.write("launch.sh", text + "\n")
    (launch,) = read_launches("launch.sh")
    assert (launch.world_size, launch.config.name) == (size, "ds.json")


@pytest.mark.parametrize(
    "text",
    [
        "singularity exec image.sif pip install deepspeed numpy",
        "singularity exec --nv image.sif pip install deepspeed numpy",
        "singularity exec image.sif uv pip install deepspeed numpy",
        "singularity exec image.sif conda install -y deepspeed numpy",
        "conda run --no-capture-output pip install deepspeed numpy",
        "conda run -n train python -m pip install deepspeed numpy",
        "conda remove deepspeed numpy",
        "poetry show deepspeed --tree",
        "uv -q add deepspeed numpy",
        "mpirun -np 2 pip install deepspeed numpy",
        "mpirun --pernode pip install deepspeed numpy",
        "srun pip install deepspeed numpy",
        "sbatch --wrap 'pip install deepspeed numpy'",
    ],
)
def test_a_package_named_like_a_launcher_is_no_launch(project, text):
    project.write("launch.sh", text + "\n")
    assert read_launches("launch.sh") == []


@pytest.mark.parametrize(
    ("command", "world_sizes"),
    [
        ("srun -n 2 ./bind.sh torchrun --nproc_per_node 4 train.py --deepspeed ds.json", [4]),
        ("srun -n 2 shifter python train.py --deepspeed ds.json", [None]),
        ("srun -n 2 echo python train.py --deepspeed ds.json", []),
        ("torchrun --nproc_per_node 4 train.py data on.yaml", [4]),
        ("torchrun --nproc_per_node 4 train.py --settings on.yaml", [4]),
        ("torchrun --nproc_per_node 4 train.py config=on.yaml", [4]),
        ("torchrun --nproc_per_node 4 train.py data off.yaml", []),
        ("accelerate launch --config_file zero2/node_0.yaml train.py", [None]),
        ("accelerate launch --config_file deepspeed/jobs/fsdp/node_0.yaml train.py", []),
    ],
)
def test_a_launch_behind_a_wrapper_or_in_the_programs_own_settings(project, command, world_sizes):
    project.write("on.yaml", "training:\n  deepspeed: ds.json\n")
    project.write("off.yaml", "training:\n  # deepspeed: ds.json\n  steps: 2\n")
    project.write("run.sh", command)
    assert [
        launch["world_size"] for launch in project.report(".")["launches"] if launch["file"] == "run.sh"
    ] == world_sizes


@pytest.mark.parametrize(
    ("code", "count"),
    [
        ("plugin = DeepSpeedPlugin()", 1),
        ("def main():\n    accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin())\nmain()", 1),
        ("if args.shard:\n    plugin = DeepSpeedPlugin()", 0),
        ("plugin = DeepSpeedPlugin() if args.shard else None", 0),
    ],
)
def test_a_script_that_always_builds_the_plugin_is_a_launch(project, code, count):
    project.write("train.py", f"from accelerate import Accelerator, DeepSpeedPlugin\n{code}\n")
    project.write("run.sh", "accelerate launch --multi_gpu train.py")
    assert len(project.report(".")["launches"]) == count
