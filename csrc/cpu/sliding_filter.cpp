#include "cpu/sliding_filter.h"

#include "cpu/lanes.h"
#include "cpu/product_math.h"

namespace pykernels::cpu {
namespace {

// Longer sums would round more, and their filter would not stay in L2.
constexpr int64_t kSliceSteps = 1152;

// From kLanes columns as [tap][channel][lane], of which `vectors` vectors' worth are wanted.
template <int kWords, bool kDot>
void pack_steps(const float* from, int64_t taps, int64_t channels, int64_t vectors, float* out,
                int64_t pitch) {
  for (int64_t tap = 0; tap < taps; ++tap, from += channels * kLanes) {
    const auto row = [&](int64_t channel) PYKERNELS_LAMBDA {
      return channel < channels ? load(from + channel * kLanes) : Vec{};
    };
    for (int64_t channel = 0; channel < channels; channel += kWords << kDot, out += kLanes) {
      Vec v[kWords];
      unroll<kWords>([&](int i) PYKERNELS_LAMBDA {
        if constexpr (kDot) {
          v[i] = interleave_as_bf16(row(channel + 2 * i), row(channel + 2 * i + 1));
        } else {
          v[i] = row(channel + i);
        }
      });
      shuffle_all<true>(v);  // lane i of v[j] goes to place i * kWords + j
      unroll<kWords>([&](int i) PYKERNELS_LAMBDA {
        if (i < vectors) store(out + i * pitch, v[i]);
      });
    }
  }
}

}  // namespace

SlidingFormat SlidingFormat::of(const ConvProblem& problem, Machine machine) {
  const WindowShape& shape = problem.shape;
  const int64_t taps = ceil_div(shape.taps(), problem.phases());
  SlidingFormat format{machine.has_dot_for(shape.dtype), 1, problem.group_channels(),
                       problem.group_columns()};
  const int64_t longest = std::max<int64_t>((kSliceSteps << format.is_dot) / taps / 16, 1) * 16;
  const int64_t slices = ceil_div(format.channels, longest);
  format.slice = std::min(round_up(ceil_div(format.channels, slices), 16), format.channels);
  const auto cost = [&](const SlidingFormat& f) { return f.tile_cost(1, taps, f.columns); };
  SlidingFormat best = format;
  for (format.words = 2; format.words <= kPiece; format.words *= 2) {
    if (cost(format) < cost(best)) best = format;
  }
  return best;
}

double SlidingFormat::tile_cost(double tap_rows, double tap_columns, int64_t count) const {
  const int64_t all = vectors(count), panels = ceil_div(all, kSlidingVectors);
  // A narrow tile waits for its loads and for its own sums.
  const double step = std::max(1.0 * kTileRows * all / panels + 1, is_dot ? 13.0 : 11.0);
  const double finish = kTileRows * all * (words == 1 ? 2 : 4);
  return panels * tap_rows * (tap_columns * steps(channels) * step + slices() * 6) +
         slices() * (finish + panels * 30);
}

Filter group_of(const Filter& filter, const ConvProblem& problem, int64_t group) {
  const int64_t first = group * (problem.shape.out_channels / problem.shape.groups);
  Filter own = filter;
  own.data =
      static_cast<char*>(filter.data) + first * problem.weights.out_stride * size_of(filter.dtype);
  return own;
}

void SlidingFilter::fill(const Filter& filter, FilterBlock block, float* out,
                         float* scratch) const {
  for_each_block(block.columns, kFilledColumns, [&](Range own) {
    const Matrix read = read_filter(filter, {block.channels, own}, scratch);
    for_each_block(own, kLanes, [&](Range unit) {
      with_words(format, [&](auto words, auto is_dot) {
        pack_steps<words(), is_dot()>(
            read.data + (unit.begin - own.begin) / kLanes * read.run_pitch, taps,
            block.channels.size(), format.vectors(unit.size()),
            out + format.vectors(unit.begin - block.columns.begin) * vector_pitch(),
            vector_pitch());
      });
    });
  });
}

void SlidingFilter::pack(const Filter& filter, const ConvProblem& problem, Context& context) const {
  if (taps == 0 || groups == 0) return;
  const int64_t across = ceil_div(columns, kFilledColumns), slices = format.slices();
  const int64_t pieces = groups * across * slices;
  const int64_t jobs = std::min(pieces, streaming_jobs(context, size()));
  const PerWorker scratch(context, jobs,
                          [&](Arena& arena) { return arena.take<float>(scratch_size()); });
  run_jobs(context, jobs, [&](int64_t job, int worker) {
    const Range own = Range{0, pieces}.part(job, jobs);
    for (int64_t piece = own.begin; piece < own.end; ++piece) {
      const int64_t slice = piece % slices, group = piece / slices / across;
      const Range part = Range{0, columns}.block(piece / slices % across, kFilledColumns);
      fill(group_of(filter, problem, group), {format.slice_range(slice), part},
           at(group, slice, part.begin), scratch[worker]);
    }
  });
}

}  // namespace pykernels::cpu
