"""Everything that is an attribute of `epsball`."""

from epsball.api import attack, compare, distance, evaluate, export, fit_heads, generate, gradcam, train, transfer
from epsball.api.results import AttackResult, Comparison, Distances, Evaluation, Result, Training
from epsball.attacks.attack import Attack
from epsball.attacks.catalogue import PAPER_ATTACKS, parse_attack
from epsball.attacks.driver import Search, SearchState
from epsball.attacks.edits.heads import Heads
from epsball.attacks.objective import Edit, Pass, View
from epsball.attacks.problem import Problem
from epsball.attacks.rules import Position, Rule
from epsball.core.losses import Goal
from epsball.core.rng import Rng
from epsball.core.threats import Threat
from epsball.data.dataset import Dataset
from epsball.data.loading import dataset
from epsball.models.capabilities import Capabilities
from epsball.models.loading.load import load
from epsball.models.model import Model
from epsball.runtime.distributed import teamwork
from epsball.runtime.messages import EpsballError, EpsballWarning

__all__ = [
    "PAPER_ATTACKS",
    "Attack",
    "AttackResult",
    "Capabilities",
    "Comparison",
    "Dataset",
    "Distances",
    "Edit",
    "EpsballError",
    "EpsballWarning",
    "Evaluation",
    "Goal",
    "Heads",
    "Model",
    "Pass",
    "Position",
    "Problem",
    "Result",
    "Rng",
    "Rule",
    "Search",
    "SearchState",
    "Threat",
    "Training",
    "View",
    "attack",
    "compare",
    "dataset",
    "distance",
    "evaluate",
    "export",
    "fit_heads",
    "generate",
    "gradcam",
    "load",
    "parse_attack",
    "teamwork",
    "train",
    "transfer",
]
