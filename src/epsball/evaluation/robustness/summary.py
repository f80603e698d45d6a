"""An evaluation's figures."""

from dataclasses import asdict
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from epsball.core.batch import rows_where
from epsball.core.stats import share, wilson
from epsball.evaluation.doubts import doubts
from epsball.evaluation.predictions import warn_of_no_answer
from epsball.evaluation.robustness.state import UNBROKEN, EvaluationState
from epsball.runtime.messages import some_of, warn

_MOST_FLAT = 0.05
"""The share of the robust images that may have had no gradient, before the figure is only a weak bound."""


def summarise(state: EvaluationState) -> dict[str, Any]:
    samples = state.runner.samples
    is_right = state.clean.most == state.labels
    _warn_of_flat_gradients(state)
    warn_of_no_answer(state.classifier.model.name, samples.names(rows_where(state.unanswered)))
    return {
        "images": len(samples),
        "labelled": samples.labels is not None,
        "clean_accuracy": share(int(is_right.sum()), len(samples)),
        "clean_interval": wilson(int(is_right.sum()), len(samples)),
        **robust_rates(state.robust),
        "no_answer": int(state.unanswered.sum()),
        "doubts": doubts(state.clean.most, samples.labels, state.is_weak_bound),
        "classes": [_class_rates(state, label) for label in state.labels.unique().tolist()],
        "stages": [asdict(stage) for stage in state.stages if stage.queries or stage.found or stage.alone is not None],
    }


def robust_rates(robust: Tensor) -> dict[str, Any]:
    hits = int(robust.sum())
    return {"robust": hits, "robust_accuracy": share(hits, len(robust)), "interval": wilson(hits, len(robust))}


def per_image_rows(state: EvaluationState) -> pd.DataFrame:
    everything = torch.arange(len(state.labels))
    stages = [None if index == UNBROKEN else state.stages[index] for index in state.broken_by.tolist()]
    return pd.DataFrame(
        {
            "id": state.runner.samples.ids(everything),
            "image": state.runner.samples.names(everything),
            "label": state.labels,
            "clean_prediction": state.clean.most,
            "robust": state.robust,
            "broken_by": [stage and stage.name for stage in stages],
            "broken_at": pd.Series([stage and stage.eps for stage in stages], dtype=float),
            "distance": state.distances,
            "queries": state.queries,
        }
    )


def _class_rates(state: EvaluationState, label: int) -> dict[str, Any]:
    names = state.runner.samples.class_names
    members = state.labels == label
    return {
        "class": label,
        "name": names[label] if names else str(label),
        "images": int(members.sum()),
        "clean_accuracy": float((state.clean.most[members] == label).double().mean()),
        **robust_rates(state.robust[members]),
    }


def _warn_of_flat_gradients(state: EvaluationState) -> None:
    flat = rows_where(state.robust & ~state.had_gradient)
    if len(flat) and any(stage.gradients for stage in state.stages):
        state.is_weak_bound |= len(flat) > _MOST_FLAT * int(state.robust.sum())
        warn(
            f"The gradient stayed zero for {len(flat)} images counted as robust, such as "
            f"{some_of(state.runner.samples.names(flat), 2)}. Only attacks without gradients could test them."
        )
