"""The public interface. Everything here is also an attribute of `epsball`."""

from epsball.api.attacking import AttackResult, attack, transfer
from epsball.api.inspecting import fit_heads, gradcam
from epsball.api.jobs import Result
from epsball.attacks.ascent import Ascent
from epsball.attacks.attack import Attack
from epsball.attacks.catalogue import PAPER_ATTACKS, parse_attack
from epsball.attacks.demon import MaxwellsDemon
from epsball.attacks.exits import SelfEnsemble, TokenRefinement
from epsball.attacks.heads import Heads
from epsball.attacks.objective import Edit, Objective, View
from epsball.attacks.rules import Momentum, Rule, TranslationInvariance
from epsball.attacks.views import DiverseInputs
from epsball.data.dataset import Dataset
from epsball.data.opening import dataset
from epsball.losses import CrossEntropy, Goal
from epsball.messages import EpsballError, EpsballWarning
from epsball.models.loading import load
from epsball.models.model import Model
from epsball.rng import Rng

__all__ = [
    "PAPER_ATTACKS",
    "Ascent",
    "Attack",
    "AttackResult",
    "CrossEntropy",
    "Dataset",
    "DiverseInputs",
    "Edit",
    "EpsballError",
    "EpsballWarning",
    "Goal",
    "Heads",
    "MaxwellsDemon",
    "Model",
    "Momentum",
    "Objective",
    "Result",
    "Rng",
    "Rule",
    "SelfEnsemble",
    "TokenRefinement",
    "TranslationInvariance",
    "View",
    "attack",
    "dataset",
    "fit_heads",
    "gradcam",
    "load",
    "parse_attack",
    "transfer",
]
