"""Reading a model's output as logits, whether it gives those, probabilities or only labels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from epsball.models.fast.trace import SQUASHES
from epsball.models.intercepting import Call, Interceptor

Forward = Callable[..., Tensor]
"""Takes images and modes, and returns [images, columns] of output."""

_CHOICES = {getattr(owner, name) for owner in (torch, Tensor) for name in ("argmax", "max", "topk", "sort", "argsort")}
_ASSUMED_CLASSES = 1000
"""For a model that returns class numbers and says nothing more. A higher number counts as no answer."""


@dataclass(frozen=True)
class OutputFormat:
    kind: Literal["logits", "probabilities", "labels"]
    classes: int
    has_scores: bool = True
    """False for labels that no scores can be seen behind."""

    def logits(self, forward: Forward, images: Tensor, *modes: object) -> Tensor:
        """One pass. A single logit becomes two."""
        if self.kind == "logits":
            return two_sided(forward(images, *modes))
        capture = _LogitCapture()
        output = forward(images, *modes, capture)
        if self.kind == "labels":
            return self._from_labels(output, capture.before_choice).to(images.dtype)
        logits = capture.before_squash(output)
        return two_sided(_log_odds(output) if logits is None else logits)

    def _from_labels(self, output: Tensor, scores: Tensor | None) -> Tensor:
        """The label that the model returned always comes out on top."""
        labels = _labels_in(output)
        one_hot = labels[:, None] == torch.arange(self.classes, device=labels.device)
        logits = _log_odds(one_hot.float()).where(one_hot.any(1, keepdim=True), torch.nan)
        if not self.has_scores or scores is None or scores.shape != logits.shape:
            return logits
        scores = scores.to(logits.device)
        return scores.where((scores.argmax(1) == labels)[:, None], logits)


def output_format(forward: Forward, example: Tensor, output: Tensor, known_classes: int | None) -> OutputFormat:
    """What kind of output a model gives, from its `output` for one `example`."""
    columns = output.shape[1]
    if not _may_be_labels(output) and not _are_probabilities(output):
        return OutputFormat("logits", max(columns, 2))
    # One logit can be whole or lie in [0, 1] by chance, so see whether it stays so on extreme inputs.
    others = [example * 0, example * 0 + 1, 1 - example, example.round()] if columns == 1 else []
    outputs = torch.cat([output, *(forward(images) for images in others)])
    outputs = outputs[~outputs.isnan().any(1)]
    if _may_be_labels(outputs):
        capture = _LogitCapture()
        output = forward(example, capture)
        scores = capture.before_choice
        if capture.before_squash(output) is None:
            if scores is not None and scores.argmax(1).tolist() == _labels_in(output).tolist():
                return OutputFormat("labels", max(scores.shape[1], columns, known_classes or 0))
            two = 2 if output.dtype == torch.bool else None
            classes = columns if columns > 1 else known_classes or two or _ASSUMED_CLASSES
            return OutputFormat("labels", classes, has_scores=False)
    return OutputFormat("probabilities" if _are_probabilities(outputs) else "logits", max(columns, 2))


def two_sided(scores: Tensor) -> Tensor:
    return scores if scores.shape[1] > 1 else torch.cat([torch.zeros_like(scores), scores], 1)


def _may_be_labels(output: Tensor) -> bool:
    if output.shape[1] == 1:
        return not output.is_floating_point() or bool((output == output.round()).all())
    return bool(((output == 0) | (output == 1)).all() and (output.sum(1) == 1).all())


def _are_probabilities(output: Tensor) -> bool:
    in_range = bool(((output >= 0) & (output <= 1)).all())
    return in_range and (output.shape[1] == 1 or bool(((output.sum(1) - 1).abs() < 1e-2).all()))


def _labels_in(output: Tensor) -> Tensor:
    """Class numbers as they are, or from one-hot rows. A row without a one has none."""
    if output.shape[1] == 1:
        return output[:, 0].detach().float().round()  # a sigmoid that looked whole is cut at one half
    return output.argmax(1).where(output.amax(1) > 0, -1)


def _log_odds(probabilities: Tensor) -> Tensor:
    tiny = torch.finfo(probabilities.dtype).tiny
    logs = probabilities.clamp_min(tiny).log()
    return logs if probabilities.shape[1] > 1 else logs - (1 - probabilities).clamp_min(tiny).log()


@dataclass(eq=False)
class _LogitCapture(Interceptor):
    """Remembers what went into the last softmax or sigmoid, and into the last choice of a class."""

    before_choice: Tensor | None = None
    _squash: tuple[Tensor, Tensor, int] | None = None

    def intercept(self, func: Call, /, *args: Any, **kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        if func in SQUASHES and args and not result.is_inference():
            self._squash = (args[0], result, result._version)
        elif func in _CHOICES and args and args[0].ndim == 2 and args[0].shape[1] > 1 and args[0].is_floating_point():
            logits = self.before_squash(args[0])
            chosen_from = args[0] if logits is None else logits
            self.before_choice = chosen_from.clone() if chosen_from.is_inference() else chosen_from
        return result

    def before_squash(self, probabilities: Tensor) -> Tensor | None:
        """These logits are exact even where the probabilities underflow. None if those have been changed since."""
        if self._squash is None:
            return None
        logits, squashed, version = self._squash
        is_view = squashed.untyped_storage() is probabilities.untyped_storage() or probabilities._base is squashed
        same = is_view and squashed.numel() == probabilities.numel() and squashed._version == version
        return logits.reshape(probabilities.shape) if same else None


def magnitude(logits: Tensor) -> Tensor:
    """Each row's largest absolute logit, which sets the scale of its rounding errors."""
    return logits.masked_fill(_left_out(logits), 0).abs().amax(1)


def agree(logits: Tensor, reference: Tensor, tolerance: float = 1e-4) -> bool:
    if logits.shape != reference.shape or not torch.equal(logits.isnan(), reference.isnan()):
        return False
    errors = (logits - reference).masked_fill(_left_out(reference), 0).abs()
    return bool(errors.max() <= tolerance * magnitude(reference).max())


def _left_out(logits: Tensor) -> Tensor:
    """Models rule classes out with logits such as -1e4, -1e9 or minus infinity."""
    return (logits < logits.amax(1, keepdim=True) - 5e3) | ~logits.isfinite()
