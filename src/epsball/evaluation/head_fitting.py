"""Fitting Token Refinement's heads."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from epsball.attacks.edits.exits import TokenRefinement, read_blocks
from epsball.attacks.edits.heads import Heads
from epsball.core.batch import evenly_spread
from epsball.core.rng import Rng
from epsball.evaluation.samples import Samples
from epsball.models.fast.model import FastModel
from epsball.runtime.messages import EpsballError
from epsball.runtime.progress import bar

_MOST_IMAGES = 20_000
_FEWEST_VIEWS = 1024
_MOST_VIEWS_PER_IMAGE = 16
_EPOCHS = 10
_FEWEST_UPDATES = 100
_BATCH = 256
_LEARNING_RATE = 0.01


def fit_heads(
    fast_model: FastModel, samples: Samples, seed: int, *, to_labels: bool, most: int = _MOST_IMAGES
) -> Heads:
    """Linear heads fitted to the labels or to the model's own output, on at most `most` evenly spread images."""
    if obstacle := TokenRefinement().obstacle(fast_model):
        raise EpsballError(obstacle)
    positions = evenly_spread(len(samples), most)
    views = min(math.ceil(_FEWEST_VIEWS / len(positions)), _MOST_VIEWS_PER_IMAGE)
    features, wanted = [], []
    with bar("Fitting heads", len(positions) * views, shared=False) as advance:
        for batch in positions.split(fast_model.classifier.batch_size):
            images = samples.images(batch)
            rng = Rng.seeded(seed, samples.ids(batch).to(images.device))
            for view in range(views):
                seen = _crop_and_flip(images, rng.at("heads", view)) if view else images
                logits, pooled = read_blocks(fast_model, seen)
                assert pooled is not None
                features.append(pooled[:-1])
                if to_labels and samples.labels is not None:
                    wanted.append(F.one_hot(samples.labels[batch], logits.shape[-1]).to(logits))
                else:
                    wanted.append(logits[-1].softmax(1))
                advance(len(batch))
    model = fast_model.classifier.model
    about = {
        "model": model.name,
        "model_hash": model.fingerprint(),
        "fitted_to": "labels" if to_labels else "outputs",
        "images": len(positions),
        "views": views,
        "seed": seed,
    }
    return Heads(*_regress(torch.cat(features, 1), torch.cat(wanted), seed), about)


def _crop_and_flip(images: Tensor, rng: Rng) -> Tensor:
    side, flip, across, down = rng.uniform(4).to(images.dtype).unbind(1)
    side = 0.5 + side / 2
    rows = [
        side * (flip - 0.5).sign(),
        side * 0,
        (2 * across - 1) * (1 - side),
        side * 0,
        side,
        (2 * down - 1) * (1 - side),
    ]
    grid = F.affine_grid(torch.stack(rows, 1).view(-1, 2, 3), list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def _regress(features: Tensor, wanted: Tensor, seed: int) -> tuple[Tensor, Tensor]:
    """Softmax regression for all blocks at once, on standardised features."""
    blocks, count, width = features.shape
    centre = features.mean(1, keepdim=True)
    spread = features.std(1, keepdim=True, correction=0)
    spread = spread + 0.1 * spread.mean(2, keepdim=True) + 1e-6  # so that near-constant features are not blown up
    features = features.sub_(centre).div_(spread)
    weight = features.new_zeros(blocks, width, wanted.shape[1])
    bias = features.new_zeros(blocks, 1, wanted.shape[1])
    optimiser = torch.optim.Adam([weight, bias], fused=True)
    updates = max(_EPOCHS * count // _BATCH, _FEWEST_UPDATES)
    draws = Rng.seeded(seed, torch.arange(updates, device=features.device)).integers(count, _BATCH)
    for update, rows in enumerate(draws):
        batch = features[:, rows]
        error = torch.baddbmm(bias, batch, weight).softmax(2).sub_(wanted[rows]).div_(_BATCH)
        weight.grad, bias.grad = batch.mT @ error, error.sum(1, keepdim=True)
        optimiser.param_groups[0]["lr"] = _LEARNING_RATE * (1 - update / updates)
        optimiser.step()
    weight = weight / spread.mT
    return weight, bias - centre @ weight
