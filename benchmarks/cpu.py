"""The CPU target with no limit: a LoRA step beside eager, and ONNX models beside onnxruntime."""

import argparse
import functools
import io
import time
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnxruntime
import torch
from huggingface_hub import hf_hub_download

import autochunk
from autochunk import onnx_backend
from benchmarks.example import Adapter
from benchmarks.measure import as_step
from benchmarks.results import markdown
from benchmarks.workloads import Workload

#: Our call and the peer's.
Pair: TypeAlias = tuple[Callable[[], object], Callable[[], object]]


def lora() -> Pair:
    """A Llama of 4 layers, 512 wide, with adapters of rank 16, on 2 x 512 tokens."""
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 512, "intermediate_size": 1408, "vocab_size": 8000}
    llama = LlamaForCausalLM(LlamaConfig(num_hidden_layers=4, num_attention_heads=8, **sizes))
    adapted = get_peft_model(llama, LoraConfig(r=16, target_modules=["q_proj", "v_proj"]))
    model = Adapter(adapted, lambda m, ids: m(ids, labels=ids, use_cache=False).loss[None]).train()
    inputs = (torch.randint(8000, (2, 512)),)
    fast = autochunk.compile(model, inputs, max_memory=None, training=True)
    return as_step(fast, inputs, training=True), as_step(model, inputs, training=True)


def _beside_onnxruntime(model: onnx.ModelProto, inputs: dict[str, Any]) -> Pair:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    ours = onnx_backend.prepare(model, max_memory=None)
    return lambda: ours.run(inputs), lambda: session.run(None, inputs)


def minilm() -> Pair:
    """all-MiniLM-L6-v2 on a padded batch of 4 x 200 tokens."""
    ids = np.random.default_rng(0).integers(1000, 30000, (4, 200))
    mask = (np.arange(200) < np.array([[200], [131], [7], [64]])).astype(np.int64)
    model = onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids % 2}
    return _beside_onnxruntime(model, inputs)


def classifier(name: str) -> Pair:
    """A torchvision model on 4 images, as torch.onnx exports it."""
    model, inputs = Workload(name, 4, "f32").build("cpu")
    file = io.BytesIO()
    torch.onnx.export(model, inputs, file, input_names=["x"], dynamo=False)  # type: ignore[arg-type]
    return _beside_onnxruntime(onnx.load_from_string(file.getvalue()), {"x": inputs[0].numpy()})


ROWS: dict[str, Callable[[], Pair]] = {
    "lora": lora,
    "minilm": minilm,
    **{name: functools.partial(classifier, name) for name in ("resnet50", "mobilenet_v2")},
}


def median_ms_and_ratio(pair: Pair, repeats: int) -> list[float]:
    """The calls take turns, so each ratio is of two that met the same load on the machine.

    On one thread a time is the process's, which other processes disturb less.
    """
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter

    def seconds(call: Callable[[], object]) -> float:
        time.sleep(0.3)  # The other's threads spin for a while after its call.
        start = clock()
        call()
        return clock() - start

    ours, theirs = np.array([[*map(seconds, pair)] for _ in range(repeats)]).T * 1e3
    return [float(np.median(x)) for x in (ours, theirs, ours / theirs)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"out of: {', '.join(ROWS)}")
    parser.add_argument("--repeats", type=int, default=7)
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"no row is called {unknown.pop()}")
    table = []
    for name in options.rows or ROWS:
        torch.manual_seed(0)
        ours, theirs, ratio = median_ms_and_ratio(ROWS[name](), options.repeats)
        cells = name, f"{ours:.1f}", f"{theirs:.1f}", f"{ratio:.2f}"
        table.append(dict(zip(("row", "ms", "peer ms", "x peer"), cells, strict=True)))
    print(markdown(table))


if __name__ == "__main__":
    main()
