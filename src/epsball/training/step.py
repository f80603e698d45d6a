"""One training step: attack the batch, and learn from it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from epsball.attacks.ascent import Ascent
from epsball.attacks.driver import run
from epsball.attacks.objective import Objective
from epsball.attacks.problem import Problem, Tally
from epsball.losses import CrossEntropy, Goal, Loss
from epsball.messages import require
from epsball.models.routes import Learning
from epsball.models.surrogate import Surrogate
from epsball.rng import Rng
from epsball.threat import Threat
from epsball.training.losses import Batch, Divergence
from epsball.training.recipes import Phase


def perturbed(
    surrogate: Surrogate,
    search: Ascent,
    threat: Threat,
    clean: Tensor,
    labels: Tensor,
    rng: Rng,
    loss: Loss | None = None,
) -> Tensor:
    """The engine's attack, in eval mode, run to its last step on every image."""
    goal = Goal(labels, clean_logits=surrogate(clean) if isinstance(loss, Divergence) else None)
    problem = Problem(surrogate, Objective(loss or CrossEntropy()), threat, clean, goal, rng, Tally.empty(clean))
    return run(search.suited_to(threat), problem).images


def learn(surrogate: Surrogate, phase: Phase, batch: Batch) -> Tensor:
    """Leaves the loss's gradient in the weights, and returns the loss."""
    classifier = surrogate.classifier
    modes: list[AbstractContextManager[object]] = [Learning()]
    if surrogate.dtype == torch.bfloat16:  # fp16 would need loss scaling, so it is used for the attack only
        modes.append(torch.autocast(classifier.device.type, surrogate.dtype, cache_enabled=False))

    def backward() -> Tensor:
        classifier.model.zero_grad()
        with torch.enable_grad():
            loss = phase.loss(lambda images: classifier.logits(images, _training(classifier.model), *modes), batch)
            require(loss.requires_grad, f"No gradient reaches the weights of {classifier.model.name}.")
            loss.backward()
        return loss.detach()

    with ExitStack() as restore:
        if phase.awp is not None:
            with _restoring(list(classifier.model.buffers())):
                backward()
            weights = [p for p in classifier.model.parameters() if p.ndim > 1 and p.grad is not None]
            restore.enter_context(_restoring(weights))
            for weight in weights:
                assert weight.grad is not None
                weight.add_(weight.grad * (weight.norm() / weight.grad.norm().clamp_min(1e-20)), alpha=phase.awp.gamma)
        return backward()


def scaled(threat: Threat, share: float) -> Threat:
    return replace(threat, eps=threat.eps * min(share, 1))


@contextmanager
def _training(model: nn.Module) -> Iterator[None]:
    try:
        model.train()
        yield
    finally:
        model.eval()


@contextmanager
def _restoring(tensors: list[Tensor] | list[nn.Parameter]) -> Iterator[None]:
    saved = [tensor.clone() for tensor in tensors]
    yield
    for tensor, value in zip(tensors, saved, strict=True):
        tensor.copy_(value)
