#include "cpu/packed_filter.h"

#include "cpu/winograd_tiles.h"
#include "cpu/winograd_transforms.h"

namespace pykernels::cpu {
namespace {

constexpr int64_t kPieceFloats = 48 << 10;  // of a filter that are packed at a time, within L2

template <auto kTransform>
void transform_filter(const Matrix taps, const Factor out, const int64_t point_pitch) {
  const int64_t tap_pitch = out.depth * kLanes;
  for (int64_t unit = 0; unit * kLanes < out.count; ++unit) {
    const float* from = taps.data + unit * taps.run_pitch;
    float* to = out.unit(0, unit) + kHeader;
    for (int64_t i = 0; i < tap_pitch; i += kLanes) {
      transform_square<kTransform>(
          Square<const float>{from + i, kTakes<kTransform> * tap_pitch, tap_pitch}.reader(),
          Square<float>{to + i, kGives<kTransform> * point_pitch, point_pitch}.writer());
    }
  }
}

}  // namespace

PackedFilter::PackedFilter(Algorithm algorithm, int64_t taps, int64_t channels, int64_t columns)
    : algorithm_(algorithm),
      taps_(taps),
      first_(Factor::columns(algorithm.format, columns, (algorithm.scheme ? 1 : taps) * channels)),
      pitch_(point_spacing(first_.size())) {}

int64_t PackedFilter::scratch_size(int64_t columns) const {
  return filter_size(algorithm_.scheme ? taps_ * first_.slice_depth : first_.depth, columns);
}

PackedFilter PackedFilter::part(int64_t slice, Range columns) const {
  PackedFilter result = *this;
  result.first_ = (is_cut_by_channel() ? first_.slice(slice) : first_).part(columns);
  return result;
}

void PackedFilter::fill(const Filter& filter, FilterBlock block, float* scratch) const {
  const Matrix taps = read_filter(filter, block, scratch);
  if (!algorithm_.scheme) return cpu::pack(taps, first_);
  with_scheme(*algorithm_.scheme,
              [&]<class W>(W) { transform_filter<W::filter>(taps, first_, pitch_); });
}

void PackedFilter::pack(const Filter& filter, Context& context) const {
  if (first_.depth == 0) return;
  const int64_t slices = is_cut_by_channel() ? first_.slices() : 1;
  const int64_t rows = is_cut_by_channel() ? taps_ * first_.slice_depth : first_.depth;
  const int64_t widest =
      std::min(std::max<int64_t>(kPieceFloats / rows, filter.column_stride == 1 ? 64 : 1),
               ceil_div(first_.count, ceil_div(context.threads, slices)));
  const int64_t width = round_up(std::max<int64_t>(widest, 1), kLanes);
  const int64_t pieces = slices * ceil_div(first_.count, width);
  const int64_t jobs = std::min(pieces, streaming_jobs(context, size()));
  const PerWorker scratch(
      context, jobs, [&](Arena& arena) { return arena.take<float>(filter_size(rows, width)); });
  run_jobs(context, jobs, [&](int64_t job, int worker) {
    for_each_block(Range{0, pieces}.part(job, jobs), 1, [&](Range piece) {
      const int64_t slice = piece.begin % slices;
      const Range columns = Range{0, first_.count}.block(piece.begin / slices, width);
      const Range channels =
          is_cut_by_channel() ? first_.slice_range(slice) : Range{0, first_.depth / taps_};
      const PackedFilter own = part(slice, columns);
      own.fill(filter, {channels, columns}, scratch[worker]);
      for (int point = 0; algorithm_.scheme && point < algorithm_.points(); ++point) {
        pack_in_place(own[point]);
      }
    });
  });
}

}  // namespace pykernels::cpu
