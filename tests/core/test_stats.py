"""Statistics, against SciPy."""

import pytest
from scipy import stats as scipy_stats

from epsball.core import stats


@pytest.mark.parametrize(("hits", "count"), [(0, 5), (3, 10), (534, 1000), (7, 7)])
def test_statistics_match_scipy(hits, count):
    test = scipy_stats.binomtest(hits, count)
    assert stats.wilson(hits, count) == pytest.approx(tuple(test.proportion_ci(method="wilson")))
    assert stats.mcnemar(hits, count - hits) == pytest.approx(test.pvalue)
