"""Running the user's model on a device, in eval mode and full precision, and leaving it as it was."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from epsball.core.threats import from_levels
from epsball.models.fast.trace import Trace
from epsball.models.model import Model, mean_logits
from epsball.runtime.devices import Device, pick_device
from epsball.runtime.isolation import evaluating
from epsball.runtime.messages import EpsballError

Mode = AbstractContextManager[object]

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class _Slot:
    """Where a module keeps a value: among its parameters, its buffers or its plain attributes."""

    table: dict[str, Any]
    name: str

    def get(self) -> Any:
        return self.table[self.name]

    def put(self, value: Any) -> None:
        self.table[self.name] = value


@contextmanager
def _replaced(stand_ins: Iterable[tuple[_Slot, Any]]) -> Iterator[None]:
    with ExitStack() as restore:
        for slot, stand_in in stand_ins:
            restore.callback(slot.put, slot.get())
            slot.put(stand_in)
        yield


class BorrowedModel:
    """Tensors that are elsewhere or in half precision have stand-ins, which take their place during each pass."""

    def __init__(self, model: Model, device: torch.device) -> None:
        self.model = model
        self.device = device
        is_double = next(model.parameters(), torch.empty(0)).dtype == torch.float64
        self.dtype = torch.float64 if is_double else torch.float32
        self.stand_ins = _stand_ins(model, device, self.dtype)
        self._modules = list(model.modules())
        self._updated_buffers: list[_Slot] = []

    def place(self, images: Tensor) -> Tensor:
        """uint8 or float images as contiguous floats in [0, 1] on the device."""
        if images.dtype == torch.uint8:
            return from_levels(images.to(self.device).to(self.dtype).contiguous())
        return images.to(self.dtype).to(self.device).contiguous()  # Apple's GPUs cannot hold float64, even to cast it

    def __call__(self, images: Tensor, *modes: Mode) -> Tensor:
        """[images, columns] of the model's own output, under the given modes."""
        inputs = images.to(self.device, copy=True)  # some models normalise in place
        with self.in_place(), ExitStack() as stack:
            stack.enter_context(_replaced((slot, slot.get().clone()) for slot in self._updated_buffers))
            if inputs.requires_grad:
                stack.enter_context(_replaced(_WITHOUT_CHECKPOINTING))
            for mode in modes:
                stack.enter_context(mode)
            output: Tensor = self.model(inputs)
        if output.ndim < 2:  # a single column, or a model that squeezes a batch of one
            output = output.reshape(1, -1) if len(images) == 1 else output.reshape(-1, 1)
        if output.shape[1:].numel() != output.shape[1] or len(output) % len(images):
            shape = tuple(output.shape)
            raise EpsballError(f"{self.model.name} must return [images, classes] scores, but it returns shape {shape}.")
        is_label = output.shape[1] == 1 and not output.is_floating_point()
        return (output if is_label else output.to(self.dtype)).flatten(1).to(images.device)

    def first_pass(self, images: Tensor, *modes: Mode) -> Tensor:
        """Also finds the buffers that a pass updates, as BatchNorm in train mode does. Later passes get copies."""
        return self(images, self._undoing_updates(), *modes)

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Eval mode, with the stand-ins in their slots."""
        with evaluating(self._modules), _replaced(self.stand_ins):
            yield

    @contextmanager
    def _undoing_updates(self) -> Iterator[None]:
        """A global hook also sees the modules behind a function, which `evaluating` cannot reach."""
        seen: set[nn.Module] = set()
        saved: list[tuple[_Slot, Tensor, Tensor, int]] = []

        def save_buffers(called: nn.Module, inputs: Any) -> None:
            unseen = set() if called in seen else set(called.modules()) - seen
            seen.update(unseen)
            with torch._C.DisableTorchFunction():  # this is no part of the pass, so a trace must not count it
                for slot in _slots(*(module._buffers for module in unseen)):
                    if not (buffer := slot.get()).is_inference():
                        saved.append((slot, buffer, buffer.clone(), buffer._version))

        try:
            with nn.modules.module.register_module_forward_pre_hook(save_buffers):
                yield
        finally:
            for slot, buffer, before, version in saved:
                if slot.get() is not buffer or buffer._version != version or not torch.equal(buffer, before):
                    buffer.data = before
                    slot.put(buffer)
                    self._updated_buffers.append(slot)


class BorrowedEnsemble(BorrowedModel):
    """Its members are borrowed one by one, so that each one's output is read as logits before they are averaged."""

    def __init__(self, model: Model, first: BorrowedModel, members: Sequence[Callable[..., Tensor]]) -> None:
        self.model = model
        self.device = first.device
        self.dtype = first.dtype
        self._members = members

    def __call__(self, images: Tensor, *modes: Mode) -> Tensor:
        return mean_logits(self._members, self.model.prepared(images), *modes)

    first_pass = __call__


@contextmanager
def training(model: nn.Module) -> Iterator[None]:
    """Train mode, for a model of epsball's own that is otherwise kept in eval mode."""
    try:
        model.train()
        yield
    finally:
        model.eval()


def placements(model: Model, example: Tensor, asked: Device) -> Iterator[BorrowedModel]:
    """The model on its best device, and then, if it fails there, on those that hold tensors which cannot be moved."""
    first = BorrowedModel(model, _preferred_device(model, example) if asked in (None, "auto") else pick_device(asked))
    yield first
    trace = Trace()
    with suppress(Exception):  # it fails as it did before, and this time shows where its tensors are
        first.first_pass(first.place(example), trace)
    others = [device for device in trace.devices if device != first.device]
    # A function that calls NumPy reads no tensor of its own.
    yield from (BorrowedModel(model, device) for device in others or {_CPU} - {first.device})


def _preferred_device(model: Model, example: Tensor) -> torch.device:
    """An accelerator that holds the weights or the images. Only a module's weights can be moved to another."""
    weights = next(model.parameters(), example)
    for device in (weights.device, example.device):
        if device != _CPU:
            return device
    return pick_device(None) if isinstance(model.network, nn.Module) else _CPU


def _slots(*tables: Any) -> list[_Slot]:
    return [
        _Slot(table, name)
        for table in tables
        for name, value in table.items()
        if isinstance(value, Tensor) and not nn.parameter.is_lazy(value)
    ]


def _stand_ins(model: Model, device: torch.device, dtype: torch.dtype) -> list[tuple[_Slot, Tensor]]:
    """For the tensors that are elsewhere, in half precision, or made in inference mode. Tied ones stay tied."""
    copies: dict[int, Tensor] = {}
    stand_ins = []
    for module in model.modules():
        for slot in _slots(module._parameters, module._buffers, vars(module)):
            tensor = slot.get()
            is_half = tensor.dtype in (torch.float16, torch.bfloat16)
            if tensor.device == device and not is_half and not tensor.is_inference():
                continue
            if id(tensor) not in copies:
                copy = tensor.detach().to(device, dtype if is_half else None, copy=True)
                is_parameter = isinstance(tensor, nn.Parameter)
                copies[id(tensor)] = nn.Parameter(copy, requires_grad=False) if is_parameter else copy
            stand_ins.append((slot, copies[id(tensor)]))
    return stand_ins


class _ReentrantCall:
    @staticmethod
    def apply(function: Callable[..., Any], preserve_rng_state: bool, *arguments: Any) -> Any:
        return function(*arguments)


def _non_reentrant_call(*arguments: Any, **options: Any) -> Iterator[None]:
    yield


_CHECKPOINTING = vars(torch.utils.checkpoint)
_WITHOUT_CHECKPOINTING: list[tuple[_Slot, Any]] = [
    (_Slot(_CHECKPOINTING, name), _ReentrantCall if name == "CheckpointFunction" else _non_reentrant_call)
    for name in _CHECKPOINTING
    if name == "CheckpointFunction" or name.startswith("_checkpoint_without_reentrant")
]
"""Stand-ins that make `torch.utils.checkpoint` a plain call.

It would run its part of the model again during the backward pass, when eval mode, the other stand-ins, the tuned path
and an attack's edits have all ended. torch has no switch for it.
"""
