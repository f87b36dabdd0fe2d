// pykernels._C: what is not a tensor op. Importing it also registers torch.ops.pykernels.
#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "ops/backends.h"
#include "ops/call.h"
#include "ops/program.h"
#include "ops/watch.h"
#include "ops/window.h"

namespace {

// Best first. setup.py has the matching compiler flags.
std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
#ifdef __x86_64__
  // Every processor with AVX2 and FMA also has F16C.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    names.push_back("avx512");
  }
  if (avx2) names.push_back("avx2");
#endif
  names.push_back("generic");
  return names;
}

void bind_replay(pybind11::module_& module) {
  using namespace pykernels::ops;
  pybind11::class_<Captured>(module, "Captured").def("addresses", [](const Captured& captured) {
    std::vector<uintptr_t> addresses;
    for (const pykernels::Buffer& buffer : captured.buffers)
      addresses.push_back(reinterpret_cast<uintptr_t>(buffer.data));
    return addresses;
  });
  module.def("capture", &capture);
  pybind11::class_<Program>(module, "Program")
      .def(pybind11::init<std::vector<Program::Step>>())
      .def("run", &Program::run, pybind11::call_guard<pybind11::gil_scoped_release>());
  module.def("contents_of", &contents_of);
  module.def("still_hold", &still_hold);
  module.def("prefer_huge_pages", [](uintptr_t address, size_t bytes) {
    prefer_huge_pages(reinterpret_cast<void*>(address), bytes);
  });
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  module.def("instruction_sets", &instruction_sets);
  module.def("load_backend", &pykernels::ops::load_backend);
  pybind11::enum_<pykernels::DType>(module, "DType")
      .value("float32", pykernels::DType::kFloat32)
      .value("bfloat16", pykernels::DType::kBFloat16)
      .value("float16", pykernels::DType::kFloat16);
  module.def("conv_plans", &pykernels::ops::conv_plans);
  bind_replay(module);
  module.attr("longest_step") = pykernels::ops::kLongestStep;
  module.attr("most_pool_taps") = pykernels::ops::kMostPoolTaps;
  module.attr("compiler") = __VERSION__;
  module.attr("cuda_architectures") = PYBIND11_TOSTRING(PYKERNELS_CUDA_ARCHITECTURES);
}
