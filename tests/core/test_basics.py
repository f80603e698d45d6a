"""Random draws, threats, losses and statistics."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats as scipy_stats
from toys import pictures

from epsball.core import stats
from epsball.core.losses import CrossEntropy, Goal
from epsball.core.rng import Rng
from epsball.core.threats import L2, Linf, parse_threat
from epsball.runtime.messages import EpsballError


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


@pytest.mark.parametrize(("text", "eps"), [("8/255", 8 / 255), (" 2.5 / 255", 2.5 / 255), ("0.031", 0.031), (0, 0)])
def test_eps_is_read_as_written(text, eps):
    assert parse_threat(text, "Linf") == Linf(eps)


@pytest.mark.parametrize(("eps", "cure"), [(8, "8/255"), ("-1", "from 0 up"), ("1/0", "8/255"), ("nan", "number")])
def test_bad_eps_names_the_cure(eps, cure):
    with pytest.raises(EpsballError, match=cure):
        parse_threat(eps, "linf")


@settings(derandomize=True, deadline=None)
@given(st.text("0123456789./-e+ infa", max_size=8))
def test_any_eps_parses_or_gets_our_error(text):
    try:
        threat = parse_threat(text, "inf")
    except EpsballError:
        return
    assert 0 <= threat.eps <= 1
    assert threat.label


@pytest.mark.parametrize("eps", [0.02, 0.1, 1.0])
def test_l2_rounding_keeps_most_of_the_budget_and_no_more(eps):
    clean, threat = pictures(4), L2(eps)
    moved = threat.project(clean + pictures(4, seed=2) - 0.5 + 1e-3 * torch.randn(clean.shape), clean)
    rounded = threat.to_8_bits(moved, clean)
    assert torch.equal(rounded, (rounded * 255).round() / 255)
    assert (threat.distance(rounded, clean) <= eps).all()
    assert (threat.distance(rounded, clean) > 0.9 * eps).all()


def test_cross_entropy_keeps_its_gradient_when_saturated():
    logits = torch.tensor([[2.0, 0.5, -1], [2000, 500, -1000]], requires_grad=True)
    loss = CrossEntropy()(logits, Goal(torch.tensor([0, 0])))
    assert loss[0] == torch.nn.functional.cross_entropy(logits[0], torch.tensor(0))
    slope = torch.autograd.grad(loss.sum(), logits)[0][1]
    assert (slope / slope[1]).tolist() == [-1, 1, 0]


@pytest.mark.parametrize(("hits", "count"), [(0, 5), (3, 10), (534, 1000), (7, 7)])
def test_statistics_match_scipy(hits, count):
    test = scipy_stats.binomtest(hits, count)
    assert stats.wilson(hits, count) == pytest.approx(tuple(test.proportion_ci(method="wilson")))
    assert stats.mcnemar(hits, count - hits) == pytest.approx(test.pvalue)
