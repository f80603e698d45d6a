"""Small seeded models and images. The command-line tests load this file as a user's own."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch
from PIL import Image
from timm.models import mlp_mixer
from timm.models.resnet import BasicBlock, ResNet
from timm.models.swin_transformer import SwinTransformer
from timm.models.vision_transformer import VisionTransformer
from torch import nn

import epsball as eb
from epsball.attacks.objective import Memory
from epsball.evaluation.robustness import probe, suites


def randomised(model, seed=0):
    """Fresh Mixers and ViTs have all-zero heads, and with no gradient any test would pass."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if not tensor.is_floating_point():
                continue
            noise = torch.randn(tensor.shape, generator=generator)
            if tensor.squeeze().ndim > 1:
                tensor.copy_(noise * (2 / tensor[0].numel()) ** 0.5)
            elif name.endswith(("weight", "running_var", "alpha", "ls1", "ls2")):
                tensor.copy_(1 + 0.1 * noise)
            else:
                tensor.copy_(0.05 * noise)
    return model.eval()


class Centre(nn.Module):
    def forward(self, images):
        return (images - 0.5) * 4


def cnn(classes=10, channels=3, seed=0):
    layers = [nn.Conv2d(channels, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 16, 3, 2, 1)]
    layers += [nn.BatchNorm2d(16), nn.ReLU(), nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(256, classes)]
    return randomised(nn.Sequential(Centre(), *layers), seed)


def mixer(**options):
    network = mlp_mixer.MlpMixer(num_classes=10, img_size=16, patch_size=4, num_blocks=3, embed_dim=24, **options)
    return randomised(nn.Sequential(Centre(), network))


def resmlp():
    return mixer(block_layer=mlp_mixer.ResBlock, norm_layer=mlp_mixer.Affine, mlp_ratio=2)


def gmlp():
    return mixer(block_layer=mlp_mixer.SpatialGatingBlock, mlp_layer=mlp_mixer.GatedMlp, mlp_ratio=2)


def vit(kind=VisionTransformer):
    return randomised(nn.Sequential(Centre(), kind(16, 4, num_classes=10, embed_dim=24, depth=3, num_heads=2)))


def resnet():
    network = ResNet(BasicBlock, (2, 1, 1, 2), num_classes=10, channels=(8, 8, 16, 16), zero_init_last=False)
    return randomised(nn.Sequential(Centre(), network))


def swin():
    sizes = {"embed_dim": 16, "depths": (2, 2), "num_heads": (2, 2), "window_size": 4}
    return randomised(nn.Sequential(Centre(), SwinTransformer(16, 2, num_classes=10, **sizes)))


class Homemade(nn.Module):
    """A residual network of no known family."""

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 1)

        def forward(self, features):
            return features + self.second(self.first(features).relu())

    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, 8, 4, 4), nn.Linear(8, 10)
        self.body = nn.Sequential(*(self.Block() for _ in range(3)))

    def forward(self, images):
        return self.head(self.body(self.stem(4 * images - 2)).mean((2, 3)))


def a_pass(images, labels=None, rng=None, clean=None):
    goal = eb.Goal(torch.zeros(len(images), dtype=torch.long) if labels is None else labels)
    rng = rng or eb.Rng.seeded(0, torch.arange(len(images)))
    return eb.Pass(rng, images if clean is None else clean, goal, 0.1, Memory.empty(images), goal.labels * 0, rng, 0.0)


def linear(classes, shape=(3, 8, 8)):
    return randomised(nn.Sequential(Centre(), nn.Flatten(), nn.Linear(torch.Size(shape).numel(), classes)))


class Wrapped(nn.Module):
    """A model with a function before and after it."""

    def __init__(self, model, before=lambda images: images, after=lambda logits: logits):
        super().__init__()
        self.model, self.before, self.after = model, before, after

    def forward(self, images):
        return self.after(self.model(self.before(images)))


def pictures(count, shape=(3, 16, 16), seed=1):
    """Noise at whole 8-bit levels."""
    return torch.randint(256, (count, *shape), generator=torch.Generator().manual_seed(seed)) / 255


def answers(model, images):
    with torch.no_grad():
        return model(images).argmax(1)


def problem(model, count=8, shape=(3, 16, 16)):
    """Images, and labels that the model gets right."""
    images = pictures(count, shape)
    return images, answers(model, images)


def save(image, path, kind="png"):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((image * 255).round().byte().permute(1, 2, 0).numpy()).save(path, kind)


@contextmanager
def short_suites(square_steps=200):
    """The suites' attacks that take thousands of passes, cut short."""
    short = {"square": f"square(steps={square_steps})", "nes": "nes(steps=10)", "fab": "fab(steps=5)"}

    def parse(name):
        return eb.parse_attack(short.get(name.lower(), name))

    with mock.patch.object(suites, "parse_attack", parse), mock.patch.object(probe, "parse_attack", parse):
        yield


def untrained():
    layers = [nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3, 2, 1), nn.ReLU()]
    return nn.Sequential(Centre(), *layers, nn.Dropout(0.1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 3))


def stripes(count, seed=1, contrast=0.4):
    """Three classes that can be learnt, and that a mirror does not change: rows, columns, and neither."""
    labels, wave = torch.arange(count) % 3, torch.arange(16) % 2 - 0.5
    patterns = torch.stack([wave[:, None].expand(16, 16), wave.expand(16, 16), torch.zeros(16, 16)])
    return 0.4 + pictures(count, seed=seed) / 5 + contrast * patterns[labels, None], labels


def plain():
    return linear(10, (3, 4, 4)).insert(0, nn.AdaptiveAvgPool2d(4))


def exact_mixer():
    return mixer().double()


def save_arrays(path, images, labels):
    path.parent.mkdir(exist_ok=True)
    np.savez(path, images=(images * 255).round().byte(), **({} if labels is None else {"labels": labels}))
    return path


def save_stripes(path, count):
    return save_arrays(path, *stripes(count))


def unet():
    import diffusers

    blocks = {"down_block_types": ["DownBlock2D", "AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D", "UpBlock2D"]}
    torch.manual_seed(0)
    return diffusers.UNet2DModel(16, block_out_channels=(8, 8), layers_per_block=1, norm_num_groups=4, **blocks)


def save_generator(folder):
    import diffusers

    diffusers.DDPMPipeline(unet(), diffusers.DDPMScheduler()).save_pretrained(folder)
    return str(folder)
