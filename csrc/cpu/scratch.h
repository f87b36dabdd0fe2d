// Memory to work in. Up to a limit it stays with the calling thread from one task to the next,
// since fresh pages cost more than a small convolution does.
#pragma once

#include <utility>

#include "cpu/parallel.h"
#include "cpu/sanitizer.h"

namespace pykernels::cpu {

// Hardware prefetchers run well past the end of an array, and keep taking the lines there from the
// thread that owns them: up to a page when reading in order, and many rows when going down a
// matrix. So that much is left untouched after each thread's memory.
constexpr int64_t kRowGapBytes = 4 << 10, kMatrixGapBytes = 128 << 10;

// Hands out consecutive arrays. A whole vector may be stored at an array's last element.
class Arena {
 public:
  explicit Arena(uintptr_t start) : next_(start) {}

  template <class T>
  T* take(int64_t count) {
    const int64_t bytes = count * sizeof(T), gap = kSanitized ? 1024 : 64;
    T* array = reinterpret_cast<T*>(std::exchange(next_, next_ + round_up(bytes, 64) + gap));
    allow(array, bytes + 64);
    return array;
  }

  uintptr_t end() const { return next_; }

 private:
  uintptr_t next_;
};

// Memory for one purpose lasts until it is next asked for.
enum class Common { kFilter, kWeightGrad, kInput };
float* common_scratch(Context& context, Common purpose, int64_t floats);

struct WorkerScratch {
  char* data;
  int64_t pitch;
};
WorkerScratch worker_scratch(Context& context, int workers, int64_t bytes);

// The same arrays for each worker, in worker_scratch(). carve(arena) takes them and returns them.
template <class Carve>
class PerWorker {
 public:
  PerWorker(Context& context, int64_t jobs, Carve carve) : carve_(carve) {
    Arena measure(0);
    carve(measure);
    memory_ = worker_scratch(context, workers_for(context, jobs), measure.end() + kMatrixGapBytes);
  }

  auto operator[](int worker) const {
    Arena arena(reinterpret_cast<uintptr_t>(memory_.data + worker * memory_.pitch));
    return carve_(arena);
  }

 private:
  Carve carve_;
  WorkerScratch memory_;
};

}  // namespace pykernels::cpu
