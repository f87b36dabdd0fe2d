#include "cuda/conv_candidates.cuh"

#include <algorithm>

#include "cuda/backend.cuh"
#include "cuda/hopper/plan.cuh"

namespace pykernels::cuda {
namespace {

constexpr size_t kMostCandidates = 5;

// wgmma gives way to mma.sync where it does not apply, so several wishes may come to the same.
struct Wish {
  Loop direct, weight_grad;
  enum { kPlain, kOneStream, kOtherTile, kStaged } variant;
};

// Best first. They differ in what a count cannot settle, and always include mma.sync alone.
constexpr Wish kForwardWishes[] = {
    {Loop::kWgmma, Loop::kMma, Wish::kPlain},     {Loop::kWgmma, Loop::kMma, Wish::kOneStream},
    {Loop::kWgmma, Loop::kMma, Wish::kOtherTile}, {Loop::kWgmma, Loop::kMma, Wish::kStaged},
    {Loop::kMma, Loop::kMma, Wish::kPlain},       {Loop::kMma, Loop::kMma, Wish::kOtherTile}};
constexpr Wish kBackwardWishes[] = {
    {Loop::kWgmma, Loop::kWgmma, Wish::kPlain},  {Loop::kWgmma, Loop::kWgmma, Wish::kOneStream},
    {Loop::kWgmma, Loop::kWgmma, Wish::kStaged}, {Loop::kWgmma, Loop::kMma, Wish::kPlain},
    {Loop::kMma, Loop::kMma, Wish::kPlain},      {Loop::kMma, Loop::kMma, Wish::kOtherTile}};

const auto& wishes_for(const Products& products) {
  return products.input_grad || products.weight_grad ? kBackwardWishes : kForwardWishes;
}

bool uses_wgmma(const Candidate& candidate) {
  return (candidate.direct && candidate.direct->loop == Loop::kWgmma) ||
         (candidate.weight_grad && candidate.weight_grad->loop == Loop::kWgmma);
}

// The pixels of a folded input overlap, which a tensor map's may not.
Candidate grant(const Wish& wish, const Products& products, const Device& device) {
  const RowFold fold = plan_row_fold(products.shape);
  const bool other_tile = wish.variant == Wish::kOtherTile;
  Candidate candidate;
  auto& [direct, weight_grad] = candidate;
  if (products.input_grad || !products.weight_grad) {
    const DirectProblem problem = products.input_grad
                                      ? data_grad_problem(products.shape, products.gradient_tensors)
                                      : forward_problem(fold.shape);
    if (wish.direct == Loop::kWgmma && (products.input_grad || !fold.pays)) {
      direct = hopper::plan_direct(problem, device, other_tile, wish.variant == Wish::kOneStream);
    }
    if (!direct) direct = plan_direct(problem, device, other_tile);
  }
  if (products.weight_grad) {
    if (wish.weight_grad == Loop::kWgmma && !fold.pays) {
      weight_grad = hopper::plan_weight_grad(products.shape, device);
    }
    if (!weight_grad) weight_grad = plan_weight_grad(fold.shape, device, other_tile);
  }
  if (wish.variant == Wish::kStaged && uses_wgmma(candidate)) {
    if (direct) direct->loads_per_element = kMustStage;
    // The input of a 1x1 filter is loaded about once, and memory bounds such a layer.
    if (weight_grad) weight_grad->loads_per_gradient = kMustStage;
    if (weight_grad && products.shape.taps() > 1) weight_grad->loads_per_input = kMustStage;
  }
  return candidate;
}

std::string name_of(const Wish& wish, const Candidate& candidate) {
  std::string name;
  const auto add = [&](Loop loop, int rows, int columns) {
    name += name.empty() ? "" : " + ";
    name += loop == Loop::kWgmma ? "wgmma " : "mma ";
    name += std::to_string(rows) + "x" + std::to_string(columns);
  };
  if (const auto& plan = candidate.direct) {
    add(plan->loop, kTilePixels, plan->tile_columns);
    if (plan->loop == Loop::kMma) name += plan->halo ? " halo" : " gather";
    if (plan->one_stream) name += " one stream";
  }
  if (const auto& plan = candidate.weight_grad) {
    add(plan->loop, plan->tile_rows,
        plan->loop == Loop::kWgmma ? plan->blocks * hopper::kPatchChannels : kWideTile);
  }
  return wish.variant == Wish::kStaged && uses_wgmma(candidate) ? name + ", staged" : name;
}

// The wishes that give different candidates, with their names.
std::vector<Wish> list_wishes(const Products& products, const Device& device,
                              std::vector<std::string>& names) {
  std::vector<Wish> wishes;
  for (const Wish& wish : wishes_for(products)) {
    const std::string name = name_of(wish, grant(wish, products, device));
    if (std::count(names.begin(), names.end(), name)) continue;
    names.push_back(name);
    wishes.push_back(wish);
    if (wishes.size() == kMostCandidates) break;
  }
  return wishes;
}

}  // namespace

Candidate choose_candidate(const Products& products, const Device& device, int index) {
  if (index == 0) return grant(wishes_for(products)[0], products, device);
  std::vector<std::string> names;
  Products listed = products;
  listed.gradient_tensors = 2;
  return grant(list_wishes(listed, device, names).at(index), products, device);
}

void run(const PlansTask& task, Context& context) {
  list_wishes({task.shape, task.input_grad, task.weight_grad, 2}, Device::of(context), *task.names);
}

}  // namespace pykernels::cuda
