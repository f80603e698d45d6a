"""Python, the command line and study files agree on every option."""

import inspect
import json
import pydoc
from typing import Annotated
from unittest import mock

import pytest
import toys
import typer
from typer.main import get_command

import epsball as eb
from epsball import study
from epsball.api.declaring import REQUIRED, Option, declared_options, several, with_checked_options
from epsball.cli import app
from epsball.cli.parameters import for_typer
from epsball.evaluation.robustness.suites import SUITES
from epsball.generation.samplers import SAMPLERS
from epsball.runtime.devices import PRECISIONS
from epsball.study.schema import JOBS, SET_BY_THE_STUDY, STEPS

MODEL = f"{toys.__file__}:plain"
COMMANDS = get_command(app).commands
NEEDED = {"model": MODEL, "sources": MODEL, "targets": MODEL, "labeller": MODEL, "count": 1}
"""A value for each option that has no default."""
VALUES = {"eps": "0.25", "norm": "l2", "step_size": "0.1", "aim": "3", "recipe": "fgsm", "generator": "owner/name"}
"""For the options that are text."""


def command_of(kind):
    return JOBS[kind].__name__.replace("_", "-")


def flag_of(name, option):
    return f"--{option.flag or name.replace('_', '-')}"


@pytest.fixture
def front_ends(cli, tmp_path):
    """Calls one kind of job with the same options from Python, the command line and a study."""
    data = toys.save_stripes(tmp_path / "data.npz", 3)

    def python(kind, given):
        others = {"out": tmp_path / "out"} if kind == "generate" else {"images": data}
        return JOBS[kind](**needed(kind) | given, **others)

    def command_line(kind, given):
        options = declared_options(JOBS[kind])
        words = [] if kind == "generate" else [data]
        for name, value in (needed(kind) | given).items():
            words += [flag_of(name, options[name]), *([] if value is True else [value])]
        return cli(command_of(kind), *words, "--out", tmp_path / "out")

    def study_file(kind, given):
        options = declared_options(JOBS[kind])
        keys = {options[name].key or name: value for name, value in (needed(kind) | given).items()}
        keys |= {"name": "a"} if kind == "generate" else {"name": "a", "data": data.name}
        lines = [f"{key} = {json.dumps(value)}" for key, value in keys.items()]
        (tmp_path / "study.toml").write_text("\n".join([f"[[{kind}]]", *lines]))
        return study.run(tmp_path / "study.toml", tmp_path / "study")

    def needed(kind):
        options = declared_options(JOBS[kind])
        return {name: NEEDED[name] for name in options if name in NEEDED and options[name].default in (REQUIRED, None)}

    return python, command_line, study_file


@pytest.mark.parametrize("kind", JOBS)
def test_each_option_has_one_default_and_one_help(kind):
    job = getattr(eb, JOBS[kind].__name__)
    flags = {parameter.opts[0]: parameter for parameter in COMMANDS[command_of(kind)].params}
    for name, option in declared_options(job).items():
        default = None if name == "labeller" else inspect.signature(job).parameters[name].default  # it comes first
        assert f"{name}: {option.help}" in job.__doc__
        if name not in SET_BY_THE_STUDY:
            field = STEPS[kind].model_fields[option.key or name]
            assert (field.description, field.is_required()) == (option.help, default is REQUIRED)
        if (kind, name) == ("train", "out"):  # only Python can keep a trained model without a folder
            continue
        flag = flags[flag_of(name, option)]
        assert flag.help.startswith(option.help)
        assert flag.required == (default is REQUIRED)
        if not flag.required:
            assert several(flag.default) == (several(default) or [None])


@pytest.mark.parametrize("kind", JOBS)
def test_a_value_out_of_range_is_refused_everywhere(front_ends, kind):
    python, command_line, study_file = front_ends
    outside = {"ge": -1, "gt": 0, "le": 1, "lt": 0}
    for name, option in declared_options(JOBS[kind]).items():
        values = [limit + outside[comparison] for comparison, limit in option.bounds.items()]
        for value in ["other"] if option.choices else values:
            with pytest.raises(eb.EpsballError, match=f"{name}.*{value}"):
                python(kind, {name: value})
            with pytest.raises(eb.EpsballError, match=f"{name}.*{value}"):
                study_file(kind, {name: value})
            code, _, errors = command_line(kind, {name: value})
            assert code == 2
            assert (f"Unknown {name}" if option.choices else f"{flag_of(name, option)} must be") in errors


@pytest.mark.parametrize("kind", ["attack", "transfer", "evaluate", "train", "generate"])
def test_a_given_value_reaches_the_job(front_ends, kind, monkeypatch):
    given = {}
    for name, option in declared_options(JOBS[kind]).items():
        by_type = {bool: True, int: 3, float: 0.5}.get(option.written_as)
        value = option.choices[-1] if option.choices else by_type or VALUES.get(option.key or name)
        if value is not None and name not in (*SET_BY_THE_STUDY, "passes"):
            given[name] = value
    job = mock.create_autospec(JOBS[kind], side_effect=KeyboardInterrupt)
    job.__wrapped__ = JOBS[kind].__wrapped__
    monkeypatch.setattr(eb, kind, job)
    monkeypatch.setitem(JOBS, kind, job)
    _, command_line, study_file = front_ends
    command_line(kind, given)
    with pytest.raises(KeyboardInterrupt):
        study_file(kind, given)
    assert job.call_count == 2
    for call in job.call_args_list:
        assert {name: several(call.kwargs[name]) for name in given} == {name: [one] for name, one in given.items()}


def test_the_choices_are_those_that_the_work_knows():
    assert set(declared_options(eb.evaluate)["suite"].choices) == set(SUITES)
    assert set(declared_options(eb.generate)["sampler"].choices) == set(SAMPLERS)
    assert set(declared_options(eb.attack)["precision"].choices) == {"auto", *PRECISIONS}


def test_a_new_job_is_its_function_and_a_call_to_it():
    @with_checked_options
    def job(rounds: Annotated[int, Option("How often.", ge=1)] = 3, hidden: bool = False):
        """Does a thing."""
        calls.append(rounds)

    def command(**options):
        job(**options)

    calls = []
    alone = typer.Typer(add_completion=False)
    alone.command()(for_typer(command, job))
    alone([], standalone_mode=False)
    alone(["--rounds", "5"], standalone_mode=False)
    assert calls == [3, 5]
    assert [parameter.opts for parameter in get_command(alone).params] == [["--rounds"]]
    assert "job(rounds: int = 3, hidden: bool = False)" in pydoc.plaintext.document(job)
    with pytest.raises(eb.EpsballError, match="`rounds` must be at least 1, not 0"):
        job(0)
