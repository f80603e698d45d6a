"""The files from which an interrupted run carries on."""

import io
from pathlib import Path

import torch

from epsball.files import CARD, write_atomically
from epsball.messages import note, require
from epsball.models import trained
from epsball.team import team
from epsball.training.loop import Trainer

FORMAT_VERSION = 1
RESUME = "resume.pt"
FILES = (RESUME, CARD, trained.BEST, trained.LAST)


def save(trainer: Trainer, folder: Path) -> None:
    """The one file that resuming reads is replaced in one step, so a kill cannot mix two epochs."""
    if not team().leads:
        return
    buffer = io.BytesIO()
    torch.save({"format_version": FORMAT_VERSION, **trainer.state_dict()}, buffer)
    write_atomically(folder / RESUME, buffer.getbuffer())
    _save_weights(trainer, folder)


def resume(trainer: Trainer, folder: Path) -> None:
    if not (folder / RESUME).exists():
        return
    state = torch.load(folder / RESUME, "cpu", weights_only=True)
    require(state["format_version"] <= FORMAT_VERSION, f"{folder} was written by a newer epsball. Upgrade it.")
    trainer.load_state_dict(state)
    team().lead(lambda: _save_weights(trainer, folder))
    note(f"Carrying on after epoch {len(trainer.history)}.")


def _save_weights(trainer: Trainer, folder: Path) -> None:
    trained.write_weights(folder / trained.BEST, trainer.weights["best"])
    trained.write_weights(folder / trained.LAST, trainer.weights["last"])
