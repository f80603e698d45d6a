"""A hidden gradient is found and mended, and an honest one is left alone."""

import pytest
import second_device
import timm
import torch
import toys
from hiding import TRICKS, Hidden, opaque
from torch.nn import functional as F

import epsball as eb
from epsball.models.diagnostics import diagnose
from epsball.models.fast.tuning import tune
from epsball.runtime.messages import collecting

IMAGES, LABELS = toys.problem(toys.cnn(), 9)


def inspected(model, images=IMAGES, precision="fp32"):
    with torch.no_grad():
        return tune(diagnose(eb.load(model), images, "cpu"), precision, inspect=True)


def gradient(model):
    """On other images than the repair was fitted to, and another number of them."""
    images = IMAGES[2:].clone().requires_grad_()
    return torch.autograd.grad(model(images).gather(1, LABELS[2:, None]).sum(), images)[0].flatten(1)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("trick", TRICKS)
def test_the_mended_gradient_is_the_bare_models(trick, precision):
    with collecting() as messages:
        model = inspected(Hidden(TRICKS[trick]), precision=precision)
    least = 0.7 if trick == "spikes" else 0.85  # its smoothed steps reach below zero, where the bare ReLU is flat
    assert F.cosine_similarity(gradient(model), gradient(toys.cnn())).mean() > least
    assert not messages.notes


@pytest.mark.parametrize("trick", ["detached", "ripple", "PNG files", "ragged lead", "custom backward"])
def test_a_single_attack_notices_without_being_asked_to_look(trick):
    with pytest.warns(eb.EpsballWarning, match="missing or misleading gradients"):
        result = eb.attack(Hidden(TRICKS[trick]), IMAGES, LABELS, "pgd", eps="24/255")
    assert result.robust_accuracy == 0


@pytest.mark.parametrize(
    ("trick", "said"),
    [
        ("rounded in place", "round_ after net.1 is smoothed"),
        ("custom backward", "what autograd is told after net.1,"),
        ("channels swapped in NumPy", "carried over to a value from outside torch before the first layer"),
        ("ranks", "the scores are read after"),
    ],
)
def test_the_place_and_the_repair_are_named(trick, said):
    with pytest.warns(eb.EpsballWarning, match=said):
        inspected(Hidden(TRICKS[trick]))


@pytest.mark.parametrize("trick", ["ripple", "integers", "channels swapped in NumPy", "head in NumPy", "ragged lead"])
@second_device.test
def test_it_is_mended_on_another_device(trick):
    with second_device.without_float64():
        model = Hidden(TRICKS[trick]).to(second_device.NAME)
        assert eb.attack(model, IMAGES, LABELS, "anneal(steps=5)", eps="24/255").robust_accuracy == 0


def test_the_forward_pass_and_the_model_are_left_as_they_are():
    model = Hidden(TRICKS["spikes"])
    with torch.no_grad():
        expected = model(IMAGES)
    torch.testing.assert_close(inspected(model)(IMAGES.clone().requires_grad_()), expected, atol=1e-3, rtol=1e-3)
    assert all(weight.grad is None for weight in model.parameters())


def test_a_model_that_cannot_be_seen_into_offers_no_gradients():
    assert not inspected(opaque(toys.cnn())).capabilities.offers("gradients")


HONEST = {
    "cnn": toys.cnn,
    "mixer": toys.mixer,
    "vit": toys.vit,
    "swin": toys.swin,
    "log softmax": lambda: toys.Wrapped(toys.cnn(), after=lambda z: (z / 3).log_softmax(1)),
    "class priors": lambda: toys.Wrapped(toys.cnn(), after=lambda z: z + torch.arange(10.0) / 100),
    "two heads": lambda: Hidden(lambda net, x: net(x) + net(x.flip(3))),
    "its own straight-through rounding": lambda: Hidden(lambda net, x: net(x + ((x * 255).round() / 255 - x).detach())),
    "ReLU by hand": lambda: Hidden(lambda net, x: net(x * (x > 0))),
    "jpeg": lambda: f"{toys.__file__}:cnn+jpeg",
    "efficientnet": lambda: timm.create_model("test_efficientnet", num_classes=10).eval(),
}


@pytest.mark.parametrize("kind", HONEST)
def test_an_honest_model_keeps_its_own_gradient(kind):
    with collecting() as messages:
        model = inspected(HONEST[kind]())
    assert model.repair is None
    assert model.second_opinion is None
    assert not messages.warnings + messages.notes
