"""Pictures of the images that got worse, from the examples that their result has kept."""

from collections.abc import Sequence
from typing import Any

from epsball.evaluation.comparison.runs import Run
from epsball.evaluation.gallery import pictures_of
from epsball.results.adversarial import read_examples
from epsball.results.outputs import Example

_SHOWN_EACH = 6


def pictures_of_worse(runs: Sequence[Run], summary: dict[str, Any]) -> list[Example]:
    """Half of them are images that are now wrong when clean, at most, since those have no change to show."""
    examples = []
    for run in runs[1:]:
        worse = [entry for entry in summary["worse"] if entry["run"] == run.name]
        wrong = [entry for entry in worse if entry["other"] == 0][: _SHOWN_EACH // 2]
        shown = [*wrong, *(entry for entry in worse if entry["other"] > 0)][:_SHOWN_EACH]
        kept = read_examples(run.folder, {entry["id"] for entry in shown})
        for entry in shown:
            if entry["id"] in kept:
                pictures, magnified = pictures_of(*kept[entry["id"]])
                examples.append(Example(entry | {"magnified": magnified}, pictures))
    return examples
