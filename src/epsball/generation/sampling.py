"""Drawing images from an unconditional diffusers model."""

import hashlib
import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from epsball.messages import EpsballError, Unavailable, first_line, require, unknown
from epsball.models.model import hash_weights
from epsball.models.routes import Routes
from epsball.models.runtime import halved, pick_dtype, unless_out_of_memory
from epsball.rows import chunks

DEFAULT_MODEL = "google/ddpm-cifar10-32"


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
        chosen, self._seed = SAMPLERS[sampler], seed
        self._steps = chosen.steps if steps is None else steps
        require(1 <= self._steps <= 1000, f"Sampling takes 1 to 1000 steps, not {self._steps}.")
        self._pipeline = _load(name, chosen).to(device)
        self._pipeline.set_progress_bar_config(disable=True)
        unet = self._pipeline.unet
        self.about = {
            "generator": name,
            "generator_hash": hash_weights(unet),
            "sampler": sampler,
            "steps": self._steps,
            "spacing": chosen.spacing,
            "seed": seed,
        }
        side = unet.config.sample_size if isinstance(unet.config.sample_size, int) else unet.config.sample_size[0]
        self.batch_size = max((2**14 if device.type == "cpu" else 2**19) // side**2, 1)
        self._most = sys.maxsize
        self.dtype = pick_dtype(precision, device)
        _tune(unet, self.dtype, device)

    def __call__(self, ids: range) -> Tensor:
        """uint8 [N, C, H, W]."""
        while True:
            size = min(self._most, len(ids))
            with unless_out_of_memory():
                return torch.cat([self._draw(ids[rows]) for rows in chunks(len(ids), size)])
            self._most = halved(size, "the generator")

    def _draw(self, ids: range) -> Tensor:
        seeds = (hashlib.blake2b(f"{self._seed} {id_}".encode(), digest_size=7).digest() for id_ in ids)
        streams = [torch.Generator().manual_seed(int.from_bytes(seed)) for seed in seeds]
        output = self._pipeline(len(ids), generator=streams, num_inference_steps=self._steps, output_type="np")
        images = torch.from_numpy(output.images)
        require(bool(images.isfinite().all()), _NOT_FINITE)
        return (images * 255).round().byte().permute(0, 3, 1, 2)


_NOT_FINITE = "The generator gave values that are not finite, so they were not saved. Try --precision fp32."


def _load(name: str, sampler: Sampler) -> Any:
    try:
        import diffusers
    except ImportError:
        raise EpsballError("generate needs diffusers: pip install 'epsball[diffusion]'") from None
    try:
        pipeline = diffusers.DiffusionPipeline.from_pretrained(name)
    except Exception as error:  # diffusers and its HTTP client each raise their own types
        raise Unavailable(f"Could not load the diffusion model {name!r}: {first_line(error)}") from error
    unet = getattr(pipeline, "unet", None)
    unconditional = isinstance(unet, diffusers.UNet2DModel) and unet.class_embedding is None
    require(unconditional, f"{name} is not an unconditional diffusion model.")
    scheduler = getattr(diffusers, sampler.scheduler).from_config(pipeline.scheduler.config, **sampler.options)
    if hasattr(pipeline, "vqvae"):  # it works on latents, which only its own pipeline decodes
        pipeline.scheduler = scheduler
        return pipeline
    return diffusers.DDPMPipeline(unet, scheduler)


def _tune(unet: Any, dtype: torch.dtype, device: torch.device) -> None:
    """Only the network runs in low precision. The sampler's own sums stay in fp32."""
    routes, forward = Routes(dtype, head=id(unet.conv_out.weight)), unet.forward

    def tuned(*arguments: Any, **options: Any) -> Any:
        with routes, torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            output = forward(*arguments, **options)
        output.sample = output.sample.float().contiguous()
        # The pipeline's clamp would turn an infinity into white, and leaves NaN to be noticed.
        output.sample.nan_to_num_(torch.nan, torch.nan, torch.nan)
        return output

    unet.forward = tuned
