"""Sees the calls of `torch.autograd.Function`s, which no mode does."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from torch._subclasses import FakeTensor
from torch.autograd.function import BackwardCFunction, Function, _SingleLevelFunction

from autochunk.errors import AutoChunkError

#: The class from which a call goes into C++. In later PyTorch that is `Function` itself, so an
#: `apply` that was bound before the trace cannot be replaced.
_OWNER = _SingleLevelFunction if isinstance(vars(Function)["apply"], classmethod) else Function
_APPLY = vars(_SingleLevelFunction.__bases__[0])["apply"]


@contextlib.contextmanager
def intercept_functions(
    call: Callable[[type, Callable[..., Any], tuple[Any, ...]], Any], note: Callable[[], None]
) -> Iterator[None]:
    """In this thread, `call` stands in for `apply`, and `note` hears of each that is made."""
    thread, nodes = threading.get_ident(), []

    def apply(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        original = functools.partial(_APPLY, cls, **kwargs)
        return call(cls, original, args) if threading.get_ident() == thread else original(*args)

    def begin(node: BackwardCFunction) -> None:
        if threading.get_ident() == thread:
            nodes.append(node)
            note()

    with (
        mock.patch.object(_OWNER, "apply", classmethod(apply)),
        mock.patch.object(BackwardCFunction, "__init__", begin),
    ):
        yield
    for node in nodes:
        if _reaches_a_real_weight(node):
            name = type(node).__name__.removesuffix("Backward")
            raise AutoChunkError(
                f"a trained weight is given to an `apply` of {name} that was kept in a variable, "
                f"where this PyTorch lets no trace see it. Write `{name}.apply(...)` instead"
            )


def _reaches_a_real_weight(node: Any) -> bool:
    try:
        edges = node.next_functions
    except RuntimeError:  # Its results are gone.
        return False
    leaves = (edge.variable for edge, _ in edges if hasattr(edge, "variable"))
    return any(not isinstance(x, FakeTensor) for x in leaves)
