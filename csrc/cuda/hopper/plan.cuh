// Tilings of the convolutions for sm_90a, and how they divide shared memory.
#pragma once

#include <optional>

#include "cuda/conv_plan.cuh"

namespace pykernels::cuda::hopper {

// ---- Patches
//
// A stride splits the input into planes, each the size of the output. With a stride of 1 there is
// one. Within a plane a tap is a fixed distance between pixel indices, so the pixels under all taps
// of consecutive outputs are consecutive too. kPatchChannels channels of them make a patch.

constexpr int kPatchRowBytes = 128, kPatchChannels = kPatchRowBytes / 2;
constexpr int kMaxTaps = 32, kMaxPlanes = 4;  // over all phases

struct Tap {
  int row, column;  // from the output pixel, in the plane
  int distance;     // from the patch's first pixel
  int index;        // among the phase's taps
};

// The taps of one phase that fall on one plane.
struct Plane {
  int y, x, first_tap, taps;
};

struct Taps {
  Tap taps[kMaxTaps];
  Plane planes[kMaxPlanes];
  int first_plane[kMaxPhases + 1];  // of each phase, and the end
  int count, span, lead;            // a patch has `span` more pixels, `lead` of them in front
  int rows_above, columns_before;   // that the taps reach
  int height, width, row_stride, column_stride;
  uint32_t pixels;

  // Nothing, unless each phase's input is exactly its stride times its output.
  static std::optional<Taps> of(int64_t batch, const std::vector<Phase2d>& phases);

  bool strided() const { return row_stride * column_stride > 1; }
};

// A patch is copied in boxes of whole lines: of one pixel, or a row of the plane if it is strided.
struct PatchShape {
  int line, box_lines, boxes;
  int copied_bytes, bytes;  // the second is rounded up to whole passes

  // Nothing if the boxes or the prologue cannot cover it.
  static std::optional<PatchShape> of(const Taps& taps, int outputs);
};

// Shared memory starts with a line of zeros. The mbarriers follow, and then the data.
constexpr int kStateOffset = kBankLineBytes, kDataOffset = 3 * kSharedAlignment;
constexpr int kRingItems = 16;  // in flight at most

// ---- Forward and data gradient

constexpr int kDirectGroups = 2;  // consuming warpgroups, each with tiles of its own
// The epilogue takes a tile in pieces, of which each warp has eight rows.
constexpr int kPieceRows = 32, kPieces = kTilePixels / kPieceRows;

constexpr int piece_bytes(int columns, int element_bytes) {
  return kPieceRows * columns * element_bytes;
}

// After kDataOffset: each group's piece in fp32, the weights, and each group's ring of activations.
// Weights that are not resident come through a ring for each group, or through one for both. That
// halves their traffic, but keeps the groups within the ring's length of each other.
struct DirectMemory {
  bool resident, one_stream;
  int weights_offset, weights_bytes, ring_offset, ring_bytes;

  static std::optional<DirectMemory> of(const DirectProblem& problem, const Taps& taps,
                                        const DirectPlan& plan, int tensors, const Device& device);

  int total() const { return ring_offset + kDirectGroups * ring_bytes; }
};

std::optional<DirectPlan> plan_direct(const DirectProblem& problem, const Device& device,
                                      bool other_tile, bool one_stream);

// ---- Weight gradient
//
// A tile has WeightGradPlan::tile_rows output channels, and a few blocks of kPatchChannels input
// channels at one tap. The blocks are nine taps of one patch or, for a 1x1 filter, adjacent
// patches.

constexpr int kHaloBlocks = 9;

struct WeightGradStage {
  int pixels;
  PatchShape patch;
  int patches, gradient_bytes, bytes;  // gradient_bytes is for each of its tensors

  static std::optional<WeightGradStage> of(const Taps& taps, const WeightGradPlan& plan,
                                           int tensors, const Device& device);
};

std::optional<Taps> weight_grad_taps(const WindowShape& shape);
std::optional<WeightGradPlan> plan_weight_grad(const WindowShape& shape, const Device& device);

}  // namespace pykernels::cuda::hopper
