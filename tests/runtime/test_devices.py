"""Other processors, systems and precision settings than those that the tests run on."""

from contextlib import ExitStack
from unittest import mock

import pytest
import torch
import toys
from torch.utils._python_dispatch import TorchDispatchMode

import epsball as eb
from epsball.runtime import devices, distributed, isolation, messages

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
backends = torch.backends


class NoBf16(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        assert getattr(result, "dtype", None) != torch.bfloat16, f"{func} runs in bf16"
        return result


@pytest.mark.parametrize(
    ("has_bf16", "capability", "variables", "expected"),
    [
        (True, "AVX512", {}, torch.bfloat16),
        (True, "AVX512", {"ONEDNN_MAX_CPU_ISA": "AVX512_CORE_AMX"}, torch.bfloat16),
        (True, "AVX512", {"ONEDNN_MAX_CPU_ISA": "AVX2"}, torch.float32),
        (True, "AVX512", {"DNNL_MAX_CPU_ISA": "avx512_core_vnni"}, torch.float32),
        (True, "AVX2", {}, torch.float32),
        (False, "AVX512", {}, torch.float32),
    ],
)
def test_bf16_is_chosen_only_where_its_instructions_may_be_used(has_bf16, capability, variables, expected):
    with (
        mock.patch.dict("os.environ", variables, clear=True),
        mock.patch.object(backends.mkldnn.m, "is_available", return_value=True),
        mock.patch.object(backends.cpu, "get_cpu_capability", return_value=capability),
        mock.patch.object(torch.cpu, "_is_avx512_bf16_supported", return_value=has_bf16),
    ):
        assert devices.pick_dtype("auto", CPU) == expected


def test_training_emulates_no_bf16(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    with NoBf16():
        result = eb.train(toys.cnn(3), *toys.stripes(20), eps=0.5, epochs=1, batch_size=8, device="cpu")
    assert result.summary["plan"]["optimiser"] == "muon"


@pytest.mark.parametrize("shape", [(8, 24), (24, 8)])
def test_muon_in_fp32_takes_the_steps_and_the_state_of_torchs(shape):
    from epsball.training.optimisers import _Fp32Muon

    start, *gradients = toys.pictures(4, shape) - 0.5
    expected, weight = start.clone(), start.clone()
    theirs = torch.optim.Muon([expected], 0.1, 0.5, momentum=0.9)
    ours = _Fp32Muon([weight])
    ours.load_state_dict(theirs.state_dict())
    with mock.patch("torch.Tensor.bfloat16", torch.Tensor.clone), mock.patch("torch.bfloat16", torch.float32):
        for expected.grad in gradients:
            weight.grad = expected.grad
            theirs.step()
            ours.step()
    torch.testing.assert_close(weight, expected)
    torch.testing.assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])


NEW_FLAGS = [backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul]
NEW_FLAGS += [backends.mkldnn.conv, backends.mkldnn.rnn, backends.mkldnn.matmul]
OLD_FLAGS = [lambda: backends.cudnn.allow_tf32, lambda: backends.cuda.matmul.allow_tf32]
OLD_FLAGS += [torch.get_float32_matmul_precision]


def precision_flags():
    flags = [backend.fp32_precision for backend in (backends, backends.cudnn, *NEW_FLAGS)]
    for read in OLD_FLAGS:
        try:
            flags.append(read())
        except RuntimeError:
            flags.append("raises")
    return flags


@pytest.fixture
def default_flags_afterwards():
    yield
    torch.set_float32_matmul_precision("highest")
    for backend in (backends, backends.cudnn, *NEW_FLAGS):
        backend.fp32_precision = "none"
    backends.cudnn.allow_tf32 = True


@pytest.mark.usefixtures("default_flags_afterwards")
@pytest.mark.parametrize("device", [CPU, CUDA], ids=str)
@pytest.mark.parametrize(
    "choose",
    [
        lambda: None,
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(backends.cuda.matmul, "allow_tf32", True),
        lambda: setattr(backends.cudnn, "allow_tf32", False),
        lambda: setattr(backends, "fp32_precision", "tf32"),
        lambda: setattr(backends.cudnn.conv, "fp32_precision", "ieee"),
        lambda: setattr(backends.cuda.matmul, "fp32_precision", "tf32"),
    ],
    ids=["default", "medium", "old matmul", "old cudnn", "new everywhere", "new conv", "new matmul"],
)
def test_precision_flags_can_be_read_during_a_job_and_are_put_back(choose, device):
    choose()
    before = precision_flags()
    with isolation.true_fp32(device):
        assert not backends.cuda.matmul.allow_tf32
        assert torch.get_float32_matmul_precision() == "highest"
        if device == CUDA:
            with backends.cudnn.flags(enabled=True):  # as some models do around one layer
                pass
            assert not backends.cudnn.allow_tf32
        assert {backend.fp32_precision for backend in NEW_FLAGS[0 if device == CUDA else 2 :]} <= {"ieee", "none"}
    assert precision_flags() == before


@pytest.mark.usefixtures("default_flags_afterwards")
def test_a_backend_still_follows_the_general_precision_after_a_job():
    backends.fp32_precision = "tf32"
    with isolation.true_fp32(CPU):
        pass
    backends.fp32_precision = "ieee"
    assert backends.mkldnn.matmul.fp32_precision == "ieee"


def fitting(most, message):
    def check(images):
        if len(images) > most:
            raise RuntimeError(message)
        return images

    return toys.Wrapped(toys.cnn(), before=check)


@pytest.mark.parametrize(
    "message",
    [
        "DefaultCPUAllocator: can't allocate memory: you tried to allocate 85684224 bytes.",
        "DefaultCPUAllocator: not enough memory: you tried to allocate 85684224 bytes.",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "miopenStatusAllocFailed",
        "HIP error: hipErrorOutOfMemory",
        "MPS backend out of memory (MPS allocated: 17.44 GB)",
        "Invalid buffer size: 19.45 GB",
        "UR backend failed. UR backend returns:39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)",
        "std::bad_alloc",
    ],
)
def test_batches_shrink_whichever_library_runs_out_of_memory(message):
    result = eb.attack(fitting(4, message), toys.pictures(8), None, "fgsm")
    assert any("Memory ran out" in note for note in result.summary["notes"])


def test_other_errors_are_not_taken_for_a_lack_of_memory():
    assert not devices.is_out_of_memory(RuntimeError("CUDA error: an illegal memory access was encountered"))
    assert not devices.is_out_of_memory(RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED"))


def test_a_batch_of_one_cannot_be_halved():
    with pytest.raises(messages.OutOfMemory, match="Not even one image"):
        devices.halved(1, "the model")


@pytest.mark.parametrize(("has_nccl", "backend"), [(True, "cpu:gloo,cuda:nccl"), (False, "gloo")])
def test_processes_with_gpus_ask_for_nccl_only_where_it_exists(has_nccl, backend, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    answers = {"cuda.is_available": True, "cuda.device_count": 2, "cuda.set_device": None}
    answers["distributed.is_nccl_available"] = has_nccl
    with ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(mock.patch(f"torch.{name}", return_value=answer))
        start = stack.enter_context(mock.patch("torch.distributed.init_process_group", side_effect=ConnectionError))
        with pytest.raises(ConnectionError), distributed.teamwork():
            pass
    assert start.call_args.args == (backend,)
