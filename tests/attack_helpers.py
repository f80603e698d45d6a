"""What the tests of attacks share: our results, and those of plain autograd and of torchattack."""

import copy
import re
from dataclasses import replace
from pathlib import Path

import torch
import toys
from torch.nn import functional as F

import epsball as eb
from epsball import parts
from epsball.models.diagnostics import diagnose
from epsball.models.fast.tuning import tune

EPS, STEP = 8 / 255, 1 / 255


def ours(model, images, labels, attack, steps=3, **options):
    return eb.attack(
        model, images, labels, attack, eps=EPS, step_size=STEP, steps=steps, precision="fp32", **options
    ).images


def peer(kind, model, images, labels, steps=3, **options):
    attack = kind(copy.deepcopy(model), device=torch.device("cpu"), eps=EPS, alpha=STEP, steps=steps, **options)
    return attack(images, labels).detach()


def differing(first, second):
    return float(((first - second).abs() > 1e-6).float().mean())


def fast_model_of(model, images):
    return tune(diagnose(eb.load(model), images, "cpu"), "fp32")


def gradient(attack, model, images, labels, at=None):
    fast_model = fast_model_of(model, images)
    at = at or toys.a_pass(images, labels)
    return eb.parse_attack(attack).objective.read(fast_model, images, at, gradient=True).gradient


def autograd_gradient(forward, images, labels):
    images = images.clone().requires_grad_()
    return torch.autograd.grad(F.cross_entropy(forward(images), labels, reduction="sum"), images)[0]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4 * float(expected.detach().abs().max()))


def shorten_searches(monkeypatch):
    """A suite spends nearly all its time on images that cannot be broken."""
    for kind, most in ((parts.Square, 50), (parts.Apgd, 30), (parts.Fab, 10)):
        monkeypatch.setattr(kind, "suited_to", lambda self, _, most=most: replace(self, steps=min(self.steps, most)))


def example_file(name, folder):
    """A file of docs/extending.md, saved in the folder."""
    page = (Path(__file__).parents[1] / "docs" / "extending.md").read_text()
    (folder / name).write_text(re.search(rf'title="{name}"\n(.*?)```', page, re.DOTALL)[1])
    return folder / name
