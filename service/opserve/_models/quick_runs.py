"""Tells which runs of a model are so short that handing them to a thread would cost more than they do."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

from opserve_kernels._api import BYTES, Array

QUICK_SECONDS = 250e-6
_SLOW_SECONDS = 8 * QUICK_SECONDS  # The gap keeps a run near the limit from changing its place back and forth.
_MAX_SIGNATURES = 1024
_MAX_INPUT_BYTES = 1 << 16
_STANDARD_DOMAINS = ("", "ai.onnx", "ai.onnx.ml", "com.microsoft")
# What these nodes do follows from their inputs' shapes. A Loop's or an Expand's work follows from a caller's values.
_FIXED_WORK = frozenset(
    """
    Abs Add And ArgMax ArgMin ArrayFeatureExtractor BatchNormalization Binarizer Cast Clip Concat Div Elu Equal Erf Exp
    FeatureVectorizer Flatten FusedGemm Gather Gelu Gemm Greater GreaterOrEqual Identity Imputer IsNaN LabelEncoder
    LayerNormalization LeakyRelu Less LessOrEqual LinearClassifier LinearRegressor Log LogSoftmax MatMul Max Min Mul Neg
    Normalizer Not OneHotEncoder Or Pow ReduceL2 ReduceMax ReduceMean ReduceMin ReduceSum Relu Reshape Scaler Shape
    Sigmoid Softmax Softplus Split Sqrt Squeeze Sub Sum SVMClassifier SVMRegressor Tanh Transpose TreeEnsemble
    TreeEnsembleClassifier TreeEnsembleRegressor Unsqueeze Where
    """.split()  # noqa: SIM905
)


def has_fixed_work(nodes: Iterable[Any]) -> bool:
    """Return whether one run of a graph tells how long any other on the same shapes will take."""
    return all(node.op_type in _FIXED_WORK and node.domain in _STANDARD_DOMAINS for node in nodes)


def run_signature(inputs: Mapping[str, Array], wanted: Sequence[str]) -> Hashable | None:
    """Return what decides a run's time, or None if it is never to count as quick."""
    if any(tensor.dtype == BYTES or tensor.nbytes > _MAX_INPUT_BYTES for tensor in inputs.values()):
        return None
    return (*wanted, *[(name, tensor.shape) for name, tensor in inputs.items()])


class QuickRuns:
    """The signatures of the runs that have proved quick."""

    def __init__(self) -> None:
        self._signatures: set[Hashable] = set()

    def __contains__(self, signature: Hashable) -> bool:
        return signature in self._signatures

    def note(self, signature: Hashable, processor_seconds: float) -> None:
        if processor_seconds > _SLOW_SECONDS:
            self._signatures.discard(signature)
        elif processor_seconds < QUICK_SECONDS and len(self._signatures) < _MAX_SIGNATURES:
            self._signatures.add(signature)
