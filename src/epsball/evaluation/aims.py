"""The classes that a targeted attack aims at."""

from typing import Any

import pandas as pd
import torch
from torch import Tensor

from epsball.core.batch import rows_where
from epsball.data.dataset import whole_numbers
from epsball.evaluation.predictions import Predictions
from epsball.evaluation.samples import Samples
from epsball.runtime.messages import require, some_of, unknown

NO_AIM = -1
"""In a table, for an attack without a target."""


def is_reached(rows: pd.DataFrame, column: str = "prediction") -> "pd.Series[bool]":
    """Whether each row's answer is its aim, or if it has none, anything but its label."""
    return (rows[column] != rows.label).where(rows.aim == NO_AIM, rows[column] == rows.aim).astype(bool)


def parse_aim(aim: Any) -> Any:
    """A command or a study gives a class number as text."""
    return int(aim) if isinstance(aim, str) and aim.isdecimal() else aim


def aims_of(aim: Any, samples: Samples, clean: Predictions) -> Tensor | None:
    """The class that each image is to be taken for."""
    if aim is None:
        return None
    if isinstance(aim, str):
        if aim not in ("least-likely", "table"):
            raise unknown("aim", aim, ["least-likely", "table", "a class number"])
        return samples.table_targets() if aim == "table" else clean.least
    given = [aim] * len(samples) if isinstance(aim, int) else aim
    aims = torch.tensor(whole_numbers(given, len(samples), "targets"), dtype=torch.long)
    classes = samples.classifier.classes
    outside = rows_where((aims < 0) | (aims >= classes))
    require(len(outside) == 0, f"The targets of images {some_of(samples.names(outside))} are not 0 to {classes - 1}.")
    return aims
