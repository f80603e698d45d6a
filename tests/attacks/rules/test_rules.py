"""Rules, against torchattack or the papers' equations."""

import pytest
import torch
import torchattack
import toys
from attack_helpers import EPS, STEP, autograd_gradient, differing, ours, peer

import epsball as eb


def test_variance_tuning_equals_torchattack_given_the_same_noise(monkeypatch):
    model = toys.mixer()
    images, labels = toys.problem(model, 2)
    draws, noise = [], eb.Position.noise
    monkeypatch.setattr(eb.Position, "noise", lambda *given: draws.append(noise(*given)) or draws[-1].clone())
    result = ours(model, images, labels, "vmi")
    monkeypatch.setattr(torch.Tensor, "uniform_", lambda self, low, high: draws.pop(0))
    assert draws[0].abs().max() == pytest.approx(1.5 * EPS, rel=0.01)
    assert differing(result, peer(torchattack.VMIFGSM, model, images, labels)) < 2e-3


def test_nesterov_and_scale_invariance_follow_the_paper():
    model = toys.mixer()
    images, labels = toys.problem(model, 4)
    current, velocity = images, torch.zeros_like(images)
    for _ in range(3):
        total = sum(
            autograd_gradient(lambda x, i=i: model(x / 2**i), current + STEP * velocity, labels) for i in range(5)
        )
        velocity = velocity + total / total.abs().mean((1, 2, 3), keepdim=True)
        current = (current + STEP * velocity.sign()).clamp(0, 1)
    assert differing(ours(model, images, labels, "sim"), current) < 2e-3
    assert eb.parse_attack("mim+ni") == eb.parse_attack("nim")


def test_flat_region_samples_are_nudged_by_their_own_gradients():
    model = toys.mixer()
    images, labels = toys.problem(model, 4)
    current, memory = images, torch.zeros_like(images)
    for _ in range(3):
        found = autograd_gradient(model, current + 0.5 * EPS * memory, labels)
        memory = found / found.abs().mean((1, 2, 3), keepdim=True) - 0.9 * memory
        current = (current + STEP * found.sign()).clamp(0, 1)
    assert differing(ours(model, images, labels, "bim+mef(samples=3,radius=0,nudge=0.5)"), current) < 2e-3
