"""Choosing among a data set's training, validation and test parts."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import PurePath

from epsball.data.dataset import Dataset, Label
from epsball.runtime.messages import EpsballError, note, option, require, silenced, some_of, unknown

Splits = Mapping[str, Callable[[], Dataset | None]]
"""For each split's name, what opens it. That gives None if the split turns out to have no images."""

UNSPLIT = "other"
KINDS = {
    **dict.fromkeys(("test", "testing", "testset"), "test"),
    **dict.fromkeys(("validation", "valid", "val", "valset", "dev", "eval", "holdout"), "val"),
    **dict.fromkeys(("train", "training", "trainset"), "train"),
}
"""The words for a split, in the order in which they are preferred for scoring."""

_FILLER = {
    *("image", "images", "img", "imgs", "jpeg", "jpg", "png", "photos", "pictures"),
    *("data", "dataset", "set", "part", "batch", "files", "raw", "all", "v"),
}


@dataclass(frozen=True)
class Request:
    """Which part of the data the user has asked for. A column is given by its header, or by its number from 1."""

    split: str | None = None
    training: bool = False
    image_column: str | None = None
    label_column: str | None = None
    split_column: str | None = None
    reads_label_files: bool = True

    @property
    def columns(self) -> list[str]:
        return [name for name in (self.image_column, self.label_column, self.split_column) if name]

    def without_split(self) -> "Request":
        """For reading a file or folder that holds only the chosen split."""
        return replace(self, split=None)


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


def by_split[P: PurePath](files: Iterable[P], wanted: str | None) -> dict[str, list[P]]:
    """Files by the split that their name or their folder's mentions."""
    splits = defaultdict(list)
    known = {*KINDS, (wanted or "test").lower()}
    for path in files:
        mentioned = [*re.split(r"[\W_]", path.stem.lower()), *words(path.stem), path.parent.name.lower()]
        splits[next((word for word in mentioned if word in known), UNSPLIT)].append(path)
    return dict(splits)


def choose_files[P: PurePath](
    files: Iterable[P], read: Callable[[list[P], Request], Dataset], request: Request
) -> Dataset | None:
    """Files that are not named after splits may hold the splits themselves."""
    splits = by_split(files, request.split)
    if set(splits) <= {UNSPLIT}:
        return read(splits[UNSPLIT], request) if splits else None
    return choose({name: partial(read, some, request.without_split()) for name, some in splits.items()}, request)


def by_row(data: Dataset, memberships: Iterable[tuple[int, str]], request: Request) -> dict[str, Dataset]:
    """The splits of data whose rows are each given with the name of their split."""
    rows = defaultdict(list)
    for row, name in memberships:
        rows[name].append(row)
    require(
        len(rows) < 2 or request.split is not None or any(map(kind_of, rows)),
        f"The data has the splits {some_of(sorted(rows), 12)}. Choose one with {option('split')}.",
    )
    return {name: data if some == list(data.rows) else replace(data, rows=some) for name, some in rows.items()}


def already_open(splits: Mapping[str, Dataset]) -> Splits:
    return {name: partial(replace, data) for name, data in splits.items()}


def in_order(names: Collection[str], request: Request) -> list[str]:
    """The splits that can serve a request, best first."""
    if request.split is not None:
        wanted = request.split.strip().lower()
        same = [name for name in names if name.replace("_", "") == wanted.replace("_", "")]
        return same or [name for name in names if wanted in KINDS and kind_of(name) == KINDS[wanted]]
    # Training takes the images that are in no split before it takes those that are meant for scoring.
    kinds = ("train", UNSPLIT, "test", "val") if request.training else ("test", "val", "train", UNSPLIT)
    plain_first = [word for word in KINDS if word in names] + sorted(set(names).difference(KINDS))
    return [name for kind in kinds for name in plain_first if (kind_of(name) or name) == kind]


def choose(splits: Splits, request: Request) -> Dataset:
    if (data := choose_if_any(splits, request)) is None:
        raise no_such_split(request, splits)
    return data


def no_such_split(request: Request, names: Collection[str]) -> EpsballError:
    if named := [name for name in names if name != UNSPLIT]:
        return unknown("split", request.split, named)
    return EpsballError(
        f"The data has no split {request.split!r}. Leave out {option('split')}, or give {option('split_column')}."
    )


def choose_if_any(splits: Splits, request: Request) -> Dataset | None:
    """The best split that has labels, or else the best. The others are opened only when they are needed."""
    splits = {name: cache(opener) for name, opener in splits.items()}
    ranked = in_order(splits, request)
    name = _first_labelled(splits, ranked) or next((name for name in ranked if splits[name]()), None)
    if name is None or (data := splits[name]()) is None:
        return None
    if request.split is None and len(splits) > 1 and name != UNSPLIT:
        unlabelled = [better for better in ranked[: ranked.index(name)] if splits[better]()]
        reason = f", because {' and '.join(unlabelled)} has no labels" if unlabelled else ""
        note(f"Using the {name} split{reason}. Choose another with {option('split')}.")

    by_kind = {other: kind_of(other) for other in in_order(splits, Request())}
    if UNSPLIT in splits and "train" not in by_kind.values():
        by_kind[UNSPLIT] = "train"
    others = [other for other, kind in by_kind.items() if kind not in (by_kind.get(name), None)]
    if not others:
        return data
    chosen = replace(data, other_labels=data.other_labels or cache(partial(_labels_of, splits, others)))
    tests = [other for other in others if by_kind[other] != "train"]

    def open_test() -> Dataset | None:
        test = splits[best]() if (best := _first_labelled(splits, tests)) else None
        return test and test.beside(chosen)

    return replace(chosen, test=open_test if tests else None)


def _first_labelled(splits: Splits, names: Sequence[str]) -> str | None:
    return next((name for name in names if (data := splits[name]()) and data.labels is not None), None)


def _labels_of(splits: Splits, names: Sequence[str]) -> set[Label]:
    labels: set[Label] = set()
    for name in names:
        with silenced(), suppress(EpsballError):  # a fault in a split that is not in use is no obstacle
            if data := splits[name]():
                labels.update(data.labels or ())
    return labels
