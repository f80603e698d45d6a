"""Views, against the papers' words."""

import pytest
import torch
import toys

import epsball as eb
from epsball import parts
from epsball.attacks.modifiers import MODIFIERS

VIEWS = [name for name, part in MODIFIERS.items() if isinstance(part, eb.View)]


@pytest.mark.parametrize("name", VIEWS)
@pytest.mark.parametrize("shape", [(1, 28, 44), (3, 5, 3)])
def test_every_view_keeps_any_shape(name, shape):
    model = toys.cnn(channels=shape[0])
    images, labels = toys.problem(model, 2, shape)
    result = eb.attack(model, images, labels, f"mim+{name}(copies=2)", steps=2)
    assert result.images.shape == images.shape
    assert result.queries.tolist() == [4, 4]
    assert (result.images != images).any()


def test_block_shuffle_moves_every_pixel_once():
    images = torch.arange(24 * 36.0).double().view(1, 1, 24, 36).expand(50, 1, -1, -1)
    seen = parts.BlockShuffle(degrees=0)(images, toys.a_pass(images))
    torch.testing.assert_close(seen.flatten(1).sort().values, images.flatten(1))
    assert len({tuple(row) for row in seen.round().flatten(1).tolist()}) == 50


def test_sia_keeps_each_block_in_its_place():
    images = toys.pictures(400, (1, 12, 12)).double() + 1
    seen = parts.StructureInvariance(blocks=1)(images, toys.a_pass(images))

    def share(expected):
        return float(((seen - expected).abs().amax((1, 2, 3)) < 1e-9).float().mean())

    assert [share(images.flip(axes)) for axes in ([2], [3], [2, 3])] == pytest.approx([0.1] * 3, abs=0.05)
    assert share(images) < 0.05


def test_admix_takes_another_class_and_patchout_hides_the_perturbation():
    images, labels = torch.zeros(200, 1, 28, 28), torch.arange(200) % 3
    others = (torch.arange(3.0).view(3, 1, 1, 1).expand(3, 1, 28, 28), torch.arange(3))
    mixed = parts.Admix(portion=1, others=others)(images, toys.a_pass(images, labels))[:, 0, 0, 0]
    assert {(int(own), int(other)) for own, other in zip(labels, mixed, strict=True)} == {
        (own, other) for own in range(3) for other in range(3) if own != other
    }
    shown = parts.PatchOut()(images + 1, toys.a_pass(images))
    assert shown.sum((1, 2, 3)).tolist() == [130 * 4] * 200
