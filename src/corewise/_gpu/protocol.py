"""What a `Gpu` and its worker say to each other, as pickles."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, NewType, TypeAlias

from numpy.typing import NDArray

BufferId = NewType("BufferId", int)
ProgramId = NewType("ProgramId", int)

Access: TypeAlias = Literal["uniform", "read-only-storage", "storage"]
Writes: TypeAlias = Sequence[tuple[BufferId, NDArray[Any]]]


class Adapter(NamedTuple):
    name: str
    kind: Literal["discrete", "integrated", "software"]
    backend: str
    driver: str
    binding_bytes: int
    """The largest buffer that a kernel can be given."""

    @property
    def shares_memory(self) -> bool:
        """Whether its memory is the CPU's."""
        return self.kind != "discrete"


class Dispatch(NamedTuple):
    """One launch of a kernel."""

    name: str
    source: str
    bindings: tuple[tuple[BufferId, Access], ...]
    workgroups: tuple[int, ...]


class Job(NamedTuple):
    """One submission: it fills the starts of some buffers, runs a program, and reads the start of one."""

    writes: Writes
    program: ProgramId
    output: BufferId
    output_bytes: int


class Failure(NamedTuple):
    message: str
    is_out_of_memory: bool
