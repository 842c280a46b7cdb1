import json

import jsonschema
import pytest

from ds_guard import validate_config
from ds_guard.cli.main import main
from ds_guard.config.descriptions import DESCRIPTIONS
from ds_guard.config.schema import known_releases, load_release
from ds_guard.lint.api import all_rules
from ds_guard.lint.rules.examples import config, zero
from tests.support import ROOT
from tests.support.mutations import VALID

CORPUS = ROOT.parent / "shared/corpus"
NEWEST = known_releases()[-1]


def validator(capsys, version=NEWEST):
    assert main(["schema", "--deepspeed-version", version]) == 0
    schema = json.loads(capsys.readouterr().out)
    kind = jsonschema.validators.validator_for(schema)
    kind.check_schema(schema)
    return kind(schema)


def test_the_rules_page_is_current(capsys):
    assert main(["rule", "--markdown"]) == 0
    page = (ROOT / "docs/rules.md").read_text()
    assert capsys.readouterr().out == page, "run: ds-guard rule --markdown > docs/rules.md"


def test_rule_lists_and_explains(capsys):
    assert main(["rule"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == sorted(all_rules())
    assert main(["rule", "loss-scale-window"]) == 0
    failing, passing = capsys.readouterr().out.split("Failing:")[1].split("Passing:")
    assert [finding.rule for finding in validate_config(json.loads(failing))] == ["loss-scale-window"]
    assert validate_config(json.loads(passing)) == []
    assert main(["rule", "loss-scale-windw"]) == 2
    assert "did you mean loss-scale-window?" in capsys.readouterr().err


def test_the_schema_takes_valid_configs(capsys):
    check = validator(capsys)
    examples = [json.loads(path.read_text()) for path in ROOT.glob("examples/ds_configs/*.json")]
    for data in (*examples, *VALID, config(ds_guard={"on_nonfinite": "raise"}, own_key=1)):
        check.validate(data)


@pytest.mark.parametrize(
    ("data", "name"),
    [
        (zero(4), "stage"),
        (zero(2, overlap_com=True), "overlap_com"),
        (zero(2, reduce_bucket_size=0.5), "reduce_bucket_size"),
        (zero(2, offload_optimizer={"device": "gpu"}), "device"),
        (config(fp16={"loss_scale_window": "often"}), "loss_scale_window"),
        (config(fp16=True), "fp16"),
        (config(amp={}), "amp"),
        (config(gradient_clipping="1"), "gradient_clipping"),
        (config(communication_data_type="int8"), "communication_data_type"),
        (config(ds_guard={"on_nonfinite": "stop"}), "on_nonfinite"),
    ],
)
def test_the_schema_refuses_what_the_linter_does(capsys, data, name):
    (refusal,) = validator(capsys).iter_errors(data)
    assert name in f"{refusal.json_path}: {refusal.message}"
    findings = validate_config(data, deepspeed_version=NEWEST)
    assert [finding.key.split(".")[-1] for finding in findings if finding.severity == "error"] == [name]


def test_the_schema_follows_the_release(capsys):
    assert validator(capsys, "0.16").is_valid(config(amp={"enabled": False}, bf16={"loss_scale": 0}))


def test_descriptions_are_of_real_keys():
    assert set(DESCRIPTIONS) <= set(load_release(NEWEST).keys)


@pytest.mark.skipif(not CORPUS.exists(), reason="needs the corpus of real configs")
def test_the_schema_takes_every_valid_real_config(capsys):
    from ds_guard.config.reading import read_document

    check = validator(capsys)
    valid = [
        entry for entry in json.loads((CORPUS / "expected.json").read_text()) if entry["expect"] == "pass"
    ]
    assert valid
    assert [
        entry["file"] for entry in valid if not check.is_valid(read_document(CORPUS / entry["file"]).data)
    ] == []
