"""The two halves of a training step: the attack on a batch, and the gradient of its loss."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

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
from epsball.runtime.messages import EpsballError, option, require
from epsball.training.balance import Balance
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
    """The attack's last iterate for every image, fooled or not. It runs in eval mode."""
    goal = Goal(labels, clean_logits=fast_model(clean) if isinstance(loss, Divergence) else None)
    problem = Problem.fresh(fast_model, Objective(loss or CrossEntropy()), threat, clean, goal, rng)
    return run(search.suited_to(threat), problem).images


class Backpropagation:
    """Takes the gradient of a batch's mean loss, over all processes, and in micro-batches if memory is short."""

    def __init__(self, model: Model) -> None:
        self.balance: Balance | None = None
        self._micro_batch_size = sys.maxsize
        self._forward: nn.Module = _TrainingPass(model)
        if process_group().size > 1:
            self._forward = DistributedDataParallel(self._forward, find_unused_parameters=True, broadcast_buffers=False)

    def __call__(self, fast_model: FastModel, phase: Phase, batch: Batch) -> Tensor:
        """Leaves the gradient in the weights, and returns the loss."""
        if phase.awp is None:
            return self._backward(fast_model, phase, batch)
        # Adversarial weight perturbation: one step uphill, the gradient there, and back.
        model = fast_model.classifier.model
        with _restoring([*model.buffers(), *([] if self.balance is None else [self.balance.sums])]):
            self._backward(fast_model, phase, batch)
        weights = [weight for weight in model.parameters() if weight.ndim > 1 and weight.grad is not None]
        with _restoring(weights):
            for weight in weights:
                assert weight.grad is not None
                weight.add_(weight.grad * (weight.norm() / weight.grad.norm().clamp_min(1e-20)), alpha=phase.awp.gamma)
            return self._backward(fast_model, phase, batch)

    def _backward(self, fast_model: FastModel, phase: Phase, batch: Batch) -> Tensor:
        model = fast_model.classifier.model
        while True:
            model.zero_grad()
            size = min(self._micro_batch_size, len(batch.labels))
            with unless_out_of_memory():
                parts = [self._accumulate(fast_model, phase, batch, rows) for rows in chunks(len(batch.labels), size)]
                sums = torch.stack(parts).sum(0)
                break
            self._micro_batch_size = halved(size, model.name)
        process_group().average_(sums)  # as DistributedDataParallel has done with the gradients
        loss, total_weight = sums
        torch._foreach_div_([weight.grad for weight in model.parameters() if weight.grad is not None], total_weight)
        return torch.div(loss, total_weight)

    def _accumulate(self, fast_model: FastModel, phase: Phase, batch: Batch, rows: slice) -> Tensor:
        """Adds a micro-batch's summed gradient to the weights. Returns the sums of its losses and of their weights."""
        shared = self._forward if isinstance(self._forward, DistributedDataParallel) else None
        is_last = rows.stop == len(batch.labels)
        with torch.enable_grad(), shared.no_sync() if shared and not is_last else nullcontext():
            part = select(batch, rows)
            losses = phase.loss(partial(self._logits, fast_model, part.labels), part)
            if isinstance(losses, tuple):  # class weights on top of the loss's own can lose a class
                losses, weights = losses
            else:
                weights = torch.ones_like(losses) if self.balance is None else self.balance.weights[part.labels]
            require(losses.requires_grad, f"No gradient reaches the weights of {fast_model.name}.")
            total = losses @ weights
            with unless_out_of_memory() if shared else nullcontext():  # the others cannot start this exchange again
                total.backward()
                return torch.stack([total.detach(), weights.sum()])
        raise EpsballError(f"Memory ran out while the processes were sharing gradients. Lower {option('batch_size')}.")

    def _logits(self, fast_model: FastModel, labels: Tensor, images: Tensor) -> Tensor:
        """As the loss sees them. The adversarial images come last."""
        logits: Tensor = self._forward(fast_model, images)
        if self.balance is None:
            return logits
        self.balance.observe(logits[-len(labels) :], labels)
        return logits + self.balance.offsets


class _TrainingPass(nn.Module):
    """A forward pass in training mode, as a module that DistributedDataParallel can wrap."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, fast_model: FastModel, images: Tensor) -> Tensor:
        modes: list[AbstractContextManager[object]] = [training(self.model), TrainingOpsMode()]
        if fast_model.dtype == torch.bfloat16:  # fp16 would need loss scaling, so it is used for the attack only
            modes.append(torch.autocast(images.device.type, fast_model.dtype, cache_enabled=False))
        return fast_model.classifier.logits(images, *modes)


@contextmanager
def _restoring(tensors: Sequence[Tensor]) -> Iterator[None]:
    saved = [tensor.clone() for tensor in tensors]
    yield
    for tensor, value in zip(tensors, saved, strict=True):
        tensor.copy_(value)
