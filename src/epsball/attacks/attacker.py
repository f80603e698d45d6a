"""An attack bound to a model, a threat and a seed."""

from dataclasses import dataclass, replace

from torch import Tensor

from epsball.attacks.ascent import Ascent
from epsball.attacks.attack import Attack
from epsball.attacks.driver import Outcome, Patience, run
from epsball.attacks.problem import Problem, Tally
from epsball.losses import Goal
from epsball.messages import require, warn
from epsball.models.surrogate import Surrogate
from epsball.progress import Advance, ignore
from epsball.rng import Rng
from epsball.threat import Threat

_DECISIVE = 1e-5
"""The margin, as a share of the largest logit, that survives a change of batch size or fp32 kernel."""


@dataclass(frozen=True)
class Attacker:
    surrogate: Surrogate
    attack: Attack
    threat: Threat
    seed: int = 0
    white_box: bool = False
    """Only the surrogate's own model is to be fooled, so searches may stop at their first success."""
    rounds: bool = False
    """Results are rounded to 8 bits, as a file holds them."""

    def check(self) -> None:
        """Raises before any long work if the attack cannot run on this model and threat."""
        search, name = self.attack.search, self.attack.name
        require(self.threat.norm in search.norms, f"{name} works with --norm {' or '.join(search.norms)}.")
        require(
            not search.needs_gradients or self.surrogate.differentiable,
            f"{name} needs gradients, and {self.surrogate.classifier.model.name} gives none. Use square or nes.",
        )
        if self.attack.objective.edits:
            self.surrogate.blocks  # noqa: B018
        self.attack.objective.exits.check(self.surrogate)
        if isinstance(search, Ascent) and search.stride(self.threat.eps) * search.steps < self.threat.eps * (1 - 1e-6):
            warn(
                f"{name}'s steps add up to less than eps, so it cannot use its whole budget. Take more or longer steps."
            )

    def __call__(
        self, clean: Tensor, goal: Goal, ids: Tensor, advance: Advance = ignore, patience: Patience | None = None
    ) -> Outcome:
        threat = self.threat.for_8_bits() if self.rounds else self.threat
        rng = Rng.seeded(self.seed, ids.to(clean.device))
        problem = Problem(self.surrogate, self.attack.objective, threat, clean, goal, rng, Tally.empty(clean))
        referee = self._confirm if self.white_box and self.attack.search.stops_early else None
        outcome = run(self.attack.search, problem, referee, patience, advance)
        return replace(outcome, images=self._finish(outcome.images, clean))

    def _finish(self, images: Tensor, clean: Tensor) -> Tensor:
        return self.threat.to_8_bits(images, clean) if self.rounds else images

    def _confirm(self, images: Tensor, problem: Problem) -> Tensor:
        scores = self.surrogate.classifier.verdict(self._finish(images, problem.clean))
        return problem.goal.margin(scores) > _DECISIVE * scores.nan_to_num(neginf=0).abs().amax(1)


def pool_size(example: Tensor, batch_size: int) -> int:
    """How many images a search works on at once: several of the model's batches, but few enough to stay in cache."""
    values = 2**21 if example.device.type == "cpu" else 2**25
    return max(values // example[0].numel() // batch_size, 1) * batch_size
