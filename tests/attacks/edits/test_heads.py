"""Token Refinement's heads."""

import pytest
import torch
import toys
from attack_helpers import fast_model_of

import epsball as eb


def test_heads_are_saved_and_tied_to_their_model(tmp_path):
    model = toys.mixer()
    images, labels = toys.problem(model)
    heads = eb.fit_heads(model, toys.pictures(8, seed=3))
    heads.save(tmp_path / "heads.safetensors")
    loaded = eb.attack(model, images, labels, "mim+tr", heads=tmp_path / "heads.safetensors")
    assert torch.equal(loaded.images, eb.attack(model, images, labels, "mim+tr", heads=heads).images)
    assert heads.fingerprint() in str(loaded.summary["attacks"])
    assert not loaded.warnings
    with pytest.raises(eb.EpsballError, match="fitted to the weights"):
        eb.attack(toys.randomised(model, seed=9), images, labels, "mim+tr", heads=heads)


@pytest.mark.data
@pytest.mark.parametrize("to", ["labels", "outputs"])
def test_heads_beat_the_models_own_head_on_unseen_images(real, to):
    from epsball.attacks.edits.exits import read_blocks

    model = eb.load(f"{real}/models/nets.py:cifar_mixer")
    heads = eb.fit_heads(model, eb.dataset(real / "cifar10", split="train", limit=2000), to=to)
    images, labels = eb.dataset(real / "cifar10", limit=400).tensors()
    with torch.no_grad():
        own, features = read_blocks(fast_model_of(model, images), images)
    accuracy = [(logits.argmax(2) == labels).float().mean() for logits in (heads(features[:-1]), own[:-1])]
    assert accuracy[0] > accuracy[1] + 0.02
