"""However a model gives its answers, a verdict is what it says for that image alone."""

import copy

import pytest
import timm
import torch
import toys
from torch import nn

import epsball as eb

IMAGES, LABELS = toys.problem(toys.cnn(), 12)


EPS = 24 / 255  # enough to break every image


LABEL_ONLY = {
    "argmax": lambda logits: logits.argmax(1),
    "as floats": lambda logits: logits.softmax(1).max(1).indices.float(),
    "one-hot": lambda logits: nn.functional.one_hot(logits.argmax(1), 10),
    "list": lambda logits: logits.argmax(1).tolist(),
    "numpy": lambda logits: logits.detach().numpy().argmax(1),
}


@pytest.mark.parametrize("form", LABEL_ONLY)
def test_a_model_that_returns_labels_is_known_for_one(form):
    model = toys.Wrapped(toys.cnn(), after=LABEL_ONLY[form])
    cells = eb.transfer(toys.mixer(), [model, toys.cnn()], IMAGES, LABELS, "fgsm", eps=EPS).cells
    assert (cells[0]["images"], cells[0]["fooled"]) == (12, cells[1]["fooled"])
    report = eb.evaluate(model, IMAGES[:2], LABELS[:2], eps=0.5 if form == "numpy" else EPS)
    assert "only labels" in report.warnings[0]
    assert (report.clean_accuracy, report.robust_accuracy) == (1, 0)
    assert ("weak" in " ".join(report.summary["doubts"])) == (form == "numpy")


def test_probabilities_that_are_changed_in_place_decide_the_verdict():
    model = toys.Wrapped(toys.cnn(), after=lambda logits: (p := logits.softmax(1)).copy_(p.roll(1, 1)))
    assert eb.attack(model, IMAGES, (LABELS + 1) % 10, "square", eps=0).clean_accuracy == 1


def batch_dependent(kind):
    """The model, and the module whose state must not change."""
    network = toys.cnn()
    if kind == "no running statistics":
        network[2] = nn.BatchNorm2d(8, track_running_stats=False)
    elif kind == "dynamic int8":
        network = torch.ao.quantization.quantize_dynamic(network)
    elif kind == "function around train mode":
        return (lambda images: network(images)), network.train()
    elif kind == "unregistered module in train mode":
        return toys.Wrapped(lambda images: network(images)), network.train()
    elif kind == "scaled by the batch's maximum":
        return toys.Wrapped(network, before=lambda images: images / images.mean((1, 2, 3)).max() / 2), network
    return network, network


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
@pytest.mark.parametrize(
    "kind",
    [
        "no running statistics",
        "dynamic int8",
        "function around train mode",
        "unregistered module in train mode",
        "scaled by the batch's maximum",
    ],
)
def test_verdicts_hold_for_each_image_alone(kind):
    def alone(images):
        twin = batch_dependent(kind)[0]
        return torch.cat([toys.answers(twin, image[None]) for image in images])

    (model, network), images = batch_dependent(kind), IMAGES * torch.linspace(0.3, 1, 12).view(-1, 1, 1, 1)
    before, labels = copy.deepcopy(dict(network.named_buffers())), alone(images)
    result = eb.attack(model, images, labels, "square(steps=30)", eps=0.03)
    assert any("depends on the batch" in text for text in result.warnings)
    assert result.clean_accuracy == 1
    assert result.success.any()
    assert torch.equal(result.success, alone(result.images) != labels)
    torch.testing.assert_close(dict(network.named_buffers()), before, rtol=0, atol=0)


def test_standardised_weights_are_not_taken_for_batch_statistics():
    network = toys.cnn()
    network[1] = toys.randomised(timm.layers.StdConv2d(3, 8, 3))
    assert not eb.attack(network, IMAGES, None, "fgsm").warnings


def test_models_with_their_classes_in_different_orders_are_not_compared():
    first, second = (eb.load(toys.cnn(3), class_names=names) for names in (["a", "b", "c"], ["A", "C", "B"]))
    with pytest.raises(eb.EpsballError, match=r"same order.*'b' as class 1 and 2"):
        eb.transfer(toys.cnn(3), [first, second], IMAGES, attacks="fgsm")
    with pytest.raises(eb.EpsballError, match="same order"):
        eb.attack([first, second], IMAGES, attack="fgsm")
