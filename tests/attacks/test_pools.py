"""An attack on a pool of images: its draws, its limits and its memory."""

from dataclasses import dataclass

import pytest
import torch
import toys

import epsball as eb
from epsball import parts

IMAGES, LABELS = toys.problem(toys.cnn(), 12)


def test_different_images_get_different_draws():
    def start(images):
        return eb.attack(toys.cnn(), images, None, "pgd", steps=1, step_size=1e-9).images - images

    first, second = (IMAGES / 2 + 0.25).split(6)
    assert torch.equal(start(first), start(first))
    assert torch.corrcoef(torch.stack([start(first).flatten(), start(second).flatten()]))[0, 1].abs() < 0.1
    twins = start(first[:1].expand(2, -1, -1, -1))
    assert not torch.allclose(twins[0], twins[1])


def test_a_row_of_auto_says_what_ran():
    cells = eb.transfer([[toys.cnn(), toys.mixer()], toys.vit()], toys.cnn(), IMAGES[:2], passes=10).cells
    assert [cell["attack"] for cell in cells] == ["auto (ran as mim)", "auto"]


@pytest.mark.parametrize(
    "options",
    [
        {"attack": "pgd", "norm": "l2", "eps": 1e20},
        {"attack": "pgd", "norm": "l2", "eps": 1, "step_size": 1e30},
        {"attack": "bim+mi(decay=10000000)", "norm": "l2", "eps": 1},
    ],
)
def test_sizes_that_would_overflow_are_refused(options):
    with pytest.raises(eb.EpsballError):
        eb.attack(toys.cnn(), IMAGES, LABELS, **options)


@pytest.mark.parametrize("attack", ["pgd", "apgd", "square(steps=50)"])
def test_the_largest_l2_budget_fools_everything(attack):
    assert eb.attack(toys.cnn(), IMAGES, LABELS, attack, norm="l2", eps=1e4).fooling_rate == 1


@pytest.mark.parametrize("fails_in", ["state", "model"])
def test_the_pool_shrinks_when_its_state_does_not_fit(fails_in):
    held = [0]

    @dataclass(frozen=True)
    class Hungry(parts.Apgd):
        def init(self, problem):
            held[0] = len(problem.clean)
            if fails_in == "state" and held[0] > 4:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return super().init(problem)

    def beside_the_state(images):
        if held[0] > 4:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return images

    model, images = toys.cnn().double(), IMAGES.double()
    result = eb.attack(toys.Wrapped(model, beside_the_state), images, LABELS, eb.Attack(Hungry(5)), batch_size=1)
    torch.testing.assert_close(result.images, eb.attack(model, images, LABELS, "apgd(steps=5)").images)
