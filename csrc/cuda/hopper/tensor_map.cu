#include "cuda/hopper/tensor_map.cuh"

namespace pykernels::cuda::hopper {
namespace {

constexpr int kElementBytes = 2;

// Asking the runtime for the driver's functions saves linking to the driver.
template <class Function>
Function* driver_function(const char* name) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault), name);
#else
  check(cudaGetDriverEntryPoint(name, &function, cudaEnableDefault), name);
#endif
  check(function ? cudaSuccess : cudaErrorCallRequiresNewerDriver, name);
  return reinterpret_cast<Function*>(function);
}

}  // namespace

// The driver needs a current context, and a thread of autograd may have launched nothing yet. One
// that is current must stay so: cudaSetDevice would put the primary one in a green one's place.
TensorMaps::TensorMaps(const Context& context) {
  static const auto get_current = driver_function<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  CUcontext current = nullptr;
  if (get_current(&current) != CUDA_SUCCESS || !current) {
    check(cudaSetDevice(context.device), "selecting the device");
  }
}

CUtensorMap TensorMaps::matrix(const Rows& rows, int64_t pixels, int box_channels, int box_pixels,
                               bool swizzled) const {
  return encode(rows.data,
                {{rows.channels, kElementBytes, box_channels}, {pixels, rows.pitch, box_pixels}},
                swizzled);
}

CUtensorMap TensorMaps::patches(const Rows& rows, const Taps& taps, const PatchShape& shape) const {
  if (!taps.strided()) return matrix(rows, taps.pixels, kPatchChannels, shape.box_lines, true);
  const int64_t row_pitch = rows.pitch * taps.column_stride * taps.width;
  return encode(rows.data,
                {{rows.channels, kElementBytes, kPatchChannels},
                 {taps.column_stride, rows.pitch, 1},
                 {taps.width, rows.pitch * taps.column_stride, taps.width},
                 {taps.row_stride, row_pitch, 1},
                 {taps.pixels / taps.width, row_pitch * taps.row_stride, shape.box_lines}},
                true);
}

CUtensorMap TensorMaps::encode(const void* data, std::initializer_list<Dimension> dimensions,
                               bool swizzled) const {
  static const auto encode_tiled =
      driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  cuuint64_t sizes[5], strides[5];
  cuuint32_t box[5], steps[5], rank = 0;
  int64_t last_offset = 0;
  for (const Dimension& dimension : dimensions) {
    sizes[rank] = dimension.size, strides[rank] = dimension.stride;
    box[rank] = dimension.box, steps[rank++] = 1;
    last_offset += (dimension.size - 1) * dimension.stride;
  }
  const CUtensorMapSwizzle swizzle = !swizzled                  ? CU_TENSOR_MAP_SWIZZLE_NONE
                                     : box[0] == kPatchChannels ? CU_TENSOR_MAP_SWIZZLE_128B
                                                                : CU_TENSOR_MAP_SWIZZLE_64B;
  // Not the result itself: GCC does not always align the temporary that receives one.
  CUtensorMap aligned[1];
  CUtensorMap& map = aligned[0];
  const CUresult status =
      encode_tiled(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, rank, const_cast<void*>(data), sizes,
                   strides + 1, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                   CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("pykernels: cuTensorMapEncodeTiled failed with CUresult " +
                             std::to_string(status));
  }
  // CUTLASS and Triton both clear this bit for small tensors, under drivers up to CUDA 13.1.
  if (driver_version() <= 13010 && last_offset < 128 << 10) map.opaque[1] &= ~(uint64_t{1} << 21);
  return map;
}

}  // namespace pykernels::cuda::hopper
