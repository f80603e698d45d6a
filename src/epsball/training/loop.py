"""The one training loop."""

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from epsball.attacks.attack import describe
from epsball.attacks.attacker import precision_for
from epsball.core.batch import chunks
from epsball.core.hashing import digest
from epsball.core.rng import Rng
from epsball.models.classifier import Classifier
from epsball.models.diagnostics import diagnose
from epsball.models.fast.model import FastModel
from epsball.models.fast.tuning import tune
from epsball.models.loading.checkpoints import StateDict
from epsball.models.model import Model
from epsball.runtime.distributed import process_group
from epsball.runtime.isolation import seed_models
from epsball.runtime.messages import EpsballError, logger, require, silenced, warn
from epsball.runtime.progress import bar
from epsball.training import validation
from epsball.training.adapting import Adapted, private_copy
from epsball.training.images import ImageSet, augmented, gathered
from epsball.training.losses import Batch
from epsball.training.optimisers import Optimiser, average_into
from epsball.training.plan import Plan, epochs_of
from epsball.training.recipes import Phase
from epsball.training.step import Learner, perturbed, scaled

_EPS_RAMP = 0.15
"""The share of the first phase over which eps grows from zero. A full budget at once can stall a fresh network."""
_GENERATED_IDS = 2**40


@dataclass(frozen=True)
class TrainingData:
    real: ImageSet
    validation: ImageSet
    generated: ImageSet | None
    source: Model | None
    """The model that transferred examples are made on."""


class Trainer:
    """Everything random depends on the seed and the epoch alone, so `state_dict` is all that a resumed run needs."""

    def __init__(self, adapted: Adapted, plan: Plan, data: TrainingData, precision: str) -> None:
        self.plan, self._data, self._precision = plan, data, precision
        self._head_boost = 10 if adapted.new_head and not adapted.fresh else 1
        self._model = adapted.model
        for module in self._model.modules():
            if isinstance(module, nn.Conv2d):
                module.to(memory_format=torch.channels_last)
        self._learn = Learner(self._model)  # which gives every process the leader's weights
        self._averaged = private_copy(self._model) if plan.averaging else self._model
        self._fast_model = self.fast_model_of(self._model)
        self._optimiser: Optimiser | None = None
        self.history: list[validation.Epoch] = []
        self.kept_epoch = 0
        self.weights = {name: weights_of(self._model) for name in ("before", "phase start")}
        """Also "best" and "last", once an epoch is done."""
        # Fresh weights differ each time that they are made.
        start = [tuple(value.shape) if adapted.fresh else value for value in self.weights["before"].values()]
        self.identity = digest(describe(plan), data.real.labels, *data.validation.take(slice(None)), *start)
        """Tells this run's state from another's."""

    def fast_model_of(self, model: Model) -> FastModel:
        example = self._data.real.take(slice(2))[0]
        with silenced():  # the final evaluation reports these findings once
            precision = precision_for(self._precision, self.plan.threat(self.plan.judged_phase), example)
            fast_model = tune(diagnose(model, example, next(self._model.parameters()).device), precision)
            require(
                fast_model.capabilities.offers("gradients"),
                f"{model.name} gives no gradients, so it cannot be trained or attacked.",
            )
        return fast_model

    def model_with(self, weights: str) -> Model:
        model = private_copy(self._model).to(memory_format=torch.contiguous_format)
        model.module.load_state_dict(self.weights[weights])
        return model

    def run(self, after_epoch: Callable[[], None]) -> None:
        first = 0
        for index, phase in enumerate(self.plan.phases):
            last = first + epochs_of(phase)
            if len(self.history) < last:
                if len(self.history) == first:
                    self._begin(index)
                images = self._images_for(phase)
                while len(self.history) < last:
                    loss, seconds = self._train_epoch(index, len(self.history) - first, images)
                    self._check(phase, first, loss, seconds)
                    after_epoch()
            if phase.search is not None:
                validation.warn_of_collapse(self.history[first:last])
            first = last

    def state_dict(self) -> dict[str, Any]:
        assert self._optimiser is not None
        return {
            "history": [asdict(epoch) for epoch in self.history],
            "kept_epoch": self.kept_epoch,
            "weights": self.weights,
            "live": weights_of(self._model) if self.plan.averaging else self.weights["last"],
            "optimiser": self._optimiser.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.history = [validation.Epoch(**epoch) for epoch in state["history"]]
        self.kept_epoch, self.weights = state["kept_epoch"], state["weights"]
        self._averaged.module.load_state_dict(self.weights["last"])
        self._model.module.load_state_dict(state["live"])
        self._optimiser = self._new_optimiser()
        self._optimiser.load_state_dict(state["optimiser"])

    def _new_optimiser(self) -> Optimiser:
        return Optimiser(self._model, self._fast_model.classifier.anatomy.head, self.plan, self._head_boost)

    def _begin(self, index: int) -> None:
        """A phase starts from the weights that the one before it kept."""
        if index:
            self.weights["phase start"] = self.weights["best"]
            for model in (self._model, self._averaged):
                model.module.load_state_dict(self.weights["best"])
        if index == self.plan.preparation:
            self.weights["before"] = self.weights["phase start"]
        self._optimiser = self._new_optimiser()

    def _images_for(self, phase: Phase) -> ImageSet:
        """The real images, or a fixed set made from the weights at the start of the phase."""
        real, generated, source = self._data.real, self._data.generated, self._data.source
        if phase.examples == "fresh":
            return real
        frozen = self.fast_model_of(
            source if phase.examples == "transferred" and source else self.model_with("phase start")
        )
        classifier, search = frozen.classifier, phase.search
        if phase.examples == "generated":
            assert generated is not None
            return relabelled(generated, classifier)
        assert search is not None

        def attacked(rows: slice) -> Tensor:
            pixels, labels = real.take(rows)
            rng = Rng.seeded(self.plan.seed, real.rows[rows].to(classifier.device)).at("once")
            threat = self.plan.threat(phase)
            return perturbed(frozen, search, threat, classifier.place(pixels), labels.to(classifier.device), rng)

        pixels = gathered(
            "Perturbing the training set", classifier.example.half(), len(real), attacked, classifier.device
        )
        return ImageSet(pixels, real.labels[real.rows], torch.arange(len(real)))

    def _train_epoch(self, index: int, epoch: int, images: ImageSet) -> tuple[float, float]:
        plan, phase, classifier = self.plan, self.plan.phases[index], self._fast_model.classifier
        assert self._optimiser is not None
        dice = Rng.seeded(plan.seed, torch.arange(1)).at(index, epoch)
        seed_models(int(dice.at("dropout").integers(2**31)) + process_group().rank, classifier.device)
        generated = self._data.generated if phase.examples == "fresh" else None
        size = min(plan.batch_size, len(images))
        require(
            size >= 2 * process_group().size,
            f"A batch of {size} images is too small for {process_group().size} processes.",
        )
        mixed = min(round(size * plan.generated_share), size - 1) if generated else 0
        count = len(images) // size
        parts = [_Feed(images, _order(images, count, size - mixed, plan.seed, index, epoch), 0, 0)]
        if generated and mixed:
            order = _order(generated, count, mixed, plan.seed + 1, index, epoch)
            parts.append(_Feed(generated, order, _GENERATED_IDS, size - mixed))
        left_clean = (dice.at("clean").uniform(1 if phase.per_epoch else count)[0] < phase.clean).expand(count).tolist()
        steps, total, started = count * epochs_of(phase), torch.zeros((), device=classifier.device), time.perf_counter()
        with bar(f"Epoch {len(self.history) + 1}, {phase.name}", count, shared=False) as advance:
            for number in range(count):
                step = epoch * count + number
                if number == 0 or step == 1:  # a new head is zero, and hides any break in the gradients until it moves
                    self._fast_model = self.fast_model_of(self._model)
                clean, labels, ids = map(
                    torch.cat, zip(*(part.batch(number, classifier) for part in parts), strict=True)
                )
                rng = Rng.seeded(plan.seed, ids).at(index, step)
                adversarial = clean = augmented(clean, plan.augment, rng)
                if phase.search is not None and phase.examples == "fresh" and not left_clean[number]:
                    ramp = (step + 1) / (_EPS_RAMP * steps) if plan.ramps_eps and index == 0 else 1
                    self._fast_model.refresh()
                    threat, loss = scaled(plan.threat(phase), ramp), phase.loss.attack_loss()
                    adversarial = perturbed(self._fast_model, phase.search, threat, clean, labels, rng, loss)
                total += self._learn(
                    self._fast_model, phase, Batch(clean, adversarial, labels, plan.label_smoothing, step / steps)
                )
                self._optimiser.step(step, steps)
                if plan.averaging:
                    average_into(self._averaged, self._model, plan.averaging, step)
                # Looking at the loss makes a GPU wait, so it is done only now and then.
                if (number % 50 == 0 or number == count - 1) and not total.isfinite():
                    raise EpsballError(f"The loss became {float(total)} in epoch {epoch + 1}. Lower --learning-rate.")
                advance(1)
        for model in {id(one): one for one in (self._model, self._averaged)}.values():
            self._learn.agree_on_statistics(model)
        return float(total) / count, time.perf_counter() - started

    def _check(self, phase: Phase, first: int, loss: float, seconds: float) -> None:
        fast_model, images = self.fast_model_of(self._averaged), self._data.validation
        threat, seed = self.plan.threat(phase), self.plan.seed
        fgsm = validation.accuracy(fast_model, images, validation.FGSM, threat, seed)
        clean, multi_step = validation.clean_and_multi_step_accuracy(fast_model, images, threat, seed)
        self.history.append(validation.Epoch(len(self.history) + 1, phase.name, loss, clean, fgsm, multi_step, seconds))
        logger.info(
            f"Epoch {len(self.history)}, {phase.name}: loss {loss:.3f}; held out: clean {clean:.1%}, FGSM {fgsm:.1%}, "
            f"multi-step {multi_step:.1%}; {seconds:.0f} s"
        )
        if phase.search is not None:
            validation.warn_of_collapse(self.history[first:])
        self.weights["last"] = weights_of(self._averaged)
        if validation.epoch_to_keep(self.history[first:], phase.search is not None) == len(self.history):
            self.weights["best"], self.kept_epoch = self.weights["last"], len(self.history)


def weights_of(model: Model) -> StateDict:
    return {name: value.to("cpu", copy=True) for name, value in model.module.state_dict().items()}


def relabelled(images: ImageSet, classifier: Classifier) -> ImageSet:
    """The images with the model's answers as their labels, apart from those for which it has none."""
    labels = images.labels.clone()
    for rows in chunks(len(images), classifier.batch_size):
        labels[images.rows[rows]] = classifier.predict(classifier.place(images.take(rows)[0])).cpu()
    answered, name = labels[images.rows] >= 0, classifier.model.name
    require(bool(answered.any()), f"{name} returns NaN for every generated image, so it cannot label them.")
    if not answered.all():
        warn(f"{name} returns NaN for {int((~answered).sum())} of {len(images)} generated images, which are left out.")
    return replace(images, labels=labels).subset(answered)


def _order(images: ImageSet, batches: int, size: int, seed: int, *site: int) -> Tensor:
    """[batches, size] positions: shuffled passes over the images, as many as it takes."""
    rng = Rng.seeded(seed, images.rows).at("order", *site)
    passes = [rng.at(turn).integers(2**62).argsort() for turn in range(-(-batches * size // len(images)))]
    return torch.cat(passes)[: batches * size].view(batches, size)


class _Feed:
    """This process's share of each batch. The epoch's indices move to where the pixels are once, not at each step."""

    def __init__(self, images: ImageSet, order: Tensor, first_id: int, images_before: int) -> None:
        everyone, self._pixels, self._first_id = process_group(), images.pixels, first_id
        rows = images.rows[order[:, (everyone.rank - images_before) % everyone.size :: everyone.size]]
        self._rows, self._labels = rows.to(images.pixels.device), images.labels[rows].to(images.pixels.device)

    def batch(self, number: int, classifier: Classifier) -> tuple[Tensor, Tensor, Tensor]:
        """Pixels, labels and ids on the device."""
        rows, device = self._rows[number], classifier.device
        return classifier.place(self._pixels[rows]), self._labels[number].to(device), rows.to(device) + self._first_id
