// Sliding convolution: no window is packed. A box's input is staged once, and register tiles
// broadcast from that patch, or from the tensor itself for a 1x1 filter with no prologue.
//
// A register tile is kTileRows outputs whose windows meet the padding alike, and skips the taps
// that lie in it. A job owns a range of boxes, and some groups or some columns of one. It goes over
// each box in passes: one for each slice of the channels, or for a few small groups together.
#include "cpu/sliding.h"

#include <tuple>

#include "cpu/lanes.h"
#include "cpu/product_math.h"

namespace pykernels::cpu {
namespace {

constexpr int64_t kLongestTurn = 32;  // steps between prefetches

// What the tiles of one group, one slice and one panel of columns share. Offsets are in bytes.
struct Sweep {
  const char* input;
  const int64_t* positions;
  const TapRectangle* taps;
  int64_t tiles;
  int64_t pixel_pitch, row_pitch;
  int64_t tap_bytes, tap_floats, tap_columns;  // a tap has so many floats of the filter
  int64_t turn_lines;                          // to prefetch
  const float* filter;
  int64_t vector_pitch;
  float* sums;
  int64_t sums_pitch;
  bool accumulate;
};

template <int kWords, bool kDot, int kVectors>
struct OutputTile {
  static constexpr int kStepBytes = kWords * sizeof(float), kColumns = kLanes / kWords;

  Vec sums[kTileRows][kVectors];
  const char* windows[kTileRows];

  PYKERNELS_INLINE void start(const char* input, const int64_t* positions, int64_t pitch) {
    unroll<kTileRows>([&](auto i) PYKERNELS_LAMBDA {
      windows[i] = opaque(input + positions[i] * pitch);
      unroll<kVectors>([&](auto j) PYKERNELS_LAMBDA { sums[i][j] = Vec{}; });
    });
  }

  PYKERNELS_INLINE void step(int64_t offset, const float* filter, int64_t pitch) {
    Vec weights[kVectors];
    unroll<kVectors>([&](auto j) PYKERNELS_LAMBDA { weights[j] = load(filter + j * pitch); });
    unroll<kTileRows>([&](auto i) PYKERNELS_LAMBDA {
      const Vec words = repeat_words<kWords>(windows[i] + offset);
      unroll<kVectors>([&](auto j)
                           PYKERNELS_LAMBDA { add_products<kDot>(sums[i][j], words, weights[j]); });
    });
  }

  // Each column's words added up, for kCount rows side by side.
  template <int kCount, int kRow, int kVector>
  PYKERNELS_INLINE Vec totals() const {
    if constexpr (kCount == 1) {
      return sums[kRow][kVector];
    } else {
      const Vec a = totals<kCount / 2, kRow, kVector>();
      const Vec b = totals<kCount / 2, kRow + kCount / 2, kVector>();
      return shuffle<[](int i) { return 2 * i; }>(a, b) +
             shuffle<[](int i) { return 2 * i + 1; }>(a, b);
    }
  }

  template <bool kAdds, int kRow = 0, int kVector = 0>
  PYKERNELS_INLINE void finish(float* out, int64_t pitch) const {
    store_pieces<kColumns, kAdds>(out + kVector * kColumns, pitch, totals<kWords, kRow, kVector>());
    if constexpr (kVector + 1 < kVectors) {
      finish<kAdds, kRow, kVector + 1>(out, pitch);
    } else if constexpr (kRow + kWords < kTileRows) {
      finish<kAdds, kRow + kWords, 0>(opaque(out + kWords * pitch), pitch);
    }
  }
};

// The sweep is read again for each tile, which leaves the registers to the windows.
template <int kWords, bool kDot, int kVectors>
__attribute__((noinline)) void sweep_tiles(const Sweep* sweep, Lookahead& lookahead) {
  for (int64_t index = 0; index < sweep->tiles; ++index, sweep = opaque(sweep)) {
    const auto [rows, columns] = sweep->taps[index];
    const int64_t run = columns.size() * sweep->tap_bytes;
    int64_t first = rows.begin * sweep->row_pitch + columns.begin * sweep->tap_bytes;
    const int64_t last = first + (run > 0 ? rows.size() * sweep->row_pitch : 0);
    const float* row_filter =
        sweep->filter + (rows.begin * sweep->tap_columns + columns.begin) * sweep->tap_floats;
    lookahead.fetch(sweep->turn_lines);
    OutputTile<kWords, kDot, kVectors> tile;
    tile.start(sweep->input, sweep->positions + index * kTileRows, sweep->pixel_pitch);
    for (; first < last; first += sweep->row_pitch, sweep = opaque(sweep)) {
      const float* filter = row_filter;
      for (int64_t offset = first;; lookahead.fetch(sweep->turn_lines)) {
        const int64_t end = std::min(first + run, offset + kLongestTurn * tile.kStepBytes);
        const int64_t pitch = sweep->vector_pitch;
        do {
          tile.step(offset, filter, pitch);
          filter = opaque(filter + kLanes);
        } while ((offset += tile.kStepBytes) < end);
        if (end == first + run) break;
      }
      row_filter += sweep->tap_columns * sweep->tap_floats;
    }
    const int64_t pitch = sweep->sums_pitch;
    float* out = sweep->sums + index * kTileRows * pitch;
    sweep->accumulate ? tile.template finish<true>(out, pitch)
                      : tile.template finish<false>(out, pitch);
  }
}

struct CutPhase {
  Boxes boxes;
  SlidingFilter filter;  // without a place if each job packs its own
};

struct OutputJob {
  struct Scratch {
    Lookahead lookahead;
    Box box, next;
    PixelList inputs, outputs;
    TapRectangle* taps;
    float *patch, *sums, *filter, *read;
  };

  // Some groups' channels of one slice.
  struct Pass {
    Range groups;
    int64_t slice;
  };

  const SlidingConvolution& work;
  const std::span<const CutPhase> phases;
  const SlidingJob job;
  Scratch scratch;

  const SlidingPlan& plan = work.plan;
  const SlidingFormat format = phases[0].filter.format;
  const int64_t passes = ceil_div(job.groups.size(), plan.pass_groups) * format.slices();
  const Range columns = job.all_columns(format.columns);
  const int64_t sums_pitch = padded_pitch(columns.size() + (job.groups.size() > 1 ? kLanes : 0));
  bool opens = true;
  int64_t padded_for = 0;  // the pitch at which the patch holds this box's padding

  void run() {
    const int64_t count = phases.size(), end = job.boxes.end * count;
    int64_t item = job.boxes.begin * count;
    scratch.next.set(phases[0].boxes, job.boxes.begin);
    for (; item < end; ++item) {
      std::swap(scratch.box, scratch.next);
      const bool has_next = item + 1 < end;
      if (has_next) scratch.next.set(phases[(item + 1) % count].boxes, (item + 1) / count);
      if (scratch.box.outputs() == 0) continue;
      list_outputs(phases[item % count].boxes);
      scratch.box.list_inputs(scratch.inputs);
      padded_for = 0;
      for (int64_t index = 0; index < passes; ++index) {
        foresee(index, has_next);
        run_pass(phases[item % count], pass(index), index + 1 == passes);
      }
    }
  }

  Pass pass(int64_t index) const {
    return {job.groups.block(index / format.slices(), plan.pass_groups), index % format.slices()};
  }

  Range channels_of(Pass pass) const {
    const Range slice = format.slice_range(pass.slice);
    return {pass.groups.begin * format.channels + slice.begin,
            (pass.groups.end - 1) * format.channels + slice.end};
  }

  void list_outputs(const Boxes& boxes) {
    PixelList list = scratch.outputs;
    int64_t listed = list.count = 0;
    scratch.box.for_each_output_run(
        [&](PixelRun run, int64_t at) PYKERNELS_LAMBDA { list.add(run, at, boxes.width.advance); },
        [&](TapRectangle taps) PYKERNELS_LAMBDA {
          if (listed % kTileRows) scratch.taps[listed / kTileRows].include(taps);
          std::fill(scratch.taps + ceil_div(listed, kTileRows),
                    scratch.taps + ceil_div(list.count, kTileRows), taps);
          listed = list.count;
        });
    scratch.outputs = list;
  }

  void foresee(int64_t index, bool has_next) {
    Lookahead& lookahead = scratch.lookahead;
    lookahead.clear();
    if (index + 1 < passes) {
      scratch.box.foresee_inputs(lookahead, work.input, channels_of(pass(index + 1)));
    } else if (has_next) {
      scratch.next.foresee_inputs(lookahead, work.input, channels_of(pass(0)));
      scratch.next.for_each_long_output_run(
          [&](PixelRun run) { work.epilogue.foresee(lookahead, run, columns); });
    }
  }

  void run_pass(const CutPhase& phase, Pass pass, bool is_last) {
    const Range slice = format.slice_range(pass.slice);
    const int64_t count = scratch.outputs.count, tiles = ceil_div(count, kTileRows);
    Sweep sweep{.tap_bytes = format.steps(slice.size()) * format.words * int64_t{sizeof(float)},
                .tap_floats = format.steps(slice.size()) * kLanes,
                .tap_columns = phase.boxes.width.taps,
                .vector_pitch = phase.filter.vector_pitch(),
                .sums_pitch = sums_pitch,
                .accumulate = pass.slice > 0};
    const auto [input, group_pitch, positions] = load(phase, pass, sweep);
    std::fill(positions + count, positions + tiles * kTileRows, positions[count - 1]);
    const auto [filter, filter_pitch] = filter_of(phase, pass);
    const int64_t vectors = format.vectors(job.columns.size());
    const int64_t panels = ceil_div(vectors, kSlidingVectors);
    const int64_t row_steps = sweep.tap_columns * format.steps(slice.size());
    const int64_t turns = 1 + phase.boxes.height.taps * ((row_steps - 1) / kLongestTurn);
    sweep.turn_lines =
        ceil_div(scratch.lookahead.lines(), turns * tiles * panels * pass.groups.size());

    // In one pass, a few tiles' sums go through the epilogue while they are still in L1.
    const int64_t chunk = passes > 1 ? tiles : plan.chunk_rows / kTileRows;
    for_each_block({0, tiles}, chunk, [&](Range own) {
      sweep.positions = positions + own.begin * kTileRows;
      sweep.taps = scratch.taps + own.begin;
      sweep.tiles = own.size();
      for (int64_t group = 0; group < pass.groups.size(); ++group) {
        sweep.input = input + group * group_pitch;
        sweep.filter = filter + group * filter_pitch;
        sweep.sums = scratch.sums + (pass.groups.begin + group - job.groups.begin) * format.columns;
        sweep_panels(sweep, vectors);
      }
      if (!is_last) return;
      const int64_t first = own.begin * kTileRows;
      work.epilogue.store({scratch.sums, sums_pitch, scratch.outputs.pixels + first,
                           std::min(count, own.end * kTileRows) - first, columns},
                          {job.split, std::exchange(opens, false)});
    });
  }

  // A group's last vector may spill into the sums of the next, which are then yet to be written.
  void sweep_panels(Sweep sweep, int64_t vectors) {
    with_words(format, [&](auto words, auto is_dot) PYKERNELS_LAMBDA {
      for (int64_t count; vectors > 0; vectors -= count) {
        count = vectors == kSlidingVectors + 1 ? 2 : std::min<int64_t>(vectors, kSlidingVectors);
        with_count<1, kSlidingVectors>(count, [&](auto width) PYKERNELS_LAMBDA {
          sweep_tiles<words(), is_dot(), width()>(&sweep, scratch.lookahead);
        });
        sweep.filter += count * sweep.vector_pitch;
        sweep.sums += count * (kLanes / words());
      }
    });
  }

  // Gives the first group's input, the bytes to the next one's, and the outputs' positions in it.
  std::tuple<const char*, int64_t, int64_t*> load(const CutPhase& phase, Pass pass, Sweep& sweep) {
    const Box& box = scratch.box;
    const Range channels = channels_of(pass).block(0, format.slice_range(pass.slice).size());
    const DType dtype = format.is_dot ? DType::kBFloat16 : DType::kFloat32;
    const int64_t size = size_of(dtype);
    const Tensor tensor = work.input.unchanged(dtype);
    if (tensor && phase.filter.taps == 1 && !box.is_padded() &&
        channels.size() * size == sweep.tap_bytes) {
      sweep.pixel_pitch = tensor.stride * size;
      sweep.row_pitch = sweep.tap_bytes;
      return {static_cast<const char*>(tensor.data) + channels.begin * size, format.channels * size,
              scratch.inputs.pixels};
    }
    const int64_t pitch = sweep.tap_bytes / sizeof(float);
    const Patch patch{scratch.patch, pitch, part_pitch(box.positions() * pitch), format.is_dot};
    // Passes of one pitch leave each other's padding alone.
    if (box.is_padded() && std::exchange(padded_for, pitch) != pitch) {
      std::fill_n(patch.data, plan.pass_groups * patch.part_pitch, 0.f);
    }
    stage(work.input, scratch.inputs, channels, pass.groups.size(), patch);
    sweep.pixel_pitch = sweep.tap_bytes;
    sweep.row_pitch = box.row_pitch() * sweep.tap_bytes;
    return {reinterpret_cast<const char*>(patch.data), patch.part_pitch * sizeof(float),
            scratch.outputs.positions};
  }

  // Gives the first group's, and the floats to the next one's.
  std::pair<const float*, int64_t> filter_of(const CutPhase& phase, Pass pass) const {
    const SlidingFilter& filter = phase.filter;
    if (!plan.packs_own) {
      return {filter.at(pass.groups.begin, pass.slice, job.columns.begin),
              format.slices() * filter.slice_pitch()};
    }
    for (int64_t group = 0; group < pass.groups.size() && filter.taps > 0; ++group) {
      filter.fill(group_of(phase.boxes.phase.filter, work.problem, pass.groups.begin + group),
                  {format.slice_range(pass.slice), job.columns},
                  scratch.filter + group * filter.slice_pitch(), scratch.read);
    }
    return {scratch.filter, filter.slice_pitch()};
  }
};

}  // namespace

void run_sliding(const SlidingConvolution& work, Context& context) {
  const ConvProblem& problem = work.problem;
  const SlidingPlan& plan = work.plan;
  const SlidingFormat format = SlidingFormat::of(problem, Machine::of(context));
  const bool packs_own = plan.packs_own;
  std::vector<CutPhase> phases;
  int64_t size = 0, rows = 0, columns = 0, outputs = 0, positions = 0;
  SlidingFilter largest{format, 0, 1, plan.job_columns};
  for (int64_t i = 0; i < problem.phases(); ++i) {
    const Boxes boxes{problem.phase(i), plan.cuts};
    phases.push_back({boxes,
                      {format, boxes.phase.grid.taps(), problem.shape.groups,
                       packs_own ? plan.job_columns : format.columns}});
    size += phases[i].filter.size();
    largest.taps = std::max(largest.taps, phases[i].filter.taps);
    rows = std::max(rows, boxes.rows());
    columns = std::max(columns, boxes.columns());
    outputs = std::max(outputs, round_up(boxes.outputs(), kTileRows));
    positions = std::max(positions, boxes.positions());
  }
  if (work.packed) {
    phases[0].filter.data = const_cast<float*>(work.packed);
  } else if (!packs_own) {
    float* place = common_scratch(context, Common::kFilter, size);
    for (CutPhase& phase : phases) {
      phase.filter.data = std::exchange(place, place + phase.filter.size());
      phase.filter.pack(phase.boxes.phase.filter, problem, context);
    }
  }

  const int64_t jobs = plan.jobs(problem);
  const int64_t patch = part_pitch(positions * format.steps(format.slice) * format.words);
  const PerWorker scratch(context, jobs, [&](Arena& arena) {
    return OutputJob::Scratch{
        Lookahead(arena),
        Box(arena, rows, columns),
        Box(arena, rows, columns),
        PixelList(arena, positions + kTileRows),
        PixelList(arena, outputs),
        arena.take<TapRectangle>(outputs / kTileRows),
        arena.take<float>(plan.pass_groups * patch),
        arena.take<float>(outputs * widest_pitch(plan.job_groups * plan.job_columns + kLanes)),
        arena.take<float>(packs_own ? plan.pass_groups * largest.slice_pitch() : 0),
        arena.take<float>(packs_own ? largest.scratch_size() : 0)};
  });
  run_jobs(context, jobs, [&](int64_t index, int worker) {
    OutputJob{work, phases, plan.job(problem, index), scratch[worker]}.run();
  });
}

}  // namespace pykernels::cpu
