"""Finding a model's repeated blocks, to edit what passes through them and read their outputs."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property, partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from epsball.models.model import Model
from epsball.runtime.messages import option, require, unknown

_FAMILIES = {
    "mixer": (
        "timm.models.mlp_mixer.MixerBlock",
        "timm.models.mlp_mixer.ResBlock",
        "timm.models.mlp_mixer.SpatialGatingBlock",
    ),
    "vit": (
        "timm.models.vision_transformer.Block",
        "torchvision.models.vision_transformer.EncoderBlock",
        "transformers.models.vit.modeling_vit.ViTLayer",
        "transformers.models.deit.modeling_deit.DeiTLayer",
    ),
    "swin": (
        "timm.models.swin_transformer.SwinTransformerBlock",
        "torchvision.models.swin_transformer.SwinTransformerBlock",
        "transformers.models.swin.modeling_swin.SwinLayer",
    ),
    "convnext": (
        "timm.models.convnext.ConvNeXtBlock",
        "torchvision.models.convnext.CNBlock",
        "transformers.models.convnext.modeling_convnext.ConvNextLayer",
    ),
    "resnet": (
        "timm.models.resnet.BasicBlock",
        "timm.models.resnet.Bottleneck",
        "torchvision.models.resnet.BasicBlock",
        "torchvision.models.resnet.Bottleneck",
        "transformers.models.resnet.modeling_resnet.ResNetBasicLayer",
        "transformers.models.resnet.modeling_resnet.ResNetBottleNeckLayer",
        "epsball.models.loading.architectures._WideBlock",
    ),
}
_FAMILY_OF_CLASS = {name: family for family, names in _FAMILIES.items() for name in names}
_SHORTCUTS = ("shortcut", "downsample", "skip")


@dataclass(frozen=True)
class Site:
    """A place in a block."""

    block: int
    place: int
    """Which of the block's branches."""
    channel_axis: int
    opens_stage: bool
    """The block is a ResNet's first, or its skip path has weights of its own."""


@dataclass
class BlockOutputs:
    """What one pass under `Blocks.exits` saw."""

    outputs: list[Tensor] = field(default_factory=list)
    features: Tensor | None = None
    """The input of the model's head, with rows ordered by block and then image."""


@dataclass(frozen=True)
class Blocks:
    model: Model
    family: str
    modules: tuple[nn.Module, ...]

    @property
    def obstacle(self) -> str | None:
        if self.modules:
            return None
        return (
            f"This attack works on a model's blocks, and {self.model.name} has none of a known family "
            f"({', '.join(_FAMILIES)}). Name them with {option('blocks')}, as in 'layer*' or 'features'."
        )

    def channel_axis(self, values: Tensor) -> int:
        return -1 if values.ndim < 4 or self.family == "swin" else 1

    def norms(self, index: int) -> list[nn.Module]:
        """In a block of tokens, the norm in front of each branch."""
        if self.family in ("resnet", "convnext"):
            return []
        children = self.modules[index].named_children()
        found = [child for name, child in children if "norm" in name or name.startswith("ln_")]
        return [] if any(isinstance(norm, nn.BatchNorm2d | nn.GroupNorm) for norm in found) else found

    @contextmanager
    def editing(
        self, where: Literal["inputs", "branches", "results"], edit: Callable[[Tensor, Site], Tensor]
    ) -> Iterator[None]:
        """Passes through `edit` each block's input, what enters its residual branches, or what leaves them."""
        require(self.obstacle is None, str(self.obstacle))
        if where not in self._sites[0]:
            raise unknown("place in a block", where, self._sites[0])
        reached = []

        def hook(block: int, place: int, module: nn.Module, *seen: Any) -> Any:
            reached.append(block)
            values = seen[-1]
            first = values[0] if isinstance(values, tuple) else values
            result = edit(first, Site(block, place, self.channel_axis(first), self._opens_stage[block]))
            return (result, *values[1:]) if isinstance(values, tuple) else result

        with ExitStack() as hooks:
            for block, sites in enumerate(self._sites):
                for place, register in enumerate(sites[where]):
                    hooks.enter_context(register(partial(hook, block, place)))
            yield
        require(bool(reached), f"A pass through {self.model.name} never reaches the {where} of its blocks.")

    @contextmanager
    def exits(self) -> Iterator[BlockOutputs]:
        """Makes a pass return logits for every block shaped like the last, by handing the head all as one batch."""
        seen = BlockOutputs()

        def record(last: bool, module: nn.Module, inputs: Any, output: Any) -> Any:
            seen.outputs.append(output[0] if isinstance(output, tuple) else output)
            if not last:
                return None
            stacked = torch.cat([one for one in seen.outputs if one.shape == seen.outputs[-1].shape])
            return (stacked, *output[1:]) if isinstance(output, tuple) else stacked

        def record_features(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            if seen.features is None and len(seen.outputs) == len(self.modules) and inputs[0].ndim == 2:
                seen.features = inputs[0]

        with ExitStack() as hooks:
            for block in self.modules:
                hooks.enter_context(block.register_forward_hook(partial(record, block is self.modules[-1])))
            for linear in self._outer_linears:
                hooks.enter_context(linear.register_forward_pre_hook(record_features))
            yield seen

    @cached_property
    def _sites(self) -> list[dict[str, list[Callable[..., Any]]]]:
        """For each block and kind of site, the methods that register a hook there."""
        found = []
        for index, block in enumerate(self.modules):
            branches = {name: child for name, child in _weighted_children(block) if name not in _SHORTCUTS}
            entry = branches.get("residual", next(iter(branches.values()), block))
            entries: list[Callable[..., Any]] = [norm.register_forward_hook for norm in self.norms(index)]
            ends = [child for name, child in branches.items() if "att" in name or "mlp" in name]
            ends = ends or list(branches.values())[-1:] or [block]
            found.append(
                {
                    "inputs": [block.register_forward_pre_hook],
                    "branches": entries or [entry.register_forward_pre_hook],
                    "results": [end.register_forward_hook for end in ends],
                }
            )
        return found

    @cached_property
    def _opens_stage(self) -> list[bool]:
        projects = [any(name in _SHORTCUTS for name, _ in _weighted_children(block)) for block in self.modules]
        return [projects[0] or self.family == "resnet", *projects[1:]]

    @cached_property
    def _outer_linears(self) -> list[nn.Module]:
        inside = {module for block in self.modules for module in block.modules()}
        return [module for module in self.model.modules() if isinstance(module, nn.Linear) and module not in inside]


def find_blocks(model: Model) -> Blocks:
    """The blocks that the user named, or else those of the last known family in the model. There may be none."""
    modules = _named(model) if model.blocks else [module for module in model.modules() if _family_of(module)]
    family = (modules and _family_of(modules[-1])) or "other"
    return Blocks(model, family, tuple(one for one in modules if model.blocks or _family_of(one) == family))


def _named(model: Model) -> list[nn.Module]:
    """Modules whose names match the patterns. A list of modules stands for its members."""
    named, chosen = dict(model.module.named_modules()), set[nn.Module]()
    for pattern in model.blocks:
        level = [name for name in named if name and name.count(".") == pattern.count(".")]
        if not (matches := [named[name] for name in level if fnmatchcase(name, pattern)]):
            raise unknown(f"block of {model.name}", pattern, filter(None, named))
        lists = (nn.ModuleList,) if pattern.endswith(".*") else (nn.ModuleList, nn.Sequential)
        chosen.update(block for one in matches for block in (one.children() if isinstance(one, lists) else [one]))
    return [module for module in named.values() if module in chosen and next(module.parameters(), None) is not None]


def _family_of(module: nn.Module) -> str | None:
    names = (f"{kind.__module__}.{kind.__name__}" for kind in type(module).__mro__)
    return next((_FAMILY_OF_CLASS[name] for name in names if name in _FAMILY_OF_CLASS), None)


def _weighted_children(block: nn.Module) -> list[tuple[str, nn.Module]]:
    return [(name, child) for name, child in block.named_children() if next(child.parameters(), None) is not None]
