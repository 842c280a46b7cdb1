"""The supervisor guards engines that the script has not asked it to, and keeps no job from starting."""

import sys
import venv

import pytest

from ds_guard import startup
from tests.support import ROOT
from tests.support.small_jobs import notes, script
from tests.support.supervising import Job, supervise, torchrun

pytestmark = pytest.mark.long
TIMEOUT = 300
PLAIN = """
import time
from deepspeed import initialize
def plain(**extra):
    module = model()
    config = {"train_micro_batch_size_per_gpu": 8, "zero_optimization": ZERO, **extra}
    config.setdefault("optimizer", {"type": "Adam", "params": {"lr": 0.01, "torch_adam": True}})
    return initialize(model=module, model_parameters=module.parameters(), config=config)[0]
def limit_of(one):
    return vars(one)["ds_guard"].settings.max_consecutive if "ds_guard" in vars(one) else None
"""
STARTS_A_LAUNCHER = "import subprocess, sys; sys.exit(subprocess.call(sys.argv[1:]))"


def run(directory, text, *flags, expected=0):
    return supervise(directory, script(directory, PLAIN + text), *flags).finish(expected, TIMEOUT)


@pytest.mark.parametrize("way", ["supervise", "ds_guard.run"])
def test_ranks_under_a_launcher_of_the_commands_own_skip_a_bad_step(tmp_path, way):
    script(tmp_path, PLAIN + "step(one := plain(), float('nan')); note(one.skipped_steps, limit_of(one))")
    (tmp_path / "cli.py").write_text(STARTS_A_LAUNCHER)
    words = ["cli.py", *torchrun(2), "job.py"]
    if way == "supervise":
        job = supervise(tmp_path, [sys.executable, *words])
    else:
        job = Job(tmp_path, [sys.executable, "-m", "ds_guard.run", *words])
    assert job.finish(0, TIMEOUT).output.count("ds_guard: the guard is on") == 1
    assert notes(tmp_path) == [[1, 10]] * 2


def test_no_guard_leaves_the_processes_as_they_are(tmp_path):
    run(tmp_path, "note(limit_of(plain()), 'ds_guard' in sys.modules)", "--no-guard")
    assert notes(tmp_path) == [[None, False]]


def test_a_process_that_does_not_train_loads_nothing_and_keeps_its_own_sitecustomize(tmp_path):
    code = "import gc, sys; print(gc.get_threshold()[0], {'torch', 'ds_guard'} & set(sys.modules))"
    assert "200000 set()" in supervise(tmp_path, [sys.executable, "-c", code]).finish().output


def test_the_scripts_settings_win(tmp_path):
    text = """
import ds_guard
from ds_guard.integrations.transformers import GuardCallback
ds_guard.attach(attached := plain(), {"max_consecutive": 2})
step(attached)
note(*map(limit_of, [attached, engine(max_consecutive=3), plain(ds_guard={"max_consecutive": 4})]))
late = trainer(max_steps=1)
late.pop_callback(GuardCallback), late.add_callback(GuardCallback(max_consecutive=5))
late.train()
note(limit_of(late.model_wrapped))
"""
    run(tmp_path, text)
    assert (notes(tmp_path)[0], notes(tmp_path)[-1]) == ([2, 3, 4], [5])


def test_an_unedited_trainer_resumes_and_writes_no_nan(tmp_path):
    text = """
from transformers import TrainerCallback
class Poison(TrainerCallback):
    def on_step_end(self, args, state, control, model, **_):
        if state.global_step == 8 and not ATTEMPT:
            model.weight.data[0, 0] = float("nan")
one = trainer(guard=False)
one.add_callback(Poison())
try:
    one.train()
finally:
    note("saved", sorted(path.name for path in Path("out").iterdir()))
"""
    run(tmp_path, text)
    assert notes(tmp_path)[:3] == [["begins", 0, 0], ["saved", ["checkpoint-4"]], ["begins", 0, 4]]


@pytest.mark.parametrize("is_replaced", [False, True])
def test_an_empty_export_is_no_success_unless_it_is_replaced(tmp_path, is_replaced):
    text = f"""
import deepspeed
from benchmarks.small_trainers import letter_model
module, zero = letter_model(), ZERO | {{"stage": 3, "stage3_param_persistence_threshold": 0}}
optimizer = {{"type": "Adam", "params": {{"torch_adam": True}}}}
config = {{"train_batch_size": 1, "zero_optimization": zero, "optimizer": optimizer}}
initialize(model=module, model_parameters=module.parameters(), config=config)
module.save_pretrained("export")
with deepspeed.zero.GatheredParameters(list(module.parameters())):
    {is_replaced} and module.save_pretrained("export")
"""
    job = run(tmp_path, text, "--on-success", "touch published", expected=int(not is_replaced))
    assert (tmp_path / "published").exists() == is_replaced
    assert not job.events("restart")


def test_a_report_does_not_run_into_a_progress_bar(tmp_path):
    text = "from tqdm import tqdm\none = plain()\nfor _ in tqdm(range(1)): step(one, float('nan'))"
    assert "\nds_guard: step 1 skipped" in run(tmp_path, text).output


def test_only_the_engines_that_train_get_a_guard(tmp_path):
    text = """
actor, critic = plain(), plain()
reference, reward = (initialize(model=model(), config={"train_batch_size": 8})[0] for _ in range(2))
for number in range(3):
    reference(features(number)), reward(features(number))
    step(actor), step(critic, float("nan") if number == 1 else 1.0)
note([limit_of(one) for one in (actor, critic, reference, reward)], actor.skipped_steps, critic.skipped_steps)
"""
    job = run(tmp_path, text)
    assert notes(tmp_path) == [[[10, 10, None, None], 0, 1]]
    assert "ds_guard: engine 1: step 2 skipped" in job.output


@pytest.mark.parametrize(
    ("trouble", "line"),
    [
        (
            "import deepspeed; deepspeed.__version__ = '0.15.4'",
            "this job runs unguarded: DeepSpeed 0.15.4 is older",
        ),
        ("from ds_guard.runtime import guard; guard.Seam = None", "this engine runs unguarded: TypeError"),
    ],
)
def test_where_it_cannot_attach_a_trainer_runs_unguarded(tmp_path, trouble, line):
    job = run(
        tmp_path, f"one = trainer(guard=False)\n{trouble}\none.train()\nnote(limit_of(one.model_wrapped))"
    )
    assert job.output.count(line) == 1
    assert notes(tmp_path)[-1] == [None]


def test_an_error_in_the_config_is_printed_and_left_to_deepspeed(tmp_path):
    job = run(tmp_path, "plain(zero_optimization={'stgae': 2})", "--max-restarts", 0, expected=1)
    assert job.output.index('did you mean "stage"') < job.output.index("ValidationError")


def test_a_python_without_ds_guard_says_so_and_goes_on(tmp_path):
    """It has no DeepSpeed either, so a module of that name stands at the place of the hook."""
    venv.create(tmp_path / "bare")
    (tmp_path / "deepspeed.py").write_text("def initialize(): print('initialized')")
    command = [tmp_path / "bare/bin/python", "-c", "import deepspeed; deepspeed.initialize()"]
    job = supervise(tmp_path, command, under=["env", "-u", "PYTHONPATH"]).finish()
    assert "bare/bin/python has no ds_guard\ninitialized" in job.output


def test_a_command_that_replaces_the_search_path_is_guarded(tmp_path):
    script(tmp_path, PLAIN + "step(one := plain(), float('nan')); note(limit_of(one)); time.sleep(2)")
    job = supervise(tmp_path, ["env", f"PYTHONPATH={ROOT}", *torchrun(1), "job.py"]).finish(0, TIMEOUT)
    assert notes(tmp_path) == [[10]]
    assert "unguarded" not in job.output


def test_a_command_that_drops_every_way_to_the_hook_is_told(tmp_path):
    (tmp_path / "job.py").write_text("import time; print('step 1 loss 1.0'); time.sleep(4)")
    cleared = ["env", "-u", startup.SWITCH, "-u", startup.SLURM_SWITCH, "PYTHONPATH=."]
    job = supervise(tmp_path, [*cleared, *torchrun(1), "job.py"]).finish(0, TIMEOUT)
    assert job.output.count("runs unguarded: its command replaces PYTHONPATH") == 1


@pytest.mark.parametrize(
    ("bare_node", "way"),
    [
        (None, "loop"),
        (1, "trainer"),
        *(pytest.param(node, "loop", marks=pytest.mark.extended) for node in (0, 1)),
    ],
)
def test_nodes_agree_on_whether_all_have_the_guard(tmp_path, bare_node, way):
    text = f"""
from ds_guard.runtime.adapters import roll_call
roll_call.WAIT_SECONDS = {200 if bare_node is None else 2}
if {way == "loop"}:
    train(one := plain(), 3)
else:
    (owner := trainer(guard=False, max_steps=3, ddp_backend="gloo")).train()
    one = owner.model_wrapped
note("ends", one.global_steps, limit_of(one))
"""
    script(tmp_path, PLAIN + text)
    launcher = " ".join(map(str, torchrun(1)))
    without = f"env -u {startup.SWITCH} -u {startup.SLURM_SWITCH}"
    first, second = (
        f"{without * (node == bare_node)} {launcher} --nnodes 2 --node-rank {node} job.py" for node in (0, 1)
    )
    job = supervise(tmp_path, ["sh", "-c", f"{first} & {second} && wait $!"]).finish(0, TIMEOUT)
    ends = [one for one in notes(tmp_path) if one[0] == "ends"]
    assert ends == [["ends", 3, 10 if bare_node is None else None]] * 2
    assert job.output.count(f"runs unguarded: rank {bare_node} has not started") == (bare_node is not None)


def test_a_nan_loss_that_does_not_reach_the_weights_stops_nothing(tmp_path):
    text = """
one = plain()
for number in range(12):
    one.backward(one(features(number))["loss"] + float("nan"))
    one.step()
    one.ds_guard.check_metrics({"eval_loss": float("nan")})
note(one.global_steps, one.skipped_steps)
"""
    assert "non-finite loss on rank 0" in run(tmp_path, text).output
    assert notes(tmp_path) == [[12, 0]]
