"""An exported model loads without epsball, and is as robust as it was."""

import json
from pathlib import Path

import onnxruntime
import pytest
import timm
import torch
import torchvision
import toys
import transformers
from safetensors.torch import load_file

import epsball as eb
from epsball.models.loading.trained import replace_head

pytestmark = pytest.mark.usefixtures("short_suites")

NAMES = ["rows", "columns", "neither"]
IMAGES = toys.pictures(6, (3, 32, 32))


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def scores(model, images=IMAGES):
    with torch.no_grad():
        return model(images)


def described(network):
    return eb.load(toys.randomised(network), mean=[0.4, 0.5, 0.6], std=0.25, size=32, class_names=NAMES)


def test_a_trained_folder_as_onnx_keeps_its_size_classes_and_robust_count(cli):
    images, labels = toys.stripes(48)
    toys.save_arrays(Path("data.npz"), images, labels)
    Path("classes.txt").write_text("\n".join(NAMES))
    options = ("--size", 24, "--mean", 0.1, "--std", 0.9, "--classes", "classes.txt", "--epochs", 2, "--eps", 0.05)
    assert cli("train", "data.npz", "--model", f"{toys.__file__}:untrained", *options, "--out", "hard")[0] == 0
    code, output, _ = cli("export", "hard", "--out", "model.onnx")
    assert (code, "model.onnx" in output) == (0, True)
    assert str(Path(toys.__file__).parent).encode() not in Path("model.onnx").read_bytes()

    (plain,) = onnxruntime.InferenceSession("model.onnx").run(None, {"images": images[:7].numpy()})
    assert torch.allclose(torch.from_numpy(plain), scores(eb.load("hard"), images[:7]), atol=1e-4)
    exported = eb.load("model.onnx")
    assert (exported.class_names, exported.preprocessing.size) == (tuple(NAMES), (16, 16))
    assert not exported.normalisation_is_guess
    eps = eb.distance("hard", images).median
    ours, theirs = (eb.evaluate(one, images, None, eps=eps) for one in ("hard", exported))
    assert 0 < ours.robust.sum() < len(images)
    assert torch.equal(ours.robust, theirs.robust)


def test_timm_loads_its_own_with_a_new_head():
    network = timm.create_model("resnet10t")
    replace_head(network, "fc", 3)
    model = described(network)
    eb.export(model, "out")
    again = timm.create_model("local-dir:out", pretrained=True).eval()
    config = timm.data.resolve_model_data_config(again)
    normalise = torchvision.transforms.Normalize(config["mean"], config["std"])
    assert torch.allclose(scores(again, normalise(IMAGES)), scores(model), atol=1e-4)
    assert (again.pretrained_cfg["label_names"], list(config["input_size"])) == (NAMES, [3, 32, 32])


def test_transformers_loads_its_own_with_a_new_head():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    network = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=32, patch_size=8, **sizes))
    replace_head(network, "classifier", 3)
    model = described(network)
    eb.export(model, "out")
    again = transformers.AutoModelForImageClassification.from_pretrained("out")
    pictures = [torchvision.transforms.functional.to_pil_image(image) for image in (IMAGES * 255).round().byte()]
    inputs = transformers.AutoImageProcessor.from_pretrained("out")(pictures, return_tensors="pt")
    assert torch.allclose(scores(again, inputs.pixel_values).logits, scores(model), atol=1e-3)
    assert list(again.config.id2label.values()) == NAMES
    assert network.config.num_labels == 2, "the user's own module is left alone"


def test_any_other_network_gets_plain_weights_and_a_description():
    model = described(torchvision.models.squeezenet1_1(num_classes=3))
    eb.export(model, "out")
    again = torchvision.models.squeezenet1_1(num_classes=3).eval()
    again.load_state_dict(load_file("out/model.safetensors"))
    about = json.loads(Path("out/preprocessing.json").read_text())
    normalise = torchvision.transforms.Normalize(about["mean"], about["std"])
    assert torch.allclose(scores(again, normalise(IMAGES)), scores(model), atol=1e-4)
    assert about["class_names"] == NAMES


def test_nothing_is_replaced_unasked_and_other_files_stay():
    model = eb.load(toys.cnn(), size=16)
    Path("out").mkdir()
    Path("out/notes.txt").write_text("mine")
    Path("out/model.safetensors").write_text("mine too")
    with pytest.raises(eb.EpsballError, match="overwrite"):
        eb.export(model, "out")
    assert sorted(path.read_text() for path in Path().rglob("*.*")) == ["mine", "mine too"]
    eb.export(model, "out", overwrite=True)
    assert Path("out/notes.txt").read_text() == "mine"
    assert load_file("out/model.safetensors")


def test_a_model_that_would_load_as_another_is_not_written():
    changed = timm.create_model("resnet10t", num_classes=3, act_layer="silu")
    with pytest.raises(eb.EpsballError, match="gives other outputs"):
        eb.export(described(changed), "out")
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("model", "out", "words"),
    [
        ("cifar-cnn+jpeg", "model.onnx", "defence cannot be exported"),
        ("cifar-resnet18", "out", "Only epsball can build"),
        ("cifar-cnn", "model.pt", r"Give a \.onnx file or a folder"),
        (toys.cnn(), "model.onnx", "what size it takes"),
        (lambda images: images, "model.onnx", "no weights to export"),
    ],
)
def test_mistakes_are_named(model, out, words):
    with pytest.raises(eb.EpsballError, match=words):
        eb.export(model, out)
