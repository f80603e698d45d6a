"""Mistakes in naming a model or what it needs."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import toys
from on_disk import CNN, IMAGES

import epsball as eb


def test_a_checkpoint_may_hold_a_training_scripts_other_values(tmp_path):
    torch.save(
        {"state_dict": toys.cnn(seed=3).state_dict(), "best": np.float64(0.9), "out": tmp_path}, tmp_path / "w.pth"
    )
    assert torch.equal(eb.load(f"{CNN}={tmp_path}/w.pth")(IMAGES), toys.cnn(seed=3)(IMAGES))


@pytest.mark.parametrize(
    ("arguments", "cure"),
    [
        (["--model", "resnet5O"], "Did you mean 'resnet50'"),
        (["--model", "torchvision:resnet81"], "Did you mean"),
        (["--model", "results/trained/model"], "no model at"),
        (["--model", f"{CNN}+jpg"], "jpeg"),
        (["--model", f"{CNN}+jpeg(quality=0)"], "[1, 100]"),
        (["--model", CNN, "--classes", "nowhere.txt"], "Cannot read the list of classes"),
        (["--model", CNN, "--attack", "bsr", "--passes", "3"], "Allow more"),
    ],
)
def test_mistakes_in_names(cli, tmp_path, arguments, cure):
    toys.save(IMAGES[0], tmp_path / "0" / "a.png")
    code, _, errors = cli("attack", tmp_path, *arguments)
    assert (code, len(errors.splitlines())) == (2, 1)
    assert cure in errors


def test_a_missing_extra_names_its_install_command(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "diffusers", None)
    code, _, errors = cli("generate", "--count", 1, "--labeller", CNN, "--out", tmp_path / "out")
    assert (code, errors) == (2, "Error: generate needs diffusers: pip install 'epsball[diffusion]'\n")
    with pytest.raises(eb.EpsballError):
        cli("generate", "--count", 1, "--labeller", CNN, "--out", tmp_path / "out", "--debug")


@pytest.mark.slow
def test_no_network_takes_two_lines(tmp_path):
    toys.save(IMAGES[0], tmp_path / "a.png")
    variables = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    variables |= {"HF_HOME": str(tmp_path / "empty"), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", "epsball", "attack", tmp_path / "a.png", "--model", "resnet18.a1_in1k"]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 2)
    assert "network" in done.stderr
