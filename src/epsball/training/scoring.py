"""How robust a model is before and after training."""

from typing import Any

import pandas as pd

from epsball.core.stats import wilson
from epsball.data.dataset import from_tensors
from epsball.data.loading import dataset
from epsball.evaluation.robustness.job import Robustness
from epsball.evaluation.settings import Settings
from epsball.evaluation.transfer.rates import paired_change
from epsball.results.outputs import Example
from epsball.results.shards import ShardStore
from epsball.runtime.messages import option, silenced, some_of, warn
from epsball.training import validation
from epsball.training.trainer import Trainer
from epsball.training.training_data import relabelled

_FEWEST_OF_A_CLASS = 10
_SHOWN_IMAGES = 2
_MISLED = 0.08
"""A gap between two accuracies that should agree, which is worth a warning."""


def measure(
    trainer: Trainer, settings: Settings, shards: ShardStore, illustrated: bool
) -> tuple[pd.DataFrame, dict[str, Any], list[Example]]:
    """The per-image rows, the summary and the report's examples, once training is done."""
    plan, data = trainer.plan, trainer.data
    rows, summary, examples = _before_and_after(trainer, settings, shards, illustrated)
    summary |= {
        "plan": plan.described(),
        "history": [epoch.stored() for epoch in trainer.history],
        "collapses": [epoch.stored() for epoch in trainer.collapses],
        "kept_epoch": trainer.kept_epoch,
        "training_images": len(data.real),
        "held_out_images": len(data.validation),
        "generated_images": len(data.generated or ()),
        "training_seconds": sum(epoch.seconds for epoch in (*trainer.history, *trainer.collapses)),
    }
    if plan.max_clean_drop is not None:
        summary["least_clean_accuracy"] = trainer.least_clean
        _warn_of_the_limit(trainer, summary)
    if data.unseen_generated is not None and plan.phases[-1].examples == "generated":  # the paper's "DDPM accuracy"
        labeller = trainer.fast_model_of(trainer.model_with("phase start")).classifier
        unseen = relabelled(data.unseen_generated, labeller)
        best = trainer.fast_model_of(trainer.model_with("best"))
        summary |= {
            "unseen_generated_images": len(unseen),
            "generated_accuracy": validation.accuracy(best, unseen, None, plan.threat(plan.judged_phase), plan.seed),
        }
    return rows, summary, examples


def _warn_of_the_limit(trainer: Trainer, summary: dict[str, Any]) -> None:
    limit = trainer.plan.max_clean_drop or 0
    if not trainer.kept_epoch:
        warn(
            f"No epoch was within {option('max_clean_drop', limit)}, so the starting weights are kept, and are no more "
            "robust than they were. Allow a larger drop, or lower the learning rate."
        )
    if trainer.least_clean + limit > summary["before"]["clean_interval"][1] + _MISLED:
        warn(
            f"The starting model is right on {trainer.least_clean + limit:.0%} of the held-out images and on "
            f"{summary['before']['clean_accuracy']:.0%} of the test images. If it was trained on the held-out ones, "
            f"the limit was stricter than you meant. Give images that it has not seen as {option('validation_data')}."
        )


def _before_and_after(
    trainer: Trainer, settings: Settings, shards: ShardStore, illustrated: bool
) -> tuple[pd.DataFrame, dict[str, Any], list[Example]]:
    """Both models face the same images and attacks, so that the differences mean something."""
    phase = trainer.plan.judged_phase
    attack, search = (phase.name, phase.search) if phase.search else ("fgsm", validation.FGSM)
    threat = trainer.plan.threat(phase)
    test = trainer.data.test
    pixels, labels = test.take(slice(None))
    data = dataset(from_tensors(pixels.cpu()), labels)
    tables = {}
    summaries = {}
    examples = []
    for when, weights in (("before", "before"), ("after", "best")):
        model = trainer.model_with(weights)
        model.name = f"{model.name} {when} training"
        with silenced(when == "before"):  # an untrained model is near chance, as it should be
            work = Robustness.prepare(model, data, [threat], "fast", settings, shards, illustrated)
            tables[when], summaries[when] = work.run()
        attacked = validation.accuracy(trainer.fast_model_of(model), test, search, threat, settings.seed)
        summaries[when] |= {
            "attacked_accuracy": attacked,
            "attacked_interval": wilson(round(attacked * len(test)), len(test)),
        }
        examples += work.examples[:_SHOWN_IMAGES]
    after = summaries["after"]
    validation.warn_of_leaking(after["clean_accuracy"], after["attacked_accuracy"], f"the attack of {attack}")
    right = {when: table.clean_prediction == table.label for when, table in tables.items()}
    changes = {
        "clean": _change(right["before"], right["after"]),
        "attacked": {"difference": after["attacked_accuracy"] - summaries["before"]["attacked_accuracy"]},
        "robust": _change(tables["before"].robust, tables["after"].robust),
    }
    kept = ("clean_accuracy", "clean_interval", "attacked_accuracy", "attacked_interval", "robust_accuracy", "interval")
    before = {name: summaries["before"][name] for name in kept}
    before["classes"] = summaries["before"]["classes"]
    _warn_of_lost_classes(before["classes"], after["classes"])
    rows = pd.concat([table.assign(model=when) for when, table in tables.items()], ignore_index=True)
    return rows, after | {"training_attack": attack, "before": before, "changes": changes}, examples


def _warn_of_lost_classes(before: list[dict[str, Any]], after: list[dict[str, Any]]) -> None:
    """A model can buy its overall robustness by never answering a hard or rare class."""
    lost = [
        f"{now['name']} ({then['clean_accuracy']:.0%} to {now['clean_accuracy']:.0%})"
        for then, now in zip(before, after, strict=True)
        if now["images"] >= _FEWEST_OF_A_CLASS and now["clean_accuracy"] < then["clean_accuracy"] / 2
    ]
    if lost:
        warn(f"Training has cost these classes over half of their clean accuracy: {some_of(lost)}.")


def _change(before: pd.Series, after: pd.Series) -> dict[str, Any]:
    return {key: value for key, value in paired_change(before, after).items() if key in ("difference", "interval")}
