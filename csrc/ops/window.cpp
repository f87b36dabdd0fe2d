// The ops that slide a window: convolutions and pools. common/tasks.h says what each computes.
#include "ops/window.h"

#include "ops/call.h"

namespace pykernels::ops {
namespace {

Axis make_axis(int64_t input, int64_t taps, int64_t stride, int64_t padding, int64_t dilation) {
  STD_TORCH_CHECK(taps > 0, "the kernel size must be positive");
  STD_TORCH_CHECK(stride > 0 && stride <= kLongestStep, "stride must be from 1 to ", kLongestStep);
  STD_TORCH_CHECK(padding >= 0 && padding <= kLongestStep, "padding must be from 0 to ",
                  kLongestStep);
  STD_TORCH_CHECK(dilation > 0 && dilation <= kLongestStep, "dilation must be from 1 to ",
                  kLongestStep);
  STD_TORCH_CHECK(input + 2 * padding > 0 && (input + 2 * padding - 1) / dilation >= taps - 1,
                  "the kernel is larger than the padded input");
  const int64_t output = (input + 2 * padding - (taps - 1) * dilation - 1) / stride + 1;
  return {input, output, taps, stride, padding, taps > 1 ? dilation : 1};
}

struct Window {
  WindowShape shape;
  Activations in, out;

  Window(DType dtype, const Sizes& x, int64_t out_channels, const Sizes& kernel,
         const Sizes& stride, const Sizes& padding, const Dilation& dilation = {}) {
    STD_TORCH_CHECK(!dilation || dilation->size() == 2, "dilation must have two values");
    STD_TORCH_CHECK(kernel.size() == 2 && stride.size() == 2 && padding.size() == 2,
                    "kernel, stride and padding must have two values each");
    shape = {dtype,
             x[0],
             x[1],
             out_channels,
             make_axis(x[2], kernel[0], stride[0], padding[0], dilation ? (*dilation)[0] : 1),
             make_axis(x[3], kernel[1], stride[1], padding[1], dilation ? (*dilation)[1] : 1)};
    in = Activations::channels_last(x, dtype);
    out = Activations::channels_last(
        {shape.batch, out_channels, shape.height.output, shape.width.output}, shape.dtype);
  }

  static Window of_conv(DType dtype, const Sizes& x, const Sizes& weight, const Sizes& stride,
                        const Sizes& padding, const Dilation& dilation, int64_t groups,
                        bool is_cpu) {
    STD_TORCH_CHECK(x.size() == 4 && weight.size() == 4, "x and weight must have four dimensions");
    STD_TORCH_CHECK(groups > 0 && x[1] % groups == 0 && weight[0] % groups == 0,
                    "groups must divide the channels of x and of the output");
    STD_TORCH_CHECK(is_cpu || (groups == 1 && !dilation), "only the CPU takes groups and dilation");
    Window window{dtype, x, weight[0], {weight[2], weight[3]}, stride, padding, dilation};
    window.shape.groups = groups;
    return window;
  }

  static Window of_conv(const Argument& x, const Argument& weight, const Sizes& stride,
                        const Sizes& padding, const Dilation& dilation, int64_t groups) {
    return of_conv(dtype_of("x", x), sizes_of(x), sizes_of(weight), stride, padding, dilation,
                   groups, x.is_cpu());
  }

  static Window of_pool(const Argument& x, const Sizes& kernel, const Sizes& stride,
                        const Sizes& padding, bool average) {
    STD_TORCH_CHECK(x.dim() == 4, "x must have four dimensions");
    Window window(dtype_of("x", x), sizes_of(x), x.size(1), kernel, stride, padding);
    STD_TORCH_CHECK(window.shape.taps() <= kMostPoolTaps, "a pool may have ", kMostPoolTaps,
                    " taps at most");
    STD_TORCH_CHECK(2 * padding[0] <= kernel[0] && 2 * padding[1] <= kernel[1],
                    "padding may be half the kernel size at most");
    STD_TORCH_CHECK(!average || padding[0] + padding[1] == 0, "an average pool takes no padding");
    return window;
  }

  bool is_depthwise() const {
    if (shape.groups == 1 || shape.groups != shape.in_channels ||
        shape.groups != shape.out_channels || shape.height.dilation > 1 || shape.width.dilation > 1)
      return false;
    for (const Axis& axis : {shape.height, shape.width})
      STD_TORCH_CHECK(axis.padding < axis.taps, "depthwise padding must be less than the kernel");
    return true;
  }

  void check_packs() const {
    STD_TORCH_CHECK(!is_depthwise(), "a depthwise filter has no packed form");
  }

  Weights weights(Call& call, const char* name, const Optional& argument,
                  Access access = kRead) const {
    WindowShape of_group = shape;
    of_group.in_channels /= shape.groups;
    return call.weights(name, argument, of_group, access);
  }

  uint8_t* winners(Call& call, const Optional& argument, Access access) const {
    const Sizes sizes{shape.batch, shape.height.output, shape.width.output, shape.out_channels};
    return static_cast<uint8_t*>(
        call.dense("winners", argument, sizes, torch::headeronly::ScalarType::Byte, access));
  }
};

// x gives the device and the type of the activations.
Argument pack(Argument x, Argument weight, Sizes stride, Sizes padding, Dilation dilation,
              int64_t groups) {
  Call call(x);
  const Window window = Window::of_conv(x, weight, stride, padding, dilation, groups);
  window.check_packs();
  return call.run_for_last_allocation(
      PackTask{window.shape, window.weights(call, "weight", weight)});
}

Packed packed_weights(Call& call, const Optional& packed) {
  if (!packed) return {};
  const int64_t bytes = packed->numel();
  const void* data =
      call.dense("packed", packed, {bytes}, torch::headeronly::ScalarType::Byte, kRead);
  STD_TORCH_CHECK(packed->storage_offset() == 0, "packed may not be a slice");
  return {data, bytes};
}

std::vector<std::string> plans_of(Call& call, const WindowShape& shape, bool input_grad,
                                  bool weight_grad) {
  std::vector<std::string> names;
  call.run(PlansTask{shape, input_grad, weight_grad, &names});
  return names;
}

// Every convolution has a plan 0.
int checked_plan(Call& call, int64_t plan, const WindowShape& shape, bool input_grad = false,
                 bool weight_grad = false) {
  const int64_t count = plan == 0 ? 1 : plans_of(call, shape, input_grad, weight_grad).size();
  STD_TORCH_CHECK(plan >= 0 && plan < count, "plan must be from 0 to ", count - 1,
                  " for this convolution, not ", plan);
  return plan;
}

void conv(Argument x, Optional affine, bool relu, Argument weight, Optional packed, Sizes stride,
          Sizes padding, Optional out_affine, Optional residual, bool out_relu, Optional moments,
          Argument out, int64_t plan, Dilation dilation, int64_t groups) {
  STD_TORCH_CHECK(!moments || !(out_affine || residual || out_relu),
                  "moments exclude out_affine, residual and out_relu");
  Call call(x);
  const Window window = Window::of_conv(x, weight, stride, padding, dilation, groups);
  const int64_t channels = window.shape.out_channels;
  const ConvTask task{window.shape,
                      call.normalized("x", x, affine, window.in),
                      relu,
                      window.weights(call, "weight", weight),
                      packed_weights(call, packed),
                      call.table("moments", moments, kMomentsRows, channels, kWrite),
                      call.table("out_affine", out_affine, kAffineRows, channels),
                      call.tensor("residual", residual, window.out),
                      out_relu,
                      call.tensor("out", out, window.out, kWrite),
                      checked_plan(call, plan, window.shape)};
  check_apart("out", task.out, task.input.x);
  if (packed) window.check_packs();
  call.run(window.is_depthwise() ? Task(DepthwiseTask{task}) : Task(task));
}

void conv_grad(Argument grad, Optional z, Optional slopes, Argument x, Optional affine, bool relu,
               Argument weight, Sizes stride, Sizes padding, Optional addend, Optional source,
               Optional source_affine, Optional output, bool gate_relu, bool accumulate,
               Optional affine_grad, Optional input_grad, Optional weight_grad, int64_t plan,
               Dilation dilation, int64_t groups) {
  STD_TORCH_CHECK(input_grad || !affine_grad, "affine_grad needs input_grad");
  Call call(x);
  const Window window = Window::of_conv(x, weight, stride, padding, dilation, groups);
  const ConvGradTask task{
      window.shape,
      call.normalized("x", x, affine, window.in),
      relu,
      window.weights(call, "weight", weight),
      call.gradient(grad, z, slopes, window.out),
      call.gate({addend, source, source_affine, output, gate_relu, accumulate, affine_grad},
                window.in),
      call.tensor("input_grad", input_grad, window.in, kWrite),
      window.weights(call, "weight_grad", weight_grad, kWrite),
      checked_plan(call, plan, window.shape, input_grad.has_value(), weight_grad.has_value())};
  check_apart("input_grad", task.input_grad, task.gradient.grad);
  check_apart("input_grad", task.input_grad, task.gradient.z);
  if (weight_grad) check_apart("input_grad", task.input_grad, task.input.x);
  call.run(window.is_depthwise() ? Task(DepthwiseGradTask{task}) : Task(task));
}

void pool(Argument x, Optional affine, bool relu, Sizes kernel, Sizes stride, Sizes padding,
          bool average, Optional winners, Argument out) {
  STD_TORCH_CHECK(!average || !winners, "an average pool has no winners");
  Call call(x);
  const Window window = Window::of_pool(x, kernel, stride, padding, average);
  const PoolTask task{window.shape,
                      call.normalized("x", x, affine, window.in),
                      relu,
                      average,
                      call.tensor("out", out, window.out, kWrite),
                      window.winners(call, winners, kWrite)};
  check_apart("out", task.out, task.input.x);
  call.run(task);
}

void pool_grad(Argument grad, Optional winners, Sizes kernel, Sizes stride, Sizes padding,
               Optional addend, Optional source, Optional source_affine, Optional output, bool relu,
               bool accumulate, Optional affine_grad, Argument out) {
  Call call(grad);
  const Window window = Window::of_pool(out, kernel, stride, padding, !winners);
  const PoolGradTask task{
      window.shape, call.tensor("grad", grad, window.out), window.winners(call, winners, kRead),
      call.gate({addend, source, source_affine, output, relu, accumulate, affine_grad}, window.in),
      call.tensor("out", out, window.in, kWrite)};
  check_apart("out", task.out, task.grad);
  call.run(task);
}

template <class Library>
void implement(Library& m) {
  m.impl("pack", TORCH_BOX(&pack));
  m.impl("conv", TORCH_BOX(&conv));
  m.impl("conv_grad", TORCH_BOX(&conv_grad));
  m.impl("pool", TORCH_BOX(&pool));
  m.impl("pool_grad", TORCH_BOX(&pool_grad));
}

}  // namespace

std::vector<std::string> conv_plans(int cuda_device, DType dtype, const Sizes& x,
                                    const Sizes& weight, const Sizes& stride, const Sizes& padding,
                                    const Dilation& dilation, int64_t groups, bool input_grad,
                                    bool weight_grad) {
  using torch::headeronly::DeviceType;
  const Window window =
      Window::of_conv(dtype, x, weight, stride, padding, dilation, groups, cuda_device < 0);
  STD_TORCH_CHECK(window.shape.in_pixels() > 0 && x[1] > 0 && weight[0] > 0,
                  "x or weight is empty");
  Call call({cuda_device < 0 ? DeviceType::CPU : DeviceType::CUDA, cuda_device});
  return plans_of(call, window.shape, input_grad, weight_grad);
}

STABLE_TORCH_LIBRARY_FRAGMENT(pykernels, m) {
  m.def(
      "pack(Tensor x, Tensor weight, int[] stride, int[] padding, int[]? dilation=None, int "
      "groups=1) -> Tensor");
  m.def(
      "conv(Tensor x, Tensor? affine, bool relu, Tensor weight, Tensor? packed, int[] stride, "
      "int[] padding, Tensor? out_affine, Tensor? residual, bool out_relu, Tensor(a!)? moments, "
      "Tensor(b!) out, int plan=0, int[]? dilation=None, int groups=1) -> ()");
  m.def(
      "conv_grad(Tensor grad, Tensor? z, Tensor? slopes, Tensor x, Tensor? affine, bool relu, "
      "Tensor weight, int[] stride, int[] padding, Tensor? addend, Tensor? source, "
      "Tensor? source_affine, Tensor? output, bool gate_relu, bool accumulate, "
      "Tensor(a!)? affine_grad, Tensor(b!)? input_grad, Tensor(c!)? weight_grad, int plan=0, "
      "int[]? dilation=None, int groups=1) -> ()");
  m.def(
      "pool(Tensor x, Tensor? affine, bool relu, int[] kernel, int[] stride, int[] padding, "
      "bool average, Tensor(a!)? winners, Tensor(b!) out) -> ()");
  m.def(
      "pool_grad(Tensor grad, Tensor? winners, int[] kernel, int[] stride, int[] padding, "
      "Tensor? addend, Tensor? source, Tensor? source_affine, Tensor? output, bool relu, "
      "bool accumulate, Tensor(a!)? affine_grad, Tensor(b!) out) -> ()");
}

PYKERNELS_IMPLEMENT(implement)

}  // namespace pykernels::ops
