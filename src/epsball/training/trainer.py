"""The course of a training run: its phases, the check after each epoch, and what follows from that check."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from epsball.core.hashing import digest
from epsball.models.loading.checkpoints import StateDict
from epsball.models.model import Model
from epsball.runtime.messages import logger
from epsball.training import keeping, validation
from epsball.training.adapting import Adapted, private_copy
from epsball.training.keeping import Epoch
from epsball.training.loop import EPS_WARM_UP, Learner
from epsball.training.losses import Standard
from epsball.training.plan import Plan, epochs_of
from epsball.training.recipes import Phase
from epsball.training.training_data import ImageSet, TrainingData, perturbed_once, relabelled

_EASED_BUDGETS = (0.75, 0.5, 0.25, 0.1, 0.0)
_EASED_RATE = 0.25
"""Shares of eps, and of the learning rate."""


class Trainer:
    """Everything random depends on the seed and the epoch alone, so `state_dict` is all that a resumed run needs."""

    def __init__(self, adapted: Adapted, plan: Plan, data: TrainingData, precision: str) -> None:
        self.plan = plan
        self.data = data
        self._learner = Learner(adapted, plan, data, precision)
        self.model = self._learner.model
        self.fast_model_of = self._learner.fast_model_of
        self.history: list[Epoch] = []
        self.collapses: list[Epoch] = []
        """Each sent the run back to an earlier epoch. What came after that one is no longer in `history`."""
        self.kept_epoch = 0
        """0 stands for the weights "before"."""
        self._is_confirmed = False
        self.weights = {name: _weights_of(self.model) for name in ("before", "phase start")}
        """Once an epoch is done, also "last" and "best"."""
        # Fresh weights differ each time that they are made.
        start = [tuple(value.shape) if adapted.fresh else value for value in self.weights["before"].values()]
        self.identity = digest(plan.described(), data.real.labels, *data.validation.take(slice(None)), *start)
        """Tells this run's state from another's."""

    def run(self, after_epoch: Callable[[], None]) -> None:
        """Trains the epochs that are not yet in `history`."""
        first = 0
        for phase_index, phase in enumerate(self.plan.phases):
            if len(self.history) == first:
                self._begin_phase(phase_index)
            if len(self.history) < first + epochs_of(phase):
                self._run_phase(phase_index, first, after_epoch)
            if phase.search is not None:  # a resumed run also tells of the epochs before it
                keeping.warn_of_collapse(self.history[first : first + epochs_of(phase)])
            first += epochs_of(phase)
        self._win_back_clean_accuracy(first, after_epoch)
        if self.kept_epoch and not self._is_confirmed:
            self._confirm_kept_epoch()
            after_epoch()

    def _run_phase(self, phase_index: int, first: int, after_epoch: Callable[[], None]) -> None:
        """`first` is where the phase starts in `history`."""
        phase = self._strengthened(phase_index, first)
        images = self._images_for(phase)
        while (done := len(self.history) - first) < epochs_of(phase):
            self._run_epoch(phase, phase_index, done, images)
            # Until half an epoch after eps is reached, any model does far better against one step than against many.
            at_full_eps = phase_index > 0 or done + 1 >= EPS_WARM_UP * epochs_of(phase) + 0.5
            gap_suffices = at_full_eps and phase.search is not None and phase.search.steps == 1
            if phase.stronger() and keeping.has_overfitted(
                self.history[first:], len(self.data.validation), gap_suffices
            ):
                self._go_back(first)
                phase = self._strengthened(phase_index, first)
                logger.info(f"Robustness has collapsed. Going back to epoch {len(self.history)}, for {phase.name}.")
            else:
                self._keep(phase_index, first)
                after_epoch()

    def _strengthened(self, phase_index: int, first: int) -> Phase:
        """The phase, with a stronger attack for each of its collapses."""
        phase = self.plan.phases[phase_index]
        for collapse in self.collapses:
            if first < collapse.epoch <= first + epochs_of(phase):
                phase = phase.stronger() or phase
        return phase

    def _go_back(self, first: int) -> None:
        """To the epoch that the phase has kept, or else to its start."""
        self.collapses.append(self.history.pop())
        del self.history[max(self.kept_epoch, first) :]
        self._learner.start_from(self.weights["best" if self.kept_epoch > first else "phase start"])

    def _win_back_clean_accuracy(self, planned: int, after_epoch: Callable[[], None]) -> None:
        """Further epochs at smaller and smaller budgets, until one is within the limit on clean accuracy."""
        last = len(self.plan.phases) - 1
        first = planned - epochs_of(self.plan.phases[last])
        phase = self._strengthened(last, first)
        for done, share in list(enumerate(_EASED_BUDGETS))[len(self.history) - planned :]:
            if phase.search is None or self.history[-1].clean_accuracy >= self.least_clean:
                return
            eased = replace(phase, name=f"{share:.0%} of eps", eps=share * (phase.eps or 0), epochs=1)
            eased = eased if share else replace(eased, search=None, loss=Standard())
            self._learner.start_from(self.weights["last"], _EASED_RATE)
            self._run_epoch(eased, last + 1 + done, 0, self._images_for(eased))
            self._keep(last, first)
            after_epoch()

    @cached_property
    def least_clean(self) -> float:
        """The held-out clean accuracy that the kept weights must have."""
        plan = self.plan
        if plan.max_clean_drop is None:
            return 0.0
        before = self.fast_model_of(self.model_with("before"))
        clean = validation.accuracy(before, self.data.validation, None, plan.threat(plan.judged_phase), plan.seed)
        return round(clean - plan.max_clean_drop, 9)

    def _run_epoch(self, phase: Phase, phase_index: int, epoch: int, images: ImageSet) -> None:
        number = len(self.history) + 1
        started = time.perf_counter()
        loss = self._learner.train_epoch(phase, phase_index, epoch, images, f"Epoch {number}, {phase.name}")
        seconds = time.perf_counter() - started
        threat = self.plan.threat(self.plan.phases[min(phase_index, len(self.plan.phases) - 1)])
        held_out = validation.check(
            self.fast_model_of(self._learner.averaged), self.data.validation, threat, self.plan.seed
        )
        self.history.append(
            Epoch(number, phase.name, loss, held_out.clean, held_out.fgsm, held_out.robust, seconds, held_out.balanced)
        )
        logger.info(
            f"Epoch {number}, {phase.name}: loss {loss:.3f}; held out: clean {held_out.clean:.1%}, "
            f"FGSM {held_out.fgsm:.1%}, robust {held_out.robust:.1%}; {seconds:.0f} s"
        )

    def _keep(self, phase_index: int, first: int) -> None:
        """Keeps the newest weights if they are the phase's best, against robust overfitting."""
        epochs = self.history[first:]
        phase = self.plan.phases[phase_index]
        if phase.search is not None:
            keeping.warn_of_collapse(epochs[: epochs_of(phase)])
        self.weights["last"] = _weights_of(self._learner.averaged)
        least_clean = self.least_clean if phase_index == len(self.plan.phases) - 1 else 0
        kept = keeping.epoch_to_keep(epochs, self._criterion(phase), least_clean)
        if kept in (0, len(self.history)):
            self.kept_epoch = kept
            self.weights["best"] = self.weights["last" if kept else "before"]

    def _confirm_kept_epoch(self) -> None:
        """All of its survivors get the further attacks, of which the other epochs' had only a sample."""
        plan, kept = self.plan, self.history[self.kept_epoch - 1]
        best = self.fast_model_of(self.model_with("best"))
        held_out = validation.check(best, self.data.validation, plan.threat(plan.phases[-1]), plan.seed, 1.0)
        logger.info(f"Epoch {kept.epoch} is kept; held out, under further attacks: robust {held_out.robust:.1%}")
        if held_out.robust < kept.pgd_accuracy:
            lowered = replace(kept, pgd_accuracy=held_out.robust, balanced_accuracy=held_out.balanced)
            self.history[kept.epoch - 1] = lowered
        self._is_confirmed = True

    def _criterion(self, phase: Phase) -> keeping.Criterion:
        balance, held_out = self._learner.balance, self.data.validation
        if phase.search is None:
            return keeping.Criterion("clean_accuracy")
        if balance is None or not balance.is_uneven:
            return keeping.Criterion("pgd_accuracy")
        return keeping.Criterion.over_classes(held_out.labels[held_out.rows])

    def _begin_phase(self, phase_index: int) -> None:
        """A phase starts from the weights that the one before it kept."""
        if phase_index:
            self.weights["phase start"] = self.weights["best"]
        if phase_index == self.plan.preparation:
            self.weights["before"] = self.weights["phase start"]
        self._learner.start_from(self.weights["phase start"])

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

    def model_with(self, weights: str) -> Model:
        """A new model with one of `weights`."""
        model = private_copy(self.model).to(memory_format=torch.contiguous_format)
        model.module.load_state_dict(self.weights[weights])
        return model

    def state_dict(self) -> dict[str, Any]:
        return {
            "history": [epoch.stored() for epoch in self.history],
            "collapses": [epoch.stored() for epoch in self.collapses],
            "kept_epoch": self.kept_epoch,
            "is_confirmed": self._is_confirmed,
            "weights": self.weights,
            "live": _weights_of(self.model) if self.plan.averaging else self.weights["last"],
            "optimiser": self._learner.optimiser.state_dict(),
            "class_weights": self._learner.balance and self._learner.balance.weights.cpu(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.history = [Epoch(**epoch) for epoch in state["history"]]
        self.collapses = [Epoch(**epoch) for epoch in state["collapses"]]
        self.kept_epoch = state["kept_epoch"]
        self._is_confirmed = state["is_confirmed"]
        self.weights = state["weights"]
        self._learner.start_from(self.weights["last"])
        self.model.module.load_state_dict(state["live"])
        self._learner.optimiser.load_state_dict(state["optimiser"])
        if self._learner.balance is not None:
            self._learner.balance.weights.copy_(state["class_weights"])


def _weights_of(model: Model) -> StateDict:
    return {name: value.to("cpu", copy=True) for name, value in model.module.state_dict().items()}
