"""An index of inverted lists on FAISS. Each vector takes four bits for every few of its values."""

import copy
import math
from collections.abc import Iterator
from typing import Self

import faiss
import numpy as np

from opserve_kernels._api import FP32, Array

_MAX_LISTS = 4096
_ROWS_TRAINED_PER_LIST = 40
_ROWS_TRAINING_CODES = 4096
_ITERATIONS = 8
_CODE_BITS = 4
_LABEL_BYTES = 8
_BLOCK_ROWS = 32  # A list holds its codes in blocks of so many rows.


class FaissIndex:
    def __init__(self, metric: str, width: int, rows: int) -> None:
        self.size = 0
        self.list_count = min(1 << round(math.log2(rows) / 2), _MAX_LISTS)
        self._metric = metric
        values_per_code = min(max(width // 64, 1), 4)  # Narrow vectors have no values to spare.
        self._code_count = 2 * math.ceil(width / values_per_code / 2)
        self._width = self._code_count * values_per_code
        measure = faiss.METRIC_L2 if metric == "l2" else faiss.METRIC_INNER_PRODUCT
        recipe = f"IVF{self.list_count},PQ{self._code_count}x{_CODE_BITS}fs"
        self._index = faiss.index_factory(self._width, recipe, measure)

    @property
    def training_rows(self) -> int:
        return _ROWS_TRAINED_PER_LIST * self.list_count

    def nbytes_for(self, rows: int) -> int:
        entry_bytes = self._code_count * _CODE_BITS // 8 + _LABEL_BYTES
        return (rows + _BLOCK_ROWS * self.list_count) * entry_bytes + self.list_count * self._width * FP32.itemsize

    def _prepared(self, vectors: Array) -> Array:
        """Pad FP32 vectors to whole codes. For cosines, also scale them to one length."""
        prepared = np.zeros((len(vectors), self._width), FP32)
        prepared[:, : vectors.shape[1]] = vectors
        if self._metric == "cosine":
            faiss.normalize_L2(prepared)
        return prepared

    def train(self, vectors: Array) -> Iterator[None]:
        prepared = self._prepared(vectors)
        centroids = None
        for _ in range(_ITERATIONS):
            means = faiss.Kmeans(
                self._width, self.list_count, niter=1, spherical=self._metric != "l2", min_points_per_centroid=1
            )
            means.train(prepared, init_centroids=centroids)
            centroids = means.centroids
            yield
        self._index.quantizer.add(centroids)
        self._index.pq.cp.min_points_per_centroid = 1  # FAISS would print a warning below this.
        self._index.train(prepared[:_ROWS_TRAINING_CODES])

    def add(self, vectors: Array, labels: Array) -> None:
        if labels.size:
            self._index.add_with_ids(self._prepared(vectors), labels)
            self.size += labels.size

    def copy(self) -> Self:
        copied = copy.copy(self)
        copied._index = faiss.clone_index(self._index)
        return copied

    def propose(self, queries: Array, probes: int, count: int) -> Array:
        threads = faiss.omp_get_max_threads()
        faiss.omp_set_num_threads(1)  # The server shares out the cores itself. This setting is the thread's own.
        try:
            probing = faiss.SearchParametersIVF(nprobe=probes)
            labels: Array = self._index.search(self._prepared(queries), count, params=probing)[1]
        finally:
            faiss.omp_set_num_threads(threads)
        return labels

    def to_bytes(self) -> Array:
        data: Array = faiss.serialize_index(self._index)
        return data

    def load(self, data: Array) -> None:
        index = faiss.deserialize_index(data)
        if index.d != self._width:
            raise ValueError("it is for vectors of another width")
        self._index = index
        self.size = index.ntotal
        self.list_count = index.nlist

    @staticmethod
    def use_threads(count: int) -> None:
        faiss.omp_set_num_threads(count)
