"""What a study file may say. Most options of a step are those of its command, and a list of values makes a grid."""

from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

T = TypeVar("T")


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _as_text(value: Any) -> Any:
    return str(value) if isinstance(value, int | float) and not isinstance(value, bool) else value


def _as_table(key: str) -> BeforeValidator:
    return BeforeValidator(lambda value: {key: value} if isinstance(value, str) else value)


Many = Annotated[list[T], BeforeValidator(_listed), Field(min_length=1)]
Amount = Annotated[str, BeforeValidator(_as_text)]
Count = Annotated[int, Field(ge=1)]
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
    image_column: Amount | None = None
    label_column: Amount | None = None
    split_column: Amount | None = None


class ModelEntry(Section):
    model: str | None = None
    needs: str | None = None
    """In place of a model: what the user must supply."""
    weights: str | None = None
    fresh: bool = False
    mean: Many[float] | None = None
    std: Many[float] | None = None
    size: Amount | None = None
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
    sweep: dict[str, Many[Amount]] = {}
    """Values for the {placeholders} in the step's text options."""
    pictures: bool = False
    published: Published | None = None
    precision: Many[Literal["auto", "fp32", "bf16", "fp16"]] | None = None
    batch_size: Many[Count] | None = None

    whole: ClassVar[tuple[str, ...]] = ()
    """The lists that one cell takes whole."""


class DataStep(Step):
    data: Many[str]
    split: Many[str] | None = None
    skip: Many[Annotated[int, Field(ge=0)]] | None = None
    limit: Many[Count] | None = None


class AttackingStep(DataStep):
    eps: Many[Amount] | None = None
    norm: Many[str] | None = None
    steps: Many[Count] | None = None
    passes: Many[Count] | None = None
    step_size: Many[Amount] | None = None
    aim: Many[Amount] | None = None
    heads: Many[str] | None = None


class Transfer(AttackingStep):
    sources: Many[str]
    targets: Many[str]
    attacks: Many[str] = ["auto"]
    only_correct: Many[bool] | None = None

    whole: ClassVar[tuple[str, ...]] = ("sources", "targets", "attacks", "heads")


class Attack(AttackingStep):
    model: Many[str]
    attack: Many[str] = ["auto"]

    whole: ClassVar[tuple[str, ...]] = ("heads",)


class Evaluate(DataStep):
    model: Many[str]
    eps: Many[Amount] | None = None
    norm: Many[str] | None = None
    suite: Many[Literal["fast", "autoattack"]] | None = None

    whole: ClassVar[tuple[str, ...]] = ("eps",)


class Heads(DataStep):
    model: Many[str]
    to: Many[Literal["auto", "labels", "outputs"]] | None = None


class Train(DataStep):
    model: Many[str]
    recipe: Many[str] | None = None
    eps: Many[Amount] | None = None
    norm: Many[str] | None = None
    epochs: Many[Count] | None = None
    steps: Many[Count] | None = None
    optimiser: Many[Literal["muon", "adamw", "sgd"]] | None = None
    learning_rate: Many[Annotated[float, Field(gt=0)]] | None = None
    weight_decay: Many[Annotated[float, Field(ge=0)]] | None = None
    averaging: Many[Annotated[float, Field(ge=0, lt=1)]] | None = None
    label_smoothing: Many[Annotated[float, Field(ge=0, lt=1)]] | None = None
    augment: Many[Literal["auto", "none", "flip", "crop"]] | None = None
    generated: Many[str] | None = None
    generated_share: Many[Annotated[float, Field(ge=0, lt=1)]] | None = None
    source: Many[str] | None = None
    validation: Many[Count] | None = None
    test: Many[str] | None = None
    test_limit: Many[Count] | None = None


class Generate(Step):
    labeller: Many[str]
    count: Many[Count]
    generator: Many[str] | None = None
    sampler: Many[Literal["dpm-solver", "ddim", "ddpm"]] | None = None
    steps: Many[Annotated[int, Field(ge=1, le=1000)]] | None = None
    min_confidence: Many[Annotated[float, Field(ge=0, lt=1)]] | None = None
    balance: Many[bool] | None = None


KINDS: dict[str, type[Step]] = {
    "train": Train,
    "generate": Generate,
    "heads": Heads,
    "transfer": Transfer,
    "attack": Attack,
    "evaluate": Evaluate,
}
NOT_OPTIONS = ("name", "title", "about", "seeds", "sweep", "pictures", "published")
MODEL_KEYS = ("model", "sources", "targets", "source", "labeller")
DATA_KEYS = ("data", "test", "generated")


class Study(Section):
    title: str = "Study"
    about: str | None = None
    seeds: Many[Seed] = [0]
    data: dict[Name, Annotated[DataEntry, _as_table("path")]] = {}
    models: dict[Name, Annotated[ModelEntry, _as_table("model")]] = {}
    train: Many[Train] = []
    generate: Many[Generate] = []
    heads: Many[Heads] = []
    transfer: Many[Transfer] = []
    attack: Many[Attack] = []
    evaluate: Many[Evaluate] = []

    def steps(self) -> list[tuple[str, Step]]:
        return [(kind, step) for kind in KINDS for step in getattr(self, kind)]
