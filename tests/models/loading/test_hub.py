"""A transformers model gets its processor's own input."""

import pytest
import torch
import toys
import transformers
from on_disk import fine_tuned, network_input, photos
from PIL import Image

import epsball as eb


def save_transformer(folder, processor=None):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], num_labels=3)
    network = toys.randomised(transformers.ResNetForImageClassification(config))
    network.save_pretrained(folder)
    if processor:
        processor.save_pretrained(folder)
    return network


def square(side):
    return {"height": side, "width": side}


PROCESSORS = [
    ("MobileViT", {"size": {"shortest_edge": 36}, "crop_size": square(32)}),
    ("MobileViT", {"size": {"shortest_edge": 28}, "crop_size": square(32)}),
    ("EfficientNet", {"size": square(32), "rescale_offset": True, "rescale_factor": 1 / 127.5}),
    ("Levit", {"size": {"shortest_edge": 32}, "crop_size": square(32)}),
    ("PoolFormer", {"size": {"shortest_edge": 32}, "crop_size": square(32)}),
    ("Perceiver", {"size": square(32), "crop_size": square(36)}),
    ("DeiT", {"size": {"height": 40, "width": 64}, "crop_size": {"height": 32, "width": 40}}),
    ("ConvNext", {"size": {"shortest_edge": 32}}),
]


@pytest.mark.parametrize(("kind", "options"), PROCESSORS)
def test_a_transformers_model_gets_its_processors_own_input(tmp_path, kind, options):
    processor = getattr(transformers, f"{kind}ImageProcessor")(**options)
    save_transformer(tmp_path / "model", processor)
    expected = processor(photos(tmp_path / "photos"), return_tensors="pt").pixel_values
    actual = network_input(eb.load(tmp_path / "model"), tmp_path / "photos")
    assert (actual - expected).abs().mean() < 0.01 * expected.std()


def test_a_processor_that_does_something_else_is_refused(tmp_path, monkeypatch):
    save_transformer(tmp_path, transformers.ViTImageProcessor(size=square(32)))
    kind = type(transformers.AutoImageProcessor.from_pretrained(tmp_path))
    call = kind.__call__

    def upside_down(self, picture, **options):
        return call(self, picture.transpose(Image.Transpose.FLIP_TOP_BOTTOM), **options)

    monkeypatch.setattr(kind, "__call__", upside_down)
    with pytest.raises(eb.EpsballError, match="does more than"):
        eb.load(tmp_path)


def test_a_folder_with_no_processor_loads_once_it_is_described(tmp_path):
    network, images = save_transformer(tmp_path), toys.pictures(2)
    assert torch.equal(eb.load(tmp_path, mean=0.5, std=0.25, size=16)(images), network((images - 0.5) / 0.25).logits)
    with pytest.raises(eb.EpsballError, match=r"no image processor.*`mean`"):
        eb.load(tmp_path)


def test_the_file_that_transformers_saved_loads_as_weights(tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    for name, classes in (("base", 5), ("tuned", 3)):
        config = transformers.ViTConfig(**sizes, image_size=16, patch_size=8, num_labels=classes)
        (network := transformers.ViTForImageClassification(config).eval()).save_pretrained(tmp_path / name)
    transformers.ViTImageProcessor(size=square(16)).save_pretrained(tmp_path / "base")
    model, images = eb.load(tmp_path / "base", weights=tmp_path / "tuned" / "model.safetensors"), toys.pictures(2)
    torch.testing.assert_close(model(images), network(2 * images - 1).logits)


def test_a_trained_folder_keeps_the_channel_order(tmp_path):
    save_transformer(tmp_path / "model", transformers.MobileViTImageProcessor(**PROCESSORS[0][1]))
    model, images = fine_tuned(tmp_path / "model", tmp_path / "out", 32)
    assert torch.equal(eb.load(tmp_path / "out")(images), model.network(images.flip(1)).logits)
