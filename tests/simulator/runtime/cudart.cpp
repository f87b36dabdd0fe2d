// Stands in for the CUDA runtime. A function that is missing here fails the link.
//
// Work is done at once, whatever its stream, and errors leave as exceptions: so no call ever has an
// error code to return.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstring>
#include <stdexcept>

#include "hopper.h"

using namespace simulator;

namespace {

constexpr int kReservedSharedBytes = 1024;  // for each block

struct Configuration {
  dim3 grid, block;
  size_t shared_bytes;
  void* stream;
};
thread_local Configuration configuration;

// By the address of the host stub. Stubs register in any order with the kernels themselves.
std::map<const void*, std::string>& symbols() {
  static std::map<const void*, std::string> all;
  return all;
}

Kernel& kernel_of(const void* stub) { return kernels().at(symbols().at(stub)); }

Dimensions dimensions(dim3 size) { return {size.x, size.y, size.z}; }

[[noreturn]] void refuse(const std::string& what, int number) {
  throw std::runtime_error(what + " " + std::to_string(number) + " is not modelled");
}

// A new thread has no context. Its first launch makes one current, and so does cudaSetDevice.
thread_local bool has_context = false;

CUresult get_current_context(CUcontext* context) {
  *context = has_context ? reinterpret_cast<CUcontext>(&has_context) : nullptr;
  return CUDA_SUCCESS;
}

template <class... Arguments>
auto encode_in_context(int (*)(Arguments...)) {
  return +[](Arguments... arguments) -> int {
    return has_context ? encode_tensor_map(arguments...) : CUDA_ERROR_INVALID_CONTEXT;
  };
}

int device_attribute(cudaDeviceAttr attribute) {
  switch (attribute) {
    case cudaDevAttrMultiProcessorCount:
      return simulator_settings.multiprocessors;
    case cudaDevAttrMaxSharedMemoryPerBlock:
      return kDefaultSharedLimit;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      return simulator_settings.shared_memory_limit;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
      return simulator_settings.shared_memory_limit + kReservedSharedBytes;
    case cudaDevAttrComputeCapabilityMajor:
      return simulator_settings.capability / 10;
    case cudaDevAttrComputeCapabilityMinor:
      return simulator_settings.capability % 10;
    default:
      refuse("device attribute", attribute);
  }
}

}  // namespace

extern "C" {

cudaError_t cudaLaunchKernel(const void* stub, dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t) {
  has_context = true;
  run({kernel_of(stub), dimensions(grid), dimensions(block), shared_bytes, arguments,
       task_buffers()});
  return cudaSuccess;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* stub,
                                void** arguments) {
  has_context = true;
  bool overlaps = false;
  for (unsigned i = 0; i < config->numAttrs; ++i) {
    const cudaLaunchAttribute& attribute = config->attrs[i];
    if (attribute.id != cudaLaunchAttributeProgrammaticStreamSerialization ||
        simulator_settings.capability < 90) {
      refuse("launch attribute", attribute.id);
    }
    overlaps = attribute.val.programmaticStreamSerializationAllowed;
  }
  run({kernel_of(stub), dimensions(config->gridDim), dimensions(config->blockDim),
       config->dynamicSmemBytes, arguments, task_buffers(), overlaps});
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* stub, cudaFuncAttribute attribute, int value) {
  if (attribute == cudaFuncAttributeMaxDynamicSharedMemorySize) {
    limit_dynamic_shared(kernel_of(stub), value);
  } else if (attribute != cudaFuncAttributePreferredSharedMemoryCarveout) {
    refuse("function attribute", attribute);
  }
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = device_attribute(attribute);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t) {
  const Buffer* buffer = find_buffer(task_buffers(), u64(data), bytes, true);
  if (!buffer || !buffer->writable) {
    throw std::runtime_error("cudaMemsetAsync: out of bounds or read-only");
  }
  std::memset(data, value, bytes);
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int) {
  if (has_context) throw std::runtime_error("cudaSetDevice would replace the program's context");
  has_context = true;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

#if CUDART_VERSION >= 12050
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
#else
cudaError_t cudaGetDriverEntryPoint(const char* name, void** function,
#endif
                                             unsigned long long, cudaDriverEntryPointQueryResult*) {
  if (std::strcmp(name, "cuTensorMapEncodeTiled") == 0) {
    *function = reinterpret_cast<void*>(encode_in_context(encode_tensor_map));
  } else if (std::strcmp(name, "cuCtxGetCurrent") == 0) {
    *function = reinterpret_cast<void*>(get_current_context);
  } else {
    refuse(name, CUDART_VERSION);
  }
  return cudaSuccess;
}

cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorName(cudaError_t) { return "cudaSuccess"; }
const char* cudaGetErrorString(cudaError_t) { return "no error"; }

// The rest is what nvcc's generated code calls, to register kernels and to launch with <<<>>>.

void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar(void**, char*, char*, const char*, int, size_t, int, int) {}

void __cudaRegisterFunction(void**, const char* stub, char*, const char* symbol, int, uint3*,
                            uint3*, dim3*, dim3*, int*) {
  symbols()[stub] = symbol;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, void* stream) {
  configuration = {grid, block, shared_bytes, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes,
                                       void** stream) {
  *grid = configuration.grid;
  *block = configuration.block;
  *shared_bytes = configuration.shared_bytes;
  *stream = configuration.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** handle, const void* stub) {
  *handle = stub;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* handle, dim3 grid, dim3 block, void** arguments,
                               size_t shared_bytes, cudaStream_t stream) {
  return cudaLaunchKernel(handle, grid, block, arguments, shared_bytes, stream);
}

}  // extern "C"
