"""toys.cnn behind ways of hiding its gradient that leave its answers alone, or nearly."""

import io

import numpy as np
import torch
import toys
from PIL import Image
from torch import nn
from torch.nn import functional as F


class Hidden(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.net, self.trick = toys.cnn(), forward

    def forward(self, images):
        return self.trick(self.net, images)


def before(change):
    return lambda net, images: net(change(images))


def inside(change):
    return lambda net, images: net[4:](change(net[:4](images)))


def after(change):
    return lambda net, images: change(net(images))


class Backwards(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        return values

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def hooked(values):
    if values.requires_grad:
        values.register_hook(lambda gradient: gradient.flip(1))
    return values


def in_numpy(change):
    return lambda values: torch.from_numpy(change(values.detach().float().cpu().numpy()).copy()).to(values.device)


def through_png(image):
    Image.fromarray((image.detach() * 255).round().byte().permute(1, 2, 0).cpu().numpy()).save(
        file := io.BytesIO(), "png"
    )
    return torch.from_numpy(np.array(Image.open(file))).permute(2, 0, 1).to(image.device) / 255


def filled_in_turn(images):
    result = images.clone()
    for index, image in enumerate(images):
        result[index] = through_png(image)
    return result


def frozen_stem(net, images):
    with torch.no_grad():
        features = net[:4](images)
    return net[4:](features)


def numpy_head(net, images):
    weight, bias = (one.detach().cpu().numpy() for one in (net[-1].weight, net[-1].bias))
    return in_numpy(lambda features: features @ weight.T + bias)(net[:-1](images))


def half_detached(values):
    return torch.cat([values[:, :4], values[:, 4:].detach()], 1)


def thermometer(images):
    levels = torch.arange(0.5, 64, device=images.device) / 64
    return (images[..., None] > levels).float().mean(-1)


def ragged(logits):
    """The order of the classes is kept, and a smaller lead looks larger."""
    lead = logits.topk(2).values.diff().abs()
    return logits + F.one_hot(logits.argmax(1), logits.shape[1]) * (2 - 0.5 * torch.tanh(lead) - lead).abs()


TRICKS = {
    "inference mode": lambda net, images: torch.inference_mode()(net)(images),
    "no_grad around the stem": frozen_stem,
    "detached": inside(torch.Tensor.detach),
    "data": inside(lambda h: h.data),
    "copied": inside(lambda h: torch.tensor(h.tolist(), device=h.device)),
    "custom backward": inside(Backwards.apply),
    "hook": inside(hooked),
    "most channels detached": inside(half_detached),
    "rounded in place": inside(lambda h: (h * 16).round_().div_(16)),
    "integers": inside(lambda h: (h.float() * 64).to(torch.int32) / 64),
    "NaN in an unused branch": inside(lambda h: torch.where(h > 0, h.sqrt().square(), 0.0)),
    "remainder": inside(lambda h: h - h % 0.05),
    "ripple": inside(lambda h: h + 0.004 * torch.sin(2000 * h.float())),
    "spikes": inside(lambda h: sum((h > level / 2).float() for level in np.arange(0.5, 8)) / 2),
    "channels swapped in NumPy": before(lambda x: in_numpy(lambda a: a[:, ::-1])(x.flip(1))),
    "channels last in NumPy": before(lambda x: in_numpy(lambda a: a.transpose(0, 2, 3, 1))(x).permute(0, 3, 1, 2)),
    "resized in NumPy": before(lambda x: F.avg_pool2d(in_numpy(lambda a: a.repeat(2, 2).repeat(2, 3))(x), 2)),
    "PNG files": before(lambda x: torch.stack([through_png(image) for image in x])),
    "filled an image at a time": before(filled_in_turn),
    "thermometer": before(thermometer),
    "head in NumPy": numpy_head,
    "tanh": after(lambda z: torch.tanh(z - z.amax(1, keepdim=True)).mul(100).round()),
    "ranks": after(lambda z: z.argsort(1).argsort(1).float()),
    "softmax in NumPy": after(in_numpy(lambda z: np.exp(z) / np.exp(z).sum(1, keepdims=True))),
    "ragged lead": after(ragged),
    "three at once": lambda net, x: ragged(net[4:](net[:4](torch.stack([through_png(one) for one in x])).detach())),
}


def opaque(network):
    """The network's scores, from where torch cannot see the work."""

    def forward(images):
        with torch._C.DisableTorchFunction(), torch.no_grad():
            return network(images)

    return forward
