// The result of a sort, as other kernels read it.
#include "base.cuh"

// Keys that were in order already are not moved. The host never learns which case it was, so it need not wait.
struct Sorted {
  const i32* was_unsorted;  // This is null if there was no sort.
  Indices given_keys, moved_keys, moved_order;

  bool is_moved() const { return was_unsorted && __ldg(was_unsorted); }
  Indices keys() const { return is_moved() ? moved_keys : given_keys; }
  // For each sorted position, this has the position that its key was given at.
  Indices order() const { return is_moved() ? moved_order : Indices{nullptr, 0}; }
};
