// Planar to channels-last and back, bit for bit. Each image is a matrix, which is transposed a few
// vectors at a time. A thread owns tiles of an image's pixels and channels.
#include "cpu/kernels.h"
#include "cpu/lanes.h"
#include "cpu/pass.h"

namespace pykernels::cpu {
namespace {

constexpr int64_t kTileBytes = 64 << 10, kLeastPlaneBytes = 1 << 10;

// 16 bits that are only moved, in the low half of a lane.
enum class Bits : uint16_t {};
PYKERNELS_INLINE Vec widen(Halves v, Bits) { return (Vec)extend(v); }
PYKERNELS_INLINE Halves narrow(Vec v, Bits) { return shorten((Words)v); }

template <class T>
struct Matrix {
  T* data;
  int64_t pitch;
  int64_t ahead;  // from an element to the one that is prefetched

  PYKERNELS_INLINE T* at(int64_t row, int64_t column) const { return data + row * pitch + column; }
  PYKERNELS_INLINE Matrix corner(int64_t row, int64_t column) const {
    return {at(row, column), pitch, ahead};
  }
};

// Rows and columns are those of `from`.
template <class T>
struct Tile {
  Matrix<T> from, to;
  int64_t rows, columns;
};

// Calls body(first, count) for pieces of kSize. The last overlaps the one before it.
template <int kSize, class Body>
PYKERNELS_INLINE void for_each_piece(int64_t size, Body body) {
  if (size < kSize) return body(0, Partial(size));
  for (int64_t first = 0; first < size; first += kSize)
    body(std::min(first, size - kSize), std::integral_constant<int, kSize>{});
}

// Two rows of 16-bit elements share a vector, so that the result's rows are whole vectors too.
template <class T>
constexpr int kRowsInLane = sizeof(float) / sizeof(T);
template <class T>
constexpr int kSquareRows = kLanes * kRowsInLane<T>;

template <class T, class Rows, class Columns>
PYKERNELS_INLINE void transpose_square(Matrix<T> from, Matrix<T> to, Rows rows, Columns columns) {
  Vec square[kLanes];
  const auto next_row = [&](int row) PYKERNELS_LAMBDA {
    if (row >= rows) return Words{};
    const T* first = std::exchange(from.data, opaque(from.data + from.pitch));
    __builtin_prefetch(first + from.ahead);
    return (Words)load(first, columns);
  };
  unroll<kLanes>([&](int i) PYKERNELS_LAMBDA {
    const Words low = next_row(i * kRowsInLane<T>);
    square[i] = (Vec)(kRowsInLane<T> == 1 ? low : low | next_row(2 * i + 1) << 16);
  });
  transpose(square);
  unroll<kLanes>([&](int i) PYKERNELS_LAMBDA {
    if (i >= columns) return;
    T* first = std::exchange(to.data, opaque(to.data + to.pitch));
    __builtin_prefetch(first + to.ahead);
    if constexpr (std::is_same_v<Rows, Partial>) {
      store_bytes(first, square[i], rows * sizeof(T));
    } else {
      store_raw(first, square[i]);
    }
  });
}

template <class T>
void transpose_squares(const Tile<T> tile, bool along_rows) {
  const auto square = [&](int64_t row, auto rows, int64_t column, auto columns) PYKERNELS_LAMBDA {
    transpose_square(tile.from.corner(row, column), tile.to.corner(column, row), rows, columns);
  };
  if (along_rows) {
    for_each_piece<kSquareRows<T>>(tile.rows, [&](int64_t row, auto rows) PYKERNELS_LAMBDA {
      for_each_piece<kLanes>(tile.columns, [&](int64_t column, auto columns) PYKERNELS_LAMBDA {
        square(row, rows, column, columns);
      });
    });
  } else {
    for_each_piece<kLanes>(tile.columns, [&](int64_t column, auto columns) PYKERNELS_LAMBDA {
      for_each_piece<kSquareRows<T>>(tile.rows, [&](int64_t row, auto rows) PYKERNELS_LAMBDA {
        square(row, rows, column, columns);
      });
    });
  }
}

// Between `count` long rows, at most kCount, and the dense run that interleaves their elements.
// Whole vectors reach past their share of the run, so the last few columns are left to the caller.
// Gives the number that are done.
template <bool kZips, int kCount, class T>
int64_t interleave(Matrix<T> rows, T* run, int count, int64_t length) {
  constexpr int kColumns = kLanes / kCount;  // in each vector of the run
  const Ints order = vector_of<Ints>([&](int lane) {
    return (kZips ? lane / count * kCount + lane % count : lane / kCount * count + lane % kCount) %
           kLanes;
  });
  int64_t done = 0;
  for (; (done + kLanes - kColumns) * count + kLanes <= length * count; done += kLanes) {
    Vec v[kCount];
    unroll<kCount>([&](int i) PYKERNELS_LAMBDA {
      if (!kZips) v[i] = permute(load(run + (done + i * kColumns) * count), order);
      if (kZips) v[i] = i < count ? load(rows.at(i, done)) : Vec{};
    });
    shuffle_all<kZips>(v);
    unroll<kCount>([&](int i) PYKERNELS_LAMBDA {
      if (kZips) store(run + (done + i * kColumns) * count, permute(v[i], order));
      if (!kZips && i < count) store(rows.at(i, done), v[i]);
    });
  }
  return done;
}

template <bool kZips, int kCount = 2, class T>
int64_t interleave_few(Matrix<T> rows, Matrix<T> run, int64_t count, int64_t length) {
  if (run.pitch != count) return 0;
  if (count <= kCount) return interleave<kZips, kCount>(rows, run.data, count, length);
  if constexpr (kCount < kLanes / 2)
    return interleave_few<kZips, 2 * kCount>(rows, run, count, length);
  return 0;
}

template <class T>
void transpose_tile(const Tile<T>& tile, bool along_rows) {
  const int64_t columns = interleave_few<true>(tile.from, tile.to, tile.rows, tile.columns);
  const int64_t rows =
      columns ? 0 : interleave_few<false>(tile.to, tile.from, tile.columns, tile.rows);
  const Tile<T> rest{tile.from.corner(rows, columns), tile.to.corner(columns, rows),
                     tile.rows - rows, tile.columns - columns};
  if (rest.rows && rest.columns) transpose_squares(rest, along_rows);
}

// Parts of whole cache lines, of which the last also has what is left over.
Range part_of(int64_t size, int64_t index, int64_t parts) {
  const Range units = Range{0, size / 32}.part(index, parts);
  return {units.begin * 32, index + 1 == parts ? size : units.end * 32};
}

template <class T>
void transpose_all(const TransposeTask& task, Context& context) {
  const int64_t batch = task.extent.batch, channels = task.extent.channels,
                plane = task.extent.plane;
  const bool is_planar = task.extent.planar;
  const int64_t jobs = streaming_jobs(context, batch * channels * plane);
  const int64_t elements =
      std::min<int64_t>(kTileBytes / sizeof(T), batch * channels * plane / jobs);
  const auto parts_of = [](int64_t size, int64_t part) {
    return std::clamp<int64_t>(ceil_div(size, std::max<int64_t>(part, 1)), 1,
                               std::max<int64_t>(size / 32, 1));
  };
  const int64_t across =
      parts_of(plane, std::max<int64_t>(elements / channels, kLeastPlaneBytes / sizeof(T)));
  const int64_t down = parts_of(channels, elements / ceil_div(plane, across));
  const bool is_cached = !outgrows_l2(batch * channels * plane, task.extent.dtype, context);
  const Tensor planar = is_planar ? task.x : task.out, last = is_planar ? task.out : task.x;
  run_jobs(context, jobs, [&](int64_t job, int) {
    const Range tiles = Range{0, batch * across * down}.part(job, jobs);
    for (int64_t index = tiles.begin; index < tiles.end; ++index) {
      const int64_t image = index / down / across;
      const Range c = part_of(channels, index % down, down);
      const Range i = part_of(plane, index / down % across, across);
      // Squares follow the planes. The pixels' side, which they cross, fetches the next tile.
      const int64_t next_tile = down > 1 ? c.size() : i.size() * last.stride;
      const Matrix<T> all_planes{
          static_cast<T*>(planar.data) + image * planar.stride, plane,
          i.size() < 8 * kLanes ? kSquareRows<T> * plane : 4 * kLine / int64_t{sizeof(T)}};
      const Matrix<T> all_pixels{static_cast<T*>(last.data), last.stride,
                                 is_cached ? 0 : next_tile};
      const Matrix<T> planes = all_planes.corner(c.begin, i.begin);
      const Matrix<T> pixels = all_pixels.corner(image * plane + i.begin, c.begin);
      transpose_tile(is_planar ? Tile<T>{planes, pixels, c.size(), i.size()}
                               : Tile<T>{pixels, planes, i.size(), c.size()},
                     is_planar);
    }
  });
}

}  // namespace

void run(const TransposeTask& task, Context& context) {
  (task.extent.dtype == DType::kFloat32 ? transpose_all<float> : transpose_all<Bits>)(task,
                                                                                      context);
}

}  // namespace pykernels::cpu
