"""The options that every job takes, and the record of them that every result carries."""

import platform
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import torch

from epsball.core.threats import Threat
from epsball.models.fast.model import FastModel
from epsball.runtime.devices import Device


@dataclass(frozen=True)
class Settings:
    seed: int = 0
    batch_size: int | None = None
    precision: str = "auto"
    device: Device = None
    allow_low_accuracy: bool = False


def provenance(threat: Threat, settings: Settings, fast_model: FastModel) -> dict[str, Any]:
    device = fast_model.classifier.device
    processor = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    return {
        "norm": threat.norm,
        "eps": threat.eps,
        "eps_label": threat.label,
        "seed": settings.seed,
        "precision": str(fast_model.dtype).removeprefix("torch."),
        "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else processor,
        "versions": {"epsball": version("epsball"), "torch": torch.__version__},
    }
