"""Gradients from another model: the twin of a shipped file, or a helper that the user has named."""

import warnings
from collections import OrderedDict
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from epsball.core.rng import Rng
from epsball.models.classifier import Classifier
from epsball.models.diagnostics import diagnose
from epsball.models.shipped.network import InputFormat, Shipped
from epsball.models.shipped.twin import twin_of
from epsball.runtime.devices import is_out_of_memory
from epsball.runtime.messages import cause, option, silenced, warn

_SAME, _CLOSE = 1e-3, 0.25
"""Errors in the logits, as shares of their spread."""
_UNDERFLOW = 60
"""How far below the largest a logit can be, and still be read from a probability."""


@dataclass(frozen=True)
class Guide:
    classifier: Classifier
    error: float
    """How far its scores are from the model's own. It is infinite if they cannot be compared."""

    @property
    def is_same(self) -> bool:
        return self.error < _SAME

    @property
    def is_close(self) -> bool:
        """As a float model is to its int8 form."""
        return self.error < _CLOSE


def helper_of(classifier: Classifier) -> Guide | None:
    if (helper := classifier.helper) is None:
        return None
    can_compare = classifier.output.has_scores and classifier.meter is None
    return Guide(helper, _error(classifier, helper) if can_compare else torch.inf)


def twin_for(classifier: Classifier) -> Guide | None:
    """For a shipped file. If no twin can be made, a warning says why."""
    model = classifier.model
    if not isinstance(network := model.network, Shipped) or "access" in model.capabilities:
        return None
    try:
        twin = model.with_network(_twin_network(network, model.prepared(classifier.example)))
        twin.defences = ()
        twin.name = f"the twin of {model.name}"
        with silenced():
            made = diagnose(twin, model.prepared(classifier.examples), classifier.device)
        guide = Guide(made, _error(classifier, made))
    except Exception as error:  # the converter raises whatever an odd graph leads it to
        if is_out_of_memory(error):
            raise
        warn(
            f"No differentiable twin of {model.name} could be made: {cause(error).rstrip('.')}. If you have its float "
            f"model, give that as {option('gradients_from')}."
        )
        return None
    if not guide.is_close:
        warn(f"The scores of {twin.name} are far from the file's, so its gradients are only a guess.")
    return guide


def _twin_network(network: Shipped, example: Tensor) -> nn.Module:
    input_format = network.input_format
    batch = input_format.exact(example.expand(input_format.batch or 1, -1, -1, -1))
    with warnings.catch_warnings(action="ignore"):
        graph = twin_of(network.in_torch(), batch)
    return nn.Sequential(OrderedDict(arrange=_Arrange(input_format), graph=graph)).eval()


class _Arrange(nn.Module):
    def __init__(self, input_format: InputFormat) -> None:
        super().__init__()
        self._format = input_format

    def forward(self, images: Tensor) -> Tensor:
        return self._format.arranged(images)


def _error(classifier: Classifier, guide: Classifier) -> float:
    """At images between whole levels, since a model that rounds them agrees with its twin on the clean ones."""
    examples = classifier.examples
    noise = Rng.seeded(0, torch.arange(len(examples), device=examples.device)).centred(*examples.shape[1:])
    images = (examples + noise / 255).clamp(0, 1)
    own = classifier.logits_in_batches(images)
    theirs = guide.logits_in_batches(guide.place(classifier.model.prepared(images))).to(own)
    if not classifier.output.has_scores:
        return _by_answers(own, theirs)
    is_readable = own > own.amax(1, keepdim=True) - _UNDERFLOW

    def centred(logits: Tensor) -> Tensor:
        readable = logits.where(is_readable, torch.nan)
        return (readable - readable.nanmean(1, keepdim=True))[is_readable]

    if is_readable.sum(1).max() < 2:  # the probabilities are all 0 or 1
        return _by_answers(own, theirs)
    return float(((centred(own) - centred(theirs)).norm() / centred(own).norm()).nan_to_num(torch.inf))


def _by_answers(own: Tensor, theirs: Tensor) -> float:
    return 0 if torch.equal(own.argmax(1), theirs.argmax(1)) else torch.inf
