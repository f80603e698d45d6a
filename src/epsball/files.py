"""Writing files that a kill cannot leave half-written."""

import os
from pathlib import Path


def write_atomically(path: Path, content: bytes | memoryview) -> None:
    scratch = path.with_name(f".{path.name}.unfinished")
    try:
        with scratch.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
