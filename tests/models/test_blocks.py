"""Edits reach the places in a model's blocks."""

from dataclasses import dataclass

import pytest
import torch
import toys
from torch import nn

import epsball as eb

IMAGES, LABELS = toys.problem(toys.cnn(), 12)


@pytest.mark.parametrize("build", [toys.resnet, toys.vit, lambda: eb.load(toys.Homemade(), blocks="body")])
@pytest.mark.parametrize("where", ["inputs", "branches", "results"])
def test_an_edit_runs_at_every_place_in_a_block(build, where):
    @dataclass(frozen=True)
    class Halve(eb.Edit):
        def applied(self, fast_model, at):
            return fast_model.blocks.editing(where, lambda values, site: values / 2)

    model = build()
    plain, edited = (eb.attack(model, IMAGES, None, one).images for one in ("fgsm", eb.parse_attack("fgsm") + Halve()))
    assert not torch.equal(plain, edited)


def test_an_edit_of_blocks_that_never_run_is_an_error():
    model = toys.Homemade()
    model.spare = nn.Sequential(nn.Linear(2, 2))
    with pytest.raises(eb.EpsballError, match="never reaches"):
        eb.attack(eb.load(model, blocks="spare"), IMAGES, None, "fgsm+ma")
