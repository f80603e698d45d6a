"""Attack strings: a base and `+` modifiers, each with options in brackets, as in "mim(steps=50)+ma(keep=0.9)".

A new search is a line in `BASES`.
"""

import inspect
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from epsball.attacks.attack import Attack
from epsball.attacks.driver import Search
from epsball.attacks.modifiers import MODIFIERS
from epsball.attacks.rules.momentum import Momentum
from epsball.attacks.searches import anneal, apgd, apgd_l1, ascent, auto, cw, fab, jsma, nes, square, universal
from epsball.attacks.searches.function import AttackFunction, Function
from epsball.attacks.searches.labels import cgba, rays
from epsball.attacks.searches.minimising import ddn, deepfool, fmn, nearest, pdpgd, sigma_zero
from epsball.core.grammar import FILE_PART, configured, from_file, options_of, spelled, terms
from epsball.core.threats import Threat
from epsball.runtime.messages import require, unknown


@dataclass(frozen=True)
class Base:
    summary: str
    attack: Attack = field(default_factory=Attack)
    modifiers: tuple[str, ...] = ()
    named_after: str | None = None
    """The modifier that takes the base's other options, as in bsr(copies=5). By default, the one of its own name."""


BASES = {
    "auto": Base("The strongest composition that we know for the source, in 40 passes", Attack(auto.Auto())),
    "fgsm": Base(
        "One step to the edge of the ball (Goodfellow et al., 2015)",
        Attack(ascent.Ascent(steps=1), fixed=("steps", "step_size")),
    ),
    "bim": Base("Repeated small steps (Kurakin et al., 2017)"),
    "pgd": Base("bim from a random start (Madry et al., 2018)", Attack(ascent.Ascent(random_start=True))),
    "mim": Base("bim with momentum (Dong et al., 2018)", modifiers=("mi",)),
    "dim": Base("mim+di", modifiers=("mi", "di")),
    "tim": Base("mim+ti", modifiers=("mi", "ti")),
    "nim": Base("bim+ni", modifiers=("ni",)),
    "sim": Base("nim+si", modifiers=("ni", "si")),
    "vmi": Base("mim+vt", modifiers=("mi", "vt"), named_after="vt"),
    "admix": Base("mim+admix+si", modifiers=("mi", "admix", "si")),
    "dem": Base("mim+dem, with steps as long as eps", Attack(ascent.Ascent(share=1)), ("mi", "dem")),
    "mef": Base("bim+mi(decay=0.5)+mef", Attack(ascent.Ascent(20, share=0.1, rules=(Momentum(0.5),))), ("mef",)),
    "pna": Base("mim+pna+patchout", modifiers=("mi", "pna", "patchout")),
    **{name: Base(f"mim+{name}", modifiers=("mi", name)) for name in ("sia", "bsr", "ops", "sgm", "bpa", "tgr", "fpr")},
    "apgd": Base("Auto-PGD, which needs no step size (Croce and Hein, 2020)", Attack(apgd.Apgd())),
    "apgd-ce": Base("apgd, by its name in AutoAttack", Attack(apgd.Apgd())),
    "apgd-dlr": Base("apgd+dlr", Attack(apgd.Apgd()), ("dlr",)),
    "apgd-t": Base("apgd+dlr, aimed at each likely class in turn", Attack(apgd.Apgd(), rivals=9), ("dlr",)),
    "apgd-l1": Base("apgd under l1, with sparse steps (Croce and Hein, 2021)", Attack(apgd_l1.ApgdL1())),
    "anneal": Base(
        "Shrinking steps on smoothed gradients, which find what apgd misses",
        Attack(anneal.Anneal()),
        ("smooth", "margin"),
        named_after="smooth",
    ),
    "fab": Base(
        "Targeted FAB, which walks the boundary (Croce and Hein, 2020)", Attack(fab.Fab(), rivals=9), ("margin",)
    ),
    "square": Base("Random search on scores alone (Andriushchenko et al., 2020)", Attack(square.Square()), ("margin",)),
    "nes": Base("Gradients estimated from scores alone (Ilyas et al., 2018)", Attack(nes.Nes()), ("margin",)),
    "cw": Base("The smallest L2 change (Carlini and Wagner, 2017)", Attack(cw.CarliniWagner()), ("margin",)),
    "nearest": Base(
        "The smallest change that we can find, in any norm",
        Attack(nearest.NearestBoundary()),
        ("smooth(width=1.2,until=0.5)", "margin"),
        "smooth",
    ),
    "deepfool": Base(
        "Steps to the nearest linearised boundary (Moosavi-Dezfooli et al., 2016)",
        Attack(deepfool.DeepFool()),
        ("margin",),
    ),
    "ddn": Base("The smallest L2 change, by decoupled direction and norm (Rony et al., 2019)", Attack(ddn.Ddn())),
    "fmn": Base("The smallest change in any norm (Pintor et al., 2021)", Attack(fmn.Fmn()), ("margin",)),
    "pdpgd": Base(
        "The smallest change, by proximal steps (Matyasko and Chau, 2021)", Attack(pdpgd.Pdpgd()), ("margin",)
    ),
    "sigma-zero": Base("The fewest changed values (Cinà et al., 2025)", Attack(sigma_zero.SigmaZero()), ("margin",)),
    "cgba": Base("The smallest L2 change, from labels alone (Reza et al., 2023)", Attack(cgba.Cgba())),
    "rays": Base("The smallest L-inf change, from labels alone (Chen and Gu, 2020)", Attack(rays.Rays())),
    "sparse-rs": Base("square, by its name under l0 (Croce et al., 2022)", Attack(square.Square()), ("margin",)),
    "jsma": Base("Few changed values, under l0 (Papernot et al., 2016)", Attack(jsma.Jsma())),
    "uap": Base("One perturbation for all images (Moosavi-Dezfooli et al., 2017)", Attack(universal.Universal())),
}

PAPER_ATTACKS = tuple(
    base + exits + mask
    for base in ("bim", "mim", "bim+di", "bim+ti")
    for exits in ("", "+se", "+tr")
    for mask in ("", "+ma")
)
"""The 24 rows of Table 1 of Lyu et al. (2024)."""


def parse_attack(attack: str | Attack | AttackFunction, home: Path | None = None) -> Attack:
    """What an attack string stands for. The paths of parts in the user's own files start at `home`."""
    if isinstance(attack, Attack):
        return attack
    if callable(attack):
        search = Function(function=attack)
        return Attack(search, name=search.name)
    require(
        isinstance(attack, str), f"An attack is a string such as 'mim+ma', an Attack or a function, not {attack!r}."
    )
    (first, options), *added = terms(spelled(attack), "mim+se+ma(keep=0.9)")
    built, implied = _base(first, options, home)
    seen = set()
    for name, options in [*implied, *added]:
        if FILE_PART.match(name):
            part = from_file(name, home, _as_modifier)
        elif name in MODIFIERS:
            require(name not in seen, f"{attack!r} has {name} twice, counting its base's parts.")
            part = MODIFIERS[name]
        else:
            raise unknown("attack modifier", name, MODIFIERS)
        seen.add(name)
        built = built.including(configured(part, name, options), name)
    return replace(built, name="".join(attack.lower().split()))


def label_attack(threat: Threat, within_budget: bool = False) -> Attack | None:
    """The best attack that needs only labels, if there is one for this threat."""
    attacks = (parse_attack(name).with_search(within_budget=within_budget) for name in ("cgba", "rays"))
    return next((attack for attack in attacks if attack.search.fits(threat)), None)


def without_files(attack: str) -> str:
    """A stand-in that parses without running the user's files: their modifiers go, and their base becomes pgd."""
    return FILE_PART.sub(lambda found: "" if found[0].startswith("+") else "pgd", attack)


def _base(name: str, options: dict[str, str], home: Path | None) -> tuple[Attack, list[tuple[str, dict[str, str]]]]:
    """The base's attack and the modifiers that it implies, with each option where it belongs."""
    require(name not in MODIFIERS or name in BASES, f"{name} is a modifier. Start with a base, as in 'mim+{name}'.")
    base = Base(name, Attack(from_file(name, home, _as_search))) if FILE_PART.match(name) else BASES.get(name)
    if base is None:
        raise unknown("attack", name, BASES)
    implied = dict(terms(modifier, modifier)[0] for modifier in base.modifiers)
    if (namesake := base.named_after or name) in implied:
        implied[namesake] |= {key: options.pop(key) for key in options_of(MODIFIERS[namesake]) if key in options}
    cascade: dict[str, str] = {key: options.pop(key) for key in ("restarts", "rivals", "passes") if key in options}
    search = configured(base.attack.search, name, options)
    attack = replace(base.attack, search=search, name=name, fixed=(*base.attack.fixed, *options))
    return configured(attack, name, cascade), list(implied.items())


def _as_search(defined: Any) -> Any:
    search = defined() if isinstance(defined, type) else defined
    if callable(search) and _takes_four_arguments(search):
        return Function(function=search)
    require(
        isinstance(search, Search),
        f"{search!r} is no Search, and no function of (model, images, labels, eps). "
        "A modifier follows a base, as in 'mim+file.py:Name'.",
    )
    return search


def _takes_four_arguments(function: Any) -> bool:
    try:
        inspect.signature(function).bind("model", "images", "labels", "eps")
    except TypeError:
        return False
    return True


def _as_modifier(defined: Any) -> Any:
    part = defined() if isinstance(defined, type) else defined
    require(callable(part) or hasattr(part, "added_to"), f"{part!r} is no View, Edit, Rule or loss.")
    return part
