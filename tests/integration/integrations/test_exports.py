"""A guarded run's exports, through the real libraries on real ranks: the bad ones and their look-alikes."""

import contextlib
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import ds_guard
from benchmarks.planted_faults import tiny_llama
from ds_guard.checkpoints import export_scan
from ds_guard.cli.main import main
from ds_guard.events.reader import read_events
from ds_guard.runtime.adapters.patching import Patches, replaced
from ds_guard.runtime.saves import export_verdict
from tests.integration.integrations.test_transformers import callback, make_trainer, samples
from tests.support.choosing import choose_in
from tests.support.ranks import Ranks
from tests.support.training import captured_log, make_config, make_engine

GATHER = "stage3_gather_16bit_weights_on_model_save"
WITHDRAWN = "has been replaced or removed"


@pytest.fixture(scope="module")
def ranks():
    """Accelerate keeps global state, so these ranks are not shared."""
    with contextlib.closing(Ranks(2)) as pool:
        yield pool


def logging_all(scenario, *arguments):
    with captured_log() as lines:
        scenario(*arguments)
    dist.barrier()
    return lines


@pytest.fixture
def play(ranks, tmp_path):
    """Run a scenario, and return its `bad-export` notices and the log of all ranks."""

    def run(scenario, *arguments):
        logs = ranks.run(logging_all, scenario, tmp_path, *arguments, timeout=240)
        log = "\n".join(line for lines in logs for line in lines)
        assert "the run goes on" not in log
        events = read_events(tmp_path / "run")
        return [one.message for one in events if one.type == "notice" and one.topic == "bad-export"], log

    return run


def check(path):
    return main(["check-checkpoint", str(path)])


def with_lora(model=None):
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model or tiny_llama(), LoraConfig(r=2, target_modules=["q_proj"]))


def unusual_llama():
    """Tied weights, and tensors that are empty or non-finite by design."""
    model = tiny_llama()
    model.config.tie_word_embeddings = True
    model.lm_head.weight = model.model.embed_tokens.weight
    model.register_buffer("lowest_seen", torch.tensor(math.inf))
    model.register_buffer("best_loss", torch.tensor(math.nan))
    model.model.register_buffer("weight", torch.empty(0))
    return model


def trained(folder, stage, model=tiny_llama, **zero):
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    unset_hf_deepspeed_config()
    config = make_config(stage=stage)
    config["zero_optimization"] |= zero
    engine = make_engine(config, model, guarded=False)
    ds_guard.attach(engine, {"run_dir": str(folder / "run")})
    rows = torch.stack([row["input_ids"] for row in samples(1)]).to(engine.device)
    engine.backward(engine(input_ids=rows, labels=rows).loss)
    engine.step()
    return engine


def save_gathered(engine, folder, **options):
    from deepspeed import zero

    with zero.GatheredParameters(list(engine.module.parameters())):
        if dist.get_rank() == 0:
            engine.module.save_pretrained(folder, **options)


def save_without_gathering(folder, model, savers, options):
    engine = trained(folder, 3, model)
    module = engine.module
    if savers == "after destroy":
        engine.destroy()
    if savers == "all" or dist.get_rank() == (savers == "rank 1"):
        module.save_pretrained(folder / "out", **options)


@pytest.mark.parametrize(
    ("model", "savers", "options"),
    [
        (with_lora, "all", {}),
        (with_lora, "rank 1", {"safe_serialization": False}),
        (with_lora, "after destroy", {}),
        (tiny_llama, "rank 0", {}),
    ],
)
def test_ungathered_export_gets_one_notice(play, tmp_path, model, savers, options):
    (notice,), log = play(save_without_gathering, model, savers, options)
    assert "empty tensors" in notice
    assert str(tmp_path / "out") in notice
    assert "GatheredParameters" in notice
    assert notice in log
    assert check(tmp_path / "out") == 1


def save_in_every_sound_way(folder, stage, model):
    engine = trained(folder, stage, model)
    save_gathered(engine, folder / "out/whole")
    save_gathered(engine, folder / "out/sharded", max_shard_size="2KB")
    engine.save_16bit_model(str(folder / "out/engine"))
    if stage < 3 and model is with_lora:
        engine.module.merge_and_unload().save_pretrained(folder / "out/merged")


@pytest.mark.parametrize(("stage", "model"), [(3, unusual_llama), (3, with_lora), (2, with_lora)])
def test_sound_exports_draw_no_notice_and_scan_clean(play, tmp_path, stage, model):
    notices, _ = play(save_in_every_sound_way, stage, model)
    assert notices == []
    assert check(tmp_path / "out") == 0


def save_many_kinds(folder):
    """Each renames, ties or leaves out weights in its own way."""
    import peft
    import transformers as hf

    trained(folder, 0)
    if dist.get_rank() == 1:
        return
    small = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    small |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    models = [
        hf.MixtralForCausalLM(hf.MixtralConfig(**small)),
        hf.BertForMaskedLM(hf.BertConfig(**small)),
        hf.GPTNeoXForCausalLM(hf.GPTNeoXConfig(**small)),
        hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2)),
        hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=32, d_model=16, d_ff=16, num_layers=1)),
    ]
    lora = {"r": 2, "target_modules": ["q_proj"]}
    adapters = [
        peft.LoraConfig(**lora, use_dora=True, modules_to_save=["lm_head"]),
        peft.LoraConfig(r=2, target_modules=["embed_tokens", "q_proj"]),
        peft.AdaLoraConfig(target_modules=["q_proj"], total_step=10),
        peft.VeraConfig(**lora),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    ]
    models += [peft.get_peft_model(tiny_llama(), config) for config in adapters]
    models.append(with_lora())
    models[-1].add_adapter("second", peft.LoraConfig(r=2, target_modules=["v_proj"]))
    models.append(tiny_llama())
    models[-1].add_adapter(peft.LoraConfig(**lora))
    for number, model in enumerate(models):
        model.save_pretrained(folder / f"out/{number}")


def test_other_architectures_and_adapters_pass(play, tmp_path, capsys):
    assert play(save_many_kinds)[0] == []
    assert check(tmp_path / "out") == 0
    assert capsys.readouterr().out.count(": clean") == 12


def save_quantized(folder):
    import bitsandbytes as bnb

    trained(folder, 0)
    model = tiny_llama()
    layer = bnb.nn.Linear4bit(256, 256, bias=False, quant_type="nf4", quant_storage=torch.bfloat16)
    model.lm_head = layer.to("cpu")
    assert model.lm_head.weight.isnan().any()
    if dist.get_rank() == 0:
        model.save_pretrained(folder / "out")


def test_packed_4_bit_weights_pass(play, tmp_path):
    assert play(save_quantized)[0] == []
    assert check(tmp_path / "out") == 0


def save_damaged(folder, fault):
    engine = trained(folder, 0, with_lora if "adapter" in fault else tiny_llama)
    model, state = engine.module, engine.module.state_dict()
    if dist.get_rank() == 1:
        return
    if fault == "overflow":
        state["lm_head.weight"] = (state["lm_head.weight"] + 1e5).half()
    elif fault == "prefix":
        state = engine.state_dict()
    elif fault == "filtered":
        del state["model.norm.weight"]
    elif fault == "adapter of one layer":
        state = {name: values for name, values in state.items() if "layers.1." not in name}
    elif fault == "adapter left out":
        state = {name: values for name, values in state.items() if "lora_" not in name}
    with replaced(export_verdict, ALWAYS_READ_BYTES=0):
        model.save_pretrained(folder / "out", state_dict=state)


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("overflow", "1 non-finite tensor: lm_head.weight"),
        ("prefix", "missing tensors: model.embed_tokens.weight"),
        ("filtered", "1 missing tensor: model.norm.weight"),
        ("adapter of one layer", "2 missing tensors: base_model.model.model.layers.1."),
        ("adapter left out", "holds no tensor"),
    ],
)
def test_damaged_state_dict_is_noticed(play, fault, said):
    (notice,), _ = play(save_damaged, fault)
    assert said in notice


def save_poisoned_engine(folder):
    engine = make_engine(make_config(), on_nonfinite="warn", run_dir=str(folder / "run"))
    engine.module.middle.weight.data[0, 0] = math.nan
    engine.save_16bit_model(str(folder / "out"), "final.pt")


def test_save_16bit_model_is_checked_where_it_is_not_refused(play):
    (notice,), _ = play(save_poisoned_engine)
    assert "final.pt has 1 non-finite tensor: middle.weight" in notice


def save_again(folder, again):
    engine = trained(folder, 3, tiny_llama if again == "shards" else with_lora)
    if dist.get_rank() == (again == "other rank"):
        engine.module.save_pretrained(folder / "out")
    dist.barrier()
    save_gathered(engine, folder / "out", max_shard_size="2KB")


@pytest.mark.parametrize(("again", "is_withdrawn"), [("same rank", 1), ("other rank", 1), ("shards", 0)])
def test_a_sound_export_withdraws_the_bad_one_that_it_replaces(play, tmp_path, again, is_withdrawn):
    notices, log = play(save_again, again)
    assert len(notices) == 1
    assert log.count(WITHDRAWN) == is_withdrawn
    assert check(tmp_path / "out") == 1 - is_withdrawn


def train_and_export(folder, gathers, is_adapter=False, drops_weights=False):
    guard = callback(run_dir=str(folder / "run"))
    trainer = make_trainer(folder / "out", 3, samples(1), [guard], save_strategy="steps", save_steps=1)
    zero = trainer.accelerator.state.deepspeed_plugin.deepspeed_config["zero_optimization"]
    zero |= {GATHER: gathers, "stage3_param_persistence_threshold": 0}
    if is_adapter:
        trainer.model = trainer.model_wrapped = with_lora(trainer.model)
        # Transformers 4 builds a schedule that fails on an empty parameter group.
        trainer.get_decay_parameter_names = lambda model: [
            name for name, _ in model.named_parameters() if "lora_A" in name
        ]
    if drops_weights:
        save = trainer._save
        trainer._save = lambda output_dir, state_dict: save(output_dir, trainer.model.state_dict())
    trainer.train()
    trainer.save_model(str(folder / "final"))


@pytest.mark.parametrize(("gathers", "is_adapter"), [(False, False), (True, False), (True, True)])
def test_trainers_own_exports_pass(play, tmp_path, gathers, is_adapter):
    notices, log = play(train_and_export, gathers, is_adapter)
    assert notices == []
    assert "the export" not in log
    assert any((tmp_path / "final").glob("*.safetensors")) == gathers
    assert check(tmp_path / "out") == check(tmp_path / "final") == 0


def with_frozen_reference():
    model = with_lora()
    model.add_adapter("ref", model.peft_config["default"])
    for name, parameter in model.named_parameters():
        parameter.requires_grad &= ".ref." not in name
    return model


def gather_what_is_trained(folder):
    from deepspeed import zero

    model = trained(folder, 3, with_frozen_reference).module
    with zero.GatheredParameters([one for one in model.parameters() if one.requires_grad]):
        model.save_pretrained(folder / "out", is_main_process=dist.get_rank() == 0)


def test_a_frozen_adapter_that_is_left_empty_fails_no_run(play):
    notices, log = play(gather_what_is_trained)
    assert notices == []
    assert "this adapter was not trained" in log


def save_only_an_unusual_model(folder):
    saving = {"save_strategy": "steps", "save_steps": 1, "save_only_model": True}
    trainer = make_trainer(folder / "out", 2, samples(1), [callback(run_dir=str(folder / "run"))], **saving)
    trainer.model.register_buffer("best_loss", torch.tensor(math.nan))
    trainer.model.model.register_buffer("weight", torch.empty(0))
    trainer.train()


def test_a_tensor_that_is_empty_by_design_keeps_no_resume_away(play, tmp_path):
    assert play(save_only_an_unusual_model)[0] == []
    assert choose_in(tmp_path / "out").checkpoint.tag == "checkpoint-1"
    assert check(tmp_path / "out") == 0


def test_only_trainers_final_export_is_noticed_and_its_checkpoint_still_resumes(play, tmp_path):
    (notice,), log = play(train_and_export, True, True, True)
    assert str(tmp_path / "final") in notice
    assert "checkpoint-1/adapter_model.safetensors has 4 empty tensors" in log
    assert check(tmp_path / "out") == 1
    assert choose_in(tmp_path / "out").checkpoint.tag == "checkpoint-1"


def save_with_accelerate(folder, is_poisoned):
    from accelerate import Accelerator, DeepSpeedPlugin
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)
    config = make_config(stage=3)
    del config["optimizer"], config["scheduler"]
    accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(config, zero3_init_flag=False))
    model = tiny_llama()
    engine, _ = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    ds_guard.attach(engine, {"run_dir": str(folder / "run")})
    if is_poisoned and dist.get_rank() == 1:
        model.lm_head.weight.ds_tensor[0] = math.nan
    with replaced(export_verdict, ALWAYS_READ_BYTES=0):
        accelerator.save_model(engine, folder / "out", max_shard_size="2KB")


@pytest.mark.parametrize("is_poisoned", [False, True])
def test_accelerates_export_is_checked(play, tmp_path, is_poisoned):
    notices, _ = play(save_with_accelerate, is_poisoned)
    assert ["lm_head.weight" in notice for notice in notices] == [True] * is_poisoned
    assert check(tmp_path / "out") == is_poisoned


def export_large_models(folder):
    """Fails if a file's values are read, or if an export on one rank waits for the other."""
    with Patches() as patches, replaced(export_verdict, ALWAYS_READ_BYTES=0):
        patches.wrap(export_scan, "weights_problems", lambda *_: pytest.fail("it was read back"))
        save_in_every_sound_way(folder, 3, tiny_llama)
        train_and_export(folder, gathers=True)


def test_a_large_sound_export_is_not_read_back(play, tmp_path):
    assert play(export_large_models)[0] == []
    assert check(tmp_path / "out") == 0


LATE_IMPORT = """
import sys, torch
from ds_guard.integrations.exports import watch_exports
watch_exports()
print("imported:", [name for name in ("peft", "transformers.trainer") if name in sys.modules])
from benchmarks.planted_faults import tiny_llama
model = tiny_llama()
model.save_pretrained(sys.argv[1], state_dict={"lm_head.weight": torch.empty(0)})
from safetensors.torch import save_file
save_file(model.state_dict(), sys.argv[1] + "/model.safetensors")
"""


def test_a_later_import_is_watched_and_a_repair_by_hand_is_seen_at_exit(tmp_path):
    root = Path(ds_guard.__file__).parents[1]
    done = subprocess.run(
        [sys.executable, "-c", LATE_IMPORT, tmp_path], capture_output=True, text=True, cwd=root, timeout=240
    )
    assert "imported: []" in done.stdout
    assert "has 1 empty tensor: lm_head.weight" in done.stderr
    assert WITHDRAWN in done.stderr
