#include "ops/program.h"

#include <algorithm>
#include <utility>

#include "ops/call.h"

namespace pykernels::ops {
namespace {

thread_local std::vector<Captured>* capturing = nullptr;

// Calls body(pointer) for every pointer of a task of inference. Other tasks give false.
template <class Body>
bool for_each_pointer(Task& task, Body body) {
  const auto each = [&](auto&... fields) { return (body(fields.data), ..., true); };
  const auto visit = [&](auto& own) {
    using Own = std::decay_t<decltype(own)>;
    if constexpr (std::is_base_of_v<ConvTask, Own>) {
      return each(own.input.x, own.input.affine, own.weights, own.packed, own.moments,
                  own.out_affine, own.residual, own.out);
    } else if constexpr (std::is_same_v<Own, PoolTask>) {
      body(own.winners);
      return each(own.input.x, own.input.affine, own.out);
    } else if constexpr (std::is_same_v<Own, ActivateTask>) {
      return each(own.input.x, own.input.affine, own.residual.x, own.residual.affine, own.out);
    } else if constexpr (std::is_same_v<Own, NonlinearTask>) {
      return each(own.input.x, own.input.affine, own.out);
    } else if constexpr (std::is_same_v<Own, TransposeTask>) {
      return each(own.x, own.out);
    } else {
      return false;
    }
  };
  return std::visit(visit, task);
}

// Whether a task's pointers and its buffers pair off, so that moving them leaves none behind.
bool can_move(Captured captured) {
  std::vector<Buffer>& left = captured.buffers;
  bool all_are_found = true;
  const bool is_known = for_each_pointer(captured.task, [&](const void* pointer) {
    const auto found = std::ranges::find(left, pointer, &Buffer::data);
    all_are_found &= !pointer || found != left.end();
    if (found != left.end()) left.erase(found);
  });
  return is_known && all_are_found && left.empty();
}

}  // namespace

std::optional<Captured> capture(const std::function<void()>& op) {
  std::vector<Captured> tasks;
  const std::unique_ptr<void, void (*)(void*)> stop(capturing = &tasks,
                                                    [](void*) { capturing = nullptr; });
  op();
  return tasks.size() == 1 && can_move(tasks[0]) ? std::optional(tasks[0]) : std::nullopt;
}

void offer_for_capture(const Task& task, const std::vector<Buffer>& buffers) {
  if (capturing) capturing->push_back({task, buffers});
}

Program::Program(std::vector<Step> steps) : steps_(std::move(steps)) {
  for (const auto& [captured, places] : steps_)
    STD_TORCH_CHECK(places.size() == captured.buffers.size(), "each buffer needs a place");
}

void Program::run(const std::vector<uintptr_t>& bases) const {
  for (const auto& [captured, places] : steps_) {
    Call call(torch::headeronly::DeviceType::CPU);
    const std::vector<Buffer>& before = captured.buffers;
    call.buffers = before;
    for (size_t i = 0; i < places.size(); ++i)
      call.buffers[i].data = reinterpret_cast<void*>(bases.at(places[i].first) + places[i].second);
    Task task = captured.task;
    for_each_pointer(task, [&](auto*& pointer) {
      if (!pointer) return;
      size_t i = 0;
      while (before[i].data != pointer) ++i;
      pointer =
          static_cast<std::decay_t<decltype(pointer)>>(const_cast<void*>(call.buffers[i].data));
    });
    call.run(task);
  }
}

}  // namespace pykernels::ops
