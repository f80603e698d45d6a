"""A whole attack as the user's own function, such as one around another library."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from epsball.attacks.driver import Search, SearchState
from epsball.attacks.problem import Problem
from epsball.core.batch import per_image
from epsball.core.threats import Threat
from epsball.models.classifier import Classifier
from epsball.runtime.devices import is_out_of_memory
from epsball.runtime.messages import EpsballError, cause, require, warn

AttackFunction = Callable[[Any, Tensor, Tensor, float], Any]


@dataclass(frozen=True)
class Function(Search[SearchState]):
    """Calls `function(model, images, labels, eps)` on each batch, and takes the images that it returns.

    Those outside the budget are moved back into it, with a warning.
    """

    steps: int = 1
    function: AttackFunction | None = None

    needs = "labels"
    stops_early = False

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__).strip("<>")

    def fits(self, threat: Threat) -> bool:
        return True

    def suited_to(self, threat: Threat) -> "Function":
        return Function(function=self.function)  # a job's `steps` are not for it

    def init(self, problem: Problem) -> SearchState:
        is_untargeted = problem.goal.targets is None or problem.goal.any_class
        require(is_untargeted, f"{self.name} is a function, which is given no targets. Write a Search for those.")
        return SearchState(problem.clean, problem.unknown_margin())

    def step(self, state: SearchState, problem: Problem, index: int) -> SearchState:
        batches = problem.fast_model.classifier.in_batches(len(problem.clean), lambda rows: self._call(problem, rows))
        given = torch.cat(batches)
        images = given.where(given.isfinite(), problem.clean)
        threat = problem.threat
        is_inside = threat.distance(images, problem.clean) <= threat.eps + threat.tolerance(images)
        is_inside &= ((given >= 0) & (given <= 1)).flatten(1).all(1)
        if not is_inside.all():
            warn(
                f"{self.name} returned images outside the budget or outside [0, 1]. They were moved back inside "
                "before they were scored."
            )
        return SearchState(images.where(per_image(is_inside), problem.project(images)), state.margin)

    def _call(self, problem: Problem, rows: slice) -> Tensor:
        assert self.function is not None
        clean, labels = problem.clean[rows], problem.goal.labels[rows]
        with _lent(problem.fast_model.classifier) as (model, batch_sizes):
            try:
                result = self.function(model, clean.clone(), labels.clone(), problem.threat.eps)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                call = f"{self.name}(model, images, labels, eps)"
                raise EpsballError(f"The attack {call} failed with {cause(error)}") from error
        problem.count.queries[rows] += round(sum(batch_sizes) / len(clean))
        shape = getattr(result, "shape", None)
        require(
            shape == clean.shape and torch.as_tensor(result).is_floating_point(),
            f"The attack {self.name} must return floats in the shape of its images, {tuple(clean.shape)}, not "
            f"{type(result).__name__ if shape is None else f'{result.dtype} of shape {tuple(shape)}'}.",
        )
        return torch.as_tensor(result).detach().to(clean)


@contextmanager
def _lent(classifier: Classifier) -> Iterator[tuple[nn.Module, list[int]]]:
    """The model in eval mode with autograd on, and the size of each batch that it gets. Its gradients are put back.

    It is the user's own module, unless epsball does something to the images before that sees them.
    """
    model = classifier.model
    is_resized = model.size not in (None, classifier.example.shape[2:])
    is_bare = not (is_resized or model.defences or model.bgr) and model.mean is None and model.std is None
    module = model.network if is_bare and isinstance(model.network, nn.Module) else model
    batch_sizes: list[int] = []
    with ExitStack() as stack:
        for member in classifier.members or [classifier]:
            stack.enter_context(member.borrowed.in_place())
        for weight in module.parameters():
            stack.callback(setattr, weight, "grad", weight.grad)
            stack.callback(weight.requires_grad_, weight.requires_grad)
            weight.grad = None
        if not isinstance(module, torch.jit.ScriptModule):
            stack.enter_context(
                module.register_forward_hook(lambda _, given, __: batch_sizes.extend(map(len, given[:1])))
            )
        stack.enter_context(torch.enable_grad())
        yield module, batch_sizes
