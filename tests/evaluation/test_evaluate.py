"""Robust accuracy, and the ways in which it is flattered."""

import json
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import toys
from pyautoattack.autopgd_base import APGDAttack, APGDAttack_targeted
from pyautoattack.fab_pt import FABAttack_PT
from torch import nn

import epsball as eb
from epsball import parts
from epsball.attacks.attacker import Attacker
from epsball.core.threats import parse_threat
from epsball.evaluation.robustness import probe
from epsball.models.diagnostics import diagnose
from epsball.models.fast.tuning import tune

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


@pytest.mark.parametrize("suite", ["fast", "autoattack"])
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


def test_restarts_keep_the_worst_case_for_each_image():
    attempts = []

    @dataclass(frozen=True)
    class HalfAtATime(parts.Ascent):
        def init(self, problem):
            attempts.append(len(problem.clean))
            return super().init(problem)

        def slope(self, images, problem, index):
            return super().slope(images, problem, index) * (torch.arange(len(images)) < 5).view(-1, 1, 1, 1)

    def accuracy(restarts):
        attack = eb.Attack(HalfAtATime(), restarts=restarts)
        return eb.attack(toys.cnn(), toys.pictures(10), None, attack, eps=EPS, device="cpu").robust_accuracy

    assert (accuracy(1), accuracy(2)) == (0.5, 0)
    assert attempts == [10, 10, 5]


def through_numpy(images):
    return torch.from_numpy(np.round(images.numpy(), 3))


MASKS = {
    "times 1000": ({"after": lambda logits: 1000 * logits}, "saturated"),
    "softmax": ({"after": lambda logits: logits.softmax(1)}, "softmax"),
    "saturated softmax": ({"after": lambda logits: (1000 * logits).softmax(1)}, "softmax"),
    "rounding": ({"before": lambda images: (images * 255).round() / 255}, "rounding"),
    "uint8": ({"before": lambda images: (images * 255).round().byte() / 255}, "rounding"),
    "numpy": ({"before": through_numpy}, "broken gradients"),
    "noise": ({"after": lambda logits: logits + 0.1 * torch.randn_like(logits)}, "random"),
    "noise under a confident softmax": (
        {"after": lambda logits: (100 * logits + 10 * torch.randn_like(logits)).softmax(1)},
        "random",
    ),
    "detached": ({"after": torch.Tensor.detach}, "no gradients"),
}


@pytest.mark.parametrize("suite", ["fast", "autoattack"])
@pytest.mark.parametrize("mask", MASKS)
def test_false_robustness_is_seen_through_and_named(mask, suite):
    options, cause = MASKS[mask]
    images, labels = toys.problem(toys.cnn(), 10)
    with pytest.warns(eb.EpsballWarning, match=cause):
        report = eb.evaluate(toys.Wrapped(toys.cnn(), **options), images, labels, eps=EPS, suite=suite)
    assert report.clean_accuracy > 0.7
    assert report.robust_accuracy == 0
    assert len(report.warnings) == 1 + ("under" in mask)
    assert (report.stages[0]["gradients"] > 0) == (mask != "detached")


@pytest.mark.parametrize("mask", [mask for mask in MASKS if mask != "detached"])
def test_a_single_attack_sees_through_it_too(mask):
    images, labels = toys.problem(toys.cnn(), 10)
    assert eb.attack(toys.Wrapped(toys.cnn(), **MASKS[mask][0]), images, labels, "pgd", eps=EPS).robust_accuracy == 0


def test_a_random_model_is_attacked_with_averaged_gradients():
    noisy = toys.Wrapped(toys.cnn(), before=lambda images: images + 0.3 * torch.randn_like(images))
    result = eb.attack(noisy, toys.pictures(4), None, "bim", steps=3)
    assert result.queries.tolist() == [60] * 4


@pytest.mark.parametrize("fill", [-1e4, -1e9, torch.finfo().min, -torch.inf])
@pytest.mark.parametrize("suite", ["fast", "autoattack"])
def test_classes_that_are_masked_out_hide_nothing(fill, suite):
    model = toys.Wrapped(toys.cnn(), after=lambda logits: logits.masked_fill(torch.arange(10) % 2 == 0, fill))
    assert eb.evaluate(model, toys.pictures(10), eps=EPS, suite=suite).robust_accuracy == 0


@pytest.mark.parametrize("call", [eb.attack, eb.evaluate, eb.train])
def test_only_linf_has_a_default_budget(call):
    with pytest.raises(eb.EpsballError, match="Give --eps"):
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
    """The toy's own scores, with the gradient of another network wherever the first pixel is dark."""

    def __init__(self, threshold):
        super().__init__()
        self.real, self.decoy, self.threshold = toys.cnn(), toys.cnn(seed=7), threshold

    def forward(self, images):
        real, decoy = self.real(images), self.decoy(images)
        return torch.where(images[:, :1, 0, 0] < self.threshold, real.detach() + (decoy - decoy.detach()), real)


def test_the_probe_escalates_when_black_box_beats_white_box():
    images, labels = toys.problem(toys.cnn(), 300)
    report = eb.evaluate(Misleading(2), images, labels, eps="12/255")
    stages = {stage["name"]: stage for stage in report.stages}
    assert stages["Square probe"]["standing"] > probe.SAMPLE + 16
    assert stages["Square on all survivors"]["found"] > 0
    assert report.robust_accuracy < 0.1
    assert "black-box" in report.warnings[0]


def test_the_probe_is_large_enough():
    assert 1 - 0.96**probe.SAMPLE >= 0.95


@pytest.mark.parametrize("name", ["square", "nes"])
def test_score_attacks_work_on_a_plain_function_and_count_queries(name):
    model, seen = toys.cnn(), []

    def service(images):
        seen.append(len(images))
        return model(torch.from_numpy(images.numpy())).softmax(1).numpy()

    images, labels = toys.problem(model, 6)
    eb.attack(service, images, labels, name, eps=0)
    overhead = sum(seen)
    result = eb.attack(service, images, labels, name, eps=EPS)
    assert result.success.all()
    assert 6 <= sum(seen) - 2 * overhead - result.queries.sum() <= 12  # the rest are verdicts on claimed successes
    with pytest.raises(eb.EpsballError, match="square or nes"):
        eb.attack(service, images, labels, "pgd")


def test_a_universal_perturbation_is_shared_and_carries_over_to_other_images():
    model, images = toys.cnn(), toys.pictures(80) / 2 + 0.25
    fitted = eb.attack(model, images[:40], None, "uap", eps=EPS)
    change = fitted.images - images[:40]
    assert (change - change[0]).abs().max() < 1e-6
    unseen = eb.attack(model, images[40:], None, fitted.attack, eps=EPS)
    torch.testing.assert_close(unseen.images - images[40:], change)
    assert unseen.fooling_rate > 0.8


def attacker(model, images, attack, norm, eps, white_box=False):
    surrogate = tune(diagnose(eb.load(model), images, "cpu"), "fp32")
    return Attacker(surrogate, attack, parse_threat(eps, norm), white_box=white_box)


@pytest.mark.parametrize(("norm", "eps"), [("Linf", 2 / 255), ("L2", 0.05)])
@pytest.mark.parametrize("loss", ["ce", "dlr", "dlr-targeted"])
def test_apgd_follows_the_peers_path_from_the_same_start(norm, eps, loss):
    model, path = toys.cnn().double(), []
    images = toys.pictures(4).double()
    labels, targets = model(images).topk(2).indices.T
    start = images.lerp(toys.pictures(4, seed=5).double(), 0.005)

    @dataclass(frozen=True)
    class FromStart(parts.Apgd):
        def start(self, problem):
            return start.clone()

    attack = eb.Attack(FromStart()) + (parts.CrossEntropy() if loss == "ce" else parts.Dlr())
    ours = attacker(model, images, attack, norm, eps)
    model.register_forward_pre_hook(lambda _, inputs: path.append(inputs[0].detach().clone()))
    with torch.no_grad():
        ours(images, eb.Goal(labels, targets if "targeted" in loss else None, any_class=True), torch.arange(4))
    peer = (APGDAttack_targeted if "targeted" in loss else APGDAttack)(model, norm=norm, eps=eps, device="cpu")
    peer.loss, peer.y_target = loss, targets
    peer.init_hyperparam(images)
    torch.set_default_dtype(torch.float64)
    try:
        peer.attack_single_run(images, labels, x_init=start)
    finally:
        torch.set_default_dtype(torch.float32)
    assert len(path) == 202
    torch.testing.assert_close(torch.stack(path[:101]), torch.stack(path[101:]), rtol=0, atol=1e-6)


@pytest.mark.parametrize("norm", ["Linf", "L2"])
def test_fab_finds_the_peers_distances(norm):
    model = toys.mixer()
    images, labels = toys.problem(model, 8)
    ours = attacker(model, images, eb.parse_attack("fab(steps=20,rivals=1)"), norm, 1)
    with torch.no_grad():
        found = ours(images, eb.Goal(labels), torch.arange(8)).images
    peer = FABAttack_PT(model, norm, n_iter=20, eps=1, device="cpu")
    peer.target_class = 2
    expected = peer.attack_single_run(images, labels, is_targeted=True)
    torch.testing.assert_close(*(ours.threat.distance(x, images) for x in (found, expected)), rtol=0.02, atol=0)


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
