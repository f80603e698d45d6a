"""CUDA graphs for the passes of a long job. A small model's pass is otherwise bound by launching its kernels."""

from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

from epsball.messages import first_line, note
from epsball.models.classifier import agree

Forward = Callable[[Tensor], Tensor]

PASSES_BEFORE_CAPTURE = 50
"""Capturing and checking a shape costs about ten passes, so a short job never pays for it."""


class Replays:
    """Batches are padded to a power of two, so that a shrinking pool needs few graphs.

    A graph owns its buffers, so each pass's gradient must be taken before the next pass.
    """

    def __init__(self, forward: Forward, name: str) -> None:
        self._forward, self._name = forward, name
        self._uses: Counter[tuple[object, ...]] = Counter()
        self._graphs: dict[tuple[object, ...], Forward] = {}
        self._possible = True

    def __call__(self, images: Tensor) -> Tensor:
        size = 1 << (len(images) - 1).bit_length()
        shape = (size, *images.shape[1:], images.requires_grad)
        self._uses[shape] += 1
        if not self._possible or self._uses[shape] <= PASSES_BEFORE_CAPTURE:
            return self._forward(images)
        padded = torch.cat([images, images[:1].detach().expand(size - len(images), -1, -1, -1)])
        if shape not in self._graphs:
            try:
                self._graphs[shape] = self._checked(padded)
            except RuntimeError as error:
                note(f"{self._name} runs without CUDA graphs: {first_line(error)}")
                self._possible, self._graphs = False, {}
                return self._forward(images)
        return self._graphs[shape](padded)[: len(images)].clone()

    def forget(self) -> None:
        self._uses.clear()
        self._graphs.clear()

    def _checked(self, images: Tensor) -> Forward:
        """A graph that gives the plain pass's answer and gradient on other images than it was captured with."""
        graph = capture(self._forward, images.detach().flip(3).requires_grad_(images.requires_grad))
        readings = []
        for forward in (self._forward, graph):
            leaf = images.detach().requires_grad_(images.requires_grad)
            logits = forward(leaf)
            slopes = torch.autograd.grad(logits[:, 0].sum(), leaf) if leaf.requires_grad else ()
            readings.append([values.detach().flatten(1).clone() for values in (logits, *slopes)])
        if not all(agree(replayed, plain, 0.05) for plain, replayed in zip(*readings, strict=True)):
            raise RuntimeError("a replayed pass gives other values.")
        return graph


def can_replay(device: torch.device) -> bool:
    return device.type == "cuda"


def capture(forward: Forward, example: Tensor) -> Forward:
    with torch.cuda.stream(torch.cuda.current_stream(example.device)):  # a failed capture would leave its own on
        mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")  # a model that waits for the GPU must fail here, not while capturing
        try:
            logits = forward(example)
            if example.requires_grad:
                torch.autograd.grad(logits.sum(), example)
            del logits  # a graph from this stream must not outlive the start of the capture
        finally:
            torch.cuda.set_sync_debug_mode(mode)
        if example.requires_grad:
            graphed: Forward = torch.cuda.make_graphed_callables(forward, (example,))  # type: ignore[assignment]
            return graphed
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            logits = forward(example)

    def replay(images: Tensor) -> Tensor:
        example.copy_(images)
        graph.replay()
        return logits

    return replay
