"""The check after each epoch, on images held out from training."""

from dataclasses import dataclass, replace
from itertools import chain

from torch import Tensor

from epsball.attacks.attack import Attack
from epsball.attacks.attacker import Attacker
from epsball.attacks.catalogue import parse_attack
from epsball.attacks.searches.ascent import Ascent
from epsball.core.losses import Goal
from epsball.core.preprocessing import Preprocessing
from epsball.core.threats import Threat
from epsball.data.dataset import from_tensors
from epsball.evaluation.runner import AttackRun, Runner, shared_map
from epsball.evaluation.samples import Samples
from epsball.evaluation.settings import Settings
from epsball.models.fast.model import FastModel
from epsball.results.shards import ShardStore, ShardTable
from epsball.runtime.messages import warn
from epsball.training.training_data import ImageSet

FGSM = Ascent(steps=1, share=1)
_MULTI_STEP = parse_attack("apgd(steps=10)")
_AS_GOOD = 0.005
"""A later epoch that is this close to the best is preferred, since the difference is noise."""


@dataclass(frozen=True)
class Epoch:
    epoch: int
    """Counted from 1 over all phases."""
    phase: str
    loss: float
    clean_accuracy: float
    fgsm_accuracy: float
    pgd_accuracy: float
    seconds: float
    """Of training, without this check."""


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


def clean_and_multi_step_accuracy(fast_model: FastModel, images: ImageSet, threat: Threat, seed: int) -> list[float]:
    runner = _runner(images, fast_model, seed)
    labels = images.labels[images.rows]
    is_right = runner.classify_clean([fast_model.classifier])[0].most == labels
    run = AttackRun(Attacker(fast_model, _MULTI_STEP, threat, seed, white_box=True), ShardTable(), "a few solved")
    pools = [pool[is_right[pool]] for pool in runner.pools()]
    records = chain(*shared_map(lambda pool: runner.attack(run, pool, Goal(labels[pool])), pools))
    return [int(is_right.sum()) / len(images), sum(not record["solved"] for record in records) / len(images)]


def _runner(images: ImageSet, fast_model: FastModel, seed: int) -> Runner:
    """Nothing is stored, since the weights change with every epoch."""
    data = replace(from_tensors(images.pixels), rows=images.rows.tolist())
    return Runner(Samples(data, fast_model.classifier, Preprocessing(), None, None), Settings(seed), ShardStore())


def epoch_to_keep(epochs: list[Epoch], adversarial: bool) -> int:
    """The best of one phase's epochs."""
    scores = [epoch.pgd_accuracy if adversarial else epoch.clean_accuracy for epoch in epochs]
    return [epoch.epoch for epoch, score in zip(epochs, scores, strict=True) if score >= max(scores) - _AS_GOOD][-1]


def warn_of_collapse(epochs: list[Epoch]) -> None:
    """Names the first of one phase's epochs at which multi-step accuracy fell to under half of its best."""
    for index, epoch in enumerate(epochs[1:], 1):
        best = max(epochs[:index], key=lambda earlier: earlier.pgd_accuracy)
        if best.pgd_accuracy >= 0.1 and epoch.pgd_accuracy < best.pgd_accuracy / 2:
            overfit = epoch.fgsm_accuracy >= best.fgsm_accuracy
            cause = "FGSM accuracy did not, which is catastrophic overfitting. Use n-fgsm or pgd"
            warn(
                f"Robustness collapsed at epoch {epoch.epoch}: multi-step accuracy fell from {best.pgd_accuracy:.0%} "
                f"to {epoch.pgd_accuracy:.0%}. {cause if overfit else 'Try a lower learning rate or a smaller eps'}."
            )
            return


def warn_of_leaking(clean: float, attacked: float, attack: str) -> None:
    if attacked > clean:
        warn(
            f"Accuracy under {attack} ({attacked:.1%}) is above clean accuracy ({clean:.1%}). That is label leaking: "
            "the model reads the label from the perturbation. Trust only the strong suite's figure."
        )
