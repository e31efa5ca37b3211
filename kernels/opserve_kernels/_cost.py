"""An estimate of a piece of work, from which a server chooses where to run it."""

from typing import NamedTuple

TEXT_COST = 64  # A pass over text takes about as long as one over this many times as many bytes of numbers.
SORT_COST = 2048  # Sorting or looking up an element takes about as long as a pass over this many bytes.


class Cost(NamedTuple):
    nbytes: float = 0  # The work takes about as long as one pass over this much memory.
    may_wait: bool = False  # It may wait for a file, a device or the compiler.
    uses_all_cores: bool = False  # BLAS and ONNX Runtime spin while they wait, so their calls should not overlap.
    # Work with the same signature runs the same compiled loops. So once it has run, it needs no compiler.
    signature: int | None = None

    def plus(self, other: "Cost") -> "Cost":
        if self.signature is None or other.signature is None:
            signature = other.signature if self.signature is None else self.signature
        else:
            signature = hash((self.signature, other.signature))
        return Cost(
            self.nbytes + other.nbytes,
            self.may_wait or other.may_wait,
            self.uses_all_cores or other.uses_all_cores,
            signature,
        )


FREE = Cost()
WAITS = Cost(may_wait=True)


def text_cost(nbytes: int) -> Cost:
    """Return the cost of parsing or writing so many bytes of text."""
    return Cost(TEXT_COST * nbytes)
