"""Reading users' text files, and writing files that a kill cannot leave half-written."""

import os
from pathlib import Path

from epsball.runtime.distributed import process_group
from epsball.runtime.messages import EpsballError

RESULT_MARKER = "epsball-job.json"
"""Marks a folder of results, which may lie inside a folder of data without being part of it."""
CARD = "model.json"
"""Marks a folder that holds a trained model."""


def write_atomically(path: Path, content: bytes | memoryview) -> None:
    scratch = path.with_name(f".{path.name}.{process_group().rank}.unfinished")
    try:
        with scratch.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def read_text(path: Path, most_bytes: int, kind: str) -> str:
    """UTF-8, with or without a byte-order mark, and with any line ends."""
    try:
        if (size := path.stat().st_size) > most_bytes or not path.is_file():
            raise EpsballError(f"{path} has {size:,} bytes, and a {kind} is a file of at most {most_bytes:,}.")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise EpsballError(
            f"{path} is not UTF-8 text. Save it as UTF-8; a spreadsheet calls that 'CSV UTF-8'."
        ) from None
    except OSError as error:
        raise EpsballError(f"Cannot read the {kind} {path}: {error.strerror}.") from None
