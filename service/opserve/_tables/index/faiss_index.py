"""An index of inverted lists on FAISS. Each vector takes four bits for every few of its values.

The lists' centroids are coded in the same way, so that finding a vector's list does not take a product with each.
"""

import copy
import math
from collections.abc import Iterator
from typing import Any, Self

import faiss
import numpy as np

from opserve_kernels._api import FP32, Array

_MAX_LISTS = 4096
_MIN_ROWS_PER_LIST = 200
_ROWS_TRAINED_PER_LIST = 32
_ROWS_TRAINING_CODES = 2048
_ITERATIONS = 6
_CHECKED_TO_ADD = 8  # So many centroids are scored exactly to pick one list for a row.
_CHECKED_TO_PROBE = 3  # So many are scored for each list that a query probes.
_CODE_BITS = 4
_LABEL_BYTES = 8
_BLOCK_ROWS = 32  # A list holds its codes in blocks of so many rows.


class FaissIndex:
    def __init__(self, metric: str, width: int, rows: int) -> None:
        self.size = 0
        lists = min(4 * math.sqrt(rows), max(rows / _MIN_ROWS_PER_LIST, _BLOCK_ROWS), _MAX_LISTS)
        self.list_count = 1 << round(math.log2(lists))
        self._metric = metric
        values_per_code = min(max(width // 64, 1), 4)  # Narrow vectors have no values to spare.
        self._code_count = 2 * math.ceil(width / values_per_code / 2)
        self._width = self._code_count * values_per_code
        measure = faiss.METRIC_L2 if metric == "l2" else faiss.METRIC_INNER_PRODUCT
        codes = f"PQ{self._code_count}x{_CODE_BITS}fs"
        self._index = faiss.index_factory(self._width, f"IVF{self.list_count}({codes},RFlat),{codes}", measure)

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

    @property
    def _centroids(self) -> Any:
        return faiss.downcast_index(self._index.quantizer)

    def _moved(self, centroids: Array, vectors: Array) -> Array:
        """Take a step of k-means: move each centroid to the mean of the vectors that are nearest to it."""
        nearest = self._centroids.search(vectors, 1)[1][:, 0]
        order = nearest.argsort()
        lists, starts, counts = np.unique(nearest[order], return_index=True, return_counts=True)
        moved = centroids.copy()
        for number, start, count in zip(lists, starts, counts, strict=True):
            moved[number] = vectors[order[start : start + count]].mean(0)
        return moved

    def _set_centroids(self, centroids: Array, trains_codes: bool) -> None:
        if self._metric != "l2":  # A long centroid would draw every vector.
            faiss.normalize_L2(centroids)
        finder = self._centroids
        finder.reset()
        if trains_codes:
            coder = faiss.downcast_index(finder.base_index)
            coder.is_trained = False
            coder.pq.cp.min_points_per_centroid = 1  # FAISS would print a warning below this.
            finder.train(centroids[:_ROWS_TRAINING_CODES])
        finder.add(centroids)

    def train(self, vectors: Array) -> Iterator[None]:
        prepared = self._prepared(vectors)
        centroids = prepared[: self.list_count].copy()
        self._centroids.k_factor = _CHECKED_TO_ADD
        self._set_centroids(centroids, trains_codes=True)
        for step in range(_ITERATIONS):
            centroids = self._moved(centroids, prepared)
            self._set_centroids(centroids, trains_codes=step == _ITERATIONS // 2)
            yield
        self._index.pq.cp.min_points_per_centroid = 1
        self._index.train(prepared[:_ROWS_TRAINING_CODES])

    def add(self, vectors: Array, labels: Array) -> None:
        self._centroids.k_factor = _CHECKED_TO_ADD
        if labels.size:
            self._index.add_with_ids(self._prepared(vectors), labels)
            self.size += labels.size
        self._centroids.k_factor = _CHECKED_TO_PROBE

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
