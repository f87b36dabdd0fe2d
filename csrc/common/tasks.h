// The contract between the op layer and a backend (one per instruction set, one for CUDA).
//
// A task is one primitive with checked arguments: raw pointers and plain structs. A backend may
// assume that sizes agree and that no extent is zero. It may assume no alignment beyond the
// element's own. A null pointer switches its part off. Arithmetic is fp32 or wider.
#pragma once

#include <cstdint>
#include <string>
#include <type_traits>
#include <variant>
#include <vector>

#ifdef __CUDACC__
#define PYKERNELS_SHARED __host__ __device__ __forceinline__
#else
#define PYKERNELS_SHARED inline
#endif

namespace pykernels {

enum class DType { kFloat32, kBFloat16, kFloat16 };

// The sizes, type and layout that all activations of a pointwise task share.
//   channels-last: element (n, c, i) is at (n * plane + i) * stride + c
//   planar:        element (n, c, i) is at n * stride + c * plane + i
struct Extent {
  DType dtype;
  bool planar;
  int64_t batch, channels, plane;

  PYKERNELS_SHARED int64_t pixels() const { return batch * plane; }
};

// Activations. Each has its own stride, so it can be a channel slice of a wider buffer.
struct Tensor {
  void* data = nullptr;
  int64_t stride = 0;

  PYKERNELS_SHARED explicit operator bool() const { return data != nullptr; }
};

// A few fp32 numbers per channel: one row for each, named by the enums below.
struct Table {
  float* data = nullptr;
  int64_t pitch = 0;

  PYKERNELS_SHARED explicit operator bool() const { return data != nullptr; }
  PYKERNELS_SHARED float* operator[](int64_t row) const { return data + row * pitch; }
};
enum MomentsRow { kMean, kVariance, kMomentsRows };  // the variance is the biased one
enum AffineRow { kCenter, kScale, kShift, kInverseStd, kAffineRows };
enum SlopesRow { kPivot, kSlope, kOffset, kGain, kSlopesRows };

// A parameter or buffer of a batch norm, in the type that the user keeps it in.
struct Parameter {
  void* data = nullptr;
  int64_t stride = 0;
  DType dtype = DType::kFloat32;

  PYKERNELS_SHARED explicit operator bool() const { return data != nullptr; }
};

// Convolution weights or their gradient, in any type and layout.
struct Weights {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t out_stride = 0, in_stride = 0, row_stride = 0, column_stride = 0;

  PYKERNELS_SHARED explicit operator bool() const { return data != nullptr; }
};

// Computed on load: (x - center) * scale + shift, or x itself without an affine table.
struct Normalized {
  Tensor x;
  Table affine;
};

// Computed on load: the gradient at a batch norm's input z, from `grad` at its output.
//   grad * gain + (z - pivot) * slope + offset;  without z, grad * gain;  without slopes, grad.
struct Gradient {
  Tensor grad, z;
  Table slopes;
};

// Applied on store: takes a gradient v back through the ReLU that follows a batch norm.
//   g = v + addend, then with `relu`, zero where y <= 0 (so a NaN lets the gradient through).
// y is `output` where given, and otherwise the normalised `source`.
struct Gate {
  Tensor addend;
  Normalized source;
  Tensor output;
  bool relu = false;
  bool accumulate = false;  // out += g * source's scale, instead of out = g
  Table affine_grad;        // out: kScale = sum(g * (x - center)), kShift = sum(g), other rows 0
};

// One direction of a sliding window:
//   input position = output position * stride + tap * dilation - padding
struct Axis {
  int64_t input, output, taps, stride, padding;
  int64_t dilation = 1;
};

// Convolutions and pools are channels-last. A pool has as many channels out as in. Only the CPU's
// ConvTask, ConvGradTask, PackTask and PlansTask take dilation and groups.
struct WindowShape {
  DType dtype;
  int64_t batch, in_channels, out_channels;
  Axis height, width;
  int64_t groups = 1;

  PYKERNELS_SHARED int64_t in_pixels() const { return batch * height.input * width.input; }
  PYKERNELS_SHARED int64_t out_pixels() const { return batch * height.output * width.output; }
  PYKERNELS_SHARED int64_t taps() const { return height.taps * width.taps; }
};

// Mean and variance of each channel. A constant channel gives exactly that constant and 0.
struct MomentsTask {
  Extent extent;
  Tensor x;
  Table moments;
};

// The per-channel step of a batch norm; channel_math.h has the arithmetic.
struct AffineTask {
  int64_t channels, count;
  Table moments;  // without them, the running statistics normalise and nothing is updated
  Parameter weight, bias, conv_bias, running_mean, running_var;
  int64_t* batches;  // advanced by one, after every channel has read it
  float momentum;    // unused if `cumulative`
  bool cumulative;
  float eps;
  Table affine;
};

// The per-channel step backward; channel_math.h has the arithmetic.
struct AffineGradTask {
  int64_t channels, count;
  Table affine, affine_grad;
  bool batch_statistics;
  bool accumulate;  // add to the slope and offset rows, and leave the other two alone
  Table slopes;
  Parameter weight_grad, bias_grad, conv_bias_grad;
};

// out = relu(input + residual). A NaN survives the ReLU.
struct ActivateTask {
  Extent extent;
  Normalized input, residual;
  bool relu;
  Tensor out;
};

// The gate on its own. Without `out` it only sums.
struct GateTask {
  Extent extent;
  Tensor grad;
  Gate gate;
  Tensor out;
};

// out = gradient. With `relu_affine` (which needs z), `grad` first counts as zero wherever z
// normalised by that table is <= 0.
struct NormGradTask {
  Extent extent;
  Gradient gradient;
  Table relu_affine;
  Tensor out;
};

// An activation function other than ReLU; nonlinearity.h has the arithmetic.
enum NonlinearityKind { kHardtanh, kLeakyRelu, kSilu, kHardswish, kNonlinearityKinds };
struct Nonlinearity {
  NonlinearityKind kind;
  float low, high;  // hardtanh's bounds; `low` is also a leaky ReLU's slope
};

// out = function(input)
struct NonlinearTask {
  Extent extent;
  Normalized input;
  Nonlinearity function;
  Tensor out;
};

// out = grad * function'(the gate's source). The gate has only that source and its sums.
struct NonlinearGradTask {
  Extent extent;
  Tensor grad;
  Nonlinearity function;
  Gate gate;
  Tensor out;
};

// Copies x, laid out as `extent` says, into the other layout.
struct TransposeTask {
  Extent extent;
  Tensor x, out;
};

// out = pool(relu(input)). The maximum skips padding, prefers the first of equal values and any
// NaN to a number. The average has no padding. A window has at most 256 taps.
struct PoolTask {
  WindowShape shape;
  Normalized input;
  bool relu, average;
  Tensor out;
  uint8_t* winners;  // optional; dense [out pixel][channel]: tap row * width.taps + tap column
};

// out = gate(gradient of the pool's input). Without winners, the pool was an average.
struct PoolGradTask {
  WindowShape shape;
  Tensor grad;
  const uint8_t* winners;
  Gate gate;
  Tensor out;
};

// Weights in the form that one backend's forward convolution reads.
struct Packed {
  const void* data = nullptr;
  int64_t bytes = 0;

  explicit operator bool() const { return data != nullptr; }
};

// The result is the task's last allocation. It suits any batch, image size and padding.
struct PackTask {
  WindowShape shape;
  Weights weights;
};

// z = conv(relu(input)), padded with zeros after the ReLU. Then one of two endings:
//   with `moments`: out = z, and the moments are those of z as stored, that is, rounded;
//   otherwise:      out = out_relu(out_affine(z) + residual).
// On a GPU, fp32 is multiplied as TF32.
struct ConvTask {
  WindowShape shape;
  Normalized input;
  bool relu;
  Weights weights;
  Packed packed;  // optional: PackTask's result for these weights; the backend checks its size
  Table moments;
  Table out_affine;
  Tensor residual;
  bool out_relu;
  Tensor out;
  int plan = 0;  // one of PlansTask's candidates
};

// Both gradients of ConvTask's z, so that a plan can share work between them. Either may be off.
struct ConvGradTask {
  WindowShape shape;
  Normalized input;
  bool relu;
  Weights weights;
  Gradient gradient;
  Gate gate;
  Tensor input_grad;  // through the gate
  Weights weight_grad;
  int plan = 0;
};

// The same with one filter for each channel, and less padding than taps. Only the CPU has them.
struct DepthwiseTask : ConvTask {};
struct DepthwiseGradTask : ConvGradTask {};

// Names a few ways to run a ConvGradTask with these gradients or, with neither, a ConvTask. The
// best by the backend's cost model comes first. Nothing runs and nothing is allocated.
struct PlansTask {
  WindowShape shape;
  bool input_grad, weight_grad;
  std::vector<std::string>* names;
};

// The three tasks below are the algebra of a 1x1 convolution whose output is never stored, which
// pykernels/widening.py derives. Their matrices are tables, with a row for each of the filter's.

// out = relu(input), and a table that takes the mean off it, whether read as affine or as slopes.
// Without `out`, the input is x itself.
struct CenterTask {
  Extent extent;
  Normalized input;
  bool relu;
  Tensor out;
  Table centering;
};

// The batch norm's step, with moments that follow from the Gram matrix of the centered input. Its
// affine table is for the convolution of the centered input.
struct WideningTask {
  int64_t in_channels;
  Weights weights;
  Table gram, centering;
  AffineTask norm;  // without moments
  Weights rounded;  // out: the weights in the activations' type
  Table spread;     // out: rounded * gram
  Table identity;   // out: an affine table that changes nothing
};

// Its step backward, from products = grad^T input and the gradient's sum in sums[kShift].
struct WideningGradTask {
  int64_t in_channels;
  Weights rounded;
  Table products, spread, centering, sums;
  AffineGradTask norm;  // without affine_grad
  Weights weight_grad;
  // Out, and optional: the part of the input's gradient that passes through the statistics is the
  // convolution of the input by `feedback`, in the type of `rounded`, and then this table.
  Weights feedback;
  Table feedback_affine;
};

using Task = std::variant<MomentsTask, AffineTask, AffineGradTask, ActivateTask, GateTask,
                          NormGradTask, TransposeTask, PoolTask, PoolGradTask, PackTask, ConvTask,
                          ConvGradTask, PlansTask, CenterTask, WideningTask, WideningGradTask,
                          NonlinearTask, NonlinearGradTask, DepthwiseTask, DepthwiseGradTask>;

}  // namespace pykernels
