"""A named model is the network that its own library builds, and gets the input that its library gives it."""

import pytest
import timm
import torch
import torchvision
import toys
import transformers
from PIL import Image
from timm.models._hub import save_for_hf

import epsball as eb


def photos(folder):
    """Smooth pictures, wide and tall."""
    coarse = Image.fromarray((toys.pictures(1)[0] * 255).byte().permute(1, 2, 0).numpy())
    folder.mkdir()
    pictures = [coarse.resize(size) for size in ((151, 97), (90, 131), (123, 100))]
    for index, picture in enumerate(pictures):
        picture.save(folder / f"{index}.png")
    return pictures


def network_input(model, folder):
    seen = []
    model.network.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model(eb.dataset(folder).tensors(model)[0])
    return seen[0]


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
    with pytest.raises(eb.EpsballError, match=r"no image processor.*--mean"):
        eb.load(tmp_path)


def test_the_file_that_transformers_saved_loads_as_weights(tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    for name, classes in (("base", 5), ("tuned", 3)):
        config = transformers.ViTConfig(**sizes, image_size=16, patch_size=8, num_labels=classes)
        (network := transformers.ViTForImageClassification(config).eval()).save_pretrained(tmp_path / name)
    transformers.ViTImageProcessor(size=square(16)).save_pretrained(tmp_path / "base")
    model, images = eb.load(tmp_path / "base", weights=tmp_path / "tuned" / "model.safetensors"), toys.pictures(2)
    torch.testing.assert_close(model(images), network(2 * images - 1).logits)


def trained(model, out, side=16):
    images, labels = toys.pictures(6, (3, side, side)), torch.arange(6) % 3
    options = {"eps": 0, "epochs": 1, "batch_size": 4, "validation": 2, "optimiser": "sgd", "precision": "fp32"}
    return eb.train(model, images, labels, "fgsm", out=out, **options).model, images


def test_a_trained_folder_keeps_the_channel_order(tmp_path):
    save_transformer(tmp_path / "model", transformers.MobileViTImageProcessor(**PROCESSORS[0][1]))
    model, images = trained(tmp_path / "model", tmp_path / "out", 32)
    assert torch.equal(eb.load(tmp_path / "out")(images), model.network(images.flip(1)).logits)


@pytest.mark.parametrize(
    "config",
    [
        {"crop_pct": 1.15},
        {"crop_pct": 1.15, "crop_mode": "squash"},
        {"crop_pct": 1.0, "crop_mode": "border"},
        {"crop_pct": 0.9, "crop_mode": "border", "input_size": (3, 32, 48)},
        {"crop_pct": 0.9, "input_size": (3, 48, 32)},
    ],
    ids=str,
)
def test_a_timm_model_gets_timms_own_picture(tmp_path, config):
    network = timm.create_model("test_resnet", pretrained_cfg_overlay={"input_size": (3, 32, 32)} | config)
    save_for_hf(network, tmp_path / "model", safe_serialization=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    expected = torch.stack([transform(picture) for picture in photos(tmp_path / "photos")])
    actual = network_input(eb.load(tmp_path / "model"), tmp_path / "photos")
    assert (actual - expected).abs().mean() < 0.005


def save_headless(folder):
    network = timm.create_model("test_resnet", num_classes=0, pretrained_cfg_overlay={"input_size": (3, 16, 16)})
    save_for_hf(network, folder, safe_serialization=True)
    return network


def test_features_are_not_taken_for_classes(tmp_path):
    network = save_headless(tmp_path)
    clip = eb.load("vit_xsmall_patch16_clip_224.tinyclip_yfcc15m", pretrained=False)
    for model in (tmp_path, network, f"{tmp_path}+{tmp_path}", clip):
        with pytest.raises(eb.EpsballError, match="no classification head"):
            eb.attack(model, toys.pictures(1), None, "fgsm")


def test_train_gives_a_feature_extractor_a_head(tmp_path):
    save_headless(tmp_path / "model")
    loaded = eb.load(tmp_path / "model")
    model, images = trained(loaded, tmp_path / "out")
    assert torch.equal(eb.load(tmp_path / "out")(images), model(images))
    assert (model(images).shape[1], loaded.network.num_classes) == (3, 0)


def test_a_file_may_have_the_head_that_its_tag_lacks(tmp_path):
    save_headless(tmp_path)
    torch.save(timm.create_model("test_resnet", num_classes=4).state_dict(), tmp_path / "tuned.pt")
    assert eb.load(tmp_path, weights=tmp_path / "tuned.pt")(toys.pictures(1)).shape == (1, 4)


def test_a_larger_part_of_imagenet_has_its_own_class_names(tmp_path):
    torch.save(timm.create_model("test_resnet", num_classes=11821).state_dict(), tmp_path / "wide.pt")
    assert eb.load("test_resnet", weights=tmp_path / "wide.pt").class_names.index("tench, Tinca tinca") > 0


@pytest.mark.parametrize(("name", "side"), [("googlenet", 64), ("inception_v3", 299), ("mnasnet0_5", 32)])
def test_a_torchvision_model_is_the_one_built_for_its_own_weights(tmp_path, monkeypatch, name, side):
    options = {} if name.startswith("mnas") else {"init_weights": False}
    published = torchvision.models.get_model(name, **options).state_dict()
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: published)
    expected, inputs = eb.load(f"torchvision:{name}", size=side), toys.pictures(1, (3, side, side))
    torch.save(expected.network.state_dict(), tmp_path / "own.pt")
    actual = eb.load(f"torchvision:{name}", weights=tmp_path / "own.pt", size=side)
    seen = []
    for model in (expected, actual):
        first = next(layer for layer in model.modules() if isinstance(layer, torch.nn.Conv2d))
        first.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    assert torch.equal(expected(inputs), actual(inputs))
    assert torch.equal(*seen)
    assert actual.fingerprint() == expected.fingerprint()


def test_a_trained_inception_keeps_its_transform_and_its_auxiliary_head(tmp_path):
    from epsball.models.loading import trained

    model = eb.load(torchvision.models.inception_v3(init_weights=False, transform_input=True).eval(), size=299)
    model.origin, model.new_heads = "torchvision:inception_v3", ["fc"]
    trained.replace_head(model.network, "fc", 3)
    trained.write_card(tmp_path, model)
    trained.write_weights(tmp_path / trained.BEST, model.network.state_dict())
    assert eb.load(tmp_path).network.transform_input


def test_a_torchvision_vit_has_the_size_of_its_weights():
    with torch.device("meta"):
        model = eb.load("torchvision:vit_b_16.IMAGENET1K_SWAG_E2E_V1", pretrained=False)
    assert model.size == (model.network.image_size,) * 2
