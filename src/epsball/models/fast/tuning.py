"""Choosing the fastest path that still computes the user's model, and finding out whether gradients come through."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from epsball.models.classifier import Classifier
from epsball.models.fast.model import FastModel
from epsball.models.scores import agree
from epsball.runtime.devices import is_out_of_memory, pick_dtype
from epsball.runtime.messages import EpsballError, cause, note, warn

_FP32_TOLERANCE = 1e-3
_LOW_PRECISION_TOLERANCE = 0.25


def tune(classifier: Classifier, precision: str = "auto", needs_gradients: bool = True) -> FastModel:
    """It falls back to fp32, and then to the plain model. Gradients are looked for only if they are needed."""
    plain = FastModel(classifier, classifier.capabilities, classifier.dtype)
    if classifier.members:
        members = [tune(member, precision, needs_gradients) for member in classifier.members]
        ensemble = tuple(replace(member, place=place) for place, member in enumerate(members))
        whole = replace(plain, dtype=members[0].dtype, ensemble=ensemble)
        has_gradients = all(member.capabilities.offers("gradients") for member in members)
        return _offering_gradients(whole) if has_gradients else whole
    dtypes = dict.fromkeys([pick_dtype(precision, classifier.device), torch.float32])
    is_tunable = classifier.dtype == torch.float32 and isinstance(classifier.model.network, nn.Module)
    for dtype in dtypes if is_tunable else ():
        candidate = replace(plain, dtype=dtype, mode=classifier.packed.mode(dtype, classifier.anatomy))
        try:
            if (checked := _checked(candidate, needs_gradients)) is not None:
                return checked
        except Exception as error:  # the plain model is tried last, and shows any error that is its own
            if is_out_of_memory(error):
                break
        note(f"{plain.name} fails or gives other answers on the tuned {candidate.dtype} path, so that is not used.")
    try:
        return _with_gradients(plain, *_recorded(plain, classifier.example)) if needs_gradients else plain
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise EpsballError(f"The backward pass of {plain.name} fails with {cause(error)}") from error


def _checked(model: FastModel, needs_gradients: bool) -> FastModel | None:
    """None if it gives other answers. One pass serves both checks, which counts in a job of a few images."""
    example = model.classifier.example
    images, logits = _recorded(model, example) if needs_gradients else (example, model(example))
    tolerance = _FP32_TOLERANCE if model.dtype == torch.float32 else _LOW_PRECISION_TOLERANCE
    if not model.capabilities.random and not agree(logits.detach(), model.classifier.example_logits, tolerance):
        return None
    return _with_gradients(model, images, logits) if needs_gradients else model


def _with_gradients(model: FastModel, images: Tensor, logits: Tensor) -> FastModel:
    """The model as it offers gradients, if they reach the image or can be made to."""
    if "access" in model.classifier.model.capabilities:
        return model
    examples = model.classifier.examples
    gradient = _gradient(images, logits)
    if not _is_useful(gradient) and len(examples) > 1:  # one image may have a zero gradient by chance
        gradient = _gradient(*_recorded(model, examples[1:]))
    if _is_useful(gradient):
        return _offering_gradients(model)
    repaired = replace(model, passes_straight_through=True)
    if _is_useful(_gradient(*_recorded(repaired, examples[:1]))):
        warn(
            f"{model.name} has zero or broken gradients before its first layer, as from rounding or detaching its "
            "input. Attacks pass the gradient straight through that step."
        )
        return _offering_gradients(repaired)
    return model if gradient is None else _offering_gradients(model)


def _offering_gradients(model: FastModel) -> FastModel:
    return replace(model, capabilities=replace(model.capabilities, access="gradients"))


def _recorded(model: FastModel, example: Tensor) -> tuple[Tensor, Tensor]:
    """Images and their logits, with a graph between them where the model allows one."""
    images = example.clone().requires_grad_()
    try:
        with torch.enable_grad():
            return images, model(images)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        return example, model(example).detach()  # it refuses images that ask for a gradient, as NumPy does


def _gradient(images: Tensor, logits: Tensor) -> Tensor | None:
    if not logits.requires_grad:
        return None
    with torch.enable_grad():
        first, second = logits.topk(2).values.unbind(1)
        try:
            return torch.autograd.grad((first - second).sum(), images, allow_unused=True)[0]
        except RuntimeError as error:
            if "derivative for" in str(error) and "not implemented" in str(error):
                return None
            raise


def _is_useful(gradient: Tensor | None) -> bool:
    return gradient is not None and bool(gradient.nan_to_num().any())
