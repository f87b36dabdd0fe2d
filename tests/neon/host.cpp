// The backend that the tests load. PYKERNELS_GUEST is the command that starts guest.cpp.
#include <spawn.h>
#include <sys/socket.h>

#include <algorithm>
#include <mutex>

#include "channel.h"

namespace pykernels::neon {
namespace {

Channel start_guest() {
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
    throw std::runtime_error("no socket for the emulator");
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
  const char* command[] = {"sh", "-c", PYKERNELS_GUEST, nullptr};
  posix_spawnp(nullptr, "sh", &actions, nullptr, const_cast<char**>(command), environ);
  posix_spawn_file_actions_destroy(&actions);
  close(ends[1]);  // so that reading fails if the guest did not start
  return Channel(ends[0]);
}

// Slices of one tensor overlap, and have to go on doing so.
std::vector<Region> regions_of(std::vector<Buffer> buffers) {
  std::ranges::sort(buffers, {}, &Buffer::data);
  std::vector<Region> regions;
  for (const Buffer& buffer : buffers) {
    const uintptr_t begin = reinterpret_cast<uintptr_t>(buffer.data);
    if (regions.empty() || begin >= regions.back().end) regions.push_back({begin, begin, false});
    regions.back().end = std::max(regions.back().end, begin + buffer.bytes);
    regions.back().writable |= buffer.writable;
  }
  return regions;
}

void run(const Task& task, Context& context) {
  static std::mutex one_task_at_a_time;
  const std::lock_guard lock(one_task_at_a_time);
  static const Channel guest = start_guest();

  const std::vector<Region> regions = regions_of(context.buffers);
  guest.send(task);
  guest.send(context.threads);
  guest.send_list(regions);
  for (const auto& [begin, end, _] : regions) guest.send((void*)begin, end - begin);

  if (const auto error = guest.receive_list<std::string>(); !error.empty())
    throw std::runtime_error(error);
  for (const auto& [begin, end, writable] : regions) {
    if (writable) guest.receive((void*)begin, end - begin);
  }
  if (const auto* plans = std::get_if<PlansTask>(&task)) {
    *plans->names = {guest.receive_list<std::string>()};
  } else if (std::holds_alternative<PackTask>(task)) {
    const size_t bytes = guest.receive<size_t>();
    guest.receive(context.allocate_bytes(bytes), bytes);
  }
}

}  // namespace
}  // namespace pykernels::neon

void pykernels_run(const pykernels::Task& task, pykernels::Context& context) {
  pykernels::neon::run(task, context);
}
