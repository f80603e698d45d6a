"""Choosing among a data set's training, validation and test parts."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import PurePath
from typing import TypeVar

from epsball.data.dataset import Dataset, Label
from epsball.data.request import Request
from epsball.runtime.messages import EpsballError, note, silenced, unknown

P = TypeVar("P", bound=PurePath)
Opener = Callable[[], Dataset | None]
"""Gives None if the split turns out to have no images."""

UNSPLIT = "other"
KINDS = {
    **dict.fromkeys(("test", "testing", "testset"), "test"),
    **dict.fromkeys(("validation", "valid", "val", "valset", "dev", "eval", "holdout"), "val"),
    **dict.fromkeys(("train", "training", "trainset"), "train"),
}
"""The words for a split, in the order in which they are preferred for scoring."""

_FILLER = {"image", "images", "img", "imgs", "jpeg", "jpg", "png", "photos", "pictures", "data", "dataset", "set"}
_FILLER |= {"part", "batch", "files", "raw", "all", "v"}


def words(name: str) -> list[str]:
    """ "trainLabels_2017" has "train" and "labels"."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+", name)]


def split_name(written: str) -> str:
    """In lower case, with the words of "PublicTest" still apart."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", written.strip()).lower()


def kind_of(name: str) -> str | None:
    """ "train", "val" or "test", if the name mentions exactly one."""
    kinds = {KINDS[word] for word in words(name) if word in KINDS}
    return kinds.pop() if len(kinds) == 1 else None


def _theme(name: str) -> tuple[str, ...]:
    return tuple(word for word in words(name) if word not in KINDS and word not in _FILLER)


def names_no_class(name: str) -> bool:
    """Whether a folder's name only says that it holds images, as "Images", "test1" and "images_002" do."""
    return bool(words(name)) and not _theme(name)


def split_folders(names: Collection[str]) -> list[str]:
    """Those that are splits and not classes.

    "seg_train" is one because "seg_test" lies beside it. A lone "train" among others is the kind that runs on rails.
    """
    by_theme = defaultdict(list)
    for name in filter(kind_of, names):
        by_theme[_theme(name)].append(name)
    paired = any(len({kind_of(name) for name in group}) > 1 for group in by_theme.values())
    one_of_each = len({kind_of(name) for name in names} - {None}) == len(names) > 1
    if paired or one_of_each or len(by_theme[()]) > 1 or all(map(names_no_class, names)):
        return [name for name in names if kind_of(name)]
    return []


def by_split(files: Sequence[P], wanted: str | None) -> dict[str, list[P]]:
    """Files by the split that their name or their folder's mentions."""
    splits = defaultdict(list)
    for path in files:
        mentioned = [*re.split(r"[\W_]", path.stem.lower()), path.parent.name.lower()]
        found = (word for word in mentioned if word in KINDS or word == (wanted or "").lower() != "")
        splits[next(found, UNSPLIT)].append(path)
    return dict(splits)


def in_order(names: Collection[str], request: Request) -> list[str]:
    """The splits that can serve a request, best first."""
    if request.split is not None:
        wanted = request.split.strip().lower()
        same = [name for name in names if name.replace("_", "") == wanted.replace("_", "")]
        alike = [name for name in names if wanted in KINDS and kind_of(name) == KINDS[wanted]]
        return same or alike
    kinds = ("train", "test", "val") if request.training else ("test", "val", "train")
    plain_first = sorted(names, key=lambda name: (list(KINDS).index(name) if name in KINDS else len(KINDS), name))
    ranked = [name for kind in kinds for name in plain_first if kind_of(name) == kind]
    return ranked + [name for name in names if name == UNSPLIT]


def choose(openers: Mapping[str, Opener], request: Request) -> Dataset:
    data = choose_if_any(openers, request)
    if data is None:
        raise no_such_split(request, openers)
    return data


def no_such_split(request: Request, names: Collection[str]) -> EpsballError:
    if splits := [name for name in names if name != UNSPLIT]:
        return unknown("split", request.split, splits)
    return EpsballError(f"The data has no split {request.split!r}. Leave out --split, or give --split-column.")


def choose_if_any(openers: Mapping[str, Opener], request: Request) -> Dataset | None:
    """The best split that has labels, or else the best. The others are opened only when they are needed."""
    opened = {name: cache(opener) for name, opener in openers.items()}
    passed_over: dict[str, Dataset] = {}
    for name in in_order(opened, request):
        data = opened[name]()
        if data is not None and data.labels is not None:
            break
        if data is not None:
            passed_over[name] = data
    else:
        if not passed_over:
            return None
        name, data = next(iter(passed_over.items()))
        passed_over = {}
    if request.split is None and len(opened) > 1 and name != UNSPLIT:
        reason = f", because {' and '.join(passed_over)} has no labels" if passed_over else ""
        note(f"Using the {name} split{reason}. Choose another with --split.")
    others = [other for other in in_order(opened, Request()) if kind_of(other) not in (kind_of(name), None)]
    if not others:
        return data
    tests = [opened[other] for other in others if kind_of(other) != "train"]

    def test() -> Dataset | None:
        found = (opener() for opener in tests)
        return next((one for one in found if one is not None and one.labels is not None), None)

    def linked(split: Dataset, rest: Sequence[str]) -> Dataset:
        """Class folders know their own classes."""
        return split if split.other_labels is not tuple else replace(split, other_labels=_labels_of(opened, rest))

    def linked_test() -> Dataset | None:
        return None if (found := test()) is None else linked(found, [name, *others])

    return replace(linked(data, others), test=linked_test if tests else None)


def _labels_of(openers: Mapping[str, Opener], names: Sequence[str]) -> Callable[[], set[Label]]:
    @cache
    def labels() -> set[Label]:
        found: set[Label] = set()
        for name in names:
            with silenced(), suppress(EpsballError):  # a fault in a split that is not in use is no obstacle
                found.update(() if (data := openers[name]()) is None else data.labels or ())
        return found

    return labels
