"""Token Refinement's heads, and their file format."""

import hashlib
import json
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from epsball.runtime.files import write_atomically
from epsball.runtime.messages import EpsballError, require

FORMAT_VERSION = 1


class Heads:
    """One linear head on the pooled features of each block but the last, which keeps the model's own."""

    def __init__(self, weight: Tensor, bias: Tensor, about: dict[str, Any]) -> None:
        self.weight = weight
        """[blocks - 1, features, classes]."""
        self.bias = bias
        """[blocks - 1, 1, classes]."""
        self.about = about
        """The model's name and hash, and what the heads were fitted to."""
        self.path: Path | None = None
        """The file that they were loaded from."""

    def __call__(self, features: Tensor) -> Tensor:
        return torch.baddbmm(self.bias.to(features), features, self.weight.to(features))

    def __repr__(self) -> str:
        return f"Heads({self.fingerprint()})"

    def to(self, device: torch.device) -> "Heads":
        return Heads(self.weight.to(device), self.bias.to(device), self.about)

    def fingerprint(self) -> str:
        return hashlib.sha256(save(self._tensors())).hexdigest()[:16]

    def to_bytes(self) -> bytes:
        return save(self._tensors(), {"epsball_heads": json.dumps({"format_version": FORMAT_VERSION, **self.about})})

    @classmethod
    def from_bytes(cls, content: bytes) -> "Heads":
        tensors = load(content)
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])  # `load` leaves out the metadata
        about = json.loads(header["__metadata__"]["epsball_heads"])
        require(about.pop("format_version") <= FORMAT_VERSION, "These heads are from a newer epsball. Upgrade it.")
        return cls(tensors["weight"], tensors["bias"], about)

    def to_tensor(self) -> Tensor:
        """The file's bytes, in the form that a table of shards holds."""
        return torch.frombuffer(bytearray(self.to_bytes()), dtype=torch.uint8)

    @classmethod
    def from_tensor(cls, content: Tensor) -> "Heads":
        return cls.from_bytes(content.numpy().tobytes())

    def save(self, path: str | PathLike[str]) -> None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(Path(path), self.to_bytes())

    @classmethod
    def load(cls, path: str | PathLike[str]) -> "Heads":
        try:
            heads = cls.from_bytes(Path(path).read_bytes())
        except (OSError, SafetensorError, KeyError) as error:
            raise EpsballError(f"{path} is not a file of heads from fit-heads.") from error
        heads.path = Path(path)
        return heads

    def _tensors(self) -> dict[str, Tensor]:
        return {"weight": self.weight.cpu().contiguous(), "bias": self.bias.cpu().contiguous()}
