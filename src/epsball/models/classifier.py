"""The unmodified model, whose fp32 answer is every verdict."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import combinations
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from epsball.losses import NO_ANSWER, predictions
from epsball.messages import EpsballError, OutOfMemory, first_line, note, require, warn
from epsball.models import kernels
from epsball.models.borrowing import BorrowedModel, Mode, devices_to_try, training
from epsball.models.model import Ensemble, Model
from epsball.models.reuse import Packed, packed_for
from epsball.models.routes import Routes
from epsball.models.runtime import Device, halved, is_out_of_memory, unless_out_of_memory
from epsball.models.scores import agree, output_format, two_sided
from epsball.models.signature import Signature, gradient_signature_of, signature_of
from epsball.models.trace import Trace
from epsball.rows import reads_at_once
from epsball.shards import digest
from epsball.threat import from_levels

T = TypeVar("T")

VOTES = 25
"""Passes per verdict for a model whose output is random."""

_VALUES_PER_PASS = {"cpu": 2**22, "cuda": 2**26}
"""The size to aim for in a batch's widest layer: on a CPU it should stay in cache."""

_SATURATED_GAP = 50


class Classifier:
    """Runs a model in eval mode and full precision, for the length of one job. The model itself is left as it is.

    Construction looks at how the model answers the first two `example` images. `classes` is for a model that
    returns only class numbers.
    """

    @torch.no_grad()
    def __init__(
        self,
        model: Model,
        example: Tensor,
        device: Device = None,
        batch_size: int | None = None,
        small_job: bool = False,
        classes: int | None = None,
    ) -> None:
        require(batch_size is None or batch_size > 0, f"The batch size must be at least 1, not {batch_size}.")
        self.model = model
        parts = model.network.members if isinstance(model.network, Ensemble) else ()
        self.members = tuple(Classifier(part, example, device, batch_size, classes=classes) for part in parts)
        """Those of an ensemble, each with its own handling of probabilities and randomness."""
        require_same_classes(self.members, "An ensemble")

        random_state = torch.get_rng_state()
        output, trace = self._first_pass(example[:2], device)
        has_drawn = self.device.type != "cpu" or not torch.equal(random_state, torch.get_rng_state())
        self.folds, self.head = trace.folds(), trace.head
        self.activations, self.attentions = trace.activations, trace.attentions

        classes = len(model.class_names) if model.class_names else classes
        self.output = output_format(self._forward, self.example, output, classes)
        self.classes = self.output.classes
        self.example_logits = two_sided(output) if self.output.kind == "logits" else self.logits(self.example)

        reusable = small_job and self.device.type == "cpu" and not parts and not self._borrowed.stand_ins
        self.packed = packed_for(model.network) if reusable and isinstance(model.network, nn.Module) else Packed()
        self._routes: tuple[Routes, ...] = ()
        self.random, self.batch_dependent = self._diagnose(has_drawn, trace)

        fitting = _VALUES_PER_PASS.get(self.device.type, 2**24) / max(trace.widest, self.example.numel())
        batch_size = batch_size or min(max(2 ** int(math.log2(fitting)), 4), 512)
        self.batch_size = self.first_batch_size = 1 if self.batch_dependent else batch_size
        self._warn_of_false_robustness()

    def place(self, images: Tensor) -> Tensor:
        """uint8 or float images as contiguous floats in [0, 1] on the device."""
        if images.dtype == torch.uint8:
            return from_levels(images.to(self.device).to(self.dtype).contiguous())
        return images.to(self.dtype).to(self.device).contiguous()  # Apple's GPUs cannot hold float64, even to cast it

    def in_batches(self, count: int, work: Callable[[slice], T], divisible: bool = False) -> list[T]:
        """`work` for each batch of `count` rows. When memory runs out, the batch size is halved for good.

        `divisible` work fills the batch size by itself, however few the rows.
        """
        results, start = [], 0
        while start < count:
            rows = slice(start, min(start + self.batch_size, count))
            with unless_out_of_memory():
                results.append(work(rows))
                start = rows.stop
            if start < rows.stop:
                self.batch_size = halved(self.batch_size if divisible else rows.stop - rows.start, self.model.name)
        return results

    def logits(self, images: Tensor, *modes: Mode) -> Tensor:
        """One pass under the given modes."""
        return self.output.logits(self._forward, images, *modes)

    def exact_logits(self, images: Tensor) -> Tensor:
        """One full-precision pass, differentiable if gradients are on."""
        return self.logits(images, *self._routes)

    def logits_in_batches(self, images: Tensor) -> Tensor:
        return torch.cat(self.in_batches(len(images), lambda rows: self.exact_logits(images[rows])))

    def verdict(self, images: Tensor) -> Tensor:
        """Scores whose argmax is the model's answer: logits, or for a random model each class's share of the votes."""
        with torch.no_grad():
            parts = self.in_batches(len(images), lambda rows: self._vote(images[rows]))
        return torch.cat(parts) if parts else images.new_zeros(0, self.classes)

    def predict(self, images: Tensor) -> Tensor:
        """Each image's class, or `NO_ANSWER`."""
        return predictions(self.verdict(images))

    @cached_property
    def signature(self) -> Signature:
        return signature_of(self._alone, self.model, self.example, self._weights())

    @cached_property
    def gradient_signature(self) -> Signature:
        return gradient_signature_of(self.logits, self.model, self.example, self._weights())

    def training_signature(self) -> Signature:
        """Of a pass in train mode, which updates statistics. It is for a copy of the model."""

        def forward(images: Tensor, *modes: Mode) -> Tensor:
            return self.logits(images, training(self.model), *modes)

        return signature_of(forward, self.model, self.example, self._weights())

    @cached_property
    def fingerprint(self) -> str:
        return self.model.fingerprint()

    def behaviour(self, with_gradient: bool = False) -> str:
        """A hash that tells this model from another on any device."""
        gradient = self.gradient_signature.answers if with_gradient else None
        return digest(self.fingerprint, self.model.version, self.signature.structure, self.signature.answers, gradient)

    def _alone(self, images: Tensor, *modes: Mode) -> Tensor:
        batches = images.split(1) if self.batch_dependent else [images]
        return torch.cat([self.logits(batch, *modes) for batch in batches])

    def _weights(self) -> list[Tensor]:
        if self.members:
            return [tensor for member in self.members for tensor in member._weights()]
        with self._borrowed.in_place():
            return [*self.model.parameters(), *self.model.buffers()]

    def _vote(self, images: Tensor) -> Tensor:
        if not self.random:
            known = reads_at_once(images) and torch.equal(images, self.example)  # as in a job of one image
            return self.example_logits if known else self.exact_logits(images)
        answers = torch.stack([predictions(self.exact_logits(images)) for _ in range(VOTES)])
        shares = F.one_hot(answers - NO_ANSWER, self.classes + 1).to(self.dtype).mean(0)
        return shares[:, 1:].where(shares.argmax(1, keepdim=True) > 0, torch.nan)

    def _forward(self, images: Tensor, *modes: Mode) -> Tensor:
        """[images, columns] of the model's own output."""
        if self.members:
            images = self.model.defended(images)
            return torch.stack([member.logits(images, *modes) for member in self.members]).mean(0)
        return self._as_table(self._borrowed(images, *modes), images)

    def _as_table(self, output: Tensor, images: Tensor) -> Tensor:
        if output.ndim < 2:  # a single column, or a model that squeezes a batch of one
            output = output.reshape(1, -1) if len(images) == 1 else output.reshape(-1, 1)
        require(
            output[0].numel() == output.shape[1] and len(output) % len(images) == 0,
            f"{self.model.name} must return [images, classes] scores, but it returns shape {tuple(output.shape)}.",
        )
        is_label = output.shape[1] == 1 and not output.is_floating_point()
        return (output if is_label else output.to(self.dtype)).flatten(1).to(images.device)

    def _first_pass(self, examples: Tensor, asked: Device) -> tuple[Tensor, Trace]:
        """Settles the device and the `example`, and returns the output for that."""
        name, failure = self.model.name, None
        devices = [self.members[0].device] if self.members else devices_to_try(self.model, examples[:1], asked)
        for device in devices:
            try:
                output, trace = self._first_pass_on(device, examples)
            except (RuntimeError, AssertionError, IndexError, TypeError, ValueError) as error:
                if is_out_of_memory(error):
                    raise OutOfMemory(f"Not even one image fits in memory with {name}.") from error
                failure = error
                continue
            if failure is not None:
                note(f"{name} runs on {device}, since it holds tensors that cannot be moved from there.")
            return output, trace
        assert failure is not None
        if isinstance(failure, EpsballError):
            raise failure
        cause = first_line(failure)
        cure = "Put its tensors on one device." if "device" in cause else "If it needs another size, give --size."
        raise EpsballError(
            f"{name} cannot classify one image of shape {tuple(examples.shape[1:])}: {cause} {cure}"
        ) from failure

    def _first_pass_on(self, device: torch.device, examples: Tensor) -> tuple[Tensor, Trace]:
        if not self.members:
            self._borrowed = BorrowedModel(self.model, device)
        self.device = device
        self.dtype: torch.dtype = (self.members[0] if self.members else self._borrowed).dtype
        placed = self.place(examples)
        for self.examples in (placed, placed.flip(0)):
            self.example, trace = self.examples[:1], Trace()
            if self.members:
                output = self._forward(self.example, trace)
            else:
                output = self._as_table(self._borrowed.first_pass(self.example, trace), self.example)
            if not output.isnan().any():
                return output, trace
        raise EpsballError(
            f"{self.model.name} returns NaN for clean images. Check its weights, or in training, lower --learning-rate."
        )

    def _diagnose(self, has_drawn: bool, trace: Trace) -> tuple[bool, bool]:
        """Whether the model is random, and whether its answer for an image depends on the others in the batch.

        It also takes up the faster fp32 kernels, if they give the model's own answer. For most models one pass
        shows all three.
        """
        is_dependent = trace.uses_batch_statistics or any(member.batch_dependent for member in self.members)
        dimmed = self.examples[-1:].flip(3) / 2
        pair = self.example if is_dependent else torch.cat([self.example, dimmed])
        together = self._adopt_routes(pair)
        is_repeated = together is not None
        repeats = 8 if has_drawn else int(not is_repeated)
        if any(not agree(self.logits(self.example), self.example_logits) for _ in range(repeats)):
            return True, is_dependent
        if is_dependent:
            return False, True
        try:
            together = self.logits(pair) if together is None else together
        except (RuntimeError, EpsballError):  # it takes only one image at a time
            return False, True
        # A statistic such as the batch's maximum changes only one of the two rows.
        alone = [self.example_logits, self.exact_logits(dimmed) if len(self.examples) > 1 else together[1:]]
        return False, not agree(together, torch.cat(alone))

    def _adopt_routes(self, images: Tensor) -> Tensor | None:
        """The logits on the faster kernels, if the first row is the example's. Nothing is folded for a verdict."""
        if not kernels.available(self.device, self.dtype) or not isinstance(self.model.network, nn.Module):
            return None
        routes = self.packed.routes(self.dtype)
        try:
            logits = self.logits(images, routes)
        except Exception:  # the plain model has just run, so whatever failed is the tuned path's
            return None
        if not agree(logits[:1], self.example_logits):
            return None
        self._routes = (routes,)
        return logits

    def _warn_of_false_robustness(self) -> None:
        name = self.model.name
        if self.random:
            warn(
                f"{name} gives random outputs. Attacks average their gradients over repeated passes, and each verdict "
                f"is the majority of {VOTES} passes."
            )
        if self.batch_dependent:
            warn(
                f"What {name} answers for an image depends on the batch, as with BatchNorm in train mode or dynamic "
                "quantisation. It gets one image at a time, which is slower, and every verdict is for the image alone."
            )
        if self.output.kind == "probabilities":
            warn(f"{name} ends in a softmax or sigmoid, which hides gradients. Attacks use the logits behind it.")
        elif self.output.kind == "labels":
            response = "Attacks use the scores behind them" if self.output.has_scores else "Attacks on it are blind"
            warn(f"{name} returns only labels. {response}.")
        else:
            top = self.example_logits.topk(2).values
            if (gap := float((top[:, 0] - top[:, 1]).max())) > _SATURATED_GAP:
                warn(
                    f"{name} has saturated logits (a gap of {gap:.0f}), at which plain cross-entropy has no gradient. "
                    "Attacks use a form of the loss that keeps it."
                )


def require_same_classes(classifiers: Sequence[Classifier], purpose: str) -> None:
    """Class numbers are compared between these models, so each must mean the same to all of them."""
    for first, second in combinations(classifiers, 2):
        names = f"{first.model.name} and {second.model.name}"
        is_known = first.output.has_scores and second.output.has_scores
        require(
            first.classes == second.classes or not is_known,
            f"{purpose} needs models with the same classes, but {names} have {first.classes} and {second.classes}.",
        )
        ours, theirs = (_numbers_by_name(one.model) for one in (first, second))
        for name in (name for name in ours if theirs.get(name, ours[name]) != ours[name]):
            raise EpsballError(
                f"{purpose} needs models with their classes in the same order, but {names} have {name!r} as class "
                f"{ours[name]} and {theirs[name]}. Reorder the outputs of one of them."
            )


def _numbers_by_name(model: Model) -> dict[str, int]:
    """Of the names that belong to one class only."""
    names = [" ".join(name.replace("_", " ").casefold().split()) for name in model.class_names or ()]
    uses = Counter(names)
    return {name: number for number, name in enumerate(names) if uses[name] == 1}
