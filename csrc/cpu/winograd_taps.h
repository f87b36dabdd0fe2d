// Winograd's F(4x4, 3x3) from a filter that is packed as its nine taps, and taken to the 36 points
// as it is multiplied. With few tiles, fetching a transformed filter takes longer than its
// products.
#pragma once

#include <optional>

#include "cpu/conv_plan.h"
#include "cpu/winograd_tiles.h"

namespace pykernels::cpu {

// The taps are [panel][channel][tap][vector][lane], with zeros up to whole panels and vectors.
class PackedTaps {
 public:
  static constexpr int kVectors = 2, kColumns = kVectors * kLanes;  // of a panel
  static constexpr int kGroup = 4;                                  // tiles in registers

  explicit PackedTaps(const ConvProblem& problem);

  int64_t size() const { return panel_size_ * panels_; }  // zero unless the problem suits them
  void pack(float* out, Context& context) const;

  // A plan for run_winograd() that costs less than `rival`. It alone has a packed filter and
  // is_one_block, and its column blocks are panels.
  std::optional<ConvPlan> plan(Machine machine, double rival) const;

  // The first point's inputs and sums. A row of the sums is a panel, and there are whole groups.
  struct Points {
    Factor inputs;
    float* sums;
    int64_t inputs_pitch, sums_pitch;
  };

  int64_t turns(const TileBlock& block) const;
  void multiply(const float* packed, int64_t column, const TileBlock& block, const Points& points,
                Lookahead& lookahead) const;

 private:
  const ConvProblem& problem_;
  int64_t channels_, panels_, panel_size_;
};

}  // namespace pykernels::cpu
