"""A model by name or from weights, with its preprocessing."""

import pytest
import timm
import torch
import torchvision
import toys

import epsball as eb


def test_a_model_resizes_only_input_of_another_size_and_never_crops():
    seen = []
    model = eb.load(lambda images: seen.append(images) or images.mean((2, 3)), size=16, mean=0.5, std=0.25)
    images, wide = toys.pictures(1), torch.zeros(1, 3, 32, 64)
    wide[..., -1] = 1
    model(images), model(wide)
    assert torch.equal(seen[0], (images - 0.5) / 0.25)
    assert seen[1].shape == (1, 3, 16, 16)
    assert seen[1][..., -1].min() > -2


def test_an_ensemble_takes_no_normalisation_of_its_own():
    members = [toys.cnn(), toys.cnn(seed=1)]
    for ensemble in (members, eb.load(members)):  # jobs run the members one by one, and would leave it out
        with pytest.raises(eb.EpsballError, match="each member with its own mean and std"):
            eb.load(ensemble, mean=0.5, std=0.25)


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod."])
@pytest.mark.parametrize("key", [None, "state_dict"])
def test_checkpoints_load_however_they_were_saved(tmp_path, prefix, key):
    state = {prefix + name: value for name, value in toys.cnn(seed=4).state_dict().items()}
    torch.save({key: state, "epoch": 3} if key else state, tmp_path / "weights.pt")
    model, images = eb.load(f"{toys.__file__}:cnn={tmp_path}/weights.pt"), toys.pictures(2)
    assert torch.equal(model(images), toys.cnn(seed=4)(images))
    assert model.fingerprint() != eb.load(toys.cnn()).fingerprint()


@pytest.mark.parametrize("damage", ["missing weight", "web page", "half", "pickled"])
def test_bad_checkpoints_are_refused_by_name(tmp_path, damage):
    path, state = tmp_path / "bad.pt", toys.cnn().state_dict()
    state.pop("1.weight")
    torch.save(toys.cnn() if damage == "pickled" else state, path)
    if damage in ("web page", "half"):
        path.write_bytes(b"<html>" if damage == "web page" else path.read_bytes()[:2000])
    with pytest.raises(eb.EpsballError, match=r"bad\.pt"):
        eb.load(toys.cnn(), weights=path)


@pytest.mark.parametrize(
    ("name", "build", "mean"),
    [
        ("torchvision:resnet18", lambda: torchvision.models.resnet18(num_classes=7), 0.485),
        ("resmlp_12_224", lambda: timm.create_model("resmlp_12_224", num_classes=7), 0.485),
        ("mixer_s32_224", lambda: timm.create_model("mixer_s32_224", num_classes=7), 0.5),
    ],
)
def test_named_architectures_take_fine_tuned_weights(tmp_path, name, build, mean):
    network, images = toys.randomised(build()), toys.pictures(1, (3, 224, 224))
    torch.save(network.state_dict(), tmp_path / "weights.pt")
    model = eb.load(name, weights=tmp_path / "weights.pt")
    assert model.mean[0].item() == pytest.approx(mean)
    assert model.class_names is None
    assert torch.equal(model(images), network((images - model.mean) / model.std))


@pytest.mark.parametrize(
    ("name", "cure"),
    [
        ("resnet_50", "Did you mean 'resnet50'"),
        ("resnet50.a1_1nk", "resnet50.a1_in1k"),
        ("torchvision:resnet", "Did you mean"),
        (f"{toys.__file__}:cnm", "Did you mean 'cnn'"),
        (toys.__file__, "FUNCTION"),
        ("nowhere.py:net", "no Python file"),
    ],
)
def test_a_mistyped_model_names_the_cure(name, cure):
    with pytest.raises(eb.EpsballError, match=cure):
        eb.load(name)


@pytest.mark.data
@pytest.mark.download
@pytest.mark.parametrize("name", ["timm/resnet18.a1_in1k", "google/vit-base-patch16-224", "microsoft/resnet-50"])
def test_files_are_preprocessed_as_the_models_own_library_does(real, name):
    import transformers
    from PIL import Image

    model, data = eb.load(name), eb.dataset(real / "nips17", label_base=1, limit=4)
    images, labels = data.tensors(model)
    pictures = [Image.open(path).convert("RGB") for path in data.source.paths[:4]]
    if name.startswith("timm"):
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model.network))
        expected = torch.stack([transform(picture) for picture in pictures])
    else:
        expected = transformers.AutoImageProcessor.from_pretrained(name)(pictures, return_tensors="pt").pixel_values
    assert ((images - model.mean) / model.std - expected).abs().mean() < 0.005
    assert (model(images).topk(5).indices == labels[:, None]).any(1).all()
