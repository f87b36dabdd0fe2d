// The ops of batch norm. common/tasks.h says what each computes. Like all our ops they write into
// tensors that the caller provides, so an output can be a channel slice of a wider buffer.
#include "ops/norm.h"

namespace pykernels::ops {
namespace {

int64_t table_channels(const Argument& affine) {
  STD_TORCH_CHECK(affine.dim() == 2, "the affine table must have two dimensions");
  return affine.size(1);
}

void moments(Argument x, Argument moments) {
  Call call(x);
  const auto like = Activations::like(x);
  call.run(MomentsTask{like.extent, call.tensor("x", x, like),
                       call.table("moments", moments, kMomentsRows, like.extent.channels, kWrite)});
}

AffineTask affine_task(Call& call, const Optional& weight, const Optional& bias,
                       const Optional& conv_bias, const Optional& running_mean,
                       const Optional& running_var, Access running_access, double eps,
                       const Argument& affine) {
  STD_TORCH_CHECK(running_mean.has_value() == running_var.has_value(),
                  "running_mean and running_var must be given together");
  AffineTask task{};
  const int64_t channels = task.channels = table_channels(affine);
  task.running_mean = call.parameter("running_mean", running_mean, channels, running_access);
  task.running_var = call.parameter("running_var", running_var, channels, running_access);
  task.weight = call.parameter("weight", weight, channels);
  task.bias = call.parameter("bias", bias, channels);
  task.conv_bias = call.parameter("conv_bias", conv_bias, channels);
  task.eps = eps;
  task.affine = call.table("the affine table", affine, kAffineRows, channels, kWrite);
  return task;
}

void batch_affine(Argument moments, int64_t count, Optional weight, Optional bias,
                  Optional conv_bias, Optional running_mean, Optional running_var, Optional batches,
                  std::optional<double> momentum, double eps, Argument affine) {
  Call call(moments);
  AffineTask task = batch_affine_task(call, count, weight, bias, conv_bias, running_mean,
                                      running_var, batches, momentum, eps, affine);
  task.moments = call.table("moments", moments, kMomentsRows, task.channels);
  call.run(task);
}

void running_affine(Optional weight, Optional bias, Optional conv_bias, Argument running_mean,
                    Argument running_var, double eps, Argument affine) {
  Call call(affine);
  call.run(
      affine_task(call, weight, bias, conv_bias, running_mean, running_var, kRead, eps, affine));
}

void affine_grad(Argument affine, Optional affine_grad, int64_t count, bool batch_statistics,
                 bool accumulate, Optional slopes, Optional weight_grad, Optional bias_grad,
                 Optional conv_bias_grad) {
  Call call(affine);
  call.run(affine_grad_task(call, affine, affine_grad, count, batch_statistics, accumulate, slopes,
                            weight_grad, bias_grad, conv_bias_grad));
}

void activate(Argument x, Optional affine, Optional residual, Optional residual_affine, bool relu,
              Argument out) {
  Call call(x);
  const auto like = Activations::like(x);
  call.run(ActivateTask{like.extent, call.normalized("x", x, affine, like),
                        call.normalized("residual", residual, residual_affine, like), relu,
                        call.tensor("out", out, like, kWrite)});
}

void gate(Argument grad, Optional addend, Optional source, Optional source_affine, Optional output,
          bool relu, bool accumulate, Optional affine_grad, Optional out) {
  STD_TORCH_CHECK(out || (affine_grad && !accumulate), "gate has nothing to write to");
  Call call(grad);
  const auto like = Activations::like(grad);
  call.run(GateTask{
      like.extent, call.tensor("grad", grad, like),
      call.gate({addend, source, source_affine, output, relu, accumulate, affine_grad}, like),
      call.tensor("out", out, like, kWrite)});
}

void norm_grad(Argument grad, Optional z, Argument slopes, Optional relu_affine, Argument out) {
  STD_TORCH_CHECK(z || !relu_affine, "relu_affine needs z");
  Call call(grad);
  const auto like = Activations::like(grad);
  call.run(NormGradTask{like.extent, call.gradient(grad, z, slopes, like),
                        call.table("relu_affine", relu_affine, kAffineRows, like.extent.channels),
                        call.tensor("out", out, like, kWrite)});
}

Nonlinearity nonlinearity(int64_t kind, double low, double high) {
  STD_TORCH_CHECK(kind >= 0 && kind < kNonlinearityKinds, "there is no function number ", kind);
  return {NonlinearityKind(kind), float(low), float(high)};
}

void nonlinear(Argument x, Optional affine, int64_t kind, double low, double high, Argument out) {
  Call call(x);
  const auto like = Activations::like(x);
  call.run(NonlinearTask{like.extent, call.normalized("x", x, affine, like),
                         nonlinearity(kind, low, high), call.tensor("out", out, like, kWrite)});
}

void nonlinear_grad(Argument grad, Argument x, Optional affine, int64_t kind, double low,
                    double high, Optional affine_grad, Argument out) {
  Call call(grad);
  const auto like = Activations::like(grad);
  call.run(NonlinearGradTask{like.extent, call.tensor("grad", grad, like),
                             nonlinearity(kind, low, high),
                             call.gate({{}, x, affine, {}, false, false, affine_grad}, like),
                             call.tensor("out", out, like, kWrite)});
}

void transpose(Argument x, Argument out) {
  Call call(x);
  const auto from = Activations::like(x);
  auto to = from;
  to.extent.planar = !from.extent.planar;
  const TransposeTask task{from.extent, call.tensor("x", x, from),
                           call.tensor("out", out, to, kWrite)};
  check_apart("out", task.out, task.x);
  call.run(task);
}

template <class Library>
void implement(Library& m) {
  m.impl("moments", TORCH_BOX(&moments));
  m.impl("batch_affine", TORCH_BOX(&batch_affine));
  m.impl("running_affine", TORCH_BOX(&running_affine));
  m.impl("affine_grad", TORCH_BOX(&affine_grad));
  m.impl("activate", TORCH_BOX(&activate));
  m.impl("gate", TORCH_BOX(&gate));
  m.impl("norm_grad", TORCH_BOX(&norm_grad));
  m.impl("nonlinear", TORCH_BOX(&nonlinear));
  m.impl("nonlinear_grad", TORCH_BOX(&nonlinear_grad));
  m.impl("transpose", TORCH_BOX(&transpose));
}

}  // namespace

AffineTask batch_affine_task(Call& call, int64_t count, const Optional& weight,
                             const Optional& bias, const Optional& conv_bias,
                             const Optional& running_mean, const Optional& running_var,
                             const Optional& batches, std::optional<double> momentum, double eps,
                             const Argument& affine) {
  STD_TORCH_CHECK(count > 1, "batch statistics need more than 1 value per channel");
  STD_TORCH_CHECK(momentum || batches, "a cumulative average needs the number of batches");
  AffineTask task =
      affine_task(call, weight, bias, conv_bias, running_mean, running_var, kWrite, eps, affine);
  task.count = count;
  task.batches = static_cast<int64_t*>(
      call.dense("num_batches_tracked", batches, {}, torch::headeronly::ScalarType::Long, kWrite));
  task.momentum = momentum.value_or(0);
  task.cumulative = !momentum;
  return task;
}

AffineGradTask affine_grad_task(Call& call, const Argument& affine, const Optional& affine_grad,
                                int64_t count, bool batch_statistics, bool accumulate,
                                const Optional& slopes, const Optional& weight_grad,
                                const Optional& bias_grad, const Optional& conv_bias_grad) {
  STD_TORCH_CHECK(count > 0, "count must be positive");
  const int64_t channels = table_channels(affine);
  return {channels,
          count,
          call.table("the affine table", affine, kAffineRows, channels),
          call.table("affine_grad", affine_grad, kAffineRows, channels),
          batch_statistics,
          accumulate,
          call.table("slopes", slopes, kSlopesRows, channels, kWrite),
          call.parameter("weight_grad", weight_grad, channels, kWrite),
          call.parameter("bias_grad", bias_grad, channels, kWrite),
          call.parameter("conv_bias_grad", conv_bias_grad, channels, kWrite)};
}

STABLE_TORCH_LIBRARY_FRAGMENT(pykernels, m) {
  m.def("moments(Tensor x, Tensor(a!) moments) -> ()");
  m.def(
      "batch_affine(Tensor moments, SymInt count, Tensor? weight, Tensor? bias, Tensor? conv_bias, "
      "Tensor(a!)? running_mean, Tensor(b!)? running_var, Tensor(c!)? batches, float? momentum, "
      "float eps, Tensor(d!) affine) -> ()");
  m.def(
      "running_affine(Tensor? weight, Tensor? bias, Tensor? conv_bias, Tensor running_mean, "
      "Tensor running_var, float eps, Tensor(a!) affine) -> ()");
  m.def(
      "affine_grad(Tensor affine, Tensor? affine_grad, SymInt count, bool batch_statistics, "
      "bool accumulate, Tensor(a!)? slopes, Tensor(b!)? weight_grad, Tensor(c!)? bias_grad, "
      "Tensor(d!)? conv_bias_grad) -> ()");
  m.def(
      "activate(Tensor x, Tensor? affine, Tensor? residual, Tensor? residual_affine, bool relu, "
      "Tensor(a!) out) -> ()");
  m.def(
      "gate(Tensor grad, Tensor? addend, Tensor? source, Tensor? source_affine, Tensor? output, "
      "bool relu, bool accumulate, Tensor(a!)? affine_grad, Tensor(b!)? out) -> ()");
  m.def(
      "norm_grad(Tensor grad, Tensor? z, Tensor slopes, Tensor? relu_affine, Tensor(a!) out) "
      "-> ()");
  m.def(
      "nonlinear(Tensor x, Tensor? affine, int kind, float low, float high, Tensor(a!) out) -> ()");
  m.def(
      "nonlinear_grad(Tensor grad, Tensor x, Tensor? affine, int kind, float low, float high, "
      "Tensor(a!)? affine_grad, Tensor(b!) out) -> ()");
  m.def("transpose(Tensor x, Tensor(a!) out) -> ()");
}

PYKERNELS_IMPLEMENT(implement)

}  // namespace pykernels::ops
