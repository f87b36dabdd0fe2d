// Memory that the next stages will touch, prefetched a little at a time during a product.
// Prologues and epilogues are bound by memory and products by arithmetic; this overlaps the two.
#pragma once

#include "cpu/scratch.h"
#include "cpu/vector.h"

namespace pykernels::cpu {

// `count` pixels, `step` apart.
struct PixelRun {
  int64_t first, step, count;
};

class Lookahead {
 public:
  explicit Lookahead(Arena& arena) : lines_(arena.take<uintptr_t>(kCapacity + kSlack)) {}

  void clear() { count_ = next_ = pace_ = due_ = 0; }

  int64_t lines() const { return count_; }

  // An absent tensor adds nothing.
  void add(Tensor tensor, DType dtype, PixelRun run, Range channels) {
    if (!tensor || run.count <= 0 || channels.size() <= 0) return;
    const int64_t size = size_of(dtype), pitch = run.step * tensor.stride * size;
    const int64_t bytes = channels.size() * size;
    const char* data =
        static_cast<const char*>(tensor.data) + (run.first * tensor.stride + channels.begin) * size;
    if (pitch < bytes + kLine) return add(data, pitch * (run.count - 1) + bytes);
    for (int64_t i = 0; i < run.count; ++i) add(data + i * pitch, bytes);
  }

  PYKERNELS_INLINE void add(const void* data, int64_t bytes) {
    typedef uintptr_t Addresses __attribute__((vector_size(sizeof(Vec))));
    constexpr int kCount = sizeof(Addresses) / sizeof(uintptr_t);
    const uintptr_t first = reinterpret_cast<uintptr_t>(data);
    const int count = std::min<int64_t>(ceil_div(first % kLine + bytes, kLine), kCapacity - count_);
    Addresses lines = first + vector_of<Addresses>([](int i) { return uintptr_t(i * kLine); });
    uintptr_t* out = lines_ + std::exchange(count_, count_ + count);
    for (int i = 0; i < count; i += kCount, lines += kCount * kLine) store_raw(out + i, lines);
  }

  // Spreads what was added over this many turns of a product's loop.
  void spread_over(int64_t turns) {
    pace_ = std::min<int64_t>(kFraction * count_ * 1.05f / std::max<int64_t>(turns, 1) + 1,
                              kFraction * kFastestPace);
    std::fill_n(lines_ + count_, kSlack, reinterpret_cast<uintptr_t>(lines_));
  }

  // Without spread_over(): prefetches so many of the next lines at once.
  PYKERNELS_INLINE void fetch(int count) {
    const int end = std::min(next_ + count, count_);
#pragma GCC unroll 1
    for (int i = std::exchange(next_, end); i < end; ++i)
      prefetch(reinterpret_cast<const void*>(lines_[i]));
  }

  struct Stream {
    const uintptr_t* lines;
    int64_t pace;

    PYKERNELS_INLINE void turn() {
      const uintptr_t* line = std::exchange(lines, lines + pace);
      for (; line < lines; line = opaque(line + 2)) {
        prefetch(reinterpret_cast<const void*>(line[0]));
        prefetch(reinterpret_cast<const void*>(line[1]));
      }
    }
  };

  PYKERNELS_INLINE Stream take(int turns) {
    due_ += pace_;
    int pace = due_ / kFraction;
    if (next_ + pace * turns > count_) pace = next_ < count_ ? ceil_div(count_ - next_, turns) : 0;
    due_ %= kFraction;
    return {lines_ + std::exchange(next_, next_ + pace * turns), pace};
  }

 private:
  static constexpr int kCapacity = 32768, kFastestPace = 16, kFraction = 256;
  static constexpr int kSlack = 24;  // a tile has fewer turns, and takes less past the end

  uintptr_t* lines_;
  int count_ = 0, next_ = 0;
  unsigned pace_ = 0, due_ = 0;  // lines in each turn, times kFraction
};

}  // namespace pykernels::cpu
