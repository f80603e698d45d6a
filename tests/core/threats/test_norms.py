import pytest
import torch
import toys
from scipy.optimize import brentq

from epsball.core.threats import L1, THREATS, Pixels

CLEAN = toys.pictures(4, (3, 6, 6))
FAR = CLEAN + torch.randn(CLEAN.shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("norm", THREATS)
def test_each_image_is_projected_to_its_own_radius(norm):
    ball = THREATS[norm](1)
    radii = torch.tensor([0, 0.1, 0.3, 0.5]) * (10 if ball.is_count else 1)
    images = ball.project_to(FAR, CLEAN, radii)
    assert 0 <= images.min() <= images.max() <= 1
    assert torch.allclose(ball.distance(images, CLEAN), radii, atol=1e-5)
    assert torch.allclose(ball.project_to(images, CLEAN, 2 * radii), images, atol=1e-6)


def test_the_l1_projection_is_the_nearest_point_of_the_ball_and_the_range():
    def shrunk(amount):
        change = FAR[:1] - CLEAN[:1]
        return (CLEAN[:1] + (change.abs() - amount).relu() * change.sign()).clamp(0, 1)

    exact = shrunk(brentq(lambda amount: float((shrunk(amount) - CLEAN[:1]).abs().sum()) - 9, 0, 10))
    assert torch.allclose(L1(9).project(FAR[:1], CLEAN[:1]), exact, atol=2e-3)


def test_a_pixel_counts_once_for_all_its_channels():
    images = CLEAN.clone()
    images[:, :, 0, 0] += 0.5
    images[:, 1, 2, 3] += 0.1
    assert Pixels(1).distance(images, CLEAN).tolist() == [2] * 4
    assert (Pixels(1).shorten(images - CLEAN) != 0).flatten(1).sum(1).tolist() == [3] * 4


@pytest.mark.parametrize("norm", ["linf", "l2", "l1"])
def test_the_proximal_point_beats_its_neighbours(norm):
    ball, change, strength = THREATS[norm](1), (FAR - CLEAN).double(), torch.tensor([0.1, 0.3, 0.6, 1.0]).double()

    def cost(point):
        return (point - change).square().flatten(1).sum(1) / 2 + strength * ball.length(point)

    best = ball.proximal(change, strength)
    rivals = [change, 0 * change, 0.98 * best, 1.02 * best, *(ball.proximal(change, k * strength) for k in (0.8, 1.2))]
    assert all((cost(best) <= cost(rival) + 1e-6).all() for rival in rivals)
