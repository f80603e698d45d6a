"""Finding a model's repeated blocks, to edit their inputs and read their outputs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from epsball.messages import EpsballError
from epsball.models.model import Model

_FAMILIES = {
    "timm.models.mlp_mixer.MixerBlock": "mixer",
    "timm.models.mlp_mixer.ResBlock": "mixer",
    "timm.models.mlp_mixer.SpatialGatingBlock": "mixer",
    "timm.models.vision_transformer.Block": "vit",
    "torchvision.models.vision_transformer.EncoderBlock": "vit",
    "transformers.models.vit.modeling_vit.ViTLayer": "vit",
    "transformers.models.deit.modeling_deit.DeiTLayer": "vit",
}


@dataclass
class Exits:
    """What one pass under `Blocks.exits` saw. Rows are ordered by block, then image."""

    outputs: list[Tensor] = field(default_factory=list)
    features: Tensor | None = None
    """The input of the model's head: each block's output after the model's own norm and pooling."""


@dataclass(frozen=True)
class Blocks:
    family: str
    modules: tuple[nn.Module, ...]
    later_linears: tuple[nn.Linear, ...]

    def norms(self, index: int) -> list[nn.Module]:
        """The norm in front of each sub-layer of a block."""
        return [child for name, child in self.modules[index].named_children() if "norm" in name or name[:3] == "ln_"]

    @contextmanager
    def exits(self) -> Iterator[Exits]:
        """Makes a pass return logits for every block, by handing the model all their outputs as one batch."""
        seen = Exits()

        def record(last: bool, module: nn.Module, inputs: Any, output: Tensor) -> Tensor | None:
            seen.outputs.append(output)
            return torch.cat(seen.outputs) if last else None

        def record_features(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            if seen.features is None and len(seen.outputs) == len(self.modules) and inputs[0].ndim == 2:
                seen.features = inputs[0]

        with ExitStack() as hooks:
            for block in self.modules:
                hooks.enter_context(block.register_forward_hook(partial(record, block is self.modules[-1])))
            for linear in self.later_linears:
                hooks.enter_context(linear.register_forward_pre_hook(record_features))
            yield seen


def family_of(module: nn.Module) -> str | None:
    names = (f"{kind.__module__}.{kind.__name__}" for kind in type(module).__mro__)
    return next((_FAMILIES[name] for name in names if name in _FAMILIES), None)


def find_blocks(model: Model) -> Blocks:
    stacks = [found for parent in model.modules() if (found := [c for c in parent.children() if family_of(c)])]
    if len(stacks) != 1:
        raise EpsballError(
            f"ma, se and tr need a model with one stack of Mixer, ResMLP, gMLP, ViT or DeiT blocks, and {model.name} "
            f"has {len(stacks) or 'none'}. Leave them out of the attack."
        )
    inside = {module for block in stacks[0] for module in block.modules()}
    linears = tuple(module for module in model.modules() if isinstance(module, nn.Linear) and module not in inside)
    return Blocks(str(family_of(stacks[0][0])), tuple(stacks[0]), linears)
