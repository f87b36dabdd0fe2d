// Shows AddressSanitizer what it cannot see for itself. In any other build this is nothing.
#pragma once

#include <cstddef>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace pykernels::cpu {

#ifdef __SANITIZE_ADDRESS__
constexpr bool kSanitized = true;

inline void forbid(const void* data, size_t bytes) { __asan_poison_memory_region(data, bytes); }
inline void allow(const void* data, size_t bytes) { __asan_unpoison_memory_region(data, bytes); }

// For masked and streaming instructions, which the compiler does not instrument.
[[gnu::noinline]] inline void check_access(const void* data, size_t bytes) {
  if (void* wrong = __asan_region_is_poisoned(const_cast<void*>(data), bytes)) {
    static_cast<void>(*static_cast<volatile char*>(wrong));
  }
}
#else
constexpr bool kSanitized = false;

inline void forbid(const void*, size_t) {}
inline void allow(const void*, size_t) {}
inline void check_access(const void*, size_t) {}
#endif

}  // namespace pykernels::cpu
