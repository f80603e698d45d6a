"""A user's own search: the one in the docs."""

import runpy

import pytest
import torch
import toys
from attack_helpers import example_file, shorten_searches

import epsball as eb
from epsball import parts
from epsball.attacks.driver import Outcome


@pytest.fixture
def file(tmp_path):
    return example_file("simba.py", tmp_path)


def test_it_takes_under_40_lines(file):
    assert len(file.read_text().splitlines()) < 40


@pytest.mark.parametrize(("norm", "order", "eps"), [("linf", torch.inf, 0.05), ("l2", 2, 1.5)])
def test_it_fools_a_model_without_gradients_within_the_budget(file, norm, order, eps):
    model = toys.cnn()
    images, labels = toys.problem(model, 16)
    scores = eb.load(model, capabilities={"access": "scores"})
    short, long = (
        eb.attack(scores, images, labels, f"{file}:Simba(steps={steps})+margin", norm=norm, eps=eps, steps=7)
        for steps in (1, 30)
    )
    assert long.success.sum() >= short.success.sum() + 4
    assert long.queries.min() < long.queries.max() <= 61  # solved images leave early
    assert (long.images - images).flatten(1).norm(order, dim=1).max() <= eps + 1e-6
    assert torch.equal(long.success, toys.answers(model, long.images) != labels)


def test_it_is_the_same_in_python_and_on_the_command_line(file, cli, tmp_path):
    model, images = toys.cnn(), toys.pictures(4)
    search = runpy.run_path(file)["Simba"](steps=5, grid=4)
    name = f"{file}:Simba(steps=5, grid=4, restarts=2)"
    by_name = eb.attack(model, images, None, name)
    assert torch.equal(by_name.images, eb.attack(model, images, None, eb.Attack(search, restarts=2)).images)
    data = toys.save_arrays(tmp_path / "data.npz", images, None)
    assert cli("attack", data, "--model", f"{toys.__file__}:cnn", "--attack", name, "--out", tmp_path / "out")[0] == 0


def test_it_joins_an_evaluation(file, monkeypatch):
    shorten_searches(monkeypatch)
    model = toys.cnn()
    images, labels = toys.problem(model)
    suite = eb.evaluate(model, images, labels, eps=0.05)
    for kind in (parts.Apgd, parts.Square):  # so that the suite finds nothing
        monkeypatch.setattr(kind, "run", lambda self, problem, *_: Outcome.unchanged(problem))
    alone = eb.evaluate(model, images, labels, eps=0.05, attacks=[f"{file}:Simba(steps=30)"])
    assert suite.robust_accuracy <= alone.robust_accuracy < 0.75
