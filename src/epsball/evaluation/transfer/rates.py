"""From one row per image, source, attack and target to rates with error bars."""

from typing import Any

import pandas as pd

from epsball.core.losses import NO_ANSWER
from epsball.core.stats import mcnemar, paired_interval, share, wilson
from epsball.evaluation.aims import NO_AIM, is_reached
from epsball.evaluation.predictions import warn_of_no_answer
from epsball.runtime.messages import some_of, warn

CELL = ["source", "attack", "target"]


def cell_rates(rows: pd.DataFrame) -> dict[str, Any]:
    """The fooling rate counts images that the target gets right when clean. The error rate counts all of them."""
    right = rows.clean_prediction == rows.label
    wrong_after = rows.prediction != rows.label
    counted = int(right.sum())
    fooled = int((right & wrong_after).sum())
    rates: dict[str, Any] = {
        "images": counted,
        "fooled": fooled,
        "fooling_rate": share(fooled, counted),
        "interval": wilson(fooled, counted),
        "clean_accuracy": share(counted, len(rows)),
        "error_rate": share(int(wrong_after.sum()), len(rows)),
        "no_answer": int(_unanswered(rows).sum()),
        "seconds": round(float(rows.seconds.sum()), 3),
        "passes": float(rows.queries.mean()) if len(rows) else 0,
    }
    if (rows.aim != NO_AIM).any():
        aimed = right & (rows.aim != rows.label)
        tried = int(aimed.sum())
        hit = int((aimed & (rows.prediction == rows.aim)).sum())
        rates["targeted"] = {"images": tried, "hit": hit, "rate": share(hit, tried), "interval": wilson(hit, tried)}
    return rates


def baseline_of(attack: str, attacks: list[str]) -> str | None:
    """The attack to compare with: the same one less a modifier, or else the first."""
    base, *modifiers = attack.split("+")
    for dropped in [*(modifier for modifier in modifiers if modifier.startswith("ma")), *reversed(modifiers)]:
        wanted = {base, *modifiers} - {dropped}
        if found := next((other for other in attacks if set(other.split("+")) == wanted), None):
            return found
    return attacks[0] if attack != attacks[0] else None


def paired_differences(rows: pd.DataFrame) -> list[dict[str, Any]]:
    """Each attack against its baseline, on the same images."""
    right = rows[rows.clean_prediction == rows.label]
    succeeded = is_reached(right)
    cells = {key: group.to_numpy() for key, group in succeeded.groupby([right[name] for name in CELL], sort=False)}
    attacks = {source: list(mine.attack.unique()) for source, mine in rows.groupby("source")}
    differences = []
    for (source, attack, target), after in cells.items():
        if (baseline := baseline_of(attack, attacks[source])) is None:
            continue
        names = {"source": source, "attack": attack, "baseline": baseline, "target": target}
        differences.append(names | paired_change(cells[source, baseline, target], after))
    return differences


def paired_change(before: Any, after: Any) -> dict[str, Any]:
    """Between two arrays of outcomes for the same images."""
    gained = int((after & ~before).sum())
    lost = int((before & ~after).sum())
    return {
        "images": len(after),
        "gained": gained,
        "lost": lost,
        "difference": (gained - lost) / len(after),
        "interval": paired_interval(gained, lost, len(after)),
        "p_value": mcnemar(gained, lost),
    }


def warn_of_gaps(rows: pd.DataFrame, is_flat: pd.Series) -> None:
    """Images that an attack could not move, and those for which a target had no answer."""
    for (source, attack), flat in rows[is_flat].groupby(["source", "attack"], sort=False):
        warn(
            f"The gradient of {source} stayed zero for {flat.id.nunique()} images, such as "
            f"{some_of(flat.image.unique(), 2)}, so {attack} could not attack them. Try square."
        )
    for target, unanswered in rows[_unanswered(rows)].groupby("target", sort=False):
        warn_of_no_answer(target, unanswered.image.unique().tolist())


def _unanswered(rows: pd.DataFrame) -> pd.Series:
    return (rows.prediction == NO_ANSWER) | (rows.clean_prediction == NO_ANSWER)
