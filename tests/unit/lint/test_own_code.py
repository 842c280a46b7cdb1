"""What a project's own Python code settles: the front end, the flags, and which findings are moot."""

import json
import random
import textwrap

import pytest

from ds_guard import validate_config
from ds_guard.config.document import Document
from ds_guard.launch.training_script import TrainingScripts
from ds_guard.lint.api import all_rules
from ds_guard.lint.options import LintOptions
from ds_guard.lint.project.settings import FixedSettings
from ds_guard.lint.project.sources import Sources

STOCK = "from transformers import HfArgumentParser, TrainingArguments\nHfArgumentParser(TrainingArguments)\n"
PLAIN = "import deepspeed, json\nconfig = json.load(file)\ndeepspeed.initialize(args=args, model=model)\n"
MISFIT = {"train_batch_size": 24, "train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 2}}
SOUND = {"train_micro_batch_size_per_gpu": 4, "gradient_clipping": 1.0}
LAUNCH = "deepspeed --num_gpus 4 train.py --deepspeed_config ds.json"


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))

    return write


@pytest.fixture
def script(write, tmp_path):
    def script(files, name="train.py"):
        write(files)
        scripts = TrainingScripts(lambda path: Document(path, None, (tmp_path / path).read_text()))
        return scripts.at(str(tmp_path / name), str(tmp_path))

    return script


@pytest.fixture
def lint(write):
    def lint(files):
        write(files)
        return [(one.severity, one.rule) for one in validate_config(".", deepspeed_version="0.20.3")]

    return lint


@pytest.mark.parametrize(
    ("files", "frontends"),
    [
        ({"train.py": "from transformers import Trainer as Loop\nLoop()"}, {"transformers"}),
        ({"train.py": "import trl\ntrl.SFTTrainer()"}, {"transformers"}),
        ({"train.py": "from transformers import Trainer\ndef save(trainer: Trainer): ..."}, set()),
        ({"train.py": STOCK + "from elsewhere import MyTrainer\nMyTrainer()"}, set()),
        ({"train.py": "import accelerate, other\naccelerate.Accelerator()\nother.MyTrainer()"}, set()),
        ({"train.py": "from trl import PPOTrainer\nPPOTrainer()"}, set()),
        ({"train.py": "import deepspeed as engine\nengine.initialize()"}, {"deepspeed"}),
        ({"train.py": "import ds\nds.initialize()"}, set()),
        (
            {
                "train.py": STOCK + "from loop import LoopTrainer\nLoopTrainer()",
                "loop.py": "import deepspeed\nclass LoopTrainer:\n  def go(self): deepspeed.initialize()",
            },
            {"deepspeed"},
        ),
        (
            {
                "train.py": "from lib import Loop\nLoop()",
                "src/lib/__init__.py": "from .loops import *",
                "src/lib/loops.py": "from . import base\nclass Loop(base.Base): ...",
                "src/lib/base.py": "import transformers\nclass Base(transformers.Trainer): ...",
            },
            {"transformers"},
        ),
        (
            {
                "train.py": "from util import seed\nseed()\n" + PLAIN,
                "util.py": "from transformers import Trainer\ndef seed(): ...\ndef other(): Trainer()\n"
                "if __name__ == '__main__':\n  other()",
            },
            {"deepspeed"},
        ),
        ({"train.py": PLAIN, "deepspeed/zero2.json": "{}"}, {"deepspeed"}),
        ({"train.py": "from a import x\nx()", "a.py": "from b import x", "b.py": "from a import x"}, set()),
    ],
)
def test_a_front_end_counts_only_if_it_is_imported_or_inherited(script, files, frontends):
    assert script(files).frontends == frontends


def test_defaults_and_assignments_are_followed_into_other_modules(script):
    found = script(
        {
            "train.py": "import transformers as t\nfrom options import Mine\nt.HfArgumentParser((Mine,))",
            "options.py": "from transformers import TrainingArguments\nclass Mine(TrainingArguments):\n"
            "  bf16: bool = True\n  def __post_init__(self): self.max_steps = 5",
        }
    )
    assert found.arguments.parser == "stock"
    assert found.arguments.own_defaults == {"bf16"}
    assert found.arguments.assigned == {"max_steps"}


@pytest.mark.parametrize(
    "lines",
    [
        "class Mine(Defaults, TrainingArguments): ...",
        "class Mine(TrainingArguments):\n  def __post_init__(self): setattr(self, name, 1)",
    ],
)
def test_defaults_that_a_mixin_or_setattr_may_change_are_not_sure(script, lines):
    source = "import transformers as t\nfrom options import Mine\nt.HfArgumentParser(Mine)"
    found = script({"train.py": source, "options.py": f"from transformers import TrainingArguments\n{lines}"})
    assert found.arguments.parser == "dataclasses"


def test_arguments_that_a_script_builds_by_hand_have_its_own_defaults(lint):
    source = (
        "from transformers import HfArgumentParser, Trainer, TrainingArguments\nown = HfArgumentParser(Own)\n"
        "Trainer(args=TrainingArguments(bf16=own.bf16))"
    )
    config = {"train_micro_batch_size_per_gpu": "auto", "zero_optimization": {}, "bf16": {"enabled": True}}
    files = {"run.sh": "deepspeed train.py --deepspeed ds.json", "ds.json": config}
    assert lint(files | {"train.py": source}) == []
    assert lint(files | {"train.py": STOCK + "import transformers\ntransformers.Trainer()"}) == [
        ("error", "trainer-mismatch")
    ]


@pytest.mark.parametrize(
    ("lines", "accepts_config"),
    [
        ("p = deepspeed.add_config_arguments(argparse.ArgumentParser())", True),
        ("p = argparse.ArgumentParser()", False),
        ("p = extend(argparse.ArgumentParser())", None),
        ("p = argparse.ArgumentParser()\np = mine.add_config_arguments(p)", None),
        ("p = self.p = argparse.ArgumentParser()\nself.extend()", None),
    ],
)
def test_a_parser_that_other_code_may_extend_is_unknown(script, lines, accepts_config):
    flags = script({"train.py": f"import argparse, deepspeed\n{lines}\np.parse_args()"}).flags
    assert (flags and "--deepspeed_config" in flags) is accepts_config


@pytest.mark.parametrize(
    ("flags", "source", "is_error"),
    [
        ("--num_parallel_workers 8", PLAIN, True),
        ("--dataloader_parallel --vllm_tensor_parallel_size 2", PLAIN, True),
        ("", PLAIN + "# no mpu and no PipelineModule here\nprint('train_batch_size')", True),
        ("", PLAIN.replace("model=model", "mpu=None"), True),
        ("", PLAIN.replace("model=model", "mpu=groups"), False),
        ("", PLAIN + "from deepspeed.pipe import PipelineModule\nPipelineModule()", False),
        ("--model_parallel_size 2", PLAIN, False),
        ("--train.tp_size 2", PLAIN, False),
    ],
)
def test_only_real_model_parallelism_leaves_the_batch_size_open(lint, flags, source, is_error):
    found = lint({"run.sh": f"{LAUNCH} {flags}", "train.py": source, "ds.json": MISFIT})
    assert found == [("error", "batch-mismatch")] * is_error


AUTO_RATE = SOUND | {
    "optimizer": {"type": "AdamW", "params": {"lr": "auto"}},
    "zero_optimization": {"stage": 2},
}
ZERO_3 = SOUND | {"zero_optimization": {"stage": 3}}
BAD_OPTIMIZER = SOUND | {"optimizer": {"type": "AdamW", "params": {"max_grad_norm": 1}}}


@pytest.mark.parametrize("launch", [{}, {"run.sh": LAUNCH}], ids=["alone", "launched"])
@pytest.mark.parametrize(
    ("config", "mooting", "lookalike", "finding"),
    [
        (SOUND | {"min_lr": 0.1}, "config.get('min_lr')", "# config['min_lr']", ("warning", "unknown-key")),
        (
            SOUND | {"fp16": {"enabled": False, "opt_level": 2}},
            "del config['fp16']['opt_level']",
            "config['fp16']['opt_level']",
            ("error", "unknown-key"),
        ),
        (
            {"zero_optimization": {"stage": 1}},
            "ds_config.update(train_batch_size=8)",
            "logs['train_batch_size'] = 8",
            ("error", "batch-size"),
        ),
        (
            ZERO_3,
            "engine.save_checkpoint('out')",
            "engine.save_16bit_model('out')",
            ("warning", "zero3-save"),
        ),
    ],
)
def test_what_the_code_does_itself_makes_a_finding_moot(lint, launch, config, mooting, lookalike, finding):
    files = launch | {"ds.json": config}
    assert lint(files | {"train.py": PLAIN + mooting}) == []
    assert lint(files | {"train.py": PLAIN + lookalike}) == [finding]


def test_code_that_may_never_see_a_config_does_not_hide_its_error(lint):
    files = {
        "ds.json": SOUND
        | {"fp16": {"enabled": True, "loss_scale_window": 0}, "zero_optimization": {"stage": 1}}
    }
    sets = "config['fp16']['loss_scale_window'] = 100"
    assert lint(files | {"tests/test_it.py": PLAIN + sets, "other.py": sets}) == [
        ("error", "loss-scale-window")
    ]
    assert lint({"train.py": PLAIN + sets}) == [("warning", "loss-scale-window")]
    assert lint({"run.sh": LAUNCH}) == []


def test_a_project_without_a_trainer_hears_nothing_of_it(lint):
    config = {name: value for name, value in AUTO_RATE.items() if name != "train_micro_batch_size_per_gpu"}
    files = {
        "ds.json": config | {"train_batch_size": 8, "activation_checkpointing": {"cpu_checkpointing": True}}
    }
    assert lint(files | {"train.py": PLAIN}) == []
    launched = {
        "train.py": STOCK + "from transformers import Trainer\nTrainer()",
        "run.sh": "deepspeed train.py --deepspeed ds.json",
    }
    assert ("warning", "activation-checkpointing") in lint(files | launched)


def test_lightning_gives_a_config_its_batch_size(lint):
    files = {"ds.json": {"zero_optimization": {"stage": 3}}}
    assert lint(files | {"train.py": "import lightning as L\nL.Trainer()"}) == []
    assert lint(files | {"train.py": PLAIN}) == [("error", "batch-size")]


def test_a_bad_optimizer_block_is_no_error_if_the_script_passes_its_own(lint):
    files = {"run.sh": LAUNCH, "ds.json": BAD_OPTIMIZER}
    assert lint(files | {"train.py": PLAIN}) == [("error", "max-grad-norm")]
    assert lint(files | {"train.py": PLAIN.replace("model=model", "optimizer=own")}) == []


def test_a_recipe_is_not_the_trainers_in_a_project_that_has_none(lint):
    files = {
        "recipe.yaml": "deepspeed: ds.json\nper_device_train_batch_size: 16\noutput_dir: out\n",
        "ds.json": SOUND | {"zero_optimization": {"stage": 2}},
    }
    assert ("error", "trainer-mismatch") in lint(files)
    assert lint(files | {"loop.py": PLAIN}) == []


@pytest.mark.parametrize(
    ("start", "is_here"),
    [
        ("singularity exec image.sif", True),
        ("singularity exec --pwd /opt/app image.sif", False),
        ("srun apptainer exec --containall image.sif", False),
        ("srun --container-image=image.sqsh", False),
    ],
)
def test_paths_inside_a_container_are_unknown(lint, start, is_here):
    found = lint({"run.sh": f"{start} torchrun --nproc_per_node 2 train.py --deepspeed_config ds.json"})
    assert set(found) == ({("warning", "missing-path")} if is_here else set())


@pytest.mark.parametrize(
    ("override", "is_error"),
    [
        ("", True),
        ("seed=1", True),
        ("per_device_train_batch_size=4", False),
        ("++args.per_device_train_batch_size=4", False),
    ],
)
def test_what_a_command_overrides_in_its_recipe_is_unknown(lint, override, is_error):
    found = lint(
        {
            "run.sh": f"deepspeed train.py recipe.yaml {override}",
            "train.py": STOCK + "import transformers\ntransformers.Trainer()",
            "recipe.yaml": "deepspeed: ds.json\nper_device_train_batch_size: 16\noutput_dir: out\n",
            "ds.json": SOUND | {"zero_optimization": {"stage": 2}, "gradient_accumulation_steps": "auto"},
        }
    )
    assert found == [("error", "trainer-mismatch")] * is_error


def test_what_the_user_is_to_fill_in_or_fetch_is_no_warning(lint):
    flags = "--deepspeed ... --learning_rate ... --output_dir out --train_file data.json"
    assert (
        lint({"run.sh": f"deepspeed --hostfile hosts --num_nodes 2 train.py {flags}", "train.py": ""}) == []
    )


def test_no_web_of_imports_makes_the_reader_fail(script):
    lines = [
        *("from {m} import {n}", "from .{m} import *", "from {m} import *", "import {m} as {n}"),
        *(
            "from .. import {n}",
            "class {n}({m}.{n}, {n}): ...",
            "{n} = {m}.{n}[{n}]",
            "def {n}(): {n}.x(a=1)",
        ),
        *("HfArgumentParser({n})", "{n}['k'], x = 1, 2", "del {n}[0]", "{n}.update(**x)", "def ("),
    ]
    for seed in range(60):
        pick = random.Random(seed).choice
        files = {
            name: "\n".join(
                pick(lines[:-1] if name == "train.py" else lines).format(m=pick("abp"), n=pick("xyab"))
                for _ in range(6)
            )
            for name in ("train.py", "a.py", "b.py", "p/__init__.py", "p/a.py")
        }
        assert script(files).frontends == set()


def test_a_file_that_hydra_merges_settles_neither_the_ranks_nor_the_precision(lint):
    keys = "devices: 4\nprecision: bf16\nstrategy:\n  {0}: lightning.DeepSpeedStrategy\n  {1}\n"
    config = {"ds.json": MISFIT | {"fp16": {"enabled": True}}}
    whole = "trainer:\n" + textwrap.indent(keys.format("class_path", "init_args: {config: ds.json}"), "  ")
    assert sorted(lint(config | {"fit.yaml": whole})) == [
        ("error", "batch-mismatch"),
        ("error", "precision-mismatch"),
    ]
    group = "_target_: lightning.Trainer\n" + keys.format("_target_", "config: ds.json")
    assert lint(config | {"fit.yaml": group}) == []


def test_a_folder_with_too_many_files_is_not_read_as_a_project(lint, monkeypatch):
    files = {"ds.json": SOUND | {"lora": {"r": 8}}, "train.py": PLAIN + "config['lora']"}
    assert lint(files) == []
    monkeypatch.setattr("ds_guard.lint.project.project_code.MAX_FILES", 1)
    assert lint(files) == [("warning", "unknown-key")]


@pytest.mark.parametrize(("line", "is_error"), [("# no lora here", True), ("tune.adapt(model)", False)])
def test_a_comment_does_not_make_a_model_smaller(write, line, is_error):
    write(all_rules()["exceeds-gpu-memory"].failing)
    write(
        {
            "train.py": f"{STOCK}import transformers, tune\ntransformers.Trainer()\n{line}",
            "tune.py": "import peft\ndef adapt(model): peft.get_peft_model(model)",
        }
    )
    findings = Sources(["launch.sh"], FixedSettings(LintOptions(gpu_memory=16))).findings()
    assert [one.rule for one in findings] == ["exceeds-gpu-memory"] * is_error
