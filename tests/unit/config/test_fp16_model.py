import warnings

import pytest
from pydantic import ValidationError

import ds_guard
from ds_guard.config import fp16, fp16_model
from ds_guard.config.fp16_model import GuardedFP16Config, LossScaleWarning

pytestmark = pytest.mark.core
FIELDS = ["loss_scale_window", "min_loss_scale"]


def test_it_extends_the_class_of_deepspeed_or_stands_in_for_it():
    import deepspeed

    base = getattr(getattr(deepspeed.runtime, "precision_config", None), "DeepSpeedFP16Config", None)
    assert issubclass(ds_guard.GuardedFP16Config, base or deepspeed.runtime.config_utils.DeepSpeedConfigModel)
    assert (fp16_model.DeepSpeedFP16Config.__module__ == fp16_model.__name__) == (base is None)
    assert {field: getattr(GuardedFP16Config(), field) for field in fp16.DEFAULTS} == fp16.DEFAULTS


@pytest.mark.parametrize("field", FIELDS)
@pytest.mark.parametrize("value", [0, -1, "0"])
def test_the_floor_holds_only_while_scaling_is_dynamic(field, value):
    with pytest.raises(ValidationError, match=field):
        GuardedFP16Config(enabled=True, loss_scale=0, **{field: value})
    assert getattr(GuardedFP16Config(enabled=True, loss_scale=128, **{field: value}), field) == int(value)
    assert getattr(GuardedFP16Config(enabled=False, **{field: value}), field) == int(value)


@pytest.mark.parametrize("field", [*FIELDS, "loss_scale"])
@pytest.mark.parametrize(
    "value", [True, False, float("inf"), float("nan"), "inf", [1], {"a": 1}, "many", None]
)
def test_what_is_no_number_is_refused_by_name(field, value):
    with pytest.raises(ValidationError) as refusal:
        GuardedFP16Config(enabled=True, **{field: value})
    assert [problem["loc"] for problem in refusal.value.errors()] == [(field,)]


@pytest.mark.parametrize("field", FIELDS)
@pytest.mark.parametrize("value", [1, 1000, "2"])
def test_numbers_pass_quietly(field, value):
    with warnings.catch_warnings():
        warnings.simplefilter("error", LossScaleWarning)
        assert getattr(GuardedFP16Config(enabled=True, **{field: value}), field) == int(value)


@pytest.mark.parametrize(
    "settings",
    [
        {"hysteresis": 0},
        {"initial_scale_power": 32},
        {"initial_scale_power": -1},
        {"initial_scale_power": 2, "min_loss_scale": 8},
    ],
)
def test_doubtful_settings_are_warnings_in_the_model_and_in_the_linter(settings):
    field = next(iter(settings))
    with pytest.warns(LossScaleWarning, match=field):
        GuardedFP16Config(enabled=True, **settings)
    config = {"train_batch_size": 1, "fp16": {"enabled": True, **settings}, "zero_optimization": {"stage": 1}}
    findings = ds_guard.validate_config(config)
    assert [(finding.key, finding.severity) for finding in findings] == [(f"fp16.{field}", "warning")]


def test_a_first_scale_that_is_no_float_is_refused():
    with pytest.raises(ValidationError, match="initial_scale_power"):
        GuardedFP16Config(enabled=True, initial_scale_power=65536)


def test_assignment_is_checked_and_auto_is_dropped():
    model = GuardedFP16Config(enabled=True, loss_scale_window="auto")
    assert model.loss_scale_window == 1000
    with pytest.raises(ValidationError, match="loss_scale_window"):
        model.loss_scale_window = 0
