"""A network together with its preprocessing."""

import copy
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from epsball.core.preprocessing import Preprocessing
from epsball.runtime.messages import EpsballError, require

Statistic = float | Sequence[float] | Tensor


@dataclass(frozen=True)
class Benchmark:
    """The threat that a model is listed under, and its published accuracies."""

    name: str
    norm: str
    eps: float
    clean_accuracy: float | None
    robust_accuracy: float | None


class Model(nn.Module):
    """Maps images in [0, 1] to logits. It resizes input of another size, and never crops."""

    mean: Tensor | None
    std: Tensor | None
    normalisation_is_guess: bool
    """Nothing says which normalisation these weights were trained with."""

    def __init__(
        self,
        network: Callable[[Tensor], Any],
        name: str,
        preprocessing: Preprocessing,
        mean: Statistic | None = None,
        std: Statistic | None = None,
        class_names: Sequence[str] | None = None,
        size: tuple[int, int] | None = None,
        origin: str | None = None,
        bgr: bool = False,
    ) -> None:
        super().__init__()
        self.network = network
        self.name = name
        self.preprocessing = preprocessing
        self.size = size or preprocessing.size
        """The network's input size. A model trained on smaller images has those in its `preprocessing`."""
        self.origin = origin
        """The name that builds this architecture again, if it has one."""
        self.new_heads: list[str] = []
        """The linear layers whose size differs from that architecture's."""
        self.is_trained = False
        """The weights are known to come from a download or a file."""
        self.folder: Path | None = None
        """Where the weights were read from."""
        self.blocks: tuple[str, ...] = ()
        """Patterns for the names of its blocks, where their family is not known."""
        self.version: str | None = None
        """The user's word for what it computes, where that cannot be hashed."""
        self.capabilities: dict[str, Any] = {}
        """The user's word for fields of `Capabilities`, in place of the diagnosis."""
        self.helpers: tuple[Model, ...] = ()
        """The models whose gradients stand in for its own."""
        self.benchmark: Benchmark | None = None
        self.lacks_head = False
        """The network gives features, and no class scores."""
        self.bgr = bgr
        """The network takes its channels in reverse order, and so do `mean` and `std`."""
        self.defences: tuple[Callable[[Tensor], Tensor], ...] = ()
        self.class_names = None if class_names is None else tuple(class_names)
        self.training = getattr(network, "training", False)
        self.set_normalisation(mean, std)

    def set_normalisation(self, mean: Statistic | None, std: Statistic | None) -> None:
        self.normalisation_is_guess = False
        device = next(self.parameters(), torch.empty(0)).device
        for key, value in (("mean", mean), ("std", std)):
            place = value.device if isinstance(value, Tensor) else "cpu"
            tensor = None if value is None else torch.as_tensor(value, device=place).float().reshape(-1, 1, 1)
            if tensor is not None and not tensor.is_meta:
                require(key == "mean" or bool((tensor > 0).all()), f"std must be positive, not {std}.")
                require(float(tensor.max()) < 2, "mean and std apply to images in [0, 1]. Divide yours by 255.")
            self.register_buffer(key, None if tensor is None else tensor.to(device), persistent=False)

    @property
    def module(self) -> nn.Module:
        if not isinstance(self.network, nn.Module):
            raise EpsballError(f"{self.name} is a function, and only a module has weights to load or train.")
        return self.network

    @property
    def members(self) -> tuple["Model", ...]:
        """Those of an ensemble. Any other model has none."""
        return self.network.members if isinstance(self.network, Ensemble) else ()

    def with_network(self, network: Callable[[Tensor], Any]) -> "Model":
        """A model that is otherwise the same. Setting its attributes leaves this one as it is."""
        twin = copy.copy(self)
        twin._modules = dict(self._modules)
        twin._buffers = dict(self._buffers)
        twin.network = network
        return twin

    def prepared(self, images: Tensor) -> Tensor:
        """Defended and resized. It is all that an ensemble does before its members see the images."""
        for defence in self.defences:
            images = defence(images)
        if (size := self.size) is not None and images.shape[-2:] != size:
            shrinks = size[0] < images.shape[-2] or size[1] < images.shape[-1]
            images = F.interpolate(images, size, mode="bilinear", antialias=shrinks)
        return images

    def forward(self, images: Tensor) -> Tensor:
        images = self.prepared(images)
        if self.bgr:
            images = images.flip(-3)
        if self.mean is not None:
            images = images - self.mean
        if self.std is not None:
            images = images / self.std
        return scores_in(self.network(images))

    def describe_input(self) -> dict[str, Any]:
        """What happens to a picture before the network sees it, in a form fit for JSON."""
        steps: dict[str, Any] = {
            "framing": asdict(self.preprocessing),
            "size": self.size,
            "bgr": self.bgr,
            "mean": None if self.mean is None else self.mean.flatten().tolist(),
            "std": None if self.std is None else self.std.flatten().tolist(),
            "defences": [repr(defence) for defence in self.defences],
        }
        if hasattr(self.network, "transform_input"):
            steps["transform_input"] = bool(self.network.transform_input)
        if self.helpers:
            steps["gradients_from"] = [helper.name for helper in self.helpers]
        if self.members:
            steps["members"] = [member.describe_input() for member in self.members]
        return steps

    def fingerprint(self) -> str:
        """A hash of the weights and the preprocessing."""
        models = [one for one in self.modules() if isinstance(one, Model)]
        nested = "".join(repr(part) for one in models for part in (*one.defences, *one.blocks))
        nested += "".join(helper.fingerprint() for one in models for helper in one.helpers)
        return hash_weights(self, repr(self.size) + nested + "".join("bgr" for one in models if one.bgr))


class Ensemble(nn.Module):
    """Averages the logits of several models."""

    def __init__(self, members: Sequence[Model]) -> None:
        super().__init__()
        self.members = tuple(members)
        self.registered = nn.ModuleList(members)

    def forward(self, images: Tensor) -> Tensor:
        return mean_logits(self.members, images)


def ensemble_of(members: Sequence[Model]) -> Model:
    name = "+".join(member.name for member in members)
    return Model(Ensemble(members), name, members[0].preprocessing, class_names=members[0].class_names)


def mean_logits(members: Sequence[Callable[..., Tensor]], *arguments: Any) -> Tensor:
    return torch.stack([member(*arguments) for member in members]).mean(0)


def hash_weights(module: nn.Module, settings: str = "") -> str:
    digest = hashlib.sha256(settings.encode())
    for tensor in (*module.parameters(), *module.buffers(), *_packed_weights(module)):
        values = tensor.detach().cpu()
        values = (values.dequantize() if values.is_quantized else values.to_dense()).flatten()
        if values.stride() != (1,):  # a view as bytes needs it, even of one value
            values = values.clone(memory_format=torch.contiguous_format)
        digest.update(values.view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def _packed_weights(module: nn.Module) -> Iterator[Tensor]:
    """A quantised layer keeps its weights outside its parameters and buffers."""
    for layer in module.modules():
        if hasattr(layer, "_packed_params") and not isinstance(layer, torch.jit.ScriptModule):
            for value in layer.state_dict().values():
                parts = value if isinstance(value, tuple) else (value,)
                yield from (part for part in parts if isinstance(part, Tensor))


def scores_in(output: Any) -> Tensor:
    """The class scores in whatever a network returned."""
    if isinstance(output, Tensor):
        return output
    if hasattr(output, "logits"):
        return scores_in(output.logits)
    if isinstance(output, Mapping):
        keys = [key for key in ("logits", "out", "output", "scores") if key in output] or list(output)
        require(
            len(keys) == 1 or "logits" in keys, f"The model returns {list(output)}. Name the class scores 'logits'."
        )
        return scores_in(output[keys[0]])
    if isinstance(output, tuple | list) and output and isinstance(output[0], Tensor) and output[0].ndim > 1:
        return output[0]
    try:
        return torch.stack(list(output)) if isinstance(output[0], Tensor) else torch.as_tensor(output)
    except (TypeError, ValueError, RuntimeError, IndexError) as error:
        raise EpsballError(f"The model must return class scores, not a {type(output).__name__}.") from error
