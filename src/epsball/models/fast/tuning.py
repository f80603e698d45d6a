"""Choosing the fastest path that still computes the user's model, and finding out whether gradients come through."""

from dataclasses import replace

import torch
from torch import nn

from epsball.models.classifier import Classifier
from epsball.models.fast.gradients import Slope, offering_gradients, with_gradients
from epsball.models.fast.guides import Guide, helper_of, twin_for
from epsball.models.fast.model import FastModel
from epsball.models.scores import agree
from epsball.runtime.devices import is_out_of_memory, pick_dtype
from epsball.runtime.messages import EpsballError, cause, note, require

_FP32_TOLERANCE = 1e-3
_LOW_PRECISION_TOLERANCE = 0.25


def tune(
    classifier: Classifier, precision: str = "auto", needs_gradients: bool = True, inspect: bool = False
) -> FastModel:
    """It falls back to fp32, and then to the plain model. Gradients are looked for only if they are needed.

    With `inspect`, every step of the model is checked for hiding them, which takes about ten passes.
    """
    plain = FastModel(classifier, classifier.capabilities, classifier.dtype)
    if classifier.members:
        return _ensemble(plain, [tune(member, precision, needs_gradients, inspect) for member in classifier.members])

    guide = helper_of(classifier) or (twin_for(classifier) if needs_gradients else None)
    if guide is not None:
        return _guided(plain, guide, tune(guide.classifier, precision, True, inspect), needs_gradients)

    dtypes = dict.fromkeys([pick_dtype(precision, classifier.device), torch.float32])
    is_tunable = classifier.dtype == torch.float32 and isinstance(classifier.model.network, nn.Module)
    for dtype in dtypes if is_tunable else ():
        candidate = replace(plain, dtype=dtype, mode=classifier.packed.mode(dtype, classifier.anatomy))
        try:
            if (checked := _checked(candidate, needs_gradients, inspect)) is not None:
                return checked
        except Exception as error:  # the plain model is tried last, and shows any error that is its own
            if is_out_of_memory(error):
                break
        note(f"{plain.name} fails or gives other answers on the tuned {candidate.dtype} path, so that is not used.")
    try:
        return with_gradients(plain, Slope.of(plain, classifier.example), inspect) if needs_gradients else plain
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise EpsballError(f"The backward pass of {plain.name} fails with {cause(error)}") from error


def _guided(plain: FastModel, guide: Guide, tuned: FastModel, needs_gradients: bool) -> FastModel:
    """Unless the guide gives the same scores, those are the model's own wherever it has any."""
    require(tuned.capabilities.offers("gradients"), f"{tuned.name} gives no gradients, so it cannot lend any.")
    classifier = plain.classifier
    classifier.batch_size = min(classifier.batch_size, guide.classifier.batch_size)
    in_its_place = replace(_ensemble(plain, list(tuned.members)), is_guess=not guide.is_close)
    if not needs_gradients:
        return replace(plain, guide=in_its_place)
    if guide.is_same or not classifier.output.has_scores:
        return in_its_place
    return offering_gradients(replace(plain, dtype=tuned.dtype, guide=in_its_place, is_guess=not guide.is_close))


def _checked(model: FastModel, needs_gradients: bool, inspect: bool) -> FastModel | None:
    """None if it gives other answers. One pass serves both checks, which counts in a job of a few images."""
    example = model.classifier.example
    slope = Slope.of(model, example) if needs_gradients else Slope(example, model(example), None)
    tolerance = _FP32_TOLERANCE if model.dtype == torch.float32 else _LOW_PRECISION_TOLERANCE
    if not model.capabilities.random and not agree(slope.logits, model.classifier.example_logits, tolerance):
        return None
    return with_gradients(model, slope, inspect) if needs_gradients else model


def _ensemble(plain: FastModel, members: list[FastModel]) -> FastModel:
    ensemble = tuple(replace(member, place=place) for place, member in enumerate(members))
    whole = replace(plain, dtype=members[0].dtype, ensemble=ensemble, is_guess=any(one.is_guess for one in members))
    if any(member.second_opinion for member in members):
        others = [replace(member.second_opinion or member, second_opinion=None) for member in members]
        whole = replace(whole, second_opinion=_ensemble(plain, others))
    return offering_gradients(whole) if all(member.capabilities.offers("gradients") for member in members) else whole
