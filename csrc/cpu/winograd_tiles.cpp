#include "cpu/winograd_tiles.h"

#include "cpu/machine.h"
#include "cpu/winograd_transforms.h"

namespace pykernels::cpu {
namespace {

// The positions that one side of a tile reads, and which of them count as zero.
template <int kCount>
struct Reach {
  int64_t positions[kCount];
  unsigned zeros = 0;

  // Where only outputs past the edge would read, the last pixel repeats. A step down to zero would
  // put rounding errors into an otherwise constant output.
  static Reach of_input(const TileAxis& tiles, Range outputs) {
    const Axis& axis = tiles.axis;
    const int64_t first = tiles.origin(outputs) * axis.stride;
    int64_t last = (axis.output - 1) * axis.stride + (axis.taps - 1) * axis.dilation;
    if (axis.dilation > 1) last -= (last - first) % axis.dilation;
    Reach reach;
    for (int i = 0; i < kCount; ++i) {
      const int64_t position =
          std::clamp<int64_t>(first + i * axis.dilation, 0, last) - axis.padding;
      reach.positions[i] = std::clamp<int64_t>(position, 0, axis.input - 1);
      reach.zeros |= (reach.positions[i] != position) << i;
    }
    return reach;
  }

  static Reach of_output(const TileAxis& tiles, Range outputs) {
    Reach reach{.zeros = (1u << kCount) - (1u << outputs.size())};
    const int64_t last = outputs.size() - 1;
    for (int i = 0; i < kCount; ++i)
      reach.positions[i] = outputs.begin + std::min<int64_t>(i, last) * tiles.axis.dilation;
    return reach;
  }
};

}  // namespace

TileBlock::TileBlock(const Tiles& tiles, Range block, Entry* storage)
    : tiles_(tiles), entries_(storage, block.size()) {
  const auto kind_of = [&](const Entry& tile) {
    const bool is_high = tile.rows.size() == tiles.scheme.size,
               is_wide = tile.columns.size() == tiles.scheme.size;
    return is_high ? int{is_wide} : 3 - is_wide;
  };
  tiles.for_each_run(block, [&](int64_t image, int64_t row, Range columns) {
    for (int64_t column = columns.begin; column < columns.end; ++column, ++storage) {
      *storage = {image, 0, tiles.height.outputs_of(row), tiles.width.outputs_of(column)};
      storage->slot = ends_[kind_of(*storage)]++;
    }
  });
  for (int kind = 1; kind < 4; ++kind) ends_[kind] += ends_[kind - 1];
  for (Entry& tile : entries_) {
    if (const int kind = kind_of(tile); kind > 0) tile.slot += ends_[kind - 1];
  }
}

Range TileBlock::slots_with(const Scheme::Term& term) const {
  return {term.needs_width ? ends_[0] : 0, ends_[term.needs_height ? 1 : term.needs_width ? 2 : 3]};
}

template <auto kTransform, bool kIsInput>
void TileBlock::transform(const Operand& operand, const Range channels, const Factor out,
                          const int64_t point_pitch) const {
  constexpr int kSide = kGives<kTransform>, kIn = kTakes<kTransform>;
  const Axis height = tiles_.height.axis, width = tiles_.width.axis;
  const int64_t vector_pitch = out.by_rows ? kTileRows * kLanes : out.unit_pitch;
  const bool is_large =
      kSide * kSide * point_pitch * 2 > Machine::local().l2_bytes / int64_t{sizeof(float)};
  const auto values_of = [&](uint64_t slot) {
    return out.by_rows ? out.unit(0, slot / kTileRows) + kHeader + slot % kTileRows * kLanes
                       : out.data + kHeader + slot * kLanes;
  };
  operand.visit([&](auto, auto reader) {
    for (const Entry& tile : entries_) {
      using Side = Reach<kIn>;
      Side ys = kIsInput ? Side::of_input(tiles_.height, tile.rows)
                         : Side::of_output(tiles_.height, tile.rows);
      const Side xs = kIsInput ? Side::of_input(tiles_.width, tile.columns)
                               : Side::of_output(tiles_.width, tile.columns);
      Mask row_counts[kIn];
      for (int i = 0; i < kIn; ++i) {
        ys.positions[i] += tile.image * (kIsInput ? height.input : height.output);
        ys.positions[i] *= kIsInput ? width.input : width.output;
        row_counts[i] = mask_of(!(ys.zeros >> i & 1));
      }
      float* const first = values_of(tile.slot);
      // The points of a large block lie beyond L2, in too many places for the hardware to follow.
      const int64_t ahead = &tile == &entries_.back() ? 0 : values_of((&tile + 1)->slot) - first;
      for_each_masked_vector(channels.size(), [&](int64_t offset, auto lanes) PYKERNELS_LAMBDA {
        const auto value = reader(channels.begin + offset, lanes);
        const Square<float> points{first + offset / kLanes * vector_pitch, kSide * point_pitch,
                                   point_pitch};
        if (is_large) {
          const float* at = points.data + ahead;
          unroll<kSide * kSide>(
              [&](int) PYKERNELS_LAMBDA { prefetch(std::exchange(at, opaque(at + point_pitch))); });
        }
        transform_square<kTransform>(
            [&](int row, int column) PYKERNELS_LAMBDA {
              const bool is_zero = xs.zeros >> column & 1;
              return is_zero
                         ? Vec{}
                         : keep(row_counts[row], value(ys.positions[row] + xs.positions[column]));
            },
            points.writer());
      });
    }
  });
  // Products take rows two at a time, and what a row holds can decide how its tile is multiplied.
  if (!out.by_rows || entries_.size() % 2 == 0) return;
  for (int point = 0; point < kSide * kSide; ++point) {
    float* last = values_of(entries_.size() - 1) + point * point_pitch;
    for (int64_t i = 0; i < channels.size(); i += kLanes, last += vector_pitch)
      store(last + kLanes, load(last));
  }
}

void TileBlock::transform_input(const Operand& input, Range channels, Factor out,
                                int64_t point_pitch) const {
  with_scheme(tiles_.scheme,
              [&]<class W>(W) { transform<W::input, true>(input, channels, out, point_pitch); });
}

void TileBlock::transform_gradient(const Operand& gradient, Range channels, Factor out,
                                   int64_t point_pitch) const {
  with_forward_scheme(tiles_.scheme, [&]<class W>(W) {
    transform<W::gradient, false>(gradient, channels, out, point_pitch);
  });
}

}  // namespace pykernels::cpu
