"""A warning needs a fact, and one cause gives one warning."""

import json

import pytest

from ds_guard.lint.rules.examples import adamw, config, scheduler, trainer, zero
from tests.support.linting import project_fixture, report_fixture  # noqa: F401

TRAINS = """\
from transformers import HfArgumentParser, Trainer, TrainingArguments
(args,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
Trainer(args=args).train()
"""
OWN_PARSER = """\
import argparse
from transformers import Trainer, TrainingArguments
args = argparse.ArgumentParser().parse_args()
Trainer(args=TrainingArguments(deepspeed=args.deepspeed, %s)).train()
"""
PLAIN = "import deepspeed\nengine = deepspeed.initialize(args=args, model=model)\n"
SAVES = PLAIN + "engine.save_16bit_model(path)\n"
TRAINER_LAUNCH = "torchrun --nproc_per_node 2 train.py --deepspeed ds.json --output_dir out "
PLAIN_LAUNCH = "deepspeed train.py --deepspeed --deepspeed_config ds.json\n"
COSINE = TRAINER_LAUNCH + "--lr_scheduler_type cosine"
WARMS_UP = trainer(scheduler={"type": "WarmupLR", "params": {"warmup_max_lr": "auto"}})
STAGE_3 = trainer(zero_optimization={"stage": 3})
ACCELERATE_FILE = "distributed_type: DEEPSPEED\ndeepspeed_config:\n  %s\n"


@pytest.mark.parametrize(
    ("rule", "files", "assumed", "established"),
    [
        ("zero3-save", {"ds.json": zero(3), "run.sh": PLAIN_LAUNCH}, "import library", SAVES),
        ("zero3-save", {"ds.json": zero(3)}, SAVES + "deepspeed.zero.GatheredParameters(weights)", SAVES),
        (
            "accelerate-effect",
            {"accelerate.yaml": ACCELERATE_FILE % "zero_stage: 3"},
            TRAINS + "os.environ['ACCELERATE_DEEPSPEED_ZERO3_SAVE_16BIT_MODEL']",
            TRAINS,
        ),
        ("deprecated-key", {"ds.json": config(bfloat16={"enabled": True})}, PLAIN, TRAINS),
        (
            "offload-needs-cpu-optimizer",
            {"ds.json": zero(2, offload_optimizer={"device": "cpu"}), "run.sh": PLAIN_LAUNCH},
            "import library",
            PLAIN,
        ),
        (
            "activation-checkpointing",
            {"ds.json": config(activation_checkpointing={"contiguous_memory_optimization": True})},
            PLAIN,
            PLAIN + "deepspeed.checkpointing.configure(None)",
        ),
        (
            "scheduler-overrides-lr",
            {"ds.json": adamw(lr=1e-5) | scheduler("WarmupLR", warmup_max_lr=0.01), "run.sh": PLAIN_LAUNCH},
            PLAIN.replace("model=model", "lr_scheduler=own"),
            PLAIN,
        ),
        (
            "zero3-conflict",
            {"ds.json": STAGE_3, "run.sh": TRAINER_LAUNCH + "--device_map auto"},
            TRAINS,
            TRAINS + "Model.from_pretrained(name, device_map=args.device_map)",
        ),
        (
            "trainer-mismatch",
            {"ds.json": trainer(gradient_clipping=1.0), "run.sh": TRAINER_LAUNCH + "--max_grad_norm 0.5"},
            OWN_PARSER % "",
            OWN_PARSER % "max_grad_norm=args.max_grad_norm",
        ),
    ],
)
def test_a_warning_is_advice_until_the_script_shows_it(report, rule, files, assumed, established):
    for script, expected in ((assumed, "advice"), (established, "warning")):
        findings = report(rule, files | {"train.py": script})["findings"]
        assert [one["severity"] for one in findings] == [expected]


@pytest.mark.parametrize(("pin", "expected"), [("4.34.1", "advice"), ("4.35.0", "warning")])
def test_a_remedy_that_the_pinned_trainer_lacks(report, pin, expected):
    launch = TRAINER_LAUNCH + "--lora_enable True --gradient_checkpointing True\n"
    pins = f"transformers=={pin}\ndeepspeed==0.20.4\n"
    files = {"ds.json": STAGE_3, "train.py": TRAINS, "run.sh": launch, "requirements.txt": pins}
    findings = report("release-conflict", files)["findings"]
    assert [one["severity"] for one in findings if "frozen weights" in one["message"]] == [expected]


def test_launches_under_one_config_share_a_warning(report):
    scripts = {"a.sh": COSINE, "b.sh": COSINE, "c.sh": COSINE.replace("ds.json", "other.json")}
    files = {"ds.json": WARMS_UP, "other.json": WARMS_UP, "train.py": TRAINS}
    shared, other = report("argument-overridden", files | scripts)["findings"]
    assert (shared["file"], other["file"]) == ("a.sh", "c.sh")
    assert shared["message"].endswith("(in 2 places)")
    assert "b.sh" in json.dumps(shared)


def test_an_ignored_file_does_not_hide_the_others(report):
    settings = '[tool.ds_guard]\nper-file-ignores = { "a.sh" = ["missing-path"] }\n'
    files = dict.fromkeys(("a.sh", "b.sh", "c.sh"), PLAIN_LAUNCH) | {"train.py": PLAIN}
    (finding,) = report("missing-path", files | {"pyproject.toml": settings})["findings"]
    assert finding["file"] == "b.sh"
    assert finding["message"].endswith("(in 2 places)")


def test_a_bare_name_is_another_file_in_each_directory(report):
    files = {"a/run.sh": PLAIN_LAUNCH, "a/train.py": PLAIN, "b/run.sh": PLAIN_LAUNCH, "b/train.py": PLAIN}
    assert [one["file"] for one in report("missing-path", files)["findings"]] == ["a/run.sh", "b/run.sh"]


def test_a_launch_without_its_script_gets_one_warning(report):
    files = {"run.sh": "deepspeed src/train.py --deepspeed_config configs/ds.json", "src/other.py": ""}
    (finding,) = report("missing-path", files)["findings"]
    assert "training script" in finding["message"]
    assert "nor this" in json.dumps(finding)


@pytest.mark.parametrize(
    ("key", "help"), [("gradient_clip", '"gradient_clipping"?'), ("overlap_comm", "in a DeepSpeed config")]
)
def test_an_ignored_accelerate_key_is_given_its_place(report, key, help):
    (finding,) = report("accelerate-key", {"accelerate.yaml": ACCELERATE_FILE % f"{key}: 1"})["findings"]
    assert help in finding["help"]


@pytest.mark.parametrize(("value", "count"), [("stage_2.yaml", 1), ("None", 0)])
def test_a_flag_that_names_a_plugin_asks_for_deepspeed(report, value, count):
    launch = f"torchrun --nproc_per_node 8 train.py --deepspeed_plugin {value}"
    assert len(report("missing-path", {"run.sh": launch, "train.py": ""})["launches"]) == count


TEMPLATE = '{"train_batch_size": BATCH_SIZE,\n"zero_optimization": {"stage": 2}}'
FILLS = "sed s/BATCH_SIZE/8/ ds.json > made.json\ndeepspeed train.py --deepspeed_config made.json\n"


@pytest.mark.parametrize(
    ("files", "count"),
    [
        ({"ds.json": TEMPLATE, "run.sh": FILLS}, 0),
        ({"ds.json": TEMPLATE, "fill.py": "open('ds.json').read().replace('BATCH_SIZE', '8')"}, 0),
        ({"ds_TEMPLATE.json": TEMPLATE}, 0),
        ({"ds.json": TEMPLATE}, 1),
        ({"chat_templates/ds.json": TEMPLATE}, 1),
        ({"ds.json": TEMPLATE, "train.py": "start(os.path.join(here, 'ds.json'))"}, 1),
        ({"ds.json": TEMPLATE, "run.sh": "BATCH_SIZE=8\ndeepspeed train.py --deepspeed_config $1"}, 1),
        ({"ds.json": TEMPLATE, "run.sh": PLAIN_LAUNCH}, 1),
    ],
)
def test_a_template_that_the_project_fills_is_no_fault(report, files, count):
    assert len(report("placeholder", files)["findings"]) == count


def test_a_template_that_the_user_names_is_reported(project):
    project.write("ds_TEMPLATE.json", TEMPLATE)
    assert project.rules("ds_TEMPLATE.json") == ["placeholder"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [("ds_eval.json", "advice"), ("train_and_eval.json", "warning"), ("retrieval.json", "warning")],
)
def test_a_config_that_is_named_for_inference_need_not_save(report, name, expected):
    findings = report("zero3-save", {name: zero(3), "train.py": SAVES})["findings"]
    assert [one["severity"] for one in findings] == [expected]


@pytest.mark.parametrize(
    ("present", "expected", "help"),
    [
        ("tools/other.py", "warning", "correct the path"),
        ("tools/old/train.py", "warning", '"tools/old/train.py"'),
        ("src/tools/train.py", "advice", '"src/tools/train.py"'),
        ("other.py", "advice", "correct the path"),
    ],
)
def test_a_missing_script_may_be_started_from_elsewhere(report, present, expected, help):
    files = {"run.sh": PLAIN_LAUNCH.replace("train.py", "tools/train.py"), "ds.json": zero(2), present: ""}
    (finding,) = report("missing-path", files)["findings"]
    assert finding["severity"] == expected
    assert help in finding["help"]


def test_launches_that_fail_for_one_cause_share_an_error(report):
    files = dict.fromkeys(("a.sh", "b.sh"), PLAIN_LAUNCH) | {"ds.json": zero(2), "train.py": PLAIN}
    pins = {"requirements.txt": "deepspeed==0.14.0\ntorch==2.4.0\n"}
    (finding,) = [
        one for one in report("release-conflict", files | pins)["findings"] if "import" in one["message"]
    ]
    assert (finding["severity"], [place["file"] for place in finding["related"]]) == ("error", ["b.sh"])


LOADS = "import json\nconfig = json.load(file)\n%s\n" + PLAIN
DECAYS = scheduler("WarmupDecayLR", total_num_steps=None)


@pytest.mark.parametrize(
    ("rule", "written", "moot", "holds"),
    [
        (
            "batch-size",
            {"zero_optimization": {"stage": 2}},
            "config = {'train_batch_size': 8} | config",
            "logged = {'train_batch_size': 8}",
        ),
        (
            "scheduler-value",
            adamw() | DECAYS,
            "config.scheduler.params.total_num_steps = 9",
            "total_num_steps = 9",
        ),
        (
            "optimizer-type",
            config(optimizer={"type": "sat.ops.FusedEmaAdam"}),
            "from sat.training.deepspeed_training import training_main\ntraining_main(args)",
            "",
        ),
    ],
)
def test_an_error_that_the_code_prevents(report, rule, written, moot, holds):
    for code, count in ((moot, 0), (holds, 1)):
        findings = report(rule, {"ds.json": written, "run.sh": PLAIN_LAUNCH, "train.py": LOADS % code})[
            "findings"
        ]
        assert sum(one["severity"] == "error" for one in findings) == count


@pytest.mark.parametrize(
    ("key", "script", "expected"),
    [
        ("timeout", PLAIN, "advice"),
        ("timeout", "", "warning"),
        ("min_lr", PLAIN, "warning"),
        ("gradient_checkpointing", PLAIN, "warning"),
        ("gradient_checkpointing", PLAIN + "model.gradient_checkpointing_enable()", "advice"),
        ("max_grad_norm", PLAIN, "warning"),
        ("steps_per_prnit", PLAIN, "warning"),
    ],
)
def test_an_unread_key_that_names_no_setting_of_training(report, key, script, expected):
    findings = report("unknown-key", {"ds.json": config() | {key: 7}, "train.py": script})["findings"]
    assert [one["severity"] for one in findings] == [expected]


def test_a_copy_of_deepspeeds_package_is_passed_over(report):
    files = {"deepspeed/autotuning/zero1.json": {"zero_optimization": {"stage": 1}}}
    assert len(report("batch-size", files)["findings"]) == 1
    assert report("batch-size", {"deepspeed/git_version_info.py": ""})["files"] == []


def test_a_link_to_a_config_does_not_repeat_its_findings(project):
    project.write("a/ds.json", json.dumps(zero(2, overlap_com=True)))
    project.write("b/other.txt", "").with_name("ds.json").symlink_to("../a/ds.json")
    assert project.rules(".") == ["unknown-key"]


@pytest.mark.parametrize(
    ("loop", "count"), [("accelerator.accumulate(model)", 1), ("accelerator.backward(loss)", 0)]
)
def test_a_conflict_that_needs_a_call(report, loop, count):
    files = {
        "run.sh": "accelerate launch --config_file a.yaml --num_processes 2 train.py\n",
        "a.yaml": ACCELERATE_FILE % "zero_stage: 2\n  gradient_accumulation_steps: 4",
        "train.py": f"from accelerate import Accelerator\naccelerator = Accelerator()\n{loop}\n",
        "requirements.txt": "deepspeed==0.16.9\naccelerate==1.6.0\n",
    }
    assert sum("no_sync" in one["message"] for one in report("release-conflict", files)["findings"]) == count


@pytest.mark.parametrize(("flag", "count"), [("--use_deepspeed", 0), ("", 1)])
def test_accelerates_flag_stands_for_the_files_distributed_type(report, flag, count):
    files = {
        "run.sh": f"accelerate launch --config_file a.yaml {flag} train.py\n",
        "a.yaml": ACCELERATE_FILE.replace("DEEPSPEED", "MULTI_GPU") % "zero_stage: 2",
    }
    assert len(report("accelerate-effect", files)["findings"]) == count


def test_the_trainer_fills_the_amp_block(report):
    files = {"ds.json": trainer(amp={"enabled": "auto", "opt_level": "auto"}), "train.py": TRAINS}
    pins = {"requirements.txt": "deepspeed==0.16.9\ntransformers==4.40.0\n"}
    assert report("auto-value", files | pins)["findings"] == []


@pytest.mark.parametrize(
    ("harmless", "harmful"),
    [
        ("tensor_parallel_size: 1", "tensor_parallel_size: 2"),
        ("offload_param: {device: none}", "offload_param: {device: cpu}"),
        ("bf16: {enabled: false}", "bf16: {enabled: true}"),
    ],
)
def test_an_ignored_accelerate_key_that_asks_for_what_happens_anyway(report, harmless, harmful):
    for line, expected in ((harmless, "advice"), (harmful, "warning")):
        findings = report("accelerate-key", {"a.yaml": ACCELERATE_FILE % line})["findings"]
        assert [one["severity"] for one in findings] == [expected]


@pytest.mark.parametrize(
    ("script", "expected"),
    [(TRAINS, "advice"), (OWN_PARSER % "fp16=True", "warning"), ("", "warning")],
)
def test_without_launches_the_code_says_whether_fp16_is_used(report, script, expected):
    files = {"ds.json": trainer(fp16={"enabled": "auto", "initial_scale_power": 32}), "train.py": script}
    assert [one["severity"] for one in report("initial-scale-power", files)["findings"]] == [expected]


@pytest.mark.parametrize(
    ("pin", "count"), [("pytorch-lightning==1.8.1", 0), ("lightning==2.0.5", 1), ("", 1)]
)
def test_lightning_checks_its_devices_from_one_release_on(report, pin, count):
    files = {
        "fit.yaml": "trainer:\n  strategy: deepspeed_stage_2\n  devices: [2, 3]\n",
        "requirements.txt": pin,
    }
    assert len(report("lightning-conflict", files)["findings"]) == count


def test_a_deepspeed_config_pasted_into_accelerates_block_is_one_warning(report):
    block = "zero_optimization: {stage: 3}\n  scheduler: {type: WarmupLR}\n  log_file: a.txt"
    warning, advice = report("accelerate-key", {"a.yaml": ACCELERATE_FILE % block})["findings"]
    assert (warning["severity"], warning["line"], [one["line"] for one in warning["related"]]) == (
        "warning",
        3,
        [4],
    )
    assert (advice["severity"], advice["key"]) == ("advice", "deepspeed_config.log_file")


@pytest.mark.parametrize(("folder", "expected"), [("axolotl/configs", "advice"), ("my/configs", "warning")])
def test_a_file_in_a_frameworks_clone_is_not_missed(report, folder, expected):
    files = {"run.sh": PLAIN_LAUNCH.replace("ds.json", f"{folder}/ds.json"), "train.py": PLAIN}
    assert [one["severity"] for one in report("missing-path", files)["findings"]] == [expected]


@pytest.mark.parametrize(("written", "expected"), [(zero(3), "advice"), (STAGE_3, "warning")])
def test_the_projects_trainer_claims_only_a_config_with_auto(report, written, expected):
    findings = report("zero3-save", {"ds.json": written, "train.py": TRAINS})["findings"]
    assert [one["severity"] for one in findings] == [expected]


@pytest.mark.parametrize(("program", "expected"), [("train.py", "warning"), ("$PROGRAM", "advice")])
def test_only_a_program_that_is_here_shows_where_a_launch_starts(report, program, expected):
    files = {"run.sh": f"deepspeed {program} --deepspeed_config other/ds.json", "train.py": PLAIN}
    assert [one["severity"] for one in report("missing-path", files)["findings"]] == [expected]
