// One call of an op: turns tensors into a task's plain fields, checking each, and runs the task.
// Every check comes before run(), so a refused call has written nothing.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <cstdlib>
#include <memory>
#include <optional>
#include <vector>

#include "common/backend.h"

namespace pykernels::ops {

using Argument = torch::stable::Tensor;
using Optional = std::optional<Argument>;
using Sizes = std::vector<int64_t>;
using SizesRef = torch::headeronly::IntHeaderOnlyArrayRef;

enum Access { kRead, kWrite };

inline Sizes sizes_of(const Argument& tensor) {
  const auto sizes = tensor.sizes();
  return {sizes.begin(), sizes.end()};
}

// The sizes and layout that a group of activations must have.
struct Activations {
  Sizes sizes;
  Extent extent;

  static Activations like(const Argument& tensor);
  static Activations channels_last(const Sizes& sizes, DType dtype);
};

// A Gate's tensors, as they stand in a schema.
struct GateArguments {
  Optional addend, source, source_affine, output;
  bool relu, accumulate;
  Optional affine_grad;
};

class Call final : public Context {
 public:
  // `first` decides the device.
  explicit Call(const Argument& first) : Call(first.device()) {}
  explicit Call(torch::stable::Device device);

  // An absent argument gives an empty field.
  Tensor tensor(const char* name, const Optional& argument, const Activations& expected,
                Access access = kRead);
  Table table(const char* name, const Optional& argument, int64_t rows, int64_t channels,
              Access access = kRead);
  Parameter parameter(const char* name, const Optional& argument, int64_t channels,
                      Access access = kRead);
  Weights weights(const char* name, const Optional& argument, const WindowShape& shape,
                  Access access = kRead);
  void* dense(const char* name, const Optional& argument, SizesRef sizes,
              torch::headeronly::ScalarType type, Access access);

  Normalized normalized(const char* name, const Optional& x, const Optional& affine,
                        const Activations& expected);
  Gradient gradient(const Argument& grad, const Optional& z, const Optional& slopes,
                    const Activations& expected);
  Gate gate(const GateArguments& arguments, const Activations& expected);

  void run(const Task& task);
  Argument run_for_last_allocation(const Task& task);

  void* allocate_bytes(size_t bytes) override;
  void run_workers(int workers, void (*body)(int, void*), void* state) override;

 private:
  void* admit(const char* name, const Argument& tensor, SizesRef sizes, Access access);

  torch::stable::Device device_;
  bool needs_tensors_ = !device_.is_cpu();  // for all scratch memory
  std::vector<Argument> scratch_;
  std::vector<std::unique_ptr<void, void (*)(void*)>> small_scratch_;
};

DType dtype_of(const char* name, const Argument& tensor);

// Fresh outputs cost more in page faults than in arithmetic. Huge pages cut the faults 512-fold.
void prefer_huge_pages(const void* data, size_t bytes);

// For an op that would overwrite values which it has yet to read.
inline void check_apart(const char* name, Tensor out, Tensor input) {
  STD_TORCH_CHECK(!out || out.data != input.data, name, " shares its memory with an input");
}

// Registers one list of implementations for both devices.
#define PYKERNELS_IMPLEMENT(implement)                           \
  STABLE_TORCH_LIBRARY_IMPL(pykernels, CPU, m) { implement(m); } \
  STABLE_TORCH_LIBRARY_IMPL(pykernels, CUDA, m) { implement(m); }

}  // namespace pykernels::ops
