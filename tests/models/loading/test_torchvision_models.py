"""A torchvision model is the network that torchvision builds for its own weights."""

import pytest
import torch
import torchvision
import toys

import epsball as eb
from epsball.models.loading import trained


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
