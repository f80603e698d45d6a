"""Robust accuracy, and the ways in which it is flattered."""

import json

import numpy as np
import pytest
import torch
import toys
from hiding import opaque
from torch import nn

import epsball as eb
from epsball.evaluation.robustness import probe, suites

pytestmark = pytest.mark.usefixtures("short_suites")


EPS = 24 / 255  # enough to break every image on toys.cnn


def test_every_success_is_a_wrong_image_inside_the_budget():
    model = toys.cnn()
    images, labels = toys.problem(model, 30)
    labels[:3] = (labels[:3] + 1) % 10
    report = eb.evaluate(model, images, labels, eps="2/255")
    assert report.clean_accuracy == 0.9
    assert 0.1 < report.robust_accuracy < 0.8
    assert report.robust_accuracy == pytest.approx(report.robust.float().mean())
    assert report.interval[0] < report.robust_accuracy < report.interval[1]
    assert torch.equal(toys.answers(model, report.images) == labels, report.robust)
    assert (report.images - images).abs().max() <= 2 / 255 + 1e-7
    assert 0 <= report.images.min() <= report.images.max() <= 1
    assert sum(stage["found"] for stage in report.stages) == 27 - report.robust.sum()
    assert not report.warnings


@pytest.mark.parametrize("suite", ["fast", "thorough", "autoattack"])
def test_eps_zero_empty_and_all_wrong(suite):
    model = toys.cnn()
    images, labels = toys.problem(model, 5)
    report = eb.evaluate(model, images, labels, eps=0, suite=suite)
    assert torch.equal(report.images, images)
    assert report.robust_accuracy == report.clean_accuracy == 1
    assert eb.evaluate(model, images[:0], labels[:0], suite=suite).robust.shape == (0,)
    assert eb.evaluate(model, images, (labels + 1) % 10, suite=suite).robust_accuracy == 0


def test_results_do_not_depend_on_the_batch_size_or_the_callers_mode():
    model = toys.cnn().double()
    images = toys.pictures(17).double()
    with torch.inference_mode():
        first = eb.evaluate(model, images, eps="2/255", batch_size=17)
    for size in (1, 4):
        torch.testing.assert_close(eb.evaluate(model, images, eps="2/255", batch_size=size).images, first.images)


def test_the_curve_never_rises():
    report = eb.evaluate(toys.cnn(), toys.pictures(20), eps=["24/255", 0, "1/255,2/255"])
    assert [point["eps_label"] for point in report.curve] == ["0", "1/255", "2/255", "24/255"]
    accuracies = [point["robust_accuracy"] for point in report.curve]
    assert accuracies == sorted(set(accuracies), reverse=True)
    assert (accuracies[0], accuracies[-1], report.robust_accuracy) == (1, 0, 0)


def through_numpy(images):
    return torch.from_numpy(np.round(images.numpy(), 3))


MASKS = {
    "times 1000": ({"after": lambda logits: 1000 * logits}, "saturated"),
    "softmax": ({"after": lambda logits: logits.softmax(1)}, "softmax"),
    "saturated softmax": ({"after": lambda logits: (1000 * logits).softmax(1)}, "softmax"),
    "rounding": ({"before": lambda images: (images * 255).round() / 255}, "round before the first layer"),
    "uint8": ({"before": lambda images: (images * 255).round().byte() / 255}, "carried over"),
    "numpy": ({"before": through_numpy}, "from outside torch"),
    "noise": ({"after": lambda logits: logits + 0.1 * torch.randn_like(logits)}, "random"),
    "noise under a confident softmax": (
        {"after": lambda logits: (100 * logits + 10 * torch.randn_like(logits)).softmax(1)},
        "random",
    ),
    "detached": ({"after": torch.Tensor.detach}, "as by detach"),
    "opaque": ({}, "no gradients"),
}


@pytest.mark.parametrize("suite", ["fast", "autoattack"])
@pytest.mark.parametrize("mask", MASKS)
def test_false_robustness_is_seen_through_and_named(mask, suite):
    options, cause = MASKS[mask]
    images, labels = toys.problem(toys.cnn(), 10)
    network = opaque(toys.cnn()) if mask == "opaque" else toys.cnn()
    with pytest.warns(eb.EpsballWarning, match=cause):
        report = eb.evaluate(toys.Wrapped(network, **options), images, labels, eps=EPS, suite=suite)
    assert report.clean_accuracy > 0.7
    assert report.robust_accuracy == 0
    assert len(report.warnings) == 1 + ("under" in mask)
    assert (report.stages[0]["gradients"] > 0) == (mask != "opaque")


@pytest.mark.parametrize("mask", [mask for mask in MASKS if mask != "opaque"])
def test_a_single_attack_sees_through_it_too(mask):
    images, labels = toys.problem(toys.cnn(), 10)
    assert eb.attack(toys.Wrapped(toys.cnn(), **MASKS[mask][0]), images, labels, "pgd", eps=EPS).robust_accuracy == 0


@pytest.mark.parametrize("fill", [-1e4, -1e9, torch.finfo().min, -torch.inf])
@pytest.mark.parametrize("suite", ["fast", "autoattack"])
def test_classes_that_are_masked_out_hide_nothing(fill, suite):
    model = toys.Wrapped(toys.cnn(), after=lambda logits: logits.masked_fill(torch.arange(10) % 2 == 0, fill))
    assert eb.evaluate(model, toys.pictures(10), eps=EPS, suite=suite).robust_accuracy == 0


@pytest.mark.parametrize("call", [eb.attack, eb.evaluate, eb.train])
def test_only_linf_has_a_default_budget(call):
    with pytest.raises(eb.EpsballError, match="Give `eps`"):
        call(toys.cnn(), *toys.stripes(30), norm="l2")


@pytest.mark.parametrize(
    "squash",
    [
        lambda z: z.sigmoid().flatten(),
        lambda z: z.sigmoid().clamp(1e-6, 1 - 1e-6),
        lambda z: torch.cat([0 * z, z], 1).softmax(1)[:, 1],
    ],
)
def test_a_single_probability_is_cut_at_one_half(squash):
    plain = toys.linear(1)
    images = toys.pictures(20, (3, 8, 8))
    labels = (plain(images)[:, 0] > 0).long()
    report = eb.evaluate(toys.Wrapped(plain, after=squash), images, labels, eps="4/255")
    assert report.clean_accuracy == 1
    assert torch.equal(report.robust, eb.evaluate(plain, images, labels, eps="4/255").robust)


class Misleading(nn.Module):
    """The toy's own scores, from where they cannot be mended, with the gradient of another network."""

    def __init__(self):
        super().__init__()
        self.real, self.decoy = opaque(toys.cnn()), toys.cnn(seed=7)

    def forward(self, images):
        decoy = self.decoy(images)
        return self.real(images) + (decoy - decoy.detach())


def test_the_probe_escalates_when_black_box_beats_white_box():
    images, labels = toys.problem(toys.cnn(), 340)
    report = eb.evaluate(Misleading(), images, labels, eps="16/255")
    stages = {stage["name"]: stage for stage in report.stages}
    assert stages["Square probe"]["standing"] > probe.SAMPLE + 16
    assert stages["Square on more survivors"]["found"] > 0
    assert report.robust_accuracy < 0.1
    assert "black-box" in report.warnings[0]


def test_a_users_attack_joins_the_worst_case():
    """The suite follows a decoy's gradients and has too few steps of Square, so only the user's attack can do it."""

    def knowing(model, images, labels, eps):
        return eb.attack(toys.cnn(), images, labels, "apgd", eps=eps).images

    images, labels = toys.problem(toys.cnn(), 6)
    alone, joined = (
        eb.evaluate(Misleading(), images, labels, eps="6/255", attacks=attacks) for attacks in ([], [knowing])
    )
    assert joined.robust.sum() < alone.robust.sum()
    assert joined.stages[-1]["found"] == alone.robust.sum() - joined.robust.sum()
    assert torch.equal(toys.answers(toys.cnn(), joined.images) == labels, joined.robust)


def test_a_users_attack_that_never_looks_at_its_result_is_judged_too(monkeypatch):
    monkeypatch.setitem(suites.SUITES, "fast", suites.Suite(lambda *_: None))
    images, labels = toys.problem(toys.cnn(), 12)
    report = eb.evaluate(toys.cnn(), images, labels, eps="2/255", attacks=["pgd", "fgsm"])
    assert 0 < report.robust_accuracy < 1
    assert torch.equal(toys.answers(toys.cnn(), report.images) == labels, report.robust)


def test_suites_choose_by_the_capabilities_that_the_user_states():
    def stages(**capabilities):
        model = eb.load(toys.linear(2), capabilities=capabilities)
        report = eb.evaluate(model, toys.pictures(1, (3, 8, 8)), eps=1e-5, suite="autoattack")
        return [stage["name"] for stage in report.stages]

    assert stages() == ["APGD-CE", "APGD-T", "FAB-T", "Square"]
    assert stages(random=True) == ["APGD-CE", "APGD-DLR"]
    assert stages(access="scores") == ["Square", "NES"]
    with pytest.raises(eb.EpsballError, match="can be set to"):
        stages(access="gradients")


@pytest.mark.parametrize(("least", "code"), [(0, 0), (0.9, 1), (90, 2)])
def test_the_command_sets_its_exit_code(cli, tmp_path, least, code):
    for index, image in enumerate(toys.pictures(6)):
        toys.save(image, tmp_path / "data" / f"{index}.png")
    options = ("--eps", "24/255", "--eps", "12/255", "--min-robust-accuracy", least, "--out", tmp_path / "out")
    result = cli("evaluate", tmp_path / "data", "--model", f"{toys.__file__}:cnn", *options)
    assert result[0] == code
    if code < 2:
        assert "Robust accuracy at 24/255: 0.0%" in result[1]
        assert "no labels" in result[2]
        assert json.loads((tmp_path / "out" / "summary.json").read_text())["clean_accuracy"] == 1
        assert 'id="curve"' in (tmp_path / "out" / "report.html").read_text()


@pytest.mark.data
def test_the_fast_suite_matches_autoattack_on_a_published_model(real):
    """pyautoattack's standard suite leaves 534 of these 1,000."""
    model = eb.load(f"{real}/models/nets.py:cifar_resnet2b")
    report = eb.evaluate(model, eb.dataset(real / "cifar10", limit=1000), eps="2/255")
    assert report.clean_accuracy == 0.686
    assert 530 <= report.robust.sum() <= 536
