"""One training step: attack the batch, and learn from it."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from epsball.attacks.driver import run
from epsball.attacks.objective import Objective
from epsball.attacks.problem import Problem
from epsball.attacks.searches.ascent import Ascent
from epsball.core.batch import chunks, select
from epsball.core.losses import CrossEntropy, Goal, Loss
from epsball.core.rng import Rng
from epsball.core.threats import Threat
from epsball.models.borrowing import training
from epsball.models.fast.mode import TrainingOpsMode
from epsball.models.fast.model import FastModel
from epsball.models.model import Model
from epsball.runtime.devices import halved, unless_out_of_memory
from epsball.runtime.distributed import process_group
from epsball.runtime.messages import require
from epsball.training.losses import Batch, Divergence
from epsball.training.recipes import Phase


def perturbed(
    fast_model: FastModel,
    search: Ascent,
    threat: Threat,
    clean: Tensor,
    labels: Tensor,
    rng: Rng,
    loss: Loss | None = None,
) -> Tensor:
    """The engine's attack, in eval mode, run to its last step on every image."""
    goal = Goal(labels, clean_logits=fast_model(clean) if isinstance(loss, Divergence) else None)
    problem = Problem.fresh(fast_model, Objective(loss or CrossEntropy()), threat, clean, goal, rng)
    return run(search.suited_to(threat), problem).images


class Learner:
    """Takes the gradient of a batch's mean loss, over all processes, and in pieces if memory is short."""

    def __init__(self, model: Model) -> None:
        self._piece = math.inf
        self._pass: nn.Module = _Pass(model)
        self._accelerator: Any = None
        if process_group().size > 1:
            from accelerate import Accelerator, DistributedDataParallelKwargs

            options = DistributedDataParallelKwargs(find_unused_parameters=True, broadcast_buffers=False)
            on_cpu = next(model.parameters()).device.type == "cpu"
            self._accelerator = Accelerator(device_placement=False, cpu=on_cpu, kwargs_handlers=[options])
            self._pass = self._accelerator.prepare_model(self._pass)

    def __call__(self, fast_model: FastModel, phase: Phase, batch: Batch) -> Tensor:
        """Leaves the gradient in the weights, and returns the loss."""
        model = fast_model.classifier.model
        with ExitStack() as restore:
            if phase.awp is not None:
                with _restoring(list(model.buffers())):
                    self._backward(fast_model, phase, batch)
                weights = [p for p in model.parameters() if p.ndim > 1 and p.grad is not None]
                restore.enter_context(_restoring(weights))
                for weight in weights:
                    assert weight.grad is not None
                    scale = weight.norm() / weight.grad.norm().clamp_min(1e-20)
                    weight.add_(weight.grad * scale, alpha=phase.awp.gamma)
            return self._backward(fast_model, phase, batch)

    def agree_on_statistics(self, model: Model) -> None:
        """Each process has kept BatchNorm's statistics of its own images."""
        for buffer in model.module.buffers() if self._accelerator else ():
            if buffer.is_floating_point():
                buffer.copy_(self._accelerator.reduce(buffer, "mean"))

    def _backward(self, fast_model: FastModel, phase: Phase, batch: Batch) -> Tensor:
        model, count, sums = fast_model.classifier.model, len(batch.labels), None
        while sums is None:
            model.zero_grad()
            size = int(min(self._piece, count))
            with unless_out_of_memory():
                pieces = [self._sums(fast_model, phase, batch, rows) for rows in chunks(count, size)]
                sums = torch.stack(pieces).sum(0)
            self._piece = self._piece if sums is not None else halved(size, model.name)
        loss, weight = self._accelerator.reduce(sums, "mean") if self._accelerator else sums
        torch._foreach_div_([p.grad for p in model.parameters() if p.grad is not None], weight)
        return torch.div(loss, weight)

    def _sums(self, fast_model: FastModel, phase: Phase, batch: Batch, rows: slice) -> Tensor:
        """Adds a piece's summed gradient to the weights, and returns its summed loss and weight."""
        is_last = rows.stop == len(batch.labels)
        held_back = self._accelerator.no_sync(self._pass) if self._accelerator and not is_last else nullcontext()
        with torch.enable_grad(), held_back:
            losses = phase.loss(partial(self._pass, fast_model), select(batch, rows))
            losses, weights = losses if isinstance(losses, tuple) else (losses, torch.ones_like(losses))
            require(losses.requires_grad, f"No gradient reaches the weights of {fast_model.name}.")
            total, finished = losses @ weights, False
            with unless_out_of_memory() if self._accelerator else nullcontext():
                total.backward()
                finished = True
            require(finished, "Memory ran out while the processes were sharing gradients. Lower --batch-size.")
        return torch.stack([total.detach(), weights.sum()])


class _Pass(nn.Module):
    """A pass in training mode, as a module that DistributedDataParallel can wrap."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, fast_model: FastModel, images: Tensor) -> Tensor:
        modes: list[AbstractContextManager[object]] = [training(self.model), TrainingOpsMode()]
        if fast_model.dtype == torch.bfloat16:  # fp16 would need loss scaling, so it is used for the attack only
            modes.append(torch.autocast(images.device.type, fast_model.dtype, cache_enabled=False))
        return fast_model.classifier.logits(images, *modes)


def scaled(threat: Threat, share: float) -> Threat:
    return replace(threat, eps=threat.eps * min(share, 1))


@contextmanager
def _restoring(tensors: list[Tensor] | list[nn.Parameter]) -> Iterator[None]:
    saved = [tensor.clone() for tensor in tensors]
    yield
    for tensor, value in zip(tensors, saved, strict=True):
        tensor.copy_(value)
