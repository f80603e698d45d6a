"""The public interface. Everything here is also an attribute of `epsball`."""

from epsball.api.attacking import AttackResult, attack, transfer
from epsball.api.evaluating import Evaluation, evaluate
from epsball.api.generating import generate
from epsball.api.inspecting import fit_heads, gradcam
from epsball.api.jobs import Result
from epsball.api.training import Training, train
from epsball.attacks.attack import Attack
from epsball.attacks.catalogue import PAPER_ATTACKS, parse_attack
from epsball.attacks.heads import Heads
from epsball.attacks.objective import Edit, Pass, View
from epsball.attacks.rules import Position, Rule
from epsball.data.dataset import Dataset
from epsball.data.opening import dataset
from epsball.losses import Goal
from epsball.messages import EpsballError, EpsballWarning
from epsball.models.loading import load
from epsball.models.model import Model
from epsball.rng import Rng
from epsball.team import teamwork

__all__ = [
    "PAPER_ATTACKS",
    "Attack",
    "AttackResult",
    "Dataset",
    "Edit",
    "EpsballError",
    "EpsballWarning",
    "Evaluation",
    "Goal",
    "Heads",
    "Model",
    "Pass",
    "Position",
    "Result",
    "Rng",
    "Rule",
    "Training",
    "View",
    "attack",
    "dataset",
    "evaluate",
    "fit_heads",
    "generate",
    "gradcam",
    "load",
    "parse_attack",
    "teamwork",
    "train",
    "transfer",
]
