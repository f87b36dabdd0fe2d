// Linked with the aarch64 kernels. Runs the tasks that arrive on standard input, until it closes.
#include <algorithm>
#include <cstring>
#include <deque>

#include "channel.h"

namespace pykernels::neon {
namespace {

class GuestContext final : public Context {
 public:
  void* allocate_bytes(size_t bytes) override {
    char* room = memory_.emplace_back(bytes + 63, char(0xff)).data();  // NaNs
    char* data = room + -reinterpret_cast<uintptr_t>(room) % 64;
    buffers.push_back({data, bytes, true});
    return data;
  }

  void run_workers(int workers, void (*body)(int, void*), void* state) override {
    for (int worker = 0; worker < workers; ++worker) body(worker, state);
  }

 private:
  std::deque<std::vector<char>> memory_;
};

// A word of a task that points into a region is taken for a pointer. No size is as large as that,
// but a flag or two with stale padding can be, so a move leaves a word's first two bytes alone.
constexpr uintptr_t kMoveUnit = 1 << 16;

Task relocated(Task task, const std::vector<Region>& regions, const std::vector<char*>& copies) {
  uintptr_t words[sizeof task / sizeof(uintptr_t)];
  std::memcpy(words, &task, sizeof task);
  for (uintptr_t& word : words) {
    const auto region = std::ranges::upper_bound(regions, word, {}, &Region::end);
    if (region == regions.end() || word < region->begin) continue;
    word += reinterpret_cast<uintptr_t>(copies[region - regions.begin()]) - region->begin;
  }
  std::memcpy(static_cast<void*>(&task), words, sizeof task);
  return task;
}

void serve(const Channel& host) {
  GuestContext context;
  Task task = host.receive<Task>();
  context.threads = host.receive<int>();
  const auto regions = host.receive_list<std::vector<Region>>();
  std::vector<char*> copies;
  for (const auto& [begin, end, _] : regions) {
    char* room = context.allocate<char>(end - begin + kMoveUnit);
    copies.push_back(room + (begin - reinterpret_cast<uintptr_t>(room)) % kMoveUnit);
    host.receive(copies.back(), end - begin);
  }
  task = relocated(task, regions, copies);
  std::vector<std::string> names;
  if (auto* plans = std::get_if<PlansTask>(&task)) plans->names = &names;

  try {
    pykernels_run(task, context);
  } catch (const std::exception& error) {
    return host.send_list(std::string(error.what()));
  }
  host.send_list(std::string());
  for (size_t i = 0; i < regions.size(); ++i) {
    if (regions[i].writable) host.send(copies[i], regions[i].end - regions[i].begin);
  }
  if (std::holds_alternative<PlansTask>(task)) {
    host.send_list(names.at(0));  // the CPU has one candidate
  } else if (std::holds_alternative<PackTask>(task)) {
    host.send(context.buffers.back().bytes);
    host.send(context.buffers.back().data, context.buffers.back().bytes);
  }
}

}  // namespace
}  // namespace pykernels::neon

int main() {
  try {
    for (;;) pykernels::neon::serve(pykernels::neon::Channel(STDIN_FILENO));
  } catch (const std::runtime_error&) {  // the tests have ended
  }
}
