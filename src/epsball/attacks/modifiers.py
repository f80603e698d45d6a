"""The parts that follow a `+` in an attack string. A new one is a line in `MODIFIERS`."""

from epsball.attacks.edits import attention, backward, exits, maxwells_demon, smoothed
from epsball.attacks.objective import Part
from epsball.attacks.rules import momentum, sampling, smoothing
from epsball.attacks.views import blockwise, geometric, photometric
from epsball.core import losses

MODIFIERS: dict[str, Part | losses.Loss] = {
    "mi": momentum.Momentum(),
    "ni": momentum.Nesterov(),
    "vt": sampling.VarianceTuning(),
    "mef": sampling.FlatRegion(),
    "ti": smoothing.TranslationInvariance(),
    "compress": smoothing.Compression(),
    "di": geometric.DiverseInputs(),
    "dem": geometric.DiversityEnsemble(),
    "si": photometric.ScaleInvariance(),
    "admix": photometric.Admix(),
    "sia": blockwise.StructureInvariance(),
    "bsr": blockwise.BlockShuffle(),
    "ops": blockwise.RandomOperators(),
    "patchout": photometric.PatchOut(),
    "zoom": geometric.Zoom(),
    "turn": geometric.Turn(),
    "fade": photometric.Fade(),
    "noise": photometric.Noise(),
    "colour": photometric.Colour(),
    "ma": maxwells_demon.MaxwellsDemon(),
    "sgm": backward.SkipGradient(),
    "bpa": backward.SmoothBackward(),
    "smooth": smoothed.SmoothedGradients(),
    "pna": attention.PayNoAttention(),
    "tgr": attention.TokenGradientRegularisation(),
    "fpr": attention.ForwardRefinement(),
    "se": exits.SelfEnsemble(),
    "tr": exits.TokenRefinement(),
    "ce": losses.CrossEntropy(),
    "logit": losses.Logit(),
    "dlr": losses.Dlr(),
    "margin": losses.Margin(),
}
