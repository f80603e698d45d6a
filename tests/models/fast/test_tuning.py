"""The tuned path gives the plain model's gradients, or gives way to it."""

import copy
import gc
import weakref
from contextlib import contextmanager

import pytest
import timm
import torch
import toys
from torch import nn
from torch.utils.checkpoint import checkpoint

import epsball as eb
from epsball.models.diagnostics import diagnose
from epsball.models.fast import onednn, packing
from epsball.models.fast.tuning import tune

IMAGES, LABELS = toys.problem(toys.cnn(), 12)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("attack", ["fgsm", "fgsm+ma+sgm"])
def test_checkpointing_changes_nothing(reentrant, attack):
    class Checkpointed(toys.Wrapped):
        def forward(self, images):
            return checkpoint(self.model, images, use_reentrant=reentrant)

    model = Checkpointed(toys.resnet()).train()
    results = [eb.attack(one, IMAGES, None, attack).images for one in (model, toys.resnet())]
    assert torch.equal(*results)
    assert eb.load(model).fingerprint() == eb.load(toys.resnet()).fingerprint()
    assert all(parameter.grad is None for parameter in model.parameters())


@contextmanager
def broken(monkeypatch, part):

    class Renamed:
        def __getattr__(self, name):
            if name == part:
                raise AttributeError(name)
            return getattr(torch.ops.mkldnn, name)

    def fail(*arguments):
        raise RuntimeError("an operator has changed")

    if part == "backward":
        monkeypatch.setattr(onednn.Convolution, "backward", fail)
    else:
        monkeypatch.setattr(onednn, "_onednn", Renamed())
    yield


@pytest.mark.parametrize("part", ["backward", "_linear_pointwise", "_reorder_convolution_weight"])
def test_a_failure_of_the_tuned_path_falls_back_to_the_plain_model(monkeypatch, part):
    expected = eb.attack(toys.cnn(), IMAGES, LABELS, "fgsm", precision="fp32").images
    with broken(monkeypatch, part):
        result = eb.attack(toys.cnn(), IMAGES, LABELS, "fgsm", precision="fp32")
    assert (result.images != expected).float().mean() < 1e-3
    assert not result.warnings


def test_any_other_backward_error_is_shown():
    model = toys.Wrapped(toys.cnn(), before=lambda images: images.exp().sub_(1))
    with pytest.raises(eb.EpsballError, match=r"backward pass.*inplace"):
        eb.evaluate(model, IMAGES[:1], eps=0.5)


def slope(function, images):
    images = images.clone().requires_grad_()
    output = function(images)
    weights = torch.linspace(-1, 1, output.numel()).view(output.shape)
    return output.detach(), torch.autograd.grad((output * weights).sum(), images)[0]


ARCHITECTURES = ["resnet18", "mobilenetv2_035", "convnext_atto", "swin_tiny_patch4_window7_224", "tf_efficientnet_b0"]


@pytest.mark.parametrize("name", [*ARCHITECTURES, "deit_tiny_patch16_224", "resmlp_12_224", "gmlp_ti16_224"])
def test_the_tuned_path_computes_the_same_function(name):
    model = eb.load(toys.randomised(timm.create_model(name, num_classes=10)), mean=0.5, std=0.25)
    images = toys.pictures(1, (3, *(model.preprocessing.size or (64, 64))))
    classifier = diagnose(model, images, "cpu")
    fast_model = tune(classifier, "fp32")
    assert fast_model.mode
    assert len(classifier.anatomy.folds) == sum(isinstance(module, nn.BatchNorm2d) for module in model.modules())
    for actual, expected in zip(slope(fast_model, images), slope(model, images), strict=True):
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
