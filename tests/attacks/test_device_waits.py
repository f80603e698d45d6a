"""What a GPU needs of the engine, checked without one. The tests that need CUDA skip where there is none."""

from dataclasses import replace

import pytest
import torch
import toys
from torch.utils._python_dispatch import TorchDispatchMode

import epsball as eb
from epsball.attacks import driver, problem
from epsball.attacks.attacker import Attacker
from epsball.attacks.modifiers import MODIFIERS
from epsball.attacks.searches import square
from epsball.core.threats import norm as geometry
from epsball.core.threats import parse_threat
from epsball.models.diagnostics import diagnose
from epsball.models.fast.tuning import tune

STEPPED = [f"mim+{name}" for name in MODIFIERS if name not in ("mi", "tr", "admix")]
STEPPED += ["pgd", "apgd(steps=10)", "fab", "square", "nes(pairs=2)", "cw(steps=12)", "jsma"]

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


class NoTransfers(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        copied = func is torch.ops.aten._to_copy.default and args[0].device != result.device
        assert not copied, "a step copies from the host"
        return result


def prepared(name, norm, device):
    attack, model = eb.parse_attack(name), eb.load(toys.vit().to("cpu" if device == "meta" else device))
    images, labels = toys.problem(toys.vit(), 3)
    quick = tune(diagnose(model, images, "cpu" if device == "meta" else device), "fp32")
    model.to(device)
    quick.refresh()
    quick.classifier.borrowed.device = next(model.parameters()).device
    views = tuple(replace(view, copies=min(view.copies, 2)) for view in attack.objective.views)
    attack = replace(attack, objective=replace(attack.objective, views=views))
    norm = norm if norm in attack.search.norms else attack.search.norms[0]
    attacker = Attacker(quick, attack, parse_threat(4 if norm == "l0" else 0.1, norm))
    return attack.search, attacker.problem(images.to(device), eb.Goal(labels.to(device)), torch.arange(3))


@pytest.mark.parametrize(
    ("name", "norm"), [(name, "linf") for name in STEPPED] + [(name, "l2") for name in ("pgd", "fab", "square")]
)
def test_no_step_waits_for_the_device(name, norm, monkeypatch):
    """A tensor on the meta device has no values, so any look at one raises, and so does mixing it with the host's."""
    search, task = prepared(name.replace("+mef", "+mef(samples=2)").replace("+vt", "+vt(samples=1)"), norm, "meta")
    monkeypatch.setattr(
        torch, "autocast", lambda *_, **__: torch.enable_grad() if torch.is_grad_enabled() else torch.no_grad()
    )
    with torch.no_grad():
        state = search.step(search.init(task), task, 0)
        with NoTransfers():
            assert search.step(state, task, 2 if "apgd" in name else 0).images.is_meta


@pytest.mark.parametrize("name", ["apgd", "square(steps=200)", "fab(steps=10)"])
def test_looking_only_now_and_then_finds_the_same_images(name, monkeypatch):
    model = toys.cnn().double()
    images = toys.pictures(16).double()
    expected = eb.attack(model, images, None, name, eps=0.012)
    for module in (driver, geometry, problem, square):
        monkeypatch.setattr(module, "reads_at_once", lambda values: False)
    result = eb.attack(model, images, None, name, eps=0.012)
    assert 0 < expected.success.sum() < 16
    assert torch.equal(result.success, expected.success)
    assert result.queries.sum() > expected.queries.sum()


@needs_cuda
@pytest.mark.parametrize("name", STEPPED)
def test_no_step_synchronises_on_cuda(name):
    search, task = prepared(name, "linf", "cuda")
    with torch.no_grad():
        state = search.step(search.init(task), task, 0)
        torch.cuda.set_sync_debug_mode("error")
        try:
            assert search.step(state, task, 0).images.is_cuda
        finally:
            torch.cuda.set_sync_debug_mode("default")
