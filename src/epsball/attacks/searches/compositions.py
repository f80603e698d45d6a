"""What `auto` is made of for each kind of source, and how a budget of passes becomes steps."""

from dataclasses import replace

from epsball.attacks.attack import Attack
from epsball.attacks.catalogue import parse_attack
from epsball.attacks.edits.maxwells_demon import MaxwellsDemon
from epsball.attacks.searches.ascent import Ascent
from epsball.attacks.searches.auto import FEWEST_STEPS, Auto
from epsball.core.threats import Threat
from epsball.models.fast.model import FastModel
from epsball.runtime.messages import note, require

_SMALL_SIDE = 96
_LIGHT_MASK = MaxwellsDemon(keep=0.99)
"""On top of the views of `auto`, a mask of the usual strength costs up to 13 points."""

# Found by benchmarks/search.py. docs/transfer.md says on which models and images.
_COMPOSITIONS = {
    "convolutions": "mim(share=0.6)+fade+noise+zoom+bpa(start=0.2,pooling=false)+sgm(decay=0.5)+compress",
    "convnext": "mim(share=0.6)+fade+noise+zoom+sgm(decay=0.7)+compress",
    "swin": "mim(share=0.6)+fade+noise+zoom(smallest=0.7)+sgm(decay=0.7)+pna+compress",
    "tokens": "mim(share=0.6)+fade+zoom(smallest=0.7,stretch=1)+sgm(decay=0.7)+pna+compress",
    "small": "mim(share=0.5)+fade+noise+zoom(smallest=0.9,largest=1.1,stretch=1.1)+bpa(start=0)",
}


def settled(attack: Attack, fast_model: FastModel, threat: Threat) -> Attack:
    """The attack as it runs on this source."""
    if not isinstance(attack.search, Auto):
        return _within_budget(attack, fast_model)
    name = _COMPOSITIONS[_kind(fast_model)]
    if threat.norm != "linf":  # only a sign step is free to ignore the gradient's size
        name = name.replace("+compress", "")
    composed = _within_budget(_composed(attack, name, fast_model), fast_model)
    if composed.search.steps < FEWEST_STEPS:
        name = "mim"
        composed = _within_budget(_composed(attack, name, fast_model), fast_model)
        base, plus, modifiers = attack.name.partition("+")
        composed = replace(composed, name=f"{base} (ran as mim){plus}{modifiers}")
    note(f"On {fast_model.name}, auto is {name}, wherever those parts fit.")
    return composed


def _kind(fast_model: FastModel) -> str:
    members = fast_model.members
    if min(fast_model.classifier.example.shape[-2:]) < _SMALL_SIDE:
        return "small"
    if (families := {member.blocks.family for member in members}) in ({"swin"}, {"convnext"}):
        return families.pop()
    tokens = all(member.classifier.anatomy.attentions or member.blocks.family == "mixer" for member in members)
    return "tokens" if tokens else "convolutions"


def _composed(attack: Attack, name: str, fast_model: FastModel) -> Attack:
    """The named composition. Parts that the user added replace those of the same type."""
    ours, search, added = parse_attack(name), attack.search, attack.objective
    assert isinstance(search, Auto)
    assert isinstance(ours.search, Ascent)
    taken = {type(part) for part in (*search.rules, *added.views, *added.edits)}
    views = [view for view in ours.objective.views if type(view) not in taken]
    edits = [edit for edit in ours.objective.edits if type(edit) not in taken]
    if all(member.blocks.family != "mixer" for member in fast_model.members):
        added = replace(added, edits=tuple(_LIGHT_MASK if edit == MaxwellsDemon() else edit for edit in added.edits))
    fitting = [edit for edit in edits if not all(map(edit.obstacle, fast_model.members))]
    objective = replace(added, views=(*views, *added.views), edits=(*fitting, *added.edits))
    rules = tuple(rule for rule in ours.search.rules if type(rule) not in taken)
    composed = replace(
        attack, objective=objective, search=replace(search, rules=rules, share=search.share or ours.search.share)
    )
    for rule in search.rules:
        composed = composed.including(rule, "")
    return replace(composed, name=attack.name)


def _within_budget(attack: Attack, fast_model: FastModel) -> Attack:
    if attack.passes is None:
        return attack
    attempts = attack.restarts * max(min(attack.rivals, fast_model.classifier.classes - 1), 1)
    steps = attack.search.steps_within(attack.passes // (attack.objective.passes(fast_model) * attempts))
    require(
        steps >= 1,
        f"One step of {attack.name} costs more than {attack.passes} passes. Allow more, or use fewer copies.",
    )
    return replace(attack, search=replace(attack.search, steps=steps))
