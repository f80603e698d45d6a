"""Drawing images from an unconditional diffusers model."""

import hashlib
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from epsball.core.batch import chunks
from epsball.generation import pipelines
from epsball.models.fast.mode import FastOpsMode
from epsball.models.model import hash_weights
from epsball.runtime.devices import halved, pick_dtype, unless_out_of_memory
from epsball.runtime.messages import option, require, unknown


@dataclass(frozen=True)
class Sampler:
    scheduler: str
    steps: int
    spacing: str
    options: dict[str, Any]


SAMPLERS = {
    "dpm-solver": Sampler("DPMSolverMultistepScheduler", 16, "log-snr", {"use_lu_lambdas": True}),
    "ddim": Sampler("DDIMScheduler", 50, "leading", {"timestep_spacing": "leading"}),
    "ddpm": Sampler("DDPMScheduler", 100, "leading", {"timestep_spacing": "leading"}),
}


class Generator:
    """An image depends on the seed and its id, not on the batch that it is drawn in."""

    def __init__(self, name: str, sampler: str, steps: int | None, seed: int, device: torch.device, precision: str):
        if sampler not in SAMPLERS:
            raise unknown("sampler", sampler, SAMPLERS)
        chosen = SAMPLERS[sampler]
        self._seed = seed
        self._steps = chosen.steps if steps is None else steps
        self._device = device
        self._pipeline = pipelines.load(name).to(device)
        self._scheduler = pipelines.scheduler_for(self._pipeline, chosen.scheduler, chosen.options)
        self._uses_variance = sampler == "ddpm" and self._scheduler.config.variance_type == "learned_range"
        most = self._scheduler.config.num_train_timesteps
        require(
            self._steps <= most, f"{name} was trained with {most} noise levels. Give {option('steps', most)} or fewer."
        )
        unet = self._pipeline.unet
        self.about = {
            "generator": name,
            "generator_hash": hash_weights(unet),
            "sampler": sampler,
            "steps": self._steps,
            "spacing": chosen.spacing,
            "seed": seed,
        }
        self.settings = pipelines.settings(self._pipeline)
        size = unet.config.sample_size
        self._shape = (unet.config.in_channels, *((size, size) if isinstance(size, int) else size))
        self.batch_size = max((2**14 if device.type == "cpu" else 2**19) // self._shape[1] ** 2, 1)
        self._most_at_once = sys.maxsize
        self.dtype = pick_dtype(precision, device)
        _tune(unet, self.dtype, device)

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
        samples = torch.stack([torch.randn(self._shape, generator=stream) for stream in streams]).to(self._device)
        scheduler = self._scheduler
        scheduler.set_timesteps(self._steps)
        if hasattr(scheduler, "set_begin_index"):  # otherwise it loses count where the first two steps share a time
            scheduler.set_begin_index(0)
        for time in scheduler.timesteps:
            output = self._pipeline.unet(samples, time).sample
            output = output if self._uses_variance else output[:, : self._shape[0]]
            samples = scheduler.step(output, time, samples, generator=streams).prev_sample
        if (decoder := getattr(self._pipeline, "vqvae", None)) is not None:
            self._require_finite(samples)  # the decoder would snap them to a code
            samples = decoder.decode(samples / decoder.config.scaling_factor).sample
        self._require_finite(samples)
        return ((samples / 2 + 0.5).clamp(0, 1) * 255).round().byte().cpu()

    def _require_finite(self, samples: Tensor) -> None:
        cure = f"Check its weights, or try another {option('sampler')}."
        if self.dtype != torch.float32:
            cure = f"Try {option('precision', 'fp32')}."
        require(
            bool(samples.isfinite().all()),
            f"The generator gave values that are not finite, so they were not saved. {cure}",
        )


def _tune(unet: Any, dtype: torch.dtype, device: torch.device) -> None:
    """Only the network runs in low precision. The sampler's own sums stay in fp32."""
    fast_ops = FastOpsMode(dtype, head=id(unet.conv_out.weight))
    forward = unet.forward

    def tuned(*arguments: Any, **options: Any) -> Any:
        with fast_ops, torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            output = forward(*arguments, **options)
        output.sample = output.sample.float().contiguous()
        # The sampler's clipping would turn an infinity into white, and leaves NaN to be noticed.
        output.sample.nan_to_num_(torch.nan, torch.nan, torch.nan)
        return output

    unet.forward = tuned
