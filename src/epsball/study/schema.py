"""What a study file may say. A step has the options that its job declares, and a list of values makes a grid."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, create_model

from epsball import api
from epsball.api.declaring import REQUIRED, Option, declared_options, several
from epsball.api.options import Subset

T = TypeVar("T")

JOBS: dict[str, Callable[..., Any]] = {
    "train": api.train,
    "generate": api.generate,
    "heads": api.fit_heads,
    "transfer": api.transfer,
    "attack": api.attack,
    "evaluate": api.evaluate,
}
"""The function that each kind of step calls."""
MODEL_KEYS = ("model", "sources", "targets", "source", "labeller")
DATA_KEYS = ("data", "test", "validation_data", "generated")
SUBSET_KEYS = tuple(declared_options(Subset))
SET_BY_THE_STUDY = ("seed", "device", "out", "overwrite", "allow_low_accuracy")


def _as_text(value: Any) -> Any:
    return str(value) if isinstance(value, int | float) and not isinstance(value, bool) else value


def _as_keyword(value: Any) -> Any:
    """In any letter case, unless it holds a name from the sweep."""
    return value.strip().lower() if isinstance(value, str) and "{" not in value else value


def _as_table(key: str) -> BeforeValidator:
    return BeforeValidator(lambda value: {key: value} if isinstance(value, str) else value)


Many = Annotated[list[T], BeforeValidator(several), Field(min_length=1)]
Text = Annotated[str, BeforeValidator(_as_text)]
Seed = Annotated[int, Field(ge=0, lt=2**31)]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$")]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True)


class DataEntry(Section):
    path: str | None = None
    needs: str | None = None
    """In place of a path: what the user must supply."""
    labels: str | None = None
    label_base: Literal[0, 1] | None = None
    image_column: Text | None = None
    label_column: Text | None = None
    split_column: Text | None = None


class ModelEntry(Section):
    model: str | None = None
    needs: str | None = None
    """In place of a model: what the user must supply."""
    weights: str | None = None
    fresh: bool = False
    mean: Many[float] | None = None
    std: Many[float] | None = None
    size: Text | None = None
    classes: str | None = None
    """A file that lists the model's class names."""
    blocks: str = ""


class Published(Section):
    """Figures in percent, to stand beside ours in the cells with the same row and column titles."""

    source: str
    columns: list[str]
    rows: dict[str, list[float]]


class Step(Section):
    name: Name
    title: str | None = None
    about: str | None = None
    seeds: Many[Seed] | None = None
    sweep: dict[str, Many[Text]] = {}
    """Values for the {placeholders} in the step's text options."""
    pictures: bool = False
    published: Published | None = None

    def options(self) -> dict[str, list[Any]]:
        """Those of its job that the step gives."""
        return {key: values for key, values in self if key not in Step.model_fields and values is not None}


def _options_of(kind: str) -> dict[str, Option]:
    """By their keys. The order of a step's cells, and of the values in their names, follows this one."""
    declared = declared_options(JOBS[kind])
    own = {option.key or name: option for name, option in declared.items() if name not in SET_BY_THE_STUDY}
    first = {key: own[key] for key in ("precision", "batch_size")}
    data = {} if kind == "generate" else {"data": Option("A name from [data], or a path."), **declared_options(Subset)}
    last = {key: own.pop(key) for key in ("model", "attack") if kind == "attack"}
    return first | data | own | last


def _field(option: Option) -> Any:
    """A key that the file leaves out stays None, since a cell's folder is named after the keys that it has."""
    value: Any = option.written_as if option.written_as in (bool, int, float) else Text
    if option.choices or option.key == "aim":
        value = Annotated[Literal[option.choices] if option.choices else Text, BeforeValidator(_as_keyword)]
    values: Any = Many[Annotated[value, Field(**option.bounds)]]
    return values, Field(... if option.default is REQUIRED else None, description=option.help)


OPTIONS = {kind: _options_of(kind) for kind in JOBS}
STEPS: dict[str, Any] = {
    kind: create_model(kind, __base__=Step, **{key: _field(option) for key, option in options.items()})
    for kind, options in OPTIONS.items()
}


class Study(Section):
    title: str = "Study"
    about: str | None = None
    seeds: Many[Seed] = [0]
    data: dict[Name, Annotated[DataEntry, _as_table("path")]] = {}
    models: dict[Name, Annotated[ModelEntry, _as_table("model")]] = {}

    def steps(self) -> list[tuple[str, Step]]:
        return [(kind, step) for kind in STEPS for step in getattr(self, kind)]


_LISTS_OF_STEPS: dict[str, Any] = {kind: (Many[step], []) for kind, step in STEPS.items()}  # type: ignore[valid-type]
StudyFile = create_model("Study", __base__=Study, **_LISTS_OF_STEPS)
"""A study with a list for each kind of step."""
