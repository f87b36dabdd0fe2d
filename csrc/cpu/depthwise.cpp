// Convolutions with one filter for each channel, channels-last. The backward pass finds both
// gradients at once.
//
// A job owns tiles of the tensor that it writes, and some or all of their channels. For a group of
// channels at a time, it copies the patch under a tile into L1, as fp32 after its prologue and
// between zeros, sweeps the filter over it, and hands the tile to the epilogue. Meanwhile it
// prefetches what comes next, in address order.
#include <numeric>
#include <span>

#include "cpu/depthwise_direct.h"
#include "cpu/epilogue.h"
#include "cpu/kernels.h"
#include "cpu/lanes.h"
#include "cpu/operand.h"

namespace pykernels::cpu {
namespace {

constexpr int64_t kFloatTiles = 16;  // whose shares of a weight gradient are summed in fp32

// Pixels of a tensor, row by row.
struct Pixels {
  int64_t first, rows, columns, pitch;

  Pixels(const Area& area, int64_t height, int64_t width)
      : first((area.image * height + area.rows.begin) * width + area.columns.begin),
        rows(area.rows.size()),
        columns(area.columns.size()),
        pitch(width) {}

  template <class Body>
  void for_each_run(Body body) const {
    if (columns == pitch) return body(PixelRun{first, 1, rows * columns});
    for (int64_t row = 0; row < rows; ++row) body(PixelRun{first + row * pitch, 1, columns});
  }
};

void foresee_pixels(Lookahead& lookahead, const Operand& operand, const Pixels& pixels,
                    Range channels) {
  pixels.for_each_run([&](PixelRun run) { operand.foresee(lookahead, run, channels); });
}

// Each row of each vector takes a turn of the lookahead.
void read_pixels(const Operand& operand, const Pixels pixels, Range channels, Vec* to,
                 Lattice place, Lookahead& lookahead) {
  operand.visit([&](auto, auto reader) {
    for_each_vector(channels.size(), [&](int64_t offset, auto lanes) PYKERNELS_LAMBDA {
      const auto value = reader(channels.begin + offset, lanes);
      for (int64_t row = 0; row < pixels.rows; ++row) {
        lookahead.take(1).turn();
        Vec* out = to + place.first + row * place.down + offset / kLanes;
        const int64_t first = pixels.first + row * pixels.pitch;
        for (int64_t pixel = first; pixel < first + pixels.columns; ++pixel)
          *std::exchange(out, out + place.across) = value(pixel);
      }
    });
  });
}

// A filter, its sums and its totals are [group][tap][vector of the group].
int64_t filter_index(const DepthwisePlan& plan, int64_t vector) {
  return vector / plan.group * plan.group * plan.taps + vector % plan.group;
}

Range channels_of(const DepthwisePlan& plan, Range groups) {
  const int64_t lanes = plan.group * kLanes;
  return {groups.begin * lanes, std::min(groups.end * lanes, plan.channels)};
}

// Calls body(weights, index, lanes) for each vector, with its first channel's first tap.
template <class Body>
void for_each_filter(const DepthwisePlan& plan, const Weights& weights, Range channels, Body body) {
  with_type(weights.dtype, [&]<class T>(T) {
    for_each_block(channels, kLanes, [&](Range lanes) {
      body(static_cast<T*>(weights.data) + lanes.begin * weights.out_stride,
           filter_index(plan, (lanes.begin - channels.begin) / kLanes), int(lanes.size()));
    });
  });
}

int64_t tap_offset(const DepthwisePlan& plan, const Weights& weights, int64_t tap) {
  const int64_t width = plan.across.axis.taps;
  return tap / width * weights.row_stride + tap % width * weights.column_stride;
}

void pack_filter(const DepthwisePlan& plan, const Weights& weights, Range channels, Vec* filter) {
  const bool is_dense = weights.column_stride == 1 && weights.row_stride == plan.across.axis.taps;
  for_each_filter(plan, weights, channels, [&](const auto* first, int64_t index, int lanes) {
    for_each_block({0, plan.taps}, is_dense ? kLanes : 1, [&](Range taps) {
      Vec square[kLanes];
      if (is_dense) {
        unroll<kLanes>([&](int i) PYKERNELS_LAMBDA {
          const auto* from = first + i * weights.out_stride + taps.begin;
          square[i] = i < lanes ? load(from, Partial(taps.size())) : Vec{};
        });
        transpose(square);
      } else {
        square[0] =
            gather(first + tap_offset(plan, weights, taps.begin), weights.out_stride, lanes);
      }
      for (int i = 0; i < taps.size(); ++i)
        filter[index + (taps.begin + i) * plan.group] = square[i];
    });
  });
}

struct Workspace {
  Vec *filter, *sums, *patch, *tile;
  int64_t* pixels;
  Sweep* sweeps;
  Lookahead lookahead;
};

struct Depthwise {
  const DepthwisePlan& plan;
  Operand source;
  const Weights& weights;
  const Epilogue* epilogue;        // null if only the weight gradient is wanted
  const Operand* input = nullptr;  // the weight gradient's other operand
  Wide* totals = nullptr;          // a filter for each split

  void run(Context& context) const {
    const int64_t jobs = plan.splits * plan.parts;
    const int64_t filter = ceil_div(plan.groups(), plan.parts) * plan.group * plan.taps;
    const PerWorker scratch(context, jobs, [&](Arena& arena) {
      return Workspace{arena.take<Vec>(filter),
                       arena.take<Vec>(totals ? filter : 0),
                       arena.take<Vec>(plan.patch_pixels * plan.group),
                       arena.take<Vec>(plan.tile_pixels * plan.group),
                       arena.take<int64_t>(plan.tile_pixels),
                       arena.take<Sweep>(plan.most_sweeps),
                       Lookahead(arena)};
    });
    run_jobs(context, jobs, [&](int64_t job, int worker) {
      Workspace space = scratch[worker];
      run_job(space, job / plan.parts, Range{0, plan.groups()}.part(job % plan.parts, plan.parts));
    });
  }

  void run_job(Workspace& space, int64_t split, Range groups) const {
    const int64_t lanes = plan.group * kLanes, group_size = plan.group * plan.taps;
    const Range channels = channels_of(plan, groups);
    const Range tiles = Range{0, plan.tiles()}.part(split, plan.splits);
    const int64_t size = groups.size() * group_size;
    const int64_t blocks = ceil_div(channels.size(), plan.block * kLanes);
    const int64_t block_size = ceil_div(groups.size(), blocks) * lanes;
    Wide* total = totals ? totals + (split * plan.groups() + groups.begin) * group_size : nullptr;
    if (epilogue) pack_filter(plan, weights, channels, space.filter);
    if (total) std::fill_n(space.sums, size, Vec{}), std::fill_n(total, size, Wide{});

    Area next = plan.tile(tiles.begin);
    for (int64_t index = tiles.begin; index < tiles.end; ++index) {
      const bool is_last = index + 1 == tiles.end;
      const Area tile = std::exchange(next, is_last ? next : plan.tile(index + 1));
      const Layout layout = lay_out(space, tile);
      for_each_block(channels, block_size, [&](Range block) {
        space.lookahead.clear();
        if (block.end < channels.end) {
          foresee(space.lookahead, tile, channels.after(block));
        } else if (!is_last) {
          foresee(space.lookahead, next, channels.block(0, block_size));
        }
        space.lookahead.spread_over(layout.turns * ceil_div(block.size(), kLanes));
        for_each_block(block, lanes, [&](Range group) {
          run_group(space, layout, group, (group.begin - channels.begin) / kLanes * plan.taps,
                    Share{split, index == tiles.begin});
        });
      });
      if (!total || !(is_last || (index - tiles.begin + 1) % kFloatTiles == 0)) continue;
      for (int64_t i = 0; i < size; ++i) {
        const Wide sums = to_wide(std::exchange(space.sums[i], Vec{}));
        total[i].low += sums.low, total[i].high += sums.high;
      }
    }
  }

  Pixels written(const Area& tile) const {
    return {tile, plan.down.written(), plan.across.written()};
  }

  Pixels read(const Area& tile) const {
    const Area area{tile.image, plan.down.inside(plan.down.under(tile.rows)),
                    plan.across.inside(plan.across.under(tile.columns))};
    return {area, plan.down.read(), plan.across.read()};
  }

  void foresee(Lookahead& lookahead, const Area& tile, Range channels) const {
    if (!plan.prefetches) return;
    foresee_pixels(lookahead, source, read(tile), channels);
    if (!epilogue) return foresee_pixels(lookahead, *input, written(tile), channels);
    written(tile).for_each_run([&](PixelRun run) { epilogue->foresee(lookahead, run, channels); });
    if (totals && !epilogue->touches(input->tensor()))
      foresee_pixels(lookahead, *input, written(tile), channels);
  }

  // What all of a tile's channels share.
  struct Layout {
    Pixels written, read;
    Lattice patch;
    int64_t sweeps, turns;
    int64_t unread_columns;  // of the input, past the last window
  };

  // Also fills in the patch's padding, the tile's list of pixels and its sweeps.
  Layout lay_out(Workspace& space, const Area& tile) const {
    const Range columns = plan.across.under(tile.columns);
    const int64_t margin = std::clamp<int64_t>(-columns.begin, 0, columns.size()) * plan.group;
    Layout layout{written(tile),
                  read(tile),
                  {margin, columns.size() * plan.group, plan.group},
                  plan.list_sweeps(tile, space.sweeps)};
    for (int64_t row = 0; row < layout.read.rows; ++row) {
      Vec* line = space.patch + row * layout.patch.down;
      std::fill_n(line, margin, Vec{});
      std::fill(line + margin + layout.read.columns * plan.group, line + layout.patch.down, Vec{});
    }
    const Axis& axis = plan.across.axis;
    const int64_t reach = (axis.output - 1) * axis.stride + axis.taps - axis.padding;
    layout.unread_columns = tile.columns.end - std::max(reach, tile.columns.begin);
    int64_t* pixel = space.pixels;
    layout.written.for_each_run([&](PixelRun run) {
      std::iota(pixel, pixel + run.count, run.first);
      pixel += run.count;
    });
    layout.turns = layout.read.rows + (totals ? layout.written.rows : 0);
    for (const Sweep& sweep : std::span(space.sweeps, layout.sweeps)) {
      layout.turns +=
          (epilogue ? sweep.convolve_turns() : 0) + (totals ? sweep.correlate_turns() : 0);
    }
    return layout;
  }

  void run_group(Workspace& space, const Layout& layout, Range channels, int64_t filter,
                 Share share) const {
    const std::span sweeps(space.sweeps, layout.sweeps);
    const int vectors = ceil_div(channels.size(), kLanes);
    const Pixels& pixels = layout.written;
    read_pixels(source, layout.read, channels, space.patch, layout.patch, space.lookahead);
    if (totals) {
      const Lattice tile{0, pixels.columns * plan.group, plan.group};
      read_pixels(*input, pixels, channels, space.tile, tile, space.lookahead);
      // These meet only the patch's zeros, but might not be finite.
      for (int64_t row = 1; layout.unread_columns > 0 && row <= pixels.rows; ++row) {
        Vec* end = space.tile + row * tile.down;
        std::fill(end - layout.unread_columns * plan.group, end, Vec{});
      }
      for (const Sweep& sweep : sweeps)
        correlate(sweep, vectors, space.patch, space.tile, space.sums + filter, space.lookahead);
    }
    if (!epilogue) return;
    for (const Sweep& sweep : sweeps)
      convolve(sweep, vectors, space.patch, space.filter + filter, space.tile, space.lookahead);
    epilogue->store({reinterpret_cast<const float*>(space.tile), plan.group * kLanes, space.pixels,
                     pixels.rows * pixels.columns, channels},
                    share);
  }
};

DepthwisePlan plan_for(const WindowShape& shape, bool backward, const Context& context) {
  const int64_t products = shape.out_pixels() * shape.in_channels * shape.taps();
  return {shape, backward, Machine::of(context), streaming_jobs(context, products / 8)};
}

// The plan's splits have rows in place of tiles.
void run_without_patches(const DepthwisePlan& plan, const ConvTask& task, Context& context) {
  const int64_t vectors = ceil_div(plan.groups(), plan.parts) * plan.group;
  const int64_t jobs = plan.splits * plan.parts;
  const PerWorker scratch(context, jobs, [&](Arena& arena) {
    return std::pair{arena.take<Vec>(vectors * plan.taps), arena.take<Vec>(vectors)};
  });
  run_jobs(context, jobs, [&](int64_t job, int worker) {
    const auto [filter, zeros] = scratch[worker];
    const Range rows =
        Range{0, plan.batch * plan.down.written()}.part(job / plan.parts, plan.splits);
    const Range channels =
        channels_of(plan, Range{0, plan.groups()}.part(job % plan.parts, plan.parts));
    pack_filter(plan, task.weights, channels, filter);
    run_directly(task, rows, channels, filter, plan.group, zeros);
  });
}

void store_weight_grad(const DepthwisePlan& plan, const Wide* totals, const Weights& grad,
                       Context& context) {
  const int64_t size = plan.groups() * plan.group * plan.taps;
  const int64_t jobs = streaming_jobs(context, plan.channels * plan.taps * (plan.splits + 4));
  run_jobs(context, jobs, [&](int64_t job, int) {
    const Range groups = Range{0, plan.groups()}.part(job, jobs);
    const Range channels = channels_of(plan, groups);
    for_each_filter(plan, grad, channels, [&](auto* first, int64_t index, int count) {
      for (int64_t tap = 0; tap < plan.taps; ++tap) {
        const Wide* share = totals + (groups.begin * plan.taps + tap) * plan.group + index;
        Wide total{};
        for (int64_t split = 0; split < plan.splits; ++split, share += size)
          total.low += share->low, total.high += share->high;
        scatter(first + tap_offset(plan, grad, tap), grad.out_stride, from_wide(total), count);
      }
    });
  });
}

}  // namespace

void run(const DepthwiseTask& task, Context& context) {
  const DepthwisePlan plan = plan_for(task.shape, false, context);
  if (can_run_directly(task, Machine::local())) return run_without_patches(plan, task, context);
  const auto finish_with = [&](const Epilogue& epilogue) {
    Depthwise{plan, {task.shape.dtype, task.input, task.relu}, task.weights, &epilogue}.run(
        context);
  };
  if (!task.moments) return finish_with(ActivationEpilogue(task));
  const MomentsEpilogue epilogue(context, plan.splits, task);
  finish_with(epilogue);
  epilogue.finish();
}

void run(const DepthwiseGradTask& task, Context& context) {
  if (!task.input_grad && !task.weight_grad) return;
  const DepthwisePlan plan = plan_for(task.shape, true, context);
  const int64_t size = plan.splits * plan.groups() * plan.group * plan.taps;
  Wide* totals = task.weight_grad ? context.allocate<Wide>(size) : nullptr;
  const GateEpilogue epilogue(context, plan.splits, task);
  const Operand gradient(task.shape.dtype, task.gradient);
  const Operand input(task.shape.dtype, task.input, task.relu);
  Depthwise{plan, gradient, task.weights, task.input_grad ? &epilogue : nullptr, &input, totals}
      .run(context);
  epilogue.finish();
  if (totals) store_weight_grad(plan, totals, task.weight_grad, context);
}

}  // namespace pykernels::cpu
