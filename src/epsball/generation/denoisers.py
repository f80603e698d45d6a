"""The kinds of diffusion model, behind what the samplers need of them."""

import math
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from epsball.generation import pipelines
from epsball.models.fast.mode import FastOpsMode
from epsball.models.loading.names import python_file
from epsball.runtime.messages import require
from epsball.runtime.user_files import built_from


class Denoiser(ABC):
    network: nn.Module
    shape: tuple[int, ...]
    """Of one sample, which may be a latent."""
    noise_range: tuple[float, float]
    classes: int
    """How many it can be asked for; 0 if it is unconditional."""
    class_names: list[str] | None = None
    dtype = torch.float32

    @abstractmethod
    def __call__(self, noisy: Tensor, sigma: float, conditions: Tensor | None) -> Tensor:
        """Its estimate of the clean sample, given that sample plus noise of deviation `sigma`."""

    def decoded(self, samples: Tensor) -> Tensor:
        """Images in about [-1, 1]."""
        return samples

    def settings(self) -> dict[str, str]:
        """A hash of each thing that decides the images, apart from the network's weights."""
        return {}


def load(name: str, device: torch.device, dtype: torch.dtype, guidance: float) -> Denoiser:
    if file := python_file(name):
        network = built_from(Path(file).expanduser(), name.rpartition(":")[2], lambda build: build())
        denoiser: Denoiser = EdmNetwork(network, name, device)
    else:
        pipeline = pipelines.load(name).to(device)
        denoiser = (EdmPipeline if pipelines.is_edm(pipeline) else DdpmPipeline)(pipeline, device, dtype, guidance)
    can_guide = isinstance(denoiser, Pipeline) and denoiser.is_dit
    require(guidance == 1 or can_guide, f"Guidance needs a DiT, whose class for 'no class' is known. {name} is none.")
    return denoiser


class EdmNetwork(Denoiser):
    """A network with the interface of EDM's own code. It chooses its own precision, and asserts that it gets it."""

    def __init__(self, network: Any, name: str, device: torch.device) -> None:
        needed = ("img_channels", "img_resolution", "label_dim")
        require(
            isinstance(network, nn.Module) and all(hasattr(network, key) for key in needed),
            f"{name} must return an EDM network: a module with {', '.join(needed)}, called as net(x, sigma, labels).",
        )
        require(network.img_channels in (1, 3), f"{name} makes {network.img_channels} channels, not 1 or 3.")
        self.network = network.to(device).eval()
        self.shape = (network.img_channels, network.img_resolution, network.img_resolution)
        self.noise_range = (getattr(network, "sigma_min", 0.0), getattr(network, "sigma_max", math.inf))
        self.classes = network.label_dim

    def __call__(self, noisy: Tensor, sigma: float, conditions: Tensor | None) -> Tensor:
        one_hot = None if conditions is None else F.one_hot(conditions, self.classes).float()
        clean: Tensor = self.network(noisy, noisy.new_full((len(noisy),), sigma), one_hot)
        return clean.float()


class Pipeline(Denoiser):
    """The parts of a diffusers pipeline."""

    def __init__(self, pipeline: Any, device: torch.device, dtype: torch.dtype, guidance: float) -> None:
        self.pipeline = pipeline
        self.network = network = pipelines.network_of(pipeline)
        self.is_dit = hasattr(pipeline, "transformer")
        self.dtype = dtype
        config = network.config
        size = config.sample_size
        self.shape = (config.in_channels, *((size, size) if isinstance(size, int) else size))
        self.classes = (config.num_embeds_ada_norm if self.is_dit else config.num_class_embeds) or 0
        self.class_names = pipelines.class_names(pipeline, self.classes)
        self._guidance = guidance
        self._device = device
        self._fast_ops = FastOpsMode(dtype, head=id((network.proj_out_2 if self.is_dit else network.conv_out).weight))

    def output(self, samples: Tensor, time: Tensor, conditions: Tensor | None) -> Tensor:
        """What the network predicts, and after that any channels for the variance."""
        output = self._run(samples, time, conditions)
        if conditions is not None and self._guidance != 1:
            unconditional = self._run(samples, time, torch.full_like(conditions, self.classes))
            channels = slice(self.shape[0])
            output[:, channels] = unconditional[:, channels].lerp(output[:, channels], self._guidance)
        return output

    def _run(self, samples: Tensor, time: Tensor, conditions: Tensor | None) -> Tensor:
        """Only the network runs in low precision. The sampler's own sums stay in fp32."""
        time = time.to(self._device)
        with self._fast_ops, torch.autocast(self._device.type, self.dtype, enabled=self.dtype != torch.float32):
            output: Tensor = self.network(samples, time.expand(len(samples)), class_labels=conditions).sample
        # The sampler's clipping would turn an infinity into white, and leaves NaN to be noticed.
        return output.float().contiguous().nan_to_num_(torch.nan, torch.nan, torch.nan)

    def decoded(self, samples: Tensor) -> Tensor:
        decoder = pipelines.decoder_of(self.pipeline)
        return samples if decoder is None else decoder.decode(samples / decoder.config.scaling_factor).sample

    def settings(self) -> dict[str, str]:
        return pipelines.settings(self.pipeline)


class DdpmPipeline(Pipeline):
    """Trained on numbered time steps, at each of which signal and noise have a joint variance of 1."""

    def __init__(self, pipeline: Any, device: torch.device, dtype: torch.dtype, guidance: float) -> None:
        super().__init__(pipeline, device, dtype, guidance)
        signal = pipeline.scheduler.alphas_cumprod.double().cpu().clamp_min(1e-12)
        self._sigmas = ((1 - signal) / signal).sqrt().numpy()
        self.noise_range = (float(self._sigmas[0]), float(self._sigmas[-1]))

    def __call__(self, noisy: Tensor, sigma: float, conditions: Tensor | None) -> Tensor:
        time = np.interp(math.log(sigma), np.log(self._sigmas), np.arange(len(self._sigmas)))
        scale = 1 / math.hypot(1, sigma)
        output = self.output(scale * noisy, torch.tensor(float(time)), conditions)[:, : self.shape[0]]
        match self.pipeline.scheduler.config.get("prediction_type", "epsilon"):
            case "epsilon":
                return noisy - sigma * output
            case "v_prediction":
                return scale**2 * noisy - sigma * scale * output
        return output


class EdmPipeline(Pipeline):
    """Trained with EDM's preconditioning, which its scheduler holds."""

    def __init__(self, pipeline: Any, device: torch.device, dtype: torch.dtype, guidance: float) -> None:
        super().__init__(pipeline, device, dtype, guidance)
        self.noise_range = (pipeline.scheduler.config.sigma_min, pipeline.scheduler.config.sigma_max)

    def __call__(self, noisy: Tensor, sigma: float, conditions: Tensor | None) -> Tensor:
        scheduler = self.pipeline.scheduler
        output = self.output(
            scheduler.precondition_inputs(noisy, sigma), scheduler.precondition_noise(sigma), conditions
        )
        clean: Tensor = scheduler.precondition_outputs(noisy, output[:, : self.shape[0]], sigma)
        return clean
