"""Finding the normalisation that a model's weights were trained with, where nothing says which it was."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from epsball.core.stats import chance_of_at_least
from epsball.data.dataset import Dataset
from epsball.data.labels import ModelClasses, Numbering
from epsball.models.classifier import Classifier
from epsball.models.diagnostics import diagnose
from epsball.models.loading.load import load
from epsball.models.model import Ensemble, Model
from epsball.runtime.devices import Device
from epsball.runtime.messages import EpsballError, note, option, silenced, warn

_Normalisation = tuple[tuple[float, ...], tuple[float, ...]]
"""A mean and a standard deviation, for each channel or for all."""

_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_USUAL: dict[str, _Normalisation] = {
    "no normalisation": ((0.0,), (1.0,)),
    "ImageNet's normalisation": _IMAGENET,
    "normalisation to [-1, 1]": ((0.5,), (0.5,)),
    "CIFAR-10's normalisation": ((0.4914, 0.4822, 0.4465), (0.2471, 0.2435, 0.2616)),
    "CIFAR-10's normalisation as in pytorch-cifar": ((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)),
    "MNIST's normalisation": ((0.1307,), (0.3081,)),
    "pixels from 0 to 255": ((0.0,), (1 / 255,)),
}
_SAMPLE = 128
_TIMMS = "timm's normalisation for it"
_BY_CHANCE = 0.01
"""How likely a win may be to come about by chance, if it is to overturn the guess."""
_BY_CHANCE_IF_LIKELY = 0.15
"""The same for timm's own normalisation, and among those that have already beaten the guess."""
_FEWEST_GAINS = 3
"""Fewer images than this can all go one way by chance."""


def with_best_normalisation(model: Model, data: Dataset, device: Device) -> Model:
    """The model, with a guessed normalisation replaced by a usual one that clearly gets more of the data right."""
    if model.helpers:
        model = model.with_network(model.network)
        model.helpers = tuple(with_best_normalisation(helper, data, device) for helper in model.helpers)
    if model.members:
        members = tuple(with_best_normalisation(member, data, device) for member in model.members)
        return model if members == model.members else model.with_network(Ensemble(members))
    if not model.normalisation_is_guess:
        return model
    if data.labels is None or len(data.labels) < _FEWEST_GAINS or len(data) == 0:
        mention_guess(model)
        return model
    with silenced(), torch.no_grad(), torch.random.fork_rng(devices=[]):
        winner, finding = _contest(model, data, device)
    note(finding)
    if winner is not None:
        return load(model, mean=winner[0], std=winner[1])
    settled = model.with_network(model.network)
    settled.normalisation_is_guess = False
    return settled


def mention_guess(model: Model) -> None:
    """For a job that has too few labels to check a guessed normalisation on."""
    for member in model.modules():
        if isinstance(member, Model) and member.normalisation_is_guess:
            likely_wrong = member.mean is None and hasattr(member.network, "pretrained_cfg")
            (warn if likely_wrong else note)(_kept(member, "there are too few labels to check that on"))


def _contest(model: Model, data: Dataset, device: Device) -> tuple[_Normalisation | None, str]:
    """The clear winner, if there is one, and what to tell the user."""
    bare = model.with_network(model.network)
    bare.helpers = ()
    bare.defences = ()  # they only blur the difference, and a random one takes many passes
    rows, pixels = _sample(data, bare)
    guess = diagnose(bare, pixels, device)
    readings = _readings(replace(data, rows=rows), guess) if len(rows) >= _FEWEST_GAINS else []
    if not readings:
        return None, _kept(model, "these labels cannot check that")

    def hits(answers: Tensor) -> Tensor:
        return max((answers == labels for labels in readings), key=lambda right: int(right.sum()))

    own = hits(_answers(guess, pixels))
    commonest = float(readings[0].bincount().max()) / len(rows)
    best: tuple[str, _Normalisation, Tensor] | None = None
    for name, (mean, std) in _rivals(model, pixels.shape[1]):
        leading = own if best is None else best[2]
        errors = int((~leading).sum())
        by_chance = _BY_CHANCE if best is None and name != _TIMMS else _BY_CHANCE_IF_LIKELY
        if best is not None and errors < _FEWEST_GAINS:
            by_chance = 0.5  # there is no room for more than a narrow win
        if 0.5**errors > by_chance:
            continue
        with suppress(EpsballError):  # input on another scale may overflow
            rival = diagnose(load(bare, mean=mean, std=std), pixels, device)
            answers = torch.full((len(rows),), -1)
            answers[~leading] = _answers(rival, pixels[~leading])
            if 0.5 ** int(hits(answers).sum()) > by_chance:  # too few gains, even if it loses none of the rest
                continue
            answers[leading] = _answers(rival, pixels[leading])
            if _clearly_better(hits(answers), leading, commonest, by_chance):
                best = name, (mean, std), hits(answers)

    if best is None:
        score = f"it gets {int(own.sum())} of {len(rows)} sample images right, and no usual one is clearly better"
        return None, _kept(model, score)
    name, (mean, std), right = best
    return (mean, std), (
        f"{model.name} is run with {name} ({_in_words((mean, std))}): it gets {int(right.sum())} of {len(rows)} "
        f"sample images right that way, and {int(own.sum())} with {_in_words(_current(model))}."
    )


def _sample(data: Dataset, model: Model) -> tuple[list[int], Tensor]:
    """Rows and their pixels. A small job borrows rows that it does not use, so that a limit does not decide."""
    assert data.labels is not None
    pool = data.rows if len(data) >= _SAMPLE else range(len(data.labels))
    order = torch.randperm(len(pool), generator=torch.Generator().manual_seed(0))
    example = data.read(data.rows[:1], model.preprocessing)
    preprocessing = replace(model.preprocessing, channels=example.shape[1])
    rows = sorted(pool[position] for position in order[:_SAMPLE].tolist())
    with suppress(EpsballError):
        return rows, data.source.read(rows, preprocessing)
    readable: dict[int, Tensor] = {}
    for row in rows:
        with suppress(EpsballError):  # the job names the bad images among its own
            if (pixels := data.source.read([row], preprocessing)).shape == example.shape:
                readable[row] = pixels
    return list(readable), torch.cat(list(readable.values()) or [example])


def _readings(sample: Dataset, classifier: Classifier) -> list[Tensor]:
    """The sample's class numbers, under each label base that is still possible."""
    classes = ModelClasses(classifier.classes, classifier.model.class_names, lambda rows: torch.empty(0))
    readings = []
    for base in (0, 1) if sample.label_base is None else (sample.label_base,):
        with suppress(EpsballError):  # as in training, the data may have other classes than the model
            readings.append(Numbering(replace(sample, label_base=base), classes).labels())
    return readings


def _answers(classifier: Classifier, pixels: Tensor) -> Tensor:
    return classifier.predict(classifier.place(pixels)).cpu()


def _rivals(model: Model, channels: int) -> Iterator[tuple[str, _Normalisation]]:
    usual = dict(_USUAL)
    card = getattr(model.network, "pretrained_cfg", None)
    if isinstance(card, dict) and "mean" in card:
        usual = {_TIMMS: (tuple(card["mean"]), tuple(card["std"]))} | usual
    if channels != 1:
        del usual["MNIST's normalisation"]
    if getattr(model.network, "transform_input", False):
        usual |= {f"{name} after transform_input": _before_transform(one) for name, one in usual.items()}
    tried = {_in_words(_current(model))}
    for name, one in usual.items():
        if len(one[0]) in (1, channels) and _in_words(one) not in tried:
            tried.add(_in_words(one))
            yield name, one


def _before_transform(wanted: _Normalisation) -> _Normalisation:
    """What gives the first layer `wanted`, in a network that turns ImageNet's normalisation into [-1, 1] itself."""
    mean, std = torch.tensor(wanted, dtype=torch.float64)
    imagenet_mean, imagenet_std = torch.tensor(_IMAGENET, dtype=torch.float64)
    return tuple((mean + std * (2 * imagenet_mean - 1)).tolist()), tuple((2 * std * imagenet_std).tolist())


def _clearly_better(right: Tensor, own: Tensor, commonest: float, by_chance: float) -> bool:
    """Better than `own` on the same images, and better than always giving the commonest class."""
    gained, lost = int((right & ~own).sum()), int((own & ~right).sum())
    wins = chance_of_at_least(gained, gained + lost, 0.5) <= by_chance
    return wins and (bool(right.all()) or chance_of_at_least(int(right.sum()), len(right), commonest) <= 0.05)


def _current(model: Model) -> _Normalisation:
    recorded = model.describe_input()
    return tuple(recorded["mean"] or [0]), tuple(recorded["std"] or [1])


def _in_words(normalisation: _Normalisation) -> str:
    mean, std = (
        ",".join(f"{x:.4g}" for x in (values[:1] if len(set(values)) == 1 else values)) for values in normalisation
    )
    return f"mean {mean} and std {std}"


def _kept(model: Model, reason: str) -> str:
    guess = "no normalisation" if model.mean is None else _in_words(_current(model))
    cure = f"If its weights expect another, give {option('mean')} and {option('std')}."
    return f"{model.name} is taken to need {guess}: {reason}. {cure}"
