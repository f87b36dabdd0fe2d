#include "cpu/scratch.h"

#include <sys/mman.h>

namespace pykernels::cpu {
namespace {

constexpr int64_t kHugePage = 2 << 20;
// A sanitizer has to see where each task's memory ends, so none is kept.
constexpr int64_t kCommonBytes = kSanitized ? 0 : 24 << 20;
constexpr int64_t kWorkerBytes = kSanitized ? 0 : 12 << 20;

// Address space, of which only the pages that were used take memory.
class Reserve {
 public:
  ~Reserve() { release(); }

  // Null if the system refuses.
  char* get(int64_t bytes) {
    if (bytes + kHugePage > bytes_) {
      release();
      void* data = mmap(nullptr, bytes + kHugePage, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
      if (data == MAP_FAILED) return nullptr;
      data_ = data;
      bytes_ = bytes + kHugePage;
#ifdef MADV_HUGEPAGE
      madvise(data_, bytes_, MADV_HUGEPAGE);  // small pages would crowd some of L2's sets
#endif
    }
    return reinterpret_cast<char*>(round_up(reinterpret_cast<intptr_t>(data_), kHugePage));
  }

 private:
  void release() {
    if (bytes_ > 0) munmap(data_, std::exchange(bytes_, 0));
  }

  void* data_;
  int64_t bytes_ = 0;
};

thread_local Reserve common_reserves[3], worker_reserve;

}  // namespace

float* common_scratch(Context& context, Common purpose, int64_t floats) {
  const bool fits = floats * int64_t{sizeof(float)} <= kCommonBytes;
  char* kept = fits ? common_reserves[int(purpose)].get(kCommonBytes) : nullptr;
  return kept ? reinterpret_cast<float*>(kept) : context.allocate<float>(floats);
}

WorkerScratch worker_scratch(Context& context, int workers, int64_t bytes) {
  // Each worker keeps its place from task to task, and so finds it in its own cache.
  char* kept = bytes <= kWorkerBytes ? worker_reserve.get(context.threads * kWorkerBytes) : nullptr;
  if (kept) return {kept, kWorkerBytes};
  char* fresh = context.allocate<char>(workers * bytes);
  forbid(fresh, workers * bytes);  // until an Arena hands it out
  return {fresh, bytes};
}

}  // namespace pykernels::cpu
