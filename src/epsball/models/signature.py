"""What a model computes, as hashes. They come from watching a pass, so they see code and tensors wherever those are."""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from epsball.core.hashing import digest
from epsball.models.borrowing import training
from epsball.models.classifier import Classifier
from epsball.models.fast.trace import Trace
from epsball.models.intercepting import Call, Interceptor, leaves, tensors_in
from epsball.models.model import Model
from epsball.runtime.isolation import isolated

_WAYS_OUT_OF_TORCH = {
    *("numpy", "tolist", "item", "data_ptr", "equal", "allclose", "is_nonzero"),
    *("__array__", "__dlpack__", "__bool__", "__float__", "__int__", "__index__", "__contains__", "__reduce_ex__"),
}


@dataclass(frozen=True)
class Signature:
    """Of one pass over fixed images. None of its parts covers the values of the parameters and buffers."""

    graph: str | None
    """Every kernel with its arguments, on this device. None if part of the work is out of torch's sight."""
    structure: str
    """The calls, and the tensors that they read besides the weights. It is the same on any device."""
    answers: str
    """To few enough digits to be the same on any device."""


@dataclass(eq=False)
class Identity:
    """The hashes of one classifier, each worked out when it is first asked for."""

    classifier: Classifier

    @cached_property
    def weights(self) -> str:
        return self.classifier.model.fingerprint()

    @cached_property
    def forward(self) -> Signature:
        return self._signature()

    @cached_property
    def backward(self) -> Signature:
        """It also sees a change to the backward pass alone."""
        size = None
        with _probing(self.classifier) as probes, torch.enable_grad():
            probe = probes[:1].requires_grad_()
            with _Graph(probe, self.classifier) as graph, suppress(RuntimeError):  # there may be no gradient
                size = torch.autograd.grad(self.classifier.logits(probe).max(), probe)[0].abs().sum()
        return Signature(graph.hash, "", "" if size is None else f"{float(size):.2g}")

    def behaviour(self, with_gradient: bool = False) -> str:
        """What tells this model from another on any device."""
        model = self.classifier.model
        gradient = self.backward.answers if with_gradient else None
        said = (model.version, *model.capabilities.items())
        return digest(self.weights, said, self.forward.structure, self.forward.answers, gradient)

    def structure_in_training(self) -> str:
        """What the code does with any weights, in both modes. It updates statistics, so it is for a copy of a model."""
        return digest(self.forward.structure, self._signature(in_training=True).structure)

    def _signature(self, in_training: bool = False) -> Signature:
        classifier = self.classifier
        trace = Trace()
        mode = partial(training, classifier.model) if in_training else nullcontext
        with _probing(classifier) as probes, _Graph(probes, classifier) as graph:
            escapes = _Escapes(graph)
            batches = probes.split(1 if classifier.capabilities.batch_dependent else 2)
            logits = torch.cat([classifier.logits(batch, mode(), trace, escapes) for batch in batches])
        top = logits.topk(2)
        answers = digest([f"{value:.3g}" for value in top.values.flatten().tolist()], top.indices.tolist())
        if escapes.found or graph.is_incomplete or not graph.depends_on_images(logits):
            return Signature(None, digest([name for name, *_ in trace.operations]), answers)
        return Signature(graph.hash, digest(trace.operations, graph.constants), answers)


@contextmanager
def _probing(classifier: Classifier) -> Iterator[Tensor]:
    """Two fixed images, and fixed draws for a random model. Defences are known by their settings, so they are off."""
    example = classifier.example
    values = torch.arange(2 * example.numel(), dtype=torch.float64).mul(0.618034).frac().view(2, *example.shape[1:])
    values[1].pow_(3)
    with isolated(0, example.device), ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        random.seed(0)
        np.random.seed(0)
        for part in classifier.model.modules():
            if isinstance(part, Model):
                restore.callback(setattr, part, "defences", part.defences)
                part.defences = ()
        yield values.to(example.dtype).to(example.device)


class _Graph(TorchDispatchMode):
    """Sees the kernels inside TorchScript and in the backward pass too."""

    def __init__(self, images: Tensor, classifier: Classifier) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.hash = ""
        self.constants: list[str] = []
        """Hashes of what was read without being a weight or made in the pass: plain attributes, closures, globals."""
        self.is_incomplete = False
        self._held = [images]  # so that no id is used twice
        for member in classifier.members or [classifier]:
            with member.borrowed.in_place():
                self._held += [*member.model.parameters(), *member.model.buffers()]
        self._names = {_storage(tensor): f"given {index}" for index, tensor in enumerate(self._held)}
        self._from_images = {_storage(images)}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports the compiler, which takes a second

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        arguments = (args, tuple(kwargs.items()))
        with self._observing():
            self.hash = digest(self.hash, str(func), *(self._name(value) for value in leaves(arguments)))
        result = func(*args, **kwargs)
        with self._observing():
            read = {_storage(tensor) for tensor in tensors_in(arguments)}
            for index, tensor in enumerate(tensors_in(result)):
                self._held.append(tensor)
                self._names[id(tensor)] = name = f"{self.hash} {index}"
                if _storage(tensor) not in read:
                    self._names[_storage(tensor)] = name
                if read & self._from_images:
                    self._from_images.add(_storage(tensor))
        return result

    def depends_on_images(self, tensor: Tensor) -> bool:
        return self.is_incomplete or _storage(tensor) in self._from_images

    def _name(self, value: Any) -> object:
        if isinstance(value, torch.ScriptObject):  # the packed weights of a quantised layer
            state: Any = value.__getstate__()
            self.constants.append(digest(*leaves(state[0])))
            return self.constants[-1]
        if not isinstance(value, Tensor):
            return value
        if id(value) not in self._names and _storage(value) not in self._names:
            self._held.append(value)
            self._names[id(value)] = digest(value)
            self.constants.append(self._names[id(value)])
        name = self._names.get(id(value)) or self._names[_storage(value)]
        return name, value.shape, value.stride(), value.storage_offset()

    @contextmanager
    def _observing(self) -> Iterator[None]:
        """An exotic tensor must not fail the pass. The model then counts as one that cannot be hashed."""
        try:
            with torch._C.DisableTorchFunction():
                yield
        except (RuntimeError, TypeError, AttributeError):
            self.is_incomplete = True


def _storage(tensor: Tensor) -> int:
    """Views and aliases share it. A tensor keeps its storage's Python object, and so its id, alive."""
    return id(tensor.untyped_storage())


@dataclass(eq=False)
class _Escapes(Interceptor):
    """Notices values from the image that leave torch, for NumPy or for an `if`. What follows cannot be hashed."""

    graph: _Graph
    found: bool = False

    def intercept(self, func: Call, /, *args: Any, **kwargs: Any) -> Any:
        if getattr(func, "__name__", "") in _WAYS_OUT_OF_TORCH:
            self.found |= any(map(self.graph.depends_on_images, tensors_in(args)))
        return func(*args, **kwargs)
