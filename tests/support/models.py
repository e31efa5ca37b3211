"""Small ONNX models for the tests."""

import json

import numpy as np
import onnx
import onnx.parser

from opserve_kernels._ort.runtime import onnxruntime


def save(path, graph, weights=None, **options):
    """Save a graph written in ONNX's text form, replacing any file there by a rename."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 3]> {graph}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, name) for name, a in (weights or {}).items())
    path.parent.mkdir(parents=True, exist_ok=True)
    staged = path.with_name(".staged")
    onnx.save(model, staged, format="protobuf", **options)
    staged.replace(path)


def scale(path, factor):
    save(path, "scale (float[n] x) => (float[n] y) { y = Mul(x, factor) }", {"factor": np.float32(factor)})


def scale_as_ort(path, factor):
    """Save the same model in ONNX Runtime's own format."""
    scale(source := path.with_name(".source"), factor)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(path)
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
    source.unlink()


def linear(path, weights, **options):
    rows, columns = weights.shape
    save(
        path,
        f"linear (float[n, {rows}] x) => (float[n, {columns}] y) {{ y = MatMul(x, w) }}",
        {"w": weights},
        **options,
    )


def counter(path, steps_size="n"):
    """Save a model that adds 1 to `x` as many times as the largest of `steps`, which for 2**60 is for ever."""
    graph = """counter (float[n] x, int64[n] steps) => (float[n] y) {
        count = ReduceMax<keepdims=0>(steps)
        y = Loop<body = add (int64 i, bool go, float[n] v) => (bool on, float[n] w) {
            on = Identity(go)
            w = Add(v, one)
        }>(count, , x)
    }"""
    save(path, graph.replace("int64[n]", f"int64[{steps_size}]"), {"one": np.float32(1)})


def settings(model_path, **members):
    model_path.with_suffix(".opserve.json").write_text(json.dumps(members))


def fill_folder(folder):
    scale(folder / "double.onnx", 2)
    scale(folder / "triple" / "model.onnx", 3)
    for version in (1, 2, 10):
        scale(folder / "versioned" / str(version) / "model.onnx", version)
    save(
        folder / "two.onnx",
        "two (float[n] a, float[n] b) => (float[n] sum, bool[n] less) { sum = Add(a, b) less = Less(a, b) }",
    )
    save(folder / "text.onnx", "text (string[n] a) => (string[n] twice) { twice = StringConcat(a, a) }")
    save(folder / "scalar.onnx", "scalar (float x) => (float y) { y = Neg(x) }")
    save(folder / "any_rank.onnx", "any_rank (float[] x) => (float[] y) { y = Neg(x) }")
    save(folder / "brain.onnx", "brain (bfloat16[n] x, int64[m] i) => (bfloat16[m] y) { y = Gather(x, i) }")
    save(folder / "widen.onnx", "widen (bfloat16[n] x) => (float[n] y) { y = Cast<to=1>(x) }")
    save(folder / "outer.onnx", "outer (float[n, 1] a, float[1, m] b) => (float[n, m] y) { y = Mul(a, b) }")
    (folder / "broken.onnx").write_bytes(b"not a model")
