"""Everything about a study that can be checked before any work, and without running a user's code."""

from pathlib import Path

from epsball.attacks.attack import Attack
from epsball.attacks.catalogue import FILE_PART, parse_attack
from epsball.core.threats import parse_amount, parse_threat
from epsball.data.class_lists import read_class_names
from epsball.models.loading.load import check_name
from epsball.models.loading.names import python_file, split_name
from epsball.models.loading.trained import read_card
from epsball.runtime.files import CARD
from epsball.runtime.messages import EpsballError, Unavailable, note, require, silenced, unknown
from epsball.study.cells import Cell, Named, inside
from epsball.study.resources import Resources
from epsball.study.schema import DATA_KEYS, MODEL_KEYS, Study
from epsball.training.recipes import DEFAULT, parse_recipe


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
                identity = (
                    named.text,
                    key,
                    cell.kind,
                    *(cell.options.get(name) for name in ("split", "skip", "limit")),
                )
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
        raise EpsballError(f"{error} Or give --data {named.text}=PATH.") from None


def attacks_of(cell: Cell) -> list[Attack]:
    """Without any parts from the user's own files, which are not run yet."""
    size = cell.options.get("step_size") and parse_amount(cell.options["step_size"], "The step size")
    attacks = (parse_attack(FILE_PART.sub("", name)) for name in cell.attacks)
    return [attack.with_steps(cell.options.get("steps"), size, cell.options.get("passes")) for attack in attacks]


def _check_options(cell: Cell, resources: Resources) -> None:
    options = cell.options
    with inside(cell.kind, cell.step, "attacks" if cell.kind == "transfer" else "attack"):
        attacks = attacks_of(cell)
        for file in (resources.path(found[1]) for name in cell.attacks for found in FILE_PART.finditer(name)):
            require(file.is_file(), f"There is no Python file at {file}.")
            note(f"This study runs the Python file {file}.")
    with inside(cell.kind, cell.step, "eps"):
        budgets = options.get("eps") if isinstance(options.get("eps"), list) else [options.get("eps")]
        threats = [parse_threat(eps, options.get("norm", "linf")) for eps in budgets or ()]
        for attack in attacks:
            require(threats[0].norm in attack.search.norms, f"{attack.name} does not work under {threats[0].norm}.")
    with inside(cell.kind, cell.step, "aim"):
        if not (aim := options.get("aim", "0")).isdecimal() and aim not in ("least-likely", "table"):
            raise unknown("aim", aim, ["least-likely", "table", "a class number"])
    with inside(cell.kind, cell.step, "heads"):
        for named in cell.named("heads"):
            require(named.text[0] == "@" or resources.heads(named).is_file(), f"There is no file {named.text}.")
    with inside(cell.kind, cell.step, "recipe"):
        kinds = {phase.examples for phase in parse_recipe(options.get("recipe", DEFAULT))}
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
