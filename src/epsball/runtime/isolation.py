"""Borrowing a user's model and process without leaving a trace."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from epsball.runtime.context import set_within
from epsball.runtime.messages import require

_callers_default_device: ContextVar[torch.device | None] = ContextVar("default device", default=None)


@contextmanager
def evaluating(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Eval mode, with each module's own mode put back afterwards, and the default device that the model expects."""
    in_training = [module for module in modules if module.training]
    try:
        for module in in_training:
            module.training = False
        with _callers_default_device.get() or nullcontext():
            yield
    finally:
        for module in in_training:
            module.training = True


@contextmanager
def true_fp32(device: torch.device) -> Iterator[None]:
    """CUDA runs fp32 convolutions in TF32 by default, and `set_float32_matmul_precision` affects CPUs too.

    torch has old flags and new ones for this, and reading an old one raises if they disagree. So both are set.
    """
    libraries: Any = torch.backends
    cudnn = libraries.cudnn
    backends = [cudnn, cudnn.conv, cudnn.rnn] if device.type == "cuda" else []
    backends += [libraries.cuda.matmul, libraries.mkldnn.matmul, libraries.mkldnn.conv, libraries.mkldnn.rnn]
    with ExitStack() as restore:
        restore.callback(_restore_precisions, [(backend, backend.fp32_precision) for backend in backends])
        for backend in backends:
            backend.fp32_precision = "ieee"
        restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        if device.type == "cuda" and _old_cudnn_flag_is_on():
            restore.callback(setattr, cudnn, "allow_tf32", True)
            cudnn.allow_tf32 = False
        yield


def _old_cudnn_flag_is_on() -> bool:
    try:
        return torch.backends.cudnn.allow_tf32
    except RuntimeError:  # it disagrees with the new flags, which are off
        return True


def _restore_precisions(precisions: list[tuple[Any, str]]) -> None:
    """A backend that followed a wider setting, such as `torch.backends.fp32_precision`, follows it again."""
    for backend, precision in precisions:
        backend.fp32_precision = "none"
        if backend.fp32_precision != precision:
            backend.fp32_precision = precision


def _encourage_memory_reuse() -> None:
    """glibc returns freed activations to the system after every pass, and faulting them in again is slow.

    It stops doing so for blocks up to the largest that it has seen freed, of at most 32 MiB, so one such block is made
    and freed untouched. That lasts, as it does after any tensor of that size. `mallopt` is no faster, and would turn
    glibc's own tuning off for good and replace any thresholds that the caller has set.
    """
    torch.empty(2**25 - 2**16, dtype=torch.uint8, device="cpu")


@contextmanager
def isolated(seed: int, device: torch.device) -> Iterator[None]:
    """Shields a job from the caller's autograd, autocast and default device, and the caller from its random draws.

    That holds on `device`, on the CPU, and on every other device that may hold a model's weights.
    """
    require(0 <= seed < 2**63, f"The seed must be a whole number from 0 up, not {seed}.")
    accelerator = _accelerator_in_use(device)
    count = 0 if accelerator.type == "cpu" else torch.get_device_module(accelerator).device_count()
    _encourage_memory_reuse()
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast(accelerator.type, enabled=False),
        _cpu_by_default(),
        torch.random.fork_rng(range(count), device_type=accelerator.type),
        true_fp32(accelerator),
    ):
        seed_models(seed, accelerator)
        yield


@contextmanager
def _cpu_by_default() -> Iterator[None]:
    """After `torch.set_default_device`, a job's own labels and ids still belong on the CPU."""
    with ExitStack() as stack:
        if (default := torch.get_default_device()).type != "cpu":  # a default device slows every call to torch
            stack.enter_context(set_within(_callers_default_device, default))
            stack.enter_context(torch.device("cpu"))
        yield


def _accelerator_in_use(device: torch.device) -> torch.device:
    """`device`, unless that is the CPU and the caller has started an accelerator. None is started here."""
    accelerator = torch.accelerator.current_accelerator()
    if device.type != "cpu" or accelerator is None:
        return device
    module = torch.get_device_module(accelerator)
    started = module.is_initialized() if hasattr(module, "is_initialized") else module.is_available()  # MPS has none
    return accelerator if started else device


def seed_models(seed: int, device: torch.device) -> None:
    """Seeds the CPU and every device of this kind. Only models draw from them: for noise, dropout or fresh weights."""
    seed %= 2**63
    torch.default_generator.manual_seed(seed)
    if device.type == "mps":
        torch.mps.manual_seed(seed)
    elif device.type != "cpu":
        torch.get_device_module(device).manual_seed_all(seed)
