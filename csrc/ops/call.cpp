#include "ops/call.h"

#include <sys/mman.h>
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <string>

#include "ops/backends.h"
#include "ops/program.h"

namespace pykernels::ops {
namespace {

using torch::headeronly::ScalarType;

// Up to here, making a tensor costs more than using its memory does.
constexpr size_t kSmallScratchBytes = 256 << 10;
constexpr size_t kUsualBuffers = 16;

std::string to_text(SizesRef sizes) {
  std::string text;
  for (int64_t size : sizes) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

// The stride of Tensor in tasks.h, if the tensor can be read in this layout. The strides of
// dimensions of size 1 mean nothing.
std::optional<int64_t> stride_in_layout(const Argument& tensor, bool planar) {
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  const size_t dims = sizes.size(), dense_dims = planar ? dims - 1 : 1;
  std::optional<int64_t> stride;
  int64_t expected = 1;
  for (size_t i = 0; i < dims; ++i) {  // innermost first
    const size_t dim = planar || i == dims - 1 ? dims - 1 - i : i == 0 ? 1 : dims - i;
    if (sizes[dim] == 1) continue;
    if (i >= dense_dims && !stride && strides[dim] >= expected) stride = expected = strides[dim];
    if (strides[dim] != expected) return std::nullopt;
    expected *= sizes[dim];
  }
  return stride.value_or(expected);
}

}  // namespace

void prefer_huge_pages([[maybe_unused]] const void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t address = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = (address + kHugePage - 1) & -kHugePage;
  const uintptr_t end = (address + bytes) & -kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

DType dtype_of(const char* name, const Argument& tensor) {
  const ScalarType type = tensor.scalar_type();
  if (type == ScalarType::BFloat16) return DType::kBFloat16;
  if (type == ScalarType::Half) return DType::kFloat16;
  STD_TORCH_CHECK(type == ScalarType::Float, name, " must be float32, bfloat16 or float16, not ",
                  type);
  return DType::kFloat32;
}

Activations Activations::channels_last(const Sizes& sizes, DType dtype) {
  STD_TORCH_CHECK(sizes.size() >= 2, "activations need a batch and a channel dimension");
  int64_t plane = 1;
  for (size_t dim = 2; dim < sizes.size(); ++dim) plane *= sizes[dim];
  return {sizes, {dtype, false, sizes[0], sizes[1], plane}};
}

Activations Activations::like(const Argument& tensor) {
  Activations result = channels_last(sizes_of(tensor), dtype_of("the input", tensor));
  result.extent.planar = result.extent.plane > 1 && stride_in_layout(tensor, true);
  return result;
}

Call::Call(torch::stable::Device device) : device_(device) {
  threads = torch::stable::get_num_threads();
  buffers.reserve(kUsualBuffers);
}

void* Call::admit(const char* name, const Argument& tensor, SizesRef sizes, Access access) {
  STD_TORCH_CHECK(tensor.device() == device_, name, " is on another device than the input");
  STD_TORCH_CHECK(tensor.sizes().equals(sizes), name, " has sizes ", to_text(tensor.sizes()),
                  ", expected ", to_text(sizes));
  STD_TORCH_CHECK(tensor.numel() > 0, name, " is empty");
  const auto strides = tensor.strides();
  int64_t span = 1;
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    STD_TORCH_CHECK(access == kRead || sizes[dim] == 1 || strides[dim] > 0, name,
                    " is written to, so it may not be expanded");
    span += (sizes[dim] - 1) * strides[dim];
  }
  void* data =
      access == kWrite ? tensor.mutable_data_ptr() : const_cast<void*>(tensor.const_data_ptr());
  const int64_t element_size = tensor.element_size();
  int64_t stored = 0;
  aoti_torch_get_storage_size(tensor.get(), &stored);
  STD_TORCH_CHECK(data != nullptr && (tensor.storage_offset() + span) * element_size <= stored,
                  name, " has no storage, or too little");
  buffers.push_back({data, size_t(span * element_size), access == kWrite});
  if (access == kWrite && device_.is_cpu()) prefer_huge_pages(data, buffers.back().bytes);
  return data;
}

Tensor Call::tensor(const char* name, const Optional& argument, const Activations& expected,
                    Access access) {
  if (!argument) return {};
  void* data = admit(name, *argument, expected.sizes, access);
  STD_TORCH_CHECK(dtype_of(name, *argument) == expected.extent.dtype, name,
                  " has another dtype than the input");
  const auto stride = stride_in_layout(*argument, expected.extent.planar);
  STD_TORCH_CHECK(stride, name, " must be ",
                  expected.extent.planar ? "contiguous" : "channels-last",
                  ", or a channel slice of such a tensor");
  return {data, *stride};
}

Table Call::table(const char* name, const Optional& argument, int64_t rows, int64_t channels,
                  Access access) {
  if (!argument) return {};
  void* data = admit(name, *argument, {rows, channels}, access);
  STD_TORCH_CHECK(argument->scalar_type() == ScalarType::Float, name, " must be float32");
  STD_TORCH_CHECK(channels == 1 || argument->stride(1) == 1, name, " must have contiguous rows");
  return {static_cast<float*>(data), argument->stride(0)};
}

Parameter Call::parameter(const char* name, const Optional& argument, int64_t channels,
                          Access access) {
  if (!argument) return {};
  void* data = admit(name, *argument, {channels}, access);
  return {data, argument->stride(0), dtype_of(name, *argument)};
}

Weights Call::weights(const char* name, const Optional& argument, const WindowShape& shape,
                      Access access) {
  if (!argument) return {};
  void* data =
      admit(name, *argument,
            {shape.out_channels, shape.in_channels, shape.height.taps, shape.width.taps}, access);
  const auto strides = argument->strides();
  return {data, dtype_of(name, *argument), strides[0], strides[1], strides[2], strides[3]};
}

void* Call::dense(const char* name, const Optional& argument, SizesRef sizes, ScalarType type,
                  Access access) {
  if (!argument) return nullptr;
  void* data = admit(name, *argument, sizes, access);
  STD_TORCH_CHECK(argument->scalar_type() == type && argument->is_contiguous(), name,
                  " must be contiguous and of type ", type);
  return data;
}

Normalized Call::normalized(const char* name, const Optional& x, const Optional& affine,
                            const Activations& expected) {
  STD_TORCH_CHECK(x || !affine, "an affine table was given without its ", name);
  return {tensor(name, x, expected),
          table("the affine table", affine, kAffineRows, expected.extent.channels)};
}

Gradient Call::gradient(const Argument& grad, const Optional& z, const Optional& slopes,
                        const Activations& expected) {
  STD_TORCH_CHECK(slopes || !z, "z was given without slopes");
  return {tensor("grad", grad, expected), tensor("z", z, expected),
          table("slopes", slopes, kSlopesRows, expected.extent.channels)};
}

Gate Call::gate(const GateArguments& gate, const Activations& expected) {
  STD_TORCH_CHECK(!gate.relu || gate.source || gate.output, "relu needs a source or an output");
  STD_TORCH_CHECK(gate.source_affine || !(gate.affine_grad || gate.accumulate),
                  "affine_grad and accumulate need an affine table");
  return {tensor("addend", gate.addend, expected),
          normalized("source", gate.source, gate.source_affine, expected),
          tensor("output", gate.output, expected),
          gate.relu,
          gate.accumulate,
          table("affine_grad", gate.affine_grad, kAffineRows, expected.extent.channels, kWrite)};
}

void Call::run(const Task& task) {
  const Backend backend = current_backend(device_.is_cuda());
  std::optional<torch::stable::accelerator::DeviceGuard> guard;
  if (device_.is_cuda()) {
    device = device_.index();
    guard.emplace(device);
    stream = current_cuda_stream(device);
  } else {
    offer_for_capture(task, buffers);
  }
  backend(task, *this);
}

Argument Call::run_for_last_allocation(const Task& task) {
  needs_tensors_ = true;
  run(task);
  return scratch_.back();
}

void* Call::allocate_bytes(size_t bytes) {
  if (!needs_tensors_ && bytes <= kSmallScratchBytes) {
    if (void* data; posix_memalign(&data, 64, std::max<size_t>(bytes, 1)) == 0) {
      small_scratch_.emplace_back(data, std::free);
      buffers.push_back({data, bytes, true});
      return data;
    }
  }
  const Sizes sizes{std::max<int64_t>(bytes, 1)};
  try {
    scratch_.push_back(torch::stable::empty(sizes, ScalarType::Byte, std::nullopt, device_));
  } catch (const std::exception& error) {
    // The stable ABI drops the exception's type. ops.py restores it by these first words.
    throw std::runtime_error(std::string(device_.is_cuda() ? "CUDA" : "CPU") +
                             " out of memory. pykernels tried to allocate " +
                             std::to_string(bytes) + " bytes of scratch memory: " + error.what());
  }
  return admit("scratch memory", scratch_.back(), sizes, kWrite);
}

void Call::run_workers(int workers, void (*body)(int, void*), void* state) {
  if (workers == 1) return body(0, state);
  torch::stable::parallel_for(0, workers, 1, [&](int64_t begin, int64_t end) {
    for (int64_t worker = begin; worker < end; ++worker) body(worker, state);
  });
}

}  // namespace pykernels::ops
