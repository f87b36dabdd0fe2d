#include "cpu/box.h"

#include <numeric>
#include <tuple>

#include "cpu/product_math.h"

namespace pykernels::cpu {

Lattices::Lattices(const Axis& axis) : taps(axis.taps) {
  input_step = axis.taps > 1 ? axis.dilation : axis.stride;
  const int64_t common = std::gcd(input_step, axis.stride);
  output_step = input_step / common;
  advance = axis.stride / common;
  length = ceil_div(axis.output, output_step);
  size = length * std::min(output_step, axis.output);
}

int64_t Lattices::positions(int64_t outputs) const {
  const int64_t met = std::min({outputs, size / length, ceil_div(outputs - 1, length) + 1});
  const int64_t reach = std::max<int64_t>(taps, 1) - advance;
  return outputs * advance + (reach > 0 ? met : 1) * reach;
}

void Span::set(const Axis& axis, const Lattices& lattices, int64_t index, int64_t parts,
               bool whole_lattices) {
  const auto [input_step, output_step, advance, length, size, taps] = lattices;
  const Range own = Range{0, size}.part(index, parts);
  count = positions = output_runs_ = input_runs_ = 0;
  is_padded = false;
  int64_t trailing = 0;  // padding after the last lattice, which the next may share
  for (int64_t lattice = own.begin / length; lattice * length < own.end; ++lattice) {
    const int64_t begin = std::max<int64_t>(own.begin - lattice * length, 0);
    const int64_t outputs =
        std::min(own.end - lattice * length, ceil_div(axis.output - lattice, output_step)) - begin;
    if (outputs <= 0) continue;
    const int64_t first = lattice + begin * output_step;
    const int64_t origin = first * axis.stride - axis.padding;
    const int64_t extent = (outputs - 1) * advance + std::max<int64_t>(taps, 1);
    const auto positions_before = [&](int64_t edge) {
      return taps && edge > origin ? std::min(ceil_div(edge - origin, input_step), extent) : 0;
    };
    const Range inside{positions_before(0), positions_before(axis.input)};
    positions -= std::min(std::exchange(trailing, extent - inside.end), inside.begin);
    if (inside.size() > 0) {
      inputs_[input_runs_++] = {origin + inside.begin * input_step, inside.size(),
                                positions + inside.begin};
    }
    const auto tap_at = [&](int64_t position, int64_t output) {
      return std::clamp<int64_t>(position - output * advance, 0, taps);
    };
    for (int64_t i = 0, alike; i < outputs; i += alike) {
      const bool is_inner = tap_at(inside.end, i) - tap_at(inside.begin, i) == taps;
      alike = whole_lattices || !taps ? outputs
              : is_inner              ? (inside.end - taps) / advance + 1 - i
                                      : 1;
      outputs_[output_runs_++] = {first + i * output_step,
                                  alike,
                                  positions + i * advance,
                                  {tap_at(inside.begin, i + alike - 1), tap_at(inside.end, i)}};
    }
    is_padded |= inside.size() < extent;
    count += outputs;
    positions += extent;
  }
  if (output_step == 1) return;
  std::sort(outputs_, outputs_ + output_runs_, [](const Outputs& a, const Outputs& b) {
    return std::tie(a.taps.begin, a.taps.end, a.first) <
           std::tie(b.taps.begin, b.taps.end, b.first);
  });
}

void Box::set(const Boxes& boxes, int64_t index, bool whole_rows) {
  const Grid& grid = boxes.phase.grid;
  const Cuts cuts = boxes.cuts;
  boxes_ = &boxes;
  images_ = Range{0, grid.batch}.part(index / cuts.columns / cuts.rows, cuts.images);
  rows_.set(grid.height, boxes.height, index / cuts.columns % cuts.rows, cuts.rows, false);
  columns_.set(grid.width, boxes.width, index % cuts.columns, cuts.columns, whole_rows);
}

template <class Body>
PYKERNELS_INLINE void Box::for_each_input_run(Body body) const {
  const Grid& grid = boxes_->phase.grid;
  for (int64_t image = images_.begin; image < images_.end; ++image) {
    for (const Span::Inputs rows : rows_.inputs()) {
      for (int64_t i = 0; i < rows.count; ++i) {
        const int64_t row = image * grid.height.input + rows.first + i * boxes_->height.input_step;
        for (const Span::Inputs columns : columns_.inputs()) {
          body(PixelRun{row * grid.width.input + columns.first, boxes_->width.input_step,
                        columns.count},
               position(image, rows.position + i, columns.position));
        }
      }
    }
  }
}

void Box::list_inputs(PixelList& list) const {
  PixelList own = list;  // a copy that stores cannot alias
  own.count = 0;
  for_each_input_run([&](PixelRun run, int64_t at) PYKERNELS_LAMBDA { own.add(run, at, 1); });
  list = own;
}

void Box::foresee_inputs(Lookahead& lookahead, const Operand& operand, Range channels) const {
  RunJoiner joiner([&](PixelRun run) { operand.foresee(lookahead, run, channels); });
  for_each_input_run([&](PixelRun run, int64_t) PYKERNELS_LAMBDA { joiner.add(run); });
}

namespace {

constexpr int64_t kStagedPixels = 32;  // share the loading of a vector's coefficients

template <bool kBFloat16, class Reader>
void stage_parts(const Reader reader, const PixelList list, Range channels, int64_t parts,
                 const Patch patch) {
  constexpr int kPerWord = kBFloat16 ? 2 : 1;
  const int64_t size = channels.size();
  // Parts of one piece are loaded a whole vector at a time.
  const bool are_pieces = !kBFloat16 && size == kPiece && patch.pitch == kPiece;
  const int64_t together = are_pieces ? kLanes / kPiece : 1;
  for_each_block({0, list.count}, kStagedPixels, [&](const Range block) PYKERNELS_LAMBDA {
    int64_t part = 0;
    for (; are_pieces && part + together <= parts; part += together) {
      const auto value = reader(channels.begin + part * size, Full{});
      for (int64_t i = block.begin; i < block.end; ++i) {
        store_pieces<kPiece>(patch.data + part * patch.part_pitch + list.positions[i] * kPiece,
                             patch.part_pitch, value(list.pixels[i]));
      }
    }
    for (; part < parts; ++part) {
      for_each_vector(size, [&](int64_t offset, auto lanes) PYKERNELS_LAMBDA {
        const auto value = reader(channels.begin + part * size + offset, lanes);
        float* out = patch.data + part * patch.part_pitch + offset / kPerWord;
        decltype(lanes) stored = lanes;
        if constexpr (std::is_same_v<decltype(lanes), Partial>) {
          stored = std::min<int64_t>(patch.pitch * kPerWord - offset, kLanes);
        }
        for (int64_t i = block.begin; i < block.end; ++i) {
          const Vec v = value(list.pixels[i]);
          if constexpr (kBFloat16) {
            store_raw(out + list.positions[i] * patch.pitch, as_bf16(v), stored);
          } else {
            store(out + list.positions[i] * patch.pitch, v, stored);
          }
        }
      });
    }
  });
}

}  // namespace

void stage(const Operand& operand, const PixelList& list, Range channels, int64_t parts,
           const Patch& patch) {
  operand.visit([&]<class T>(T, auto reader) {
    if constexpr (std::is_same_v<T, BFloat16> && kLanes == 16) {
      if (patch.is_bf16) return stage_parts<true>(reader, list, channels, parts, patch);
    }
    stage_parts<false>(reader, list, channels, parts, patch);
  });
}

}  // namespace pykernels::cpu
