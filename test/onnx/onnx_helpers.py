"""Small models from ONNX's text syntax, and onnxruntime as the judge."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from onnx import helper


def parse(text, opset=21, **initializers):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>\n'
    model = onnx.parser.parse_model(header + text)
    for name, array in initializers.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def side_by_side(models):
    """One model that does the work of several, given by name, so that they compile together."""
    graph = onnx.GraphProto()
    for name, model in models.items():
        graph.MergeFrom(onnx.compose.add_prefix_graph(model.graph, name + "__"))
    return helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)


def random_inputs(model):
    generator = np.random.default_rng(0)
    return {
        it.name: generator.standard_normal(
            [dim.dim_value for dim in it.type.tensor_type.shape.dim]
        ).astype(helper.tensor_dtype_to_np_dtype(it.type.tensor_type.elem_type))
        for it in model.graph.input
    }


def reference(model, inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)


def assert_matches_onnxruntime(model, inputs, outputs):
    wrong = []
    for it, actual, wanted in zip(
        model.graph.output, outputs, reference(model, inputs), strict=True
    ):
        if (actual.dtype, actual.shape) != (wanted.dtype, wanted.shape):
            wrong.append(
                f"{it.name} is {actual.dtype}{actual.shape}, not {wanted.dtype}{wanted.shape}"
            )
        elif not np.allclose(actual, wanted, rtol=1e-4, atol=2e-5):
            wrong.append(f"{it.name} is off by {np.abs(actual - wanted.astype(float)).max()}")
    assert not wrong, "\n".join(wrong)
