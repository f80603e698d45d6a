"""Token Refinement's heads, and their file format."""

import hashlib
import json
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from epsball.messages import EpsballError, require

FORMAT_VERSION = 1


class Heads:
    """One linear head on the pooled features of each block but the last, which keeps the model's own."""

    def __init__(self, weight: Tensor, bias: Tensor, about: dict[str, Any]) -> None:
        self.weight, self.bias = weight, bias
        """[blocks - 1, features, classes] and [blocks - 1, 1, classes]."""
        self.about = about
        """The model's name and hash, and what the heads were fitted to."""

    def __call__(self, features: Tensor) -> Tensor:
        return torch.baddbmm(self.bias.to(features), features, self.weight.to(features))

    def __repr__(self) -> str:
        return f"Heads({self.fingerprint()})"

    def to(self, device: torch.device) -> "Heads":
        return Heads(self.weight.to(device), self.bias.to(device), self.about)

    def fingerprint(self) -> str:
        return hashlib.sha256(save(self._tensors())).hexdigest()[:16]

    def save(self, path: str | PathLike[str]) -> None:
        about = json.dumps({"format_version": FORMAT_VERSION, **self.about})
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_bytes(save(self._tensors(), {"epsball_heads": about}))

    @classmethod
    def load(cls, path: str | PathLike[str]) -> "Heads":
        try:
            with safe_open(path, "pt") as file:
                about = json.loads((file.metadata() or {})["epsball_heads"])
                require(about.pop("format_version") <= FORMAT_VERSION, f"{path} is from a newer epsball. Upgrade it.")
                return cls(file.get_tensor("weight"), file.get_tensor("bias"), about)
        except (OSError, SafetensorError, KeyError) as error:
            raise EpsballError(f"{path} is not a file of heads from fit-heads.") from error

    def _tensors(self) -> dict[str, Tensor]:
        return {"weight": self.weight.cpu().contiguous(), "bias": self.bias.cpu().contiguous()}
