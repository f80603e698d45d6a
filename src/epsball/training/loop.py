"""Adversarial training (Madry et al., 2018): attack each minibatch, and descend on the loss of what was found."""

from dataclasses import replace

import torch
from torch import nn

from epsball.attacks.attacker import precision_for
from epsball.core.rng import Rng
from epsball.models.diagnostics import diagnose
from epsball.models.fast.model import FastModel
from epsball.models.fast.tuning import tune
from epsball.models.loading.checkpoints import StateDict
from epsball.models.model import Model
from epsball.runtime.distributed import process_group
from epsball.runtime.isolation import seed_models
from epsball.runtime.messages import EpsballError, option, require, silenced
from epsball.runtime.progress import bar
from epsball.training.adapting import Adapted, private_copy
from epsball.training.balance import Balance
from epsball.training.batches import augmented, minibatches, mirrored, steps_per_epoch
from epsball.training.losses import Batch
from epsball.training.optimisers import Optimiser, update_moving_average
from epsball.training.plan import Plan, epochs_of
from epsball.training.recipes import Phase
from epsball.training.step import Backpropagation, perturbed
from epsball.training.training_data import ImageSet, TrainingData

EPS_WARM_UP = 0.15
"""The share of the first phase over which eps grows from zero. A full budget at once can stall a fresh network."""
_STEPS_BETWEEN_LOSS_CHECKS = 50
"""Looking at the loss makes a GPU wait."""


class Learner:
    """A model in training, the moving average of its weights, and its optimiser."""

    optimiser: Optimiser
    """Each start has its own."""

    def __init__(self, adapted: Adapted, plan: Plan, data: TrainingData, precision: str) -> None:
        self._plan = plan
        self._data = data
        self._precision = precision
        self._head_boost = 10 if adapted.new_head and not adapted.fresh else 1
        self.model = adapted.model
        for module in self.model.modules():
            if isinstance(module, nn.Conv2d):
                module.to(memory_format=torch.channels_last)
        self._backpropagate = Backpropagation(self.model)  # which gives every process the main one's weights
        self.averaged = private_copy(self.model) if plan.averaging else self.model
        self._fast_model = self.fast_model_of(self.model)
        classifier = self._fast_model.classifier
        shares = data.class_shares(plan.generated_share, classifier.classes).to(classifier.device, classifier.dtype)
        self.balance = self._backpropagate.balance = Balance(shares) if plan.balance else None

    def start_from(self, weights: StateDict, rate_share: float = 1.0) -> None:
        for model in (self.model, self.averaged):
            model.module.load_state_dict(weights)
        if self.balance is not None:
            self.balance.weights.fill_(1)
        plan = replace(self._plan, learning_rate=rate_share * self._plan.learning_rate)
        self.optimiser = Optimiser(self.model, self._fast_model.classifier.anatomy.head, plan, self._head_boost)

    def train_epoch(self, phase: Phase, phase_index: int, epoch: int, images: ImageSet, title: str) -> float:
        """Returns the mean loss. `epoch` and `step` count from the start of the phase."""
        plan = self._plan
        classifier = self._fast_model.classifier
        count = steps_per_epoch(images, plan)
        steps = count * epochs_of(phase)
        warm_up_steps = EPS_WARM_UP * steps if plan.ramps_eps and phase_index == 0 else 1

        epoch_rng = Rng.seeded(plan.seed, torch.arange(1)).at(phase_index, epoch)
        seed_models(int(epoch_rng.at("dropout").integers(2**31)) + process_group().rank, classifier.device)
        draws = epoch_rng.at("clean").uniform(1 if phase.per_epoch else count)[0]
        stays_clean = (draws < phase.clean).expand(count).tolist()
        generated = self._data.generated if phase.examples == "fresh" else None
        batches = minibatches(images, generated, plan, classifier, site=(phase_index, epoch))

        total = torch.zeros((), device=classifier.device)
        with bar(title, count, shared=False) as advance:
            for number, (pixels, labels, ids) in enumerate(batches):
                step = epoch * count + number
                if number == 0 or step == 1:  # a new head is zero, and hides any break in the gradients until it moves
                    self._fast_model = self.fast_model_of(self.model)
                rng = Rng.seeded(plan.seed, ids).at(phase_index, step)
                adversarial = clean = augmented(pixels, plan.augment, mirrored(ids, plan.seed, epoch), rng)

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
                self.optimiser.step(step, steps)
                if plan.averaging:
                    update_moving_average(self.averaged, self.model, plan.averaging, step)

                if (number % _STEPS_BETWEEN_LOSS_CHECKS == 0 or number == count - 1) and not total.isfinite():
                    raise EpsballError(
                        f"The loss became {float(total)} in epoch {epoch + 1}. Lower {option('learning_rate')}."
                    )
                advance(1)
        if self.balance is not None:
            self.balance.end_epoch()
        # Each process has kept BatchNorm's statistics of its own images.
        for buffer in nn.ModuleList([self.model.module, self.averaged.module]).buffers():
            if buffer.is_floating_point():
                process_group().average_(buffer)
        return float(total) / count

    def fast_model_of(self, model: Model) -> FastModel:
        example = self._data.real.take(slice(2))[0]
        with silenced():  # the final evaluation reports these findings once
            precision = precision_for(self._precision, self._plan.threat(self._plan.judged_phase), example)
            fast_model = tune(diagnose(model, example, next(self.model.parameters()).device), precision)
            require(
                fast_model.capabilities.offers("gradients"),
                f"{model.name} gives no gradients, so it cannot be trained or attacked.",
            )
        return fast_model
