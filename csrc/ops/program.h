// CPU tasks that have passed their checks once, to be run again on other memory of the same form.
// pykernels/fusion/program.py vouches for that memory.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "common/backend.h"

namespace pykernels::ops {

struct Captured {
  Task task;
  std::vector<Buffer> buffers;
};

// Calls `op`, and gives the task that it ran if a Program can run that too.
std::optional<Captured> capture(const std::function<void()>& op);

// Each call of an op reports here.
void offer_for_capture(const Task& task, const std::vector<Buffer>& buffers);

class Program {
 public:
  using Place = std::pair<size_t, int64_t>;  // one of a run's bases, and the bytes from there
  using Step = std::pair<Captured, std::vector<Place>>;  // with a place for each buffer

  explicit Program(std::vector<Step> steps);

  // Several threads may run one program at a time.
  void run(const std::vector<uintptr_t>& bases) const;

 private:
  std::vector<Step> steps_;
};

}  // namespace pykernels::ops
