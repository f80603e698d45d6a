"""An image without a clear answer is never counted as right."""

import pytest
import torch
import toys

import epsball as eb

IMAGES, LABELS = toys.problem(toys.cnn(), 12)


def spoilt(value, columns, clean=IMAGES):
    """A model whose scores are spoilt for anything but the clean images."""
    network = toys.cnn()

    def function(images):
        is_perturbed = (images[:, None] != clean).flatten(2).any(2).all(1)
        return network(images).masked_fill(is_perturbed[:, None] & torch.isin(torch.arange(10), columns), value)

    return function


NOT_FINITE = [(torch.nan, [3]), (torch.nan, LABELS), (torch.inf, LABELS), (-torch.inf, range(10))]


@pytest.mark.parametrize(("value", "columns"), NOT_FINITE)
@pytest.mark.parametrize("suite", ["fast", "autoattack"])
def test_no_finite_answer_is_no_right_answer(value, columns, suite):
    model = spoilt(value, torch.as_tensor(columns), IMAGES[:3])
    report = eb.evaluate(model, IMAGES[:3], LABELS[:3], eps=1e-4, suite=suite)
    assert (report.clean_accuracy, report.robust_accuracy, report.summary["no_answer"]) == (1, 0, 3)
    assert any("no answer" in text and "3 images" in text for text in report.warnings)


def test_no_finite_answer_is_counted_in_transfer_and_never_hits_a_target(tmp_path):
    result = eb.transfer(toys.cnn(), spoilt(torch.nan, torch.tensor(3)), IMAGES, LABELS, "fgsm", aim=3, out=tmp_path)
    (cell,) = result.cells
    assert (cell["targeted"]["hit"], cell["fooled"], cell["no_answer"]) == (0, 12, 12)
    assert any("no answer" in text for text in result.warnings)


@pytest.mark.parametrize("labels", [LABELS, None])
@pytest.mark.parametrize("is_random", [False, True])
def test_a_clean_image_without_an_answer_is_wrong(labels, is_random):
    noise = (lambda logits: logits + 0.01 * torch.randn_like(logits)) if is_random else (lambda logits: logits)
    model = toys.Wrapped(spoilt(torch.nan, LABELS, IMAGES[1:9]), after=noise)
    for result in (eb.evaluate(model, IMAGES, labels, eps=0), eb.attack(model, IMAGES, labels, eps=0)):
        assert result.clean_accuracy == pytest.approx(8 / 12)


def test_a_tie_that_the_model_breaks_wrongly_is_a_success():
    """Its scores are clipped to zero for perturbed images, where argmax gives class 0."""
    model = spoilt(0, torch.arange(10), IMAGES[:2])
    assert LABELS[:2].all()
    assert eb.evaluate(model, IMAGES[:2], LABELS[:2], eps=1e-4).robust_accuracy == 0
