"""Hashes that are the same in every process."""

import hashlib

import torch
from torch import Tensor


def digest(*parts: object) -> str:
    """A hash of tensors and of values that have a faithful `repr`."""
    hashed = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            hashed.update(f"{part.dtype}{tuple(part.shape)}".encode())
            values = (part.dequantize() if part.is_quantized else part).detach().cpu()
            hashed.update(values.contiguous().view(-1).view(torch.uint8).numpy().data)
        elif isinstance(part, bytes):
            hashed.update(part)
        else:
            hashed.update(f"{part!r};".encode())
    return hashed.hexdigest()[:32]
