"""Grad-CAM (Selvaraju et al., 2017): where in the image a model finds its evidence for a class."""

import math
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._pytree import tree_flatten, tree_unflatten

from epsball.core.batch import select
from epsball.core.losses import pick
from epsball.models.blocks import find_blocks
from epsball.models.classifier import Classifier
from epsball.runtime.messages import EpsballError, unknown


class GradCam:
    """Maps for one classifier at one layer: by default the last that has a grid of features."""

    def __init__(self, classifier: Classifier, layer: str | nn.Module | None = None) -> None:
        self._classifier = classifier
        height, width = classifier.model.size or classifier.example.shape[-2:]
        self._aspect = height / width
        layers = {name.removeprefix("network."): module for name, module in classifier.model.named_modules()}
        if isinstance(layer, str) and layer not in layers:
            raise unknown("layer", layer, layers)
        chosen = layers[layer] if isinstance(layer, str) else layer
        self._layer = self._default_layer() if chosen is None else chosen

    def __call__(self, images: Tensor, classes: Tensor | None = None) -> Tensor:
        """[N, H, W] maps in [0, 1], for the given classes or the predicted ones."""
        parts = self._classifier.in_batches(len(images), lambda rows: self._maps(*select((images, classes), rows)))
        return torch.cat(parts) if parts else images.new_zeros(0, *images.shape[-2:])

    def _maps(self, images: Tensor, classes: Tensor | None) -> Tensor:
        seen: list[Tensor] = []

        def start_recording(module: nn.Module, inputs: Any, output: Any) -> Any:
            parts, structure = tree_flatten(output)  # a block may return its attention or its state as well
            first = next((index for index, part in enumerate(parts) if isinstance(part, Tensor)), None)
            if first is None or not parts[first].is_floating_point():
                return output
            torch.set_grad_enabled(True)  # nothing before this layer needs a graph
            seen.append(parts[first].detach().requires_grad_())
            parts[first] = seen[-1].clone()
            return tree_unflatten(parts, structure)

        with torch.no_grad(), self._layer.register_forward_hook(start_recording):
            logits = self._classifier.exact_logits(images)
            score = pick(logits, logits.argmax(1) if classes is None else classes).sum()
            reached = bool(seen) and score.requires_grad
            gradient = torch.autograd.grad(score, seen[-1], allow_unused=True)[0] if reached else None
        if gradient is None:
            raise EpsballError(f"No gradient reaches the chosen layer of {self._classifier.model.name}.")
        features, slopes = self._as_grid(seen[-1].detach()), self._as_grid(gradient)
        if features is None or slopes is None:
            raise EpsballError(
                f"Grad-CAM needs a grid of features, and this layer gives shape {tuple(gradient.shape)}."
            )
        coarse = (features * slopes.mean((2, 3), keepdim=True)).sum(1, keepdim=True).relu()
        maps = F.interpolate(coarse, images.shape[-2:], mode="bilinear")[:, 0]
        maps = maps - maps.amin((1, 2), keepdim=True)
        return maps / maps.amax((1, 2), keepdim=True).clamp_min(1e-30)

    def _default_layer(self) -> nn.Module:
        model = self._classifier.model
        blocks = find_blocks(model)
        if blocks.family in ("mixer", "vit"):
            return blocks.norms(-1)[0]  # after the last block's mixing, the patches have no effect on a class token
        gridded: list[nn.Module] = []

        def record(module: nn.Module, inputs: Any, output: Any) -> None:
            if isinstance(output, Tensor) and self._as_grid(output) is not None:
                gridded.append(module)

        with ExitStack() as hooks, torch.no_grad():
            for module in model.modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_hook(record))
            self._classifier.exact_logits(self._classifier.example)
        if not gridded:
            raise EpsballError(f"{model.name} has no layer with a grid of features for Grad-CAM.")
        return gridded[-1]

    def _as_grid(self, features: Tensor) -> Tensor | None:
        """Features as [N, C, H, W], from that layout, from [N, H, W, C], or from tokens after any class tokens."""
        if features.ndim == 3:
            tokens = features.shape[1]
            rows = max(round(math.sqrt(tokens * self._aspect)), 1)
            columns = tokens // rows
            if tokens < 4 or tokens - rows * columns > 5:
                return None
            return features[:, tokens - rows * columns :].mT.reshape(len(features), -1, rows, columns)
        if features.ndim != 4:
            return None
        _, first, second, third = features.shape
        if abs(math.log(first / second / self._aspect)) < abs(math.log(second / third / self._aspect)):
            features = features.permute(0, 3, 1, 2)
        return features if features.shape[2] * features.shape[3] > 1 else None
