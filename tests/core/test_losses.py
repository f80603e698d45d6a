"""Losses."""

from dataclasses import replace

import torch

import epsball as eb
from epsball import parts
from epsball.core.losses import CrossEntropy, Goal


def test_cross_entropy_keeps_its_gradient_when_saturated():
    logits = torch.tensor([[2.0, 0.5, -1], [2000, 500, -1000]], requires_grad=True)
    loss = CrossEntropy()(logits, Goal(torch.tensor([0, 0])))
    assert loss[0] == torch.nn.functional.cross_entropy(logits[0], torch.tensor(0))
    slope = torch.autograd.grad(loss.sum(), logits)[0][1]
    assert (slope / slope[1]).tolist() == [-1, 1, 0]


def test_logit_loss_raises_the_target_alone():
    logits, goal = torch.tensor([[1.0, 2, 5]]), eb.Goal(torch.tensor([2]))
    assert (parts.Logit()(logits, goal), parts.Logit()(logits, replace(goal, targets=torch.tensor([1])))) == (-5, 2)


def test_an_aimed_goal_is_reached_only_by_its_target_unless_any_class_will_do():
    goal = Goal(labels=torch.tensor([0, 0, 0]), targets=torch.tensor([1, 1, 1]))
    predicted = torch.tensor([0, 1, 2])
    assert goal.is_reached_by(predicted).tolist() == [False, True, False]
    assert replace(goal, any_class=True).is_reached_by(predicted).tolist() == [False, True, True]
