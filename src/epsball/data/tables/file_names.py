"""Finding the image that a table's cell names."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath

from epsball.data.dataset import Label
from epsball.data.formats.folders import is_file_name


def as_number(text: str) -> Label:
    """Spreadsheets may write the number 12 as 12.0, 12,00 or 1.2E+01. Other text is left as it is."""
    if re.fullmatch(r"[+-]?\d{1,15}([.,]\d{1,2}|\.0+|([.,]\d+)?[eE][+-]?\d\d?)?", text):
        number = float(text.replace(",", "."))
        return int(number) if number.is_integer() else text
    return text


@dataclass(frozen=True)
class FileIndex:
    names: Sequence[str]

    @cached_property
    def _files(self) -> dict[Label, list[str]]:
        """By every way of writing them: each tail of their path, with and without the suffix, and their number."""
        files: dict[Label, list[str]] = defaultdict(list)
        for name in self.names:
            parts = _plain(name).split("/")
            for tail in ("/".join(parts[start:]) for start in range(len(parts))):
                files[tail].append(name)
                files[tail.rpartition(".")[0]].append(name)
            if (stem := parts[-1].rpartition(".")[0]).isdecimal():
                files[int(stem)].append(name)
        return files

    def matches(self, written: str) -> list[str]:
        plain = _plain(written)
        if matches := self._files.get(plain) or self._files.get(str(PurePosixPath(plain))):
            return [written] if written in matches else matches
        if isinstance(number := as_number(written), int):  # a spreadsheet drops an id's leading zeros
            return self._files.get(number, [])
        # The path may start outside the folder, as an absolute one does; it must then end in a file's whole name.
        path = PurePosixPath(plain)
        for tail in ("/".join(path.parts[start:]) for start in range(1, len(path.parts))):
            if matches := [name for name in self._files.get(tail, []) if _plain(name) == tail]:
                return matches
        # An attack's output is PNG whatever its input was, and is scored with the input's table.
        converted = self._files.get(str(path).rpartition(".")[0], []) if is_file_name(plain) else []
        return [name for name in converted if name.endswith(".png")]


def _plain(name: str) -> str:
    """macOS decomposes accents in file names, and Windows ignores case and writes backslashes."""
    return unicodedata.normalize("NFKC", name).replace("\\", "/").casefold()
