#include <numeric>

#include "cpu/costs.h"
#include "cpu/plan_cache.h"
#include "cpu/sliding.h"

namespace pykernels::cpu {
namespace {

constexpr double kListCost = 3;                     // of a pixel
constexpr double kBoxCost = 1500, kPassCost = 600;  // whatever their size
constexpr double kWriteCallCost = 300;              // of one column of a weight gradient
constexpr double kSliceCost = 30;                   // of fetching a part of a pixel
constexpr int64_t kMostOutputs = 512;               // of a box

// How many of a window's taps meet the input, on average.
double taps_inside(const Axis& axis) {
  int64_t total = 0;
  for (int64_t tap = 0; tap < axis.taps; ++tap) {
    const auto outputs_before = [&](int64_t edge) {
      const int64_t distance = std::max<int64_t>(edge + axis.padding - tap * axis.dilation, 0);
      return std::min(ceil_div(distance, axis.stride), axis.output);
    };
    total += outputs_before(axis.input) - outputs_before(0);
  }
  return 1.0 * total / axis.output;
}

// Those that a tile multiplies, if that share of the others is skipped.
double taps_met(const Axis& axis, double skipped) {
  return axis.taps - skipped * (axis.taps - taps_inside(axis));
}

// What a job does in all, if its boxes were alike.
struct Load {
  double boxes, outputs, positions;
};

class Search {
 public:
  Search(const ConvProblem& problem, Machine machine) : problem_(problem), machine_(machine) {}

  SlidingPlan output() {
    const SlidingFormat format = SlidingFormat::of(problem_, machine_);
    const int64_t phases = problem_.phases(), taps = problem_.shape.taps();
    const int64_t pitch = format.steps(format.slice) * format.words;
    const int64_t widest = l2_floats_ / 3 / (ceil_div(taps, phases) * pitch);
    // A group's sums start at a whole vector, unless one job has its neighbours too.
    const int64_t unit = std::min(kLanes / std::gcd<int64_t>(columns_, kLanes), groups_);
    for_each_block_size(round_up(groups_, unit), unit, widest, [&](SlidingPlan plan) {
      const int64_t columns = plan.job_groups * plan.job_columns;
      plan.pass_groups = format.slices() > 1 ? 1 : even_block(plan.job_groups, 128 / channels_, 1);
      const int64_t passes = ceil_div(plan.job_groups, plan.pass_groups) * format.slices();
      plan.chunk_rows = std::clamp<int64_t>(round_up(3072 / columns, kStripPixels), 16, 128);
      const auto fits = [&](const Boxes& boxes) {
        const double patch = boxes.positions() * density_ * plan.pass_groups * pitch;
        return boxes.outputs() <= kMostOutputs &&
               (2 * patch + boxes.outputs() * columns <= l2_floats_ / 3 || boxes.outputs() <= 24);
      };
      consider(plan, fits, [&](SlidingPlan& plan, Load load) {
        plan.packs_own = !problem_.packed && plan.splits == plan.cuts.boxes();
        // Tiles at a small box's borders mix windows of several kinds.
        const double tiles = load.outputs / kTileRows + load.boxes / 2;
        const double alike =
            load.outputs / load.boxes / kTileRows / ceil_div(boxes_.width.size, plan.cuts.columns);
        double products = 0;
        for (const Grid& grid : grids_) {
          products +=
              format.tile_cost(taps_met(grid.height, 0.9),
                               taps_met(grid.width, std::min(alike, 0.9)), plan.job_columns);
        }
        products *= tiles * plan.job_groups;
        const double filter = 1.0 * plan.job_groups * taps * format.steps(channels_) *
                              format.vectors(plan.job_columns);
        const double packing = problem_.packed ? 0
                                               : kReadFilterCost * plan.job_groups * taps *
                                                         channels_ * vectors(plan.job_columns) +
                                                     4 * filter;
        const double fetches = plan.packs_own                     ? 0
                               : filter * kLanes > l2_floats_ / 2 ? load.boxes
                                                                  : 1;
        // Jobs that share channels each fetch them again, and so does each box that a pixel is
        // under.
        const double refetch = plan.job_columns < columns_ ? kLastCacheCost : 0;
        const double staged =
            (kStageCost + refetch) * plan.job_groups * vectors(channels_) + kListCost;
        const double zeroed = 2 * plan.pass_groups * vectors(pitch);
        return products + kLastCacheCost * filter * fetches +
               phases * (load.positions * (density_ * staged + (1 - density_) * zeroed) +
                         load.outputs * kListCost + load.boxes * (kBoxCost + passes * kPassCost)) +
               (plan.packs_own || !packing ? packing : packing / plan.splits + kWakingCost) +
               (columns < problem_.columns() ? kSlicingCost * load.outputs * vectors(columns) : 0);
      });
    });
    return best_;
  }

  SlidingPlan weight_grad() {
    const Grid& grid = grids_[0];
    const int64_t deepest = std::max<int64_t>(1152 / grid.taps(), 16);
    const int64_t most_groups = channels_ > deepest ? 1 : 128 / std::max(channels_, columns_);
    for_each_halving(channels_, deepest, 16, [&](int64_t channels) {
      const int64_t window = grid.height.taps * vectors(grid.width.taps * channels);
      const int64_t widest = std::min<int64_t>(l2_floats_ / 3 / (window * kLanes), 256);
      const bool is_whole = channels == channels_ && columns_ <= widest;
      for_each_block_size(is_whole ? most_groups : 1, 1, widest, [&](SlidingPlan plan) {
        plan.job_channels = channels;
        const int64_t groups = plan.job_groups, columns = groups * plan.job_columns;
        const auto fits = [&](const Boxes& boxes) {
          const int64_t floats = boxes.positions() * groups * channels + boxes.outputs() * columns;
          return boxes.outputs() <= kMostOutputs &&
                 (floats <= l2_floats_ / 6 || boxes.outputs() <= 48);
        };
        consider(plan, fits, [&](SlidingPlan& plan, Load load) {
          const int64_t panels = ceil_div(window, kSlidingVectors);
          const int64_t row_tiles = ceil_div(plan.job_columns, kTileRows);
          const double rows = 1.0 * plan.job_columns / row_tiles, width = 1.0 * window / panels;
          const double loads = rows + width * (channels % kLanes ? 3 : 2) + 1;
          const double step = std::max({rows * width + 1, loads, plan.is_dot ? 13.0 : 9.0});
          const double skipped = std::min(1.0 * channels / (kSlidingVectors * kLanes), 0.9);
          const double inside = taps_met(grid.height, panels > 2 ? 0.8 : 0) *
                                taps_met(grid.width, plan.is_dot ? 0 : skipped) / grid.taps();
          const int64_t across = ceil_div(boxes_.width.size, plan.cuts.columns);
          const double steps = load.outputs * (plan.is_dot ? 0.5 + 0.25 / across : 1) * inside;
          // A 1x1 filter leaves too little to do while its pixels are fetched.
          const double staging = kStageCost * ((plan.is_dot ? 1.7 : 1) + (grid.taps() == 1));
          const double sums = columns * window;
          const bool is_sliced = groups * channels < problem_.channels();
          return groups * panels * row_tiles * (steps * step + load.boxes * (4 * step + 80)) +
                 load.positions *
                     (staging * groups * vectors(channels) + is_sliced * kSliceCost + kListCost) +
                 load.outputs * (2 * staging * vectors(columns) + kListCost) +
                 load.boxes * (kBoxCost + kPassCost) +
                 (kReadFilterCost * sums + kWriteCallCost * columns) / plan.splits +
                 sums * (plan.splits > 1 ? 2 * kReduceCost : 2);
        });
      });
    });
    return best_;
  }

 private:
  // Calls body(plan) for some counts of whole groups, and for some blocks of one group's columns.
  template <class Body>
  void for_each_block_size(int64_t most_groups, int64_t unit, int64_t widest, Body body) const {
    const bool is_dot = machine_.has_dot_for(problem_.shape.dtype);
    for_each_halving(groups_, most_groups, unit, [&](int64_t groups) {
      SlidingPlan plan{.is_dot = is_dot, .job_groups = groups, .job_channels = channels_};
      const auto with_columns = [&](int64_t columns) {
        plan.job_columns = columns;
        body(plan);
      };
      if (groups > 1 || unit > 1) return with_columns(columns_);
      for_each_halving(columns_, widest, kSlidingVectors * kLanes, with_columns);
      if (columns_ > kLanes) for_each_halving(columns_, widest, kLanes, with_columns);
    });
  }

  // Tries the splits that fill the threads, and for each some shapes of the largest box that fits.
  // cost_of(plan, load) completes the plan and gives one job's cost.
  template <class Fits, class CostOf>
  void consider(SlidingPlan plan, Fits fits, CostOf cost_of) {
    plan.splits = 1;
    const int64_t blocks = plan.jobs(problem_), threads = machine_.threads;
    const int64_t batch = grids_[0].batch, height = boxes_.height.size, width = boxes_.width.size;
    for (int64_t rows = 1;; rows = std::min(height, rows + (rows + 1) / 2)) {
      Boxes boxes = boxes_;
      boxes.cuts = {batch, rows, 1};
      const auto raise = [&](int64_t& parts, int64_t most) {
        int64_t low = 1;
        while (low < most) {
          parts = (low + most) / 2;
          fits(boxes) ? most = parts : low = parts + 1;
        }
        parts = most;
      };
      raise(boxes.cuts.columns, width);
      if (boxes.cuts.columns == 1) raise(boxes.cuts.images, batch);
      int64_t tried = 0;
      for (int64_t splits : {int64_t{1}, threads / blocks, threads / std::gcd(blocks, threads)}) {
        if (!(fits(boxes) || rows == height) || std::exchange(tried, splits) == splits || !splits)
          continue;
        plan.cuts = balanced(boxes.cuts, splits);
        plan.splits = std::min(splits, plan.cuts.boxes());
        const int64_t jobs = blocks * plan.splits;
        plan.cost =
            ceil_div(jobs, threads) * cost_of(plan, load_of(plan)) + (jobs > 1 ? kWakingCost : 0);
        if (plan.cost < best_.cost) best_ = plan;
      }
      // Once whole rows fit, lower boxes only serve to give each thread one.
      if (rows == height || (boxes.cuts.columns == 1 && rows >= 2 * threads)) return;
    }
  }

  // With a few more parts, if that gives each split as many boxes.
  Cuts balanced(Cuts cuts, int64_t splits) const {
    const auto round = [&](int64_t& parts, int64_t most) {
      parts = std::min(round_up(parts, splits / std::gcd(splits, cuts.boxes() / parts)), most);
    };
    if (cuts.boxes() >= 16 * splits) return cuts;
    round(cuts.images, grids_[0].batch);
    if (cuts.rows > 1) round(cuts.rows, boxes_.height.size);
    if (cuts.columns > 1 || cuts.rows == boxes_.height.size) round(cuts.columns, boxes_.width.size);
    return cuts;
  }

  Load load_of(const SlidingPlan& plan) const {
    Boxes boxes = boxes_;
    boxes.cuts = plan.cuts;
    const double count = ceil_div(plan.cuts.boxes(), plan.splits), most = boxes.outputs();
    const double outputs = (count - 1) * grids_[0].outputs() / plan.cuts.boxes() + most;
    return {count, outputs, outputs * boxes.positions() / most};
  }

  // The share of a patch that is not padding, where each lattice has its own.
  double density() const {
    const auto share = [](const Axis& axis, const Lattices& lattices) {
      const double inputs = 1.0 * axis.input / lattices.positions(lattices.size);
      return lattices.output_step > 1 ? std::clamp(inputs, 1.0 / 3, 1.0) : 1;
    };
    return share(grids_[0].height, boxes_.height) * share(grids_[0].width, boxes_.width);
  }

  std::vector<Grid> grids_of_phases() const {
    std::vector<Grid> grids;
    for (int64_t i = 0; i < problem_.phases(); ++i) grids.push_back(problem_.phase(i).grid);
    return grids;
  }

  const ConvProblem& problem_;
  const Machine machine_;
  const std::vector<Grid> grids_ = grids_of_phases();
  const Boxes boxes_{problem_.phase(0), {1, 1, 1}};  // the first phase has the most outputs
  const double density_ = density();
  const int64_t groups_ = problem_.shape.groups;
  const int64_t channels_ = problem_.group_channels(), columns_ = problem_.group_columns();
  const int64_t l2_floats_ = machine_.l2_bytes / sizeof(float);
  SlidingPlan best_;
};

bool is_packed_for_sliding(const ConvProblem& problem) {
  // Elsewhere it hardly ever wins, and the filters are large.
  return !problem.is_dense() || problem.shape.taps() > 9 || problem.columns() < 128 ||
         problem.channels() < 64;
}

SlidingPlan plan_sliding(const ConvProblem& problem, Machine machine) {
  if (problem.packed && !is_packed_for_sliding(problem)) return {};
  return Search(problem, machine).output();
}

SlidingPlan plan_sliding_weight_grad(const ConvProblem& problem, Machine machine) {
  SlidingPlan plan = Search(problem, machine).weight_grad();
  if (plan.cost < INFINITY) plan.splits = splits_for_short_sums(plan.splits, plan.cuts.boxes());
  return plan;
}

}  // namespace

std::optional<Sliding> Sliding::output(const ConvProblem& problem, Machine machine, double rival) {
  const SlidingPlan plan = remembered<plan_sliding>(problem, machine);
  // A near tie goes to the packed products, which hide more of a large tensor's fetching, unless
  // they are too shallow for that, or their packed windows are large and serve few columns.
  const bool is_shallow = problem.channels() < 2 * kLanes && problem.shape.width.stride == 1;
  const int64_t taps = problem.shape.taps();
  const bool is_slender = problem.channels() >= 3 * problem.columns() && taps > 1 &&
                          (taps > 9 || (problem.shape.width.stride > 1 && !problem.transposed));
  return plan.cost < (is_shallow || is_slender ? 1.1 : 0.9) * rival
             ? std::optional(Sliding{problem, plan})
             : std::nullopt;
}

// Without a stride, the input and the gradient can change roles, as in the direct algorithm.
std::optional<Sliding> Sliding::weight_grad(const WindowShape& shape, const Weights& result,
                                            Machine machine, double rival) {
  std::optional<Sliding> best;
  for (const bool swaps : {false, true}) {
    if (swaps && (shape.height.stride > 1 || shape.width.stride > 1)) break;
    const ConvProblem problem(shape, result, swaps);
    const SlidingPlan plan = remembered<plan_sliding_weight_grad>(problem, machine);
    if (plan.cost < (best ? best->plan.cost : rival)) best = {problem, plan};
  }
  return best;
}

std::string Sliding::name() const { return plan.is_dot ? "sliding bf16" : "sliding"; }

SlidingFilter packed_for_sliding(const ConvProblem& problem, Machine machine) {
  return {SlidingFormat::of(problem, machine), problem.shape.taps(),
          is_packed_for_sliding(problem) ? problem.shape.groups : 0, problem.group_columns()};
}

}  // namespace pykernels::cpu
