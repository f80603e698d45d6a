"""The values of one pass, site by site."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from epsball.models.classifier import Classifier
from epsball.models.intercepting import Call, map_tensors, tensors_in
from epsball.models.repair.shadow import IMAGES, Shadow, Site, memory_of
from epsball.runtime.isolation import isolated


@dataclass(frozen=True)
class Step:
    """How a tensor that comes from the images, or may do, came about."""

    value: Tensor | None
    """On the CPU, since a pass may cross devices. None unless it was asked for."""
    inputs: tuple[Site, ...]
    """Empty if no gradient leads here."""
    function: Callable[[Tensor], Tensor] | None
    """The call as a function of its only input, unless it has several, or weights."""
    last_layer: Tensor | None
    """The latest matrix of weights that the pass has used."""
    is_layer: bool = False


@dataclass
class Recording:
    steps: dict[Site, Step] = field(default_factory=dict)
    """In order."""
    logits: Tensor = field(default_factory=lambda: torch.empty(0))

    def __getitem__(self, site: Site) -> Tensor:
        value = self.steps[site].value
        assert value is not None
        return value


def record(classifier: Classifier, images: Tensor, only: Collection[Site] | None = None) -> Recording:
    """A random model makes the same draws each time. With `only`, other sites' values are not kept."""
    with isolated(0, classifier.device), torch.enable_grad():
        recorder = _Recorder(images.clone().requires_grad_(), only)
        logits = recorder.logits(classifier, recorder.images, *classifier.exact_modes)
    return Recording(recorder.steps, logits.detach().cpu())


def values_at(classifier: Classifier, images: Tensor, sites: Collection[Site]) -> dict[Site, Tensor]:
    """For any number of images. A site that some batch does not have, with a row for each image, is left out."""
    batches = images.split(min(classifier.batch_size, 16))
    recordings = [record(classifier, batch, sites) for batch in batches]
    whole = (site for site in sites if all(site in recording.steps for recording in recordings))
    joined = {site: torch.cat([torch.atleast_1d(recording[site]) for recording in recordings]) for site in whole}
    return {site: values for site, values in joined.items() if len(values) == len(images)}


class _Recorder(Shadow):
    """It also follows every tensor with a row for each image, since what broke away from them is not known yet."""

    def __init__(self, images: Tensor, only: Collection[Site] | None) -> None:
        super().__init__({})
        self.images = images
        self.steps = {IMAGES: Step(images.detach().to("cpu", copy=True), (), None, None)}
        self._only = only
        self._sites = {memory_of(images): IMAGES}
        self._link = images.sum() * 0
        self._call = Step(None, (), None, None)

    def before(self, func: Call, arguments: Any, followed: list[Tensor]) -> None:
        weights = [tensor for tensor in tensors_in(arguments) if isinstance(tensor, nn.Parameter)]
        matrices = [weight for weight in weights if weight.ndim in (2, 4) and len(weight) > 0] if followed else []
        inputs = tuple(dict.fromkeys(filter(None, (self._sites.get(memory_of(tensor)) for tensor in followed))))
        is_simple = len(inputs) == 1 and not weights and self._only is None
        function = _as_function_of(followed[0], func, arguments) if is_simple else None
        self._call = Step(None, inputs, function, matrices[0] if matrices else self._call.last_layer, bool(matrices))

    def at(self, site: Site, tensor: Tensor, is_followed: bool) -> Tensor | None:
        if not is_followed and tensor.shape[:1] != self.images.shape[:1]:
            return None
        value = tensor.detach().to("cpu", copy=True) if self._only is None or site in self._only else None
        call = self._call if is_followed else Step(None, (), None, self._call.last_layer)
        self.steps[site] = Step(value, call.inputs, call.function, call.last_layer, call.is_layer)
        shadow = tensor if is_followed else tensor.detach() + self._link.to(tensor)
        self._sites[memory_of(shadow)] = site
        return shadow


def _as_function_of(variable: Tensor, func: Call, arguments: Any) -> Callable[[Tensor], Tensor]:
    def function(values: Tensor) -> Tensor:
        copy = values.to(variable.device, copy=True)  # the call may work in place
        args, kwargs = map_tensors(lambda tensor: copy if tensor is variable else tensor.detach(), arguments)
        result: Tensor = func(*args, **kwargs)
        return result.cpu()

    return function
