"""The exceptions that AutoChunk raises."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass


class AutoChunkError(RuntimeError):
    """A model could not be exported, compiled, loaded or run."""


@contextlib.contextmanager
def internal_errors() -> Iterator[None]:
    """Goes around work in which only a fault of AutoChunk's raises Python's own errors."""
    try:
        yield
    except (
        ArithmeticError,
        AssertionError,
        AttributeError,
        LookupError,
        NotImplementedError,
        RecursionError,
        StopIteration,
        TypeError,
    ) as error:
        raise AutoChunkError(f"AutoChunk has failed on this model: {error!r}") from error


class DamagedModelError(AutoChunkError):
    """A compiled model's files are missing or malformed."""


class IndexOutOfRangeError(AutoChunkError, IndexError):
    """A call met an index out of range. PyTorch raises either base, by operator and device."""


class FailedCheckError(AutoChunkError, AssertionError):
    """A call's values broke an assertion of the model, or a condition of an operator."""


class MemoryLimitError(AutoChunkError):
    """No plan fits the limit. `minimum_bytes` is a limit that does compile.

    Where the host's memory stands in the way, `host_bytes` is a `max_host_memory` that would do.
    """

    def __init__(self, message: str, minimum_bytes: int, host_bytes: int | None = None) -> None:
        super().__init__(message, minimum_bytes, host_bytes)
        self.minimum_bytes = minimum_bytes
        self.host_bytes = host_bytes

    def __str__(self) -> str:
        return str(self.args[0])


@dataclass(frozen=True)
class UnsupportedOp:
    """One use of an operator that has no form in the graph dialect."""

    name: str
    module: str
    file: str
    line: int
    reason: str = ""

    def __str__(self) -> str:
        source = f" ({self.file}:{self.line})" if self.file else ""
        reason = f": {self.reason}" if self.reason else ""
        return f"{self.name} in {self.module}{source}{reason}"


class UnsupportedOpError(AutoChunkError):
    """The model uses operators that AutoChunk lacks. `ops` lists every one."""

    def __init__(self, ops: Sequence[UnsupportedOp], preface: str = "") -> None:
        self.ops = tuple(ops)
        super().__init__(self.ops, preface)

    def __str__(self) -> str:
        listing = "".join(f"  {op}\n" for op in self.ops)
        return (
            f"{self.args[1]}the model uses operators that AutoChunk does not support:\n{listing}"
            'torch.compile(model, backend="autochunk") runs those in PyTorch.'
        )
