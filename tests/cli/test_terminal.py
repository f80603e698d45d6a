"""Options, exit codes, progress in a log, and text that stays text."""

import base64
import errno
import itertools
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import toys

import epsball as eb
from epsball.runtime import progress

CNN = f"{toys.__file__}:cnn"
CONTROLS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202e]")


@pytest.fixture
def data(tmp_path):
    return toys.save_arrays(tmp_path / "data.npz", *toys.problem(toys.cnn(), 4))


@pytest.mark.parametrize(
    ("arguments", "option"),
    [
        (["evaluate", "data", "--model", "A", "--model", "B"], "--model"),
        (["attack", "data", "--model", "A", "--attack=fgsm", "--attack", "bim"], "--attack"),
        (["transfer", "data", "--source", "A", "--target", "B", "--eps", "0.1", "--eps", "0.2"], "--eps"),
        (["train", "data", "--model", "A", "--out", "a", "--out", "b"], "--out"),
        (["run", "study.toml", "--model", "net=A", "--model", "net=B"], "--model net"),
    ],
)
def test_an_option_with_two_values_is_refused(cli, arguments, option):
    code, _, errors = cli(*arguments)
    assert (code, f"{option} takes one value" in errors) == (2, True)


def test_one_value_may_be_repeated(cli, data):
    assert cli("evaluate", data, "--model", CNN, "--model", CNN, "--eps", 0, "--json", "--json")[0] == 0


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (KeyError("x"), 3),
        (EOFError("Ran out of input"), 3),
        (SystemExit(0), 3),
        (BrokenPipeError(errno.EPIPE, "Broken pipe"), 3),
        (OSError(errno.EBADF, "Bad file descriptor"), 3),
        (PermissionError(errno.EACCES, "Permission denied", "out"), 2),
        (KeyboardInterrupt(), 130),
    ],
    ids=repr,
)
def test_a_crash_has_its_own_exit_code(cli, data, error, code):
    with mock.patch.object(eb, "evaluate", side_effect=error):
        stopped, _, errors = cli("evaluate", data, "--model", CNN)
    assert stopped == code
    assert (type(error).__name__ in errors and "--debug" in errors) == (code == 3)


def test_debug_shows_the_traceback_and_keeps_the_exit_code():
    done = subprocess.run([sys.executable, "-m", "epsball", "list", "nothing", "--debug"], capture_output=True)
    assert (done.returncode, b"Traceback" in done.stderr) == (2, True)


def test_a_closed_pipe_is_no_failure():
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([sys.executable, "-m", "epsball", "list", "studies"], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_log_gets_a_line_now_and_then_and_none_for_short_work(capsys, monkeypatch):
    def log_of(seconds):
        monkeypatch.setattr(progress, "monotonic", itertools.count().__next__, raising=False)
        with progress.bar("Attacking \x1b[2J", seconds) as advance:
            for _ in range(seconds):
                advance(1)
        return capsys.readouterr().err.splitlines()

    assert log_of(5) == []
    lines = log_of(100)
    assert 3 <= len(lines) <= 5
    assert lines[0].startswith(r"Attacking \x1b[2J: 10% after ")


def test_a_command_of_many_short_stages_is_not_silent(cli, monkeypatch):
    def stages(*arguments, **options):
        for _ in range(50):
            with progress.bar("Stage", 1) as advance:
                advance(1)
        raise KeyboardInterrupt

    monkeypatch.setattr(progress, "monotonic", itertools.count().__next__, raising=False)
    monkeypatch.setattr(eb, "transfer", stages)
    assert "Stage: 100%" in cli("demo")[2]


def test_control_characters_reach_no_terminal_and_no_export(cli, data, tmp_path):
    odd = r"\u001b[2J\u009b\u0007\u202e"
    (tmp_path / "net\x1b[2J\x9b\x07\u202e.py").write_text("from toys import cnn")
    (tmp_path / "study.toml").write_text(f"""
        title = "Title{odd}"
        models = {{ own = {{ needs = "weights{odd}" }} }}
        [[transfer]]
        name = "t"
        title = "Step{odd}"
        data = "data.npz"
        sources = "net{odd}.py:cnn"
        targets = ["net{odd}.py:cnn", "own"]
        attacks = ["fgsm", "bim(steps={{n}})"]
        sweep = {{ n = [1] }}
    """)
    code, output, errors = cli("run", tmp_path / "study.toml", "--out", tmp_path / "out")
    assert code == 0
    files = [*tmp_path.glob("out/**/report.html"), *tmp_path.glob("out/**/tables/*")]
    texts = [output, errors, *(path.read_text("utf-8-sig") for path in files)]
    texts += [base64.b64decode(one).decode() for one in re.findall(r'svg\+xml;base64,([^"]*)', "".join(texts))]
    texts += [*cli("run", tmp_path / "study.toml", "--dry-run")[1:], cli("report", "no\x1b[2J")[2]]
    assert not any(CONTROLS.search(text) for text in texts)
    assert r"Step\x1b[2J" in output


def test_the_demo_replaces_no_other_result(cli, tmp_path):
    with mock.patch.object(eb, "transfer", side_effect=KeyboardInterrupt) as transfer:
        cli("demo", "--out", tmp_path)
        cli("demo")
    given = [(call.kwargs["out"], call.kwargs["overwrite"]) for call in transfer.call_args_list]
    assert given == [(tmp_path, False), (Path("epsball-demo"), True)]
