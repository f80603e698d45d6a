"""Making a trainable copy of a model that fits the data's size and classes."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from epsball.core.preprocessing import Preprocessing
from epsball.core.stats import chance_of_at_least
from epsball.data.dataset import Dataset
from epsball.data.labels import are_all_among, own_classes
from epsball.evaluation.samples import Samples
from epsball.models.classifier import Classifier
from epsball.models.diagnostics import diagnose
from epsball.models.loading.trained import replace_head
from epsball.models.model import Ensemble, Model
from epsball.runtime.messages import EpsballError, note, option, require, silenced

_SAMPLE = 128


@dataclass(frozen=True)
class Adapted:
    model: Model
    new_head: bool
    fresh: bool
    """The weights are untrained."""


def adapt(original: Model, data: Dataset, device: torch.device) -> Adapted:
    require(data.labels is not None, "Training needs labels: class folders, a label table, or a label column.")
    plain = not original.defences and not isinstance(original.network, Ensemble)
    require(plain, "Train one model with no defence. Ensembles and defences can be added to its folder afterwards.")
    require(not original.helpers, f"A model is trained on its own gradients. Leave out {option('gradients_from')}.")
    model = private_copy(original).to(device).eval()
    if not any(parameter.requires_grad for parameter in model.parameters()):
        model.requires_grad_()
    if next(model.parameters()).dtype != torch.float64:
        model.float()
    model.preprocessing = _preprocessing(model, data)
    model.size = model.size or model.preprocessing.size
    sample = data.subset(limit=_SAMPLE)
    with silenced():
        classifier = diagnose(model, data.read(data.rows[:2], model.preprocessing), device)
        works = _works_on(model, sample, device)
    names, count = _classes(data, model.class_names)
    renamed = names is not None and model.class_names is not None and set(names) != set(model.class_names)
    if works or (count == classifier.classes and not renamed):
        model.class_names = model.class_names or (tuple(names) if names and count == classifier.classes else None)
        return Adapted(model, new_head=False, fresh=not works and not _looks_trained(model))
    # With a class for each number from 1 up, the new head leaves only one reading.
    clear = names or data.known_base() is not None or len(data.every_label()) == count
    require(bool(clear), f"It is not clear what the labels count from. Give {option('label_base', 0)} or 1.")
    require(count >= 2, "Training needs at least two classes.")
    model.new_heads = _replace_heads(model, classifier, count)
    if names is None and model.class_names and len(model.class_names) == count:
        names = list(model.class_names)  # the user's own list, since the old head had another size
    model.class_names = tuple(names) if names else None
    note(f"{model.name} gets a new head for the data's {count} classes.")
    return Adapted(model, new_head=True, fresh=not _looks_trained(model))


def private_copy(model: Model, purpose: str = "train") -> Model:
    """Training leaves the user's model as it is. Attributes that cannot be copied, such as locks, are shared."""
    require(next(model.parameters(), None) is not None, f"{model.name} has no weights to {purpose}.")
    with suppress(TypeError, RuntimeError):
        return copy.deepcopy(model)
    shared: dict[int, Any] = {}
    for module in model.modules():
        for name, value in vars(module).items():
            try:
                copy.deepcopy(None if name == "_modules" else value)
            except (TypeError, RuntimeError):
                shared[id(value)] = value
    return copy.deepcopy(model, shared)


def _preprocessing(model: Model, data: Dataset) -> Preprocessing:
    """Small images keep their size and the model enlarges them, so that eps is measured at the data's resolution."""
    rows = data.rows[:: max(len(data) // 16, 1)]
    sizes = {data.read([row], Preprocessing()).shape[2:] for row in rows}
    height, width = next(iter(sizes))
    wanted = model.preprocessing.size
    if wanted is None or (len(sizes) == 1 and (data.path is None or height * width <= wanted[0] * wanted[1])):
        return Preprocessing((height, width), model.preprocessing.channels)
    return model.preprocessing


def _classes(data: Dataset, listed: Sequence[str] | None) -> tuple[list[str] | None, int]:
    """Their names and number. Names that the user has listed keep their order."""
    labels = data.every_label()
    if all(isinstance(label, str) for label in labels):
        names = own_classes(data)
        if listed and len(listed) == len(names) and are_all_among(names, listed):
            names = list(listed)
        return names, len(names)
    if data.class_names:
        return list(data.class_names), len(data.class_names)
    base = 1 if (known := data.known_base()) is None else known
    return None, max(label for label in labels if isinstance(label, int)) + 1 - base


def _works_on(model: Model, sample: Dataset, device: torch.device) -> bool:
    """Whether the model already knows these classes, so that its head is worth keeping."""
    try:
        samples = Samples.of(sample, model, device, None)
    except EpsballError:
        return False
    assert samples.labels is not None
    answers = samples.classifier.predict(samples.images(torch.arange(len(samples)))).cpu()
    right = int((answers == samples.labels).sum())
    commonest = float(samples.labels.bincount().max()) / len(samples)
    return right >= 0.25 * len(samples) and chance_of_at_least(right, len(samples), commonest) < 0.01


def _looks_trained(model: Model) -> bool:
    """Every framework starts the scales of its norm layers at exactly 1 or 0, and training moves them."""
    norms = [m for m in model.modules() if "Norm" in type(m).__name__ and getattr(m, "weight", None) is not None]
    return model.is_trained or any(norm.get_parameter("weight").std() > 0 for norm in norms)


def _replace_heads(model: Model, classifier: Classifier, classes: int) -> list[str]:
    linears = {name: module for name, module in model.module.named_modules() if isinstance(module, nn.Linear)}
    last = next((name for name, module in linears.items() if id(module.weight) == classifier.anatomy.head), "")
    problem = (
        f"{model.name} has {classifier.classes} outputs for {classes} classes, and no final linear layer to replace."
    )
    require(bool(last), problem)
    heads = [name for name in linears if name in (last, last.removesuffix("_dist"))]  # a distilled DeiT has two
    for name in heads:
        replace_head(model.module, name, classes)
    with silenced():
        require(diagnose(model, classifier.example, classifier.device).classes == classes, problem)
    return heads
