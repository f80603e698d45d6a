"""An attack bound to a model, a threat and a seed."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from epsball.attacks.attack import Attack, is_own
from epsball.attacks.driver import EarlyStop, Outcome
from epsball.attacks.problem import Problem
from epsball.core.batch import joined, put, rows_where, select
from epsball.core.losses import Goal, predictions, rivals
from epsball.core.rng import Rng
from epsball.core.threats import LEVELS, Threat
from epsball.models.classifier import Classifier
from epsball.models.fast.model import FastModel
from epsball.models.scores import magnitude
from epsball.runtime.devices import is_out_of_memory
from epsball.runtime.distributed import process_group
from epsball.runtime.messages import EpsballError, OutOfMemory, note, require, warn
from epsball.runtime.progress import Advance, ignore

DECISIVE = 1e-5
"""The margin, as a share of the largest logit, that survives a change of batch size or fp32 kernel."""
_METERED_POOL = 32


@dataclass(frozen=True)
class Attacker:
    fast_model: FastModel
    attack: Attack
    threat: Threat
    seed: int = 0
    white_box: bool = False
    """Only the fast model's own model is to be fooled, so searches may stop at their first success."""
    quantize: bool = False
    """Results are rounded to 8 bits, as a file holds them."""

    @property
    def is_storable(self) -> bool:
        """Whether the attack and the threat are made of epsball's parts alone. A user's code may change unseen."""
        return is_own((self.attack, self.threat))

    def check(self) -> None:
        """Raises before any long work if the attack cannot run on this model and threat."""
        if obstacle := self.attack.obstacle(self.fast_model, self.threat):
            raise EpsballError(obstacle)
        if substitute := getattr(self.attack.objective.loss, "substitute", None):
            for text in substitute(self.fast_model.classifier.classes):
                note(text)
        if self.attack.search.falls_short(self.threat):
            warn(
                f"{self.attack.name}'s steps add up to less than eps, so it cannot use its whole budget. "
                "Take more or longer ones."
            )

    def problem(self, clean: Tensor, goal: Goal, ids: Tensor) -> Problem:
        threat = self.threat.for_8_bits() if self.quantize else self.threat
        rng = Rng.seeded(self.seed, ids.to(clean.device)).of_images(clean)
        return Problem.fresh(self.fast_model, self.attack.objective, threat, clean, goal, rng)

    def __call__(
        self, clean: Tensor, goal: Goal, ids: Tensor, advance: Advance = ignore, early_stop: EarlyStop | None = None
    ) -> Outcome:
        """Attacks a pool. If the search's state leaves no room for the model, each half is taken in turn."""
        classifier = self.fast_model.classifier
        batch_size = classifier.batch_size
        try:
            return self._cascade(self.problem(clean, goal, ids), advance, early_stop)
        except (OutOfMemory, RuntimeError, MemoryError) as error:
            if not isinstance(error, OutOfMemory) and not is_out_of_memory(error):
                raise
            if len(clean) == 1:
                raise OutOfMemory(f"Not even one image fits in memory with {classifier.model.name}.") from error
        # Outside the handler, the error no longer holds on to the state.
        classifier.batch_size = batch_size
        note(f"Memory ran out, so {self.attack.name} works on fewer images at a time.")
        half = len(clean) // 2
        first = self(*select((clean, goal, ids), slice(half)), advance, early_stop)
        second = self(
            *select((clean, goal, ids), slice(half, None)), advance, early_stop and _shifted(early_stop, half)
        )
        return joined([first, second])

    def _cascade(self, whole: Problem, advance: Advance, early_stop: EarlyStop | None) -> Outcome:
        """One attempt for each restart and rival class, on the images that no earlier one solved."""
        goals = self._goals(whole) * self.attack.restarts
        if len(goals) == 1:
            return self._attempt(replace(whole, goal=goals[0]), advance, early_stop)
        best = Outcome.unchanged(whole)
        is_verified = self.white_box and self.attack.search.stops_early
        for index, goal in enumerate(goals):
            rows = rows_where(~best.solved)
            advance((len(whole.clean) - len(rows)) / len(goals))
            if len(rows) == 0:
                continue
            problem = replace(whole, goal=goal, rng=whole.rng.at("attempt", index), count=best.count).take(rows)
            outcome = self._attempt(problem, lambda amount: advance(amount / len(goals)), early_stop)
            if not is_verified:
                outcome = replace(outcome, solved=self._verify(outcome.images, problem))
            better = outcome.solved | (outcome.closest >= best.closest[rows])
            put(best, rows[better], select(outcome, better))
            put(best.count, rows, outcome.count)
        return best

    def _goals(self, problem: Problem) -> list[Goal]:
        goal = problem.goal
        if not self.attack.rivals or goal.targets is not None:
            return [goal]
        logits = self.fast_model.classifier.logits_in_batches(problem.clean)
        return [Goal(goal.labels, rival, any_class=True) for rival in rivals(logits, goal.labels, self.attack.rivals).T]

    def _attempt(self, problem: Problem, advance: Advance, early_stop: EarlyStop | None) -> Outcome:
        search = self.attack.search.suited_to(problem.threat)
        # A user's search may write over the clean images, or report margins that hide its successes.
        is_trusted = is_own(search)
        given = problem if is_trusted else replace(problem, clean=problem.clean.clone())
        outcome = search.run(given, self._verify, self.white_box, early_stop, advance)
        self._require_within_budget(outcome.images, problem)
        if self.white_box and not is_trusted and not problem.is_trivial:
            outcome = replace(outcome, solved=outcome.solved | self._verify(outcome.images, problem))
        if not self.quantize:
            return outcome
        if search.minimises_distance:  # the smallest change that works seldom still works once it is rounded
            for growth in (1.1, 1.2, 1.5, 2, 100):
                failed = ~self._verify(outcome.images, problem)
                outcome.images[failed] = problem.project(problem.clean.lerp(outcome.images, growth))[failed]
            outcome = replace(outcome, solved=self._verify(outcome.images, problem))
        return replace(outcome, images=self.threat.to_8_bits(outcome.images, problem.clean))

    def _require_within_budget(self, images: Tensor, problem: Problem) -> None:
        """An error, since to drop such images in silence would make the model look safer."""
        if problem.is_trivial:
            return
        name, threat = self.attack.name, problem.threat
        low, high = map(float, images.aminmax())
        require(not math.isnan(low), f"{name} made images that are not finite. Its options are too extreme.")
        require(low >= 0 and high <= 1, f"{name} made images from {low:.6g} to {high:.6g}, outside [0, 1].")
        if self.attack.search.stays_in_ball:
            distance = float(threat.distance(images, problem.clean).max())
            require(
                distance <= threat.eps + threat.tolerance(images),
                f"{name} left its budget: an image is at distance {distance:.6g} under {threat.norm}, and eps is "
                f"{threat.eps:.6g}. A search must `project` its images, and a threat's `shorten` must meet its "
                "`distance`.",
            )

    def _verify(self, images: Tensor, problem: Problem) -> Tensor:
        if self.quantize:
            images = self.threat.to_8_bits(images, problem.clean)
        classifier, repair = self.fast_model.classifier, self.fast_model.repair
        scores = classifier.verdict(images)
        is_decisive = _is_decisive(scores, problem.goal)
        if repair is not None and repair.scores is not None:  # a squashed output makes a clear lead look like noise
            behind = classifier.in_batches(len(images), lambda rows: repair.logits(classifier, images[rows]))
            is_decisive |= _is_decisive(torch.cat(behind), problem.goal)
        return is_decisive & problem.goal.is_reached_by(predictions(scores))


def fools(scores: Tensor, goal: Goal) -> Tensor:
    """Whether a verdict reaches the goal, by more than rounding could undo."""
    return _is_decisive(scores, goal) & goal.is_reached_by(predictions(scores))


def _is_decisive(scores: Tensor, goal: Goal) -> Tensor:
    margin = goal.margin(scores)
    is_tie = margin == 0  # as between whole or clipped scores, where the first class wins
    return is_tie | (margin > DECISIVE * magnitude(scores))


def _shifted(early_stop: EarlyStop, first_place: int) -> EarlyStop:
    return lambda step, places, closest: early_stop(step, places + first_place, closest)


def full_pool_size(classifier: Classifier) -> int:
    """How many images a search works on at once: several of the model's batches, but few enough to stay in cache."""
    if classifier.meter is not None:  # each pool is stored when it is finished, and calls may cost money
        return _METERED_POOL
    values = 2**21 if classifier.device.type == "cpu" else 2**25
    return max(values // classifier.example.numel() // classifier.full_batch_size, 1) * classifier.full_batch_size


def pool_size(classifier: Classifier, images: int) -> int:
    """Small enough to keep every GPU busy. CPUs keep whole pools, so that the process count changes no arithmetic."""
    if classifier.device.type == "cpu":
        return full_pool_size(classifier)
    pools_each = max(math.ceil(images / (full_pool_size(classifier) * process_group().size)), 1)
    return max(math.ceil(images / (pools_each * process_group().size)), 1)


def precision_for(asked: str, threat: Threat, example: Tensor, needs_exact_scores: bool = False) -> str:
    """Low precision would flatter a model under a budget of less than a level, so "auto" is fp32 there."""
    is_finer_than_a_level = threat.eps * threat.per_value(example) * LEVELS < 1 - 1e-6
    return "fp32" if asked == "auto" and (needs_exact_scores or is_finer_than_a_level) else asked
