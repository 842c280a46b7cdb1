"""What is taken from the launches of each framework. Nothing here is traced."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from ds_guard.errors import UsageError
from ds_guard.fit.choices import Choice
from ds_guard.fit.frameworks import axolotl, llamafactory, script, swift
from ds_guard.fit.frameworks.reading import fused_loss_settings
from ds_guard.fit.patches import Patcher
from ds_guard.fit.preparation import Frozen, Loading
from ds_guard.fit.question import Flags, ask
from ds_guard.fit.source import Source
from ds_guard.fit.step import Companion, Generation
from ds_guard.fit.workload import Lora, SequenceParallel

CONFIG = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
CONFIG |= {"bf16": {"enabled": "auto"}, "zero_optimization": {"stage": 2}}
SWIFT = "NPROC_PER_NODE=4 swift {} --model org/model --deepspeed zero2 {}"
TRL = "trl {} --model_name_or_path org/model --accelerate_config zero2 {}"
SCRIPT = "torchrun --nproc_per_node 2 train.py --deepspeed ds.json --bf16"
FACTORY = {"model_name_or_path": "org/model", "stage": "sft", "bf16": True}
AXOLOTL = {"base_model": "org/model", "datasets": [{"path": "org/data"}]}
REFERENCE = (Companion("reference"),)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("ds.json").write_text(json.dumps(CONFIG))


def command(text, **flags):
    return ask(Source(None, text).read(), Flags(**flags))


def recipe(base, **keys):
    Path("recipe.yaml").write_text(yaml.safe_dump(base | {"deepspeed": "ds.json"} | keys))
    return ask(Source("recipe.yaml").read(), Flags())


def open_flags(question):
    """Those that bear on a model of text."""
    return {one.flag for one in question.assumed} - {"--images", "--image-pixels", "--audio-seconds", None}


def test_llamafactorys_defaults_leave_only_the_gpus_open():
    asked = recipe(FACTORY)
    job = asked.workload
    assert (job.sequence_length, job.micro_batch, job.lora) == (2048, 8, Lora(8, lists_linear_modules=True))
    assert job.loading == Loading(is_on_gpu=True, casts_trained_to_fp32=True, quantizes_scales=True)
    assert (job.gradient_checkpointing, job.is_reentrant, job.has_expandable_segments) == (True, True, True)
    assert (job.frozen, job.media.pixels) == (Frozen(("encoders", "projector")), 768 * 768)
    assert (open_flags(asked), asked.is_world_size_open) == ({"--world-size"}, True)
    assert not recipe(FACTORY, pure_bf16=True).workload.loading.casts_trained_to_fp32


@pytest.mark.parametrize(
    ("keys", "step"),
    [
        ({"enable_liger_kernel": True}, ("sft", "liger", ())),
        ({"stage": "dpo", "enable_liger_kernel": True}, ("dpo", "fp32_logits", REFERENCE)),
        ({"stage": "dpo", "pref_loss": "simpo"}, ("dpo", "fp32_logits", ())),
        ({"stage": "kto", "ref_model": "a/b"}, ("kto", "fp32_logits", (Companion("reference", "a/b"),))),
        ({"stage": "rm"}, ("reward", "fp32_logits", ())),
    ],
)
def test_llamafactorys_stages(keys, step):
    asked = recipe(FACTORY, **keys)
    found = asked.workload.step
    assert (found.task, found.loss, found.companions) == step
    assert asked.omissions == ()


def test_llamafactory_trains_the_last_layers():
    job = recipe(FACTORY, finetuning_type="freeze", freeze_extra_modules="norm, lm_head").workload
    assert (job.lora, job.frozen.trained_layers, job.frozen.trained_patterns) == (
        None,
        2,
        ("norm", "lm_head"),
    )


def test_swifts_defaults_and_built_in_configs():
    asked = command(SWIFT.format("sft", ""))
    job = asked.workload
    assert (job.micro_batch, job.accumulation, job.lora) == (
        1,
        4,
        Lora(8, dropout=0.05, lists_linear_modules=True),
    )
    assert (job.zero["reduce_bucket_size"], job.loading.is_on_gpu) == (2 * 10**8, True)
    assert open_flags(asked) == {"--sequence-length", "--logit-share"}
    zero = command(SWIFT.format("sft", "--deepspeed zero3_offload")).workload.zero
    assert (zero["overlap_comm"], zero["offload_param"]) == (False, {"device": "cpu", "pin_memory": True})


@pytest.mark.parametrize(
    ("words", "is_open"),
    [
        (("sft", ""), True),
        (("rlhf", ""), True),
        (("pt", ""), False),
        (("sft", "--use_logits_to_keep false"), False),
        (("sft", "--loss_scale all"), False),
        (("sft", "--use_liger_kernel true"), False),
    ],
)
def test_swift_makes_logits_only_for_labelled_tokens(words, is_open):
    assert ("--logit-share" in open_flags(command(SWIFT.format(*words)))) == is_open
    settled = command(SWIFT.format(*words), logit_share=0.5)
    assert (settled.workload.step.logit_share, "--logit-share" in open_flags(settled)) == (0.5, False)


def test_swifts_rlhf_is_dpo_and_a_pack_holds_both_rows():
    job = command(SWIFT.format("rlhf", "--max_length 4096 --packing true")).workload
    assert (job.step.task, job.step.companions, job.sequence_length) == ("dpo", REFERENCE, 2048)


def test_swifts_grpo_with_a_colocated_server():
    flags = "--rlhf_type grpo --use_vllm true --vllm_mode colocate --vllm_gpu_memory_utilization 0.5"
    flags += " --sleep_level 1 --offload_model true --max_completion_length 1000 --steps_per_generation 6"
    job = command(SWIFT.format("rlhf", f"{flags} --max_length 500")).workload
    assert (job.sequence_length, job.step.completion_length, job.accumulation) == (1500, 1000, 1)
    assert job.step.generation == Generation("colocated", 6, share=0.5, sleeps=True, offloads=("weights",))
    assert job.step.companions == REFERENCE
    asked = command(SWIFT.format("rlhf", f"{flags} --beta 0 --vllm_max_model_len 2000"))
    (prompt,) = [one for one in asked.assumed if one.flag == "--sequence-length"]
    assert (asked.workload.step.companions, prompt.most(asked.workload).sequence_length) == ((), 2000)


def test_swifts_environment_and_frozen_parts():
    variables = "MAX_PIXELS=1003520 PYTORCH_CUDA_ALLOC_CONF=max_split_size_mb:64,expandable_segments:True "
    flags = "--train_type full --freeze_vit false --freeze_parameters model.layers.0"
    job = command(variables + SWIFT.format("sft", flags)).workload
    assert (job.media.pixels, job.has_expandable_segments, job.lora) == (1003520, True, None)
    assert job.frozen == Frozen(("projector",), (r"^model\.layers\.0",))
    assert not command(SWIFT.format("sft", "")).workload.has_expandable_segments


def test_swifts_rankers_keep_no_logits():
    asked = command(SWIFT.format("sft", "--task_type generative_reranker --loss_type pointwise_reranker"))
    assert (asked.workload.step.task, "--micro-batch" in open_flags(asked)) == ("reward", True)


@pytest.mark.parametrize(
    ("plugin", "keys", "loss", "kernels"),
    [
        ("cut_cross_entropy.CutCrossEntropyPlugin", {}, "cut", set()),
        ("cut_cross_entropy.CutCrossEntropyPlugin", {"cut_cross_entropy": False}, "logits", set()),
        ("liger.LigerPlugin", {"liger_rope": True}, "logits", {"rope"}),
        ("liger.LigerPlugin", {"liger_fused_linear_cross_entropy": True}, "liger", set()),
        ("grokfast.GrokfastPlugin", {"liger_fused_linear_cross_entropy": True}, "logits", set()),
    ],
)
def test_axolotls_plugins(plugin, keys, loss, kernels):
    job = recipe(AXOLOTL, plugins=[f"axolotl.integrations.{plugin}"], **keys).workload
    assert (job.step.loss, job.kernels - {"linear_attention"}) == (loss, kernels)
    assert (job.sequence_length, job.micro_batch, job.gradient_checkpointing) == (512, 1, False)


def test_dpo_holds_logits_where_trls_own_trainer_computes_it():
    assert recipe(AXOLOTL, rl="dpo").workload.step.holds_logits
    assert not command(SWIFT.format("rlhf", "")).workload.step.holds_logits


def test_axolotls_patterns_match_as_its_own_do():
    patterns = ["^lm_head.weight$[:100]", "model.layers.2[0-9]+.mlp"]
    trained = recipe(AXOLOTL, unfrozen_parameters=patterns).workload.frozen.trained_patterns
    names = ["lm_head.weight", "model.layers.21.mlp.up", "model.layers.2.mlp.up", "base.model.layers.21.mlp"]
    assert [name for name in names if any(re.search(one, name) for one in trained)] == names[:2]
    with pytest.raises(UsageError, match="no regular expression"):
        recipe(AXOLOTL, unfrozen_parameters=["layers.(1"])


@pytest.mark.parametrize(
    ("pin", "flags", "loss", "checkpoints"),
    [
        ("", "", "tiled", True),
        ("", "--use_liger_kernel", "tiled", True),
        ("trl==1.9.0", "", "tiled", True),
        ("trl==1.9.0", "--use_liger_kernel", "liger", True),
        ("trl==1.9.0", "--loss_type nll", "logits", True),
        ("trl<0.20", "", "logits", False),
    ],
)
def test_trls_loss_follows_its_release(pin, flags, loss, checkpoints):
    Path("requirements.txt").write_text(pin)
    job = command(TRL.format("sft", flags)).workload
    assert (job.step.loss, job.gradient_checkpointing, job.sequence_length) == (loss, checkpoints, 1024)
    assert (job.step.trainer and job.step.trainer.name) == (None if pin else "SFTTrainer")


def test_an_unknown_release_of_trl_is_an_assumption():
    Path("requirements.txt").write_text("trl<1.10")
    assert "--loss" in open_flags(command(TRL.format("sft", "")))
    Path("requirements.txt").write_text("trl>=1.8,<1.10")
    assert "--loss" not in open_flags(command(TRL.format("sft", "")))


def test_trls_companions_and_adapters():
    asked = command(TRL.format("dpo", "--use_peft --loss_type ipo"))
    job = asked.workload
    assert (job.lora, job.micro_batch, job.step.companions) == (Lora(16, None, 0.05), 8, REFERENCE)
    assert (job.step.trainer.arguments["loss_type"], open_flags(asked)) == ("ipo", set())
    assert command(TRL.format("dpo", "--precompute_ref_log_probs")).workload.step.companions == ()
    step = command(TRL.format("grpo", "--use_vllm --reward_model_name_or_path a/b")).workload.step
    assert (step.companions, step.generation) == (
        (Companion("reward", "a/b"),),
        Generation("colocated", gathers_weights=False),
    )


@pytest.mark.parametrize(
    ("written", "targets", "pattern"),
    [
        ('"q_proj", "v_proj"', ("q_proj", "v_proj"), None),
        ("q_proj,v_proj", ("q_proj", "v_proj"), None),
        (r"'.*\.[qv]_proj'", None, r".*\.[qv]_proj"),
    ],
)
def test_targets_are_names_or_one_pattern(written, targets, pattern):
    lora = command(TRL.format("sft", f"--use_peft --lora_target_modules {written}")).workload.lora
    assert (lora.targets, lora.pattern) == (targets, pattern)


def test_a_scripts_code_goes_before_its_flags():
    Path("train.py").write_text(
        "import torch\nfrom peft import LoraConfig\nfrom trl import KTOConfig, KTOTrainer\nLENGTH = 4096\n"
        "more = dict(per_device_train_batch_size=3, model_init_kwargs={'dtype': torch.float32})\n"
        "KTOTrainer(model='org/model', args=KTOConfig(max_length=LENGTH, **more), peft_config=LoraConfig())\n"
    )
    job = command(f"{SCRIPT} --max_length 128").workload
    assert (job.model, job.step.task, job.sequence_length, job.micro_batch) == ("org/model", "kto", 4096, 3)
    assert (job.lora, job.loading.dtype) == (Lora(8, None), "fp32")


@pytest.mark.parametrize(
    ("code", "length"),
    [
        ("more: dict = dict(max_length=64)", 64),
        ("more = {'max_length': 64}\nif long:\n more['max_length'] = 9000", None),
        ("more = load()", None),
    ],
)
def test_a_length_that_the_code_computes_is_open(code, length):
    Path("train.py").write_text(
        f"from trl import SFTConfig, SFTTrainer\n{code}\nSFTTrainer(args=SFTConfig(**more))"
    )
    assert command(SCRIPT, model="m").workload.sequence_length == length


def test_a_scripts_own_defaults_hold_and_its_branches_do_not():
    Path("train.py").write_text(
        "import peft, transformers\nclass Arguments(transformers.TrainingArguments):\n"
        "    model_max_length: int = field(default=512)\n    use_lora: bool = False\n"
        "args = transformers.HfArgumentParser(Arguments).parse_args()\n"
        "if args.use_lora:\n    peft.LoraConfig(r=64, target_modules=['c_attn'])\n"
        "transformers.Trainer(args=args)\n"
    )
    asked = command(SCRIPT, model="m")
    assert (asked.workload.sequence_length, asked.workload.lora, asked.omissions) == (512, None, ())
    assert command(f"{SCRIPT} --use_lora", model="m").workload.lora == Lora(64, ("c_attn",))


@pytest.mark.parametrize(
    ("code", "loss", "is_open"),
    [
        ("from trl import SFTTrainer\nclass Own(SFTTrainer):\n def log(self): ...\nOwn()", "tiled", False),
        (
            "from trl import SFTTrainer\nclass Own(SFTTrainer):\n def compute_loss(self): ...\nOwn()",
            "tiled",
            True,
        ),
        ("import liger_kernel.transformers\nfrom transformers import Trainer\nTrainer()", "liger", True),
    ],
)
def test_a_scripts_own_loss_is_an_assumption(code, loss, is_open):
    Path("train.py").write_text(code)
    asked = command(SCRIPT, model="m")
    assert (asked.workload.step.loss, "--loss" in open_flags(asked)) == (loss, is_open)


@pytest.mark.parametrize(
    ("code", "is_fact"),
    [
        ("def main():\n get_peft_model(model, config)\nif __name__ == '__main__':\n main()", True),
        ("if mode == 1:\n get_peft_model(model, config)", False),
        ("def adapt():\n get_peft_model(model, config)\nif mode == 1:\n adapt()", False),
        ("def adapt():\n if mode == 1:\n  return\n get_peft_model(model, config)\nadapt()", False),
    ],
)
def test_lora_in_code_is_a_fact_only_where_it_always_runs(code, is_fact):
    Path("train.py").write_text(
        f"from peft import LoraConfig, get_peft_model\nconfig = LoraConfig(r=4)\n{code}"
    )
    asked = command(SCRIPT, model="m")
    assert (asked.workload.lora, "--lora-rank" not in open_flags(asked)) == (Lora(4, None), is_fact)


@pytest.mark.parametrize(("passed", "is_4bit"), [("bits", True), ("bits if small else None", False)])
def test_quantisation_counts_only_where_it_reaches_the_model(passed, is_4bit):
    Path("train.py").write_text(
        "from transformers import AutoModelForCausalLM, BitsAndBytesConfig\n"
        "bits = BitsAndBytesConfig(load_in_4bit=True)\n"
        f"AutoModelForCausalLM.from_pretrained('org/model', quantization_config={passed})"
    )
    assert command(SCRIPT, lora_rank=8).workload.is_4bit == is_4bit


@pytest.mark.parametrize(
    ("code", "is_on", "is_open"),
    [
        ("", False, False),
        ("model.gradient_checkpointing_enable()", True, False),
        ("if large:\n model.gradient_checkpointing_enable()", False, True),
    ],
)
def test_trainers_default_is_no_checkpointing(code, is_on, is_open):
    Path("train.py").write_text(f"from transformers import Trainer\n{code}\nTrainer()")
    asked = command(SCRIPT, model="m")
    assert asked.workload.gradient_checkpointing == is_on
    assert ("--gradient-checkpointing" in open_flags(asked)) == is_open


def test_a_task_that_only_a_name_shows_is_an_assumption():
    launch = SCRIPT.replace("train.py", "run_dpo.py")
    asked = command(launch, model="m")
    (task,) = [one for one in asked.assumed if one.flag == "--task"]
    assert (asked.workload.step.task, task.least(asked.workload).step.task) == ("dpo", "sft")
    settled = command(launch, model="m", task="sft", loss="cut")
    assert (settled.workload.step.loss, "--task" in open_flags(settled)) == ("cut", False)
    assert "--task" not in open_flags(command(SCRIPT.replace("train.py", "support.py"), model="m"))


@pytest.mark.parametrize(
    ("flags", "directions"),
    [
        ("--sync_ref_model", []),
        ("--sync_ref_model --accelerate_config zero3", [True]),
        ("--optim adamw_torch_4bit", [False]),
    ],
)
def test_what_is_left_out_has_its_direction(flags, directions):
    assert [one.needs_more for one in command(TRL.format("dpo", flags)).omissions] == directions


def test_a_value_that_cannot_be_known_is_not_the_default():
    asked = command(TRL.format("sft", "--max_length $LENGTH --use_peft $PEFT_ON"))
    assert asked.workload.sequence_length is None
    assert {"--sequence-length", "--lora-rank"} <= open_flags(asked)


def test_the_fused_loss_is_offered_only_where_it_helps():
    def setting(text):
        return fused_loss_settings(Source(None, text).read().job)

    assert setting(SWIFT.format("sft", "")) == {"use_liger_kernel": True}
    assert setting(SWIFT.format("rlhf", "")) == {}
    assert setting(TRL.format("sft", "")) == {}


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "written",
    [
        "",
        "plugins:\n",
        "plugins: [own.Plugin]\n",
        "plugins:\n- own.Plugin  # ours",
        "plugins:\n  - own.First  # ours\n  # - own.Other\n  - 'own.Plugin'\nseed: 1\n",
        "plugins:\n  - axolotl.integrations.liger.LigerPlugin\nliger_cross_entropy: true\n",
    ],
)
def test_axolotl_gets_the_fused_loss_with_its_plugin(written, newline):
    text = yaml.safe_dump(AXOLOTL | {"deepspeed": "ds.json"}) + written
    Path("recipe.yaml").write_text(text, newline=newline)
    source = Source("recipe.yaml")
    job = ask(source.read(), Flags()).workload
    patch = Patcher(source, source.read(), Flags(), job).patch_for(
        Choice.of(job)._replace(keeps_logits=False)
    )
    subprocess.run(["git", "apply"], input=patch.diff.encode(), check=True)

    edited = Path("recipe.yaml").read_text()
    keys, own = yaml.safe_load(edited), re.findall(r"(?<!# - )own\.\w+", written)
    assert keys["plugins"] == [*own, "axolotl.integrations.liger.LigerPlugin"]
    assert keys["liger_fused_linear_cross_entropy"] is True
    assert not keys.get("liger_cross_entropy")
    assert edited.count("#") == text.count("#")


@pytest.mark.parametrize("rank", [2**16 + 1, 10**30])
def test_a_lora_rank_past_the_limit_is_refused(rank):
    assert recipe(FACTORY, lora_rank=2**16).workload.lora.rank == 2**16
    with pytest.raises(UsageError, match="the LoRA rank is above 65,536"):
        recipe(FACTORY, lora_rank=rank)


VALUES = st.sampled_from(
    [True, False, 0, -3, 7, 0.5, 1e300, float("nan"), "", "none", "grpo", "(", [], ["a", 1], {"a": 1}]
)


@pytest.mark.parametrize(
    ("base", "framework"),
    [(FACTORY, llamafactory), (AXOLOTL, axolotl), ({"model": "org/model", "ENV": {}}, swift), (None, script)],
)
@settings(max_examples=40, derandomize=True)
@given(data=st.data())
def test_odd_values_give_a_job_or_a_message(base, framework, data):
    keys = data.draw(st.dictionaries(st.sampled_from(sorted(framework.DEFAULTS)), VALUES, max_size=12))
    flags = shlex.join(word for name, value in keys.items() for word in (f"--{name}", str(value)))
    try:
        asked = recipe(base, **keys) if base else command(TRL.format("grpo", flags))
    except UsageError:
        return
    for change in [lambda job: job, *(end for one in asked.assumed for end in (one.least, one.most) if end)]:
        job = change(asked.workload)
        assert min(job.micro_batch, job.accumulation, job.sequence_length or 1) >= 1
        assert job.lora is None or (job.lora.rank >= 1 and 0 <= job.lora.dropout < 1)
        assert job.step.generation is None or 0 <= job.step.generation.share <= 1


SPLIT = "--max_length 65536 --sequence_parallel_size"


def test_swift_splits_rows_and_then_makes_all_logits():
    text = "CELOSS_PARALLEL_SIZE=2048 " + SWIFT.format("sft", f"{SPLIT} 2 --use_liger_kernel true")
    asked = command(text)
    assert asked.workload.sequence_parallel == SequenceParallel(2, "heads", loss_tokens=2048)
    assert asked.workload.step.loss == "logits"
    assert asked.workload.accumulation == 4
    assert open_flags(asked) == set()
    assert fused_loss_settings(Source(None, text).read().job) == {}
    assert command(SWIFT.format("rlhf", f"{SPLIT} 2")).workload.sequence_parallel == SequenceParallel(2)
    assert command(SWIFT.format("sft", f"{SPLIT} 1")).workload.sequence_parallel is None


@pytest.mark.parametrize("key", ["context_parallel_size", "sequence_parallel_degree"])
def test_axolotl_splits_packed_rows_among_at_least_that_many_gpus(key):
    workload = recipe(AXOLOTL, sample_packing=True, heads_k_stride=2, **{key: 4}).workload
    assert workload.sequence_parallel == SequenceParallel(4, "keys", heads_at_once=2)
    assert workload.world_size == 4
    with pytest.raises(UsageError, match="batch_ring attention"):
        recipe(AXOLOTL, **{key: 4})
    with pytest.raises(UsageError, match="tensor, pipeline"):
        recipe(AXOLOTL, sample_packing=True, tensor_parallel_size=2, **{key: 4})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (SWIFT.format("sft", f"{SPLIT} 3"), "4 ranks cannot share each row among 3"),
        (SWIFT.format("sft", f"{SPLIT} $SIZE"), "sequence parallelism, which is not modelled"),
        (SWIFT.format("sft", "--sequence_parallel_size 2"), "give --sequence-length"),
        (SWIFT.format("rlhf", f"{SPLIT} 2 --rlhf_type grpo"), "another task"),
        (SWIFT.format("rlhf", f"{SPLIT} 2 --rlhf_type orpo"), "another task"),
        (f"{SCRIPT} {SPLIT} 2", "sequence parallelism, which is not modelled"),
    ],
)
def test_other_sequence_parallelism_is_refused(text, cause):
    with pytest.raises(UsageError, match=cause):
        command(text)


@pytest.mark.parametrize(("words", "is_open"), [("rlhf --rlhf_type grpo", True), ("sft", False)])
def test_ligers_compiled_losses_may_keep_more_than_their_source_shows(words, is_open):
    asked = command(SWIFT.format(words, "--use_liger_kernel true"))
    assert asked.workload.step.loss == "liger"
    assert ("--loss" in open_flags(asked)) == is_open
