"""A printed unit never holds a secret."""

import shlex
import subprocess

import pytest

from ds_guard.cli.main import main


def print_unit(capsys, arguments):
    status = main(["supervise", "--print-systemd-unit", *shlex.split(arguments)])
    return status, *capsys.readouterr()


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ("-- python train.py --hub_token s3cret", "--hub_token"),
        ("-- python train.py --hub_pat=s3cret", "--hub_pat"),
        ("-- python train.py --password 'two s3cret'", "--password"),
        ("-- env OPENAI_KEY=s3cret python train.py", "OPENAI_KEY"),
        ("-- python train.py logger.api_key=s3cret", "logger.api_key"),
        ("""-- python train.py --extra '{"api_key": "s3cret"}'""", "api_key"),
        ("""-- sh -c "python train.py --password 'two s3cret'" """, "--password"),
        ("-- python train.py --store redis://me:a/s3cret@db", "a URL's password"),
        ("-- python train.py hf_" + "s3cret" * 6, "a Hugging Face token"),
        ("-- sshpass -p s3cret ssh node", "the password of `sshpass`"),
        ("--on-success 'docker login -p s3cret' -- python train.py", "the password of a `login`"),
        ("-- curl -u me:s3cret host", "curl's --user"),
        ("--on-success 'HF_TOKEN=s3cret ./upload' -- python train.py", "HF_TOKEN"),
        ("""--on-success 'curl -H "Authorization: Basic s3cret" host' -- python train.py""", "Authorization"),
        ("--checkpoint-dir /mnt/password=s3cret -- python train.py", "password"),
    ],
)
def test_a_secret_is_refused_by_its_name(capsys, arguments, name):
    status, unit, error = print_unit(capsys, arguments)
    assert status == 2
    assert unit == ""
    assert f"({name})" in error
    assert "s3cret" not in error
    assert "systemctl --user edit" in error


@pytest.mark.parametrize(
    "arguments",
    [
        "-- python train.py --tokenizer gpt2 --max_new_tokens 5 --eos_token '</s>' --token_file path",
        "-- python train.py --use_auth_token True --trust_remote_code",
        "-- python train.py --use_auth_token --lr 1",
        "-- python train.py --hub_token '$HF_TOKEN' --lr 1",
        "-- python train.py --hub_token '' train.json",
        "-- env TOKENIZERS_PARALLELISM=false python train.py --repo ssh://git@host/a@main",
        """--on-success 'HF_TOKEN=$MY_SECRET ./upload --token "${MY_SECRET}"' -- python train.py""",
    ],
)
def test_a_look_alike_is_printed(capsys, arguments):
    status, unit, _ = print_unit(capsys, arguments)
    assert status == 0
    assert "ExecStart=" in unit


def test_the_advised_shell_gets_the_variable(capsys):
    _, unit, _ = print_unit(capsys, """-- sh -c 'exec echo --hub_token "$MY_SECRET"'""")
    (line,) = (line for line in unit.splitlines() if line.startswith("ExecStart="))
    # As systemd.service(5) has it: the words are unquoted, and then "$$" becomes "$".
    words = [word.replace("$$", "$") for word in shlex.split(line)]
    command = words[words.index("--") + 1 :]
    environment = {"MY_SECRET": "two words", "PATH": "/usr/bin:/bin"}
    assert subprocess.check_output(command, env=environment, text=True) == "--hub_token two words\n"
