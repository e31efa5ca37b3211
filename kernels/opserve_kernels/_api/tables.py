"""What the server needs for keyed tables, and to let several searches share a pass."""

from opserve_kernels._engine import as_search, run_searches
from opserve_kernels._layout import flat_ids, ids_from_offsets
from opserve_kernels._native.key_index import KeyIndex
from opserve_kernels._native.nearest import pass_bytes
