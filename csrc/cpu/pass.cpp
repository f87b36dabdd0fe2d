#include "cpu/pass.h"

#include <numeric>

#include "cpu/machine.h"

namespace pykernels::cpu {
namespace {

constexpr int64_t kShortPlane = 256, kBlockBytes = 8 << 10;

Range part_of(int64_t size, int64_t unit, int64_t index, int64_t parts) {
  const Range units = Range{0, ceil_div(size, unit)}.part(index, parts);
  return {units.begin * unit, std::min(units.end * unit, size)};
}

}  // namespace

bool outgrows_l2(int64_t elements, DType dtype, const Context& context) {
  return elements * size_of(dtype) > 2 * context.threads * Machine::local().l2_bytes;
}

Pass::Pass(const Extent& extent, const Context& context, std::initializer_list<Tensor> tensors)
    : extent_(extent) {
  const int64_t channels = extent.channels, pixels = extent.pixels(), size = size_of(extent.dtype);
  const int64_t jobs = streaming_jobs(context, pixels * channels);
  const bool is_past_l2 = outgrows_l2(pixels * channels, extent.dtype, context);
  is_large = is_past_l2 && tensors.size() > 1;  // one tensor alone is neither stored nor spaced
  const int present = std::ranges::count_if(tensors, [](Tensor tensor) { return bool(tensor); });
  is_past_l3 = is_large && present * pixels * channels * size > Machine::local().l3_bytes;
  const bool has_short_planes = extent.planar && extent.plane < kShortPlane;

  // Each split has sums of its own, so with few pixels the channels are divided instead. A split
  // avoids cutting planes, whose pieces would be short.
  const int64_t least = has_short_planes ? 8 * extent.plane
                        : extent.planar  ? std::clamp<int64_t>(extent.plane, 1 << 10, 1 << 15)
                                         : 2 * kStripPixels;
  part_unit_ = extent.planar ? 1 : std::max<int64_t>(kLanes, kLine / size);
  parts_ = std::min(ceil_div(jobs, std::max<int64_t>(pixels / least, 1)),
                    ceil_div(channels, part_unit_));
  split_unit_ = has_short_planes ? extent.plane : extent.planar ? 1 : kLanes;
  splits = std::min(jobs / parts_, ceil_div(pixels, split_unit_));

  if (extent.planar) {
    rows_ = std::min<int64_t>(ceil_div(kShortPlane, extent.plane), 8);
    return;
  }
  bool is_dense = parts_ == 1;
  for (const Tensor tensor : tensors) is_dense &= !tensor || tensor.stride == channels;
  const int fold = kLanes / std::gcd<int64_t>(channels, kLanes);
  if (is_dense && pixels / splits >= 8 * fold) fold_ = fold;
  for (int i = 0; i < kLanes; ++i)
    wrapped_channels_[i] = 0, wrapped_channels_[kLanes + i] = i % channels;

  const int64_t row_bytes = fold_ * channels * size / parts_;
  rows_ = std::clamp<int64_t>(kBlockBytes / row_bytes, kStripPixels, 4 * kStripPixels);
  const bool fits = rows_ * row_bytes <= Machine::local().l2_bytes / (is_past_l2 ? 8 : 16);
  prefetch_ = !fits      ? PixelRows::kAlongRows
              : is_dense ? PixelRows::kNextRowsInOrder
                         : PixelRows::kStripBelow;
}

template <class Visit>
void Pass::for_each_pixel_block(Range pixels, Range channels, int64_t split, Visit visit) const {
  const auto visit_all = [&](Range range, int fold) {
    for_each_block(range, rows_ * fold, [&](Range block) {
      visit({block, channels, fold, {split, block.begin == pixels.begin}});
    });
  };
  if (fold_ == 1) return visit_all(pixels, 1);
  // Strips that open a split must have each channel once.
  const int64_t begin = std::min(pixels.begin + fold_, pixels.end);
  const int64_t end = pixels.end - (pixels.end - begin) % fold_;
  visit_all({pixels.begin, begin}, 1);
  visit_all({begin, end}, fold_);
  visit_all({end, pixels.end}, 1);
}

template <class Visit>
void Pass::for_each_plane_block(Range pixels, Range channels, int64_t split, Visit visit) const {
  const int64_t plane = extent_.plane;
  for_each_block({pixels.begin / plane * plane, pixels.end}, rows_ * plane, [&](Range images) {
    images.begin = std::max(images.begin, pixels.begin);
    visit({images, channels, 1, {split, images.begin == pixels.begin}});
  });
}

void Pass::run_blocks(Context& context, Walk walk, const void* body) const {
  run_jobs(context, splits * parts_, [&](int64_t job, int) {
    const int64_t split = job / parts_;
    const Range pixels = part_of(extent_.pixels(), split_unit_, split, splits);
    const Range channels = part_of(extent_.channels, part_unit_, job % parts_, parts_);
    const auto visit = [&](const Block& block) { walk(*this, block, body); };
    extent_.planar ? for_each_plane_block(pixels, channels, split, visit)
                   : for_each_pixel_block(pixels, channels, split, visit);
    finish_streams();
  });
}

}  // namespace pykernels::cpu
