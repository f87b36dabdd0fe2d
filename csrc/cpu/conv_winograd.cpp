// Convolution by one of Winograd's schemes, with a product for each of its terms.
//
// Output:          [tiles x channels] x [channels x columns]. A job owns a range of tiles and of
//                  columns.
// Weight gradient: [channels x tiles] x [tiles x columns]. A job owns a block of the filter and a
//                  range of the tiles that are summed over.
#include "cpu/conv.h"
#include "cpu/winograd_taps.h"
#include "cpu/winograd_tiles.h"
#include "cpu/winograd_transforms.h"

namespace pykernels::cpu {
namespace {

// An array of the same size for each point.
struct PerPoint {
  int64_t pitch;
  float* data;

  PerPoint(Arena& arena, int points, int64_t size)
      : pitch(point_spacing(size)), data(arena.take<float>(points * pitch)) {}

  float* operator[](int point) const { return data + point * pitch; }

  PerPoint from(int point) const {
    PerPoint rest = *this;
    rest.data += point * pitch;
    return rest;
  }

  // At this offset of every array.
  PYKERNELS_INLINE auto reader(int side, int64_t offset) const {
    return Square<const float>{data + offset, side * pitch, pitch}.reader();
  }
};

// Integers that are used at once and only once can all take the same place, which stays in cache.
Factor with_twin(Factor factor, float* place) {
  if (place) factor.twin = place;
  return factor;
}

struct OutputJob {
  struct Scratch {
    Lookahead lookahead;
    TileBlock::Entry* entries;
    PerPoint inputs, sums;
    float *outputs, *filter, *taps;
    float *inputs_twin, *filter_twin;  // null, or for all points in turn
  };

  const Convolution& work;
  const PackedFilter& filter;  // all of it, or one without a place if the job packs its own
  const Job job;
  Scratch scratch;

  const ConvPlan& plan = work.plan;
  const Format format = plan.algorithm.format;
  const Scheme& scheme = *plan.algorithm.scheme;
  const Tiles tiles{work.problem, scheme};
  const Range own = Range{0, tiles.count()}.part(job.split, plan.splits);
  const Range channels = job.block.channels, columns = job.block.columns;
  const int64_t column_blocks = ceil_div(columns.size(), plan.column_block);
  const int64_t sums_pitch = padded_pitch(plan.column_block);
  const Factor layout = Factor::rows(format, plan.row_block, channels.size());

  void run() {
    for_each_block(own, plan.row_block, [&](Range range) {
      const TileBlock block(tiles, range, scratch.entries);
      const Factor inputs = inputs_at(0);
      for (int64_t slice = 0; slice < inputs.slices(); ++slice) {
        block.transform_input(work.input, inputs.slice_range(slice), inputs.slice(slice),
                              scratch.inputs.pitch);
      }
      for (int64_t index = 0; index < column_blocks; ++index) {
        !plan.is_one_block ? multiply_by_shared(block, range, index)
        : work.packed      ? multiply_by_taps(block, range, index)
                           : multiply_by_own(block, index);
        with_scheme(scheme, [&]<class W>(W) {
          store<W::output>(block, columns.block(index, plan.column_block),
                           range.begin == own.begin);
        });
      }
    });
  }

  Factor inputs_at(int point) const {
    return with_twin(layout.at(scratch.inputs[point]), scratch.inputs_twin);
  }

  // The term's product, less its right factor.
  Product product_of(const TileBlock& block, const Scheme::Term& term) const {
    Range slots = block.slots_with(term);
    if (slots.size() > 0) slots.begin -= slots.begin % kTileRows;
    return {.a = inputs_at(term.input).part(slots),
            .b = layout,
            .c = scratch.sums[term.sum] + slots.begin * sums_pitch,
            .c_pitch = sums_pitch,
            .accumulate = !term.opens_sum,
            .in_short_runs = scheme.size > 2 && work.problem.shape.dtype == DType::kFloat32};
  }

  void foresee_outputs(Range range, Range part) {
    tiles.for_each_output_run(
        range, [&](PixelRun run) { work.epilogue.foresee(scratch.lookahead, run, part); });
  }

  // This block's outputs, and a share of the next one's inputs.
  void foresee_block(Range range, int64_t index, int64_t turns) {
    Lookahead& lookahead = scratch.lookahead;
    lookahead.clear();
    foresee_outputs(range, columns.block(index, plan.column_block));
    tiles.for_each_input_run(own.after(range).part(index, column_blocks),
                             [&](PixelRun run) { work.input.foresee(lookahead, run, channels); });
    lookahead.spread_over(turns);
  }

  void multiply_by_taps(const TileBlock& block, Range range, int64_t index) {
    const PackedTaps taps(work.problem);
    foresee_block(range, index, taps.turns(block));
    taps.multiply(work.packed, columns.block(index, plan.column_block).begin, block,
                  {inputs_at(0), scratch.sums.data, scratch.inputs.pitch, scratch.sums.pitch},
                  scratch.lookahead);
  }

  void multiply_by_shared(const TileBlock& block, Range range, int64_t index) {
    const Range part = columns.block(index, plan.column_block);
    const Range next = part.end < columns.end ? columns.after(part) : columns;
    Lookahead& lookahead = scratch.lookahead;
    foresee_block(
        range, index,
        scheme.terms().size() * turns_of(format, range.size(), part.size(), channels.size()));
    for (const Scheme::Term& term : scheme.terms()) {
      Product product = product_of(block, term);
      if (index == 0 && term.opens_input) pack_in_place(product.a);
      product.b = filter[term.filter].part(part);
      const bool is_last = &term == &scheme.terms().back();
      if (plan.filter_is_far && (term.opens_filter || is_last || (&term + 1)->opens_filter)) {
        product.next_b = (is_last ? filter[0].part(next) : filter[(&term + 1)->filter].part(part))
                             .as_multiplied()
                             .data;
      }
      multiply(product, lookahead);
    }
  }

  void multiply_by_own(const TileBlock& block, int64_t index) {
    const Range part = columns.block(index, plan.column_block);
    const Factor whole = filter[0];
    const Filter taps = work.problem.filter();
    for (int64_t slice = 0; slice < whole.slices(); ++slice) {
      const Range depth = whole.slice_range(slice);
      const PackedFilter packed =
          PackedFilter(plan.algorithm, taps.taps(), depth.size(), part.size()).at(scratch.filter);
      packed.fill(taps, {depth, part}, scratch.taps);

      Lookahead& lookahead = scratch.lookahead;
      const bool is_last = depth.end == channels.end;
      lookahead.clear();
      if (is_last) foresee_outputs(own, part);
      foresee(lookahead, taps,
              {whole.slice_range(is_last ? 0 : slice + 1), is_last ? columns.after(part) : part});
      lookahead.spread_over(scheme.terms().size() *
                            turns_of(format, own.size(), part.size(), depth.size()));
      for (const Scheme::Term& term : scheme.terms()) {
        Product product = product_of(block, term);
        product.a = product.a.slice(slice);
        product.b = with_twin(packed[term.filter], scratch.filter_twin);
        product.accumulate |= slice > 0;
        if (index == 0 && term.opens_input) pack_in_place(product.a);
        if (term.opens_filter) pack_in_place(product.b);
        multiply(product, lookahead);
      }
    }
  }

  // The sums at a point that a tile skips are stale, and reach only outputs that it drops.
  template <auto kTransform>
  void store(const TileBlock& block, Range part, bool opens) const {
    constexpr int kSide = kGives<kTransform>;
    const int64_t pitch = sums_pitch;
    const PerPoint sums = scratch.sums;
    int64_t pixels[kOutputBatch + kSide * kSide], count = 0;
    for (const TileBlock::Entry& tile : block.entries()) {
      const Range ys = tiles.height.pixels(tile.rows), xs = tiles.width.pixels(tile.columns);
      // Results are written in order, so later ones overwrite those that are outside the tile.
      float* out = scratch.outputs + count * pitch;
      const int64_t first = tile.slot * pitch, row_pitch = xs.size() * pitch;
      const int64_t top = tiles.height.dropped(tile.rows), left = tiles.width.dropped(tile.columns);
      for (int64_t offset = 0; offset < part.size(); offset += kLanes) {
        const auto reader = sums.reader(kTakes<kTransform>, first + offset);
        if constexpr (kSide == kSpread.size * kSpread.spread) {
          transform_square<kTransform>(reader, [&](int row, int column, Vec v) PYKERNELS_LAMBDA {
            cpu::store(out + offset + std::max<int64_t>(row - top, 0) * row_pitch +
                           std::max<int64_t>(column - left, 0) * pitch,
                       v);
          });
        } else {
          transform_square<kTransform>(reader,
                                       Square<float>{out + offset, row_pitch, pitch}.writer());
        }
      }
      const int64_t down = tiles.height.axis.dilation, across = tiles.width.axis.dilation;
      for (int64_t row = 0; row < ys.size(); ++row) {
        const int64_t start = tiles.pixel(tile.image, ys.begin + row * down, xs.begin);
        for (int64_t i = 0; i < xs.size(); ++i) pixels[count++] = start + i * across;
      }
      if (count < kOutputBatch && &tile != &block.entries().back()) continue;
      work.epilogue.store({scratch.outputs, pitch, pixels, std::exchange(count, 0), part},
                          {job.split, std::exchange(opens, false)});
    }
  }

  static constexpr int kOutputBatch = 12;  // pixels that are worth a call of the epilogue
};

struct WeightJob {
  struct Scratch {
    Lookahead lookahead;
    TileBlock::Entry* entries;
    PerPoint inputs, gradients, sums;
    float* inputs_twin;  // null, or for all points in turn
  };

  const Correlation& work;
  const int64_t index;
  const int worker;
  Scratch scratch;

  const ConvPlan& plan = work.plan;
  const Format format = plan.algorithm.format;
  const Job job = plan.job(work.problem, index);
  const Scheme& scheme = *plan.algorithm.scheme;
  const Tiles tiles{work.problem, scheme};
  const Range own = Range{0, tiles.count()}.part(job.split, plan.splits);
  const Range channels = job.block.channels, columns = job.block.columns;
  const int64_t column_blocks = ceil_div(columns.size(), plan.column_block);
  const int64_t sums_pitch = padded_pitch(plan.column_block);

  void run() {
    for_each_block(own, plan.row_block, [&](Range range) {
      const TileBlock block(tiles, range, scratch.entries);
      const Factor layout = Factor::columns(format, 0, range.size());
      block.transform_input(work.input, channels, layout.at(scratch.inputs.data),
                            scratch.inputs.pitch);
      for (int64_t i = 0; i < column_blocks; ++i) {
        const Range part = columns.block(i, plan.column_block);
        block.transform_gradient(work.gradient, part, layout.at(scratch.gradients.data),
                                 scratch.gradients.pitch);
        foresee(range, i);
        for_each_block({0, channels.size()}, plan.channel_block, [&](Range few) {
          multiply_points(block, few, part.size(), i == 0);
          with_forward_scheme(scheme, [&]<class W>(W) {
            add_taps<W::filter_grad>(few, part.size(), work.result.matrix(index, worker, i),
                                     range.begin > own.begin);
          });
        });
        if (range.end == own.end) work.result.done(index, worker, i);
      }
    });
  }

  void multiply_points(const TileBlock& block, Range few, int64_t width, bool packs_inputs) {
    const int64_t depth = block.entries().size();
    const Factor all_inputs = Factor::columns(format, channels.size(), depth),
                 all_gradients = Factor::columns(format, width, depth);
    for (const Scheme::Term& term : scheme.terms()) {
      // The header of a factor that starts at a later slot takes the place of those before it.
      const Range slots = block.slots_with(term);
      const auto from_slots = [&](Factor factor) {
        factor.data += slots.begin * kLanes, factor.depth = slots.size();
        return factor;
      };
      const Factor inputs = with_twin(
          from_slots(all_inputs.at(scratch.inputs[term.input]).part(few)), scratch.inputs_twin);
      const Factor gradients = from_slots(all_gradients.at(scratch.gradients[term.sum]));
      if (packs_inputs) pack_in_place(inputs);
      if (few.begin == 0 && term.opens_sum) pack_in_place(gradients);
      multiply({inputs, gradients, scratch.sums[term.filter], sums_pitch, !term.opens_filter},
               scratch.lookahead);
    }
  }

  template <auto kTransform>
  void add_taps(Range few, int64_t width, float* matrix, bool adds) const {
    const int64_t pitch = sums_pitch, tap_pitch = channels.size() * pitch;
    const PerPoint sums = scratch.sums;
    for (int64_t row = 0; row < few.size(); ++row) {
      float* out = matrix + (few.begin + row) * pitch;
      for (int64_t offset = 0; offset < width; offset += kLanes) {
        transform_square<kTransform>(
            sums.reader(kTakes<kTransform>, row * pitch + offset),
            Square<float>{out + offset, kGives<kTransform> * tap_pitch, tap_pitch}.writer(adds));
      }
    }
  }

  void foresee(Range range, int64_t i) {
    Lookahead& lookahead = scratch.lookahead;
    const Range next = own.after(range);
    const bool is_last = i + 1 == column_blocks;
    const Range next_columns = columns.block(is_last ? 0 : i + 1, plan.column_block);
    lookahead.clear();
    tiles.for_each_input_run(next.part(i, column_blocks),
                             [&](PixelRun run) { work.input.foresee(lookahead, run, channels); });
    tiles.for_each_output_run(is_last ? next : range, [&](PixelRun run) {
      work.gradient.foresee(lookahead, run, next_columns);
    });
    lookahead.spread_over(scheme.terms().size() *
                          turns_of(format, channels.size(), plan.column_block, range.size()));
  }
};

}  // namespace

void run_winograd(const Convolution& work, Context& context) {
  const ConvProblem& problem = work.problem;
  const ConvPlan& plan = work.plan;
  const int64_t jobs = plan.jobs(problem), channels = problem.channels(), rows = plan.row_block;
  const Scheme& scheme = *plan.algorithm.scheme;
  const int64_t taps = problem.shape.taps();
  PackedFilter filter =
      PackedFilter(plan.algorithm, taps, channels, problem.columns()).at(work.packed);
  if (!work.packed && !plan.is_one_block) {
    filter = filter.at(common_scratch(context, Common::kFilter, filter.size()));
    filter.pack(problem.filter(), context);
  }

  const int64_t pitch = padded_pitch(plan.column_block);
  const PackedFilter own(plan.algorithm, taps, filter[0].slice_depth, plan.column_block);
  const Factor inputs = Factor::rows(plan.algorithm.format, rows, channels);
  const bool is_once = plan.column_block >= plan.job_columns && scheme.spread == 1;
  const int64_t inputs_size = is_once ? inputs.values_size() : inputs.size();
  const int64_t sums_size = round_up(rows, 2) * pitch;
  const bool packs_own = plan.is_one_block && !work.packed;
  const bool reuses = is_once && scheme.stride == 1 &&
                      (!plan.is_one_block || (packs_own && filter[0].slices() == 1));
  const PerWorker scratch(context, jobs, [&](Arena& arena) {
    // If inputs are multiplied only once, each point's sums take the place of the point before it.
    const PerPoint sums(arena, scheme.sums + reuses,
                        reuses ? std::max(inputs_size, sums_size) : sums_size);
    return OutputJob::Scratch{
        Lookahead(arena),
        arena.take<TileBlock::Entry>(rows),
        reuses ? sums.from(1) : PerPoint(arena, scheme.inputs, inputs_size),
        sums,
        arena.take<float>((OutputJob::kOutputBatch + scheme.sums) * pitch),
        arena.take<float>(packs_own ? own.size() : 0),
        arena.take<float>(packs_own ? own.scratch_size(plan.column_block) : 0),
        is_once ? arena.take<float>(inputs.twin_size()) : nullptr,
        arena.take<float>(own[0].twin_size())};
  });
  run_jobs(context, jobs, [&](int64_t index, int worker) {
    OutputJob{work, filter, plan.job(problem, index), scratch[worker]}.run();
  });
}

void run_winograd(const Correlation& work, Context& context) {
  const ConvPlan& plan = work.plan;
  const int64_t jobs = plan.jobs(work.problem);
  const Scheme& scheme = *plan.algorithm.scheme;
  const auto size = [&](int64_t count) {
    return Factor::columns(plan.algorithm.format, count, plan.row_block).size();
  };
  const PerWorker scratch(context, jobs, [&](Arena& arena) {
    return WeightJob::Scratch{
        Lookahead(arena),
        arena.take<TileBlock::Entry>(plan.row_block),
        PerPoint(arena, scheme.inputs, size(plan.job_channels)),
        PerPoint(arena, scheme.sums, size(plan.column_block)),
        PerPoint(arena, scheme.filters, plan.channel_block * padded_pitch(plan.column_block)),
        plan.column_block >= plan.job_columns ? arena.take<float>(size(plan.channel_block))
                                              : nullptr};
  });
  run_jobs(context, jobs, [&](int64_t index, int worker) {
    WeightJob{work, index, worker, scratch[worker]}.run();
  });
}

}  // namespace pykernels::cpu
