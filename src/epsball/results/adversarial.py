"""An evaluation's examples, without loss, so that anyone can score them again."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from epsball.runtime.files import write_atomically

FOLDER = "adversarial"
FORMAT_VERSION = 1

_VALUES_PER_FILE = 2**23


@dataclass
class AdversarialFiles:
    """Takes images in any order, and writes them in parts, so that memory does not grow with their number."""

    folder: Path
    _waiting: list[dict[str, Tensor]] = field(default_factory=list)
    _written: int = 0

    def add(self, ids: Tensor, labels: Tensor, clean: Tensor, adversarial: Tensor) -> None:
        tensors = {"ids": ids, "labels": labels, "clean": clean, "adversarial": adversarial}
        self._waiting.append({name: tensor.cpu() for name, tensor in tensors.items()})
        if sum(part["clean"].numel() for part in self._waiting) >= _VALUES_PER_FILE:
            self.flush()

    def flush(self) -> None:
        if not self._waiting:
            return
        joined = {name: torch.cat([part[name] for part in self._waiting]).contiguous() for name in self._waiting[0]}
        path = self.folder / FOLDER / f"part-{self._written:05d}.safetensors"
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, save(joined, {"format_version": str(FORMAT_VERSION)}))
        self._written += 1
        self._waiting = []


def read_examples(folder: Path, ids: Collection[int]) -> dict[int, tuple[Tensor, Tensor]]:
    """The clean and the adversarial image, for those of the ids that a result has kept."""
    found = {}
    for path in (folder / FOLDER).glob("part-*.safetensors"):
        with suppress(SafetensorError), safe_open(path, "pt") as part:  # a lost picture must not cost the figures
            for row, id_ in enumerate(part.get_tensor("ids").tolist()):
                if id_ in ids:
                    found[id_] = (part.get_slice("clean")[row], part.get_slice("adversarial")[row])
    return found
