// The host side of every kernel: the device's limits, checked launches and 32-bit indices.
// Nothing is remembered between calls, so threads and devices share no state.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdlib>
#include <initializer_list>
#include <stdexcept>
#include <string>

#include "common/backend.h"
#include "common/phases.h"
#include "cuda/vector.cuh"

namespace pykernels::cuda {

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("pykernels: ") + action + ": " + cudaGetErrorString(status) +
                           " (" + cudaGetErrorName(status) + ")");
}

inline int driver_version() {
  int version = 0;
  check(cudaDriverGetVersion(&version), "querying the driver");
  return version;
}

inline bool variable_is(const char* name, char value) {
  const char* text = std::getenv(name);
  return text && *text == value;
}

// A forced JIT loads the oldest architecture's PTX, which lacks all that is particular to sm_90.
inline bool hopper_is_allowed() {
  return !variable_is("PYKERNELS_HOPPER", '0') && !variable_is("CUDA_FORCE_PTX_JIT", '1');
}

// All that a plan may know about a GPU.
struct Device {
  int processors;
  int shared_bytes;  // the most that one block can ask for
  bool hopper;       // it is an sm_90, and this build has sm_90a code, as setup.py compiles sm_90

  static Device of(const Context& context) {
    const auto attribute = [&](cudaDeviceAttr which) {
      int value = 0;
      check(cudaDeviceGetAttribute(&value, which, context.device), "querying the device");
      return value;
    };
    constexpr int kTargets[] = {__CUDA_ARCH_LIST__};
    return {attribute(cudaDevAttrMultiProcessorCount),
            attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
            std::count(std::begin(kTargets), std::end(kTargets), 900) > 0 &&
                attribute(cudaDevAttrComputeCapabilityMajor) == 9 &&
                attribute(cudaDevAttrComputeCapabilityMinor) == 0 && hopper_is_allowed()};
  }
};

// Offsets are 64-bit, but kernels count blocks, channels and a window's pixels in 32 bits.
inline int to_index(int64_t count) {
  if (count > INT32_MAX) {
    throw std::runtime_error(
        "pykernels: the CUDA kernels count pixels and channels up to 2^31, "
        "but this call has " +
        std::to_string(count));
  }
  return static_cast<int>(count);
}

struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  int layers = 1;  // gridDim.y
};

template <class... Arguments>
void launch(Context& context, void (*kernel)(Arguments...), const Grid& grid,
            const Arguments&... arguments) {
  constexpr int kSharedBytesWithoutAsking = 48 << 10;
  const Device device = Device::of(context);
  if (grid.shared_bytes > kSharedBytesWithoutAsking) {
    // Always the device's limit: a smaller value could undercut another thread's launch.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               device.shared_bytes),
          "reserving shared memory");
  }
  // Most launches take only microseconds, so the next one's start is worth overlapping with them.
  // CUDA graphs capture such a dependency from 12.3 on.
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(to_index(grid.blocks), grid.layers);
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = static_cast<cudaStream_t>(context.stream);
  config.attrs = &overlap;
  config.numAttrs = device.hopper && std::min(driver_version(), CUDART_VERSION) >= 12030;
  void* pointers[] = {const_cast<Arguments*>(&arguments)...};
  check(cudaLaunchKernelExC(&config, reinterpret_cast<const void*>(kernel), pointers),
        "launching a kernel");
}

inline int element_bytes(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }
inline int chunk_elements(DType dtype) { return kChunkBytes / element_bytes(dtype); }

// Whether every row of every tensor that is present starts a chunk.
inline bool rows_are_aligned(DType dtype, std::initializer_list<Tensor> tensors) {
  for (const Tensor& tensor : tensors) {
    if (tensor && !(is_chunk_aligned(tensor.data) && tensor.stride % chunk_elements(dtype) == 0)) {
      return false;
    }
  }
  return true;
}

// Division of numbers below 2^31 by a multiplication (Granlund and Montgomery).
struct Divisor {
  uint32_t value, multiplier, shift;

  struct Result {
    uint32_t quotient, remainder;
  };

  static Divisor of(int64_t divisor) {
    const uint64_t value = to_index(divisor);
    uint32_t shift = 0;
    while ((uint64_t{1} << shift) < value) ++shift;
    const uint64_t multiplier = (((uint64_t{1} << shift) - value) << 32) / value + 1;
    return {static_cast<uint32_t>(value), static_cast<uint32_t>(multiplier), shift};
  }

  PYKERNELS_DEVICE Result divide(uint32_t n) const {
    const uint32_t quotient = (__umulhi(n, multiplier) + n) >> shift;
    return {quotient, n - quotient * value};
  }
};

// Splits a pixel's index in a batch of images.
struct Raster {
  Divisor height, width;

  struct Position {
    uint32_t image;
    int y, x;
  };

  static Raster of(int64_t height, int64_t width) {
    return {Divisor::of(height), Divisor::of(width)};
  }

  PYKERNELS_DEVICE Position position(uint32_t pixel) const {
    const auto [line, x] = width.divide(pixel);
    const auto [image, y] = height.divide(line);
    return {image, static_cast<int>(y), static_cast<int>(x)};
  }
};

}  // namespace pykernels::cuda
