"""What `auto` is made of for each kind of source."""

from dataclasses import dataclass, replace
from functools import reduce

from epsball.attacks.attack import Attack
from epsball.attacks.modifiers import MODIFIERS
from epsball.attacks.searches.ascent import Ascent
from epsball.core.grammar import configured, terms
from epsball.core.threats import Threat
from epsball.models.fast.model import FastModel

_SMALL_SIDE = 96
_LIGHT_MASK = configured(MODIFIERS["ma"], "ma", {"keep": "0.99"})
"""On top of the views of `auto`, a mask of the usual strength costs up to 13 points."""


@dataclass(frozen=True)
class Composition:
    """mim with a step of `share` eps, and more modifiers."""

    share: float | None
    modifiers: str

    def __str__(self) -> str:
        return f"mim(share={self.share}){self.modifiers}" if self.share else "mim"

    def joined_by(self, attack: Attack, search: Ascent, fast_model: FastModel) -> Attack:
        """The user's attack, whose search this is, after those of our parts that it has none of the same type of."""
        members = fast_model.members
        users = [*search.rules, *attack.objective.views, *attack.objective.edits]
        if all(member.blocks.family != "mixer" for member in members):
            users = [_LIGHT_MASK if part == MODIFIERS["ma"] else part for part in users]  # type: ignore[misc]
        ours = [configured(MODIFIERS[name], name, options) for name, options in terms(f"mi{self.modifiers}", "")]

        composed = attack.with_objective(views=(), edits=()).with_search(rules=(), share=search.share or self.share)
        for part in ours:
            if type(part) not in map(type, users):
                composed += part
        fitting = tuple(edit for edit in composed.objective.edits if not all(map(edit.obstacle, members)))
        return replace(reduce(Attack.__add__, users, composed.with_objective(edits=fitting)), name=attack.name)


PLAIN_MIM = Composition(None, "")

# Found by benchmarks/search.py. docs/transfer.md says on which models and images.
_COMPOSITIONS = {
    "convolutions": Composition(0.6, "+fade+noise+zoom+bpa(start=0.2,pooling=false)+sgm(decay=0.5)+compress"),
    "convnext": Composition(0.6, "+fade+noise+zoom+sgm(decay=0.7)+compress"),
    "swin": Composition(0.6, "+fade+noise+zoom(smallest=0.7)+sgm(decay=0.7)+pna+compress"),
    "tokens": Composition(0.6, "+fade+zoom(smallest=0.7,stretch=1)+sgm(decay=0.7)+pna+compress"),
    "small": Composition(0.5, "+fade+noise+zoom(smallest=0.9,largest=1.1,stretch=1.1)+bpa(start=0)"),
}


def composition_for(fast_model: FastModel, threat: Threat) -> Composition:
    composition = _COMPOSITIONS[_kind(fast_model)]
    if threat.steps_by_sign:  # any other step needs the gradient's true sizes
        return composition
    return replace(composition, modifiers=composition.modifiers.replace("+compress", ""))


def _kind(fast_model: FastModel) -> str:
    members = fast_model.members
    if min(fast_model.classifier.example.shape[-2:]) < _SMALL_SIDE:
        return "small"
    if (families := {member.blocks.family for member in members}) in ({"swin"}, {"convnext"}):
        return families.pop()
    tokens = all(member.classifier.anatomy.attentions or member.blocks.family == "mixer" for member in members)
    return "tokens" if tokens else "convolutions"
