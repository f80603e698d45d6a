"""Everything about a study that can be checked before any work, and without running a user's code."""

from pathlib import Path

from epsball.api.declaring import several
from epsball.api.transfer_job import parse_attacks
from epsball.attacks.attack import Attack
from epsball.attacks.catalogue import without_files
from epsball.core.grammar import FILE_PART
from epsball.core.threats import parse_amount, parse_threat
from epsball.data.class_lists import read_class_names
from epsball.models.loading.load import check_name
from epsball.models.loading.names import python_file, split_name
from epsball.models.loading.trained import read_card
from epsball.runtime.files import CARD
from epsball.runtime.messages import EpsballError, Unavailable, note, option, require, silenced, unknown
from epsball.study.cells import Cell, Named, inside
from epsball.study.resources import Resources
from epsball.study.schema import DATA_KEYS, MODEL_KEYS, OPTIONS, SUBSET_KEYS, Study
from epsball.training.recipes import parse_recipe


def check(study: Study, cells: list[Cell], resources: Resources) -> None:
    for name, entry in study.models.items():
        require(bool(entry.model or entry.needs), f"models.{name} needs the key 'model'.")
    for name, data in study.data.items():
        require(bool(data.path or data.needs), f"data.{name} needs the key 'path'.")
    checked: set[str] = set()
    for cell in cells:
        _check_options(cell, resources)
        for key in MODEL_KEYS:
            for named in (one for one in cell.named(key) if one.text not in checked):
                with inside(cell.kind, cell.step, key):
                    _check_model(study, named, resources)
                checked.add(named.text)


def count_images(cells: list[Cell], resources: Resources, strict: bool) -> dict[str, int | str]:
    """Opens all the data. Gives each cell's number of images by its folder, or unless `strict`, why that is unknown."""
    counts: dict[str, int | str] = {}
    opened: dict[object, int | str] = {}
    for cell in cells:
        counts[cell.folder] = cell.options.get("count", 0)
        for key in reversed(DATA_KEYS):
            for named in cell.named(key):
                identity = (named.text, key, cell.kind, *map(cell.options.get, SUBSET_KEYS))
                if identity not in opened and not named.text.startswith("@"):
                    opened[identity] = _count(named, cell, key, resources, strict)
                counts[cell.folder] = opened.get(identity) or counts[named.text[1:]]
    return counts


def _count(named: Named, cell: Cell, key: str, resources: Resources, strict: bool) -> int | str:
    if not strict and (reason := resources.data_obstacle(named)):
        return reason
    try:
        with inside(cell.kind, cell.step, key), silenced():
            return len(resources.data(named, cell, key))
    except Unavailable as error:
        raise EpsballError(f"{error} Or give {option('data')} {named.text}=PATH.") from None


def attacks_of(cell: Cell) -> list[Attack]:
    """With stand-ins for the parts in the user's own files, which are not run yet."""
    shared = {key: cell.options.get(key) for key in ("steps", "passes", "step_size")}
    return parse_attacks([without_files(name) for name in cell.attacks], **shared)


def _announce_files(text: str, resources: Resources) -> None:
    for file in (resources.path(found[1]) for found in FILE_PART.finditer(text)):
        require(file.is_file(), f"There is no Python file at {file}.")
        note(f"This study runs the Python file {file}.")


def _check_threat(cell: Cell, attacks: list[Attack], eps: str | None, norm: str) -> None:
    if FILE_PART.match(norm):  # only its file knows more
        require(eps is not None, f"{norm} needs a budget.")
        parse_amount(str(eps), "eps")
        return
    threat = parse_threat(eps, norm)
    for name, attack in zip(cell.attacks, attacks, strict=True):
        is_stand_in = FILE_PART.match(name) is not None
        require(is_stand_in or attack.search.fits(threat), f"{attack.name} does not work under {threat.norm}.")


def _check_options(cell: Cell, resources: Resources) -> None:
    options = cell.options
    with inside(cell.kind, cell.step, "attack" if cell.kind == "attack" else "attacks"):
        attacks = attacks_of(cell)
        for name in cell.attacks:
            _announce_files(name, resources)
    if "norm" in OPTIONS[cell.kind]:
        norm = cell.value("norm") or "linf"
        with inside(cell.kind, cell.step, "norm"):
            _announce_files(norm, resources)
        with inside(cell.kind, cell.step, "eps"):
            for eps in several(cell.value("eps")):
                _check_threat(cell, attacks, eps, norm)
    if cell.kind == "generate" and (file := python_file(resources.model_entry(cell.value("generator")).model or "")):
        note(f"This study runs the Python file {file}.")
    with inside(cell.kind, cell.step, "aim"):
        if not (aim := options.get("aim", "0")).isdecimal() and aim not in ("least-likely", "table"):
            raise unknown("aim", aim, ["least-likely", "table", "a class number"])
    with inside(cell.kind, cell.step, "heads"):
        for named in cell.named("heads"):
            require(named.text[0] == "@" or resources.heads(named).is_file(), f"There is no file {named.text}.")
    with inside(cell.kind, cell.step, "recipe"):
        kinds = {phase.examples for phase in parse_recipe(cell.value("recipe"))} if cell.kind == "train" else set()
        require("generated" not in kinds or "generated" in options, "It needs the key 'generated'.")
        require(("transferred" in kinds) == ("source" in options), "'transferred' and the key 'source' go together.")


def _check_model(study: Study, named: Named, resources: Resources) -> None:
    for written, entry in resources.entries(named):
        if written.startswith("@") or not entry.model:
            continue
        require(entry.weights is None or Path(entry.weights).exists(), f"There are no weights at {entry.weights}.")
        if entry.classes:
            read_class_names(Path(entry.classes))
        for name in split_name(entry.model)[0]:
            check_name(name, aliases=study.models)
            architecture = read_card(Path(name))["architecture"] if Path(name, CARD).is_file() else name
            if file := python_file(architecture or ""):
                note(f"This study runs the Python file {file}.")
