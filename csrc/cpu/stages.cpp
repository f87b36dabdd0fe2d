#include "cpu/stages.h"

#include "cpu/scratch.h"

namespace pykernels::cpu {

constexpr int64_t kSharedSums = 8192;  // splits times channels

Sums::Sums(Context& context, int64_t splits, int rows, int64_t channels)
    : context_(&context),
      splits_(splits),
      channels_(channels),
      pitch_(round_up(channels, 16) + 8),
      split_pitch_(rows * pitch_ + kRowGapBytes / sizeof(double)),
      data_(splits ? context.allocate<double>(splits * split_pitch_) : nullptr) {
  // Where it repays waking them, the threads that will add to the sums clear them.
  const auto clear = [&](int64_t split, int) { std::fill_n(row(split, 0), rows * pitch_, 0.); };
  if (splits * channels >= kSharedSums) {
    run_jobs(context, splits, clear);
  } else {
    for (int64_t split = 0; split < splits; ++split) clear(split, 0);
  }
}

template <class Body>
void Sums::for_each_part(Body body) const {
  const int64_t parts = std::min<int64_t>(splits_ * channels_ / kSharedSums, context_->threads);
  if (parts <= 1) return body(Range{0, channels_});
  const int64_t size = round_up(ceil_div(channels_, parts), 16);
  run_jobs(*context_, ceil_div(channels_, size),
           [&](int64_t part, int) { body(Range{0, channels_}.block(part, size)); });
}

void MomentSums::finish(Table moments) const {
  // Chan's merge of (count, mean, sum of squared deviations), into split 0's rows.
  for_each_part([&](Range channels) {
    double *mean = row(0, kSum), *deviations = row(0, kSquares), total = 0;
    for (int64_t split = 0; split < splits_; ++split) {
      const double count = *row(split, kCount);
      if (count == 0) continue;
      const double *sums = row(split, kSum), *squares = row(split, kSquares);
      const float* pivots = reinterpret_cast<const float*>(row(split, kPivots));
      const double weight = count / (total + count), inverse = 1 / count;
      for (int64_t c = channels.begin; c < channels.end; ++c) {
        const double own_mean = pivots[c] + sums[c] * inverse;
        const double own_deviations = squares[c] - sums[c] * sums[c] * inverse;
        const double gap = own_mean - mean[c];
        deviations[c] = own_deviations + (total ? deviations[c] + gap * gap * total * weight : 0);
        mean[c] = total ? mean[c] + gap * weight : own_mean;
      }
      total += count;
    }
    for (int64_t c = channels.begin; c < channels.end; ++c) {
      moments[kMean][c] = mean[c];
      moments[kVariance][c] = deviations[c] / total;
    }
  });
}

GateStage::GateStage(Context& context, int64_t splits, int64_t channels, const Gate& gate,
                     Tensor out, bool streams)
    : Sums(context, gate.affine_grad ? splits : 0, kRows, channels),
      gate_(gate),
      out_(out),
      streams_(streams) {}

void GateStage::finish() const {
  if (!gate_.affine_grad) return;
  for_each_part([&](Range channels) {
    const int64_t begin = channels.begin, end = channels.end;
    for (const auto& [which, destination] :
         {std::pair{kSum, kShift}, std::pair{kProducts, kScale}}) {
      double* total = row(0, which);
      for (int64_t split = 1; split < splits_; ++split) {
        for (int64_t c = begin; c < end; ++c) total[c] += row(split, which)[c];
      }
      std::copy(total + begin, total + end, gate_.affine_grad[destination] + begin);
    }
  });
  std::fill_n(gate_.affine_grad[kCenter], channels_, 0.f);
  std::fill_n(gate_.affine_grad[kInverseStd], channels_, 0.f);
}

}  // namespace pykernels::cpu
