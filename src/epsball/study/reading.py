"""From a study's name or file to a checked `Study`, with errors that name the key."""

import os
import re
import tomllib
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from epsball.api.declaring import several
from epsball.runtime.files import read_text
from epsball.runtime.messages import EpsballError, require, unknown
from epsball.study.schema import STEPS, DataEntry, ModelEntry, Published, Section, Study, StudyFile

BUNDLED = {path.stem: path for path in sorted(Path(__file__).with_name("bundled").glob("*.toml"))}
MOST_BYTES = 2**20

_NAMED_BY_THE_USER = ("data", "models", "sweep", "rows")


def read_study(name: str | os.PathLike[str]) -> tuple[Study, Path]:
    """The study, and the folder that its paths start from."""
    path = Path(name).expanduser()
    if not os.path.isfile(path):
        require(path.suffix.lower() != ".toml", f"There is no study file at {path}.")
        if (bundled := str(name).strip().lower()) not in BUNDLED:
            raise unknown("study", str(name), BUNDLED)
        return _parsed(BUNDLED[bundled]), Path()
    return _parsed(path), path.parent


def _parsed(path: Path) -> Study:
    try:
        written = _tidy(tomllib.loads(read_text(path, MOST_BYTES, "study file").replace("\xa0", " ")))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise EpsballError(
            f'{path} is not TOML: {error}. Text goes in straight quotes, as in eps = "8/255", and a path with '
            "backslashes in single ones."
        ) from None
    try:
        study = StudyFile.model_validate(written)
    except ValidationError as errors:
        # A mistyped key also leaves the right one missing, and says more.
        first = min(errors.errors(), key=lambda error: error["type"] != "extra_forbidden")
        raise EpsballError(f"{path}: {_explained(first, written)}") from None
    require(bool(study.steps()), f"{path} has no steps. Add one, such as [[evaluate]] or [[transfer]].")
    return study


def _tidy(value: Any, keeps_keys: bool = False) -> Any:
    """Keys in any letter case, and with dashes as on the command line."""
    if isinstance(value, list):
        return [_tidy(item) for item in value]
    if isinstance(value, str):
        escaped = re.search(r"[\t\b\f\r]", value) or ("\n" in value.strip() and " " not in value)
        require(not escaped, f"A backslash in {value!r} became a control character. Put the path in single quotes.")
    if not isinstance(value, dict):
        return value
    keys = [key.strip() if keeps_keys else key.strip().lower().replace("-", "_") for key in value]
    for key in keys:
        require(keys.count(key) == 1, f"The key {key!r} is given twice, in different spellings.")
    items = zip(keys, value.values(), strict=True)
    return {key: _tidy(item, not keeps_keys and key in _NAMED_BY_THE_USER) for key, item in items}


def _explained(error: Any, written: dict[str, Any]) -> str:
    top, *rest = error["loc"]
    keys = [key for key in error["loc"] if isinstance(key, str) and key != "[key]"]
    place = ""
    section: type[Section] = StudyFile
    if rest and top in STEPS:
        step = several(written[top])[rest[0]]
        called = repr(step["name"]) if isinstance(step, dict) and "name" in step else f"number {rest[0] + 1}"
        place = f"in [[{top}]] {called}: "
        section = Published if "published" in keys[:-1] else STEPS[top]
        keys = keys[1:]
    elif rest and top in ("data", "models"):
        section = DataEntry if top == "data" else ModelEntry
    key = ".".join(keys)
    if error["type"] == "extra_forbidden":
        return place + str(unknown("key", keys[-1], section.model_fields)).replace(repr(keys[-1]), repr(key), 1)
    if error["type"] == "missing":
        return f"{place}the key {key!r} is missing."
    if error["type"] == "literal_error":
        choices = re.findall(r"[\w-]+", error["ctx"]["expected"].replace(" or ", ","))
        return place + str(unknown(key, error["input"], choices))
    if error["type"] == "string_pattern_mismatch":
        return f"{place}the name {error['input']!r} may hold only letters, digits, dots, dashes and underscores."
    return f"{place}{key} cannot be {str(error['input'])[:60]!r}. {error['msg']}."
