"""The processes that share a job. Outside `teamwork`, each process is a group of one."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any, cast

from epsball.runtime.context import set_within

if TYPE_CHECKING:
    from torch import Tensor


_LONGEST_WAIT = timedelta(days=1)


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    size: int = 1

    @property
    def is_main(self) -> bool:
        """The main process alone prints, and writes what is not a shard or an image."""
        return self.rank == 0

    def share[T](self, items: Sequence[T]) -> Sequence[T]:
        return items[self.rank :: self.size]

    def gather[T](self, value: T) -> list[T]:
        """Every process's value, in order of rank. It waits for all of them."""
        if self.size == 1:
            return [value]
        import torch.distributed

        values: list[Any] = [None] * self.size
        torch.distributed.all_gather_object(values, value)
        return values

    def average_(self, tensor: "Tensor") -> None:
        """Replaces a tensor with its mean over the processes."""
        if self.size > 1:
            import torch.distributed

            torch.distributed.all_reduce(total := tensor.contiguous())
            tensor.copy_(total / self.size)

    def on_main[T](self, work: Callable[[], T]) -> T:
        """The main process does the work, and every process gets its result or its error."""
        try:
            result = work() if self.is_main else None
        except Exception as error:
            self.gather((None, error))
            raise
        result, failure = self.gather((result, None))[0]
        if failure is not None:
            raise failure
        return cast(T, result)


_current: ContextVar[ProcessGroup] = ContextVar("process group")


def process_group() -> ProcessGroup:
    return _current.get(ProcessGroup())


@contextmanager
def teamwork() -> Iterator[None]:
    """Under torchrun, the calls inside share their images among the processes. Each must make the same calls."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or "RANK" not in os.environ:
        yield
        return
    import torch
    import torch.distributed as dist

    ours = not dist.is_initialized()
    if ours and torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count())
    if ours:
        has_nccl = torch.cuda.is_available() and dist.is_nccl_available()  # on Windows, gloo serves GPUs too
        dist.init_process_group("cpu:gloo,cuda:nccl" if has_nccl else "gloo", timeout=_LONGEST_WAIT)
    try:
        with set_within(_current, ProcessGroup(dist.get_rank(), dist.get_world_size())):
            yield
    finally:
        if ours and isinstance(sys.exception(), SystemExit | None):  # after an error the others may never come
            dist.destroy_process_group()
