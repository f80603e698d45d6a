"""A second device, made of CPU memory and CPU kernels, that is as strict as a GPU.

    @second_device.test
    def test_something(tmp_path):
        eb.attack(model, images, device=second_device.NAME)

Registering a device changes torch for good, so such tests run in one process of their own. Their arguments must be
picklable, which `monkeypatch` and `cli` are not: use `unittest.mock`.

Like CUDA, the device refuses operations that mix its tensors with the CPU's, has no `.numpy()`, divides by a number
through its reciprocal, draws from a generator of its own, and runs backward passes in another thread.
"""

import functools
import importlib
import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "second"

aten = torch.ops.aten
_CPU = torch.device("cpu")
_CPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_INDEXING = ("aten::index", "aten::index_put_", "aten::_index_put_impl_")
_DIVIDING = (aten.div.Tensor, aten.div_.Tensor)
_COMPOSITES = ("convolution", "convolution_backward", "empty_like", "clone", "_to_copy", "copy_")
"""torch builds these from hooks for other devices, or slowly."""


def test(function):
    """Runs a test in the process that has the device."""

    @functools.wraps(function)
    def elsewhere(**arguments):
        _process().submit(_run, function.__module__, function.__name__, arguments).result()

    return elsewhere


def without_float64():
    """Inside, the device refuses float64, as Apple's GPU does."""
    return mock.patch.object(_Backend, "has_float64", False)


@functools.cache
def _process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), register)


def _run(module, name, arguments):
    from epsball import EpsballWarning

    with warnings.catch_warnings(action="ignore", category=EpsballWarning):
        try:
            getattr(importlib.import_module(module), name).__wrapped__(**arguments)
        except Exception:
            raise
        except BaseException as outcome:  # pytest's own failures cannot be pickled
            raise AssertionError(outcome) from outcome


class _Backend:
    """What `torch.cuda` is to CUDA."""

    generator = torch.Generator()
    has_float64 = True

    def is_available(self):
        return True

    def is_initialized(self):
        return True

    def _is_in_bad_fork(self):
        return False

    def device_count(self):
        return 1

    def current_device(self):
        return 0

    def mem_get_info(self, device):
        return 2**30, 2**30

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def manual_seed_all(self, seed):
        self.generator.manual_seed(seed + 1)  # one seed gives other numbers than on the CPU

    def get_rng_state(self, device=None):
        return self.generator.get_state()

    def set_rng_state(self, state, device=None):
        self.generator.set_state(state)


@functools.cache
def register():
    """Adds the device to this process. Its kernels last as long as the returned libraries do."""
    _setup_privateuseone_for_python_backend(NAME, _Backend())
    kernels, others = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    others.fallback(_compute, "PrivateUse1")
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("CPU") + [f"aten::{n}" for n in _COMPOSITES]:
        namespace, _, name = name.partition("::")
        if namespace != "aten" or torch._C._dispatch_has_kernel_for_dispatch_key(
            f"aten::{name}", "CompositeImplicitAutograd"
        ):
            continue
        packet, _, overload = name.partition(".")
        operator = getattr(getattr(aten, packet), overload or "default")
        if operator.is_view or packet in ("set_", "is_set_to"):
            kernel = functools.partial(operator.redispatch, _CPU_KEY)  # these touch no values
        else:
            kernel = _resize if packet == "resize_" else functools.partial(_compute, operator)
        kernels.impl(name, kernel, "PrivateUse1")

    clone = torch.UntypedStorage.clone  # `copy.deepcopy` calls it, and it needs an allocator written in C++
    torch.UntypedStorage.clone = lambda storage: (
        _alias(_alias(storage, _CPU).clone(), storage.device) if storage.device.type == NAME else clone(storage)
    )
    return kernels, others


def _alias(storage, device):
    """The same memory, said to be on another device."""
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), device, storage.nbytes())
    alias.owner = storage
    return alias


def _share(empty, tensor):
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    storage = _alias(tensor.untyped_storage(), empty.device)
    return aten.set_.source_Storage_storage_offset.redispatch(_CPU_KEY, empty, storage, *layout)


def _on_host(tensor):
    host = _share(torch.empty(0, dtype=tensor.dtype), tensor)
    torch._C._set_conj(host, tensor.is_conj())
    return host


def _on_device(tensor):
    if tensor.dtype == torch.float64 and not _Backend.has_float64:
        raise TypeError("Cannot convert a tensor to float64, as this device does not support it.")
    return _share(torch._C._acc.create_empty_tensor((0,), tensor.dtype), tensor)


def _resize(tensor, size, memory_format=None):
    host = _on_host(tensor).clone().resize_(size, memory_format=memory_format)
    return tensor if tensor.shape == host.shape else _share(tensor, host)


def _compute(operator, *arguments, **options):
    """Runs the CPU's kernel on the tensors' memory."""
    name, originals = operator._schema.name, {}

    def unwrapped(value, may_mix):
        if isinstance(value, list | tuple):
            return [unwrapped(item, may_mix) for item in value]
        if isinstance(value, torch.device):
            return _CPU
        if not isinstance(value, torch.Tensor):
            return value
        if not value.is_cpu:
            host = _on_host(value) if value.numel() else torch.empty(value.shape, dtype=value.dtype)
            originals[id(host)] = value
            return host
        if value.ndim and not may_mix:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {NAME}:0 and cpu.")
        return value

    copies = name in ("aten::copy_", "aten::_to_copy")
    hosts = [unwrapped(value, copies or (name in _INDEXING and at == 1)) for at, value in enumerate(arguments)]
    host_options = {key: unwrapped(value, False) for key, value in options.items()}
    if operator in _DIVIDING and not torch.is_tensor(hosts[1]) and hosts[0].is_floating_point() and hosts[1]:
        operator = aten.mul_.Tensor if operator is aten.div_.Tensor else aten.mul.Tensor
        hosts[1] = 1 / hosts[1]
    if len(hosts) > 1 and isinstance(hosts[1], int | float) and _needs_two_tensors(operator):
        hosts[1] = torch.tensor(hosts[1], dtype=torch.result_type(*hosts[:2]))
    with _own_generator(torch.Tag.nondeterministic_seeded in operator.tags):
        result = operator(*hosts, **host_options)
    if options.get("device") == _CPU or (name == "aten::copy_" and arguments[0].is_cpu):
        return result

    def wrapped(value):
        if isinstance(value, list | tuple):
            return type(value)(map(wrapped, value))
        if not isinstance(value, torch.Tensor):
            return value
        if (original := originals.get(id(value))) is None:
            return _on_device(value)
        return original if original.shape == value.shape else _share(original, value)

    return wrapped(result)


@functools.cache
def _needs_two_tensors(operator):
    """A number that torch has made into a tensor reaches Python as a number again, and few operators take it back."""
    is_tensor = operator._schema.arguments[1].type == torch.TensorType.get()
    return is_tensor and not torch._C._should_allow_numbers_as_tensors(operator.overloadpacket.__name__)


@contextmanager
def _own_generator(draws):
    if not draws:
        yield
        return
    state = torch.get_rng_state()
    torch.set_rng_state(_Backend.generator.get_state())
    try:
        yield
    finally:
        _Backend.generator.set_state(torch.get_rng_state())
        torch.set_rng_state(state)
