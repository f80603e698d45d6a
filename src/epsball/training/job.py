"""A training job before its first epoch: loading its inputs, reading its images, and telling it from other jobs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from epsball.core.batch import evenly_spread
from epsball.core.hashing import digest
from epsball.data.dataset import Dataset
from epsball.data.loading import dataset
from epsball.evaluation.normalisation import with_best_normalisation
from epsball.models.diagnostics import diagnose, require_same_classes
from epsball.models.loading.load import ModelLike, as_model, as_trainee
from epsball.models.model import Model
from epsball.models.signature import Identity
from epsball.results.folder import Marker
from epsball.runtime.devices import Device
from epsball.runtime.messages import option, require, silenced, warn
from epsball.training.adapting import Adapted, adapt, private_copy
from epsball.training.defaults import suited_plan
from epsball.training.optimisers import typical_row_length
from epsball.training.plan import Choices, Facts, Plan, make_plan
from epsball.training.recipes import Phase
from epsball.training.trainer import Trainer
from epsball.training.training_data import MOST_HELD_OUT, ImageSet, TrainingData, held_out_count, read_images, split


def require_inputs(phases: Sequence[Phase], *, generated: Any, generated_share: float | None, source: Any) -> None:
    """Some recipes need more than the data."""
    examples = {phase.examples for phase in phases}
    if "generated" in examples or generated_share:
        require(generated is not None, f"This needs {option('generated')}, a folder from `epsball generate`.")
    require(
        ("transferred" in examples) == (source is not None),
        f"The recipe 'transferred' and {option('source')} go together.",
    )


@dataclass(frozen=True)
class Inputs:
    data: Dataset
    generated: Dataset | None
    test: Dataset | None
    validation: Dataset | None
    held_out: int
    """How many of the data's images choose the best epoch, if `validation` does not."""
    adapted: Adapted
    source: Model | None
    """The model that transferred examples are made on."""
    device: torch.device
    example: Tensor


def load(
    model: ModelLike,
    images: Any,
    labels: Any,
    *,
    generated: Any,
    test: Any,
    source: ModelLike | None,
    validation: int | None,
    validation_data: Any,
    device: Device,
) -> Inputs:
    """Opens the data, and fits a copy of the model to its classes."""
    data = dataset(images, labels, training=True)
    if generated is not None:
        generated = dataset(generated, training=True)
    if test is not None:
        test = dataset(test).beside(data)
    elif data.test:
        test = data.test()
    if validation_data is not None:
        require(validation is None, f"Give {option('validation')} or {option('validation_data')}, and not both.")
        validation_data = dataset(validation_data).beside(data)
    held_out = held_out_count(len(data), validation) if validation_data is None else 0
    original = with_best_normalisation(as_model(as_trainee(model)), data, device)
    with silenced():  # a model may hold tensors that cannot be moved to the device
        place = diagnose(original, data.read(data.rows[:1], original.preprocessing), device).device
    adapted = adapt(original, data, place)
    source_model = None if source is None else with_best_normalisation(as_model(source), data, place)
    example = data.read(data.rows[:2], adapted.model.preprocessing)
    if source_model is not None:
        pair = [diagnose(one, example, place) for one in (source_model, adapted.model)]
        require(
            pair[0].classes == pair[1].classes,
            f"The source {source_model.name} must have the data's classes. Train it on the data first.",
        )
        require_same_classes(pair, "Training on transferred examples")
    return Inputs(data, generated, test, validation_data, held_out, adapted, source_model, place, example)


def plan_for(choices: Choices, inputs: Inputs, unfinished: Path | None) -> Plan:
    """`unfinished` is a folder to carry on in. A run there from before the defaults followed the data keeps its own."""
    adapted = inputs.adapted
    facts = Facts(
        fresh=adapted.fresh,
        new_head=adapted.new_head,
        convolves=any(isinstance(module, torch.nn.Conv2d) for module in adapted.model.modules()),
        row_length=typical_row_length(adapted.model),
        classes=len(inputs.data.every_label()),
        real=len(inputs.data) - inputs.held_out,
        generated=len(inputs.generated or ()),
        values=inputs.example[0].numel(),
        grey=inputs.example.shape[1] == 1,
    )
    plain = make_plan(choices, facts)
    if unfinished is not None and Marker.read(unfinished, ()).job.get("plan") == plain.described():
        return plain
    return suited_plan(choices, facts)


def prepare(inputs: Inputs, plan: Plan, test_limit: int, precision: str) -> Trainer:
    """Reads all the images and holds some out, for a trainer that has yet to run."""

    def read(data: Dataset, title: str) -> ImageSet:
        return read_images(data, inputs.adapted.model, inputs.device, title)

    real, held_out = split(read(inputs.data, "training images"), inputs.held_out, plan.seed)
    if inputs.validation is not None:
        held_out = read(_spread(inputs.validation, MOST_HELD_OUT), "validation images")
    if inputs.test is None:
        warn("There is no test data, so the figures come from the held-out images that also chose the best epoch.")
    test = held_out if inputs.test is None else read(_spread(inputs.test, test_limit), "test images")
    generated = None if inputs.generated is None else read(inputs.generated, "generated images")
    unseen = None
    if generated is not None and any(phase.examples == "generated" for phase in plan.phases):
        generated, unseen = split(generated, held_out_count(len(generated), None), plan.seed)
    images = TrainingData(real, held_out, test, generated, unseen, inputs.source)
    return Trainer(inputs.adapted, plan, images, precision)


def identity(inputs: Inputs, trainer: Trainer) -> dict[str, Any]:
    """What tells this run from another, whose checkpoint it must not carry on from."""
    model, source = inputs.adapted.model, inputs.source
    real, generated = trainer.data.real, trainer.data.generated
    return {
        "plan": trainer.plan.described(),
        "held_out": inputs.held_out,
        "data": digest(real.pixels, real.labels),
        "validation": inputs.validation and digest(*trainer.data.validation.take(slice(None))),
        "generated": generated and digest(generated.pixels, generated.labels),
        "models": [_starting_point(model, inputs.adapted.fresh), source and source.fingerprint()],
        "computation": [
            _structure(model, inputs.example),
            source and Identity(diagnose(source, inputs.example, inputs.device)).behaviour(),
        ],
    }


def _starting_point(model: Model, fresh: bool) -> str:
    """Fresh weights differ each time that they are made, and a resumed run replaces them anyway."""
    statistics = (one is None or one.tolist() for one in (model.mean, model.std))
    preprocessing = (model.preprocessing, model.size, model.class_names, *statistics)
    stored_form = repr(preprocessing).replace("Preprocessing(", "Framing(", 1)  # as format 1 has it
    return digest(model, f"{stored_form};".encode(), fresh or model.fingerprint())


def _structure(model: Model, example: Tensor) -> str:
    """What the model's code does with whatever weights it has, in eval mode and in training."""
    with silenced():
        classifier = diagnose(private_copy(model), example, next(model.parameters()).device)
    return Identity(classifier).structure_in_training()


def _spread(data: Dataset, limit: int) -> Dataset:
    """At most `limit` images from all over the data, which may be sorted by class."""
    positions = evenly_spread(len(data), limit).tolist()
    return replace(data, rows=[data.rows[position] for position in positions])
