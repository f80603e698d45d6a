"""Single attacks beside their peers, and on models that give only scores."""

from dataclasses import dataclass

import pytest
import torch
import toys
from hiding import opaque
from pyautoattack.autopgd_base import APGDAttack, APGDAttack_targeted
from pyautoattack.fab_pt import FABAttack_PT

import epsball as eb
from epsball import parts
from epsball.attacks.attacker import Attacker
from epsball.core.threats import parse_threat
from epsball.models.diagnostics import diagnose
from epsball.models.fast.tuning import tune

EPS = 24 / 255  # enough to break every image on toys.cnn


def test_restarts_keep_the_worst_case_for_each_image():
    attempts = []

    @dataclass(frozen=True)
    class HalfAtATime(parts.Ascent):
        def init(self, problem):
            attempts.append(len(problem.clean))
            return super().init(problem)

        def gradient(self, images, problem, index):
            return super().gradient(images, problem, index) * (torch.arange(len(images)) < 5).view(-1, 1, 1, 1)

    def accuracy(restarts):
        attack = eb.Attack(HalfAtATime(), restarts=restarts)
        return eb.attack(toys.cnn(), toys.pictures(10), None, attack, eps=EPS, device="cpu").robust_accuracy

    assert (accuracy(1), accuracy(2)) == (0.5, 0)
    assert attempts == [10, 10, 5]


def test_a_random_model_is_attacked_with_averaged_gradients():
    noisy = toys.Wrapped(toys.cnn(), before=lambda images: images + 0.3 * torch.randn_like(images))
    result = eb.attack(noisy, toys.pictures(4), None, "bim", steps=3)
    assert result.queries.tolist() == [60] * 4


@pytest.mark.parametrize("name", ["square", "nes"])
def test_score_attacks_work_on_a_plain_function_and_count_queries(name):
    model, seen = toys.cnn(), []

    @opaque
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
    fast_model = tune(diagnose(eb.load(model), images, "cpu"), "fp32")
    return Attacker(fast_model, attack, parse_threat(eps, norm), white_box=white_box)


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
