"""Whether a model's gradient predicts what a real step does, and which gradient to follow if it does not."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from epsball.core.losses import Goal, predictions
from epsball.models.fast.model import FastModel
from epsball.models.intercepting import Call, Interceptor
from epsball.models.repair.finding import Repair, find_repair, place
from epsball.runtime.devices import is_out_of_memory
from epsball.runtime.isolation import isolated
from epsball.runtime.messages import cause, note, warn

_ONE_LEVEL = 1 / 255
_LEAST_KEPT_PROMISE = 0.1
"""The share of its predicted gain that a step of one level must make, for a gradient to pass without a closer look."""
_CONTEST_STEPS = (2 / 255, 8 / 255)
_NEARLY_AS_GOOD = 0.8
_WORTH_TRYING = 0.3


@dataclass(frozen=True)
class Slope:
    """A model's logits at some images, and the gradient of the runner-up's lead over the answer."""

    images: Tensor
    logits: Tensor
    gradient: Tensor | None

    @classmethod
    def of(cls, model: FastModel, images: Tensor) -> "Slope":
        with isolated(0, images.device):  # a random model makes the same draws for each
            leaf, logits = _with_graph(model, images)
        return cls(images, logits.detach(), _gradients(logits, [leaf])[0])

    @property
    def is_useful(self) -> bool:
        return self.gradient is not None and bool(self.gradient.nan_to_num().any())

    def stepped(self, size: float) -> Tensor:
        assert self.gradient is not None
        return (self.images + size * self.gradient.nan_to_num().sign()).clamp(0, 1)


def with_gradients(model: FastModel, first: Slope, inspect: bool) -> FastModel:
    """The model as it offers gradients, if they reach the image or can be made to.

    Every step of it is looked at if one real step casts doubt on them, or if the caller says to `inspect` it.
    """
    if "access" in model.classifier.model.capabilities:
        return model
    own = offering_gradients(model)
    if not inspect and first.is_useful and model.classifier.anatomy.ends_in_layer and _keeps_promise(model, first):
        return own
    with isolated(0, model.classifier.device):
        slope = Slope.of(model, model.classifier.examples[: model.classifier.batch_size])
        try:
            better = _best_gradient(own, slope)
        except Exception as error:  # the model's own code has just run, so this is the repair's failure
            if is_out_of_memory(error):
                raise
            note(f"The gradients of {model.name} could not be looked into: {cause(error)}")
            better = None
    return better or (model if slope.gradient is None else own)


def offering_gradients(model: FastModel) -> FastModel:
    return replace(model, capabilities=replace(model.capabilities, access="gradients"))


def _keeps_promise(model: FastModel, slope: Slope) -> bool:
    assert slope.gradient is not None
    stepped = slope.stepped(_ONE_LEVEL)
    promised = float((slope.gradient * (stepped - slope.images)).sum())
    with isolated(0, model.classifier.device):
        return _gain(slope.logits, model(stepped)) > _LEAST_KEPT_PROMISE * promised


def _best_gradient(own: FastModel, slope: Slope) -> FastModel | None:
    """None if a repair changes nothing. If both gradients are of use, the loser is the winner's `second_opinion`."""
    repair = find_repair(own.classifier, slope.is_useful)
    repaired = replace(own, repair=repair)
    mended = Slope.of(repaired, slope.images)
    if mended.gradient is not None and not mended.gradient.isfinite().all():
        repair = replace(
            repair.saying("values that are not finite are dropped from the backward pass"), drops_nans=True
        )
        repaired = replace(own, repair=repair)
        mended = Slope.of(repaired, slope.images)
    if not mended.is_useful:
        if repair.findings and not slope.is_useful:
            note(f"In {own.name}, {'; '.join(repair.findings[:3])}.")
        return None
    if repair.scores is None and _are_alike(slope.gradient, mended.gradient):
        return None
    if not repair.bridges and repair.scores is None and not repair.drops_nans:
        if (hidden := _where_autograd_is_misled(own, slope.images)) is None:
            return None
        repaired = replace(repaired, repair=repair.saying(hidden))

    def gain(one: Slope) -> float:
        return sum(_gain(mended.logits, repaired(one.stepped(size))) for size in _CONTEST_STEPS)

    if slope.is_useful and repair.scores is None and gain(slope) >= _NEARLY_AS_GOOD * gain(mended):
        return replace(own, second_opinion=repaired) if gain(mended) >= _WORTH_TRYING * gain(slope) else None
    warn(f"{own.name} has missing or misleading gradients. For attacks, {in_words(repaired.repair)}.")
    return replace(repaired, second_opinion=own if slope.is_useful else None)


def in_words(repair: Repair | None) -> str:
    findings = repair.findings if repair else ()
    more = f"; and {len(findings) - 4} more such places" if len(findings) > 4 else ""
    return "; ".join(findings[:4]) + more


def _where_autograd_is_misled(model: FastModel, images: Tensor) -> str | None:
    """The last layer at which the model's own gradient is not the derivative of what it computes."""
    classifier = model.classifier
    exact = FastModel(classifier, model.capabilities, classifier.dtype)
    gradients = []
    for one in (exact, replace(exact, repair=Repair())):
        with isolated(0, classifier.device), _LayerOutputs() as layers:
            leaf, logits = _with_graph(one, images)
        gradients.append(_gradients(logits, [leaf, *layers.outputs]))
    places = list(zip([None, *layers.weights], *gradients, strict=False))
    for weight, own, true in reversed(places):
        if true is not None and true.any() and not _are_alike(own, true):
            return f"what autograd is told {place(classifier, weight)}, as by detach or a custom backward, is ignored"
    return None


@dataclass(eq=False)
class _LayerOutputs(Interceptor):
    weights: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)

    def intercept(self, func: Call, /, *args: Any, **kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        if func in (F.conv2d, F.linear) and len(args) > 1:
            self.weights.append(args[1])
            self.outputs.append(result)
        return result


def _are_alike(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None or first.shape != second.shape:
        return False
    return float(F.cosine_similarity(first.flatten(), second.flatten(), dim=0, eps=1e-30)) > 0.98


def _gain(before: Tensor, after: Tensor) -> float:
    goal = Goal(predictions(before).clamp_min(0))
    return float((goal.margin(after) - goal.margin(before)).nan_to_num(0, 0, 0).sum())


def _with_graph(model: FastModel, images: Tensor) -> tuple[Tensor, Tensor]:
    """Images and their logits, with a graph between them where the model allows one."""
    leaf = images.clone().requires_grad_()
    try:
        with torch.enable_grad():
            return leaf, model(leaf)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        return leaf, model(images).detach()  # it refuses images that ask for a gradient, as NumPy does


def _gradients(logits: Tensor, tensors: list[Tensor]) -> list[Tensor | None]:
    if not logits.requires_grad:
        return [None] * len(tensors)
    with torch.enable_grad():
        first, second = logits.topk(2).values.unbind(1)
        try:
            wanted = [tensor for tensor in tensors if tensor.requires_grad]
            found = iter(torch.autograd.grad((second - first).sum(), wanted, allow_unused=True))
        except RuntimeError as error:
            if "derivative for" in str(error) and "not implemented" in str(error):
                return [None] * len(tensors)
            raise
    return [next(found) if tensor.requires_grad else None for tensor in tensors]
