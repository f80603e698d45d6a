"""Untrained networks for 32 x 32 images, to train by name."""

import re

from torch import Tensor, nn

from epsball.framing import Framing
from epsball.messages import require, unknown
from epsball.models.model import Model

NAMES = ("cifar-resnet18", "cifar-wrn-28-10", "cifar-mixer")
_CLASSES = 10


def by_name(name: str) -> Model:
    """A wide ResNet may have any depth and width, as in cifar-wrn-16-4."""
    if wide := re.fullmatch(r"cifar-wrn-(\d{2})-([1-9]\d?)", name):
        require(int(wide[1]) % 6 == 4 and int(wide[1]) > 4, "A wide ResNet's depth is 10, 16, 22, 28, 34, ...")
        network = _wide_resnet(int(wide[1]), int(wide[2]))
    elif name == "cifar-resnet18":
        network = _resnet18()
    elif name == "cifar-mixer":
        from timm.models.mlp_mixer import MlpMixer

        network = MlpMixer(num_classes=_CLASSES, img_size=32, patch_size=4, num_blocks=8, embed_dim=128)
    else:
        raise unknown("model", name, NAMES)
    return Model(network, name, Framing((32, 32), 3), mean=0.5, std=0.25)


def _resnet18() -> nn.Module:
    import torchvision

    network: nn.Module = torchvision.models.resnet18(num_classes=_CLASSES)
    network.conv1, network.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
    return network


class _WideBlock(nn.Module):
    """Pre-activation, with the SiLU that Gowal et al. (2020) found better for adversarial training."""

    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.activate = nn.Sequential(nn.BatchNorm2d(inputs), nn.SiLU())
        self.residual = nn.Sequential(
            nn.Conv2d(inputs, width, 3, stride, 1, bias=False),
            nn.BatchNorm2d(width),
            nn.SiLU(),
            nn.Conv2d(width, width, 3, 1, 1, bias=False),
        )
        self.shortcut = nn.Conv2d(inputs, width, 1, stride, bias=False) if (inputs, stride) != (width, 1) else None

    def forward(self, features: Tensor) -> Tensor:
        activated = self.activate(features)
        result: Tensor = self.residual(activated) + (features if self.shortcut is None else self.shortcut(activated))
        return result


def _wide_resnet(depth: int, widening: int) -> nn.Module:
    layers: list[nn.Module] = [nn.Conv2d(3, inputs := 16, 3, padding=1, bias=False)]
    for stage in range(3):
        for block in range((depth - 4) // 6):
            width = 16 * 2**stage * widening
            layers.append(_WideBlock(inputs, width, 2 if stage and not block else 1))
            inputs = width
    top = (nn.BatchNorm2d(inputs), nn.SiLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, _CLASSES))
    return nn.Sequential(*layers, *top)
