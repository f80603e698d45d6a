"""The default attack."""

import statistics
from dataclasses import dataclass

import pytest
import toys

import epsball as eb
from epsball import parts


@pytest.mark.parametrize("build", [toys.cnn, toys.mixer, toys.vit, toys.resnet])
def test_auto_is_within_an_image_of_plain_mim_on_its_source(build):
    model = eb.load(build(), size=16)
    images, labels = toys.problem(model, 12, (3, 96, 96))
    auto, mim = (eb.attack(model, images, labels, name, eps=0.001) for name in ("auto", "mim"))
    assert 0 < mim.success.sum() < 12, "any attack would pass"
    assert auto.success.sum() >= mim.success.sum() - 1
    assert "auto is" in " ".join(auto.summary["notes"])


def test_auto_takes_a_users_parts_in_place_of_its_own():
    attack = eb.attack(
        eb.load(toys.vit(), size=16), toys.pictures(2, (3, 96, 96)), None, "auto(steps=6)+zoom(largest=1)+ma"
    ).attack
    assert [view.largest for view in attack.objective.views if isinstance(view, parts.Zoom)] == [1]
    assert {type(edit) for edit in attack.objective.edits} == {
        parts.SkipGradient,
        parts.PayNoAttention,
        parts.MaxwellsDemon,
    }


@pytest.mark.data
def test_auto_transfers_better_than_mim_and_is_as_strong_on_a_robust_source(real):
    source, target, robust = (f"{real}/models/nets.py:cifar_{name}" for name in ("mixer", "cnn", "resnet2b"))
    data = eb.dataset(real / "cifar10", limit=200)
    mim, auto = eb.transfer(source, target, data, attacks=["mim", "auto"], eps="8/255").cells
    assert auto["fooling_rate"] > mim["fooling_rate"] + 0.08
    mim = eb.attack(robust, data, attack="mim", eps="2/255").robust_accuracy
    auto = [eb.attack(robust, data, attack="auto", eps="2/255", seed=seed).robust_accuracy for seed in range(5)]
    assert statistics.median(auto) <= mim  # its random start moves one image either way


def test_auto_recovers_from_a_view_that_ruins_its_ascent():
    @dataclass(frozen=True)
    class Backwards(eb.View):
        def __call__(self, images, at):
            return 2 * images.detach() - images

    model = toys.cnn()
    images, labels = toys.problem(model)
    mim, auto = (eb.attack(model, images, labels, eb.parse_attack(name) + Backwards()) for name in ("mim", "auto"))
    assert not mim.success.any()
    assert auto.success.float().mean() > 0.8
    assert auto.queries.max() <= 40
