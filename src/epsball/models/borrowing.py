"""Running the user's model on a device, in eval mode and full precision, and leaving it as it was."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from epsball.models.model import Model
from epsball.models.runtime import Device, evaluating, pick_device
from epsball.models.trace import tensors_in

Mode = AbstractContextManager[object]

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class _Slot:
    """Where a module keeps a tensor: among its parameters, its buffers or its plain attributes."""

    table: Any
    name: str

    def get(self) -> Tensor:
        tensor: Tensor = self.table[self.name]
        return tensor

    def put(self, tensor: Tensor) -> None:
        self.table[self.name] = tensor


class BorrowedModel:
    """Tensors that are elsewhere or in half precision have stand-ins, which take their place during each pass."""

    def __init__(self, model: Model, device: torch.device) -> None:
        self.model, self.device = model, device
        is_double = next(model.parameters(), torch.empty(0)).dtype == torch.float64
        self.dtype = torch.float64 if is_double else torch.float32
        self.stand_ins = _stand_ins(model, device, self.dtype)
        self._updated_buffers: list[_Slot] = []

    def __call__(self, images: Tensor, *modes: Mode) -> Tensor:
        """The model's raw output under the given modes."""
        inputs = images.to(self.device, copy=True)  # some models normalise in place
        with self.in_place(), ExitStack() as stack:
            for slot in self._updated_buffers:
                stack.callback(slot.put, slot.get())
                slot.put(slot.get().clone())
            if inputs.requires_grad:
                stack.enter_context(_without_checkpointing())
            for mode in modes:
                stack.enter_context(mode)
            output: Tensor = self.model(inputs)
        return output

    def first_pass(self, images: Tensor, *modes: Mode) -> Tensor:
        """Also finds the buffers that a pass updates, as BatchNorm in train mode does. Later passes get copies."""
        return self(images, self._undoing_updates(), *modes)

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Eval mode, with the stand-ins in their slots."""
        with evaluating(self.model), ExitStack() as restore:
            for slot, stand_in in self.stand_ins:
                restore.callback(slot.put, slot.get())
                slot.put(stand_in)
            yield

    @contextmanager
    def _undoing_updates(self) -> Iterator[None]:
        """A global hook also sees the modules behind a function, which `evaluating` cannot reach."""
        seen: set[nn.Module] = set()
        saved: list[tuple[_Slot, Tensor, Tensor, int]] = []

        def save_buffers(called: nn.Module, inputs: Any) -> None:
            for module in () if called in seen else set(called.modules()) - seen:
                seen.add(module)
                for slot in _slots(module._buffers):
                    if not (buffer := slot.get()).is_inference():
                        saved.append((slot, buffer, buffer.clone(), buffer._version))

        try:
            with nn.modules.module.register_module_forward_pre_hook(_unobserved(save_buffers)):
                yield
        finally:
            for slot, buffer, before, version in saved:
                if slot.get() is not buffer or buffer._version != version or not torch.equal(buffer, before):
                    buffer.data = before
                    slot.put(buffer)
                    self._updated_buffers.append(slot)


@contextmanager
def training(model: nn.Module) -> Iterator[None]:
    """Train mode, for a model of epsball's own that is otherwise kept in eval mode."""
    try:
        model.train()
        yield
    finally:
        model.eval()


def _unobserved(hook: Callable[[nn.Module, Any], None]) -> Callable[[nn.Module, Any], None]:
    """What the hook does is no part of the pass, so a trace must not count it."""

    def run(module: nn.Module, inputs: Any) -> None:
        with torch._C.DisableTorchFunction():
            hook(module, inputs)

    return run


def devices_to_try(model: Model, example: Tensor, asked: Device) -> Iterator[torch.device]:
    """The best device for a model, and then, if it fails there, those that hold tensors which cannot be moved."""
    first = _preferred_device(model, example) if asked in (None, "auto") else pick_device(asked)
    yield first
    borrowed, read = BorrowedModel(model, first), _DevicesRead()
    with suppress(Exception):  # it fails as it did before, and this time shows where its tensors are
        borrowed.first_pass(example.to(borrowed.dtype), read)
    yield from (device for device in read.devices or [_CPU] if device != first)
    if set(read.devices) == {first} != {_CPU}:  # as in a function that calls NumPy
        yield _CPU


def _preferred_device(model: Model, example: Tensor) -> torch.device:
    """An accelerator that holds the weights or the images. Only a module's weights can be moved to another."""
    weights = next(model.parameters(), example)
    for device in (weights.device, example.device):
        if device != _CPU:
            return device
    return pick_device(None) if isinstance(model.network, nn.Module) else _CPU


class _DevicesRead(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.devices: dict[torch.device, None] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        arguments = tensors_in((args, tuple(kwargs.values())))
        self.devices |= {tensor.device: None for tensor in arguments if tensor.ndim}
        return func(*args, **kwargs)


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


@contextmanager
def _without_checkpointing() -> Iterator[None]:
    """Makes `torch.utils.checkpoint` a plain call.

    It would run its part of the model again during the backward pass, when eval mode, the stand-ins, the tuned path
    and an attack's edits have all ended. torch has no switch for it.
    """

    def call(function: Callable[..., Any], preserve_rng_state: bool, *arguments: Any) -> Any:
        return function(*arguments)

    def do_nothing(*arguments: Any, **options: Any) -> Iterator[None]:
        yield

    checkpointing = vars(torch.utils.checkpoint)
    replacements: dict[str, Any] = {"CheckpointFunction": type("PlainCall", (), {"apply": call})}
    replacements |= {name: do_nothing for name in checkpointing if name.startswith("_checkpoint_without_reentrant")}
    originals = {name: checkpointing[name] for name in replacements}
    checkpointing.update(replacements)
    try:
        yield
    finally:
        checkpointing.update(originals)
