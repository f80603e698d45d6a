"""Drawing images from a diffusion model."""

import hashlib
import sys
from collections.abc import Sequence

import torch
from torch import Tensor

from epsball.core.batch import chunks
from epsball.generation import denoisers
from epsball.generation.samplers import SAMPLERS, Draw
from epsball.models.model import hash_weights
from epsball.runtime.devices import halved, pick_dtype, unless_out_of_memory
from epsball.runtime.messages import option, require


class Generator:
    """An image depends on the seed and its id, not on the batch that it is drawn in."""

    def __init__(
        self,
        name: str,
        sampler: str | None,
        steps: int | None,
        seed: int,
        device: torch.device,
        precision: str,
        conditions: Sequence[int] = (),
        guidance: float = 1.0,
    ) -> None:
        self._seed = seed
        self._device = device
        self._denoiser = denoiser = denoisers.load(name, device, pick_dtype(precision, device), guidance)
        sampler = sampler or ("dpm-solver" if isinstance(denoiser, denoisers.DdpmPipeline) else "edm")
        self._sampler = SAMPLERS[sampler].fitted_to(denoiser, name, steps)
        self.conditions = _checked_conditions(conditions, denoiser.classes, name)
        """The generator's own class for each label. It is empty if the generator takes no class."""
        self.class_names = denoiser.class_names and [denoiser.class_names[one] for one in self.conditions]
        self.about = {
            "generator": name,
            "generator_hash": hash_weights(denoiser.network),
            "sampler": sampler,
            "steps": self._sampler.steps,
            "spacing": self._sampler.spacing,
            "seed": seed,
            "conditions": self.conditions or None,
            "guidance": None if guidance == 1 else guidance,
        }
        self.settings = denoiser.settings()
        precision = str(denoiser.dtype).removeprefix("torch.")
        self.sampler_settings = self._sampler.settings(denoiser) | {"precision": precision}
        self.batch_size = max((2**14 if device.type == "cpu" else 2**19) // denoiser.shape[1] ** 2, 1)
        self._most_at_once = sys.maxsize

    def labels(self, ids: Sequence[int]) -> Tensor | None:
        """The classes take turns."""
        return torch.tensor(ids) % len(self.conditions) if self.conditions else None

    def __call__(self, ids: Sequence[int]) -> Tensor:
        """uint8 [N, C, H, W]."""
        while True:
            size = min(self._most_at_once, len(ids))
            with unless_out_of_memory():
                return torch.cat([self._draw(ids[rows]) for rows in chunks(len(ids), size)])
            self._most_at_once = halved(size, "the generator")

    @torch.no_grad()
    def _draw(self, ids: Sequence[int]) -> Tensor:
        seeds = (hashlib.blake2b(f"{self._seed} {id_}".encode(), digest_size=7).digest() for id_ in ids)
        streams = [torch.Generator().manual_seed(int.from_bytes(seed)) for seed in seeds]
        labels = self.labels(ids)
        conditions = None if labels is None else torch.tensor(self.conditions)[labels].to(self._device)
        samples = self._sampler.sample(self._denoiser, Draw(streams, conditions, self._device))
        self._require_finite(samples)  # a decoder would snap them to a code
        images = self._denoiser.decoded(samples)
        self._require_finite(images)
        return ((images / 2 + 0.5).clamp(0, 1) * 255).round().byte().cpu()

    def _require_finite(self, samples: Tensor) -> None:
        cure = f"Check its weights, or try another {option('sampler')}."
        if self._denoiser.dtype != torch.float32:
            cure = f"Try {option('precision', 'fp32')}."
        require(
            bool(samples.isfinite().all()),
            f"The generator gave values that are not finite, so they were not saved. {cure}",
        )


def _checked_conditions(asked: Sequence[int], classes: int, name: str) -> list[int]:
    flag = option("conditions", flag="condition")
    require(bool(classes) or not asked, f"{name} takes no class. Leave out {flag}.")
    require(all(0 <= one < classes for one in asked), f"The classes of {name} run from 0 to {classes - 1}.")
    require(len(set(asked)) == len(asked), f"{flag} names a class twice.")
    return list(asked or range(classes))
