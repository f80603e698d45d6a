"""Threat models, ours and a user's."""

import runpy
from dataclasses import dataclass

import pytest
import torch
import toys
from attack_helpers import example_file, shorten_searches
from hypothesis import example, given, settings
from hypothesis import strategies as st
from toys import pictures

import epsball as eb
from epsball.core.rng import Rng
from epsball.core.threats import L2, Linf, parse_threat
from epsball.runtime.messages import EpsballError


@pytest.mark.parametrize(("text", "eps"), [("8/255", 8 / 255), (" 2.5 / 255", 2.5 / 255), ("0.031", 0.031), (0, 0)])
def test_eps_is_read_as_written(text, eps):
    assert parse_threat(text, "Linf") == Linf(eps)


@pytest.mark.parametrize(("eps", "cure"), [(8, "8/255"), ("-1", "from 0 up"), ("1/0", "8/255"), ("nan", "number")])
def test_bad_eps_names_the_cure(eps, cure):
    with pytest.raises(EpsballError, match=cure):
        parse_threat(eps, "linf")


@settings(derandomize=True, deadline=None, database=None)
@example("1")
@example("1.001")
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


@pytest.fixture
def border(tmp_path):
    return example_file("border.py", tmp_path)


def assert_on_the_border(change, width, eps):
    assert not change[..., width:-width, width:-width].any()
    assert change.abs().max() == pytest.approx(eps, abs=1e-6)


@pytest.mark.parametrize("attack", ["fgsm", "pgd", "mim+noise", "auto", "apgd", "square(steps=150)", "nes(steps=6)"])
def test_attacks_work_under_a_users_threat(border, attack):
    assert len(border.read_text().splitlines()) < 40
    model = toys.cnn()
    images, labels = toys.problem(model, 12)
    result = eb.attack(model, images, labels, attack, norm=f"{border}:Border(width=3)", eps=0.1)
    assert_on_the_border(result.images - images, 3, 0.1)
    assert result.success.sum() >= 9
    assert result.summary["norm"] == "border(width=3)"


def test_a_users_threat_is_evaluated_exactly_on_a_linear_model(border, monkeypatch):
    shorten_searches(monkeypatch)
    model, images = toys.linear(2), 0.25 + toys.pictures(12, (3, 8, 8)) / 2
    weights = 4 * model[2].weight.detach().diff(dim=0).view(3, 8, 8).abs()
    distances = model(images).detach().diff().abs()[:, 0] / (weights.sum() - weights[:, 2:-2, 2:-2].sum())
    eps = float(distances.median()) * 1.002
    report = eb.evaluate(model, images, toys.answers(model, images), norm=runpy.run_path(border)["Border"], eps=eps)
    assert torch.equal(report.robust, distances > eps)
    assert_on_the_border(report.images - images, 2, eps)


@pytest.mark.parametrize(("eps", "levels"), [("8/255", 8), ("0.03", 7)])
def test_a_users_threat_is_rounded_to_8_bits_inside_its_budget(border, eps, levels):
    clean, threat = pictures(4), parse_threat(eps, f"{border}:Border")
    rounded = threat.to_8_bits(threat.project(clean + pictures(4, seed=2) - 0.5, clean), clean)
    assert torch.equal(rounded, (rounded * 255).round() / 255)
    assert_on_the_border(rounded - clean, 2, levels / 255)


def test_a_users_threat_works_on_the_command_line(border, cli, tmp_path):
    data = toys.save_arrays(tmp_path / "data.npz", pictures(4), None)
    options = ("--model", f"{toys.__file__}:cnn", "--norm", f"{border}:Border", "--eps", "8/255")
    assert cli("attack", data, *options, "--attack", "pgd", "--out", tmp_path / "out")[0] == 0
    assert "does not work under border" in cli("attack", data, *options, "--attack", "fab")[2]


@pytest.mark.parametrize("ours", [Linf(0.1), L2(0.7)], ids=repr)
def test_the_defaults_agree_with_what_our_own_threats_know(ours):
    class Plain(eb.Threat):
        distance, shorten = type(ours).distance, type(ours).shorten

    plain, clean, rng = Plain(ours.eps), pictures(4), Rng.seeded(0, torch.arange(4))
    gradient = (pictures(4, seed=2) - 0.5) * 1e-20
    torch.testing.assert_close(plain.direction(gradient), ours.direction(gradient))
    assert plain.per_value(clean) == pytest.approx(ours.per_value(clean), rel=1e-5)
    for change in (plain.sample(clean, rng), plain.square_start(clean, rng)):
        assert plain.distance(change, 0 * change).tolist() == pytest.approx([ours.eps] * 4, rel=1e-4)


def test_the_default_direction_leads_back_through_a_ball_that_is_not_symmetric():
    @dataclass(frozen=True)
    class Brighter(eb.Threat):
        def distance(self, images, clean):
            return (images - clean).amax((1, 2, 3)).where((images >= clean).flatten(1).all(1), torch.inf)

        def shorten(self, change):
            return change.clamp(0, self.eps)

    model, images = toys.linear(2), toys.pictures(4, (3, 8, 8)) / 2
    labels = toys.answers(model, images)
    result = eb.attack(model, images, labels, "pgd", norm=Brighter, eps=0.1, precision="fp32")
    gains = model[2].weight[1 - labels] - model[2].weight[labels]
    torch.testing.assert_close((result.images - images).flatten(1), 0.1 * (gains > 0))


@pytest.mark.parametrize(
    ("norm", "error"),
    [
        ("{file}:torch", "no subclass of Threat"),
        ("{file}:Border(wide=1)", "Did you mean 'width'"),
        ("{file}:Border(eps=1)", "not in brackets"),
        ("{file}:Bordr", "Did you mean 'Border'"),
        ("missing.py:Border", "no Python file"),
        (eb.Threat, "needs to define distance and shorten"),
        ("l3", "Unknown norm"),
    ],
)
def test_a_bad_threat_names_the_cure(border, norm, error):
    with pytest.raises(EpsballError, match=error):
        parse_threat(0.1, norm.format(file=border) if isinstance(norm, str) else norm)


@pytest.mark.parametrize(("eps", "levels"), [(2.4, 2), (2.6, 2), (3, 3)])
def test_a_budget_between_two_levels_allows_the_lower_one(eps, levels):
    clean = torch.full((1, 3, 2, 2), 100 / 255)
    saved = Linf(eps / 255).to_8_bits(clean + eps / 255, clean)
    assert (saved * 255).round().unique().tolist() == [100 + levels]
