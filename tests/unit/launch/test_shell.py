"""What the generated scripts do not cover: places, files, Slurm, damage and limits."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ds_guard.config.document import Document
from ds_guard.launch.shell.reader import read_script


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(text, follows_scripts=False):
        (tmp_path / "run.sh").write_text(text, newline="")
        return read_script(Document("run.sh", None, text), str(tmp_path), follows_scripts)

    return read


def lines(script):
    return [" ".join(word.text for word in command.words) for command in script.commands]


def typed(place):
    return place.document.text[place.span.start : place.span.end]


def messages(script):
    return [problem.message for _, problem in script.problems]


def test_nothing_is_run(read, tmp_path):
    script = read("touch a; X=$(touch b); echo 1 > c; eval 'touch d'; train `touch e` $(python -c 'f')")
    assert [path.name for path in tmp_path.iterdir()] == ["run.sh"]
    assert [word.is_known for word in script.commands[-1].words] == [True, False]


def test_a_word_points_at_where_it_was_typed(read):
    (command,) = read('LR=2e-5\nARGS="--seed 1"\ntrain $ARGS --lr $LR').commands
    assert [typed(word.place) for word in command.words] == ["train", "--seed", "1", "--lr", "2e-5"]


def test_a_default_stands_in_for_what_comes_from_outside(read):
    assert lines(read("train ${GPUS:-8} ${1:-x} $OTHER")) == ["train 8 x ${OTHER}"]


def test_no_default_is_trusted_after_unknown_settings(read):
    (command,) = read("N=1\nsource local_settings.sh\ntrain $N ${GPUS:-8}").commands
    assert [word.is_known for word in command.words] == [True, False, False]


def test_only_the_project_is_sourced(read, tmp_path_factory):
    outside = tmp_path_factory.mktemp("outside") / "settings.sh"
    outside.write_text("N=4\n")
    assert lines(read(f"source {outside}\ntrain $N")) == ["train ${N}"]


def test_a_started_script_is_followed_only_when_asked(read, tmp_path):
    (tmp_path / "inner.sh").write_text("train $1 $SHARED $OWN\n")
    text = "export SHARED=a\nOWN=b\nbash inner.sh 8\n./inner.sh 4"
    assert lines(read(text)) == ["bash inner.sh 8", "./inner.sh 4"]
    assert lines(read(text, follows_scripts=True)) == ["train 8 a ${OWN}", "train 4 a ${OWN}"]


def test_a_here_document_keeps_its_places(read):
    text = 'STAGE=3\ncat > ds.json <<EOF\n{"stage": $STAGE, "n": $N}\nEOF\ntrain ds.json'
    file = read(text).commands[0].written["ds.json"]
    assert file.text == '{"stage": 3, "n": ${N}}\n'
    assert [file.text[start:end] for start, end in file.unknown] == ["${N}"]
    assert text.startswith('"n"', file.origins[file.text.index('"n"')])


def test_slurm_headers_end_at_the_first_command(read):
    script = read(
        "#!/bin/bash\n#SBATCH -N 4  # nodes\n##SBATCH -N 9\n#SBATCH --gres=gpu:8\n"
        "srun bash -c 'train $SLURM_NNODES $SLURM_GPUS_ON_NODE $SLURM_PROCID'\n#SBATCH -N 1\n"
    )
    assert [word.text for word in script.slurm] == ["-N", "4", "--gres=gpu:8"]
    assert lines(script) == ["srun train 4 8 ${SLURM_PROCID}"]


@pytest.mark.parametrize(
    ("save", "cause"),
    [
        (lambda text: text.replace("\n", "\r\n"), "CRLF"),
        (lambda text: "\ufeff" + text, None),
        (lambda text: "\ufeff" + text.partition("\n")[2], "byte order mark"),
        (lambda text: text.replace(" ", "\t"), None),
        (lambda text: text.rstrip(), None),
    ],
)
def test_a_script_is_read_as_meant_however_it_was_saved(read, save, cause):
    script = read(save("#!/bin/bash\nN=2\ntrain --n $N \\\n --last\n"))
    assert lines(script) == ["train --n 2 --last"]
    assert [cause in message for message in messages(script)] == [True] * bool(cause)


@pytest.mark.parametrize("gap", [" \n", "\n\n", "\n  # --old 1 \\\n"])
def test_a_broken_continuation_is_named(read, gap):
    script = read(f"train --a 1 \\{gap}  --b 2\n")
    assert lines(script)[1] == "--b 2"
    assert len(script.cuts) == 1 and not script.problems


@pytest.mark.parametrize("text", ['train "a', "if true; then\ntrain", "train $(a", "done", "a )"])
def test_what_comes_before_a_syntax_error_is_read(read, text):
    script = read(f"first\n{text}\n")
    assert lines(script) == ["first"]
    assert ["syntax error" in message for message in messages(script)] == [True]


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("source run.sh", "deep"),
        ("bash run.sh", "deep"),
        ("f() { f; }; f", "deep"),
        ("A='eval $A'; eval $A", "deep"),
        ("A=xx\n" + "A=$A$A\n" * 60, "characters"),
        ("train " + "{a,b}" * 40, "characters"),
        ("f0() { :; }\n" + "".join(f"f{n + 1}() {{ f{n}; f{n}; }}\n" for n in range(25)) + "f25", "steps"),
        ("train " + "$(a " * 500 + ")" * 500, "deep"),
        ("#" * 300_000, "KiB"),
    ],
    ids=range(9),
)
def test_what_never_ends_is_refused_at_a_limit(read, text, limit):
    ((_, problem),) = read(text, follows_scripts=True).problems
    assert problem.over_limit and limit in problem.message


@pytest.mark.parametrize("loop", ["while true", "for i in {1..1000000}", "for ((;;))"])
def test_a_long_loop_is_read_and_not_refused(read, loop):
    script = read(f"n=0\n{loop}; do n=$((n + 1)); train --fixed 1 $n; done")
    assert not script.problems
    assert lines(script)[-1].startswith("train --fixed 1 ")
    assert not script.commands[-1].words[-1].is_known


def test_loops_that_wait_leave_rounds_for_the_others(read):
    waiting = "wait_for_gpu() { while true; do if nvidia-smi; then return; fi; sleep 1; done; }\n"
    script = read(waiting + "wait_for_gpu\n" * 10 + "for n in 1 2; do train $n; done")
    assert lines(script)[-2:] == ["train 1", "train 2"]


WORDS = """if then else fi for in do done while case esac function local export eval source cat echo printf cd
read shift set unset srun bash -c x A A= A+= $A ${A ${#A ${!A} $( $(( (( )) [[ ]] << <<- EOF && || ;; :- %% //
.. 0 1 -1 $@ $1 %d %5s"""
PIECES = [
    *WORDS.split(),
    *" \n\t;&|<>(){}[]$\\'\"`#*?=,~!@:/",
]


def test_any_text_is_read_without_a_traceback(tmp_path):
    @given(st.lists(st.tuples(st.sampled_from(PIECES), st.sampled_from(["", " "])), max_size=25))
    def check(pieces):
        text = "".join(map("".join, pieces))
        script = read_script(Document("run.sh", None, text), str(tmp_path))
        spans = [word.place.span for command in script.commands for word in command.words]
        spans += [problem.span for _, problem in script.problems]
        assert all(0 <= start <= end <= len(text) for start, end in spans)

    check()


def test_the_rest_of_a_costly_sweep_is_read_as_one_round(read, tmp_path):
    (tmp_path / "job.sh").write_text("# settings\n" * 2000 + "train --fixed 1 $1\n")
    script = read("for a in {1..16}; do for b in {1..15}; do bash job.sh $a-$b; done; done", True)
    assert not script.problems
    assert lines(script)[0] == "train --fixed 1 1-1"
    assert len(script.commands) < 32
    assert not script.commands[-1].words[-1].is_known


def test_a_log_for_each_of_many_launches_passes_no_limit(read):
    script = read("".join(f"train {index} > {index}.log\n" for index in range(1000)))
    assert not script.problems
    assert [len(command.written) for command in script.commands] == list(range(1000))


def test_a_command_sees_only_the_files_of_its_own_branch(read):
    first, second = read("if [ -f x ]; then echo 1 > a; train; else echo 2 > b; train; fi").commands
    assert (list(first.written), list(second.written)) == (["a"], ["b"])
