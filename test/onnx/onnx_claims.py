"""The operators that docs/onnx.md claims. Run this file to update its lists."""

import re
import textwrap
from pathlib import Path

import onnx

from autochunk import onnx_backend

PAGE = Path(__file__).resolve().parents[2] / "docs" / "onnx.md"

NATIVE = onnx_backend._native_operators()
# Their bodies need random numbers and sequences.
_UNUSABLE_BODIES = {"Bernoulli", "SequenceMap"}
EXPANDED = {
    schema.name
    for schema in onnx.defs.get_all_schemas()
    if onnx_backend._has_function_body(schema.domain, schema.name)
} - (NATIVE | _UNUSABLE_BODIES)


def with_list(page, marker, operators):
    names = textwrap.fill(", ".join(sorted(operators, key=str.lower)) + ".", 120)
    return re.sub(rf"(<!-- {marker} -->\n)[^<]*", rf"\g<1>{names}\n", page)


if __name__ == "__main__":
    PAGE.write_text(with_list(with_list(PAGE.read_text(), "native", NATIVE), "expanded", EXPANDED))
