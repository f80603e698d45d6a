"""A data set as one model sees it: preprocessed pixels and class numbers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from epsball.core.batch import chunks
from epsball.core.preprocessing import Preprocessing
from epsball.core.stats import chance_of_at_least
from epsball.core.threats import to_levels
from epsball.data.class_lists import without_id
from epsball.data.dataset import Dataset
from epsball.data.labels import ModelClasses, Numbering, usable_targets
from epsball.data.sources import Remembering, Tensors
from epsball.evaluation.settings import Settings
from epsball.models.classifier import Classifier
from epsball.models.diagnostics import diagnose
from epsball.models.fast import packing
from epsball.models.model import Model
from epsball.runtime.devices import Device
from epsball.runtime.messages import EpsballError, note, option, some_of, warn


@dataclass(frozen=True)
class Samples:
    """Images are addressed by position: 0 to len - 1."""

    data: Dataset
    classifier: Classifier
    preprocessing: Preprocessing
    labels: Tensor | None
    targets: Tensor | None
    class_names: Sequence[str] | None = None
    """One for each of the model's classes: its own, or else the data's."""
    numbering: Numbering | None = None
    in_levels: bool = False
    """Float input is rounded to 8 bits, because it is going to be saved."""

    @classmethod
    def of(cls, data: Dataset, model: Model, device: Device, batch_size: int | None) -> "Samples":
        example = data.read(data.rows[:2], model.preprocessing)
        if len(example) == 0:
            example = example.new_zeros(1, *example.shape[1:])
        preprocessing = replace(model.preprocessing, channels=example.shape[1])
        classifier = diagnose(model, example, device, batch_size, small_job=len(data) <= packing.MOST_IMAGES)

        def predict(rows: Sequence[int]) -> Tensor:
            return classifier.predict(classifier.place(data.read(rows, preprocessing)))

        names = model.class_names
        if names is not None and len(names) == 1 and classifier.classes == 2 and _has_one_logit(classifier):
            names = (f"not {names[0]}", names[0])
        if names is not None and len(names) != classifier.classes:
            raise EpsballError(
                f"{model.name} has {classifier.classes} classes, but {len(names)} class names: {some_of(names, 3)}. "
                f"List exactly its classes, in order, with {_classes_option()}."
            )
        if data.labels is None:
            note(f"There are no labels, so what {model.name} predicts for each clean image is taken as its label.")
            return cls(data, classifier, preprocessing, None, None, names and [without_id(name) for name in names])
        numbering = Numbering(data, ModelClasses(classifier.classes, names, predict))
        return cls(
            data, classifier, preprocessing, numbering.labels(), usable_targets(numbering), numbering.names, numbering
        )

    def table_targets(self) -> Tensor:
        """The classes to aim at, or an error that says why the data gives none."""
        if self.numbering is None:
            raise EpsballError("The data has no labels, and so no column of target classes.")
        return self.numbering.targets()

    def labels_or(self, predicted: Tensor) -> Tensor:
        """The true labels, or else the clean predictions. An image without an answer is then wrong for any label."""
        return predicted.clamp_min(0) if self.labels is None else self.labels

    def __len__(self) -> int:
        return len(self.data)

    def remembering(self) -> "Samples":
        if isinstance(self.data.source, Tensors | Remembering):
            return self
        return replace(self, data=replace(self.data, source=Remembering(self.data.source)))

    def ids(self, positions: Tensor) -> Tensor:
        return torch.tensor([self.data.rows[position] for position in positions.tolist()], dtype=torch.long)

    def names(self, positions: Tensor) -> list[str]:
        return [self.data.names[row] for row in self.ids(positions).tolist()]

    def pixels(self, rows: Sequence[int]) -> Tensor:
        pixels = self.data.read(rows, self.preprocessing)
        if pixels.shape[1:] != self.classifier.example.shape[1:]:
            raise EpsballError(f"{self.data.names[rows[0]]!r} differs in size from the first. Give {option('size')}.")
        return pixels

    def images(self, positions: Tensor) -> Tensor:
        pixels = self.pixels(self.ids(positions).tolist())
        images = self.classifier.place(pixels)
        return to_levels(images) if self.in_levels and pixels.is_floating_point() else images

    def pools(self, size: int) -> Iterator[Tensor]:
        return (torch.arange(rows.start, rows.stop) for rows in chunks(len(self), size))

    def check_accuracy(self, name: str, hits: Tensor, settings: Settings) -> None:
        """A model near chance on clean images has the wrong labels or preprocessing, and looks hard to fool."""
        right, count = int(hits.sum()), len(hits)
        near_chance = max(min(1.6 / self.classifier.classes, 0.6), 0.05)
        # A working model can be unlucky on a few images.
        unlucky = 1 - chance_of_at_least(right + 1, count, max(0.5, 1.3 * near_chance)) > 0.01
        if right >= near_chance * count or unlucky:
            return
        problem = (
            f"{name} gets only {right} of {count} clean images right, which is near chance. Likely causes: labels "
            f"that count from 1 ({option('label_base')}), another class order ({_classes_option()}), missing "
            f"normalisation ({option('mean')}, {option('std')}), or untrained weights."
        )
        from_files = self.data.path is not None and self.labels is not None
        if from_files and not settings.allow_low_accuracy:
            raise EpsballError(f"{problem} To go on anyway, give {option('allow_low_accuracy', True)}.")
        warn(problem)


def _classes_option() -> str:
    return option("class_names", flag="classes")


def _has_one_logit(classifier: Classifier) -> bool:
    """The classifier pairs it with a logit of zero."""
    return not classifier.example_logits[:, 0].any()
