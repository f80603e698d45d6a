"""The processes that share a job. Without `teamwork`, each process is a team of one."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar, cast

T = TypeVar("T")

_LONGEST_WAIT = timedelta(days=1)


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    size: int = 1

    @property
    def is_main(self) -> bool:
        """The leader alone speaks, and writes what is not a shard or an image."""
        return self.rank == 0

    def share(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.rank :: self.size]

    def gather(self, value: T) -> list[T]:
        """Every process's value, in order of rank. It waits for all of them."""
        if self.size == 1:
            return [value]
        import torch.distributed

        values: list[Any] = [None] * self.size
        torch.distributed.all_gather_object(values, value)
        return values

    def on_main(self, work: Callable[[], T]) -> T:
        """The leader does the work, and every process gets its result or its error."""
        if self.size == 1:
            return work()
        outcome: tuple[Any, Exception | None] = (None, None)
        try:
            outcome = (work(), None) if self.is_main else outcome
        except Exception as error:
            outcome = (None, error)
        result, failure = self.gather(outcome)[0]
        if failure is not None:
            raise outcome[1] or failure
        return cast(T, result)


_current: ContextVar[ProcessGroup] = ContextVar("team")


def process_group() -> ProcessGroup:
    return _current.get(ProcessGroup())


@contextmanager
def teamwork() -> Iterator[None]:
    """Under torchrun, the calls inside share their images among the processes. Each must make the same calls."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or "RANK" not in os.environ:
        yield
        return
    import torch
    import torch.distributed as processes

    ours = not processes.is_initialized()
    if ours and torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count())
    if ours:
        has_nccl = torch.cuda.is_available() and processes.is_nccl_available()  # on Windows, gloo serves GPUs too
        processes.init_process_group("cpu:gloo,cuda:nccl" if has_nccl else "gloo", timeout=_LONGEST_WAIT)
    token = _current.set(ProcessGroup(processes.get_rank(), processes.get_world_size()))
    try:
        yield
    finally:
        _current.reset(token)
        if ours and isinstance(sys.exception(), SystemExit | None):  # after an error the others may never come
            processes.destroy_process_group()
