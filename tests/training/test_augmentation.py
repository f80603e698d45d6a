"""Mirrors and shifts."""

import torch
import toys
from torch.nn import functional as F

import epsball as eb
from epsball.training.batches import augmented, mirrored


def test_augmentation_mirrors_and_shifts():
    images, rng = toys.pictures(1).expand(400, -1, -1, -1), eb.Rng.seeded(0, torch.arange(400))
    flips = mirrored(torch.arange(400), seed=0, epoch=0)
    assert torch.equal(mirrored(torch.arange(400), seed=0, epoch=1), 1 - flips)
    flipped = augmented(images, "flip", flips, rng)
    assert 160 < (flipped == images.flip(3)).flatten(1).all(1).sum() < 240
    padded = F.pad(torch.cat([images[:1], images[:1].flip(3)]), (2, 2, 2, 2), "reflect")
    crops = torch.cat([padded[..., top : top + 16, left : left + 16] for top in range(5) for left in range(5)])
    assert torch.equal(augmented(images, "crop", flips, rng).unique(dim=0), crops.unique(dim=0))
