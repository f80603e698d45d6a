"""Jobs carry on in smaller batches when memory runs out."""

import pytest
import torch
import toys

import epsball as eb


def short_of_memory(model, most):
    def check(images):
        if len(images) > most:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return images

    return toys.Wrapped(model, before=check)


def test_running_out_of_memory_lowers_the_batch_size():
    model, images = toys.mixer().double(), toys.pictures(20).double()
    tight = short_of_memory(model, 3)
    result = eb.attack(tight, images, None, "dim")
    torch.testing.assert_close(result.images, eb.attack(model, images, None, "dim").images)
    assert any("Memory ran out" in note for note in result.summary["notes"])
    assert torch.equal(*(eb.evaluate(one, images[:8], eps=0.2).robust for one in (model, tight)))
    torch.testing.assert_close(eb.gradcam(tight, images), eb.gradcam(model, images))
    with pytest.raises(eb.EpsballError, match="Not even one image"):
        eb.attack(short_of_memory(model, 0), images)


def test_training_takes_a_batch_in_pieces_when_memory_is_short():
    model, (images, labels) = toys.mixer().double(), toys.stripes(66)
    options = {"epochs": 1, "batch_size": 16, "validation": 2, "optimiser": "sgd", "eps": 0.01}
    whole, pieces = (eb.train(one, images, labels, **options) for one in (model, short_of_memory(model, 5)))
    assert any("Memory ran out" in note for note in pieces.summary["notes"])
    for first, second in zip(whole.model.parameters(), pieces.model.parameters(), strict=True):
        torch.testing.assert_close(first, second)
