"""On a linear model the best attack is known, and every search must find it."""

import pytest
import torch
import toys
from attack_helpers import shorten_searches
from scipy.optimize import linprog

import epsball as eb
from epsball.core.threats import Linf

SHAPE = (3, 6, 6)


def linear_problem(classes, norm, count=12):
    """A model, images far from the edges of [0, 1], labels, and each image's distance to the decision boundary."""
    model = toys.linear(classes, SHAPE)
    images = 0.5 + (toys.pictures(count, SHAPE) - 0.5) / 4
    logits, weights = model(images).detach(), 4 * model[2].weight.detach()
    if classes == 1:
        logits, weights = torch.cat([0 * logits, logits], 1), torch.cat([0 * weights, weights])
    labels = logits.argmax(1)
    gradients = (weights[labels, None] - weights).norm({"linf": 1, "l2": 2}[norm], dim=2)
    return model, images, labels, ((logits.amax(1, keepdim=True) - logits) / gradients).nan_to_num(torch.inf).amin(1)


# How far past the optimum the budget must be. FAB overshoots by design, and the last two see no gradients.
SLACK = {"fgsm": 0.001, "bim": 0.001, "mim": 0.001, "pgd(steps=50)": 0.01, "apgd": 0.001, "apgd-dlr": 0.001}
SLACK |= {
    "apgd-t": 0.001,
    "fab": 0.06,
    "cw(steps=600)": 0.02,
    "uap": 0.001,
    "nes(steps=40,pairs=40)": 0.2,
    "square(steps=2000)": 0.02,
}


@pytest.mark.parametrize(
    ("name", "norm"), [(name, norm) for name in SLACK for norm in ("linf", "l2") if (name[:2], norm) != ("cw", "linf")]
)
def test_each_attack_finds_the_optimum_of_a_two_class_model(name, norm):
    model, images, labels, distances = linear_problem(2, norm)
    # Square's L2 bumps are smooth and these weights are white noise, so it cannot get near. Nor can the authors' code.
    slack = 1 if (name[:6], norm) == ("square", "l2") else SLACK[name]
    farthest = [int(distances.argmax())]

    def succeeds(eps, steps=None):
        attack = eb.parse_attack(name)
        attack = attack.with_search(steps=min(steps or attack.search.steps, attack.search.steps))
        result = eb.attack(model, images[farthest], labels[farthest], attack, eps=eps, norm=norm, precision="fp32")
        return bool(result.success)

    assert succeeds(float(distances.max()) * (1 + slack))
    assert not succeeds(float(distances.max()) * 0.999, steps=10)


def test_carlini_wagner_returns_the_smallest_change_whatever_the_budget():
    model, images, labels, distances = linear_problem(2, "l2")
    result = eb.attack(model, images, labels, "cw", eps=5, norm="l2")
    assert result.success.all()
    torch.testing.assert_close((result.images - images).flatten(1).norm(dim=1), distances, rtol=0.02, atol=1e-3)


@pytest.mark.parametrize(("name", "norm", "eps"), [("cw(steps=300)", "l2", 3), ("fab(steps=5)", "linf", "8/255")])
def test_the_smallest_change_survives_rounding_to_a_file(tmp_path, name, norm, eps):
    model, images = toys.linear(2, (3, 64, 64)), toys.pictures(20, (3, 64, 64))
    assert eb.attack(model, images, None, name, eps=eps, norm=norm, out=tmp_path).success.all()


@pytest.mark.parametrize("budget", [1, 2, 3])
def test_jsma_changes_the_values_that_matter_most(budget):
    model, images, labels, _ = linear_problem(2, "l2", 40)
    weights = 4 * (model[2].weight[1 - labels] - model[2].weight[labels]).detach()
    gains = (((weights > 0).float() - images.flatten(1)) * weights).topk(budget).values.sum(1)
    breakable = gains > model(images).diff().abs()[:, 0]
    result = eb.attack(model, images, labels, "jsma", eps=budget, norm="l0", precision="fp32")
    assert torch.equal(result.success, breakable)
    assert breakable.any()


@pytest.mark.parametrize("suite", ["fast", "autoattack"])
@pytest.mark.parametrize(
    ("classes", "norm"), [(1, "l2"), (2, "linf"), (3, "l2"), (4, "linf"), (10, "linf"), (10, "l2")]
)
def test_an_image_is_robust_exactly_when_its_distance_exceeds_eps(suite, norm, classes, monkeypatch):
    shorten_searches(monkeypatch)
    model, images, labels, distances = linear_problem(classes, norm)
    eps = float(distances.sort().values[8]) * 1.002
    report = eb.evaluate(model, images, labels, eps=eps, norm=norm, suite=suite)
    assert torch.equal(report.robust, distances > eps)
    assert report.robust_accuracy == 0.25
    assert not report.warnings


def test_fabs_projection_solves_the_linear_program():
    images, gradient = toys.pictures(6, (1, 4, 5)).double(), toys.pictures(6, (1, 4, 5), seed=2).double() - 0.5
    gains = torch.tensor([0.01, -0.5, 1, -1.5, 1.7, 100]).double()
    change = Linf(1).shortest_step(images, gradient, gains)
    lengths = Linf(1).length(change)
    for image, row, gain, length in zip(images.flatten(1), gradient.flatten(1), gains[:5], lengths, strict=False):
        eye, ones = torch.eye(20), torch.ones(20, 1)
        within = torch.cat([torch.cat([eye, -ones], 1), torch.cat([-eye, -ones], 1)])
        bounds = [(-value, 1 - value) for value in image.tolist()] + [(0, None)]
        best = linprog([0] * 20 + [1], within.numpy(), [0] * 40, [[*row.tolist(), 0]], [float(gain)], bounds)
        assert length == pytest.approx(best.fun, rel=1e-3)
    torch.testing.assert_close((change * gradient).sum((1, 2, 3))[:5], gains[:5], rtol=1e-3, atol=0)
    torch.testing.assert_close((images + change)[5], (gradient[5] > 0).double())  # out of reach, so as far as it goes
