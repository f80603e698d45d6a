"""Defences in front of a model."""

import io

import numpy as np
import pytest
import torch
import toys
from PIL import Image
from torch.nn import functional as F

import epsball as eb


def test_defences_do_what_their_libraries_do():
    name, images = f"{toys.__file__}:cnn", F.interpolate(toys.pictures(4, (3, 4, 4)), 32, mode="bilinear")
    images = (images * 255).round() / 255
    decoded = []
    for image in images:
        eb.data.decoding.to_picture(image).save(buffer := io.BytesIO(), "jpeg", quality=60)
        decoded.append(torch.from_numpy(np.array(Image.open(buffer))).permute(2, 0, 1) / 255)
    assert (eb.load(f"{name}+JPEG(quality=60)").prepared(images) - torch.stack(decoded)).abs().max() < 3 / 255
    assert eb.load(f"{name}+bits(depth=2)").prepared(images).unique().tolist() == pytest.approx([0, 1 / 3, 2 / 3, 1])
    covered = eb.load(f"{name}+resize(smallest=0.5)").prepared(torch.ones(300, 1, 32, 32)).mean((1, 2, 3))
    assert (covered.min(), covered.max()) == pytest.approx((0.25, 1), abs=0.03)


def test_defended_models_are_targets_and_sources():
    name = f"{toys.__file__}:cnn"
    targets = [name, f"{name}+jpeg", f"{name}+bits(depth=1)+resize", f"{name}+{toys.__file__}:mixer+bits"]
    result = eb.transfer([name, targets[1]], targets, toys.pictures(40), attacks="mim", eps=0.02)
    rates = [cell["fooling_rate"] for cell in result.cells]
    assert rates[0] > rates[1]
    assert rates[5] > rates[1]  # the gradient passes straight through JPEG
    assert len({eb.load(target).fingerprint() for target in targets}) == 4


def test_a_plus_in_a_path_makes_no_ensemble(tmp_path):
    (tmp_path / "c++").mkdir()
    (tmp_path / "c++" / "a+b.py").write_text("from toys import cnn")
    assert len(eb.load(f"{tmp_path}/c++/a+b.py:cnn+{tmp_path}/c++/a+b.py:cnn+jpeg").network.members) == 2
