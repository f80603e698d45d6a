"""Every distance has an example, and on a linear model it is the smallest that there is."""

import json
import math
from unittest import mock

import pytest
import torch
import toys
from hiding import TRICKS, Hidden
from optimum import smallest_changes
from safetensors.torch import load_file

import epsball as eb
from epsball.attacks.attacker import Attacker
from epsball.core.threats import THREATS
from epsball.evaluation import runner
from epsball.evaluation.distance import pool

NORMS = list(THREATS)
SHAPE = (3, 8, 8)


def near_the_edges(model, count=6):
    """Half of the values are at or near 0 or 1, so that the range binds."""
    images = (2 * toys.pictures(count, SHAPE) - 0.5).clamp(0, 1)
    return images, toys.answers(model, images)


def assert_examples_fit(found, model, images, labels, norm):
    assert (toys.answers(model, found.images) != labels).all()
    assert 0 <= found.images.min() <= found.images.max() <= 1
    assert torch.allclose(THREATS[norm](1).distance(found.images, images), found.distances)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("classes", [2, 10, 20])
def test_the_default_reaches_a_linear_models_optimum(norm, classes):
    model = toys.linear(classes)
    images, labels = near_the_edges(model, 3 if classes > 10 else 6)
    found = eb.distance(model, images, labels, norm=norm)
    assert_examples_fit(found, model, images, labels, norm)
    assert torch.allclose(found.distances, smallest_changes(model, images, labels, norm), rtol=0.005)


@pytest.mark.parametrize("norm", ["linf", "l2", "l1"])
def test_a_targeted_distance_is_near_a_linear_models_optimum(norm):
    model = toys.linear(6)
    images, labels = near_the_edges(model)
    targets = (labels + 3) % 6
    found = eb.distance(model, images, labels, norm=norm, targets=targets)
    assert (toys.answers(model, found.images) == targets).all()
    assert torch.allclose(found.distances, smallest_changes(model, images, labels, norm, targets), rtol=0.005)


@pytest.mark.parametrize("norm", NORMS)
def test_every_target_is_reached(norm):
    model = toys.cnn()
    images, labels = toys.problem(model, 4)
    found = eb.distance(model, images, labels, norm=norm, targets=(labels + 1) % 10)
    assert (toys.answers(model, found.images) == (labels + 1) % 10).all()


@pytest.mark.parametrize(
    ("attack", "norm", "slack"),
    [
        *(("deepfool", norm, 1.03) for norm in ("linf", "l2", "l1")),
        *((attack, norm, 1.05) for attack in ("fmn", "pdpgd", "fab") for norm in ("linf", "l2", "l1")),
        *((attack, norm, 1.5) for attack in ("fmn", "sigma-zero") for norm in ("l0", "pixels")),
        ("ddn", "l2", 1.05),
        ("cw", "l2", 1.05),
    ],
)
def test_each_named_method_comes_near_the_optimum(attack, norm, slack):
    model = toys.linear(2)
    images, labels = near_the_edges(model)
    found = eb.distance(model, images, labels, norm=norm, attack=attack)
    assert_examples_fit(found, model, images, labels, norm)
    assert 0.9999 <= found.distances.sum() / smallest_changes(model, images, labels, norm).sum() <= slack


def test_wrong_images_are_at_zero_and_the_median_counts_them():
    model = toys.linear(10)
    images, labels = near_the_edges(model, 7)
    labels[:2] = (labels[:2] + 1) % 10
    found = eb.distance(model, images, labels, norm="l2")
    assert (found.distances > 0).tolist() == [False] * 2 + [True] * 5
    assert torch.equal(found.images[:2], images[:2])
    assert (found.queries > 0).tolist() == [False] * 2 + [True] * 5
    assert found.median == found.distances.median()
    assert found.summary["median_when_right"] == found.distances[2:].median()
    assert [point["robust"] for point in found.curve] == [5, 4, 3, 2, 1, 0]
    assert found.accuracy_at(found.median) == 3 / 7


def test_a_model_that_cannot_be_fooled_has_infinite_distances(tmp_path):
    model = toys.Wrapped(toys.linear(2), after=lambda logits: logits + torch.tensor([1e3, 0]))
    with pytest.warns(eb.EpsballWarning, match="Nothing was found for 2 images"):
        found = eb.distance(model, toys.pictures(2, SHAPE), torch.zeros(2).long(), out=tmp_path / "out")
    assert found.distances.isinf().all()
    assert found.median == math.inf
    stored = json.loads((tmp_path / "out" / "summary.json").read_text(), parse_constant=pytest.fail)
    assert (stored["median"], stored["not_found"]) == (None, 2)


def test_no_images(tmp_path):
    found = eb.distance(toys.cnn(), toys.pictures(0), torch.zeros(0).long(), out=tmp_path / "out")
    assert found.distances.shape == (0,)
    assert math.isnan(found.median)


@pytest.mark.parametrize("trick", TRICKS)
def test_a_hidden_gradient_does_not_make_a_model_look_farther_from_a_mistake(trick):
    model = Hidden(TRICKS[trick]).eval()
    images, labels = toys.problem(toys.cnn(), 6)
    bare, hidden = (
        eb.distance(one, images, labels, norm="l2", attack="nearest(steps=30)") for one in (toys.cnn(), model)
    )
    assert hidden.distances.sum() < 1.25 * bare.distances.sum()


@pytest.mark.parametrize("norm", ["linf", "l1", "l0"])
def test_a_model_without_gradients_gets_a_weak_bound(norm, monkeypatch):
    monkeypatch.setattr(pool, "_DESCENT", "square(steps=100)")
    model = toys.linear(3)
    images, labels = near_the_edges(model, 3)
    found = eb.distance(eb.load(model, capabilities={"access": "scores"}), images, labels, norm=norm)
    assert_examples_fit(found, model, images, labels, norm)
    assert "weak upper bound" in found.summary["doubts"][-1]
    assert found.distances.sum() < 10 * smallest_changes(model, images, labels, norm).sum()


def test_square_takes_over_from_a_search_that_is_misled():
    model = toys.linear(3)
    images, labels = near_the_edges(model)
    found = eb.distance(model, images, labels, attack="deepfool(overshoot=30)")
    assert "weak upper bound" in found.summary["doubts"][-1]
    assert found.distances.sum() < 2 * smallest_changes(model, images, labels, "linf").sum()


def test_a_random_model_gets_finite_distances():
    model = toys.Wrapped(toys.linear(3), after=lambda logits: logits + 0.01 * torch.randn_like(logits))
    images, labels = near_the_edges(model.model, 3)
    found = eb.distance(model, images, labels, norm="l2", attack="nearest(steps=10)")
    assert torch.allclose(found.distances, smallest_changes(model.model, images, labels, "l2"), rtol=0.1, atol=0.01)


def test_several_attacks_give_each_image_the_best():
    model = toys.cnn()
    images, labels = toys.problem(model, 5)
    attacks = ["deepfool", "fmn(steps=30)"]
    each = [eb.distance(model, images, labels, norm="l2", attack=attack).distances for attack in attacks]
    assert torch.equal(eb.distance(model, images, labels, norm="l2", attack=attacks).distances, torch.minimum(*each))


@pytest.mark.parametrize("norm", ["l2", "l0"])
def test_an_images_distance_does_not_depend_on_its_batch(norm):
    model = toys.cnn().double()
    images = toys.pictures(5).double()
    whole, single = (eb.distance(model, images, norm=norm, batch_size=size).distances for size in (5, 1))
    assert torch.allclose(whole, single, rtol=1e-6)


def test_an_image_stops_when_it_has_converged():
    model = toys.linear(2)
    images, labels = near_the_edges(model)
    assert eb.distance(model, images, labels, norm="l2").queries.median() < 2 * 100


@pytest.mark.parametrize("norm", NORMS)
def test_the_curve_agrees_with_evaluate(norm, short_suites):
    model = toys.cnn()
    images, labels = toys.problem(model, 12)
    found = eb.distance(model, images, labels, norm=norm)
    budgets = [point["eps"] for point in found.summary["budgets"]]
    curve = eb.evaluate(model, images, labels, norm=norm, eps=budgets).curve
    for ours, theirs in zip(found.summary["budgets"], curve, strict=True):
        assert abs(ours["robust"] - theirs["robust"]) <= 1


def test_an_interrupted_job_does_only_what_is_missing(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "pool_size", lambda *_: 2)
    model = toys.cnn()
    images, labels = toys.problem(model, 6)
    whole = eb.distance(model, images, labels)
    call, seen = Attacker.__call__, []

    def counted(attacker, clean, *arguments):
        if attacker.attack.name == "nearest":
            seen.append(len(clean))
            if len(seen) == 3:
                raise KeyboardInterrupt
        return call(attacker, clean, *arguments)

    with mock.patch.object(Attacker, "__call__", counted):
        with pytest.raises(KeyboardInterrupt):
            eb.distance(model, images, labels, out=tmp_path / "out")
        resumed = eb.distance(model, images, labels, out=tmp_path / "out")
    assert seen == [2] * 4
    assert torch.equal(resumed.distances, whole.distances)
    assert torch.equal(resumed.images, whole.images)


def test_the_command_writes_a_report_and_every_example(cli, tmp_path):
    model = toys.cnn()
    data = toys.save_arrays(tmp_path / "data.npz", *toys.problem(model, 8))
    arguments = ("distance", data, "--model", f"{toys.__file__}:cnn", "--norm", "l1", "--out", tmp_path / "out")
    code, output, _ = cli(*arguments, "--json")
    summary = json.loads(output)
    assert (code, summary["kind"], summary["norm"]) == (0, "distance", "l1")
    (part,) = map(load_file, (tmp_path / "out" / "adversarial").iterdir())
    assert (toys.answers(model, part["adversarial"]) != part["labels"]).all()
    distances = (part["adversarial"] - part["clean"]).flatten(1).abs().sum(1)
    assert summary["median"] == pytest.approx(float(distances.median()))
    assert [one["distance"] for one in summary["examples"]] == pytest.approx(distances.sort().values[:6].tolist())
    page = (tmp_path / "out" / "report.html").read_text()
    assert all(words in page for words in ("Median distance", "By class", "most fragile images", "Perturbation"))
    assert "Median distance" in cli(*arguments)[1]
    assert "differs in: norm" in cli(*("l2" if one == "l1" else one for one in arguments))[2]
    assert "differs in: aims" in cli(*arguments, "--aim", 1)[2]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"attack": "pgd"}, "does not look for the smallest change"),
        ({"attack": "ddn", "norm": "l1"}, "does not work under l1"),
        ({"attack": []}, "at least one"),
        ({"norm": "l3"}, "l3"),
        ({"targets": 10}, "not 0 to 9"),
    ],
)
def test_mistakes_are_named(options, words):
    with pytest.raises(eb.EpsballError, match=words):
        eb.distance(toys.cnn(), toys.pictures(2), **options)
