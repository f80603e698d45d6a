"""The stages of the fast and the thorough suite under l1, l0 and pixels, whose balls small steps cannot cross."""

import torch
from torch import Tensor

from epsball.attacks.catalogue import parse_attack
from epsball.core.batch import rows_where
from epsball.core.threats import L0, Threat
from epsball.evaluation.robustness.stages import THOROUGH, Effort
from epsball.evaluation.robustness.state import EvaluationState
from epsball.models.fast.model import FastModel

_NEAREST = 16


def sparse_stages(state: EvaluationState, model: FastModel, threat: Threat, effort: Effort) -> Tensor:
    """Returns by what share of the budget each image's smallest known change exceeds it."""
    is_thorough = effort is THOROUGH
    state.begin("Smallest change", threat)
    survivors = state.survivors()
    excess = torch.zeros(len(state.labels))
    left_over = state.attack(parse_attack("nearest" if is_thorough else "nearest(within_budget=true)"), model)
    excess[survivors] = (-left_over).nan_to_num(posinf=0)  # where it found nothing at all, it is not to be trusted

    if isinstance(threat, L0):
        others = {"Sigma-zero": f"sigma-zero(steps={1000 if is_thorough else 300},within_budget=true)"}
    else:
        others = {"L1-APGD-CE": "apgd-l1", "L1-APGD-T": f"apgd-l1(rivals={effort.always_ranked})+dlr"}
    reach = effort.close_call
    for name, attack in others.items():
        state.begin(name, threat)
        is_waiting = state.robust.clone()
        ranks = excess.masked_fill(~is_waiting, torch.inf).argsort(stable=True).argsort()
        chosen = (ranks < _NEAREST) | (excess <= reach)
        while len(wave := rows_where(chosen & is_waiting)):
            state.attack(parse_attack(attack), model, wave)
            is_waiting[wave] = False
            reach = max(reach, effort.safety * float((excess[wave] * ~state.robust[wave]).max()))
            chosen = excess <= reach
    return excess
