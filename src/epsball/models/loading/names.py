"""Reading a model's name: members of an ensemble, a file of weights, and defences, as in "a+b=w.pt+jpeg"."""

import re
from os.path import exists, expanduser

from epsball.core.grammar import configured, terms
from epsball.models.defences import DEFENCES, Defence
from epsball.runtime.messages import require

_DEFENCE = re.compile(rf"({'|'.join(DEFENCES)})(\(.*\))?", re.IGNORECASE)


def split_name(name: str) -> tuple[list[str], list[Defence]]:
    """The members, and the defences in front of them all."""
    require(len(name) < 5000, f"A model's name cannot be {len(name)} characters long.")
    pieces = name.split("+")
    members = []
    while pieces:  # a "+" inside the path of an existing file is part of that path
        length = next((end for end in range(len(pieces), 1, -1) if _names_a_file("+".join(pieces[:end]))), 1)
        members.append("+".join(pieces[:length]).strip())
        pieces = pieces[length:]
    defences: list[Defence] = []
    while len(members) > 1 and _DEFENCE.fullmatch(members[-1]):
        ((kind, options),) = terms(re.sub(r"\s", "", members.pop()).lower(), "jpeg(quality=50)")
        defences.insert(0, configured(DEFENCES[kind], kind, options))
    require(all(members), f"Cannot read the model {name!r}. Write it like 'resnet50' or 'resnet18+resnet50+jpeg'.")
    return members, defences


def split_weights(name: str) -> tuple[str, str | None]:
    pair = re.fullmatch(r"(.+\.py:\w+|[^=]+)=([^:]+|.:.+)", name)
    return (pair[1], pair[2]) if pair and not _exists(name) else (name, None)


def python_file(name: str) -> str | None:
    file = name.rpartition(":")[0]
    return file if file.endswith(".py") else None


def _names_a_file(name: str) -> bool:
    architecture, weights = split_weights(name)
    paths = [python_file(architecture) or architecture, weights or ""]
    if python_file(architecture) and "+" in architecture.rpartition(":")[2]:
        return False
    return any("+" in path for path in paths) and all(_exists(path) for path in paths if "+" in path)


def _exists(path: str) -> bool:
    return exists(expanduser(path))
