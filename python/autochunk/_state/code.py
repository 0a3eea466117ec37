"""What the Python code that a call runs does with names."""

import argparse
import collections
import contextlib
import dis
import functools
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType, SimpleNamespace

_MACHINERY = sys.stdlib_module_names | {"autochunk", "mpmath", "numpy", "sympy", "torch"}
_MODEL_CODE = ("torch.nn", "torch.distributions", "torch.ao")
#: The classes of Python's own library whose objects are no more than their attributes.
PLAIN_OBJECTS = (
    *(SimpleNamespace, argparse.Namespace, threading.Event),
    *(collections.ChainMap, collections.UserDict, collections.UserList),
)

#: What follows the load of a variable in `x.append(y)`, `x[i] = y` or `x.a = y`.
_STORE = r"LOAD_(METHOD|ATTR) (append|extend|add);|STORE_ATTR |(LOAD_\w+ [^;]*;)+STORE_SUBSCR "
#: The same for `x[i] += 1`, `x.a += 1` or `x += 1`.
_COUNT = (
    r"(LOAD_\w+ [^;]*;)?(COPY |DUP_TOP)|"
    r"LOAD_\w+ [^;]*;(BINARY_OP \+=|INPLACE_ADD );STORE_(GLOBAL|DEREF) "
)
_LOOKUPS = {"getattr", "hasattr", "globals", "vars", "environ", "getenv"}
_IDENTITY_TEST = re.compile(r"((LOAD_(FAST|DEREF)\w* [^;]*;){2}|LOAD_\w+_LOAD_FAST[^;]*;)IS_OP")
_TYPE_TEST = re.compile(
    r"LOAD_GLOBAL type;.{0,99}?CALL(_FUNCTION)? ;"
    r"(LOAD_GLOBAL (int|float);)+(IS_OP|COMPARE_OP|BUILD_)"
)


@functools.cache
def is_model_code(module: str | None) -> bool:
    """Whether the state of this Python module, and of its classes' objects, can be a model's."""
    name = str(module)
    return name.startswith(_MODEL_CODE) or name.partition(".")[0] not in _MACHINERY


@contextlib.contextmanager
def traced_by(tracer: Callable[[FrameType, str, object], None] | None) -> Iterator[None]:
    """Reports each Python function that this thread enters."""
    previous = sys.gettrace()
    sys.settrace(tracer)
    try:
        yield
    finally:
        sys.settrace(previous)


if sys.version_info >= (3, 12):

    @contextlib.contextmanager
    def on_first_call(callback: Callable[[FrameType], bool]) -> Iterator[None]:
        """Reports each piece of code that this thread enters, until `callback` returns True."""
        monitoring, thread = sys.monitoring, threading.get_ident()

        def started(*_: object) -> object:
            is_done = threading.get_ident() == thread and callback(sys._getframe(1))
            return monitoring.DISABLE if is_done else None

        tool = next(i for i in (4, 3, 5, 2, 1, 0) if not monitoring.get_tool(i))
        monitoring.use_tool_id(tool, "autochunk")
        monitoring.register_callback(tool, monitoring.events.PY_START, started)
        monitoring.set_events(tool, monitoring.events.PY_START)
        monitoring.restart_events()
        try:
            yield
        finally:
            monitoring.set_events(tool, 0)
            monitoring.register_callback(tool, monitoring.events.PY_START, None)
            monitoring.free_tool_id(tool)

    unobserved = contextlib.nullcontext
else:

    def on_first_call(
        callback: Callable[[FrameType], bool],
    ) -> contextlib.AbstractContextManager[None]:
        """Reports each piece of code that this thread enters, until `callback` returns True."""
        seen: dict[int, CodeType] = {}

        def started(frame: FrameType, *_: object) -> None:
            if id(frame.f_code) not in seen and callback(frame):
                seen[id(frame.f_code)] = frame.f_code

        return traced_by(started)

    #: Goes around code that is not the model's, which a tracer would slow down.
    unobserved = functools.partial(traced_by, None)


@functools.lru_cache(4096)
def _listing(code: CodeType) -> str:
    def operand(instruction: dis.Instruction) -> str:
        is_name = instruction.opcode in dis.hasname
        return str(instruction.argval if is_name else instruction.argrepr.replace(";", ""))

    return "".join(f"{x.opname} {operand(x)};" for x in dis.get_instructions(code))


def global_names(code: CodeType) -> list[str]:
    return re.findall(r"(?:LOAD|STORE|DELETE)_(?:GLOBAL|NAME) ([^;]*);", _listing(code))


def names_in_text(code: CodeType) -> list[str]:
    """The strings that `code` may look up as names."""
    if _LOOKUPS.isdisjoint(code.co_names):
        return []
    return [x for x in code.co_consts if type(x) is str and x.isidentifier()]


def assigns_globals(code: CodeType) -> bool:
    return dis.opmap["STORE_GLOBAL"] in code.co_code[::2]


def is_write_only(variable: str, codes: Iterable[CodeType], *, may_count: bool) -> bool:
    """Whether the code names a global, a cell or an attribute, and only to put things in it."""
    update = re.compile(f"{_STORE}|{_COUNT}" if may_count else _STORE)
    load = re.compile(rf"LOAD_(GLOBAL|DEREF|ATTR) {re.escape(variable)};")
    listings = [_listing(x) for x in codes if variable in (*x.co_names, *x.co_freevars)]
    uses = (update.match(text, found.end()) for text in listings for found in load.finditer(text))
    return bool(listings) and all(uses)


def compares_identities(code: CodeType) -> bool:
    """Whether `code` has an `a is b` of two variables."""
    return bool(_IDENTITY_TEST.search(_listing(code)))


def compares_number_types(code: CodeType) -> bool:
    """Whether `code` has a `type(x) is int`, which no stand-in for a number can pass."""
    names = code.co_names
    is_likely = "type" in names and ("int" in names or "float" in names)
    return is_likely and bool(_TYPE_TEST.search(_listing(code)))
