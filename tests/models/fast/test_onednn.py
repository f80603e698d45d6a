"""The frozen kernels."""

import itertools

import pytest
import torch
import toys
from torch.nn import functional as F

from epsball.models.fast import onednn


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
        actual = slope(onednn.Convolution(weight, bias, *layout), images)
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
