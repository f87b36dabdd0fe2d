// Elements of a parameter, for the per-channel steps of common/.
#pragma once

#include "cpu/vector.h"

namespace pykernels::cpu {

struct ParameterAccess {
  static PYKERNELS_INLINE float load(const Parameter& parameter, int64_t channel) {
    float value;
    with_type(parameter.dtype, [&]<class T>(T) PYKERNELS_LAMBDA {
      value = gather(static_cast<const T*>(parameter.data) + channel * parameter.stride, 0, 1)[0];
    });
    return value;
  }

  static PYKERNELS_INLINE void store(const Parameter& parameter, int64_t channel, float value) {
    with_type(parameter.dtype, [&]<class T>(T) PYKERNELS_LAMBDA {
      scatter(static_cast<T*>(parameter.data) + channel * parameter.stride, 0, broadcast(value), 1);
    });
  }
};

// A whole vector of channels.
struct VectorAccess {
  static PYKERNELS_INLINE Vec load(const Parameter& parameter, int64_t channel) {
    Vec value;
    with_type(parameter.dtype, [&]<class T>(T) PYKERNELS_LAMBDA {
      value = cpu::load(static_cast<const T*>(parameter.data) + channel);
    });
    return value;
  }

  static PYKERNELS_INLINE void store(const Parameter& parameter, int64_t channel, Vec value) {
    with_type(parameter.dtype, [&]<class T>(T) PYKERNELS_LAMBDA {
      cpu::store(static_cast<T*>(parameter.data) + channel, value);
    });
  }

  static PYKERNELS_INLINE Vec square_root(Vec v) { return cpu::square_root(v); }
};

// Calls step(access, channel) for whole vectors if the parameters are dense, and then for the rest.
template <class Step>
void for_each_channel(int64_t channels, std::initializer_list<Parameter> parameters, Step step) {
  bool is_dense = true;
  for (const Parameter& parameter : parameters) is_dense &= !parameter || parameter.stride == 1;
  int64_t channel = 0;
  for (; is_dense && channel + kLanes <= channels; channel += kLanes) step(VectorAccess{}, channel);
  for (; channel < channels; ++channel) step(ParameterAccess{}, channel);
}

}  // namespace pykernels::cpu
