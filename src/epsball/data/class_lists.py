"""A file that lists a model's class names in order."""

import ast
import csv
import json
import re
from itertools import product
from pathlib import Path
from typing import Any

from epsball.data.tables.headers import MOST_TITLE_ROWS, plain
from epsball.runtime.files import read_text
from epsball.runtime.messages import EpsballError, first_line, require

WORDNET_ID = re.compile(r"n\d{8}")
MOST_BYTES = 2**24

_SEPARATORS = "\t;,|"
_GAP = r"[\s,;:|=]"
_NUMBER_FIRST = re.compile(rf"\"?(?P<number>\d{{1,9}})(\.0+)?\"?([.)]|\s+-\s|{_GAP}){_GAP}*(?P<name>.+)")
_NUMBER_LAST = re.compile(rf"(?P<name>.*[^\s,;:|=]){_GAP}+\"?(?P<number>\d{{1,9}})(\.0+)?\"?")
_ID_FIRST = re.compile(rf"\"?({WORDNET_ID.pattern})\"?{_GAP}+(.+)")
_NAME_HEADER = re.compile(r"(class(es)?|labels?|names?|category|categories|description)+")
_NUMBER_HEADER = re.compile(r"(class|label|category)?(id|index|idx|number|no|wnid|synset)")
_NOT_A_CLASS = re.compile(rf"# .*|```.*|sep=.?|[\s{_SEPARATORS}=-]{{2,}}|")


def read_class_names(path: Path) -> list[str]:
    """A WordNet id that is written before a name becomes its last synonym, so that labels can use either."""
    text = read_text(path, MOST_BYTES, "list of classes").replace("\xa0", " ").strip()
    require(bool(text), f"{path} is empty. List the classes in order, one a line.")
    structured = path.suffix.lower() == ".json" or text.startswith("{") or re.match(r"\[\s*[\"'\[{]", text)
    names = _from_structure(_parsed(text, path), path) if structured else _from_lines(text, path)
    require(bool(names) and all(names), f"{path} has a class with no name. List the classes in order, one a line.")
    return names


def without_id(name: str) -> str:
    return re.sub(rf", {WORDNET_ID.pattern}$", "", name)


def _parsed(text: str, path: Path) -> Any:
    """JSON, or the Python literal that `print` gives."""
    try:
        return ast.literal_eval(text) if re.match(r"[\[{\s]*[\d']", text) else json.loads(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise EpsballError(f"{path} is not JSON: {first_line(error)}.") from None


def _from_structure(value: Any, path: Path) -> list[str]:
    if isinstance(value, dict):
        for key in ("id2label", "class_names", "classes", "names", "labels"):
            if isinstance(value.get(key), list | dict):
                return _from_structure(value[key], path)
        if all(str(key).isdecimal() for key in value):
            return _by_number([(int(key), _name(name, path)) for key, name in value.items()], path)
        if all(isinstance(number, int) for number in value.values()):
            return _by_number([(number, str(name)) for name, number in value.items()], path)
        if all(WORDNET_ID.fullmatch(str(key)) for key in value):
            return [_name([key, name], path) for key, name in value.items()]
    require(isinstance(value, list), f"{path} must hold a list of class names, or map class numbers to names.")
    return [_name(name, path) for name in value]


def _name(value: Any, path: Path) -> str:
    if isinstance(value, list) and len(value) == 2 and WORDNET_ID.fullmatch(str(value[0])):
        return f"{value[1]}, {value[0]}"
    require(isinstance(value, str | int), f"{path} has {str(value)[:60]} in place of a class's name.")
    return str(value).strip()


def _from_lines(text: str, path: Path) -> list[str]:
    lines = [line.strip() for line in text.splitlines() if not _NOT_A_CLASS.fullmatch(line.strip())]
    lines = [line.strip(" " + _SEPARATORS) for line in _below_header(lines, path)]
    lines = [line for line in lines if line]
    if len(lines) == 1:
        separator = next((mark for mark in _SEPARATORS if mark in lines[0]), " ")
        lines = [cell.strip() for cell in next(csv.reader(lines, delimiter=separator, skipinitialspace=True))]
    for form in (_NUMBER_FIRST, _NUMBER_LAST):
        numbered = [(int(found["number"]), _unquoted(found["name"])) for found in map(form.fullmatch, lines) if found]
        # Numbers that do not count the lines are part of the names, as in "20 km/h" and "type 1".
        distinct = len({name for _, name in numbered})
        if len(numbered) == len(lines) > 1 and min(numbered)[0] <= 1 and 2 * distinct > len(lines):
            return _by_number(numbered, path)
    return [_unquoted(line) for line in lines]


def _below_header(lines: list[str], path: Path) -> list[str]:
    """A table with a header is cut down to each class's number or id, and its name."""
    for at, separator in product(range(len(lines[:MOST_TITLE_ROWS])), _SEPARATORS + " "):
        keys = [plain(cell) for cell in lines[at].split(separator)]
        named = [column for column, key in enumerate(keys) if _NAME_HEADER.fullmatch(key)]
        known = [column for column, key in enumerate(keys) if column in named or _NUMBER_HEADER.fullmatch(key)]
        if not named or not (len(known) > 1 or at == 0):
            continue
        if separator == " " or sum(map(bool, keys)) == 1:
            if len(known) == sum(map(bool, keys)):
                return lines[at + 1 :]
            continue
        rows = list(csv.reader(lines[at + 1 :], delimiter=separator, skipinitialspace=True))
        if rows and len(known) > 1:
            require(all(len(row) <= len(keys) for row in rows), f"A line of {path} has more cells than the header.")
            return [_entry([row[column].strip() for column in known if column < len(row)]) for row in rows]
    return lines


def _entry(cells: list[str]) -> str:
    numbers = [cell for cell in cells if re.fullmatch(r"\d+(\.0+)?", cell)]
    ids = [cell for cell in cells if WORDNET_ID.fullmatch(cell)]
    names = [cell for cell in cells if cell not in (*numbers, *ids)]
    return " ".join([*numbers[:1], *ids[:1], *names[:1]])


def _unquoted(text: str) -> str:
    if found := _ID_FIRST.fullmatch(text):
        return f"{_unquoted(found[2])}, {found[1]}"
    quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "\"'"
    return text[1:-1].replace('""', '"').strip() if quoted else text


def _by_number(numbered: list[tuple[int, str]], path: Path) -> list[str]:
    numbered = sorted(numbered)
    first = 1 if numbered and numbered[0][0] == 1 else 0
    for expected, (number, name) in enumerate(numbered, first):
        require(
            number == expected,
            f"{path} gives {name!r} the number {number}, where {expected} is due. List every class once.",
        )
    return [name for _, name in numbered]
