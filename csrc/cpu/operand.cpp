#include "cpu/operand.h"

#include "cpu/packing.h"

namespace pykernels::cpu {
namespace {

// Goes through the channels of one tap after another.
struct TapCursor {
  Range channels;
  int64_t channel = channels.begin;

  // Calls body(value) with the next vector's function of a pixel. Says whether the tap is over.
  template <class Reader, class Body>
  PYKERNELS_INLINE bool next(Reader reader, Body body) {
    const int64_t left = channels.end - channel;
    if constexpr (kMasksAreFree) {
      body(reader(channel, Partial(std::min<int64_t>(left, kLanes))));
    } else {
      left >= kLanes ? body(reader(channel, Full{})) : body(reader(channel, Partial(left)));
    }
    channel = left > kLanes ? channel + kLanes : channels.begin;
    return left <= kLanes;
  }
};

template <bool kBFloat16, class Reader>
void pack_windows(const Reader reader, const PixelTable table, Range channels, Factor factor) {
  if (factor.by_rows) {
    return pack_rows<kBFloat16>(factor, [&](const int64_t* rows) PYKERNELS_LAMBDA {
      // Past the last row of the factor, the table repeats it.
      return [&, cursor = TapCursor{channels},
              pixels = table.data + rows[0]](auto body) PYKERNELS_MUTABLE_LAMBDA {
        const bool ends_tap = cursor.next(reader, [&](auto value) PYKERNELS_LAMBDA {
          body([&](int i) PYKERNELS_LAMBDA { return pixels[i] < 0 ? Vec{} : value(pixels[i]); });
        });
        if (ends_tap) pixels += table.tap_pitch;
      };
    });
  }
  pack_columns<kBFloat16>(factor, [&, cursor = TapCursor{channels},
                                   pixels = table.data](auto body) PYKERNELS_MUTABLE_LAMBDA {
    const bool ends_tap = cursor.next(reader, [&](auto value) PYKERNELS_LAMBDA {
      body([value, pixels](int64_t i)
               PYKERNELS_LAMBDA { return pixels[i] < 0 ? Vec{} : value(pixels[i]); });
    });
    if (ends_tap) pixels += table.tap_pitch;
  });
}

}  // namespace

void Operand::pack(PixelTable table, Range channels, const Factor& factor) const {
  visit([&]<class T>(T, auto reader) {
    if constexpr (std::is_same_v<T, BFloat16>) {
      with_width(factor,
                 [&](auto is_bf16) { pack_windows<is_bf16()>(reader, table, channels, factor); });
    } else {
      pack_windows<false>(reader, table, channels, factor);
    }
  });
}

void Operand::read(const PixelRun run, const Range channels, float* const out) const {
  const int64_t pitch = channels.size();
  if (is_copied() && run.step * x_.stride == pitch) {  // as one long pixel
    return with_type(dtype_, [&]<class T>(T) {
      const T* from = static_cast<const T*>(x_.data) + run.first * x_.stride + channels.begin;
      for_each_vector(run.count * pitch, [&](int64_t i, auto lanes) PYKERNELS_LAMBDA {
        store(out + i, load(from + i, lanes));
      });
    });
  }
  visit([=](auto, auto reader) {
    for_each_vector(pitch, [&](int64_t offset, auto lanes) PYKERNELS_LAMBDA {
      const auto value = reader(channels.begin + offset, lanes);
      for (int64_t i = 0; i < run.count; ++i)
        store(out + i * pitch + offset, value(run.first + i * run.step));
    });
  });
}

}  // namespace pykernels::cpu
