"""The unmodified model, whose fp32 answer is every verdict."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cached_property
from itertools import chain
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.func import functional_call

from epsball.messages import EpsballError, first_line, require, warn
from epsball.models import kernels
from epsball.models.model import Ensemble, Model
from epsball.models.reuse import Packed, packed_for
from epsball.models.routes import Routes
from epsball.models.runtime import (
    Device,
    evaluating,
    halved,
    is_out_of_memory,
    pick_device,
    seed_models,
    unless_out_of_memory,
)
from epsball.models.trace import Trace, Unsquash
from epsball.rows import reads_at_once
from epsball.shards import digest

T = TypeVar("T")

VOTES = 25
"""Passes per verdict for a model whose output is random."""

_VALUES_PER_PASS = {"cpu": 2**22, "cuda": 2**26}
"""The size to aim for in a batch's widest layer: on a CPU it should stay in cache."""

_SATURATED_GAP = 50


def device_for(model: Model, device: Device) -> torch.device:
    """CUDA when present, unless the model is a plain function, whose weights cannot be moved there."""
    movable = isinstance(model.network, nn.Module)
    return pick_device(device if movable or device not in (None, "auto") else "cpu")


class Classifier:
    """Runs a model in eval mode and full precision, for the length of one job. The model itself is left as it is.

    Construction looks at how the model answers the first `example` image.
    """

    @torch.no_grad()
    def __init__(
        self,
        model: Model,
        example: Tensor,
        device: Device = None,
        batch_size: int | None = None,
        small_job: bool = False,
    ) -> None:
        require(batch_size is None or batch_size > 0, f"The batch size must be at least 1, not {batch_size}.")
        self.model = model
        self.device = device_for(model, device)
        weights = next(model.parameters(), example)
        self.dtype = torch.float64 if weights.dtype == torch.float64 else torch.float32
        self._moved = _moved_tensors(model, self.device, self.dtype)
        reusable = small_job and self.device.type == "cpu" and not self._moved
        self.packed = packed_for(model.network) if reusable and isinstance(model.network, nn.Module) else Packed()
        self.examples = self.place(example[:2])
        self.example = self.examples[:1]
        self.probabilities = False
        parts = model.network.members if isinstance(model.network, Ensemble) else ()
        self.members = tuple(Classifier(part, example, device, batch_size) for part in parts)
        """Those of an ensemble, each with its own handling of probabilities and randomness."""
        counts = [member.classes for member in self.members]
        require(len(set(counts)) < 2, f"An ensemble needs models with the same classes, not {counts}.")

        trace, random_state = Trace(), torch.get_rng_state()
        try:
            scores = self._scores(self.example, trace)
        except (RuntimeError, AssertionError, IndexError, ValueError) as error:
            require(not is_out_of_memory(error), f"Not even one image fits in memory with {model.name}.")
            raise EpsballError(
                f"{model.name} cannot classify images of shape {tuple(example.shape[1:])}: {first_line(error)} "
                "If it needs another size, give --size."
            ) from error
        require(
            not scores.isnan().any(),
            f"{model.name} returns NaN for clean images. Check its weights, or in training, lower --learning-rate.",
        )
        self.folds, self.head = trace.folds(), trace.head
        self.activations, self.attentions = trace.activations, trace.attentions
        self.classes = max(2, scores.shape[1])
        fitting = _VALUES_PER_PASS.get(self.device.type, 2**24) / max(trace.widest, self.example.numel())
        self.batch_size = self.first_batch_size = batch_size or min(max(2 ** int(math.log2(fitting)), 4), 512)

        drew = self.device.type != "cpu" or not torch.equal(random_state, torch.get_rng_state())
        self.probabilities = self._are_probabilities(scores)
        self.example_logits = self.logits(self.example) if self.probabilities else self._as_logits(scores)
        self._routes = self._checked_routes()
        repeats = 8 if drew else int(not self._routes)  # routes that reproduced the logits were a repeat already
        self.random = any(not agree(self.logits(self.example), self.example_logits) for _ in range(repeats))
        self._warn_of_false_robustness()

    def place(self, images: Tensor) -> Tensor:
        """uint8 or float images as contiguous floats in [0, 1] on the device."""
        placed = images.to(self.device).to(self.dtype).contiguous()
        return placed / 255 if images.dtype == torch.uint8 else placed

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

    @cached_property
    def signature(self) -> str:
        """A hash of the weights, of the operations in a pass, and of its answers. It sees changes to a model's code."""
        trace = Trace()
        with torch.no_grad(), self._probing() as probes:
            top = self.logits(probes, trace).topk(2)
        answers = [f"{value:.3g}" for value in top.values.flatten().tolist()], top.indices.tolist()
        return digest(self.model.fingerprint(), trace.operations, answers, self.random)

    @cached_property
    def gradient_signature(self) -> str:
        """It also sees a change to the backward pass alone."""
        size = None
        with torch.enable_grad(), self._probing() as probes, suppress(RuntimeError):  # there may be no gradient
            probe = probes[:1].requires_grad_()
            size = f"{float(torch.autograd.grad(self.exact_logits(probe).max(), probe)[0].abs().sum()):.2g}"
        return digest(self.signature, size)

    @contextmanager
    def _probing(self) -> Iterator[Tensor]:
        """Two fixed images, and fixed draws for a random model."""
        values = torch.arange(2 * self.example.numel(), dtype=torch.float64).mul(0.618034).frac()
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            seed_models(0, self.device)
            yield values.view(2, *self.example.shape[1:]).pow_(torch.tensor([1, 3]).view(2, 1, 1, 1)).to(self.example)

    def logits(self, images: Tensor, *modes: AbstractContextManager[object]) -> Tensor:
        """One pass under the given modes. Probabilities become logits, and a single logit becomes two."""
        if not self.probabilities:
            return self._as_logits(self._scores(images, *modes))
        unsquash = Unsquash()
        scores = self._scores(images, *modes, unsquash)
        logits = unsquash.logits_behind(scores)
        if logits is None:
            tiny = torch.finfo(scores.dtype).tiny
            logits = scores.clamp_min(tiny).log() - ((1 - scores).clamp_min(tiny).log() if scores.shape[1] == 1 else 0)
        return self._as_logits(logits)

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
        return self.verdict(images).argmax(1)

    def _vote(self, images: Tensor) -> Tensor:
        if not self.random:
            known = reads_at_once(images) and torch.equal(images, self.example)  # as in a job of one image
            return self.example_logits if known else self.exact_logits(images)
        answers = torch.stack([self.exact_logits(images).argmax(1) for _ in range(VOTES)])
        return (answers[..., None] == torch.arange(self.classes, device=self.device)).to(self.dtype).mean(0)

    def _scores(self, images: Tensor, *modes: AbstractContextManager[object]) -> Tensor:
        if self.members:
            images = self.model.defended(images)
            return torch.stack([member.logits(images, *modes) for member in self.members]).mean(0)
        inputs = images.clone()  # some models normalise in place
        with evaluating(self.model), ExitStack() as stack:
            for mode in modes:
                stack.enter_context(mode)
            scores: Tensor = functional_call(self.model, self._moved, inputs) if self._moved else self.model(inputs)
        if scores.ndim < 2:  # a single logit, or a model that squeezes a batch of one
            scores = scores.reshape(1, -1) if len(images) == 1 and scores.numel() > 1 else scores.reshape(-1, 1)
        require(
            scores[0].numel() == scores.shape[1] and len(scores) % len(images) == 0,
            f"{self.model.name} must return [images, classes] scores, but it returns shape {tuple(scores.shape)}.",
        )
        return scores.flatten(1).to(self.device, self.dtype)

    @staticmethod
    def _as_logits(scores: Tensor) -> Tensor:
        return scores if scores.shape[1] > 1 else torch.cat([torch.zeros_like(scores), scores], 1)

    def _checked_routes(self) -> tuple[Routes, ...]:
        """The faster fp32 kernels, if they give this model's own answer. Nothing is folded for a verdict."""
        if not kernels.available(self.device, self.dtype) or not isinstance(self.model.network, nn.Module):
            return ()
        routes = self.packed.routes(self.dtype)
        try:
            return (routes,) if agree(self.logits(self.example, routes), self.example_logits) else ()
        except RuntimeError:
            return ()

    def _are_probabilities(self, scores: Tensor) -> bool:
        if not ((scores >= 0) & (scores <= 1)).all():
            return False
        if scores.shape[1] > 1:
            return bool(((scores.sum(1) - 1).abs() < 1e-2).all())
        # A single logit can lie in [0, 1] by chance, so see whether it stays there on extreme inputs.
        extremes = torch.cat([self.example * 0, self.example * 0 + 1, 1 - self.example, self.example.round()])
        scores = self._scores(extremes)
        return bool(((scores >= 0) & (scores <= 1)).all())

    def _warn_of_false_robustness(self) -> None:
        name = self.model.name
        if self.random:
            warn(
                f"{name} gives random outputs. Attacks average their gradients over repeated passes, and each verdict "
                f"is the majority of {VOTES} passes."
            )
        if self.probabilities:
            warn(f"{name} ends in a softmax or sigmoid, which hides gradients. Attacks use the logits behind it.")
        top = self.example_logits.topk(2).values
        gap = float((top[:, 0] - top[:, 1]).max())
        if gap > _SATURATED_GAP and not self.probabilities:
            warn(
                f"{name} has saturated logits (a gap of {gap:.0f}), at which plain cross-entropy has no gradient. "
                "Attacks use a form of the loss that keeps it."
            )


def magnitude(logits: Tensor) -> Tensor:
    """Each row's largest absolute logit, which sets the scale of its rounding errors."""
    return logits.masked_fill(_masked_out(logits), 0).abs().amax(1)


def agree(logits: Tensor, reference: Tensor, tolerance: float = 1e-4) -> bool:
    if logits.shape != reference.shape:
        return False
    errors = (logits - reference).masked_fill(_masked_out(reference), 0).abs()
    return bool(errors.max() <= tolerance * magnitude(reference).max())


def _masked_out(logits: Tensor) -> Tensor:
    """Models rule classes out with logits such as -1e4, -1e9 or minus infinity."""
    return logits < logits.amax(1, keepdim=True) - 5e3


def _moved_tensors(model: Model, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
    """Stand-ins for the weights that are elsewhere, in half precision, or made in inference mode."""
    moved: dict[str, Tensor] = {}
    for name, tensor in chain(model.named_parameters(), model.named_buffers()):
        halved = tensor.dtype in (torch.float16, torch.bfloat16)
        if tensor.device != device or halved or tensor.is_inference():
            copy = tensor.detach().to(device, dtype if halved else None, copy=True)
            moved[name] = nn.Parameter(copy, requires_grad=False) if isinstance(tensor, nn.Parameter) else copy
    return moved
