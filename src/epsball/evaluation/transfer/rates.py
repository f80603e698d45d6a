"""From one row per image, source, attack and target to rates with error bars."""

from typing import Any

import pandas as pd

from epsball.core.losses import NO_ANSWER
from epsball.core.stats import mcnemar, paired_interval, share, wilson

CELL = ["source", "attack", "target"]
NO_AIM = -1


def cell_rates(rows: pd.DataFrame) -> dict[str, Any]:
    """The fooling rate counts images that the target gets right when clean. The error rate counts all of them."""
    right, wrong_after = rows.clean_prediction == rows.label, rows.prediction != rows.label
    counted, fooled = int(right.sum()), int((right & wrong_after).sum())
    rates: dict[str, Any] = {
        "images": counted,
        "fooled": fooled,
        "fooling_rate": share(fooled, counted),
        "interval": wilson(fooled, counted),
        "clean_accuracy": share(counted, len(rows)),
        "error_rate": share(int(wrong_after.sum()), len(rows)),
        "no_answer": int(((rows.prediction == NO_ANSWER) | (rows.clean_prediction == NO_ANSWER)).sum()),
    }
    if (rows.aim != NO_AIM).any():
        aimed = right & (rows.aim != rows.label)
        tried, hit = int(aimed.sum()), int((aimed & (rows.prediction == rows.aim)).sum())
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
    succeeded = (right.prediction != right.label).where(right.aim == NO_AIM, right.prediction == right.aim)
    cells = {key: group.to_numpy() for key, group in succeeded.groupby([right[name] for name in CELL], sort=False)}
    attacks = {source: list(mine.attack.unique()) for source, mine in rows.groupby("source")}
    differences = []
    for (source, attack, target), after in cells.items():
        if (baseline := baseline_of(attack, attacks[source])) is None:
            continue
        before = cells[source, baseline, target]
        gained, lost = int((after & ~before).sum()), int((before & ~after).sum())
        differences.append(
            {
                "source": source,
                "attack": attack,
                "baseline": baseline,
                "target": target,
                "images": len(after),
                "gained": gained,
                "lost": lost,
                "difference": (gained - lost) / len(after),
                "interval": paired_interval(gained, lost, len(after)),
                "p_value": mcnemar(gained, lost),
            }
        )
    return differences
