"""A model runs where its weights or images are, and a job on one device is the same job on another."""

from unittest import mock

import pytest
import second_device
import torch
import toys
from second_device import NAME
from torch import nn

import epsball as eb
from epsball.attacks.attacker import Attacker


class WithStrays(nn.Module):
    """It has tensors that `.to` does not move."""

    def __init__(self, where, device):
        super().__init__()
        self.network, gain = toys.cnn().to(device), torch.ones(10, device=device)
        self.gain, self.gains = (gain, None) if where == "attribute" else (None, [gain])

    def forward(self, images):
        return self.network(images) * (self.gains[0] if self.gain is None else self.gain)


def build(kind, device):
    network = toys.cnn().to(device)
    return {
        "module": lambda: network,
        "function": lambda: lambda images: network(images),
        "function with numpy": lambda: lambda images: network(torch.from_numpy(images.numpy()).to(device)),
        "attribute": lambda: WithStrays("attribute", device),
        "list": lambda: WithStrays("list", device),
    }[kind]()


@pytest.mark.parametrize("kind", ["module", "function", "function with numpy", "attribute", "list"])
@pytest.mark.parametrize(
    ("weights", "images", "asked"), [(NAME, "cpu", None), (NAME, NAME, None), ("cpu", NAME, None), ("cpu", "cpu", NAME)]
)
@second_device.test
def test_a_model_runs_wherever_it_can(kind, weights, images, asked):
    clean, labels = toys.problem(toys.cnn(), 4)
    result = eb.attack(build(kind, weights), clean.to(images), labels, "pgd", eps=0.2, device=asked)
    assert (result.clean_accuracy, result.robust_accuracy, result.images.device.type) == (1, 0, images)


@second_device.test
def test_a_module_on_an_accelerator_is_not_copied_elsewhere():
    seen = []
    model = toys.Wrapped(toys.cnn().to(NAME), before=lambda images: seen.append(images.device.type) or images)
    eb.transfer(toys.mixer(), [model, [model, toys.vit()]], toys.pictures(2), attacks="fgsm")
    assert set(seen) == {NAME}


@second_device.test
def test_training_happens_where_the_weights_are():
    model = toys.cnn(3).to(NAME)
    trained = eb.train(model, *toys.stripes(20), "fgsm", eps=0.5, epochs=1, batch_size=8).model
    assert next(trained.parameters()).device.type == NAME


@pytest.mark.parametrize("job", [eb.attack, eb.evaluate])
@second_device.test
def test_the_same_files_are_the_same_job_on_any_device(job, tmp_path):
    data = toys.save_arrays(tmp_path / "data.npz", toys.pictures(4), None)
    for device in ("cpu", NAME):
        job(WithStrays("attribute", "cpu"), data, eps=0.2, device=device, out=tmp_path / "out")
    with mock.patch.object(Attacker, "__call__", None):
        assert (
            job(WithStrays("attribute", "cpu"), data, eps=0.2, device=NAME, out=tmp_path / "out").robust_accuracy == 0
        )


@pytest.mark.parametrize("processes", [2, 3])
@second_device.test
def test_accelerators_get_even_shares_of_the_survivors(processes):
    """One process stands for them all, and takes each one's share in turn."""
    from epsball.runtime import distributed

    class Everyone(distributed.ProcessGroup):
        def share(self, items):
            return items

        def gather(self, value):
            return [value]

    model, sizes, call = toys.cnn(), [], Attacker.__call__
    images, labels = toys.problem(model, 24)
    labels[6:] = (labels[6:] + 1) % 10
    distributed._current.set(Everyone(0, processes))
    try:
        with mock.patch.object(Attacker, "__call__", lambda *given: sizes.append(len(given[1])) or call(*given)):
            eb.evaluate(model, images, labels, eps=0.2, device=NAME)
    finally:
        distributed._current.set(distributed.ProcessGroup())
    assert sizes == [6 // processes] * processes
