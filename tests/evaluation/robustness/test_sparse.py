"""`evaluate` and fixed-budget attacks under l1, l0 and pixels."""

import pytest
import torch
import toys
from optimum import smallest_changes

import epsball as eb
from epsball.core.threats import THREATS

MODEL = toys.linear(4)
IMAGES, LABELS = toys.problem(MODEL, 16, (3, 8, 8))


def budget_and_optimum(norm):
    optimum = smallest_changes(MODEL, IMAGES, LABELS, norm)
    return float(optimum.median()) * (1.01 if norm == "l1" else 1), optimum


@pytest.mark.usefixtures("short_suites")
@pytest.mark.parametrize("suite", ["fast", "thorough"])
@pytest.mark.parametrize("norm", ["l1", "l0", "pixels"])
def test_exactly_the_images_beyond_the_budget_are_robust(norm, suite):
    eps, optimum = budget_and_optimum(norm)
    report = eb.evaluate(MODEL, IMAGES, LABELS, norm=norm, eps=eps, suite=suite)
    assert torch.equal(report.robust, optimum > eps)
    assert torch.equal(toys.answers(MODEL, report.images) == LABELS, report.robust)
    assert THREATS[norm](eps).distance(report.images, IMAGES).max() <= eps * 1.0001


@pytest.mark.parametrize(
    ("attack", "norm"),
    [
        ("apgd-t", "l1"),
        ("square(steps=2000)", "l1"),
        ("sparse-rs(steps=2000)", "l0"),
        ("sparse-rs(steps=2000)", "pixels"),
        ("nearest", "l1"),
        ("nearest", "l0"),
    ],
)
def test_each_attack_alone_breaks_most_of_what_can_be(attack, norm):
    eps, optimum = budget_and_optimum(norm)
    result = eb.attack(MODEL, IMAGES, LABELS, attack, norm=norm, eps=eps)
    assert THREATS[norm](eps).distance(result.images, IMAGES).max() <= eps * 1.0001
    assert result.success.sum() >= 0.75 * (optimum <= eps).sum()


def test_the_standard_suite_is_not_imitated():
    with pytest.raises(eb.EpsballError, match="Under l1, use fast or thorough"):
        eb.evaluate(MODEL, IMAGES, LABELS, norm="l1", eps=1, suite="autoattack")
