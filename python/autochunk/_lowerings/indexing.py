"""Operators that read or write at computed positions."""

import math
from collections.abc import Sequence
from functools import partial

import torch

from autochunk._dialect import graph as g
from autochunk._dialect.graph import Operand, Value
from autochunk._lowerings.registry import Result, UnsupportedError, lowers

_COMBINERS = {
    None: "replace",
    "add": "sum",
    "sum": "sum",
    "mean": "sum",
    "multiply": "product",
    "prod": "product",
    "amax": "max",
    "amin": "min",
}
_NO_REDUCTION, _MEAN = 0, 1


def _indexed_dims(indices: Sequence[Value | None]) -> dict[int, Value]:
    picked = {dim: index for dim, index in enumerate(indices) if index is not None}
    if any(index.dtype in (torch.bool, torch.uint8) for index in picked.values()):
        raise UnsupportedError("a mask selects a number of elements that depends on its values")
    return picked


def _block_position(picked: Sequence[int]) -> int:
    """Where NumPy's rule puts the dimensions of the indices in the result."""
    return picked[0] if picked[-1] - picked[0] == len(picked) - 1 else 0


@lowers("index", "_unsafe_index")
def index(_: Result | None, x: Value, indices: Sequence[Value | None]) -> Value:
    picked = _indexed_dims(indices)
    block = g.broadcast_shape(*(i.shape for i in picked.values()))
    position = _block_position(list(picked))
    kept = [d for d in range(x.rank) if d not in picked]
    shape = [x.shape[d] for d in kept]
    shape[position:position] = block
    follows = {d: n if n < position else n + len(block) for n, d in enumerate(kept)}
    trailing = (1,) * (len(kept) - position)
    aligned = [g.with_rank(g.reshape(i, i.shape + trailing), len(shape)) for i in picked.values()]
    return g.gather(x, aligned, [follows.get(d, -1) for d in range(x.rank)], shape)


def take(x: Value, dim: int, positions: Value) -> Value:
    """Replaces the dimension `dim` by those of `positions`."""
    return index(None, x, [*[None] * dim, g.cast(positions, torch.int64)])


def _from_start(positions: Value, size: int) -> Value:
    """Puts the negative ones out of range, for operators that do not count from the end."""
    positions = g.cast(positions, torch.int64)
    if positions.bounds.least >= 0:
        return positions
    return g.apply("select", positions < 0, size, positions)


@lowers("embedding")
def embedding(_: Result, table: Value, ids: Value, *__: object, **___: object) -> Value:
    return take(table, 0, _from_start(ids, table.shape[0]))


@lowers("index_select")
def index_select(_: Result, x: Value, dim: int, positions: Value) -> Value:
    x = g.with_rank(x, max(x.rank, 1))
    return take(x, dim % x.rank, _from_start(positions, x.shape[dim]))


@lowers("take")
def take_flat(_: Result, x: Value, positions: Value) -> Value:
    return take(g.reshape(x, [math.prod(x.shape)]), 0, positions)


@lowers("gather")
def gather_from_start(out: Result, x: Value, dim: int, positions: Value, **_: object) -> Value:
    return gather(out, x, dim, _from_start(positions, (x.shape or (1,))[dim]))


def gather(_: Result | None, x: Value, dim: int, positions: Value) -> Value:
    x, positions = g.with_rank(x, 1), g.with_rank(positions, 1)
    dim %= x.rank
    x = _corner(x, g.resized(positions.shape, dim, x.shape[dim]))
    return g.gather(x, [positions], g.resized(range(x.rank), dim, -1), positions.shape)


@lowers("nll_loss_forward", "nll_loss2d_forward")
def nll_loss(
    out: Result, x: Value, target: Value, weight: Value | None, reduction: int, ignored: int
) -> tuple[Value, Value]:
    """PyTorch's decomposition would sum and count in a half type."""
    dim = min(x.rank - 1, 1)
    target = g.reshape(g.cast(target, torch.int64), g.resized(x.shape, dim, 1))
    counts = g.apply("ne", target, ignored)
    target = g.apply("select", counts, target, 0)
    losses = -g.widen(gather_from_start(out, x, dim, target))
    weights = g.cast(counts, losses.dtype)
    if weight is not None:
        weights = g.apply("select", counts, g.widen(take(weight, 0, target)), 0)
        losses *= weights
    losses = g.apply("select", counts, losses, 0)
    if reduction == _NO_REDUCTION and dim:
        return losses, g.splat(0, x.dtype)
    total, total_weight = (g.reduce("sum", v, range(x.rank)) for v in (losses, weights))
    return total / total_weight if reduction == _MEAN else total, total_weight


@lowers("unfold")
def unfold(out: Result, x: Value, dim: int, size: int, step: int) -> Value:
    if not x.rank:
        return x
    dim %= x.rank
    positions = g.iota(out.shape[dim], dim, out.rank) * step + g.iota(size, x.rank, out.rank)
    return g.gather(x, [positions], g.resized(range(x.rank), dim, -1), out.shape)


@lowers("diagonal")
def diagonal(out: Result, x: Value, offset: int = 0, rows: int = 0, columns: int = 1) -> Value:
    x = _to_front(x, [rows % x.rank, columns % x.rank])
    steps = g.iota(out.shape[-1])
    return g.move_dim(index(None, x, [steps + max(-offset, 0), steps + max(offset, 0)]), 0, -1)


@lowers("as_strided", "prims::as_strided")
def as_strided(
    out: Result, storage: Value, _: object, strides: Sequence[int], offset: int
) -> Value:
    """The translator passes the elements in memory order, and an offset into those."""
    return g.gather(storage, [g.addresses(out.shape, strides, offset)], [-1], out.shape)


@lowers("as_strided_scatter")
def as_strided_scatter(
    _: Result,
    x: Value,
    updates: Value,
    shape: g.Shape,
    strides: Sequence[int],
    offset: int | None = None,
) -> Value:
    """The translator has checked that `x` lies in memory in row-major order."""
    x, positions, updates = (
        g.reshape(v, [math.prod(v.shape)])
        for v in (x, g.addresses(shape, strides, offset or 0), updates)
    )
    return scatter(None, x, 0, positions, updates)


def _corner(x: Value, shape: g.Shape) -> Value:
    return g.strided_slice(x, [0] * x.rank, [1] * x.rank, shape)


def _to_front(x: Value, dims: Sequence[int]) -> Value:
    return g.transpose(x, [*dims, *(d for d in range(x.rank) if d not in dims)])


@lowers("scatter")
def scatter(
    out: Result | None,
    x: Value,
    dim: int,
    positions: Value,
    updates: Operand,
    reduce: str | None = None,
    in_order: bool = False,
) -> Value:
    if not all(positions.shape):
        return x
    x, positions = g.with_rank(x, 1), g.with_rank(positions, 1)
    dim %= x.rank
    updates = g.cast(updates, x.dtype)
    # On a GPU, PyTorch too adds in the half type.
    if reduce == "mean" or (_COMBINERS[reduce] == "sum" and out and out.is_on_cpu):
        x, updates = g.widen(x), g.widen(updates)
    updates = (_corner if updates.rank else g.broadcast)(updates, positions.shape)
    # The indices may cover less than the input. Those added here are out of range, and skipped.
    missing = [a - b for a, b in zip(x.shape, positions.shape, strict=True)]
    low, high = [0] * x.rank, g.resized(missing, dim, 0)
    positions = g.pad(positions, "constant", low, high, x.shape[dim])
    updates = g.pad(updates, "constant", low, high)
    return g.scatter(_COMBINERS[reduce], x, positions, updates, dim, in_order=in_order)


lowers("scatter_add")(partial(scatter, reduce="sum"))


@lowers("scatter_reduce")
def scatter_reduce(
    out: Result,
    x: Value,
    dim: int,
    positions: Value,
    updates: Value,
    reduce: str,
    include_self: bool = True,
    in_order: bool = False,
) -> Value:
    if not include_self:
        neutral = {"sum": 0, "mean": 0, "prod": 1}.get(reduce, updates)
        x = scatter(out, x, dim, positions, neutral)
    result = scatter(out, x, dim, positions, updates, reduce, in_order)
    if reduce != "mean":
        return result
    counts = g.splat(int(include_self), g.compute_type(x.dtype), x.shape)
    counts = g.apply("max", scatter(out, counts, dim, positions, 1, "sum"), 1)
    return result / counts if x.dtype.is_floating_point else result // counts


@lowers("index_reduce")
def index_reduce(
    out: Result,
    x: Value,
    dim: int,
    positions: Value,
    updates: Value,
    reduce: str,
    include_self: bool = True,
) -> Value:
    x, updates = g.with_rank(x, 1), g.with_rank(updates, 1)
    dim %= x.rank
    line = g.reshape(positions, g.resized((1,) * x.rank, dim, updates.shape[dim]))
    positions = g.broadcast(line, updates.shape)
    return scatter_reduce(out, x, dim, positions, updates, reduce, include_self)


@lowers("index_put", "_unsafe_index_put")
def index_put(
    _: Result,
    x: Value,
    indices: Sequence[Value | None],
    updates: Value,
    accumulate: bool = False,
    in_order: bool = True,
) -> Value:
    updates = g.cast(updates, x.dtype)
    given = [(dim, i) for dim, i in enumerate(indices) if i is not None]
    if len(given) == 1 and given[0][1].dtype == torch.bool:
        dim, mask = given[0]
        trailing = x.rank - dim - mask.rank
        if math.prod(updates.shape[: max(updates.rank - trailing, 0)]) == 1:
            updates = g.reshape(updates, updates.shape[max(updates.rank - trailing, 0) :])
            mask = g.reshape(mask, mask.shape + (1,) * trailing)
            return g.apply("select", mask, x + updates if accumulate else updates, x)

    # Scatter rows into a matrix, whose first dimension merges the indexed ones.
    picked = _indexed_dims(indices)
    rows = g.splat(0, torch.int64)
    for dim, i in picked.items():
        i, size = g.cast(i, torch.int64), x.shape[dim]
        rows = rows * size + g.apply("select", i < 0, i + size, i)
    if not all(rows.shape):
        return x
    position = _block_position(list(picked))
    updates = g.broadcast(updates, index(None, x, indices).shape)
    updates = _to_front(updates, range(position, position + rows.rank))
    front = _to_front(x, list(picked))
    count, width = math.prod(rows.shape), math.prod(front.shape[len(picked) :])
    matrix = g.scatter(
        "sum" if accumulate else "replace",
        g.reshape(front, (math.prod(x.shape) // width, width)),
        g.broadcast(g.reshape(rows, (count, 1)), (count, width)),
        g.reshape(updates, (count, width)),
        0,
        in_order=in_order,
    )
    order = [*picked, *(d for d in range(x.rank) if d not in picked)]
    return g.transpose(g.reshape(matrix, front.shape), [order.index(d) for d in range(x.rank)])


@lowers("index_add")
def index_add(
    out: Result, x: Value, dim: int, positions: Value, updates: Value, alpha: float = 1
) -> Value:
    x = g.with_rank(x, 1)
    indices = [*[None] * (dim % x.rank), g.with_rank(positions, 1)]
    updates = updates if alpha == 1 else updates * alpha
    return index_put(out, x, indices, updates, accumulate=True, in_order=False)


@lowers("put")
def put(out: Result, x: Value, positions: Value, updates: Value, accumulate: bool = False) -> Value:
    x, positions, updates = (g.reshape(v, [math.prod(v.shape)]) for v in (x, positions, updates))
    return index_put(out, x, [positions], updates, accumulate, in_order=False)


@lowers("masked_scatter")
def masked_scatter(out: Result, x: Value, mask: Value, source: Value) -> Value:
    flat = g.reshape(g.broadcast(mask, out.shape), [math.prod(out.shape)])
    positions = g.apply("max", g.scan("sum", g.cast(flat, torch.int64), 0) - 1, 0)
    return g.apply("select", mask, take_flat(out, source, g.reshape(positions, out.shape)), x)


@lowers("nonzero_static")
def nonzero_static(_: Result, x: Value, size: int, fill_value: int = -1) -> Value:
    places, count = g.splat(-1, torch.int64, [size]), math.prod(x.shape)
    if not count:
        return g.splat(fill_value, torch.int64, (size, x.rank))
    is_set = g.reshape(g.cast(x, torch.bool), [count])
    rows = g.apply("select", is_set, g.scan("sum", g.cast(is_set, torch.int64), 0) - 1, size)
    places = g.reshape(g.scatter("replace", places, rows, g.iota(count), 0), (size, 1))
    columns = [places // math.prod(x.shape[d + 1 :]) % x.shape[d] for d in range(x.rank)]
    return g.apply("select", places < 0, fill_value, g.concat(columns, 1))


@lowers("diagonal_scatter")
def diagonal_scatter(
    out: Result, x: Value, update: Value, offset: int = 0, rows: int = 0, columns: int = 1
) -> Value:
    if not all(update.shape):
        return x
    rows, columns = rows % x.rank, columns % x.rank
    row, column = (g.iota(x.shape[d], d, x.rank) for d in (rows, columns))
    along = g.apply("min", column if offset < 0 else row, update.shape[-1] - 1)
    dims = [*(d for d in range(x.rank) if d not in (rows, columns)), -1]
    spread = g.cast(g.gather(update, [along], dims, out.shape), x.dtype)
    return g.apply("select", g.apply("eq", column - row, offset), spread, x)


@lowers("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    out: Result,
    table: Value,
    ids: Value,
    offsets: Value,
    _: bool = False,
    mode: int = 0,
    __: bool = False,
    weights: Value | None = None,
    ___: bool = False,
    padding_id: int = -1,
) -> Value:
    rows = g.widen(take(table, 0, ids))
    column = (rows.shape[0], 1)
    rows = rows * g.reshape(g.widen(weights), column) if weights else rows
    has_begun = g.iota(rows.shape[0], 0, 2) >= g.cast(offsets, torch.int64)
    bags = g.reduce("sum", g.cast(has_begun, torch.int64), [1]) - 1
    # Padding goes to a bag that is out of range, and so is skipped.
    is_padding = g.apply("eq", g.reshape(ids, column), padding_id)
    bags = g.broadcast(g.apply("select", is_padding, out.shape[0], bags), rows.shape)
    empty = g.splat(0, rows.dtype, out.shape)
    reduce = ("sum", "mean", "amax")[mode]
    return scatter_reduce(out, empty, 0, bags, rows, reduce, include_self=False, in_order=True)
