"""The options that every job takes, and the record of them that every result carries."""

import platform
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import torch

from epsball.models.runtime import Device
from epsball.models.surrogate import Surrogate
from epsball.threat import Threat


@dataclass(frozen=True)
class Settings:
    seed: int = 0
    batch_size: int | None = None
    precision: str = "auto"
    device: Device = None
    allow_low_accuracy: bool = False


def provenance(threat: Threat, settings: Settings, surrogate: Surrogate) -> dict[str, Any]:
    device = surrogate.classifier.device
    processor = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    return {
        "norm": threat.norm,
        "eps": threat.eps,
        "eps_label": threat.label,
        "seed": settings.seed,
        "precision": str(surrogate.dtype).removeprefix("torch."),
        "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else processor,
        "versions": {"epsball": version("epsball"), "torch": torch.__version__},
    }
