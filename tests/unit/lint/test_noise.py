"""Findings that a project's launches, pins or code make moot, beside the twins in which they hold."""

import json

import pytest

from ds_guard.lint.rules.examples import adamw, config, scheduler, trainer, zero
from tests.support.linting import project_fixture  # noqa: F401

STOCK = """\
from transformers import HfArgumentParser, Trainer, TrainingArguments
(args,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
"""
TRAINS = STOCK + "Trainer(args=args).train()\n"
PLAIN = "import deepspeed\ndeepspeed.initialize(args=args, model=model)\n"
NVME = {"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme", "nvme_path": "/nvme"}}}
LAUNCH = "torchrun --nproc_per_node 2 train.py --deepspeed ds.json --output_dir out "


@pytest.fixture
def severities(project):
    def severities(rule, files):
        for name, content in ({"ds.json": trainer()} | files).items():
            project.write(name, content if isinstance(content, str) else json.dumps(content))
        return [one["severity"] for one in project.report(".", "--select", rule)["findings"]]

    return severities


TRLS = "import trl\ntrl.GRPOTrainer(args=trl.GRPOConfig())\n"
OWN = """\
import transformers
from trl import GRPOConfig
class GRPOTrainer(transformers.Trainer): ...
GRPOTrainer(args=GRPOConfig())
"""


@pytest.mark.parametrize(
    ("script", "pin", "expected"),
    [
        (TRLS, "trl", ["error"]),
        (TRLS, "trl==0.15.2", ["error"]),
        (TRLS, "trl==0.14.0", []),
        (OWN, "trl", []),
        (OWN, "trl==0.17.0", []),
        (OWN, "trl>=0.18", ["error"]),
    ],
)
def test_groups_must_be_whole_only_where_trl_checks_them(severities, script, pin, expected):
    flags = "--per_device_train_batch_size 1 --gradient_accumulation_steps 1 --num_generations 8"
    files = {"train.py": script, "requirements.txt": pin, "run.sh": LAUNCH + flags}
    assert severities("generation-batch", files) == expected


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (TRAINS, []),
        (STOCK + "Trainer(args=args)\ndeepspeed_init()", []),
        (STOCK + "if args.do_train:\n    Trainer(args=args).train()\n", ["warning"]),
    ],
)
def test_a_script_that_ignores_do_train_does_not_only_evaluate(severities, script, expected):
    assert severities("trainer-conflict", {"train.py": script, "run.sh": LAUNCH + "--do_eval"}) == expected


@pytest.mark.parametrize(
    ("enabled", "launch", "expected"),
    [
        ("auto", "", "warning"),
        ("auto", LAUNCH + "--bf16", "advice"),
        ("auto", LAUNCH + "--bf16 --fp16 False", "advice"),
        ("auto", LAUNCH + "--fp16", "warning"),
        ("auto", LAUNCH + "--fp16 $HALF", "advice"),
        ("auto", "accelerate launch --use_deepspeed --mixed_precision fp16 train.py", "warning"),
        (True, LAUNCH + "--bf16", "warning"),
    ],
)
def test_loss_scaling_matters_if_a_launch_asks_for_fp16(severities, enabled, launch, expected):
    spare = trainer(fp16={"enabled": enabled, "initial_scale_power": 32})
    assert severities("initial-scale-power", {"spare.json": spare, "run.sh": launch}) == [expected]


@pytest.mark.parametrize(("script", "expected"), [(PLAIN, "advice"), (TRAINS, "warning"), ("", "warning")])
def test_the_old_offload_switch_matters_to_hugging_face(severities, script, expected):
    files = {"ds.json": zero(2, cpu_offload=True), "train.py": script}
    assert severities("deprecated-key", files) == [expected]


def test_the_old_offload_switch_is_harmless_beside_the_configs_own_optimizer(severities):
    files = {"ds.json": adamw() | zero(2, cpu_offload=True), "train.py": TRAINS}
    assert severities("deprecated-key", files) == ["advice"]


@pytest.mark.parametrize(("text", "expected"), [("true", "advice"), ("false", "warning")])
def test_text_that_an_older_release_takes_for_true(severities, text, expected):
    files = {"ds.json": config(bf16={"enabled": text}), "requirements.txt": "deepspeed==0.16.9"}
    assert severities("wrong-type", files) == [expected]


@pytest.mark.parametrize(("folder", "expected"), [("examples/deepspeed", "advice"), ("configs", "warning")])
def test_a_config_that_comes_with_the_framework(severities, folder, expected):
    recipe = f"model_name_or_path: a/b\nstage: sft\ndeepspeed: {folder}/ds_z3_config.json\n"
    assert severities("missing-path", {"sft.yaml": recipe}) == [expected]


@pytest.mark.parametrize(
    ("key", "pin", "expected"),
    [
        ("opt_level", "0.16.9", "advice"),
        ("opt_level", "0.17.1", "error"),
        ("hysterisis", "0.16.9", "warning"),
    ],
)
def test_a_leftover_that_an_older_release_ignores(severities, key, pin, expected):
    files = {"ds.json": config(fp16={"enabled": True, key: 2}), "requirements.txt": f"deepspeed=={pin}"}
    assert severities("unknown-key", files) == [expected]


@pytest.mark.parametrize(("rate", "expected"), [(0, "advice"), (1e-7, "advice"), (1e-5, "warning")])
def test_a_rate_that_is_not_meant_as_the_peak(severities, rate, expected):
    data = adamw(lr=rate) | scheduler("WarmupLR", warmup_min_lr=1e-7, warmup_max_lr=1e-4)
    assert severities("scheduler-overrides-lr", {"ds.json": data}) == [expected]


@pytest.mark.parametrize(("name", "expected"), [("NCCL_DEBUG", "advice"), ("NCCL_P2P_DISABLE", "warning")])
def test_a_lost_variable_that_only_serves_debugging(severities, name, expected):
    assert severities("unexported-variable", {"run.sh": f"{name}=1\n{LAUNCH}"}) == [expected]


@pytest.mark.parametrize(
    ("block", "kept", "rule"),
    [
        ("bf16", {"enabled": True}, "unknown-key"),
        ("fp16", {"enabled": True, "loss_scale": 8}, "static-loss-scale"),
    ],
)
def test_unused_keys_of_loss_scaling_are_one_finding_with_one_fix(project, block, kept, rule):
    project.write("ds.json", json.dumps(zero(2) | {block: kept | {"hysteresis": 2, "min_loss_scale": 1}}))
    assert project.rules("ds.json") == [rule]
    project.run("ds.json", "--fix", "--unsafe-fixes")
    with open("ds.json") as fixed:
        assert json.load(fixed)[block] == kept


def test_both_precisions_are_one_finding(project):
    project.write("ds.json", json.dumps(trainer(fp16={"enabled": "auto"}, bf16={"enabled": "auto"})))
    project.write("train.py", TRAINS)
    project.write("run.sh", LAUNCH + "--fp16 --bf16")
    assert project.rules(".") == ["trainer-conflict"]


@pytest.mark.parametrize(("pin", "expected"), [("4.29.2", []), ("4.30.0", ["error"])])
def test_only_a_trainer_that_uses_accelerate_refuses_an_unfilled_auto(severities, pin, expected):
    files = {"ds.json": trainer(bfloat16={"enabled": "auto"}), "train.py": TRAINS, "run.sh": LAUNCH}
    assert severities("auto-value", files | {"requirements.txt": f"transformers=={pin}"}) == expected


@pytest.mark.parametrize(
    ("code", "flags", "expected"),
    [
        ("", "", "warning"),
        ("", "--gradient_checkpointing", "advice"),
        ("model.gradient_checkpointing_enable()", "", "advice"),
    ],
)
def test_the_checkpointing_block_is_harmless_beside_the_models_own(severities, code, flags, expected):
    data = trainer(activation_checkpointing={"partition_activations": True})
    files = {"ds.json": data, "train.py": TRAINS + code, "run.sh": LAUNCH + flags}
    assert severities("activation-checkpointing", files) == [expected]


@pytest.mark.parametrize(("is_on", "expected"), [(False, "advice"), (True, "warning")])
def test_a_key_that_asks_for_what_holds_anyway(severities, is_on, expected):
    assert severities("misplaced-key", {"ds.json": zero(2) | {"cpu_checkpointing": is_on}}) == [expected]
    assert severities("deprecated-key", {"ds.json": trainer(bfloat16={"enabled": is_on})}) == [expected]


def test_an_override_that_names_a_file_is_no_missing_recipe(severities):
    files = {"train.py": PLAIN, "a.yaml": "steps: 2", "run.sh": "deepspeed train.py config=a.yaml"}
    assert severities("missing-path", files) == []


@pytest.mark.parametrize(("pin", "expected"), [("0.16.9", "advice"), ("0.17.1", "error")])
def test_a_key_of_fp16_that_was_copied_into_bf16(severities, pin, expected):
    data = config(bf16={"enabled": True, "auto_cast": True})
    assert severities("misplaced-key", {"ds.json": data, "requirements.txt": f"deepspeed=={pin}"}) == [
        expected
    ]


def test_another_name_of_a_setting_outranks_a_near_spelling(project):
    project.write("ds.json", json.dumps(config(gradient_accumulation_dtype="fp32")))
    [finding] = project.report("ds.json")["findings"]
    assert finding["help"] == 'did you mean "data_types.grad_accum_dtype"?'


@pytest.mark.parametrize(
    ("rule", "pin", "harmless", "harmful"),
    [
        ("unknown-key", "", {"fp32_allreduce": False}, {"fp32_allreduce": True}),
        ("unknown-key", "", {"lora": {"enabled": False, "r": 8}}, {"cuda_visible_devices": 0}),
        ("unknown-key", "", {"max_grad_norm": 1.0}, {"max_grad_norm": 0.5}),
        ("unknown-key", "", {"zero_stage": 0}, {"wall_clock_breakdwn": False}),
        (
            "unknown-key",
            "",
            {"zero_force_ds_cpu_optimization": True},
            {"zero_force_ds_cpu_optimization": False},
        ),
        (
            "misplaced-key",
            "",
            {"offload_optimizer": {"device": "none", "pin_memory": False}},
            {"offload_optimizer": {"device": "cpu"}},
        ),
        ("removed-key", "==0.16.9", {"aio": {"thread_count": 1}} | NVME, {"aio": {"thread_count": 8}} | NVME),
        ("removed-key", "==0.16.9", {"aio": {"thread_count": 8}}, {"aio": {"thread_count": 8}} | NVME),
        ("unknown-key", "==0.20.4", {"find_unused_parameters": True}, {"gradient_checkpointing": True}),
        ("newer-key", "==0.15.4", {"compile": {"enabled": False}}, {"compile": {"enabled": True}}),
        (
            "deprecated-key",
            "",
            {"bf16": {"enabled": True}, "bfloat16": {"enabled": True}},
            {"bf16": {"enabled": False}, "bfloat16": {"enabled": True}},
        ),
        (
            "scheduler-value",
            "==0.16.9",
            scheduler("WarmupLR", warmup_num_steps=0),
            scheduler("WarmupLR", warmup_num_steps=0.1),
        ),
        (
            "wrong-stage",
            "",
            zero(2, offload_param={"device": "cpu"}, offload_optimizer={"device": "cpu"}),
            zero(2, offload_param={"device": "cpu"}, offload_optimizer={"device": "none"}),
        ),
    ],
)
def test_a_setting_without_effect_is_a_warning_only_if_the_run_lacks_it(
    severities, rule, pin, harmless, harmful
):
    pins = {"requirements.txt": f"deepspeed{pin}"}
    assert severities(rule, pins | {"ds.json": config() | harmless}) == ["advice"]
    assert severities(rule, pins | {"ds.json": config() | harmful}) == ["warning"]


def accelerate_file(*lines):
    return "distributed_type: DEEPSPEED\ndeepspeed_config:\n" + "".join(f"  {line}\n" for line in lines)


@pytest.mark.parametrize(
    ("rule", "harmless", "harmful"),
    [
        ("accelerate-key", ["train_batch_size: 64"], ["reduce_bucket_size: 64"]),
        ("missing-config-file", ["deepspeed_config_file: xxx/z.json"], ["deepspeed_config_file: x/z.json"]),
        ("accelerate-key", ["reduce_scatter: true"], ["reduce_scatter: false"]),
        (
            "accelerate-effect",
            ["offload_param_device: cpu", "offload_optimizer_device: cpu"],
            ["offload_param_device: cpu", "offload_optimizer_device: none"],
        ),
        (
            "missing-config-file",
            ["deepspeed_config_file: /cluster/z.json"],
            ["deepspeed_config_file: z.json"],
        ),
    ],
)
def test_the_same_holds_in_an_accelerate_file(severities, rule, harmless, harmful):
    assert severities(rule, {"a.yaml": accelerate_file(*harmless)}) == ["advice"]
    assert severities(rule, {"a.yaml": accelerate_file(*harmful)}) == ["warning"]


@pytest.mark.parametrize(
    ("more", "files", "expected"),
    [
        ({}, {}, "advice"),
        ({"gradient_accumulation_steps": "auto"}, {}, "warning"),
        ({}, {"run.sh": LAUNCH}, "warning"),
    ],
)
def test_a_stage_3_config_without_a_key_of_training_may_be_for_inference(severities, more, files, expected):
    data = {"train_micro_batch_size_per_gpu": "auto", "zero_optimization": {"stage": 3}} | more
    assert severities("zero3-save", {"ds.json": data, "train.py": TRAINS} | files) == [expected]


@pytest.mark.parametrize(
    ("command", "count"),
    [
        ("ray job submit --address=head:8265 -- python3 -m rlhf.train --zero_stage 2", 1),
        ("ray job submit -- python absent.py --deepspeed absent.json", 1),
        ("ray job submit -- python3 -m rlhf.serve --port 5000", 0),
        ("python colossal.py --zero_stage 2", 0),
    ],
)
def test_a_job_for_ray_is_a_launch_whose_paths_are_unknown(project, command, count):
    project.write("colossal.py", "import colossalai")
    project.write("run.sh", command)
    report = project.report(".")
    assert (len(report["launches"]), report["findings"]) == (count, [])


def test_a_command_with_a_comment_before_each_flag_gets_one_warning(project):
    project.write("run.sh", "deepspeed a.py \\\n" + "  # why\n  --flag 1 \\\n" * 3 + "  --last\n")
    [finding] = project.report("run.sh", "--select", "cut-command")["findings"]
    assert finding["message"].endswith("(in 3 places)")


@pytest.mark.parametrize(
    ("modules", "is_checked_out", "expected"),
    [("lib", False, []), ("lib", True, ["warning"]), ("other", False, ["warning"])],
)
def test_a_script_in_a_submodule_is_missed_only_once_that_is_checked_out(
    severities, tmp_path, modules, is_checked_out, expected
):
    for folder in (".git", "lib"):
        (tmp_path / folder).mkdir()
    files = {".gitmodules": f'[submodule "x"]\n\tpath = {modules}\n', "run.sh": "deepspeed lib/src/train.py"}
    assert severities("missing-path", files | ({"lib/README": ""} if is_checked_out else {})) == expected


def test_a_script_behind_a_link_to_another_machine_is_not_missed(severities, tmp_path):
    (tmp_path / "lib").symlink_to(tmp_path / "absent")
    assert severities("missing-path", {"run.sh": "deepspeed lib/train.py"}) == []


@pytest.mark.parametrize(
    ("written", "kind", "count"),
    [
        ("$1", "DEEPSPEED", 1),
        ("configs/$1.yaml", "DEEPSPEED", 1),
        ("$ROOT/configs/$1", "DEEPSPEED", 1),
        ("$1", "MULTI_GPU", 0),
        ("fsdp/$1.yaml", "DEEPSPEED", 0),
        ("configs/ddp_$1.yaml", "DEEPSPEED", 0),
    ],
)
def test_an_accelerate_file_from_an_argument_may_be_one_of_the_projects(project, written, kind, count):
    project.write("configs/sharded.yaml", f"distributed_type: {kind}\n")
    project.write("run.sh", f"accelerate launch --config_file {written} train.py\n")
    report = project.report(".")
    assert len(report["launches"]) == count
    assert [one["what"] for one in report["unknown"]] == ["config"] * count


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("Clone/src/train/run.py", []),
        ("Clone/src/train/gone.py", ["advice"]),
        ("src/src/train/run.py", ["warning"]),
    ],
)
def test_a_launch_may_start_above_the_project(severities, written, expected):
    assert (
        severities("missing-path", {"src/train/run.py": PLAIN, "run.sh": f"deepspeed {written}"}) == expected
    )


def test_wandbs_record_of_a_run_is_no_recipe(project):
    keys = {"deepspeed": "None", "fsdp": "full_shard", "output_dir": "out", "learning_rate": 0.1}
    project.write("config.yaml", "".join(f"{key}:\n  value: {value}\n" for key, value in keys.items()))
    report = project.report(".")
    assert (report["launches"], report["findings"]) == ([], [])


def test_a_trainer_script_that_gathers_the_whole_model_needs_no_setting_for_it(severities):
    files = {"ds.json": trainer(zero_optimization={"stage": 3}), "run.sh": LAUNCH}
    gathers = TRAINS + "engine._zero3_consolidated_16bit_state_dict()"
    assert severities("zero3-save", files | {"train.py": gathers}) == ["advice"]
    assert severities("zero3-save", files | {"train.py": TRAINS}) == ["warning"]


@pytest.mark.parametrize(("remote", "expected"), [(LAUNCH, ["commands"]), ("pip install deepspeed", [])])
def test_a_launch_inside_ssh_is_said_to_be_passed_over(project, remote, expected):
    project.write("run.sh", f'ssh node1 "cd $PWD && {remote}"')
    assert [one["what"] for one in project.report(".")["unknown"]] == expected


@pytest.mark.parametrize("otherwise", ["exit 1", "echo none"])
def test_a_launch_is_found_behind_a_check_that_a_variable_is_set(project, otherwise):
    project.write("ds.json", json.dumps(trainer()))
    project.write("run.sh", f'if [[ -z "${{TOKEN:-}}" ]]; then {otherwise}; fi\n{LAUNCH} ${{MORE:-}}')
    report = project.report("run.sh")
    assert ([launch["config"] for launch in report["launches"]], report["unknown"]) == (["ds.json"], [])
