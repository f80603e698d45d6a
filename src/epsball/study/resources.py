"""The models and data that a study's cells name."""

import os
import unicodedata
from pathlib import Path

import torch

from epsball.data.class_lists import read_class_names
from epsball.data.dataset import Dataset
from epsball.data.formats.remote import is_remote
from epsball.data.loading import NO_TABLE, dataset
from epsball.models.loading.load import load
from epsball.models.loading.names import python_file, split_name, split_weights
from epsball.models.model import Model
from epsball.runtime.distributed import process_group
from epsball.runtime.messages import Unavailable, option, require
from epsball.study.cells import Cell, Named
from epsball.study.schema import SUBSET_KEYS, DataEntry, ModelEntry, Study


class Resources:
    def __init__(self, study: Study, home: Path, out: Path, given: set[str]) -> None:
        """Paths start at `home`, apart from those in the entries that were `given` by the caller."""
        self._study = study
        self._home = home
        self._out = out
        self._given = {str(one) for one in given}
        self.missing: dict[str, str] = {}
        """Why a model, or what a cell should have made, is not to be had."""
        self._loaded: dict[tuple[str, int], Model] = {}
        self._in_use: set[tuple[str, int]] = set()

    def next_cell(self) -> None:
        """Lets go of the models that the last cell did not use."""
        self._loaded = {key: self._loaded[key] for key in self._in_use}
        self._in_use.clear()

    def entries(self, named: Named) -> list[tuple[str, ModelEntry]]:
        """Each member as it is written, and how to load it."""
        return [(member, self.model_entry(member)) for member in split_name(named.text)[0]]

    def model_entry(self, member: str) -> ModelEntry:
        if member.startswith("@"):
            return ModelEntry(model=str(self.made(member)))
        entry = _entry(self._study.models, member) or ModelEntry(model=member)
        if entry.model in self._given:
            return entry
        name, weights = split_weights(entry.model or "")
        files = {"weights": entry.weights or weights, "classes": entry.classes}
        paths = {key: file and str(self.path(file)) for key, file in files.items()}
        return entry.model_copy(update={"model": self.located(name), **paths})

    def located(self, name: str) -> str:
        """A name that may be a path or "file.py:Name", as it is written from the working directory."""
        if file := python_file(name):
            return f"{self.path(file)}:{name.rpartition(':')[2]}"
        return str(self.path(name)) if name and os.path.exists(self.path(name)) else name

    def model(self, named: Named, seed: int) -> Model:
        members = [self._member(member, entry, seed) for member, entry in self.entries(named)]
        model = load(members, name=named.name)
        model.defences = (*split_name(named.text)[1], *model.defences)
        return model

    def data(self, named: Named, cell: Cell, key: str = "data") -> Dataset:
        entry = _entry(self._study.data, named.text) or DataEntry(path=named.text)
        require(entry.path is not None, str(self.data_obstacle(named)))
        if named.text.startswith("@"):
            self._require(named.text)
            entry = DataEntry(path=str(self.made(named.text).resolve()))
        chosen = {name: cell.options[name] for name in SUBSET_KEYS if name in cell.options}
        return dataset(
            self._place(entry),
            self.path(entry.labels) if entry.labels and entry.labels.lower() != NO_TABLE else entry.labels,
            **entry.model_dump(include={"label_base", "image_column", "label_column", "split_column"}),
            training=cell.kind in ("train", "heads") and key not in ("test", "validation_data"),
            **(chosen if key == "data" else {}),
        )

    def heads(self, named: Named) -> Path:
        self._require(named.text)
        return self.made(named.text) / "heads.safetensors" if named.text.startswith("@") else self.path(named.text)

    def made(self, reference: str) -> Path:
        return self._out / reference.removeprefix("@")

    def path(self, written: str) -> Path:
        """Accents may be composed or not, depending on the system that the file or the folder came from."""
        spellings = (written, *(unicodedata.normalize(form, written) for form in ("NFC", "NFD")))
        paths = [self._home / os.path.expanduser(spelling.replace("\\", "/")) for spelling in spellings]
        return next((path for path in paths if os.path.exists(path)), paths[0])

    def data_obstacle(self, named: Named) -> str | None:
        """Why this data cannot be opened at once, if it must be supplied or downloaded."""
        entry = _entry(self._study.data, named.text) or DataEntry(path=named.text)
        if entry.path is None:
            return f"Give {option('data')} {named.text}=PATH. It needs {entry.needs}."
        return f"{entry.path} is to be downloaded, so its size is a guess." if is_remote(self._place(entry)) else None

    def _place(self, entry: DataEntry) -> str | Path:
        written = str(entry.path)
        if written in self._given or (is_remote(written) and not os.path.exists(self.path(written.split("/")[0]))):
            return written
        return self.path(written).absolute()

    def _require(self, name: str) -> None:
        if name in self.missing:
            raise Unavailable(self.missing[name])

    def _member(self, member: str, entry: ModelEntry, seed: int) -> Model:
        if not entry.model:
            self.missing[member] = f"It needs {entry.needs}. Give {option('models', flag='model')} {member}=M."
        self._require(member)
        if (key := (member, seed)) not in self._loaded:
            torch.manual_seed(seed)  # for fresh weights
            failure = None
            try:
                self._loaded[key] = load_entry(entry)
            except Unavailable as error:
                failure = str(error).splitlines()[0]
            if failures := [text for text in process_group().gather(failure) if text]:
                self.missing[member] = failures[0]
                self._require(member)
        self._in_use.add(key)
        return self._loaded[key]


def _entry[T](entries: dict[str, T], name: str) -> T | None:
    return entries.get(name) or next((entry for key, entry in entries.items() if key.lower() == name.lower()), None)


def load_entry(entry: ModelEntry) -> Model:
    options = entry.model_dump(include={"weights", "mean", "std", "size", "blocks"})
    names = read_class_names(Path(entry.classes)) if entry.classes else None
    return load(str(entry.model), pretrained=not entry.fresh, class_names=names, **options)
