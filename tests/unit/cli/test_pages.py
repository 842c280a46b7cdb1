"""Launches in Markdown, reStructuredText and notebooks."""

import json
import random
from pathlib import Path

import pytest

from tests.support.linting import CLEAN, WITH_ERROR, project_fixture  # noqa: F401

CONFIG = """{
  "train_micro_batch_size_per_gpu": 2,
  "gradient_accumulation_steps": "auto",
  "gradient_clipping": "auto",
  "zero_optimization": {"stage": 2}
}
"""
TRAIN = """from transformers import HfArgumentParser, Trainer, TrainingArguments

(args,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
Trainer(model=None, args=args).train()
"""
START = "torchrun --nproc_per_node 2 train.py --deepspeed ds.json --output_dir out"
FLAG = "--per_device_train_batch_size"
WRONG, RIGHT = f"{FLAG} 3", f"{FLAG} 2"


def lint(project, files, *words):
    for name, text in ({"ds.json": CONFIG, "train.py": TRAIN} | files).items():
        project.write(name, text)
    return project.report(*words)


def said(report):
    return [(one["file"], one["severity"], one["rule"]) for one in report["findings"]]


def place_of(text, part):
    before = text[: text.index(part)].removeprefix("\ufeff").replace("\r\n", "\n").split("\n")
    return len(before), len(before[-1]) + 1


def notebook(*cells, indent=1, **options):
    made = [
        {
            "cell_type": "markdown" if text.startswith("#") else "code",
            "outputs": [{"data": {"source": ["!deepspeed output.py"]}}],
            "source": text.splitlines(keepends=True),
        }
        for text in cells
    ]
    return json.dumps({"cells": made, "nbformat": 4}, indent=indent, **options)


PAGES = {
    "fenced": f"# Train\n\n```bash\n{START} \\\n  @\n```\n",
    "no-language": f"~~~\n{START} @\n~~~\n",
    "unclosed": f"```sh\n{START} @",
    "wrong-language": f"```python\nprint('it\\'s')\n{START} \\\n  @\n```\n",
    "myst": f"```{{code-block}} bash\n:caption: it's a run\n{START} @\n```\n",
    "indented": f"Run:\n\n    {START} \\\n        @\n",
    "tab": f"Run:\n\n\t{START} @\n",
    "in-a-list": f"1. Step\n   - Then\n     ```bash\n     {START} \\\n       @\n     ```\n",
    "in-a-quote": f"> ```bash\n> {START} \\\n>   @\n> ```\n",
    "mkdocs-tab": f'=== "Two GPUs"\n\n    ```bash\n    {START} @\n    ```\n',
    "prompt": f"```console\n$ cd .\n$ {START} \\\n> @\n[INFO] it's running (rank 0\n```\n",
    "long-prompt": f"```\n(env) me@node:~/x$ {START} @\n```\n",
    "among-prose": f"```\nHere's how:\n{START} @\n```\n",
    "html": f"<pre><code>{START} @</code></pre>\n",
    "variables": f"```bash\nRUN='{START}'\n$RUN @\n```\n",
    "explained": f"```bash\n{START} \\ # the usual\n  # the batch:\n  @\n```\n",
    "after-a-template": f"```bash\ndeepspeed <script> ...\n{START} @\n```\n",
    "crlf-and-bom": f"\ufeff```bash\r\n{START} \\\r\n  @\r\n```\r\n",
    "wide-characters": f"# 训练 🚀\n\n```bash\n# 说明\n{START} @\n```\n",
}


@pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
def test_a_conflict_in_a_page_is_a_warning_at_its_place(project, page):
    head, _, tail = page.rpartition("@")
    report = lint(project, {"README.md": head + WRONG + tail})
    assert said(report) == [("README.md", "warning", "trainer-mismatch")]
    assert (report["findings"][0]["line"], report["findings"][0]["column"]) == place_of(head + FLAG, FLAG)
    sound = lint(project, {"README.md": head + RIGHT + tail})
    assert said(sound) == []
    assert [(one["world_size"], one["config"]) for one in sound["launches"]] == [(2, "ds.json")]


def test_a_page_in_utf_16_or_restructuredtext_is_read_too(project):
    files = {
        "a.md": f"```bash\n{START} {WRONG}\n```\n".encode("utf-16"),
        "b.rst": f"Run:\n\n.. code-block:: console\n\n   $ {START} \\\n       {WRONG}\n",
    }
    assert [(one["file"], one["line"]) for one in lint(project, files)["findings"]] == [
        ("a.md", 2),
        ("b.rst", 6),
    ]


@pytest.mark.parametrize(
    "blank",
    [
        *(
            "--seed <seed>",
            "--model_name_or_path <your model>",
            "--data /path/to/data",
            "--data path_to_data",
        ),
        *("--seed {seed}", "--seed {{ seed }}", "...", "\\\n  ...", "…", "[other flags]", "[--bf16]"),
        *("--token YOUR_TOKEN", "--token $YOUR_TOKEN", "--data xxx.json", "--data $DATA"),
    ],
)
def test_a_template_yields_nothing_and_is_counted(project, blank):
    report = lint(project, {"README.md": f"```bash\nDATA=<data>\n{START} {WRONG} {blank}\n```\n"})
    assert (report["findings"], report["launches"]) == ([], [])
    assert [(one["line"], one["what"]) for one in report["unknown"]] == [(3, "template")]


@pytest.mark.parametrize(
    "more",
    [
        *("--seed ${SEED}", "--data d/{a,b}.json", "--run_name r{1..2}", """--extra '{"a": [1]}'"""),
        *("--data ../../data", "--system 'Show your work'", "< input.txt > log.txt 2>&1", "# and so on ..."),
    ],
)
def test_shell_syntax_is_no_placeholder(project, more):
    assert len(lint(project, {"README.md": f"```bash\n{START} {RIGHT} {more}\n```\n"})["launches"]) == 1


@pytest.mark.parametrize(
    "page",
    [
        f"Run {START} {WRONG}, or `{START} {WRONG}`.\n",
        f"<!--\n```bash\n{START} {WRONG}\n```\n-->\n",
        f"```diff\n+ python train.py\n- {START} {WRONG}\n```\n",
        "```\ndeepspeed is a library\ndeepspeed 0.9.5\n```\n",
        "```bash\npip install deepspeed -U\n```\n",
        "```python\ndeepspeed = 'ds.json'\n```\n",
    ],
)
def test_other_text_is_no_launch(project, page):
    report = lint(project, {"README.md": page})
    assert (report["findings"], report["launches"]) == ([], [])


def test_a_page_may_be_about_another_directory(project):
    other = START.replace("train.py", "run_clm.py")
    report = lint(
        project, {"docs/guide.md": f"```bash\n{other} {WRONG}\n```\n```bash\n{START} {WRONG}\n```\n"}
    )
    assert [one["config"] for one in report["launches"]] == [None, "ds.json"]
    assert [one["line"] for one in report["findings"]] == [5]


@pytest.mark.parametrize(("name", "rules"), [("sd.json", ["missing-path"]), ("my_config.json", [])])
def test_only_a_slip_shows_that_a_file_is_missing(project, name, rules):
    report = lint(project, {"README.md": f"```bash\n{START.replace('ds.json', name)}\n```\n"})
    assert said(report) == [("README.md", "warning", rule) for rule in rules]


@pytest.mark.parametrize("cut", [" \\ \n", "\n"])
def test_a_command_that_breaks_when_pasted_is_reported_once(project, cut):
    page = f"```bash\n{START} {RIGHT}{cut} --seed 1{cut} --bf16\n```\n"
    assert said(lint(project, {"README.md": page})) == [("README.md", "warning", "cut-command")]


def test_a_page_does_not_soften_what_is_wrong_with_a_config_alone(project):
    page = "```bash\ndeepspeed main.py --deepspeed_config ds.json\n```\n"
    report = lint(project, {"README.md": page, "main.py": "", "ds.json": WITH_ERROR})
    assert said(report) == [("ds.json", "error", "unknown-key")]
    assert sorted(report["files"]) == ["README.md", "ds.json"]


def test_a_page_does_not_stand_in_for_a_script(project):
    files = {
        "README.md": "```bash\nMICRO=2 bash run.sh # deepspeed train\n```\n",
        "run.sh": f"{START} {FLAG} ${{MICRO:-3}}\n",
    }
    assert said(lint(project, files)) == [("run.sh", "error", "trainer-mismatch")]


def test_a_config_that_a_page_gives_to_lightning_needs_no_batch_size(project):
    page = "```bash\nPL_DEEPSPEED_CONFIG_PATH=ds.json python fit.py --strategy deepspeed\n```\n"
    assert (
        said(
            lint(project, {"README.md": page, "fit.py": "", "ds.json": '{"zero_optimization": {"stage": 2}}'})
        )
        == []
    )


def test_fixing_mends_the_config_and_leaves_pages_as_they_are(project):
    block = f"cat > own.json <<END\n{WITH_ERROR}END\ndeepspeed main.py --deepspeed_config own.json\n"
    block += "deepspeed main.py --deepspeed_config ds.json\n"
    pages = {"README.md": f"```bash\n{block}```\n", "run.ipynb": notebook(f"%%bash\n{block}")}
    lint(project, pages | {"main.py": "", "ds.json": WITH_ERROR})
    assert project.run("--fix", "--unsafe-fixes").status == 0
    assert {name: Path(name).read_text() for name in pages} == pages
    assert Path("ds.json").read_text() == CLEAN
    assert said(project.report()) == [(name, "warning", "unknown-key") for name in pages]


CELLS = {
    "line": [f'print("é 🚀")\n!{START} --run_name "a b" \\\n  @'],
    "indented": [f"for n in runs:\n    !{START} --run_name {{n}} @\n"],
    "bash": [f"%%bash\nRUN='{START}'\n$RUN @"],
    "markdown": [f"# Run\n```bash\n{START} @\n```"],
    "after-a-shell-that-left": ["!cd /elsewhere", "%%bash\ncd /elsewhere\nexit", f"!{START} @"],
    "cd": ["%cd sub", f"!{START.replace(' ds', ' ../ds').replace(' train', ' ../train')} @"],
    "env": ["%env CONFIG=ds.json", f"!{START.replace('ds.json', '$CONFIG')} @"],
    "writefile": [f"%%writefile own.json\n{CONFIG}", f"!{START.replace('ds.json', 'own.json')} @"],
}


@pytest.mark.parametrize("options", [{}, {"indent": None, "ensure_ascii": False}], ids=["usual", "one-line"])
@pytest.mark.parametrize("cells", CELLS.values(), ids=CELLS)
def test_a_conflict_in_a_notebook_is_a_warning_at_its_place(project, cells, options):
    text = notebook(*(cell.replace("@", WRONG) for cell in cells), **options)
    report = lint(project, {"run.ipynb": text, "sub/keep": ""})
    assert said(report) == [("run.ipynb", "warning", "trainer-mismatch")]
    assert (report["findings"][0]["line"], report["findings"][0]["column"]) == place_of(text, FLAG)
    assert said(lint(project, {"run.ipynb": text.replace(WRONG, RIGHT)})) == []


@pytest.mark.parametrize(
    "cells",
    [[f"!{START} {FLAG} {{size}}"], [f"!{START} {FLAG} $size"], ["%cd /content/other", f"!{START} {WRONG}"]],
)
def test_what_python_or_another_machine_supplies_is_unknown(project, cells):
    report = lint(project, {"run.ipynb": notebook(*cells)})
    assert (said(report), len(report["launches"])) == ([], 1)


@pytest.mark.parametrize(
    "text", [f'{{"cells": ["!{START}"', f'["!{START}"]', "[" * 100_000 + '"deepspeed"'], ids=range(3)
)
def test_a_broken_notebook_is_passed_over_aloud(project, text):
    assert [(one["file"], one["what"]) for one in lint(project, {"run.ipynb": text})["unknown"]] == [
        ("run.ipynb", "file")
    ]
    assert "not a valid notebook" in project.run().err


def test_damaged_pages_give_no_crash_and_no_error(project):
    chance = random.Random(0)
    marks = [*"\\\n\r\t\0\"'`<>{}$!%#(", "```", "\n> ", "\n    ", "<<E\n", "\ud83d", "\u2028"]

    def damaged(text):
        for _ in range(chance.randrange(1, 5)):
            at = chance.randrange(len(text) + 1)
            text = text[:at] + chance.choice(marks) + text[at + chance.randrange(3) :]
        return text.replace("@", WRONG)

    files = {
        f"{n}.md": damaged(chance.choice([*PAGES.values()])).encode(errors="replace") for n in range(200)
    }
    files |= {f"{n}.ipynb": notebook(*map(damaged, chance.choice([*CELLS.values()]))) for n in range(200)}
    report = lint(project, files)
    assert {one["severity"] for one in report["findings"]} == {"warning"}
    for one in report["findings"]:
        assert one["line"] <= len(Path(one["file"]).read_bytes().splitlines())
