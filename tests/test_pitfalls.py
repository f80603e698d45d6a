"""Faults that give a wrong number with no error in other tools."""

import copy
import gc
import threading
from types import SimpleNamespace

import pytest
import torch
import toys
from torch import nn

import epsball as eb


@pytest.mark.parametrize(("low", "high", "cure"), [(-2.1, 2.6, "mean and std"), (0, 255, "Divide by 255")])
def test_images_outside_the_range_are_refused(low, high, cure):
    images = torch.linspace(low, high, 768).view(1, 3, 16, 16)
    with pytest.raises(eb.EpsballError, match=f"{low} to {high}.*{cure}"):
        eb.attack(toys.cnn(), images)


def test_rounding_error_and_uint8_are_accepted():
    model = toys.cnn()
    images, labels = toys.problem(model)
    expected = eb.attack(model, images, labels).images
    assert torch.equal(eb.attack(model, (images * 255).round().byte().numpy(), labels.tolist()).images, expected)
    assert torch.equal(eb.attack(model, images.masked_fill(images == 0, -3e-8), labels).images, expected)


@pytest.mark.parametrize("name", ["fgsm", "bim", "pgd", "mim"])
@pytest.mark.parametrize("steps", [None, 1, 100])
def test_the_default_step_reaches_the_edge(name, steps):
    model = toys.linear(2)
    images = toys.pictures(2, (3, 8, 8)) / 2 + 0.25
    change = eb.attack(model, images, toys.answers(model, images), name, eps="32/255", steps=steps).images - images
    torch.testing.assert_close(change.abs(), torch.full_like(change, 32 / 255))


def test_steps_too_short_for_the_budget_are_pointed_out():
    with pytest.warns(eb.EpsballWarning, match="less than eps"):
        eb.attack(toys.cnn(), toys.pictures(2), eps="32/255", step_size="2/255", steps=10)


def snapshot(model):
    modules = list(model.modules())
    return (
        [(module.training, len(module._forward_hooks), len(module._forward_pre_hooks)) for module in modules],
        [(p.requires_grad, p.grad, p.dtype, p.stride()) for p in model.parameters()],
        [tensor.tolist() for tensor in model.state_dict().values()],
        torch.get_rng_state().tolist(),
        torch.is_grad_enabled(),
    )


@pytest.mark.parametrize("fails", [False, True])
def test_the_model_and_the_global_state_are_left_alone(fails):
    calls = []

    def maybe_fail(logits):
        calls.append(torch.rand(1))
        if fails and len(calls) > 25:
            raise KeyboardInterrupt
        return logits

    model = toys.Wrapped(nn.Sequential(nn.BatchNorm2d(3), nn.BatchNorm2d(3), toys.mixer()), after=maybe_fail).train()
    model.model[0].eval().requires_grad_(False)
    images, before = toys.pictures(4), snapshot(model)
    if fails:
        with pytest.raises(KeyboardInterrupt):
            eb.attack(model, images, None, "pgd+se+ma", steps=30)
    else:
        eb.attack(model, images, None, "pgd+se+ma")
        eb.gradcam(model, images)
    assert snapshot(model) == before


def test_changed_weights_are_seen_by_the_next_attack():
    model = eb.load(toys.cnn())
    images, labels = toys.problem(model)
    first = eb.attack(model, images, labels).images
    toys.randomised(model, seed=5)
    second = eb.attack(model, images, labels).images
    assert torch.equal(second, eb.attack(toys.cnn(seed=5), images, labels).images)
    assert not torch.equal(second, first)


def test_a_zero_gradient_is_finite_and_reported():
    model = toys.Wrapped(toys.cnn(), before=lambda images: (images - 0.2).relu())
    images = toys.pictures(3)
    images[1] = 0
    result = eb.attack(model, images, None, "mim")
    assert torch.equal(result.images[1], images[1])
    assert not torch.equal(result.images[0], images[0])
    assert any("stayed zero for 1 images" in text for text in result.warnings)


def test_momentum_recovers_from_a_zero_gradient():
    steps = []

    class BlindAtFirst(eb.View):
        def __call__(self, images, rng):
            steps.append(1)
            return images * (len(steps) > 1)

    model = toys.cnn()
    images, labels = toys.problem(model)
    late = eb.attack(model, images, labels, eb.parse_attack("mim") + BlindAtFirst(), steps=6, step_size=0.01)
    assert torch.equal(late.images, eb.attack(model, images, labels, "mim", steps=5, step_size=0.01).images)
    assert not late.warnings


@pytest.mark.parametrize(
    "pack",
    [lambda z: (z, z * 0), lambda z: [z], lambda z: {"extra": 1, "logits": z}, lambda z: SimpleNamespace(logits=z)],
)
def test_logits_may_come_in_any_container(pack):
    images, labels = toys.problem(toys.cnn())
    packed = eb.attack(toys.Wrapped(toys.cnn(), after=pack), images, labels)
    assert torch.equal(packed.images, eb.attack(toys.cnn(), images, labels).images)


def test_error_rate_and_fooling_rate_are_told_apart():
    # Class 1 wins where the image's mean is above a half. Four images lie within reach of that.
    model = nn.Sequential(nn.Flatten(), nn.Linear(4, 1))
    model.load_state_dict({"1.weight": torch.full((1, 4), 10.0), "1.bias": torch.tensor([-20.0])})
    images = torch.tensor([0.9] * 4 + [0.55] * 4 + [0.1] * 2).view(10, 1, 1, 1).expand(10, 1, 2, 2)
    result = eb.attack(model, images, torch.ones(10), eps=0.1)
    assert (result.clean_accuracy, result.error_rate, result.fooling_rate) == (0.8, 0.6, 0.5)
    assert result.robust_accuracy == 0.4


def test_a_wrong_answer_that_is_not_the_target_is_a_failure():
    model = toys.Wrapped(toys.cnn(), after=lambda logits: logits + 40 * (torch.arange(10) == 5))
    result = eb.attack(model, toys.pictures(2), [0, 0], targets=3)
    assert result.rows.prediction.tolist() == [5, 5]
    assert not result.success.any()


def test_least_likely_aims_at_the_lowest_logit():
    model = toys.cnn()
    images, labels = toys.problem(model)
    result = eb.attack(model, images, labels, "bim", eps=0.3, steps=20, targets="least-likely")
    assert torch.equal(toys.answers(model, result.images), model(images).argmin(1))


@pytest.mark.parametrize("label", [-1, 10])
def test_a_label_out_of_range_names_the_image(label):
    with pytest.raises(eb.EpsballError, match=f"Image '2' has the label {label}"):
        eb.attack(toys.cnn(), toys.pictures(3), [0, 0, label])


def test_tensors_near_chance_warn_and_go_on():
    images, labels = toys.problem(toys.cnn(), 20)
    with pytest.warns(eb.EpsballWarning, match="near chance"):
        assert eb.attack(toys.cnn(), images, (labels + 1) % 10).clean_accuracy == 0


@pytest.mark.parametrize("call", [lambda m, x: eb.attack(m, x, None, "mim+se+ma", steps=1), eb.gradcam])
def test_memory_stays_flat_over_many_calls(call):
    def live_tensors():
        gc.collect()
        return sum(type(item) is torch.Tensor for item in gc.get_objects())

    model, images = toys.mixer(), toys.pictures(1)
    call(model, images)
    before = live_tensors()
    for _ in range(30):
        call(model, images)
    assert live_tensors() <= before


def awkward_models():
    locked = toys.cnn()
    locked.lock = threading.Lock()
    inner = toys.cnn()
    computed = toys.cnn()
    nn.utils.parametrizations.weight_norm(computed[1])
    return {
        "cannot be copied": locked,
        "closure": lambda images: inner(images),
        "computed weights": computed,
        **({"scripted": torch.jit.trace(toys.cnn(), toys.pictures(2))} if hasattr(torch.jit, "trace") else {}),
        "normalises in place": toys.Wrapped(toys.cnn()[1:], before=lambda images: images.sub_(0.5).mul_(4)),
        "squeezes": toys.Wrapped(toys.cnn(), after=torch.squeeze),
        "flattens with view": toys.Wrapped(toys.cnn()[-1], before=lambda x: inner[:-2](x).view(len(x), -1)),
        "data parallel": nn.DataParallel(toys.cnn()),
    }


@pytest.mark.parametrize("kind", list(awkward_models()))
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_awkward_models_get_the_same_attack(kind):
    images, labels = toys.problem(toys.cnn(), 5)
    options = {"attack": "fgsm", "precision": "fp32", "batch_size": 4, "device": "cpu"}
    expected = eb.attack(toys.cnn(), images, labels, **options).images
    result = eb.attack(awkward_models()[kind], images, labels, **options)
    assert ((result.images - expected).abs() > 1e-6).float().mean() < 1e-3
    assert not result.warnings


def test_a_half_precision_model_is_judged_in_fp32():
    half = toys.cnn().bfloat16()
    images, labels = toys.problem(copy.deepcopy(half).float())
    result = eb.attack(half, images, labels)
    assert torch.equal(result.images, eb.attack(copy.deepcopy(half).float(), images, labels).images)
    assert next(half.parameters()).dtype == torch.bfloat16
