"""The public interface. Everything here is also an attribute of `epsball`."""

from epsball.api.attacking import AttackResult, attack, transfer
from epsball.api.evaluating import Evaluation, evaluate
from epsball.api.generating import generate
from epsball.api.inspecting import fit_heads, gradcam
from epsball.api.jobs import Result
from epsball.api.training import Training, train
from epsball.attacks.apgd import Apgd
from epsball.attacks.ascent import Ascent
from epsball.attacks.attack import Attack
from epsball.attacks.carlini import CarliniWagner
from epsball.attacks.catalogue import PAPER_ATTACKS, parse_attack
from epsball.attacks.demon import MaxwellsDemon
from epsball.attacks.exits import SelfEnsemble, TokenRefinement
from epsball.attacks.fab import Fab
from epsball.attacks.heads import Heads
from epsball.attacks.jsma import Jsma
from epsball.attacks.nes import Nes
from epsball.attacks.objective import Edit, Objective, View
from epsball.attacks.rules import Momentum, Rule, TranslationInvariance
from epsball.attacks.square import Square
from epsball.attacks.universal import Universal
from epsball.attacks.views import DiverseInputs
from epsball.data.dataset import Dataset
from epsball.data.opening import dataset
from epsball.losses import CrossEntropy, Dlr, Goal, Margin
from epsball.messages import EpsballError, EpsballWarning
from epsball.models.loading import load
from epsball.models.model import Model
from epsball.rng import Rng

__all__ = [
    "PAPER_ATTACKS",
    "Apgd",
    "Ascent",
    "Attack",
    "AttackResult",
    "CarliniWagner",
    "CrossEntropy",
    "Dataset",
    "DiverseInputs",
    "Dlr",
    "Edit",
    "EpsballError",
    "EpsballWarning",
    "Evaluation",
    "Fab",
    "Goal",
    "Heads",
    "Jsma",
    "Margin",
    "MaxwellsDemon",
    "Model",
    "Momentum",
    "Nes",
    "Objective",
    "Result",
    "Rng",
    "Rule",
    "SelfEnsemble",
    "Square",
    "TokenRefinement",
    "Training",
    "TranslationInvariance",
    "Universal",
    "View",
    "attack",
    "dataset",
    "evaluate",
    "fit_heads",
    "generate",
    "gradcam",
    "load",
    "parse_attack",
    "train",
    "transfer",
]
