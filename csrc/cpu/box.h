// A box of a convolution's outputs (some images, rows and columns) and the patch of input under it.
//
// The patch is [image][row][column] with its padding, and every window in it is a dense rectangle.
// A dilated axis gets there by taking its outputs lattice by lattice: those that are a multiple of
// the dilation apart read only inputs that are too.
#pragma once

#include <span>

#include "cpu/conv_problem.h"

namespace pykernels::cpu {

// An axis with its outputs in the order of their lattices.
struct Lattices {
  int64_t input_step, output_step;  // between neighbours in a lattice
  int64_t advance;                  // positions in the patch from one window to the next
  int64_t length, size;             // of the longest lattice, and of all if all were as long
  int64_t taps;

  explicit Lattices(const Axis& axis);

  // The most positions that the windows of so many consecutive outputs take.
  int64_t positions(int64_t outputs) const;
};

// One side of a box.
class Span {
 public:
  // Neighbours in a lattice, whose windows have only padding outside `taps`.
  struct Outputs {
    int64_t first, count, position;
    Range taps;
  };
  struct Inputs {
    int64_t first, count, position;
  };

  Span(Arena& arena, int64_t most_outputs)
      : outputs_(arena.take<Outputs>(most_outputs)), inputs_(arena.take<Inputs>(most_outputs)) {}

  // The index-th of `parts`. With `whole_lattices`, borders get no Outputs of their own.
  void set(const Axis& axis, const Lattices& lattices, int64_t index, int64_t parts,
           bool whole_lattices);

  std::span<const Outputs> outputs() const { return {outputs_, output_runs_}; }  // like by like
  std::span<const Inputs> inputs() const { return {inputs_, input_runs_}; }

  // Calls body(outputs) for those with the same taps.
  template <class Body>
  PYKERNELS_INLINE void for_each_kind(Body body) const {
    for (size_t begin = 0, end = 0; begin < output_runs_; begin = end) {
      const Range taps = outputs_[begin].taps;
      while (end < output_runs_ && outputs_[end].taps.begin == taps.begin &&
             outputs_[end].taps.end == taps.end) {
        ++end;
      }
      body(outputs().subspan(begin, end - begin));
    }
  }

  int64_t count, positions;
  bool is_padded;

 private:
  Outputs* outputs_;
  Inputs* inputs_;
  size_t output_runs_, input_runs_;
};

// Into how many parts each dimension of the outputs is cut.
struct Cuts {
  int64_t images, rows, columns;

  int64_t boxes() const { return images * rows * columns; }
};

// A phase of a convolution, cut into boxes.
struct Boxes {
  ConvPhase phase;
  Cuts cuts;
  Lattices height{phase.grid.height}, width{phase.grid.width};

  // Upper bounds for one box.
  int64_t images() const { return ceil_div(phase.grid.batch, cuts.images); }
  int64_t rows() const { return ceil_div(height.size, cuts.rows); }
  int64_t columns() const { return ceil_div(width.size, cuts.columns); }
  int64_t outputs() const { return images() * rows() * columns(); }
  int64_t positions() const {
    return images() * height.positions(rows()) * width.positions(columns());
  }
};

// Pixels of a tensor, each with its position in a patch.
struct PixelList {
  int64_t *pixels, *positions;
  int64_t count = 0;

  PixelList(Arena& arena, int64_t capacity)
      : pixels(arena.take<int64_t>(capacity)), positions(arena.take<int64_t>(capacity)) {}

  PYKERNELS_INLINE void add(PixelRun run, int64_t position, int64_t advance) {
    int64_t* __restrict to_pixels = pixels + count, * __restrict to_positions = positions + count;
    for (int64_t i = 0; i < run.count; ++i) {
      to_pixels[i] = run.first + i * run.step;
      to_positions[i] = position + i * advance;
    }
    count += run.count;
  }
};

// The taps of some windows that meet more than padding.
struct TapRectangle {
  Range rows, columns;

  void include(const TapRectangle& other) {
    rows = {std::min(rows.begin, other.rows.begin), std::max(rows.end, other.rows.end)};
    columns = {std::min(columns.begin, other.columns.begin),
               std::max(columns.end, other.columns.end)};
  }
};

// Passes runs on to `body`, as one where they continue each other.
template <class Body>
class RunJoiner {
 public:
  explicit RunJoiner(Body body) : body_(body) {}
  ~RunJoiner() { body_(run_); }

  PYKERNELS_INLINE void add(PixelRun run) {
    if (run.first == run_.first + run_.count * run_.step && run.step == run_.step) {
      run_.count += run.count;
    } else {
      body_(std::exchange(run_, run));
    }
  }

 private:
  Body body_;
  PixelRun run_{};
};

class Box {
 public:
  Box(Arena& arena, int64_t most_rows, int64_t most_columns)
      : rows_(arena, most_rows), columns_(arena, most_columns) {}

  void set(const Boxes& boxes, int64_t index, bool whole_rows = false);

  int64_t outputs() const { return images_.size() * rows_.count * columns_.count; }
  int64_t row_pitch() const { return columns_.positions; }
  int64_t positions() const { return images_.size() * rows_.positions * columns_.positions; }
  bool is_padded() const { return rows_.is_padded || columns_.is_padded; }

  // Calls on_run(pixels, position of the first window) for all outputs, and on_kind(taps) after
  // each series of runs whose windows meet the padding alike.
  template <class OnRun, class OnKind>
  PYKERNELS_INLINE void for_each_output_run(OnRun on_run, OnKind on_kind) const {
    const ConvPhase& phase = boxes_->phase;
    const Lattices &height = boxes_->height, &width = boxes_->width;
    const int64_t step = width.output_step * phase.width.step;
    rows_.for_each_kind([&](std::span<const Span::Outputs> all_rows) PYKERNELS_LAMBDA {
      columns_.for_each_kind([&](std::span<const Span::Outputs> all_columns) PYKERNELS_LAMBDA {
        for (int64_t image = images_.begin; image < images_.end; ++image) {
          for (const Span::Outputs rows : all_rows) {
            for (int64_t i = 0; i < rows.count; ++i) {
              const int64_t row = rows.first + i * height.output_step;
              for (const Span::Outputs columns : all_columns) {
                on_run(PixelRun{phase.pixel(image, row, columns.first), step, columns.count},
                       position(image, rows.position + i * height.advance, columns.position));
              }
            }
          }
        }
        on_kind(TapRectangle{all_rows[0].taps, all_columns[0].taps});
      });
    });
  }

  void list_inputs(PixelList& list) const;

  void foresee_inputs(Lookahead& lookahead, const Operand& operand, Range channels) const;

  // Calls body(pixels) for all outputs, in few runs.
  template <class Body>
  void for_each_long_output_run(Body body) const {
    const ConvPhase& phase = boxes_->phase;
    RunJoiner joiner(body);
    for (int64_t image = images_.begin; image < images_.end; ++image) {
      for (const Span::Outputs rows : rows_.outputs()) {
        for (int64_t i = 0; i < rows.count; ++i) {
          const int64_t row = rows.first + i * boxes_->height.output_step;
          for (const Span::Outputs columns : columns_.outputs()) {
            joiner.add({phase.pixel(image, row, columns.first),
                        boxes_->width.output_step * phase.width.step, columns.count});
          }
        }
      }
    }
  }

 private:
  int64_t position(int64_t image, int64_t row, int64_t column) const {
    return ((image - images_.begin) * rows_.positions + row) * columns_.positions + column;
  }

  template <class Body>
  void for_each_input_run(Body body) const;

  const Boxes* boxes_;
  Range images_;
  Span rows_, columns_;
};

// Where stage() puts consecutive parts of each pixel's channels: [part][position][channel]. Sizes
// are in words, which hold one fp32 or two bf16. What a part lacks of the pitch is zero.
struct Patch {
  float* data;
  int64_t pitch, part_pitch;
  bool is_bf16;
};

// For parts of so many words, which it keeps out of each other's cache sets.
inline int64_t part_pitch(int64_t words) { return (ceil_div(words, 16) | 1) * 16; }

// Loads `parts` ranges like `channels`, one after the other.
void stage(const Operand& operand, const PixelList& list, Range channels, int64_t parts,
           const Patch& patch);

}  // namespace pykernels::cpu
