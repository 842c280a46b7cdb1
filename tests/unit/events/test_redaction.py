import copy

import pytest

from ds_guard.events.redaction import redact, redact_text


def test_secrets_are_removed_at_any_depth_and_the_config_is_untouched():
    config = {
        "comet": {"enabled": True, "api_key": "s3cret", "project": "p"},
        "extra": [{"HF_TOKEN": "s3cret", "dbPassword": 1234, "credentials": {"user": "s3cret"}}],
        "output": "https://user:s3cret@host/path",
    }
    before = copy.deepcopy(config)
    assert redact(config) == {
        "comet": {"enabled": True, "api_key": "[redacted]", "project": "p"},
        "extra": [{"HF_TOKEN": "[redacted]", "dbPassword": "[redacted]", "credentials": "[redacted]"}],
        "output": "https://[redacted]@host/path",
    }
    assert config == before


def test_ordinary_settings_stay():
    config = {
        "max_tokens": 5,
        "tokenizer": "gpt2",
        "pad_token": "<p>",
        "api_key": None,
        "use_auth": True,
        1: 2,
    }
    assert redact(config) == config


@pytest.mark.parametrize(
    "text",
    [
        "python train.py --hub_token s3cret --lr 1",
        "python train.py --api-key=s3cret --lr 1",
        "WANDB_API_KEY='a s3cret' python train.py --lr 1",
        "GET https://host/x?sig=s3cret&b=1 --lr 1",
        "Authorization: Bearer s3cret-s3cret --lr 1",
        "{'api_key': 's3cret'} --lr 1",
        "bad login hf_" + "s3cret" * 6 + " --lr 1",
    ],
)
def test_secrets_in_text_are_removed(text):
    cleaned = redact_text(text)
    assert "s3cret" not in cleaned
    assert cleaned.endswith("--lr 1")
    assert redact_text(cleaned) == cleaned
