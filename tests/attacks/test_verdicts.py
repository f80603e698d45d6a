"""A success is the unmodified model's wrong answer to the image that is handed back."""

from dataclasses import dataclass

import pytest
import torch
import toys
from attack_helpers import autograd_gradient, fast_model_of

import epsball as eb
from epsball.attacks.attacker import Attacker
from epsball.core.losses import Goal
from epsball.core.threats import Linf
from epsball.models.diagnostics import diagnose
from epsball.models.fast.model import FastModel

GREY = torch.full((1, 3, 4, 4), 128 / 255)
FIRST_CLASS = torch.tensor([0])


@dataclass(frozen=True)
class Brighten(eb.Search):
    """Makes one fixed change, and claims that it works."""

    steps: int = 2
    levels: float = 0.0

    def init(self, problem):
        return eb.SearchState(problem.clean + self.levels / 255, torch.ones(len(problem.clean)))

    def step(self, state, problem, index):
        return state


def is_solved(levels, boundary, offset=0.0, quantize=False):
    """The model's answer changes once the image is `boundary` levels brighter."""

    def model(images):
        excess = images.mean((1, 2, 3)) - (128 + boundary) / 255
        return offset + torch.stack([torch.ones_like(excess), 1 + excess], 1)

    attack = eb.Attack(Brighten(levels=levels))
    attacker = Attacker(fast_model_of(model, GREY), attack, Linf(8 / 255), white_box=True, quantize=quantize)
    return bool(attacker(GREY, Goal(FIRST_CLASS), FIRST_CLASS).solved)


def test_the_fast_models_word_is_not_taken(monkeypatch):
    monkeypatch.setattr(FastModel, "__call__", lambda self, images: self.classifier.logits(images).flip(1))
    assert not is_solved(levels=1, boundary=2)
    assert is_solved(levels=3, boundary=2)


def test_a_margin_that_another_kernel_could_undo_is_no_success():
    assert not is_solved(levels=2.1, boundary=2, offset=100)
    assert is_solved(levels=3, boundary=2, offset=100)


@pytest.mark.parametrize(("levels", "boundary"), [(2.4, 2.2), (2.6, 2.8)])
def test_an_image_that_is_to_be_saved_is_judged_once_it_is_rounded(levels, boundary):
    assert is_solved(levels, boundary) == (levels > boundary)
    assert is_solved(levels, boundary, quantize=True) == (round(levels) > boundary)


def test_an_ensemble_is_attacked_and_judged_with_its_own_resize():
    ensemble = eb.load([toys.cnn(), toys.cnn()], size=8)
    images, labels = toys.problem(ensemble)
    result = eb.attack(ensemble, images, labels, "fgsm", eps="2/255", precision="fp32")
    assert result.clean_accuracy == 1
    expected = (images + 2 / 255 * autograd_gradient(ensemble, images, labels).sign()).clamp(0, 1)
    assert float(((result.images - expected).abs() > 1e-6).float().mean()) < 0.01
    assert torch.equal(result.success, toys.answers(ensemble, result.images) != labels)


def test_a_random_model_is_judged_by_its_commonest_answer():
    def mostly_right(images):
        is_wrong = torch.rand(len(images)) < 0.2
        return torch.stack([1 + images.mean((1, 2, 3)), 3 * is_wrong], 1)

    torch.manual_seed(0)
    classifier = diagnose(eb.load(mostly_right, capabilities={"random": True}), GREY, "cpu")
    assert classifier.predict(GREY.expand(200, -1, -1, -1)).float().mean() < 0.02
