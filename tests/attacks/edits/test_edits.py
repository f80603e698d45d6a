"""Edits and exits find their places in every family of models."""

import pytest
import torchvision
import toys
import transformers
from attack_helpers import fast_model_of
from timm.models.convnext import ConvNeXt
from timm.models.deit import VisionTransformerDistilled

import epsball as eb


def hugging_face_vit():
    sizes = {"hidden_size": 24, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 48}
    config = transformers.ViTConfig(image_size=16, patch_size=4, num_labels=10, **sizes)
    return toys.randomised(transformers.ViTForImageClassification(config))


FAMILIES = {
    "mixer": toys.mixer,
    "resmlp": toys.resmlp,
    "gmlp": toys.gmlp,
    "vit": toys.vit,
    "distilled deit": lambda: toys.vit(VisionTransformerDistilled),
    "torchvision": lambda: toys.randomised(torchvision.models.VisionTransformer(16, 4, 3, 2, 24, 48, num_classes=10)),
    "transformers": hugging_face_vit,
    "resnet": toys.resnet,
    "torchvision resnet": lambda: toys.randomised(torchvision.models.resnet18(num_classes=10)),
    "convnext": lambda: toys.randomised(
        ConvNeXt(num_classes=10, depths=(1, 1, 1, 2), dims=(8,) * 4, patch_size=2, output_stride=8)
    ),
    "swin": toys.swin,
}


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_takes_every_part(family):
    model = eb.load(FAMILIES[family](), mean=0.5, std=0.25)
    images, labels = toys.problem(model)
    names = ("mim", "mim+ma", "mim+se", "mim+sgm", "mim+bpa", "mim+tr+ma")
    results = [eb.attack(model, images, labels, name, eps=0.1, steps=2) for name in names]
    assert all(result.success.any() for result in results)
    assert len({result.images.sum().item() for result in results}) == len(names)
    assert any("No heads were given" in text for text in results[-1].warnings)


def test_a_model_without_blocks_is_refused():
    with pytest.raises(eb.EpsballError, match="`blocks`"):
        eb.attack(toys.cnn(), toys.pictures(2), None, "mim+ma")


@pytest.mark.parametrize("blocks", ["body", "body.*", "body.0, body.1, body.2"])
def test_blocks_can_be_named(blocks):
    model = eb.load(toys.randomised(toys.Homemade()), blocks=blocks)
    images, labels = toys.problem(model)
    assert fast_model_of(model, images).blocks.modules == tuple(model.network.body)
    names = ("mim", "mim+ma", "mim+se", "mim+tr", "mim+sgm")
    assert len({eb.attack(model, images, labels, name).images.sum().item() for name in names}) == len(names)
    with pytest.raises(eb.EpsballError, match="Did you mean 'body'"):
        eb.load(model, blocks="bdy")


def test_exits_are_refused_where_rows_mix_after_the_blocks():
    model = toys.Wrapped(toys.mixer(), after=lambda logits: logits - logits.mean(0))
    with pytest.raises(eb.EpsballError, match="cannot read the blocks"):
        eb.attack(model, toys.pictures(2), None, "mim+se")
