"""Rates from rows of known outcomes."""

import pandas as pd

from epsball.evaluation.transfer.rates import NO_AIM, cell_rates


def test_only_images_that_were_right_can_be_fooled():
    outcomes = {"clean_prediction": [0, 0, 0, 0, 1], "prediction": [0, 0, 0, 1, 1]}
    rates = cell_rates(pd.DataFrame(outcomes | {"label": 0, "aim": NO_AIM, "seconds": 0.0, "queries": 1}))
    assert (rates["images"], rates["fooled"], rates["fooling_rate"]) == (4, 1, 0.25)
    assert (rates["clean_accuracy"], rates["error_rate"]) == (0.8, 0.4)
