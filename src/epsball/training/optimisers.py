"""Optimisers, their schedule, and weight averaging."""

import math
import statistics
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from epsball.runtime.devices import pick_dtype
from epsball.training.plan import Plan

_WARM_UP = 0.03
_DECAY = 0.7
"""Both are shares of a phase's steps."""
_ADAM_TO_MUON = 0.2
"""With Muon, what it does not update gets AdamW at this share of its learning rate."""


class Optimiser:
    """The rate warms up, holds, and then falls in a straight line to zero over each phase."""

    def __init__(self, network: nn.Module, head: int | None, plan: Plan, head_boost: float) -> None:
        uses_muon = plan.optimiser == "muon"
        hidden = {id(weight) for weight in _dense_weights(network) if uses_muon} - {head}
        self._matrices = [p for p in network.parameters() if p.requires_grad and id(p) in hidden]
        rest = [p for p in network.parameters() if p.requires_grad and id(p) not in hidden]
        rate = plan.learning_rate * (_ADAM_TO_MUON if uses_muon else 1)
        decay = 0 if uses_muon else plan.weight_decay
        groups: list[dict[str, Any]] = [
            {"params": [p for p in rest if p.ndim > 1 and id(p) != head], "weight_decay": decay},
            {"params": [p for p in rest if id(p) == head], "weight_decay": decay, "lr": rate * head_boost},
            {"params": [p for p in rest if p.ndim <= 1], "weight_decay": 0},
        ]
        self._optimisers: list[torch.optim.Optimizer] = [
            torch.optim.SGD(groups, rate, momentum=0.9, nesterov=True)
            if plan.optimiser == "sgd"
            else torch.optim.AdamW(groups, rate, fused=True)
        ]
        # Muon takes matrices only, so it gets flat views that share the weights' memory.
        self._views = [_as_matrix(weight.detach()) for weight in self._matrices]
        if self._views:
            muon = torch.optim.Muon if pick_dtype("auto", self._views[0].device) == torch.bfloat16 else _Fp32Muon
            self._optimisers.append(muon(self._views, plan.learning_rate, plan.weight_decay, momentum=0.9))
        self._rates = [[group["lr"] for group in optimiser.param_groups] for optimiser in self._optimisers]

    def step(self, step: int, steps: int) -> None:
        scale = min((step + 1) / (_WARM_UP * steps), 1, (1 - step / steps) / _DECAY)
        for weight, view in zip(self._matrices, self._views, strict=True):
            view.grad = None if weight.grad is None else _as_matrix(torch.empty_like(weight).copy_(weight.grad))
        for optimiser, rates in zip(self._optimisers, self._rates, strict=True):
            for group, rate in zip(optimiser.param_groups, rates, strict=True):
                group["lr"] = rate * scale
            optimiser.step()

    def state_dict(self) -> list[dict[str, Any]]:
        return [optimiser.state_dict() for optimiser in self._optimisers]

    def load_state_dict(self, states: list[dict[str, Any]]) -> None:
        for optimiser, state in zip(self._optimisers, states, strict=True):
            optimiser.load_state_dict(state)


def _dense_weights(network: nn.Module) -> list[Tensor]:
    layers = [layer for layer in network.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    return [layer.weight for layer in layers if getattr(layer, "groups", 1) == 1]


def typical_row_length(network: nn.Module) -> float:
    """The median over the layers that are not zero, as a new head is."""
    lengths = [float(weight.detach().norm()) / math.sqrt(len(weight)) for weight in _dense_weights(network)]
    return statistics.median([length for length in lengths if length > 0] or [1.0])


class _Fp32Muon(torch.optim.Muon):
    """torch's Muon, with the same state, but without its bf16, which is many times slower where it is emulated."""

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        rate = group["lr"]
        momentum = group["momentum"]
        for weight in group["params"]:
            if weight.grad is None:
                continue
            if not self.state[weight]:
                self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
            velocity = self.state[weight]["momentum_buffer"].lerp_(weight.grad, 1 - momentum)
            update = _orthogonalised(weight.grad.lerp(velocity, momentum), group)
            rows, columns = weight.shape
            weight.mul_(1 - rate * group["weight_decay"]).sub_(update, alpha=rate * math.sqrt(max(1, rows / columns)))


def _orthogonalised(matrix: Tensor, options: dict[str, Any]) -> Tensor:
    """The Newton-Schulz iteration, which brings every singular value near 1."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalised(matrix.T, options).T
    linear, cubic, quintic = options["ns_coefficients"]
    matrix = matrix / matrix.norm().clamp_min(options["eps"])
    # Each step multiplies by a polynomial of the small Gram matrix, so the wide one is needed only twice.
    gram = matrix @ matrix.T
    factors: list[Tensor] = []
    for _ in range(options["ns_steps"]):
        gram = factors[-1] @ gram @ factors[-1] if factors else gram
        factors.append(gram.addmm(gram, gram, beta=cubic, alpha=quintic))
        factors[-1].diagonal().add_(linear)
    return reduce(torch.matmul, factors) @ matrix


def _as_matrix(weight: Tensor) -> Tensor:
    return (weight if weight.is_contiguous() else weight.permute(0, 2, 3, 1)).view(len(weight), -1)


def update_moving_average(average: nn.Module, network: nn.Module, decay: float, updates: int) -> None:
    """An exponential moving average of weights and statistics, which forgets quickly while it is young.

    torch's AveragedModel counts its own updates and copies the model itself, which fails if that holds a lock.
    """
    weight = 1 - min(decay, (1 + updates) / (10 + updates))
    for mean, value in zip(average.state_dict().values(), network.state_dict().values(), strict=True):
        mean.lerp_(value, weight) if mean.is_floating_point() else mean.copy_(value)
