"""Small seeded models and images. The command-line tests load this file as a user's own."""

import torch
from PIL import Image
from timm.models import mlp_mixer
from timm.models.vision_transformer import VisionTransformer
from torch import nn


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


def untrained():
    layers = [nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3, 2, 1), nn.ReLU()]
    return nn.Sequential(Centre(), *layers, nn.Dropout(0.1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 3))


def stripes(count, seed=1, contrast=0.4):
    """Three classes that can be learnt, and that a mirror does not change: rows, columns, and neither."""
    labels, wave = torch.arange(count) % 3, torch.arange(16) % 2 - 0.5
    patterns = torch.stack([wave[:, None].expand(16, 16), wave.expand(16, 16), torch.zeros(16, 16)])
    return 0.4 + pictures(count, seed=seed) / 5 + contrast * patterns[labels, None], labels
