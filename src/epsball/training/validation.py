"""The check after each epoch, on images held out from training."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from epsball.attacks.attack import Attack
from epsball.attacks.attacker import Attacker
from epsball.attacks.catalogue import parse_attack
from epsball.attacks.searches.ascent import Ascent
from epsball.core.losses import Goal
from epsball.core.preprocessing import Preprocessing
from epsball.core.threats import Threat
from epsball.data.dataset import from_tensors
from epsball.evaluation.robustness.stages import SMOOTHED
from epsball.evaluation.robustness.state import EvaluationState
from epsball.evaluation.robustness.suites import SUITES
from epsball.evaluation.runner import AttackRun, Runner, shared_map
from epsball.evaluation.samples import Samples
from epsball.evaluation.settings import Settings
from epsball.models.fast.model import FastModel
from epsball.results.shards import ShardStore, ShardTable
from epsball.runtime.messages import silenced, warn
from epsball.training.keeping import beats_only_fgsm
from epsball.training.training_data import ImageSet

FGSM = Ascent(steps=1, share=1)
_SHORT = "anneal(steps=10,start=centre)+ce"
_AT_EACH_RIVAL = "anneal(steps=5,start=centre)"
_RIVALS = 3
_NEGLIGIBLE = 0.04
"""An error in robust accuracy that is not worth the whole suite."""
_FEWEST_RETRIED = 16
_SUSPICIOUS_SHARE = 0.25
"""Of the short attack's survivors, a longer one breaks a few percent on an honest model."""


@dataclass(frozen=True)
class Figures:
    clean: float
    fgsm: float
    robust: float
    balanced: float
    """The mean of the classes' robust accuracies."""


def check(fast_model: FastModel, images: ImageSet, threat: Threat, seed: int, retried_share: float = 0.1) -> Figures:
    """A short attack on smoothed gradients, and more on a share of its survivors.

    Where there is a sign that they were fooled, the whole fast suite follows.
    """
    runner = _runner(images, fast_model, seed)
    labels = images.labels[images.rows]
    state = EvaluationState(runner, runner.classify_clean([fast_model.classifier])[0], labels, lambda *_: None, False)
    clean = _share(state.robust)
    fgsm = accuracy(fast_model, images, FGSM, threat, seed)
    with silenced():  # the final evaluation reports such findings once
        if threat.eps > 0:
            state.begin("Checking the held-out images", threat)
            state.attack(parse_attack(_SHORT), fast_model)
            if _share(state.robust) > _NEGLIGIBLE and _seems_fooled(state, fast_model, fgsm, retried_share):
                SUITES["fast"].run(state, threat)
    by_class = torch.stack([state.robust[labels == label].double().mean() for label in labels.unique()])
    return Figures(clean, fgsm, _share(state.robust), float(by_class.mean()))


def _seems_fooled(state: EvaluationState, fast_model: FastModel, fgsm: float, retried_share: float) -> bool:
    """Masked gradients leave survivors that a longer run from another start breaks."""
    robust = _share(state.robust)
    survivors = state.survivors()
    if beats_only_fgsm(fgsm, robust) or not state.had_gradient[survivors].all():
        return True
    sample = survivors[state.shuffled(survivors, "retry")[: max(int(retried_share * len(survivors)), _FEWEST_RETRIED)]]
    for rivals in state.rivals_for(fast_model)[0].T[:_RIVALS]:
        state.attack(parse_attack(_AT_EACH_RIVAL), fast_model, sample, rivals[sample])
    state.attack(parse_attack(SMOOTHED), fast_model, sample)
    broken = _share(~state.robust[sample])
    return broken >= _SUSPICIOUS_SHARE and broken * robust > _NEGLIGIBLE


def _share(marks: Tensor) -> float:
    return int(marks.sum()) / len(marks)


def accuracy(fast_model: FastModel, images: ImageSet, search: Ascent | None, threat: Threat, seed: int) -> float:
    """Accuracy on the attacked images alone, so it can exceed clean accuracy and give label leaking away."""
    runner = _runner(images, fast_model, seed)
    labels = images.labels[images.rows]
    if search is None:
        return int((runner.classify_clean([fast_model.classifier])[0].most == labels).sum()) / len(images)
    run = AttackRun(Attacker(fast_model, Attack(search), threat, seed), ShardTable())

    def count_right(pool: Tensor) -> int:
        result = runner.attack_and_score(run, pool, Goal(labels[pool]), [fast_model.classifier])
        return int((result.predictions[0] == labels[pool]).sum())

    return sum(shared_map(count_right, runner.pools())) / len(images)


def _runner(images: ImageSet, fast_model: FastModel, seed: int) -> Runner:
    """Nothing is stored, since the weights change with every epoch."""
    data = replace(from_tensors(images.pixels), rows=images.rows.tolist())
    samples = Samples(data, fast_model.classifier, Preprocessing(), None, None)
    return Runner(samples, Settings(seed), ShardStore(), inspect=True)


def warn_of_leaking(clean: float, attacked: float, attack: str) -> None:
    if attacked > clean:
        warn(
            f"Accuracy under {attack} ({attacked:.1%}) is above clean accuracy ({clean:.1%}). That is label leaking: "
            "the model reads the label from the perturbation. Trust only the strong suite's figure."
        )
