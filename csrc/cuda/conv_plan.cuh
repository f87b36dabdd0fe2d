// Tilings of the convolutions. A plan is a pure function of a problem and a device.
#pragma once

#include <vector>

#include "cuda/launch.cuh"

namespace pykernels::cuda {

// Four warps, two by two, own a tile. A step of the main loop consumes kStepBytes of the summed
// dimension, and kStages steps are in shared memory at once.
constexpr int kConvThreads = 128;
constexpr int kStepBytes = 64;
constexpr int kStages = 4;
constexpr int kWideTile = 128, kNarrowTile = 64;
constexpr int kPassBytes = kConvThreads * kChunkBytes;  // a chunk from each thread
constexpr int kPassRows = kPassBytes / kStepBytes;

// A wide tile keeps 128 sums a thread, which leaves registers for two blocks.
constexpr int resident_blocks(int tile) { return tile == kWideTile ? 2 : 3; }

inline int step_elements(DType dtype) { return kStepBytes / element_bytes(dtype); }

// The main loops: conv_loop.cuh, which runs everything, and hopper/loop.cuh.
enum class Loop { kMma, kWgmma };

// The loads per element of an operand whose two tensors do not fit shared memory.
constexpr double kMustStage = 1e9;

// ---- Forward and data gradient: out[pixel][column] = sum over taps and channels.

constexpr int kTilePixels = 128;
constexpr int kMaxPhases = 4;     // in one launch, which covers a stride of 2
constexpr int kMaxHaloTaps = 16;  // along one axis: each has a bit in half a word

// Shared memory: a line of zeros, a running total for each column, then the pipeline, whose
// space the epilogue reuses. That starts where the swizzle of packed weights does.
constexpr int kTotalsOffset = 8 * kStepBytes;
constexpr int kPipelineOffset = kTotalsOffset + kWideTile * kChunkBytes;

struct Phase2d {
  Phase height, width;

  int64_t taps() const { return height.axis.taps * width.axis.taps; }
  int64_t outputs() const { return height.axis.output * width.axis.output; }
};

struct DirectProblem {
  DType dtype;
  int64_t batch, channels, columns;
  std::vector<Phase2d> phases;  // none of them without outputs
  int tensors;                  // that the prologue reads: 1, or 2 for a batch norm's gradient
};

DirectProblem forward_problem(const WindowShape& shape);
DirectProblem data_grad_problem(const WindowShape& shape, int tensors);

// The input rows that a tile holds at one step's channels: its own with the halo, loaded once for
// all taps, or those of one tap.
struct Patches {
  int passes, slots;
};

struct DirectPlan {
  Loop loop;
  int tile_columns, column_tiles;
  int row_blocks;            // a block takes every row_blocks-th tile of pixels
  double loads_per_element;  // of the input
  bool halo;                 // this and shared_bytes are for mma.sync
  int shared_bytes;
  bool one_stream;  // for wgmma: of weights, for both warpgroups
};

Patches plan_patches(const Phase2d& phase, bool halo);
// With `other_tile`, takes the tile that the cost model does not prefer.
DirectPlan plan_direct(const DirectProblem& problem, const Device& device, bool other_tile);

// ---- Weight gradient: grad[out channel][tap, channel] = sum over pixels.

struct WeightGradPlan {
  Loop loop;
  int tile_rows, row_tiles, column_tiles;  // for mma.sync, a tile has kWideTile columns
  int blocks;                              // of a tile's columns, for wgmma
  int tap_columns;                         // the channels, rounded up to whole chunks
  int splits, split_steps;                 // the pixels are shared out among `splits` blocks
  double loads_per_input, loads_per_gradient;
};

WeightGradPlan plan_weight_grad(const WindowShape& shape, const Device& device, bool other_tile);

// Sets the splits of a plan that has its tiles. `room` blocks run at once.
void split_pixels(WeightGradPlan& plan, int64_t steps, int64_t room, int64_t fewest_steps,
                  int64_t split_cost_in_steps);

// ---- Operands

// Whether to transform an operand once, into scratch, rather than each time that it is loaded.
bool pays_to_stage(const WindowShape& shape, double loads_per_element);

// An input with few channels is staged with padded rows, so that a row of taps is contiguous and
// can stand in for the channels: the 7x7 stem becomes a 7x1 filter over 28 channels.
struct RowFold {
  bool pays;
  int group;  // channels of a staged pixel, such that every window starts a chunk
  WindowShape shape;

  static RowFold none(const WindowShape& shape) { return {false, 0, shape}; }
};

RowFold plan_row_fold(const WindowShape& shape);

}  // namespace pykernels::cuda
