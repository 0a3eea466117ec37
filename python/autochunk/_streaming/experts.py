"""Experts that a GPU reads where they lie on the host, so that only the chosen cross the link.

A plan uploads a weight before it knows the routes, and so all of it. That suits a prompt, which
uses every expert, but not one token. For that, the plan takes the weight to be on the device, and
is given its pinned memory.
"""

from __future__ import annotations

import collections
import ctypes
import functools
import math
from collections.abc import Mapping

import torch
from torch import Tensor

from autochunk._dialect.graph import Value
from autochunk._native import sides
from autochunk._native.options import Budget, automatic_limit
from autochunk._native.runtime import INPUT_ALIGNMENT
from autochunk._streaming.pinning import Pins
from autochunk._streaming.residence import Residence
from autochunk._translation.capture import Capture

_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM = 91
#: The share of the limit that is left for all but weights.
_WORKING_SHARE = 0.1


@functools.cache
def _knows_host_addresses(device: torch.device) -> bool:
    if device.type == "cpu":
        return True
    answer, query = ctypes.c_int(), ctypes.CDLL("libcuda.so.1").cuDeviceGetAttribute
    query(ctypes.byref(answer), _CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM, device.index)
    return bool(answer.value)


def is_readable(x: Tensor, pins: Pins) -> bool:
    return pins.has(x) and sides.address_of(x) % INPUT_ALIGNMENT == 0


def _shares_read(capture: Capture) -> Mapping[Value, float]:
    """The most of each tensor that a call reads, if only routed products do; else 1 or more."""
    shares: dict[Value, float] = collections.defaultdict(float)
    shares |= dict.fromkeys(capture.outputs.values(), 1)
    for op in reversed(capture.ops):
        for i, operand in enumerate(op.operands):
            if op.op == "routed_matmul" and i == 1:
                shares[operand] += math.prod(op.shape[:-1]) / operand.shape[0]
            else:
                shares[operand] += shares[op] if op.op == "transpose" else 1
    return shares


def choose(
    capture: Capture,
    on_host: Mapping[str, Tensor],
    budget: Budget,
    residence: Residence,
    device: torch.device,
) -> set[str]:
    """The keys of as few weights as leave the plan room to keep the others."""
    if not any(x.op == "routed_matmul" for x in capture.ops) or not _knows_host_addresses(device):
        return set()
    residence.vacate(budget)
    room = budget.limit_bytes or (0 if budget.limit == "min" else math.inf)
    room = automatic_limit(device) if budget.limit == "auto" else room
    excess = sum(x.nbytes for x in on_host.values()) - room * (1 - _WORKING_SHARE)
    shares, chosen = _shares_read(capture), set()
    for key, x in on_host.items():
        if excess > 0 and shares[capture.sources[key]] <= 1 / 2 and x.is_contiguous():
            residence.pins.add([x], device)
            if is_readable(x, residence.pins):
                chosen.add(key)
                excess -= x.nbytes
    return chosen
