"""Reading users' text files and our own records, and writing files that a kill cannot leave half-written."""

import json
import os
from pathlib import Path
from typing import Any

from epsball.runtime.distributed import process_group
from epsball.runtime.messages import EpsballError, require

RESULT_MARKER = "epsball-job.json"
"""Marks a folder of results, which may lie inside a folder of data without being part of it."""
CARD = "model.json"
"""Marks a folder that holds a trained model."""


class Unreadable(EpsballError):
    """A file of epsball's is missing or damaged."""


def read_stored(path: Path, newest_version: int) -> dict[str, Any]:
    """A JSON file that epsball wrote."""
    try:
        stored: dict[str, Any] = json.loads(path.read_bytes())
        is_newer = stored["format_version"] > newest_version
    except ValueError as error:
        raise Unreadable(f"{path} is damaged. Run the command that wrote it again.") from error
    except (OSError, KeyError, TypeError) as error:
        raise Unreadable(f"{path.parent} holds no readable {path.name} from epsball.") from error
    require(not is_newer, f"{path.parent} was written by a newer epsball. Upgrade it.")
    return stored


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
