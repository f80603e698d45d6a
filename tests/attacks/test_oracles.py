"""Agreement with other implementations."""

from unittest import mock

import numpy as np
import pytest
import torch
import torchattacks
import toys
from pytorch_grad_cam import GradCAM
from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget

import epsball as eb
from epsball import parts

EPS, STEP = 8 / 255, 1 / 255
PEERS = {
    "fgsm": lambda model: torchattacks.FGSM(model, EPS),
    "bim": lambda model: torchattacks.BIM(model, EPS, STEP, 10),
    "mim": lambda model: torchattacks.MIFGSM(model, EPS, STEP, 10),
    "tim": lambda model: torchattacks.TIFGSM(model, EPS, STEP, 10, decay=1, diversity_prob=0),
    "bim+ti": lambda model: torchattacks.TIFGSM(model, EPS, STEP, 10, decay=0, diversity_prob=0),
}


def ours(model, images, labels, attack, **options):
    return eb.attack(model, images, labels, attack, eps=EPS, step_size=STEP, precision="fp32", **options).images


def differing(first, second):
    """The share of values that differ. A gradient within rounding of zero may take either sign."""
    return float(((first - second).abs() > 1e-6).float().mean())


@pytest.mark.parametrize("name", PEERS)
@pytest.mark.parametrize("build", [toys.cnn, toys.mixer, toys.vit])
@pytest.mark.parametrize("targeted", [False, True])
def test_attacks_equal_torchattacks(name, build, targeted):
    model = build()
    images, labels = toys.problem(model)
    peer, targets = PEERS[name](model), (labels + 1) % 10 if targeted else None
    if targeted:
        peer.set_mode_targeted_by_label(quiet=True)
    expected = peer(images, targets if targeted else labels)
    assert differing(ours(model, images, labels, name, targets=targets), expected) < 1e-3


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
        result = ours(model, images, labels, "dim")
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
    assert differing(ours(model, images, labels, name), PEERS[name](model)(images, labels)) < 1e-3


def on_a_grid(skipped):
    return lambda tokens: tokens[:, skipped:].unflatten(1, (4, 4)).permute(0, 3, 1, 2)


@pytest.mark.parametrize(
    ("build", "layer", "reshape"),
    [
        (toys.cnn, lambda model: model[7], None),
        (toys.vit, lambda model: model[1].blocks[-1].norm1, on_a_grid(1)),
        (toys.mixer, lambda model: model[1].blocks[-1].norm1, on_a_grid(0)),
    ],
)
def test_gradcam_agrees_with_the_grad_cam_package(build, layer, reshape):
    model = build()
    images, labels = toys.problem(model, 4)
    maps = eb.gradcam(model, images, labels)
    with GradCAM(model, [layer(model)], reshape) as peer:
        expected = peer(images, [ClassifierOutputTarget(label) for label in labels])
    assert maps.amax((1, 2)).max() == 1
    np.testing.assert_allclose(maps, expected, atol=1e-3)


@pytest.mark.data
@pytest.mark.download
@pytest.mark.parametrize(
    ("name", "layer", "reshape"),
    [
        ("resnet18.a1_in1k", "layer4", None),
        ("swin_tiny_patch4_window7_224.ms_in1k", "norm", lambda features: features.permute(0, 3, 1, 2)),
    ],
)
def test_gradcam_agrees_on_pretrained_models(real, name, layer, reshape):
    model = eb.load(name)
    images, _ = eb.dataset(real / "nips17", label_base=1, limit=2).tensors(model)
    maps = eb.gradcam(model, images)
    with GradCAM(model, [model.network.get_submodule(layer)], reshape) as peer:
        np.testing.assert_allclose(maps, peer(images, None), atol=1e-3)
