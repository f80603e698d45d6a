"""Edits of the backward pass, against torchattack."""

import pytest
import torch
import torchattack
import torchvision
import toys
from attack_helpers import differing, ours, peer


def bottlenecks():
    torch.manual_seed(0)
    return torchvision.models.ResNet(torchvision.models.resnet.Bottleneck, [2, 2, 2, 2], 10, width_per_group=4).eval()


@pytest.mark.parametrize(
    ("attack", "kind", "options"),
    [("sgm", torchattack.SGM, {}), ("bpa(start=0.63)", torchattack.BPA, {})],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_backward_edits_equal_torchattack(attack, kind, options):
    model = bottlenecks()
    images, labels = toys.problem(model, 2, (3, 32, 32))
    expected = peer(kind, model, images, labels, steps=1, hook_cfg="resnet50", **options)
    # The peer's soft pooling gives the padding a share, which shows at the top and left edges.
    assert differing(ours(model, images, labels, attack, 1)[..., 6:, 6:], expected[..., 6:, 6:]) < 2e-3
    assert differing(ours(model, images, labels, "mim", 1), expected) > 0.05
