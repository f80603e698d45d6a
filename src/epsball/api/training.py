"""`train`."""

from dataclasses import asdict, dataclass, field, replace
from os import PathLike
from typing import Any

import torch
from torch import Tensor

from epsball.api.jobs import Folder, Result, model_for, running
from epsball.attacks.attack import describe
from epsball.core.batch import evenly_spread
from epsball.core.hashing import digest
from epsball.core.threats import Amount, parse_amount
from epsball.data.dataset import Dataset
from epsball.data.loading import dataset
from epsball.evaluation.settings import Settings
from epsball.models.diagnostics import diagnose, require_same_classes
from epsball.models.loading import trained
from epsball.models.loading.load import ModelLike, as_trainee
from epsball.models.model import Model
from epsball.models.signature import Identity
from epsball.runtime.devices import Device
from epsball.runtime.distributed import process_group
from epsball.runtime.messages import require, silenced, warn
from epsball.training import checkpoints, recipes
from epsball.training.adapting import adapt, private_copy
from epsball.training.loop import Trainer, TrainingData, relabelled
from epsball.training.plan import Options, Plan
from epsball.training.scoring import before_and_after
from epsball.training.training_data import held_out_count, read_images, split
from epsball.training.validation import accuracy


@dataclass(frozen=True)
class Training(Result):
    """The accuracies are those of `model`, by the fast suite."""

    model: Model = field(repr=False)
    """A new model, with the weights of the best epoch."""
    clean_accuracy: float
    robust_accuracy: float
    interval: tuple[float, float]
    history: list[dict[str, Any]] = field(repr=False)
    """For each epoch, the loss and the accuracies on the held-out images."""


def train(
    model: ModelLike,
    images: Any,
    labels: Any = None,
    recipe: str = recipes.DEFAULT,
    *,
    eps: Amount | None = None,
    norm: str = "linf",
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int = 128,
    optimiser: str | None = None,
    learning_rate: float | None = None,
    weight_decay: float | None = None,
    averaging: float | None = None,
    label_smoothing: float = 0.0,
    augment: str = "auto",
    generated: Dataset | str | PathLike[str] | None = None,
    generated_share: float | None = None,
    source: ModelLike | None = None,
    validation: int | None = None,
    test: Dataset | str | PathLike[str] | None = None,
    test_limit: int = 1000,
    seed: int = 0,
    precision: str = "auto",
    device: Device = None,
    out: Folder = None,
    overwrite: bool = False,
) -> Training:
    """Trains a robust copy of a model, and measures how robust it is.

    `epochs` is per phase of the recipe. `validation` is how many training images are held out to choose the best
    epoch. `test` is the data for the final figures: by default the data's own test split, or else the held-out
    images. With `out`, the folder loads as a model, and the same call carries on after an interruption.
    """
    budget = None if eps is None else parse_amount(eps, "eps")
    options = Options(
        *(recipe, budget, norm, epochs, steps, batch_size, optimiser, learning_rate, weight_decay, averaging),
        *(label_smoothing, augment, generated_share, seed),
    )
    wanted = {phase.examples for phase in recipes.parse_recipe(recipe)}
    needs_generated = "generated" in wanted or bool(generated_share)
    require(generated is not None or not needs_generated, "This needs --generated, a folder from `epsball generate`.")
    require(("transferred" in wanted) == (source is not None), "The recipe 'transferred' and --source go together.")
    settings = Settings(seed, None, precision, device, allow_low_accuracy=True)
    with running("train", settings) as job:
        data = dataset(images, labels, training=True)
        extra = None if generated is None else dataset(generated, training=True)
        tested = dataset(test).beside(data) if test is not None else data.test() if data.test else None
        held_out = held_out_count(len(data), validation)
        original = model_for(data, as_trainee(model), device)
        place = _device_for(original, data, device)
        adapted = adapt(original, data, place)
        trainee, teacher = adapted.model, None if source is None else model_for(data, source, place)
        example = data.read(data.rows[:2], trainee.preprocessing)
        plan = Plan.of(
            options,
            fresh=adapted.fresh,
            new_head=adapted.new_head,
            grey=example.shape[1] == 1,
            real=len(data) - held_out,
            generated=len(extra or ()),
        )
        if teacher is not None:
            pair = [diagnose(one, example, place) for one in (teacher, trainee)]
            same = pair[0].classes == pair[1].classes
            require(same, f"The source {teacher.name} must have the data's classes. Train it on the data first.")
            require_same_classes(pair, "Training on transferred examples")
        real, checked = split(read_images(data, trainee, place, "training images"), held_out, seed)
        final = checked
        if tested is None:
            warn("There is no test data, so the figures come from the held-out images that also chose the best epoch.")
        else:
            final = read_images(_spread(tested, test_limit), trainee, place, "test images")
        drawn = unseen = None if extra is None else read_images(extra, trainee, place, "generated images")
        if drawn is not None and "generated" in wanted:
            drawn, unseen = split(drawn, held_out_count(len(drawn), None), seed)
        trainer = Trainer(adapted, plan, TrainingData(real, checked, drawn, teacher), precision)

        models = [trainee] if teacher is None else [trainee, teacher]
        other_data = [one for one in (tested, extra) if one is not None]
        folder = job.write_to(out, overwrite, data, models, other_inputs=other_data, lasting=checkpoints.FILES)
        if folder is not None:
            job.begin(
                plan=describe(plan),
                held_out=held_out,
                data=digest(real.pixels, real.labels),
                generated=drawn and digest(drawn.pixels, drawn.labels),
                models=[_starting_point(trainee, adapted.fresh), teacher and teacher.fingerprint()],
                computation=[
                    _structure(trainee, example),
                    teacher and Identity(diagnose(teacher, example, place)).behaviour(),
                ],
                precision=precision,
            )
            process_group().on_main(lambda: trained.write_card(folder, trainee))
            checkpoints.resume(trainer, folder)
        trainer.run(lambda: checkpoints.save(trainer, folder) if folder else None)

        rows, summary, examples = before_and_after(trainer, final, settings, job.shards, illustrated=out is not None)
        best, history = trainer.model_with("best"), [asdict(epoch) for epoch in trainer.history]
        summary |= {"recipe": recipe, "plan": describe(plan), "history": history, "kept_epoch": trainer.kept_epoch}
        summary |= {"training_images": len(real), "held_out_images": held_out, "generated_images": len(drawn or ())}
        summary |= {"training_seconds": sum(epoch.seconds for epoch in trainer.history)}
        if unseen is not None and plan.phases[-1].examples == "generated":  # the paper's "DDPM accuracy"
            own = relabelled(unseen, trainer.fast_model_of(trainer.model_with("phase start")).classifier)
            threat = plan.threat(plan.judged_phase)
            summary["unseen_generated_images"] = len(own)
            summary["generated_accuracy"] = accuracy(trainer.fast_model_of(best), own, None, threat, seed)
        job.record(data.path, [best, *models[1:]])
        result = job.finish(summary, rows, examples, [best])
        figures = {name: summary[name] for name in ("clean_accuracy", "robust_accuracy", "interval", "history")}
        return Training(**vars(result), model=best, **figures)


def _device_for(model: Model, data: Dataset, asked: Device) -> torch.device:
    """Where the model runs, since it may hold tensors that cannot be moved."""
    with silenced():
        return diagnose(model, data.read(data.rows[:1], model.preprocessing), asked).device


def _starting_point(model: Model, fresh: bool) -> str:
    """Fresh weights differ each time that they are made, and a resumed run replaces them anyway."""
    preprocessing = (
        model.preprocessing,
        model.size,
        model.class_names,
        *(v is None or v.tolist() for v in (model.mean, model.std)),
    )
    stored_form = repr(preprocessing).replace("Preprocessing(", "Framing(", 1)  # as format 1 has it
    return digest(model, f"{stored_form};".encode(), fresh or model.fingerprint())


def _structure(model: Model, example: Tensor) -> str:
    """What the model's code does with whatever weights it has, in eval mode and in training."""
    with silenced():
        classifier = diagnose(private_copy(model), example, next(model.parameters()).device)
    return Identity(classifier).structure_in_training()


def _spread(data: Dataset, limit: int) -> Dataset:
    """At most `limit` images from all over the data, which may be sorted by class."""
    require(limit >= 1, f"--test-limit must be at least 1, not {limit}.")
    positions = evenly_spread(len(data), limit).tolist()
    return replace(data, rows=[data.rows[position] for position in positions])
