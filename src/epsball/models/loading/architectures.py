"""Untrained networks for 32 x 32 images, to train by name."""

import re
from functools import partial
from typing import Any

from torch import Tensor, nn

from epsball.core.preprocessing import Preprocessing
from epsball.models.model import Model
from epsball.runtime.messages import require, unknown

NAMES = ("cifar-resnet18", "cifar-wrn-28-10", "cifar-cnn", "cifar-mixer", "cifar-resmlp", "cifar-vit", "cifar-maxvit-1")
_CLASSES = 10
_WIDE = re.compile(r"cifar-wrn-(\d{2})-([1-9]\d?)")
_MAXVIT = re.compile(r"cifar-maxvit-([1-9])")


def check_name(name: str) -> None:
    """A wide ResNet may have any depth and width, as in cifar-wrn-16-4, and a MaxViT any width."""
    if wide := _WIDE.fullmatch(name):
        require(int(wide[1]) % 6 == 4 and int(wide[1]) > 4, "A wide ResNet's depth is 10, 16, 22, 28, 34, ...")
    elif name not in NAMES and not _MAXVIT.fullmatch(name):
        raise unknown("model", name, NAMES)


def by_name(name: str) -> Model:
    if wide := _WIDE.fullmatch(name):
        network = _wide_resnet(int(wide[1]), int(wide[2]))
    elif maxvit := _MAXVIT.fullmatch(name):
        network = _maxvit(int(maxvit[1]))
    else:
        network = {"cifar-resnet18": _resnet18, "cifar-cnn": _cnn}.get(name, partial(_of_patches, name))()
    return Model(network, name, Preprocessing((32, 32), 3), mean=0.5, std=0.25)


def _of_patches(name: str) -> nn.Module:
    from timm.models.mlp_mixer import Affine, MlpMixer, ResBlock
    from timm.models.vision_transformer import VisionTransformer

    shape: dict[str, Any] = {"num_classes": _CLASSES, "img_size": 32, "patch_size": 4}
    if name == "cifar-vit":
        return VisionTransformer(**shape, embed_dim=96, depth=4, num_heads=3, mlp_ratio=2, global_pool="avg")
    if name == "cifar-resmlp":
        block: Any = partial(ResBlock, init_values=0.1)
        return MlpMixer(**shape, num_blocks=4, embed_dim=96, mlp_ratio=2, block_layer=block, norm_layer=Affine)
    return MlpMixer(**shape, num_blocks=8, embed_dim=96, mlp_ratio=(1, 2))


def _maxvit(widening: int) -> nn.Module:
    """The first two stages of MaxViT (Tu et al., 2022), with windows and grids of 4 x 4."""
    from timm.models.maxxvit import MaxxVit, MaxxVitCfg, MaxxVitTransformerCfg

    width = 32 * widening
    attention = MaxxVitTransformerCfg(window_size=(4, 4), grid_size=(4, 4))
    config = MaxxVitCfg((width, 2 * width), (2, 2), ("M", "M"), stem_width=width, transformer_cfg=attention)
    return MaxxVit(config, img_size=32, num_classes=_CLASSES)


def _cnn() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, width, pools in ((3, 32, True), (32, 64, False), (64, 64, True), (64, 128, True), (128, 128, False)):
        layers += [nn.Conv2d(inputs, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU()]
        layers += [nn.MaxPool2d(2)] if pools else []
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, _CLASSES))


def _resnet18() -> nn.Module:
    import torchvision

    network: nn.Module = torchvision.models.resnet18(num_classes=_CLASSES)
    network.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
    network.maxpool = nn.Identity()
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
