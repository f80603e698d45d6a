"""The dataclasses that attack strings stand for, as in `eb.Attack(parts.Ascent(20)) + parts.Momentum()`."""

from epsball.attacks.edits.attention import ForwardRefinement, PayNoAttention, TokenGradientRegularisation
from epsball.attacks.edits.backward import SkipGradient, SmoothBackward
from epsball.attacks.edits.exits import SelfEnsemble, TokenRefinement
from epsball.attacks.edits.maxwells_demon import MaxwellsDemon
from epsball.attacks.edits.smoothed import SmoothedGradients
from epsball.attacks.objective import Objective
from epsball.attacks.rules.momentum import Momentum, Nesterov
from epsball.attacks.rules.sampling import FlatRegion, VarianceTuning
from epsball.attacks.rules.smoothing import Compression, TranslationInvariance
from epsball.attacks.searches.anneal import Anneal
from epsball.attacks.searches.apgd import Apgd
from epsball.attacks.searches.ascent import Ascent
from epsball.attacks.searches.auto import Auto
from epsball.attacks.searches.cw import CarliniWagner
from epsball.attacks.searches.fab import Fab
from epsball.attacks.searches.jsma import Jsma
from epsball.attacks.searches.nes import Nes
from epsball.attacks.searches.square import Square
from epsball.attacks.searches.universal import Universal
from epsball.attacks.views.blockwise import BlockShuffle, RandomOperators, StructureInvariance
from epsball.attacks.views.geometric import DiverseInputs, DiversityEnsemble, Turn, Zoom
from epsball.attacks.views.photometric import Admix, Colour, Fade, Noise, PatchOut, ScaleInvariance
from epsball.core.losses import CrossEntropy, Dlr, Logit, Margin

__all__ = [
    "Admix",
    "Anneal",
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
    "SmoothedGradients",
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
