"""The samplers by name: diffusers' schedulers, for models of DDPM's kind, and EDM's, for any."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from epsball.generation import pipelines
from epsball.generation.denoisers import DdpmPipeline, Denoiser
from epsball.generation.edm import Heun
from epsball.runtime.messages import EpsballError, option, require


@dataclass(frozen=True)
class Draw:
    """One batch: a random stream for each image, and its class if the model takes one."""

    streams: Sequence[torch.Generator]
    conditions: Tensor | None
    device: torch.device

    def noise(self, shape: tuple[int, ...]) -> Tensor:
        return torch.stack([torch.randn(shape, generator=stream) for stream in self.streams]).to(self.device)


@dataclass(frozen=True)
class Scheduled:
    scheduler: str
    steps: int
    spacing: str
    options: dict[str, Any]

    passes_per_step = 1

    def fitted_to(self, denoiser: Denoiser, name: str, steps: int | None) -> "Scheduled":
        if not isinstance(denoiser, DdpmPipeline):
            raise EpsballError(f"{name} is an EDM model, so it needs {option('sampler', 'edm')} or edm-stochastic.")
        steps = steps or self.steps
        most = denoiser.pipeline.scheduler.config.num_train_timesteps
        require(steps <= most, f"{name} was trained with {most} noise levels. Give {option('steps', most)} or fewer.")
        return replace(self, steps=steps)

    def settings(self, denoiser: Denoiser) -> dict[str, Any]:
        assert isinstance(denoiser, DdpmPipeline)
        scheduler = self._scheduler(denoiser)
        config = {key: value for key, value in scheduler.config.items() if not key.startswith("_")}
        config["trained_betas"] = denoiser.pipeline.scheduler.config.get("trained_betas")  # not our copy of them
        plain = json.loads(json.dumps(config, default=str), parse_constant=str)  # JSON has no infinity
        return {"scheduler": self.scheduler, **plain, "timesteps": scheduler.timesteps.tolist()}

    def sample(self, denoiser: Denoiser, draw: Draw) -> Tensor:
        assert isinstance(denoiser, DdpmPipeline)
        scheduler = self._scheduler(denoiser)
        uses_variance = self.scheduler == "DDPMScheduler" and scheduler.config.variance_type == "learned_range"
        samples = draw.noise(denoiser.shape)
        for time in scheduler.timesteps:
            output = denoiser.output(samples, time, draw.conditions)
            output = output if uses_variance else output[:, : denoiser.shape[0]]
            samples = scheduler.step(output, time, samples, generator=draw.streams).prev_sample
        return samples

    def _scheduler(self, denoiser: DdpmPipeline) -> Any:
        scheduler = pipelines.scheduler_for(denoiser.pipeline, self.scheduler, self.options)
        scheduler.set_timesteps(self.steps)
        if hasattr(scheduler, "set_begin_index"):  # otherwise it loses count where the first two steps share a time
            scheduler.set_begin_index(0)
        return scheduler


@dataclass(frozen=True)
class Edm:
    method: Heun

    spacing = "karras"
    passes_per_step = 2

    @property
    def steps(self) -> int:
        return self.method.steps

    def fitted_to(self, denoiser: Denoiser, name: str, steps: int | None) -> "Edm":
        return Edm(replace(self.method.within(*denoiser.noise_range), steps=steps or self.steps))

    def settings(self, denoiser: Denoiser) -> dict[str, Any]:
        return asdict(self.method) | {"noise_levels": self.method.noise_levels()}

    def sample(self, denoiser: Denoiser, draw: Draw) -> Tensor:
        return self.method.sample(partial(denoiser, conditions=draw.conditions), partial(draw.noise, denoiser.shape))


SAMPLERS: dict[str, Scheduled | Edm] = {
    "dpm-solver": Scheduled("DPMSolverMultistepScheduler", 16, "log-snr", {"use_lu_lambdas": True}),
    "ddim": Scheduled("DDIMScheduler", 50, "leading", {"timestep_spacing": "leading"}),
    "ddpm": Scheduled("DDPMScheduler", 100, "leading", {"timestep_spacing": "leading"}),
    "edm": Edm(Heun()),
    "edm-stochastic": Edm(Heun(steps=256, churn=40)),  # the paper's settings for ImageNet
}
