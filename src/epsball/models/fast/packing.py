"""Keeping one model's packed weights between calls. Packing them takes as long as attacking an image or two."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from epsball.models.fast.mode import FastOpsMode
from epsball.models.fast.trace import Anatomy

MOST_IMAGES = 16
"""A larger job would gain too little for the memory that this holds."""
_MOST_WEIGHTS = 10**8


class Packed:
    """Modes for the weights as they were at one moment."""

    def __init__(self, weights: Sequence[Tensor] = ()) -> None:
        self._weights = [(tensor, tensor.detach().clone()) for tensor in weights]
        self._modes: dict[object, FastOpsMode] = {}

    def mode(self, dtype: torch.dtype, anatomy: Anatomy | None = None) -> FastOpsMode:
        """With an `anatomy`, BatchNorm is folded and the head stays in fp32."""
        folds, head = ({}, None) if anatomy is None else (anatomy.folds, anatomy.head)
        folded = tuple((weight, id(norm.mean), id(norm.weight), norm.eps) for weight, norm in folds.items())
        return self._modes.setdefault((dtype, folded, head), FastOpsMode(dtype, folds, head))

    def still_fit(self, now: Sequence[Tensor]) -> bool:
        """Every value is compared, because an edit through `.data` leaves no other trace."""
        return len(now) == len(self._weights) and all(
            tensor is own and (tensor.dtype, tensor.device) == (copy.dtype, copy.device) and torch.equal(tensor, copy)
            for tensor, (own, copy) in zip(now, self._weights, strict=True)
        )


_last: WeakKeyDictionary[nn.Module, Packed] = WeakKeyDictionary()


def packed_for(network: nn.Module) -> Packed:
    """What the last small job packed, if it had this network with these weights. It is freed with the network."""
    weights = [*network.parameters(), *network.buffers()]
    if (packed := _last.get(network)) is None or not packed.still_fit(weights):
        _last.clear()
        if sum(tensor.numel() for tensor in weights) > _MOST_WEIGHTS:
            return Packed()
        packed = _last[network] = Packed(weights)
    return packed
