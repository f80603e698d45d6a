"""Directions in which a helper model is fooled, as first guesses for a model that gives only labels."""

from dataclasses import replace

import torch
from torch import Tensor

from epsball.attacks.driver import unchecked
from epsball.attacks.problem import Problem
from epsball.core.losses import Goal, rivals
from epsball.core.threats import LEVELS
from epsball.runtime.progress import ignore

_ATTACK = "auto(passes=20)"
_RADIUS = 6 / LEVELS
"""For a typical value. Only the directions are used, and they change little with it."""
_RIVALS = 3


def transfer_directions(problem: Problem) -> Tensor:
    """[images, directions, C, H, W]: the transfer attack's changes, towards the goal and towards likely classes.

    The model itself is not asked.
    """
    from epsball.attacks.catalogue import parse_attack  # which lists the searches that call this

    clean, guide = problem.clean, problem.fast_model.guide
    if guide is None:
        return clean.new_empty(len(clean), 0, *clean.shape[1:])
    goals = [problem.goal]
    if problem.goal.targets is None:
        labels = problem.goal.labels
        scores = torch.cat(guide.classifier.in_batches(len(clean), lambda rows: guide(clean[rows])))
        goals += [Goal(labels, rival, any_class=True) for rival in rivals(scores, labels, _RIVALS).T]
    threat = replace(problem.threat, eps=_RADIUS / problem.threat.per_value(clean))
    attack = parse_attack(_ATTACK).settled(guide, threat)
    changes = []
    for index, goal in enumerate(goals):
        on_guide = Problem.fresh(guide, attack.objective, threat, clean, goal, problem.rng.at("prior", index))
        changes.append(attack.search.run(on_guide, unchecked, False, None, ignore).images - clean)
    return torch.stack(changes, 1)
