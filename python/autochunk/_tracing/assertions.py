"""Recognises the `assert` statements that test a tensor, which can wait for its values."""

import dis
from types import FrameType

import torch
from torch import Tensor

_UNEXPLAINED = "an assertion has failed"


def require(x: Tensor, message: object = _UNEXPLAINED, truth: bool = True) -> None:
    """Has each call fail unless `bool(x)` is `truth`."""
    torch.ops.aten._assert_async.msg(x if truth else x.logical_not(), str(message))


def find_assertion(frame: FrameType) -> tuple[str, bool] | None:
    """The message, and the truth that passes, if the frame is testing for an assert."""
    code = [
        x
        for x in dis.get_instructions(frame.f_code)
        if x.offset >= frame.f_lasti and x.opname not in ("TO_BOOL", "NOT_TAKEN", "EXTENDED_ARG")
    ]
    jump = code[0]
    if not (jump.opname.startswith("POP_JUMP") and jump.opname.endswith(("TRUE", "FALSE"))):
        return None
    jumps_if = jump.opname.endswith("TRUE")
    target = [x for x in code if x.offset >= jump.argval > jump.offset]
    for branch, truth in ((code[1:], jumps_if), (target, not jumps_if)):
        if branch and (
            branch[0].opname == "LOAD_ASSERTION_ERROR" or branch[0].argval is AssertionError
        ):
            is_literal = branch[1].opname == "LOAD_CONST" and "CALL" in branch[2].opname
            return str(branch[1].argval) if is_literal else _UNEXPLAINED, truth
    return None
