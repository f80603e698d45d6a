"""The losses are those of their papers."""

import math

import pytest
import torch
import toys
from torch.nn import functional as F

from epsball.training.losses import Batch, Generalised, Mart, Trades, kl_divergence


def test_trades_is_finite_on_extreme_logits():
    clean = torch.tensor([[200.0, -200, 0]], requires_grad=True)
    adversarial = torch.zeros(1, 3, requires_grad=True)
    assert kl_divergence(clean, adversarial).item() == pytest.approx(math.log(3))
    for loss in (Trades(), Mart(), Generalised()):
        value = loss(lambda logits: logits, Batch(clean, adversarial, torch.tensor([1]), 0, 1))
        value = torch.dot(*value) if isinstance(value, tuple) else value
        assert all(
            slope.isfinite().all() for slope in torch.autograd.grad(value, (clean, adversarial), materialize_grads=True)
        )


def test_losses_follow_their_papers():
    clean, adversarial = toys.pictures(2, (5, 4)) * 6
    labels = torch.tensor([0, 1, 2, 3, 0])
    batch, p, q = Batch(clean, adversarial.requires_grad_(), labels, 0, 1), clean.softmax(1), adversarial.softmax(1)
    divergence, own = (p * (p / q).log()).sum(1), F.one_hot(labels, 4).bool()
    assert Trades()(lambda z: z, batch).mean().item() == pytest.approx((-p[own].log() + 6 * divergence).mean().item())
    mart = -q[own].log() - (1 - q.masked_fill(own, 0).amax(1)).log() + 5 * divergence * (1 - p[own])
    assert Mart()(lambda z: z, batch).mean().item() == pytest.approx(mart.mean().item())
    ours, theirs = (
        torch.autograd.grad(value, adversarial)[0]
        for value in (torch.dot(*Generalised(0.5)(lambda z: z, batch)), -q[own].sqrt().sum())
    )
    torch.testing.assert_close(ours / ours.norm(), theirs / theirs.norm())
