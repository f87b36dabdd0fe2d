#include "cpu/weights.h"

#include "cpu/lanes.h"

namespace pykernels::cpu {
namespace {

// A chunk of rows is swept once per vector of columns, so it must not open too many memory streams.
constexpr int kLongChunk = 576, kShortChunk = 36;

// A row of the block, and where it starts in the filter.
struct Entry {
  int64_t offset;
  int32_t row;
  int32_t streak;  // how many entries from this one on are neighbours in memory
};

// Calls body(entries, count) for the block's rows, a few at a time, in the filter's memory order.
template <class Body>
void for_each_chunk(const Filter& filter, Range channels, Body body) {
  const int capacity = filter.column_stride > filter.channel_stride ? kLongChunk : kShortChunk;
  Entry entries[kLongChunk];
  int count = 0;
  const auto flush = [&] {
    for (int i = count - 2; i >= 0; --i) {
      if (entries[i].offset + 1 == entries[i + 1].offset)
        entries[i].streak += entries[i + 1].streak;
    }
    body(entries, std::exchange(count, 0));
  };
  const auto add = [&](int64_t tap_offset, int64_t tap, int64_t channel) PYKERNELS_LAMBDA {
    entries[count] = {tap_offset + channel * filter.channel_stride,
                      int32_t(tap * channels.size() + channel - channels.begin), 1};
    if (++count == capacity) flush();
  };
  const auto for_each_tap = [&](auto on_tap) {
    for (int64_t i = 0; i < filter.height; ++i) {
      for (int64_t j = 0; j < filter.width; ++j) {
        const int64_t row = filter.row_stride < 0 ? filter.height - 1 - i : i;
        const int64_t tap = filter.tap_stride < 0 ? filter.width - 1 - j : j;
        on_tap(row * filter.row_stride + tap * filter.tap_stride, row * filter.width + tap);
      }
    }
  };
  if (filter.channel_stride == 1) {
    for_each_tap([&](int64_t offset, int64_t tap) {
      for (int64_t c = channels.begin; c < channels.end; ++c) add(offset, tap, c);
    });
  } else {
    for (int64_t c = channels.begin; c < channels.end; ++c) {
      for_each_tap([&](int64_t offset, int64_t tap) { add(offset, tap, c); });
    }
  }
  if (count > 0) flush();
}

// Calls square(corner, entries, rows, column, lanes) where a transposition can move several rows,
// and single(corner, entry, column, lanes) elsewhere. `corner` is the first element concerned.
template <class T, class Square, class Single>
PYKERNELS_INLINE void for_each_piece(const Filter filter, const FilterBlock block, Square square,
                                     Single single) {
  if (filter.taps() == 0) return;  // a phase of a strided gradient may meet none
  T* const data = static_cast<T*>(filter.data) + block.columns.begin * filter.column_stride;
  const int64_t columns = block.columns.size(), stride = filter.column_stride;
  // Hardware is slow to follow so many short streams: one for each column, or else for each
  // channel.
  constexpr int64_t kPerLine = kLine / sizeof(T);
  const bool by_column = stride > filter.channel_stride;
  const int64_t ahead =
      by_column ? 4 * kPerLine : ceil_div(2 * kShortChunk, filter.taps()) * filter.channel_stride;
  const int64_t spacing = by_column ? stride : std::max(stride, kPerLine);
  const int64_t reach = kLanes * stride;
  for_each_chunk(filter, block.channels, [&](const Entry* entries, int count) {
    for_each_vector(columns, [&](int64_t column, auto lanes) PYKERNELS_LAMBDA {
      T* base = data + column * filter.column_stride;
      int64_t foreseen = INT64_MIN / 2;
      for (int i = 0; i < count;) {
        const Entry entry = entries[i];
        if (std::abs(entry.offset - foreseen) >= kPerLine) {
          foreseen = entry.offset;
          for (int64_t at = 0; at < reach; at += spacing) prefetch(base + foreseen + ahead + at);
        }
        if (entry.streak <= std::max(kLanes / 4, 2)) {
          single(base + entry.offset, entry, column, lanes);
          ++i;
        } else if (entry.streak >= kLanes) {
          square(base + entry.offset, entries + i, Full{}, column, lanes);
          i += kLanes;
        } else {
          square(base + entry.offset, entries + i, Partial(entry.streak), column, lanes);
          i += entry.streak;
        }
      }
    });
  });
}

}  // namespace

Filter Filter::of(const Weights& weights, const Phase& height, const Phase& width,
                  bool transposed) {
  const int64_t first =
      height.first_tap * weights.row_stride + width.first_tap * weights.column_stride;
  return {static_cast<char*>(weights.data) + first * size_of(weights.dtype),
          weights.dtype,
          height.axis.taps,
          width.axis.taps,
          height.tap_step * weights.row_stride,
          width.tap_step * weights.column_stride,
          transposed ? weights.out_stride : weights.in_stride,
          transposed ? weights.in_stride : weights.out_stride};
}

void foresee(Lookahead& lookahead, const Filter& filter, FilterBlock block) {
  if (filter.taps() == 0) return;
  // Seen as activations: the tensor's outermost dimension gives the pixels.
  const bool by_column = filter.column_stride > filter.channel_stride;
  const Range outer = by_column ? block.columns : block.channels;
  const Range inner = by_column ? block.channels : block.columns;
  const auto [inner_stride, outer_stride] =
      std::minmax(filter.channel_stride, filter.column_stride);
  for (int64_t tap = 0; tap < (inner_stride == 1 ? filter.taps() : 1); ++tap) {
    const int64_t offset =
        tap / filter.width * filter.row_stride + tap % filter.width * filter.tap_stride;
    lookahead.add({static_cast<char*>(filter.data) + offset * size_of(filter.dtype), outer_stride},
                  filter.dtype, {outer.begin, 1, outer.size()},
                  {inner.begin * inner_stride, inner.end * inner_stride});
  }
}

Matrix read_filter(const Filter& filter, FilterBlock block, float* out) {
  const int64_t stride = filter.column_stride;
  const int64_t column_pitch = filter_size(filter.taps() * block.channels.size(), 1) / kLanes;
  const auto place = [=](Entry entry, int64_t column) {
    return out + column * column_pitch + int64_t{entry.row} * kLanes;
  };
  with_type(filter.dtype, [&]<class T>(T) {
    for_each_piece<T>(
        filter, block,
        [=](const T* corner, const Entry* entries, auto rows, int64_t column, auto lanes)
            PYKERNELS_LAMBDA {
              Vec square[kLanes];
              unroll<kLanes>([&](int i) PYKERNELS_LAMBDA {
                square[i] = i < lanes ? load(corner + i * stride, rows) : Vec{};
              });
              transpose(square);
              unroll<kLanes>([&](int i) PYKERNELS_LAMBDA {
                if (i < rows) store(place(entries[i], column), square[i]);
              });
            },
        [=](const T* corner, Entry entry, int64_t column, auto lanes) PYKERNELS_LAMBDA {
          store(place(entry, column),
                stride == 1 ? load(corner, lanes) : gather(corner, stride, lanes));
        });
  });
  return {.data = out, .pitch = kLanes, .run = kLanes, .run_pitch = column_pitch * kLanes};
}

void write_filter(const Filter& filter, FilterBlock block, const float* matrix, int64_t pitch) {
  const int64_t stride = filter.column_stride;
  with_type(filter.dtype, [&]<class T>(T) {
    for_each_piece<T>(
        filter, block,
        [=](T* corner, const Entry* entries, auto rows, int64_t column, auto lanes)
            PYKERNELS_LAMBDA {
              Vec square[kLanes];
              unroll<kLanes>([&](int i) PYKERNELS_LAMBDA {
                square[i] = i < rows ? load(matrix + entries[i].row * pitch + column) : Vec{};
              });
              transpose(square);
              unroll<kLanes>([&](int i) PYKERNELS_LAMBDA {
                if (i < lanes) store(corner + i * stride, square[i], rows);
              });
            },
        [=](T* corner, Entry entry, int64_t column, auto lanes) PYKERNELS_LAMBDA {
          const Vec v = load(matrix + entry.row * pitch + column);
          stride == 1 ? store(corner, v, lanes) : scatter(corner, stride, v, lanes);
        });
  });
}

}  // namespace pykernels::cpu
