"""Adversarial training (Madry et al., 2018): attack each minibatch, and descend on the loss of what was found."""

import time
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import nn

from epsball.attacks.attack import describe
from epsball.attacks.attacker import precision_for
from epsball.core.hashing import digest
from epsball.core.rng import Rng
from epsball.models.diagnostics import diagnose
from epsball.models.fast.model import FastModel
from epsball.models.fast.tuning import tune
from epsball.models.loading.checkpoints import StateDict
from epsball.models.model import Model
from epsball.runtime.distributed import process_group
from epsball.runtime.isolation import seed_models
from epsball.runtime.messages import EpsballError, logger, option, require, silenced
from epsball.runtime.progress import bar
from epsball.training import validation
from epsball.training.adapting import Adapted, private_copy
from epsball.training.batches import augmented, minibatches, steps_per_epoch
from epsball.training.losses import Batch
from epsball.training.optimisers import Optimiser, update_moving_average
from epsball.training.plan import Plan, epochs_of
from epsball.training.recipes import Phase
from epsball.training.step import Backpropagation, perturbed
from epsball.training.training_data import ImageSet, TrainingData, perturbed_once, relabelled

_EPS_WARM_UP = 0.15
"""The share of the first phase over which eps grows from zero. A full budget at once can stall a fresh network."""
_STEPS_BETWEEN_LOSS_CHECKS = 50
"""Looking at the loss makes a GPU wait."""


class Trainer:
    """Everything random depends on the seed and the epoch alone, so `state_dict` is all that a resumed run needs."""

    _optimiser: Optimiser
    """Each phase has its own."""

    def __init__(self, adapted: Adapted, plan: Plan, data: TrainingData, precision: str) -> None:
        self.plan = plan
        self.data = data
        self._precision = precision
        self._head_boost = 10 if adapted.new_head and not adapted.fresh else 1
        self.model = adapted.model
        for module in self.model.modules():
            if isinstance(module, nn.Conv2d):
                module.to(memory_format=torch.channels_last)
        self._backpropagate = Backpropagation(self.model)  # which gives every process the main one's weights
        self._averaged = private_copy(self.model) if plan.averaging else self.model
        self._fast_model = self.fast_model_of(self.model)
        self.history: list[validation.Epoch] = []
        self.kept_epoch = 0
        self.weights = {name: _weights_of(self.model) for name in ("before", "phase start")}
        """Also "best" and "last", once an epoch is done."""
        # Fresh weights differ each time that they are made.
        start = [tuple(value.shape) if adapted.fresh else value for value in self.weights["before"].values()]
        self.identity = digest(describe(plan), data.real.labels, *data.validation.take(slice(None)), *start)
        """Tells this run's state from another's."""

    def run(self, after_epoch: Callable[[], None]) -> None:
        """Trains the epochs that are not yet in `history`."""
        first = 0
        for phase_index, phase in enumerate(self.plan.phases):
            if len(self.history) == first:
                self._begin_phase(phase_index)
            if epochs := range(len(self.history) - first, epochs_of(phase)):
                images = self._images_for(phase)
                for epoch in epochs:
                    started = time.perf_counter()
                    loss = self._train_epoch(phase_index, epoch, images)
                    self._validate(phase, first, loss, seconds=time.perf_counter() - started)
                    after_epoch()
            if phase.search is not None:  # a resumed run also tells of the epochs before it
                validation.warn_of_collapse(self.history[first : first + epochs_of(phase)])
            first += epochs_of(phase)

    def _train_epoch(self, phase_index: int, epoch: int, images: ImageSet) -> float:
        """Returns the mean loss. `epoch` and `step` count from the start of the phase."""
        plan = self.plan
        phase = plan.phases[phase_index]
        classifier = self._fast_model.classifier
        count = steps_per_epoch(images, plan)
        steps = count * epochs_of(phase)
        warm_up_steps = _EPS_WARM_UP * steps if plan.ramps_eps and phase_index == 0 else 1

        epoch_rng = Rng.seeded(plan.seed, torch.arange(1)).at(phase_index, epoch)
        seed_models(int(epoch_rng.at("dropout").integers(2**31)) + process_group().rank, classifier.device)
        draws = epoch_rng.at("clean").uniform(1 if phase.per_epoch else count)[0]
        stays_clean = (draws < phase.clean).expand(count).tolist()
        generated = self.data.generated if phase.examples == "fresh" else None
        batches = minibatches(images, generated, plan, classifier, site=(phase_index, epoch))

        total = torch.zeros((), device=classifier.device)
        with bar(f"Epoch {len(self.history) + 1}, {phase.name}", count, shared=False) as advance:
            for number, (pixels, labels, ids) in enumerate(batches):
                step = epoch * count + number
                if number == 0 or step == 1:  # a new head is zero, and hides any break in the gradients until it moves
                    self._fast_model = self.fast_model_of(self.model)
                rng = Rng.seeded(plan.seed, ids).at(phase_index, step)
                adversarial = clean = augmented(pixels, plan.augment, rng)

                # The inner maximisation, over the images.
                if phase.search is not None and phase.examples == "fresh" and not stays_clean[number]:
                    threat = plan.threat(phase)
                    threat = replace(threat, eps=threat.eps * min((step + 1) / warm_up_steps, 1))
                    self._fast_model.refresh()
                    adversarial = perturbed(
                        self._fast_model, phase.search, threat, clean, labels, rng, loss=phase.loss.attack_loss
                    )

                # The outer minimisation, over the weights.
                batch = Batch(clean, adversarial, labels, plan.label_smoothing, progress=step / steps)
                total += self._backpropagate(self._fast_model, phase, batch)
                self._optimiser.step(step, steps)
                if plan.averaging:
                    update_moving_average(self._averaged, self.model, plan.averaging, step)

                if (number % _STEPS_BETWEEN_LOSS_CHECKS == 0 or number == count - 1) and not total.isfinite():
                    raise EpsballError(
                        f"The loss became {float(total)} in epoch {epoch + 1}. Lower {option('learning_rate')}."
                    )
                advance(1)
        # Each process has kept BatchNorm's statistics of its own images.
        for buffer in nn.ModuleList([self.model.module, self._averaged.module]).buffers():
            if buffer.is_floating_point():
                process_group().average_(buffer)
        return float(total) / count

    def _validate(self, phase: Phase, first: int, loss: float, seconds: float) -> None:
        """Keeps the phase's best epoch, against robust overfitting. `first` is where the phase starts in `history`."""
        fast_model = self.fast_model_of(self._averaged)
        images = self.data.validation
        threat = self.plan.threat(phase)
        fgsm = validation.accuracy(fast_model, images, validation.FGSM, threat, self.plan.seed)
        clean, multi_step = validation.clean_and_multi_step_accuracy(fast_model, images, threat, self.plan.seed)
        epoch = len(self.history) + 1
        self.history.append(validation.Epoch(epoch, phase.name, loss, clean, fgsm, multi_step, seconds))
        logger.info(
            f"Epoch {epoch}, {phase.name}: loss {loss:.3f}; held out: clean {clean:.1%}, FGSM {fgsm:.1%}, "
            f"multi-step {multi_step:.1%}; {seconds:.0f} s"
        )
        if phase.search is not None:
            validation.warn_of_collapse(self.history[first:])
        self.weights["last"] = _weights_of(self._averaged)
        if validation.epoch_to_keep(self.history[first:], phase.search is not None) == epoch:
            self.weights["best"] = self.weights["last"]
            self.kept_epoch = epoch

    def _begin_phase(self, phase_index: int) -> None:
        """A phase starts from the weights that the one before it kept."""
        if phase_index:
            self.weights["phase start"] = self.weights["best"]
            for model in (self.model, self._averaged):
                model.module.load_state_dict(self.weights["best"])
        if phase_index == self.plan.preparation:
            self.weights["before"] = self.weights["phase start"]
        self._reset_optimiser()

    def _reset_optimiser(self) -> None:
        self._optimiser = Optimiser(self.model, self._fast_model.classifier.anatomy.head, self.plan, self._head_boost)

    def _images_for(self, phase: Phase) -> ImageSet:
        """The real images, or a fixed set made from the weights at the start of the phase."""
        if phase.examples == "fresh":
            return self.data.real
        source = self.data.source if phase.examples == "transferred" else None
        frozen = self.fast_model_of(source or self.model_with("phase start"))
        if phase.search is not None:
            return perturbed_once(self.data.real, frozen, phase.search, self.plan.threat(phase), self.plan.seed)
        assert self.data.generated is not None
        return relabelled(self.data.generated, frozen.classifier)

    def fast_model_of(self, model: Model) -> FastModel:
        example = self.data.real.take(slice(2))[0]
        with silenced():  # the final evaluation reports these findings once
            precision = precision_for(self._precision, self.plan.threat(self.plan.judged_phase), example)
            fast_model = tune(diagnose(model, example, next(self.model.parameters()).device), precision)
            require(
                fast_model.capabilities.offers("gradients"),
                f"{model.name} gives no gradients, so it cannot be trained or attacked.",
            )
        return fast_model

    def model_with(self, weights: str) -> Model:
        """A new model with one of `weights`."""
        model = private_copy(self.model).to(memory_format=torch.contiguous_format)
        model.module.load_state_dict(self.weights[weights])
        return model

    def state_dict(self) -> dict[str, Any]:
        return {
            "history": [asdict(epoch) for epoch in self.history],
            "kept_epoch": self.kept_epoch,
            "weights": self.weights,
            "live": _weights_of(self.model) if self.plan.averaging else self.weights["last"],
            "optimiser": self._optimiser.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.history = [validation.Epoch(**epoch) for epoch in state["history"]]
        self.kept_epoch = state["kept_epoch"]
        self.weights = state["weights"]
        self._averaged.module.load_state_dict(self.weights["last"])
        self.model.module.load_state_dict(state["live"])
        self._reset_optimiser()
        self._optimiser.load_state_dict(state["optimiser"])


def _weights_of(model: Model) -> StateDict:
    return {name: value.to("cpu", copy=True) for name, value in model.module.state_dict().items()}
