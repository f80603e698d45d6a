"""The files from which an interrupted run carries on."""

import io
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch.utils.serialization import config

from epsball.models.loading import trained
from epsball.runtime.devices import is_out_of_memory
from epsball.runtime.distributed import process_group
from epsball.runtime.files import CARD, write_atomically
from epsball.runtime.messages import EpsballError, first_line, note, option, require
from epsball.training.trainer import Trainer

FORMAT_VERSION = 2
_SINCE_FORMAT_1 = {"collapses": [], "is_confirmed": True}
"""Its figures stay as they were stored."""
RESUME = "resume.pt"
FILES = (RESUME, CARD, trained.BEST, trained.LAST)


def save(trainer: Trainer, folder: Path | None) -> None:
    """The one file that resuming reads is replaced in one step, so a kill cannot mix two epochs."""
    if folder is None or not process_group().is_main:
        return
    buffer = io.BytesIO()
    with config.patch("save.compute_crc32", True):  # type: ignore[attr-defined]
        torch.save({"format_version": FORMAT_VERSION, "run": trainer.identity, **trainer.state_dict()}, buffer)
    write_atomically(folder / RESUME, buffer.getbuffer())
    _save_weights(trainer, folder)


def resume(trainer: Trainer, folder: Path) -> None:
    """Writes the model's card, carries on from a state that is whole and this run's own, and mends the weights."""
    process_group().on_main(lambda: trained.write_card(folder, trainer.model))
    if not (folder / RESUME).exists():
        if (folder / trained.BEST).exists() or (folder / trained.LAST).exists():
            raise _cannot_carry_on(folder, "is missing")
        return
    state = _read_state(folder)
    require(state["format_version"] <= FORMAT_VERSION, f"{folder} was written by a newer epsball. Upgrade it.")
    if state.get("run", trainer.identity) != trainer.identity:
        raise _cannot_carry_on(folder, "belongs to another run")
    trainer.load_state_dict(_SINCE_FORMAT_1 | state)
    process_group().on_main(lambda: _save_weights(trainer, folder))
    note(f"Carrying on after epoch {len(trainer.history)}.")


def _read_state(folder: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(folder / RESUME) as archive:
            if archive.testzip() is not None:  # torch.load does not look at the checksums
                raise zipfile.BadZipFile("a checksum is wrong")
        state: dict[str, Any] = torch.load(folder / RESUME, "cpu", weights_only=True)
    except Exception as error:  # damage gives errors of many kinds, by where it lies
        if is_out_of_memory(error) or isinstance(error, PermissionError):
            raise
        raise _cannot_carry_on(folder, f"is damaged ({first_line(error)})") from error
    if not isinstance(state, dict) or "format_version" not in state:
        raise _cannot_carry_on(folder, "was not written by epsball train")
    return state


def _cannot_carry_on(folder: Path, cause: str) -> EpsballError:
    return EpsballError(
        f"{folder / RESUME} {cause}, so training cannot carry on. The weights beside it are left as they are. "
        f"Put this run's own file back, or train afresh: give {option('overwrite', True)}, or choose another "
        f"{option('out')}."
    )


def _save_weights(trainer: Trainer, folder: Path) -> None:
    trained.write_weights(folder / trained.BEST, trainer.weights["best"])
    trained.write_weights(folder / trained.LAST, trainer.weights["last"])
