"""What the benchmarks share."""

import platform
import time
from pathlib import Path

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def timed(function, *arguments, **options):
    """The result, and the seconds that it took."""
    started = time.perf_counter()
    result = function(*arguments, **options)
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return result, time.perf_counter() - started


def print_hardware():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    cpu = next((line.partition(":")[2].strip() for line in lines if "model name" in line), platform.processor())
    name = torch.cuda.get_device_name() if DEVICE == "cuda" else f"{cpu}, {torch.get_num_threads()} threads"
    print(f"{name}; torch {torch.__version__}\n")


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells):
    print_row(*cells)
    print_row(*["---"] * len(cells))
