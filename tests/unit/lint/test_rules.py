"""The rules, without DeepSpeed."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ds_guard import validate_config
from ds_guard.config.reading import parse_document
from ds_guard.config.schema import installation, known_releases, load_release
from ds_guard.errors import UsageError
from ds_guard.knowledge.frontends import FRONTENDS
from ds_guard.lint import spelling
from ds_guard.lint.api import LintOptions, all_rules, lint_document, release_note, target_release
from ds_guard.lint.finding import MoveKey, RemoveKey, SetValue
from ds_guard.lint.rule_docs import example_document
from ds_guard.lint.rules.examples import SAVES, adamw, config, fp16, optimizer, scheduler, trainer, zero
from tests.support import ROOT
from tests.support.late_cases import late_cases
from tests.support.mutations import VALUES, mutated_configs

NEWEST = known_releases()[-1]


def lint(data, **options):
    options.setdefault("deepspeed_version", NEWEST)
    if isinstance(data, str):
        return lint_document(parse_document(data, "ds.json"), LintOptions(**options))
    return validate_config(data, **options)


def brief(findings):
    return [(finding.severity, finding.rule, finding.key) for finding in findings]


_CONFIG_RULES = [rule for rule in all_rules().values() if rule.subject != "launch"]


@pytest.mark.parametrize("rule", _CONFIG_RULES, ids=lambda rule: rule.name)
def test_each_rule_tells_its_examples_apart(rule, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ds.json").write_text("{}")
    options = replace(rule.options, advice=True, deepspeed_version=rule.options.deepspeed_version or NEWEST)
    failing, passing = (
        lint_document(example_document(rule, one), options) for one in (rule.failing, rule.passing)
    )
    assert (rule.name, rule.severity) in [(finding.rule, finding.severity) for finding in failing]
    assert all(finding.line and finding.help for finding in failing)
    assert [finding for finding in passing if finding.rule == rule.name or finding.severity == "error"] == []


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/ds_configs/*.json")), ids=lambda path: path.stem)
def test_the_examples_are_clean(path):
    frontend = "transformers" if path.name.startswith("transformers") else "deepspeed"
    assert lint(path) == lint(path, frontend=frontend, world_size=8) == []


@pytest.mark.parametrize(
    ("data", "edits"),
    [
        (
            zero(2, overlap_com=True),
            [MoveKey(("zero_optimization", "overlap_com"), ("zero_optimization", "overlap_comm"))],
        ),
        (
            adamw(learning_rate=0.1),
            [MoveKey(("optimizer", "params", "learning_rate"), ("optimizer", "params", "lr"))],
        ),
        (config(gradient_accumulation_steps="8"), [SetValue(("gradient_accumulation_steps",), 8)]),
        (
            zero(3, offload_param="cpu", **SAVES),
            [SetValue(("zero_optimization", "offload_param"), {"device": "cpu"})],
        ),
        (config(bf16=True), [SetValue(("bf16",), {"enabled": True})]),
        (config(communication_data_type="bfloat16"), [SetValue(("communication_data_type",), "bf16")]),
        (optimizer("DeepSpeedCPUAdam"), [SetValue(("optimizer", "type"), "Adam")]),
        (config(bf16={"enabled": True, "loss_scale": 0}), [RemoveKey(("bf16", "loss_scale"))]),
        (config(amp={"enabled": False}), [RemoveKey(("amp",))]),
    ],
)
def test_safe_fixes(data, edits):
    [finding] = lint(data, frontend="deepspeed")
    assert (list(finding.fix.edits), finding.fix.safe) == (edits, True)


@pytest.mark.parametrize(
    ("data", "edit"),
    [
        (config(bp16={"enabled": True, "hysteresis": 2}), MoveKey(("bp16",), ("fp16",))),
        (config(stage=2), MoveKey(("stage",), ("zero_optimization", "stage"))),
        (adamw() | {"lr": 0.1}, MoveKey(("lr",), ("optimizer", "params", "lr"))),
        (config(aio={"block_sise": 2048}), MoveKey(("aio", "block_sise"), ("aio", "block_size"))),
        (config(dump_state="False,"), SetValue(("dump_state",), False)),
    ],
)
def test_a_fix_that_changes_a_working_run_is_unsafe(data, edit):
    [finding] = lint(data, frontend="deepspeed")
    assert (finding.severity, finding.fix.edits, finding.fix.safe) == ("warning", (edit,), False)


@pytest.mark.parametrize(
    "data",
    [
        config(amp={"enabled": True}),
        fp16(loss_scale_window=0),
        fp16(min_loss_scale=0.5),
        zero(2, overlap_comm=True, overlap_com=False),
        zero(2, offload_optimizer={"device": "gpu"}),
        config(bp16={"enabled": True}),
        scheduler("cosine"),
        config(stage="pretraining"),
        scheduler("WarmupCosineLR", total_num_steps=2000, warmup_min_lr=1e-6),
    ],
)
def test_what_changes_the_run_or_has_no_clear_answer_gets_no_safe_fix(data):
    [finding] = lint(data, frontend="deepspeed")
    assert not (finding.fix and finding.fix.safe)


def test_a_fault_of_some_front_ends_is_a_warning_that_names_them():
    data = zero(3, sub_group_size="auto", **SAVES)
    [finding] = lint(data)
    assert finding.severity == "warning"
    assert "Transformers and Accelerate" in finding.message
    assert brief(lint(data, frontend="accelerate")) == [
        ("error", "auto-value", "zero_optimization.sub_group_size")
    ]
    assert brief(lint(trainer(wall_clock_breakdown="auto"))) == [
        ("error", "auto-value", "wall_clock_breakdown")
    ]


def test_a_duplicate_key_is_an_error_where_only_deepspeed_can_read_the_file():
    text = '{"train_batch_size": 2, "train_batch_size": 2%s}'
    assert [finding.severity for finding in lint(text % "")] == ["error"]
    [finding] = lint(text % ', "zero_optimization": {"stage": 1}')
    assert (finding.severity, finding.column, len(finding.notes)) == ("warning", 25, 1)
    assert "plain DeepSpeed" in finding.message


def test_a_template_is_reported_once():
    text = '"train_batch_size": BATCH_SIZE,\n"zero_optimization": {\n"stage": ${stage}\n},'
    text = "{\n" + text + '"gradient_clipping": "{{ clip }}"}'
    [finding] = lint(text)
    assert (finding.rule, finding.severity, finding.line) == ("placeholder", "error", 2)
    assert brief(
        lint(config(tensorboard={"enabled": True, "output_path": "${HOME}", "job_name": "RUN_1"}))
    ) == [("warning", "placeholder", "tensorboard.output_path")]


def test_comments_and_the_schema_key_are_harmless():
    assert lint(config(_why="because", aio={"_why": 1}) | {"$schema": "schema.json"}) == []
    assert brief(lint(zero(1, _why=1))) == [("error", "unknown-key", "zero_optimization._why")]


@pytest.mark.parametrize(
    ("total", "world_size", "fits"), [(24, None, True), (20, None, False), (24, 4, True), (24, 2, False)]
)
def test_the_batch_triangle(total, world_size, fits):
    data = config(gradient_accumulation_steps=3, train_batch_size=total)
    assert brief(lint(data, world_size=world_size)) == (
        [] if fits else [("error", "batch-mismatch", "train_batch_size")]
    )


@pytest.mark.parametrize(
    ("data", "version", "words"),
    [
        (config(amp={"enabled": False}), "0.20", "removed in DeepSpeed 0.19.8"),
        (optimizer("OneBitAdam"), "0.20", "removed in DeepSpeed 0.19.7"),
        (config(torch_autocast={}), "0.16", "added in DeepSpeed 0.17.2"),
        (zero(3, stage3_allgather_sequential=True), "0.17", "added in"),
        (config(), "0.18", "default changed in 0.19.3"),
        (zero(1, brand_new=1), "0.99", "newer than"),
    ],
)
def test_messages_name_the_release(data, version, words):
    assert any(words in finding.message for finding in lint(data, deepspeed_version=version, advice=True))


def test_unknown_names_are_warnings_on_a_release_newer_than_the_data():
    data = zero(0, brand_new=1) | optimizer("BrandNew")
    assert {finding.severity for finding in lint(data)} == {"error"}
    assert [finding.severity for finding in lint(data, deepspeed_version="0.99")] == ["warning"] * 2
    assert "newer" in release_note(LintOptions(deepspeed_version="0.99"))
    assert release_note(LintOptions(deepspeed_version=NEWEST)) is None


@pytest.mark.parametrize(
    ("asked", "named", "data_from"),
    [
        ("0.18", "0.18.9", "0.18.9"),
        ("0.18.2+abc", "0.18.2", "0.18.2"),
        ("0.16.12", "0.16.12", "0.16.9"),
        ("0.20.0", "0.20.0", "0.20.2"),
        ("7.0", "7.0", NEWEST),
    ],
)
def test_versions(asked, named, data_from):
    assert target_release(LintOptions(deepspeed_version=asked)) == named
    assert load_release(asked).data_from == data_from


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"deepspeed_version": "0.14"}, "no data for DeepSpeed 0.14"),
        ({"deepspeed_version": "latest"}, "'latest' is not a DeepSpeed version"),
        ({"world_size": 0}, "the world size must be"),
        ({"frontend": "keras"}, "unknown front end 'keras'"),
        ({"select": ["no-such-rule"]}, "unknown rule 'no-such-rule'"),
        ({"ignore": "unknown-kye"}, "did you mean unknown-key"),
    ],
)
def test_bad_options_are_usage_errors(options, cause):
    with pytest.raises(UsageError, match=cause):
        validate_config(config(), **options)


def test_a_file_of_unknown_keys_gets_only_so_many_guesses():
    findings = lint(config(**{f"steps_per_print{number}": 1 for number in range(300)}))
    assert (len(findings), sum("did you mean" in finding.help for finding in findings)) == (300, 100)


def test_select_ignore_and_advice():
    data = zero(2, allgather_partitions=True) | {"gradient_clipping": "1", "typo": 1}
    assert [finding.rule for finding in lint(data, ignore=["wrong-type"])] == ["unknown-key"]
    assert [finding.rule for finding in lint(data, select=["leftover-key"])] == ["leftover-key"]
    assert len(lint(data, advice=True)) == 3


def test_an_accelerate_file_gives_its_config_the_world_size_and_the_front_end(tmp_path):
    (tmp_path / "launch").mkdir()
    launch = tmp_path / "launch/two.yaml"
    launch.write_text(
        "distributed_type: DEEPSPEED\nnum_processes: 2\ndeepspeed_config:\n  deepspeed_config_file: ds.json\n"
    )
    (tmp_path / "ds.json").write_text(
        json.dumps(config(train_batch_size=6, gradient_accumulation_steps=1, gradient_clipping=1))
    )
    findings = validate_config(launch)
    assert {finding.file for finding in findings} == {str(tmp_path / "ds.json")}
    assert {finding.rule for finding in findings if finding.severity == "error"} == {
        "batch-mismatch",
        "missing-zero-block",
    }
    assert [finding.rule for finding in validate_config(launch, 3)] == ["missing-zero-block"]


def test_python_objects_in_a_dict_are_left_alone():
    data = adamw(betas=(0.9, 0.99)) | zero(3, offload_param={"device": "nvme", "nvme_path": Path("swap")})
    data["_self"] = data
    assert [finding.rule for finding in lint(data)] == ["zero3-save"]


@pytest.mark.parametrize("version", [known_releases()[0], NEWEST])
@pytest.mark.parametrize("frontend", FRONTENDS)
def test_no_mutation_crashes_a_rule(version, frontend):
    for data in mutated_configs(600, seed=1):
        findings = lint(data, frontend=frontend, deepspeed_version=version, world_size=2, advice=True)
        assert all(finding.message and finding.help for finding in findings)


def _paths(block, path=()):
    for name, value in block.items():
        yield (*path, name)
        if isinstance(value, dict):
            yield from _paths(value, (*path, name))


_BASES = [*late_cases(), *(example_document(rule, rule.failing).data for rule in _CONFIG_RULES)]
_ODD = st.sampled_from(
    [*VALUES, 10**400, -(10**400), (1, 2), object(), {1: 2}, [[1]], [None, {}], "\ud800", "²"]
)


@settings(max_examples=1500)
@given(
    st.sampled_from([base for base in _BASES if base]),
    st.integers(0, 99),
    _ODD,
    st.sampled_from(["0.15", NEWEST]),
)
def test_no_odd_value_crashes_a_rule(base, choice, value, version):
    data = json.loads(json.dumps(base))
    paths = list(_paths(data))
    *parents, name = paths[choice % len(paths)]
    block = data
    for parent in parents:
        block = block[parent]
    block[name] = value
    assert all(
        finding.message for finding in lint(data, deepspeed_version=version, world_size=2, advice=True)
    )


@given(st.text("abc_", min_size=2, max_size=12), st.data())
def test_one_edit_is_always_near(word, data):
    at = data.draw(st.integers(0, len(word) - 2))
    head, tail = word[:at], word[at + 2 :]
    for middle in (word[at], "x" + word[at : at + 2], "x" + word[at + 1], word[at + 1] + word[at]):
        assert spelling.nearest(head + middle + tail, [word, "z" * 20]) == [word]


@pytest.mark.parametrize(
    ("directory", "file"),
    [("deepspeed-0.17.3+abc.dist-info", "METADATA"), ("deepspeed.egg-info", "PKG-INFO")],
)
def test_the_default_release_is_the_installed_one(tmp_path, monkeypatch, directory, file):
    (tmp_path / directory).mkdir()
    (tmp_path / directory / file).write_text("Name: deepspeed\nVersion: 0.17.3+abc\n")
    (tmp_path / "deepspeed_kernels-9.9.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    assert installation.__wrapped__().version == "0.17.3+abc"
    monkeypatch.setattr("sys.path", [str(tmp_path / "gone")])
    assert installation.__wrapped__() is None
