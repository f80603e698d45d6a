"""Weights load however a training script saved them, and otherwise the error says why."""

import argparse
import copy
import io
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
import toys
from torch import nn

import epsball as eb

RIGHT, OTHER = toys.cnn(seed=4).state_dict(), toys.cnn(seed=5).state_dict()
MEAN, STD = torch.tensor([0.4, 0.5, 0.6]).view(3, 1, 1), torch.tensor([0.2, 0.3, 0.4]).view(3, 1, 1)


def under(prefix, state=RIGHT):
    return {prefix + name: value for name, value in state.items()}


def loaded(tmp_path, saved, **options):
    torch.save(saved, tmp_path / "saved.pt", **options)
    return eb.load(toys.cnn(), weights=tmp_path / "saved.pt")


SAVED = {
    "lightning": {"state_dict": under("model.") | {"criterion.weight": torch.ones(10)}, "hyper_parameters": {}},
    "compiled inside": {"state_dict": under("module.net._orig_mod.")},
    "an average beside them": {"state_dict": under("ema.", OTHER) | under("model.")},
    "an average under another key": {"G_ema": OTHER, "G": RIGHT, "opt": {"state": {0: RIGHT}}, "best": torch.ones(1)},
    "an averaged model": under("module.") | {"n_averaged": torch.tensor(3)},
    "numpy beside them": {"model": RIGHT, "history": np.arange(3.0), "random": np.random.get_state(), "a": np.True_},
    "options beside them": {"net": RIGHT, "args": argparse.Namespace(data=Path("data"), lr=np.float32(0.1))},
    "numpy weights": {name: value.numpy() for name, value in RIGHT.items()},
}


def torch_reads_its_old_format_safely():
    torch.save({}, file := io.BytesIO(), _use_new_zipfile_serialization=False)
    file.seek(0)
    try:
        return torch.load(file, weights_only=True) == {}
    except pickle.UnpicklingError:
        return False


@pytest.mark.skipif(torch_reads_its_old_format_safely(), reason="torch reads the old format")
def test_an_old_format_that_torch_refuses_is_named(tmp_path):
    with pytest.raises(eb.EpsballError, match=r"before 1\.6, which this version"):
        loaded(tmp_path, SAVED["lightning"], _use_new_zipfile_serialization=False)


@pytest.mark.parametrize("zipped", [True, False] if torch_reads_its_old_format_safely() else [True])
@pytest.mark.parametrize("kind", SAVED)
def test_weights_are_found_wherever_they_were_put(tmp_path, kind, zipped):
    model, images = loaded(tmp_path, SAVED[kind], _use_new_zipfile_serialization=zipped), toys.pictures(2)
    assert torch.equal(model(images), toys.cnn(seed=4)(images))


def madry():
    normaliser = {"normalizer.new_mean": MEAN, "normalizer.new_std": STD}
    attacker = {"attacker.normalize.new_mean": MEAN, "attacker.normalize.new_std": STD, **under("attacker.model.")}
    return {"model": under("module.", normaliser | under("model.") | attacker), "epoch": 3}


@pytest.mark.parametrize(
    "saved",
    [
        madry(),
        {"normalize.mean": MEAN[None], "normalize.std": STD[None], **under("model.")},
        {"mu": MEAN * 255, "sigma": STD * 255, **RIGHT},
    ],
    ids=["MadryLab", "RobustBench", "for 8-bit pixels"],
)
def test_a_stored_normaliser_is_applied(tmp_path, saved):
    images = toys.pictures(2)
    torch.testing.assert_close(loaded(tmp_path, saved)(images), toys.cnn(seed=4)((images - MEAN) / STD))


class Options:
    pass


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (under("backbone.") | {"head.weight": torch.ones(2, 10)}, "no place for 'head.weight'"),
        (under("teacher.") | under("student.", OTHER), "different networks.*student"),
        ({"encoder.stem.weight": torch.ones(1)}, r"own keys are 'encoder\.stem\.weight'"),
        ({"epoch": 3, "accuracy": 0.9}, "keys are 'epoch', 'accuracy'"),
        ({"model": RIGHT, "options": Options()}, r"pickled objects \('.*Options'\)"),
    ],
)
def test_what_cannot_be_loaded_is_explained(tmp_path, saved, cause):
    with pytest.raises(eb.EpsballError, match=cause):
        loaded(tmp_path, saved)


def test_torchvisions_former_names_are_understood(tmp_path):
    network = torchvision.models.DenseNet(2, (1, 1), 4, num_classes=3)
    former = {re.sub(r"(layer\d\.\w+)(\d)\.", r"\1.\2.", name): value for name, value in network.state_dict().items()}
    torch.save(former, tmp_path / "former.pt")
    model = eb.load(toys.randomised(copy.deepcopy(network)), weights=tmp_path / "former.pt")
    assert model.fingerprint() == eb.load(network).fingerprint()


def test_fingerprints_are_those_that_stored_files_refer_to():
    network = nn.BatchNorm1d(2)
    assert eb.load(network, mean=0.5, std=0.25, size=8).fingerprint() == "ac20309a00a03aa7"


@pytest.mark.filterwarnings("ignore:.*(deprecated|quantiz)")
def test_fingerprints_tell_quantised_weights_apart():
    packed = [torch.ao.quantization.quantize_dynamic(toys.randomised(toys.linear(3), seed)) for seed in (0, 1)]
    assert eb.load(packed[0]).fingerprint() != eb.load(packed[1]).fingerprint()
    held = [nn.Identity(), nn.Identity()]
    for value, module in enumerate(held):
        module.register_buffer("table", torch.quantize_per_tensor(torch.ones(2) * value, 0.1, 0, torch.qint8))
        module.register_buffer("scale", torch.ones(2, 2)[0, ::2])
        module.register_buffer("count", torch.tensor(3))
    assert eb.load(held[0]).fingerprint() != eb.load(held[1]).fingerprint()
