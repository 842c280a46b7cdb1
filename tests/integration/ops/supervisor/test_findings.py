"""What the supervisor says of its command before it starts it."""

from ds_guard.lint.rules.launch.examples import trainer_config, trainer_script
from tests.support.supervising import supervise


def run(directory, flags):
    files = trainer_script(flags) | trainer_config(gradient_clipping=1.0)
    # The launch stands in a branch that the linter cannot decide and bash does not take.
    files["launch.sh"] = f"echo started\nif [ -f absent ]; then\n{files['launch.sh']}fi\n"
    for name, text in (files | {"train.py": ""}).items():
        (directory / name).write_text(text)
    return supervise(directory, ["bash", "launch.sh"]).finish().output


def test_findings_come_before_the_first_attempt_and_stop_nothing(tmp_path):
    output = run(tmp_path, "--max_grad_norm 0.5 --hub_token hf_0123456789abcdefghijklmnopqrstuvwxyz")
    assert output.index("error[trainer-mismatch]") < output.index("\nstarted\n")
    assert "launch.sh:4:3" in output and "ds.json:" in output
    assert "hf_0123" not in output


def test_a_sound_command_gets_no_word(tmp_path):
    assert run(tmp_path, "--max_grad_norm 1").startswith("started\n")


def test_bad_settings_do_not_stop_the_run(tmp_path):
    (tmp_path / "pyproject.toml").write_text("[tool.ds_guard]\nstrict = 3\n")
    assert run(tmp_path, "").startswith("ds_guard: cannot check the command: ")
