"""Per-image random draws."""

import pytest
import torch
from scipy import stats as scipy_stats

from epsball.core.rng import Rng


def test_draws_depend_on_seed_image_and_site_only():
    def draw(seed, ids, site):
        return Rng.seeded(seed, torch.tensor(ids)).at(site).uniform(50)

    assert torch.equal(draw(0, [3, 7, 9], "a")[1], draw(0, [7], "a")[0])
    for other in (draw(1, [7], "a"), draw(0, [8], "a"), draw(0, [7], "b")):
        assert not torch.isin(other, draw(0, [7], "a")).any()


def test_draws_have_the_right_distributions():
    rng = Rng.seeded(0, torch.arange(200))
    assert scipy_stats.kstest(rng.uniform(500).flatten(), "uniform").pvalue > 0.01
    assert scipy_stats.kstest(rng.at(1).normal(500).flatten(), "norm").pvalue > 0.01
    assert scipy_stats.chisquare(rng.integers(7, 500).flatten().bincount()).pvalue > 0.01
    assert rng.signs(500).abs().eq(1).all()
    assert abs(rng.signs(500).mean()) < 0.01
    assert (torch.corrcoef(rng.uniform(5000)) - torch.eye(200)).abs().max() < 0.08
    shares = Rng.seeded(0, torch.arange(3)).bernoulli(torch.tensor([0, 0.8, 1]), 10**6).float().mean(1)
    assert shares[0] == 0
    assert shares[1] == pytest.approx(0.8, abs=0.002)
    assert shares[2] == 1
