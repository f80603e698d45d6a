"""The dataclasses that attack strings stand for, as in `eb.Attack(parts.Ascent(20)) + parts.Momentum()`."""

from epsball.attacks.apgd import Apgd
from epsball.attacks.ascent import Ascent
from epsball.attacks.attention import ForwardRefinement, PayNoAttention, TokenGradientRegularisation
from epsball.attacks.auto import Auto
from epsball.attacks.backward import SkipGradient, SmoothBackward
from epsball.attacks.carlini import CarliniWagner
from epsball.attacks.demon import MaxwellsDemon
from epsball.attacks.exits import SelfEnsemble, TokenRefinement
from epsball.attacks.fab import Fab
from epsball.attacks.jsma import Jsma
from epsball.attacks.mosaics import BlockShuffle, RandomOperators, StructureInvariance
from epsball.attacks.nes import Nes
from epsball.attacks.objective import Objective
from epsball.attacks.rules import Compression, FlatRegion, Momentum, Nesterov, TranslationInvariance, VarianceTuning
from epsball.attacks.square import Square
from epsball.attacks.tones import Admix, Colour, Fade, Noise, PatchOut, ScaleInvariance
from epsball.attacks.universal import Universal
from epsball.attacks.views import DiverseInputs, DiversityEnsemble, Turn, Zoom
from epsball.losses import CrossEntropy, Dlr, Logit, Margin

__all__ = [
    "Admix",
    "Apgd",
    "Ascent",
    "Auto",
    "BlockShuffle",
    "CarliniWagner",
    "Colour",
    "Compression",
    "CrossEntropy",
    "DiverseInputs",
    "DiversityEnsemble",
    "Dlr",
    "Fab",
    "Fade",
    "FlatRegion",
    "ForwardRefinement",
    "Jsma",
    "Logit",
    "Margin",
    "MaxwellsDemon",
    "Momentum",
    "Nes",
    "Nesterov",
    "Noise",
    "Objective",
    "PatchOut",
    "PayNoAttention",
    "RandomOperators",
    "ScaleInvariance",
    "SelfEnsemble",
    "SkipGradient",
    "SmoothBackward",
    "Square",
    "StructureInvariance",
    "TokenGradientRegularisation",
    "TokenRefinement",
    "TranslationInvariance",
    "Turn",
    "Universal",
    "VarianceTuning",
    "Zoom",
]
