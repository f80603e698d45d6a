"""Attack strings: a base and `+` modifiers, each with options in brackets, as in "mim(steps=50)+ma(keep=0.9)"."""

import re
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any

from epsball.attacks.attack import Attack, Part
from epsball.attacks.edits.attention import ForwardRefinement, PayNoAttention, TokenGradientRegularisation
from epsball.attacks.edits.backward import SkipGradient, SmoothBackward
from epsball.attacks.edits.exits import SelfEnsemble, TokenRefinement
from epsball.attacks.edits.maxwells_demon import MaxwellsDemon
from epsball.attacks.objective import Edit, Exits
from epsball.attacks.rules import (
    Compression,
    FlatRegion,
    Momentum,
    Nesterov,
    Rule,
    TranslationInvariance,
    VarianceTuning,
)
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
from epsball.core.grammar import configured, options_of, terms
from epsball.core.losses import CrossEntropy, Dlr, Logit, Margin
from epsball.runtime.messages import require, unknown
from epsball.runtime.user_files import built_from


@dataclass(frozen=True)
class Base:
    summary: str
    attack: Attack = field(default_factory=Attack)
    modifiers: tuple[str, ...] = ()


BASES = {
    "auto": Base("The strongest composition that we know for the source, in 40 passes", Attack(Auto())),
    "fgsm": Base("One step to the edge of the ball (Goodfellow et al., 2015)", Attack(Ascent(steps=1))),
    "bim": Base("Repeated small steps (Kurakin et al., 2017)"),
    "pgd": Base("bim from a random start (Madry et al., 2018)", Attack(Ascent(random_start=True))),
    "mim": Base("bim with momentum (Dong et al., 2018)", modifiers=("mi",)),
    "dim": Base("mim+di", modifiers=("mi", "di")),
    "tim": Base("mim+ti", modifiers=("mi", "ti")),
    "nim": Base("bim+ni", modifiers=("ni",)),
    "sim": Base("nim+si", modifiers=("ni", "si")),
    "vmi": Base("mim+vt", modifiers=("mi", "vt")),
    "admix": Base("mim+admix+si", modifiers=("mi", "admix", "si")),
    "dem": Base("mim+dem, with steps as long as eps", Attack(Ascent(share=1)), ("mi", "dem")),
    "mef": Base("bim+mi(decay=0.5)+mef", Attack(Ascent(20, share=0.1, rules=(Momentum(0.5),))), ("mef",)),
    "pna": Base("mim+pna+patchout", modifiers=("mi", "pna", "patchout")),
    **{name: Base(f"mim+{name}", modifiers=("mi", name)) for name in ("sia", "bsr", "ops", "sgm", "bpa", "tgr", "fpr")},
    "apgd": Base("Auto-PGD, which needs no step size (Croce and Hein, 2020)", Attack(Apgd())),
    "apgd-ce": Base("apgd, by its name in AutoAttack", Attack(Apgd())),
    "apgd-dlr": Base("apgd+dlr", Attack(Apgd()), ("dlr",)),
    "apgd-t": Base("apgd+dlr, aimed at each likely class in turn", Attack(Apgd(), rivals=9), ("dlr",)),
    "fab": Base("Targeted FAB, which walks the boundary (Croce and Hein, 2020)", Attack(Fab(), rivals=9), ("margin",)),
    "square": Base("Random search on scores alone (Andriushchenko et al., 2020)", Attack(Square()), ("margin",)),
    "nes": Base("Gradients estimated from scores alone (Ilyas et al., 2018)", Attack(Nes()), ("margin",)),
    "cw": Base("The smallest L2 change (Carlini and Wagner, 2017)", Attack(CarliniWagner()), ("margin",)),
    "jsma": Base("Few changed values, under l0 (Papernot et al., 2016)", Attack(Jsma())),
    "uap": Base("One perturbation for all images (Moosavi-Dezfooli et al., 2017)", Attack(Universal())),
}

MODIFIERS: dict[str, Part] = {
    "mi": Momentum(),
    "ni": Nesterov(),
    "vt": VarianceTuning(),
    "mef": FlatRegion(),
    "ti": TranslationInvariance(),
    "compress": Compression(),
    "di": DiverseInputs(),
    "dem": DiversityEnsemble(),
    "si": ScaleInvariance(),
    "admix": Admix(),
    "sia": StructureInvariance(),
    "bsr": BlockShuffle(),
    "ops": RandomOperators(),
    "patchout": PatchOut(),
    "zoom": Zoom(),
    "turn": Turn(),
    "fade": Fade(),
    "noise": Noise(),
    "colour": Colour(),
    "ma": MaxwellsDemon(),
    "sgm": SkipGradient(),
    "bpa": SmoothBackward(),
    "pna": PayNoAttention(),
    "tgr": TokenGradientRegularisation(),
    "fpr": ForwardRefinement(),
    "se": SelfEnsemble(),
    "tr": TokenRefinement(),
    "ce": CrossEntropy(),
    "logit": Logit(),
    "dlr": Dlr(),
    "margin": Margin(),
}

PAPER_ATTACKS = tuple(
    base + exits + mask
    for base in ("bim", "mim", "bim+di", "bim+ti")
    for exits in ("", "+se", "+tr")
    for mask in ("", "+ma")
)
"""The 24 rows of Table 1 of Lyu et al. (2024)."""


FILE_PART = re.compile(r"\+\s*([^+()]+\.py):(\w+)(\([^()]*\))?")
"""A modifier from the user's own file, as in "mim+parts.py:Blur(radius=2)"."""


def parse_attack(attack: str | Attack, home: Path | None = None) -> Attack:
    """What an attack string stands for. The paths of parts in the user's own files start at `home`."""
    if isinstance(attack, Attack):
        return attack
    require(isinstance(attack, str), f"An attack is a string such as 'mim+ma', or an Attack, not {attack!r}.")
    name = re.sub(r"\s", "", attack).lower()
    known, files = dict(MODIFIERS), list(FILE_PART.finditer(attack))
    numbers = count()
    text = re.sub(r"\s", "", FILE_PART.sub(lambda found: f"+file-{next(numbers)}{found[3] or ''}", attack)).lower()
    (first, options), *rest = terms(text, "mim+se+ma(keep=0.9)")
    for number, found in enumerate(files):
        known[f"file-{number}"] = built_from((home or Path()) / Path(found[1]).expanduser(), found[2], _as_part)
    if first not in BASES:
        require(first not in MODIFIERS, f"{first} is a modifier. Start with a base attack, as in 'mim+{first}'.")
        raise unknown("attack", first, BASES)
    base = BASES[first]
    cascade: dict[str, str] = {key: options.pop(key) for key in ("restarts", "rivals", "passes") if key in options}
    built = configured(base.attack, first, cascade)
    # A base that is named after its modifier passes that modifier's options on, as in bsr(copies=5).
    own_part = "vt" if first == "vmi" else first
    passed = options_of(MODIFIERS[own_part]) if own_part in base.modifiers else {}
    own = {key: options.pop(key) for key in passed if key in options}
    built = replace(built, search=configured(built.search, first, options), name=first)
    modifiers = [*((implied, own if implied == own_part else {}) for implied in base.modifiers), *rest]
    for index, (modifier, options) in enumerate(modifiers):
        if modifier not in known:
            raise unknown("attack modifier", modifier, MODIFIERS)
        require(modifier not in dict(modifiers[:index]), f"{attack!r} has {modifier} twice, counting its base's parts.")
        built = built.including(configured(known[modifier], modifier, options), modifier)
    return replace(built, name=name)


def _as_part(defined: Any) -> Part:
    part = defined() if isinstance(defined, type) else defined
    require(callable(part) or isinstance(part, Edit | Exits | Rule), f"{part!r} is no View, Edit, Rule or loss.")
    return part  # type: ignore[no-any-return]
