// The kernels that move elements without looking at them. They work in units of up to 16 bytes.
#include "numbers.cuh"

// Fills each row of `out` from the row that `Source` finds for it.
template <class Source, int BYTES> struct Gather {
  static constexpr int BATCH = 4;
  using U = Unit<BYTES>;
  U* out;
  i64 count, width;
  Source source;

  void run() const {
    i64 first = i64(blockIdx.x) * BATCH * BLOCK + threadIdx.x;
    const U* addresses[BATCH];
    U units[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      i64 at = smaller(first + i * BLOCK, count - 1);
      Division place = width == 1 ? Division{at, 0} : divide(at, width);
      addresses[i] = source.template row<U>(place.quotient, width) + place.remainder;
    }
#pragma unroll
    for (int i = 0; i < BATCH; i++) units[i] = __ldg(addresses[i]);
#pragma unroll
    for (int i = 0; i < BATCH; i++)
      if (first + i * BLOCK < count) out[first + i * BLOCK] = units[i];
  }
};

// Rows of one matrix, as a table is read.
struct ByIndex {
  const void* x;
  Indices indices;
  i64 rows;

  template <class U> const U* row(i64 at, i64 width) const { return (const U*)x + inside(indices[at], rows) * width; }
};

// Rows along any axis. The layout gives the start of each result's line in x, and the place of its index.
template <int AXES> struct AlongAxis {
  const void* x;
  Indices indices;
  i64 length, stride;
  Layout<2, AXES> layout;

  template <class U> const U* row(i64 at, i64 width) const {
    auto offsets = layout.offsets(at);
    return (const U*)x + (offsets.of[0] + inside(indices[offsets.of[1]], length) * stride) * width;
  }
};

// Turns lists of coordinates into the numbers of rows.
template <int AXES> struct Coordinates {
  Indices indices;
  i64 depth, sizes[AXES];

  i64 operator[](i64 at) const {
    i64 row = 0;
#pragma unroll
    for (int axis = 0; axis < AXES; axis++)
      if (axis < depth) row = row * sizes[axis] + inside(indices[at * depth + axis], sizes[axis]);
    return row;
  }
};

template <int AXES> struct ByCoordinates {
  const void* x;
  Coordinates<AXES> coordinates;

  template <class U> const U* row(i64 at, i64 width) const { return (const U*)x + coordinates[at] * width; }
};

template <class Out, int AXES> struct WriteRowNumbers {
  Out* out;
  i64 count;
  Coordinates<AXES> coordinates;

  void run() const {
    if (thread_number() < count) out[thread_number()] = coordinates[thread_number()];
  }
};

// Finds the last update of each row. The largest of some integers does not depend on the order of the threads.
template <class Position, int AXES> struct FindLastUpdates {
  Position* last;  // These start as -1.
  i64 count;
  Coordinates<AXES> coordinates;

  void run() const {
    if (thread_number() < count) atomicMax(last + coordinates[thread_number()], Position(thread_number()));
  }
};

// A row's last update, or the row of x if it has none.
struct Updated {
  const void* x;
  const void* updates;
  Indices last;

  template <class U> const U* row(i64 at, i64 width) const {
    i64 update = last[at];
    return update < 0 ? (const U*)x + at * width : (const U*)updates + update * width;
  }
};

// Replaces distinct rows in place.
template <int BYTES> struct PutRows {
  Unit<BYTES>* out;
  const Unit<BYTES>* values;
  const i64* rows;
  i64 count, width;

  void run() const {
    auto [row, column] = divide(thread_number(), width);
    if (thread_number() < count) out[rows[row] * width + column] = values[thread_number()];
  }
};

// Swaps two axes through shared memory, so that both the reads and the writes are of neighbouring addresses.
// A row of the tile is contiguous in x, and a column in `out`. The layout gives where each matrix starts in both.
template <int BYTES, int AXES> struct Transpose {
  static constexpr int SIDE = 64;
  Unit<BYTES>* out;
  const Unit<BYTES>* x;
  i64 rows, columns, x_row_stride, out_column_stride;
  Layout<2, AXES> matrices;

  void run() const {
    __shared__ Unit<BYTES> tile[SIDE][SIDE + (BYTES < 4 ? 4 / BYTES : 1)];  // The padding spreads a column over banks.
    auto [rest, tile_column] = divide(blockIdx.x, (columns + SIDE - 1) / SIDE);
    auto [matrix, tile_row] = divide(rest, (rows + SIDE - 1) / SIDE);
    auto starts = matrices.offsets(matrix);
    i64 top = tile_row * SIDE;
    i64 left = tile_column * SIDE;
    int along = threadIdx.x % SIDE;
#pragma unroll
    for (int step = 0; step < SIDE; step += BLOCK / SIDE) {
      int row = step + threadIdx.x / SIDE;
      if (top + row < rows && left + along < columns)
        tile[row][along] = __ldg(x + starts.of[1] + (top + row) * x_row_stride + left + along);
    }
    __syncthreads();
#pragma unroll
    for (int step = 0; step < SIDE; step += BLOCK / SIDE) {
      int column = step + threadIdx.x / SIDE;
      if (top + along < rows && left + column < columns)
        out[starts.of[0] + (left + column) * out_column_stride + top + along] = tile[along][column];
    }
  }
};

// Writes the coordinates of each true flag. `ends` has the running counts of the flags.
template <int AXES> struct WriteCoordinates {
  i64* out;
  const Bool* flags;
  const i64* ends;
  i64 count, out_rows, rank, sizes[AXES];

  void run() const {
    i64 position = thread_number();
    if (position >= count || !flags[position].byte || ends[position] > out_rows) return;
    i64* coordinates = out + (ends[position] - 1) * rank;
#pragma unroll
    for (int axis = AXES - 1; axis >= 0; axis--) {
      if (axis >= rank) continue;
      Division split = divide(position, sizes[axis]);
      coordinates[axis] = split.remainder;
      position = split.quotient;
    }
  }
};

template <class Out, class V> struct Arange {
  Out* out;
  i64 count;
  V start, step;

  void run() const {
    if (thread_number() < count) out[thread_number()] = stored<Out>(start + V(thread_number()) * step);
  }
};
