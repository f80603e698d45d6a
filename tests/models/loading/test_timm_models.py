"""A timm model is the network that timm builds, and gets timm's own picture."""

import pytest
import timm
import torch
import toys
from on_disk import fine_tuned, network_input, photos
from timm.models._hub import save_for_hf

import epsball as eb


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
    model, images = fine_tuned(loaded, tmp_path / "out")
    assert torch.equal(eb.load(tmp_path / "out")(images), model(images))
    assert (model(images).shape[1], loaded.network.num_classes) == (3, 0)


def test_a_file_may_have_the_head_that_its_tag_lacks(tmp_path):
    save_headless(tmp_path)
    torch.save(timm.create_model("test_resnet", num_classes=4).state_dict(), tmp_path / "tuned.pt")
    assert eb.load(tmp_path, weights=tmp_path / "tuned.pt")(toys.pictures(1)).shape == (1, 4)


def test_a_larger_part_of_imagenet_has_its_own_class_names(tmp_path):
    torch.save(timm.create_model("test_resnet", num_classes=11821).state_dict(), tmp_path / "wide.pt")
    assert eb.load("test_resnet", weights=tmp_path / "wide.pt").class_names.index("tench, Tinca tinca") > 0
