"""Graphs past the stated bounds, and files of a later format, are refused by name."""

import json
import subprocess

import pytest
import torch

import autochunk
from autochunk import _native
from support import Function, assert_matches

MATRIX = "tensor<2x2xf32>"


def main(*lines):
    return "\n".join([f"func.func @main(%v0: {MATRIX}) -> {MATRIX} {{", *lines, "}"])


def product(result, lhs, rhs):
    return f"%v{result} = graph.matmul %v{lhs}, %v{rhs} : ({MATRIX}, {MATRIX}) -> {MATRIX}"


def chain(length):
    steps = (f"%v{i + 1} = graph.map sin %v{i} : ({MATRIX}) -> {MATRIX}" for i in range(length))
    return main(*steps, f"return %v{length} : {MATRIX}")


def nest_of_skips(depth):
    down = (product(i + 1, i, i) for i in range(depth))
    up = (product(depth + i + 1, depth + i, depth - i) for i in range(depth))
    return main(*down, *up, f"return %v{2 * depth} : {MATRIX}")


REFUSED = {
    "has 200001 operations, and the most is 200000": lambda: chain(200_001),
    "nest more than 256 deep": lambda: "module attributes {a.b = " + "[" * 10**6,
    "rank of at most 16": lambda: chain(1).replace("2x2x", "1x" * 17),
    "at most 2^48 elements": lambda: chain(1).replace("2x2x", "4294967296x" * 2),
    "format version 2, but this AutoChunk reads up to 1": lambda: (
        "module attributes {graph.version = 2} { graph.op_of_the_future }"
    ),
}


@pytest.mark.parametrize("message", REFUSED)
@pytest.mark.parametrize(
    "command", ["compile --target=cpu", "opt --max-memory=1g", "translate --emit-cpu"]
)
def test_each_tool_refuses(command, message, tmp_path):
    (path := tmp_path / "model.mlir").write_text(REFUSED[message]())
    tool, flag = command.split()
    arguments = [_native.find(f"bin/autochunk-{tool}"), flag, path, "-o", tmp_path / "out"]
    result = subprocess.run(arguments, capture_output=True, text=True, check=False)
    assert result.returncode == 1
    assert message in result.stderr
    assert list(tmp_path.iterdir()) == [path]


def test_any_number_of_tensors_may_be_alive(tmp_path):
    (path := tmp_path / "model.mlir").write_text(nest_of_skips(21_000))
    flags = ["--target=cpu", "--plan-only", "--json"]
    report = subprocess.check_output([_native.find("bin/autochunk-compile"), path, *flags])
    assert json.loads(report)["arena_bytes"] == pytest.approx(21_000 * 64, rel=0.01)


def test_brackets_in_names_and_comments_do_not_nest():
    text = chain(1) + f' loc("\\"{"(" * 300}") // {"[" * 300} graph.version = 2'
    subprocess.run([_native.find("bin/autochunk-opt")], input=text, text=True, check=True)


def test_the_highest_rank_compiles_and_the_next_is_refused():
    """Statistics take one more dimension."""
    model = Function(lambda x: (x.softmax(1) + x.var(0, keepdim=True)).mT @ x)
    x = torch.randn(3, 2, *[1] * 11, 2, 5)
    assert_matches(autochunk.compile(model, (x,))(x), model(x))
    with pytest.raises(autochunk.AutoChunkError, match="rank of at most 16"):
        autochunk.compile(model, (x[None],))
