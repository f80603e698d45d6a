"""Smoothed gradients, and the search that is made for them."""

from dataclasses import replace

import pytest
import torch
import toys
from attack_helpers import assert_close, fast_model_of, gradient
from torch import nn

import epsball as eb

IMAGES = toys.pictures(4)
LABELS = torch.arange(4)


def network(activation):
    layers = [nn.Conv2d(3, 8, 3), activation, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8 * 7 * 7, 10)]
    return toys.randomised(nn.Sequential(toys.Centre(), *layers))


ACTIVATIONS = [nn.ReLU(inplace=True), nn.ReLU6(), nn.LeakyReLU(0.1), nn.PReLU(init=0.2), nn.GELU(), nn.Hardswish()]


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_the_answer_is_exact_and_the_smoothing_fades_to_the_true_gradient(activation):
    model = network(activation)
    if isinstance(activation, nn.PReLU):
        activation.weight.data.fill_(0.2)
    start = toys.a_pass(IMAGES, LABELS)
    plain, smoothed = (
        eb.parse_attack(name).objective.read(fast_model_of(model, IMAGES), IMAGES, start, gradient=True)
        for name in ("bim", "bim+smooth(pooling=0,width=2)")
    )
    assert_close(smoothed.loss, plain.loss)
    assert (smoothed.gradient - plain.gradient).norm() > 0.05 * plain.gradient.norm()
    at_the_end = gradient("bim+smooth", model, IMAGES, LABELS, replace(start, progress=1.0))
    assert (at_the_end - plain.gradient).norm() < 0.03 * plain.gradient.norm()


def test_a_relu_gets_the_derivative_of_the_docstring():
    model = network(nn.ReLU())
    images = IMAGES.clone().requires_grad_()
    before = model[:2](images)
    temperature = (0.55 * 0.1**0.5 * before.abs().mean((1, 2, 3), keepdim=True)).detach()
    soft = temperature * nn.functional.softplus(before / temperature)
    logits = model[3:](before.relu().detach() + (soft - soft.detach()))
    (expected,) = torch.autograd.grad(nn.functional.cross_entropy(logits, LABELS, reduction="sum"), images)
    assert_close(gradient("bim+smooth(pooling=0)", model, IMAGES, LABELS), expected)


def test_pooling_gives_the_runner_up_a_share():
    def model(images):
        return nn.functional.max_pool2d(images, 16).flatten(1)

    labels = torch.zeros(4, dtype=torch.long)
    assert gradient("bim+smooth(pooling=0)", model, IMAGES, labels)[0, 0].count_nonzero() == 1
    assert gradient("bim+smooth", model, IMAGES, labels)[0, 0].count_nonzero() == 16 * 16


def test_it_turns_on_a_unit_that_plain_gradients_cannot_see():
    """The unit is off unless nearly every pixel rises, which no random start comes near."""

    def model(images):
        rise = (images - 0.5).flatten(1).mean(1, keepdim=True)
        return torch.cat([torch.full_like(rise, 2.0), 400 * (rise - 0.09).relu()], 1)

    grey = torch.full((3, 1, 16, 16), 0.5)
    plain, smoothed = (eb.attack(model, grey, None, name, eps=0.1) for name in ("apgd(restarts=3)", "anneal"))
    assert not plain.success.any()
    assert smoothed.success.all()


@pytest.mark.data
def test_the_thorough_suite_breaks_most_images_that_a_solver_needed(real):
    """AutoAttack breaks 3 of these 20."""
    import runpy

    nets = runpy.run_path(str(real / "models" / "nets.py"))
    images, labels = (tensor[nets["HARD_IMAGES"]] for tensor in eb.dataset(real / "mnist").tensors())
    assert eb.evaluate(nets["mnist_small"](), images, labels, eps=0.3, suite="thorough").robust.sum() <= 5
