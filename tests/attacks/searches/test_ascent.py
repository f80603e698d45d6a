"""Agreement with torchattacks."""

from unittest import mock

import pytest
import torch
import torchattacks
import toys
from attack_helpers import EPS, STEP, differing, ours

import epsball as eb
from epsball import parts

PEERS = {
    "fgsm": lambda model: torchattacks.FGSM(model, EPS),
    "bim": lambda model: torchattacks.BIM(model, EPS, STEP, 10),
    "mim": lambda model: torchattacks.MIFGSM(model, EPS, STEP, 10),
    "tim": lambda model: torchattacks.TIFGSM(model, EPS, STEP, 10, decay=1, diversity_prob=0),
    "bim+ti": lambda model: torchattacks.TIFGSM(model, EPS, STEP, 10, decay=0, diversity_prob=0),
}


@pytest.mark.parametrize("name", PEERS)
@pytest.mark.parametrize(("build", "targeted"), [(toys.cnn, False), (toys.mixer, True), (toys.vit, False)])
def test_attacks_equal_torchattacks(name, build, targeted):
    model = build()
    images, labels = toys.problem(model)
    peer, targets = PEERS[name](model), (labels + 1) % 10 if targeted else None
    if targeted:
        peer.set_mode_targeted_by_label(quiet=True)
    expected = peer(images, targets if targeted else labels)
    assert differing(ours(model, images, labels, name, 10, targets=targets), expected) < 1e-3


def test_l2_ascent_equals_torchattacks():
    model = toys.mixer()
    images, labels = toys.problem(model)
    result = eb.attack(model, images, labels, "bim", norm="l2", eps=0.5, step_size=0.1, precision="fp32")
    expected = torchattacks.PGDL2(model, 0.5, 0.1, 10, random_start=False)(images, labels)
    torch.testing.assert_close(result.images, expected, rtol=0, atol=1e-5)


def test_dim_equals_torchattacks_given_the_same_draws():
    model = toys.cnn()
    images, labels = toys.problem(model, 1, (3, 40, 40))
    draws, draw = [], parts.DiverseInputs.draw
    with mock.patch.object(parts.DiverseInputs, "draw", lambda *given: draws.append(draw(*given)) or draws[-1]):
        result = ours(model, images, labels, "dim", 10)
    assert 2 < sum(int(rows) < 40 for rows, *_ in draws) < 9
    # The peer draws a size, a top and a left margin, and then whether to use them.
    integers = [value for rows, _, top, left in draws for value in (rows, top, left)]
    with mock.patch("torch.randint", side_effect=integers), mock.patch("torch.rand", return_value=torch.zeros(1)):
        expected = torchattacks.DIFGSM(model, EPS, STEP, 10, decay=1)(images, labels)
    assert differing(result, expected) < 1e-3


@pytest.mark.data
@pytest.mark.parametrize("name", ["fgsm", "bim", "mim"])
@pytest.mark.parametrize("function", ["cifar_resnet2b", "cifar_mixer"])
def test_attacks_equal_torchattacks_on_real_images(real, name, function):
    model = eb.load(f"{real}/models/nets.py:{function}")
    images, labels = eb.dataset(real / "cifar10", limit=64).tensors()
    right = toys.answers(model, images) == labels
    images, labels = images[right], labels[right]
    assert differing(ours(model, images, labels, name, 10), PEERS[name](model)(images, labels)) < 1e-3
