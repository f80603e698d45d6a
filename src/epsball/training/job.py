"""The stages of a training job: loading its inputs, reading its images, training, and measuring the result."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from epsball.attacks.attack import describe
from epsball.core.batch import evenly_spread
from epsball.core.hashing import digest
from epsball.data.dataset import Dataset
from epsball.data.loading import dataset
from epsball.evaluation.normalisation import with_best_normalisation
from epsball.evaluation.settings import Settings
from epsball.models.diagnostics import diagnose, require_same_classes
from epsball.models.loading import trained
from epsball.models.loading.load import ModelLike, as_model, as_trainee
from epsball.models.model import Model
from epsball.models.signature import Identity
from epsball.results.outputs import Example
from epsball.results.shards import ShardStore
from epsball.runtime.devices import Device
from epsball.runtime.distributed import process_group
from epsball.runtime.messages import option, require, silenced, warn
from epsball.training import checkpoints
from epsball.training.adapting import Adapted, adapt, private_copy
from epsball.training.loop import Trainer
from epsball.training.plan import Plan
from epsball.training.recipes import Phase
from epsball.training.scoring import before_and_after
from epsball.training.training_data import ImageSet, TrainingData, held_out_count, read_images, relabelled, split
from epsball.training.validation import accuracy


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
    held_out: int
    """How many of the data's images choose the best epoch."""
    adapted: Adapted
    teacher: Model | None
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
    held_out = held_out_count(len(data), validation)
    original = with_best_normalisation(as_model(as_trainee(model)), data, device)
    place = _device_for(original, data, device)
    adapted = adapt(original, data, place)
    teacher = None if source is None else with_best_normalisation(as_model(source), data, place)
    example = data.read(data.rows[:2], adapted.model.preprocessing)
    if teacher is not None:
        pair = [diagnose(one, example, place) for one in (teacher, adapted.model)]
        require(
            pair[0].classes == pair[1].classes,
            f"The source {teacher.name} must have the data's classes. Train it on the data first.",
        )
        require_same_classes(pair, "Training on transferred examples")
    return Inputs(data, generated, test, held_out, adapted, teacher, place, example)


@dataclass(frozen=True)
class Run:
    inputs: Inputs
    trainer: Trainer
    images: TrainingData
    test: ImageSet
    unseen_generated: ImageSet | None
    """Generated images that are not trained on."""

    def identity(self) -> dict[str, Any]:
        """What tells this run from another, whose checkpoint it must not carry on from."""
        adapted, teacher, example = self.inputs.adapted, self.inputs.teacher, self.inputs.example
        real, generated = self.images.real, self.images.generated
        return {
            "plan": describe(self.trainer.plan),
            "held_out": self.inputs.held_out,
            "data": digest(real.pixels, real.labels),
            "generated": generated and digest(generated.pixels, generated.labels),
            "models": [_starting_point(adapted.model, adapted.fresh), teacher and teacher.fingerprint()],
            "computation": [
                _structure(adapted.model, example),
                teacher and Identity(diagnose(teacher, example, self.inputs.device)).behaviour(),
            ],
        }

    def train(self, folder: Path | None) -> None:
        """With a folder, it carries on from the checkpoint there, and saves one after each epoch."""
        if folder is not None:
            process_group().on_main(lambda: trained.write_card(folder, self.inputs.adapted.model))
            checkpoints.resume(self.trainer, folder)
        self.trainer.run(lambda: checkpoints.save(self.trainer, folder) if folder else None)

    def measure(
        self, recipe: str, settings: Settings, shards: ShardStore, illustrated: bool
    ) -> tuple[pd.DataFrame, dict[str, Any], list[Example], Model]:
        """The per-image rows, the summary, the report's examples, and the model of the best epoch."""
        trainer, plan = self.trainer, self.trainer.plan
        rows, summary, examples = before_and_after(trainer, self.test, settings, shards, illustrated=illustrated)
        best = trainer.model_with("best")
        summary |= {
            "recipe": recipe,
            "plan": describe(plan),
            "history": [asdict(epoch) for epoch in trainer.history],
            "kept_epoch": trainer.kept_epoch,
            "training_images": len(self.images.real),
            "held_out_images": self.inputs.held_out,
            "generated_images": len(self.images.generated or ()),
            "training_seconds": sum(epoch.seconds for epoch in trainer.history),
        }
        if self.unseen_generated is not None and plan.phases[-1].examples == "generated":  # the paper's "DDPM accuracy"
            labeller = trainer.fast_model_of(trainer.model_with("phase start")).classifier
            unseen = relabelled(self.unseen_generated, labeller)
            threat = plan.threat(plan.judged_phase)
            summary |= {
                "unseen_generated_images": len(unseen),
                "generated_accuracy": accuracy(trainer.fast_model_of(best), unseen, None, threat, plan.seed),
            }
        return rows, summary, examples, best


def prepare(inputs: Inputs, plan: Plan, test_limit: int, precision: str) -> Run:
    """Reads all the images, and holds some out."""

    def read(data: Dataset, title: str) -> ImageSet:
        return read_images(data, inputs.adapted.model, inputs.device, title)

    real, held_out = split(read(inputs.data, "training images"), inputs.held_out, plan.seed)
    if inputs.test is None:
        warn("There is no test data, so the figures come from the held-out images that also chose the best epoch.")
    test = held_out if inputs.test is None else read(_spread(inputs.test, test_limit), "test images")
    generated = None if inputs.generated is None else read(inputs.generated, "generated images")
    unseen = None
    if generated is not None and any(phase.examples == "generated" for phase in plan.phases):
        generated, unseen = split(generated, held_out_count(len(generated), None), plan.seed)
    images = TrainingData(real, held_out, generated, inputs.teacher)
    return Run(inputs, Trainer(inputs.adapted, plan, images, precision), images, test, unseen)


def _device_for(model: Model, data: Dataset, asked: Device) -> torch.device:
    """Where the model runs, since it may hold tensors that cannot be moved."""
    with silenced():
        return diagnose(model, data.read(data.rows[:1], model.preprocessing), asked).device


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
