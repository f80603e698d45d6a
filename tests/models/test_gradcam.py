"""Grad-CAM."""

import pytest
import torch
import toys
from torch import nn

import epsball as eb


@pytest.mark.parametrize("pack", [lambda first: (first, None), lambda first: {"features": first, "state": first.sum()}])
def test_gradcam_takes_the_first_output_of_a_block_that_returns_several(pack):
    plain, images = toys.cnn(), toys.pictures(2)
    block = toys.Wrapped(plain[:7], after=pack)
    rest = toys.Wrapped(plain[7:], before=lambda output: output[0 if isinstance(output, tuple) else "features"])
    maps = eb.gradcam(nn.Sequential(block, rest), images, layer="0")
    torch.testing.assert_close(maps, eb.gradcam(plain, images, layer="6"))
