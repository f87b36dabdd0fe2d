#include "cpu/machine.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <string>

namespace pykernels::cpu {
namespace {

Machine detect() {
  if (const char* name = std::getenv("PYKERNELS_CPU"); name && *name) {
    if (name == std::string("xeon")) return {.l2_bytes = 2 << 20};
    throw std::runtime_error(std::string("PYKERNELS_CPU must be xeon or empty, not ") + name);
  }
  Machine machine{.l2_bytes = 1 << 20};
#ifdef _SC_LEVEL2_CACHE_SIZE
  if (const int64_t bytes = sysconf(_SC_LEVEL2_CACHE_SIZE); bytes > 0) {
    machine.l2_bytes = std::clamp<int64_t>(bytes, 256 << 10, 2 << 20);
  }
#endif
  // For L3, sysconf gives the sum over all of a processor's chiplets.
  if (int64_t kilobytes;
      std::ifstream("/sys/devices/system/cpu/cpu0/cache/index3/size") >> kilobytes)
    machine.l3_bytes = std::min(machine.l3_bytes, kilobytes << 10);
#ifdef __AVX512F__
  // Intel's cores add on their multiply-add ports, and their bf16 dot product is no faster than
  // fp32.
  __builtin_cpu_init();
  machine.has_spare_adders = __builtin_cpu_is("amd");
  machine.has_bf16_dot = __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512bf16") &&
                         __builtin_cpu_supports("avx512vnni");
#endif
  return machine;
}

}  // namespace

const Machine& Machine::local() {
  static const Machine machine = detect();
  return machine;
}

Machine Machine::of(const Context& context) {
  Machine machine = local();
  machine.threads = context.threads;
  return machine;
}

}  // namespace pykernels::cpu
