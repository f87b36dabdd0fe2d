#include "cpu/conv_plan.h"

#include <cmath>
#include <numeric>

#include "cpu/costs.h"
#include "cpu/winograd_taps.h"
#include "cpu/winograd_tiles.h"

namespace pykernels::cpu {
namespace {

constexpr double kRowCost = 8;               // of a direct product, however short
constexpr int64_t kMostBlockPoints = 10000;  // bounds a Winograd job's scratch memory

double pack_cost(Format format) { return format.has_pairs() ? 9 : 4; }

// Tiles of few rows or of narrow panels wait for loads and for each other.
double multiply_cost(Format format, double rows, double depth, int64_t columns) {
  const bool pairs = format.has_pairs() && columns > kLanes;
  const double rate = (pairs ? 0.72 : 1.0) / format.values_per_step();
  const double width = columns <= kLanes ? 1.3 : vectors(columns);
  return (std::max(rows, 4.0) + 0.5) * (depth * rate + (pairs ? 10 : 5)) * width;
}

// Patch pixels per output.
double patch_ratio(const Grid& grid) { return grid.patch_pixels(96) / 96.0; }

// Paired arithmetic pays for its packing only in products of some size.
Algorithm algorithm_of(const Scheme* scheme, DType dtype, Machine machine, int64_t depth,
                       int64_t columns) {
  if (machine.has_dot_for(dtype)) {
    if (!scheme) return {scheme, {Arithmetic::kDot, 512}};
    // Such results are good to 11 bits, of which the transforms spoil fewer than three.
    if (depth >= 32) return {scheme, {Arithmetic::kFixed, 256, 700}};
  }
  const int64_t fewest_columns = scheme ? 96 : 64;
  if (!machine.has_spare_adders || depth < 48 || columns < fewest_columns) return {scheme, {}};
  // The transforms of large tiles magnify every error of the product.
  return {scheme, {Arithmetic::kPaired, 256, scheme && scheme->size == 4 ? 1.f / 5 : 1.f / 32}};
}

// For a direct product, only a large filter on many pixels repays rounding both to integers.
Algorithm fixed_if_large(Algorithm algorithm, const ConvProblem& problem) {
  const int64_t depth = problem.shape.taps() * problem.channels(), columns = problem.columns();
  const bool is_large =
      std::min(depth, columns) >= 128 && depth * columns >= 1 << 16 && problem.pixels() >= 512;
  if (algorithm.format.arithmetic != Arithmetic::kDot || !is_large) return algorithm;
  return {nullptr, {Arithmetic::kFixed, 256, 350}};  // 10 bits
}

std::vector<const Scheme*> schemes_for(const ConvProblem& problem) {
  if (PackedTaps(problem).size() > 0) return {&kF4x3};  // they take the place of the small tiles
  if (problem.is_square(3, 1) && problem.shape.groups == 1) return {&kF2x3, &kF4x3};
  if (!problem.is_dense()) return {};
  if (problem.is_square(3, 2)) return {problem.transposed ? &kSpread : &kStrided};
  // Its seven points would magnify the errors of longer sums too much.
  if (problem.is_square(4, 1) && problem.channels() < 48) return {&kF4x4};
  return {};
}

ConvPlan plan_narrow(const WindowShape& shape, Machine machine) {
  constexpr double kAddCost = 12;       // of a vector of a window, into its band
  constexpr double kTransposeCost = 6;  // of one weight
  const int64_t run = shape.width.taps * shape.in_channels, window = shape.height.taps * run;
  const int64_t depth = shape.out_channels, row = shape.width.output;
  const Algorithm algorithm = algorithm_of(nullptr, shape.dtype, machine, depth, window);
  const double row_cost =
      multiply_cost(algorithm.format, std::max<int64_t>(row, kTileRows), depth, window) +
      row * ((kStageCost + pack_cost(algorithm.format)) * vectors(depth) +
             kAddCost * shape.height.taps * vectors(run) + kRowCost);
  const double cost = row_cost * shape.batch * shape.height.output;
  const int64_t splits = std::clamp<int64_t>(cost / kWakingCost, 1, machine.threads);
  return {.algorithm = algorithm,
          .splits = splits,
          .is_narrow = true,
          .cost = cost / splits + kTransposeCost * window * depth};
}

// Lists the tilings of one algorithm after another, and keeps the cheapest.
class Search {
 public:
  Search(const ConvProblem& problem, Machine machine) : problem_(problem), machine_(machine) {}

  ConvPlan best() const { return best_; }
  int64_t best_blocks() const { return ceil_div(best_rows_, best_.row_block); }

  void direct(Algorithm algorithm) {
    const Format format = algorithm.format;
    const bool is_fixed = format.arithmetic == Arithmetic::kFixed;
    const int64_t phases = problem_.phases(), taps = problem_.shape.taps();
    const int64_t depth = ceil_div(taps, phases) * channels_;
    const int64_t words = ceil_div(depth, format.values_per_step());
    const double mean_depth = 1.0 * taps * channels_ / phases;
    const double reading = kReadFilterCost * (phases > 1 && taps > 1 ? 4 : 1);  // taps lie apart
    double ratio = 1;
    for (int64_t i = 0; i < phases; ++i) {
      ratio = std::max(ratio, patch_ratio(problem_.phase(i).grid));
    }
    for_each_halving(columns_, columns_, kPanel, [&](int64_t columns) {
      const ConvPlan start{
          .algorithm = algorithm, .job_channels = channels_, .job_columns = columns};
      consider(start, problem_.pixels(), [&](ConvPlan& plan, int64_t rows) {
        const int64_t own = ceil_div(rows, phases);
        plan.is_one_block = phases == 1 && own <= 128 && !problem_.packed;
        // The packed rows get a quarter of L2. In fixed point they are there twice.
        const int64_t tallest = std::clamp<int64_t>(l2_floats_ / 4 / words, 48, is_fixed ? 48 : 72);
        plan.row_block = own <= 128 ? own : even_block(own, tallest, kTileRows);
        const int64_t widest = plan.is_one_block ? std::min<int64_t>(l2_floats_ / 8 / depth, 256)
                               : depth <= 128    ? 256
                                                 : 128;
        plan.column_block = even_block(columns, widest, kPanel);
        plan.filter_is_far =
            !plan.is_one_block && (problem_.packed || words * columns > l2_floats_ / 4);
        const double filter = taps * channels_ * vectors(columns);
        return overlapped(multiply_cost(format, rows, mean_depth, columns), plan,
                          filter / format.values_per_step(), ceil_div(own, plan.row_block)) +
               rows * (kStageCost * ratio * vectors(channels_) * std::min(mean_depth / depth, 1.0) +
                       pack_cost(format) * vectors(std::ceil(mean_depth)) + kRowCost) +
               filter_cost(plan, filter * (reading + pack_cost(format))) +
               (columns < columns_ ? kSlicingCost * rows * vectors(columns) : 0);
      });
    });
  }

  void winograd(Algorithm algorithm) {
    const Scheme& scheme = *algorithm.scheme;
    const Tiles tiles(problem_, scheme);
    const int64_t terms = scheme.terms().size();
    const double used = used_terms(tiles), share = used / terms;
    for_each_halving(columns_, columns_, kPanel, [&](int64_t columns) {
      for (const bool is_one_block : {false, true}) {
        if (is_one_block && problem_.packed) continue;
        ConvPlan start{.algorithm = algorithm,
                       .job_channels = channels_,
                       .job_columns = columns,
                       .is_one_block = is_one_block};
        const Format format = algorithm.format;
        consider(start, tiles.count(), [&](ConvPlan& plan, int64_t rows) -> double {
          if (is_one_block && rows * std::max(scheme.inputs, scheme.sums) > kMostBlockPoints)
            return INFINITY;
          // Low blocks stay in L2, and tall ones fetch a large filter less often.
          const int64_t floats = scheme.filters * channels_ * columns / format.values_per_step();
          const bool is_large = floats > 4 * l2_floats_ ||
                                (rows <= 64 && floats > l2_floats_ / 2 && channels_ <= 2 * columns);
          const int64_t tallest = (is_large ? 64 : 24) * 36 / ((scheme.inputs + scheme.sums) / 2);
          plan.row_block = is_one_block ? rows : even_block(rows, tallest, kTileRows);
          plan.column_block = even_block(columns, is_one_block ? kPanel : 256, kPanel);
          plan.filter_is_far = !is_one_block;
          const double filter = channels_ * vectors(columns), packing = pack_cost(format);
          const double products = terms * multiply_cost(format, rows * share, channels_, columns);
          // Beyond the last cache, inputs are fetched again for each block of columns.
          const int64_t held = scheme.inputs * plan.row_block * channels_;
          const double again =
              held < 6 * l2_floats_ ? 0 : 2 * kLastCacheCost * (columns / plan.column_block);
          const double input =
              scheme.inputs * (kPointCost + packing * share + spill_cost(held) + again);
          const double filter_spill =
              is_one_block ? 0 : spill_cost(scheme.filters * channels_ * columns_ / 2);
          const double transform = problem_.shape.taps() * kReadFilterCost +
                                   scheme.filters * (kPointCost + packing + filter_spill);
          return overlapped(products, plan, scheme.filters * filter / format.values_per_step(),
                            ceil_div(rows, plan.row_block)) +
                 rows * (input * vectors(channels_) + kPointCost * scheme.sums * vectors(columns)) +
                 (columns < columns_
                      ? kSlicingCost * problem_.pixels() / plan.splits * vectors(columns)
                      : 0) +
                 filter_cost(plan, filter * transform);
        });
      }
    });
  }

  void direct_weight_grad(Algorithm algorithm) {
    const Format format = algorithm.format;
    const int64_t taps = grid_.taps();
    const double ratio = patch_ratio(grid_);
    for_each_filter_block(algorithm, std::max<int64_t>(1152 / taps, 16), [&](ConvPlan start) {
      const int64_t channels = start.job_channels, columns = start.job_columns;
      consider(start, grid_.outputs(), [&](ConvPlan& plan, int64_t rows) {
        // Sums that do not stay in L2 are worth fetching less often.
        const bool is_far = taps * channels * columns >= l2_floats_ / 2 && rows > 256;
        const int64_t tallest = (is_far ? 256 : 128) << (format.arithmetic == Arithmetic::kDot);
        plan.row_block = even_block(rows, tallest, 2 * kTurnSteps);
        plan.column_block = even_block(columns, is_far ? 64 : 128, kPanel);
        plan.is_one_block = plan.row_block >= rows;
        const int64_t blocks = ceil_div(rows, plan.row_block);
        const double sums = taps * channels * vectors(columns);
        return blocks * multiply_cost(format, taps * channels, 1.0 * rows / blocks, columns) +
               rows * (kStageCost * (ratio * vectors(channels) + 2 * vectors(columns)) +
                       pack_cost(format) * (vectors(taps * channels) + vectors(columns))) +
               kSlicingCost * rows * sliced_vectors(plan) +
               (sums * kLanes > l2_floats_ / 2 ? kLastCacheCost * sums * blocks : 0) +
               writing_cost(plan);
      });
    });
  }

  void winograd_weight_grad(Algorithm algorithm) {
    const Format format = algorithm.format;
    const Scheme& scheme = *algorithm.scheme;
    const Tiles tiles(problem_, scheme);
    const int64_t terms = scheme.terms().size();
    const double used = used_terms(tiles), share = used / terms;
    for_each_filter_block(algorithm, 512, [&](ConvPlan start) {
      const int64_t channels = start.job_channels, columns = start.job_columns;
      for (const int64_t tallest : {32, 64, 128}) {
        // So few channels are bound by reading the gradient, which needs room in L2 to arrive.
        if (channels_ < 16 && tallest > 32) break;
        consider(start, tiles.count(), [&](ConvPlan& plan, int64_t rows) {
          plan.row_block = even_block(rows, tallest, kTurnSteps * format.values_per_step());
          plan.column_block = even_block(columns, tallest > 32 ? kPanel : 64, kPanel);
          const double spill = spill_cost(
              plan.row_block * (scheme.inputs * channels + scheme.sums * plan.column_block));
          const double packing = format.has_pairs() ? pack_cost(format) : 0;
          plan.channel_block = 32;
          plan.is_one_block = plan.row_block >= rows;
          const int64_t blocks = ceil_div(rows, plan.row_block);
          const double inputs = scheme.inputs * vectors(channels);
          return blocks * (terms * multiply_cost(format, channels, rows * share / blocks, columns) +
                           kPointCost / 2 * scheme.filters * channels * vectors(columns)) +
                 rows * ((kPointCost + spill + packing * share) *
                             (inputs + scheme.sums * vectors(columns)) +
                         kHaloCost * inputs) +
                 kSlicingCost * rows * scheme.filters * sliced_vectors(plan) + writing_cost(plan);
        });
      }
    });
  }

 private:
  // Tries the splits that fill the threads. tile(plan, rows) completes the plan for jobs of that
  // many rows, and gives one job's cost.
  template <class Tile>
  void consider(ConvPlan plan, int64_t rows, Tile tile) {
    plan.splits = 1;
    const int64_t blocks = plan.jobs(problem_), threads = machine_.threads;
    int64_t tried = 0;
    for (int64_t splits : {int64_t{1}, threads / blocks, threads / std::gcd(blocks, threads)}) {
      plan.splits = std::clamp<int64_t>(splits, 1, rows);
      if (std::exchange(tried, plan.splits) == plan.splits) continue;
      const int64_t jobs = blocks * plan.splits;
      plan.cost = ceil_div(jobs, threads) * tile(plan, ceil_div(rows, plan.splits)) +
                  (jobs > 1 ? kWakingCost : 0);
      if (plan.cost < best_.cost) best_ = plan, best_rows_ = rows;
    }
  }

  template <class Body>
  void for_each_filter_block(Algorithm algorithm, int64_t deepest, Body body) const {
    for_each_halving(channels_, deepest, 16, [&](int64_t channels) {
      for_each_halving(columns_, 1024, kPanel, [&](int64_t columns) {
        body(ConvPlan{.algorithm = algorithm, .job_channels = channels, .job_columns = columns});
      });
    });
  }

  // What it adds to writing a vector and reading it again, if so many floats lie in between.
  double spill_cost(int64_t floats) const {
    return floats < l2_floats_ * 3 / 4 ? 0
           : floats < 6 * l2_floats_   ? 3 * kLastCacheCost
                                       : 2 * kMemoryCost;
  }

  // The vectors of a pixel that a job of a weight gradient reads without their neighbours.
  double sliced_vectors(const ConvPlan& plan) const {
    return (plan.job_channels < channels_ ? vectors(plan.job_channels) : 0) +
           (plan.job_columns < columns_ ? vectors(plan.job_columns) : 0);
  }

  // The terms of an average tile.
  static double used_terms(const Tiles& tiles) {
    return 1.0 * tiles.batch * tiles.height.terms() * tiles.width.terms() / tiles.count();
  }

  // Products that fetch a filter of so many vectors for each block.
  double overlapped(double products, const ConvPlan& plan, double filter, int64_t blocks) const {
    if (plan.is_one_block) return products;
    const bool is_large = filter * kLanes > 10 * l2_floats_;
    const double first = problem_.packed || is_large ? kMemoryCost : kLastCacheCost;
    const double later = filter * kLanes < l2_floats_ / 2 ? 0
                         : is_large                       ? kMemoryCost
                                                          : kLastCacheCost;
    return std::hypot(products / blocks, filter * first) +
           (blocks - 1) * std::hypot(products / blocks, filter * later);
  }

  // A job's share of packing the filter, if packing its own columns alone would cost `own`.
  double filter_cost(const ConvPlan& plan, double own) const {
    if (problem_.packed) return 0;
    return plan.is_one_block ? own : own / plan.splits + kWakingCost;
  }

  // Writing a block of the weight gradient, and adding up its splits.
  double writing_cost(const ConvPlan& plan) const {
    return (kReadFilterCost + (plan.splits > 1 ? kReduceCost : 0)) * grid_.taps() *
           plan.job_channels * vectors(plan.job_columns);
  }

  const ConvProblem& problem_;
  const Machine machine_;
  const Grid grid_ = problem_.phase(0).grid;
  const int64_t channels_ = problem_.channels(), columns_ = problem_.columns();
  const int64_t l2_floats_ = machine_.l2_bytes / sizeof(float);
  ConvPlan best_{.cost = INFINITY};
  int64_t best_rows_ = 0;
};

}  // namespace

std::vector<Algorithm> algorithms_for(const ConvProblem& problem, Machine machine) {
  const DType dtype = problem.shape.dtype;
  const int64_t channels = problem.channels(), columns = problem.columns();
  const int64_t taps = ceil_div(problem.shape.taps(), problem.phases());
  std::vector<Algorithm> algorithms;
  if (problem.is_dense()) {
    algorithms.push_back(algorithm_of(nullptr, dtype, machine, taps * channels, columns));
  }
  for (const Scheme* scheme : schemes_for(problem)) {
    algorithms.push_back(algorithm_of(scheme, dtype, machine, channels, columns));
  }
  return algorithms;
}

ConvPlan plan_conv(const ConvProblem& problem, Machine machine) {
  const WindowShape& shape = problem.shape;
  if (problem.transposed && shape.taps() > 1 && shape.in_channels <= kLanes / 2 &&
      shape.out_channels >= kLanes && problem.is_dense()) {
    return plan_narrow(shape, machine);
  }
  Search search(problem, machine);
  for (Algorithm algorithm : algorithms_for(problem, machine)) {
    // A few rows do not repay balancing the filter.
    const int64_t rows =
        algorithm.scheme ? Tiles(problem, *algorithm.scheme).count() : problem.pixels();
    // Nor do a few tiles repay fetching the many points of a strided one.
    if (problem.packed && algorithm.scheme == &kStrided && rows < 64) continue;
    if (!problem.packed && algorithm.format.has_pairs() &&
        rows * algorithm.format.values_per_step() < 40) {
      algorithm.format = {};
    }
    if (!problem.packed && problem.shape.taps() == 1)
      algorithm = fixed_if_large(algorithm, problem);
    algorithm.scheme ? search.winograd(algorithm) : search.direct(algorithm);
  }
  return search.best();
}

bool share_a_pass(const ConvProblem& forward, ConvPlan& weights, ConvPlan& data, Machine machine) {
  const auto owns_whole_filter = [&](const ConvPlan& plan) {
    return plan.job_channels * plan.job_columns == forward.channels() * forward.columns();
  };
  // The filter and its gradient have to stay in L2 beside the pixels.
  const int64_t filter_bytes = forward.channels() * forward.columns() * sizeof(float);
  if (!forward.is_pointwise() || filter_bytes > machine.l2_bytes / 3 || data.is_one_block ||
      !owns_whole_filter(weights) || !owns_whole_filter(data) || weights.splits % data.splits) {
    return false;
  }
  weights.row_block = std::min(weights.row_block, 64 * weights.algorithm.format.values_per_step());
  weights.is_one_block = false;
  data.row_block = weights.row_block, data.splits = weights.splits;
  return true;
}

ConvPlan plan_weight_grad(const ConvProblem& problem, Machine machine) {
  Search search(problem, machine);
  const DType dtype = problem.shape.dtype;
  const int64_t pixels = problem.pixels(), columns = problem.columns();
  const Algorithm direct =
      fixed_if_large(algorithm_of(nullptr, dtype, machine, pixels, columns), problem);
  if (problem.is_dense()) search.direct_weight_grad(direct);
  for (const Scheme* scheme : schemes_for(problem)) {
    // Its many points cost more to transform than they save of 16-bit products.
    if (scheme == &kStrided && direct.format.values_per_step() > 1) continue;
    search.winograd_weight_grad({scheme, {}});
    if (scheme == &kF4x4) continue;
    const Algorithm algorithm =
        algorithm_of(scheme, dtype, machine, Tiles(problem, *scheme).count(), columns);
    if (algorithm.format.arithmetic != Arithmetic::kPlain) search.winograd_weight_grad(algorithm);
  }
  ConvPlan plan = search.best();
  plan.algorithm.format.dithers = true;
  if (plan.cost < INFINITY) plan.splits = splits_for_short_sums(plan.splits, search.best_blocks());
  return plan;
}

}  // namespace pykernels::cpu
