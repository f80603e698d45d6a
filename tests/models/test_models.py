"""Loading models, and the tuned path."""

import copy
import gc
import itertools
import weakref

import pytest
import timm
import torch
import torchvision
import toys
from torch import nn
from torch.nn import functional as F

import epsball as eb
from epsball.models.diagnostics import diagnose
from epsball.models.fast import onednn, packing
from epsball.models.fast.tuning import tune


def slope(function, images):
    images = images.clone().requires_grad_()
    output = function(images)
    weights = torch.linspace(-1, 1, output.numel()).view(output.shape)
    return output.detach(), torch.autograd.grad((output * weights).sum(), images)[0]


@pytest.mark.skipif(not onednn.available(torch.device("cpu"), torch.float32), reason="needs oneDNN")
@pytest.mark.parametrize(("channels", "groups"), [(1, 1), (3, 1), (16, 1), (16, 16)])
def test_convolution_kernel_matches_torch(channels, groups):
    images = toys.pictures(2, (channels, 13, 18))
    shapes = itertools.product([(1, 1), (3, 3), (4, 4), (7, 2)], [(1, 1), (2, 2), (4, 1)], [(0, 0), (1, 3)], [1, 2])
    for size, stride, padding, dilation in shapes:
        weight, bias = toys.pictures(16, (channels // groups, *size)) - 0.5, torch.linspace(0, 1, 16)
        layout = (stride, padding, (dilation, dilation), groups)
        expected = slope(lambda x: F.conv2d(x, weight, bias, *layout), images)  # noqa: B023
        actual = slope(onednn.Convolution(weight, bias, onednn.Geometry(*layout)), images)
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


ARCHITECTURES = ["resnet18", "mobilenetv2_035", "convnext_atto", "swin_tiny_patch4_window7_224", "tf_efficientnet_b0"]


@pytest.mark.parametrize("name", [*ARCHITECTURES, "deit_tiny_patch16_224", "resmlp_12_224", "gmlp_ti16_224"])
def test_the_tuned_path_computes_the_same_function(name):
    model = eb.load(toys.randomised(timm.create_model(name, num_classes=10)), mean=0.5, std=0.25)
    images = toys.pictures(1, (3, *(model.preprocessing.size or (64, 64))))
    classifier = diagnose(model, images, "cpu")
    surrogate = tune(classifier, "fp32")
    assert surrogate.mode
    assert len(classifier.anatomy.folds) == sum(isinstance(module, nn.BatchNorm2d) for module in model.modules())
    for actual, expected in zip(slope(surrogate, images), slope(model, images), strict=True):
        assert (actual - expected).norm() < 0.02 * expected.norm()


def test_batch_norm_is_not_folded_where_the_convolution_has_another_reader():
    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)

        def forward(self, images):
            features = self.conv(images)
            return (self.norm(features) + features).mean((2, 3))

    assert not diagnose(eb.load(toys.randomised(Branching())), toys.pictures(2), "cpu").anatomy.folds


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_low_precision_is_used_for_gradients_only(precision):
    model, seen = toys.cnn(), []
    images, labels = toys.problem(model, 16)
    model[4].register_forward_hook(lambda _, __, output: seen.append(output.dtype))
    result = eb.attack(model, images, labels, eps=0.1, precision=precision)
    assert {"bf16": torch.bfloat16, "fp16": torch.float16}[precision] in seen
    assert seen[-1] == torch.float32
    assert result.success.all()


def test_a_model_resizes_only_input_of_another_size_and_never_crops():
    seen = []
    model = eb.load(lambda images: seen.append(images) or images.mean((2, 3)), size=16, mean=0.5, std=0.25)
    images, wide = toys.pictures(1), torch.zeros(1, 3, 32, 64)
    wide[..., -1] = 1
    model(images), model(wide)
    assert torch.equal(seen[0], (images - 0.5) / 0.25)
    assert seen[1].shape == (1, 3, 16, 16)
    assert seen[1][..., -1].min() > -2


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


@pytest.mark.parametrize("call", [eb.attack, eb.evaluate])
@pytest.mark.parametrize(("norm", "eps"), [("linf", "0.5/255"), ("l2", 0.05)])
def test_a_budget_too_fine_for_bf16_runs_in_fp32(call, norm, eps):
    assert call(toys.linear(2), toys.pictures(1, (3, 8, 8)), eps=eps, norm=norm).summary["precision"] == "float32"


def test_the_callers_matmul_precision_does_not_reach_a_verdict():
    seen, matmul = [], torch.backends.mkldnn.matmul
    model = toys.Wrapped(toys.cnn(), after=lambda logits: seen.append(matmul.fp32_precision) or logits)
    torch.set_float32_matmul_precision("medium")
    try:
        eb.attack(model, toys.pictures(2))
        assert (set(seen), torch.get_float32_matmul_precision()) == ({"ieee"}, "medium")
    finally:
        torch.set_float32_matmul_precision("highest")


def test_packed_weights_are_reused_only_while_the_weights_are_the_same():
    model, images = toys.cnn(), toys.pictures(2)
    eb.attack(model, images, None, "mim")
    packed = packing.packed_for(model)
    assert packing.packed_for(model) is packed
    model[2].running_var.data[:4] *= 9
    model[1].weight.data[0].neg_()
    changed = eb.attack(model, images, None, "mim").images
    assert packing.packed_for(model) is not packed
    assert torch.equal(changed, eb.attack(copy.deepcopy(model), images, None, "mim").images)
    packed = weakref.ref(packing.packed_for(model))
    del model
    gc.collect()
    assert packed() is None


@pytest.mark.parametrize("pack", [lambda first: (first, None), lambda first: {"features": first, "state": first.sum()}])
def test_gradcam_takes_the_first_output_of_a_block_that_returns_several(pack):
    plain, images = toys.cnn(), toys.pictures(2)
    block = toys.Wrapped(plain[:7], after=pack)
    rest = toys.Wrapped(plain[7:], before=lambda output: output[0 if isinstance(output, tuple) else "features"])
    maps = eb.gradcam(nn.Sequential(block, rest), images, layer="0")
    torch.testing.assert_close(maps, eb.gradcam(plain, images, layer="6"))
