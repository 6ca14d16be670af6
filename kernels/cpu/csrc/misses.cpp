#include "misses.hpp"

#include <algorithm>

namespace rapidmoe {

template <class Experts>
void MissPass::run(Passes& passes, const HeldLayer<Experts>& layer, const Selection& asked, const float* inputs,
                   float* outputs, int32_t* refined, const Pause& pause) {
  const Experts& bases = *layer.bases;
  const int rows = asked.rows, width = bases.width;
  const int64_t hidden = bases.hidden;
  whole_.clear();
  for (const Record& record : asked.records)
    if (record.weight != 0)
      whole_.push_back({record.row, record.expert, record.weight, record.threshold, int(whole_.size()) * width, width});
  std::fill_n(refined, rows, 0);
  if (whole_.empty()) return void(std::fill_n(outputs, rows * hidden, 0.f));

  const size_t entries = whole_.size() * width;
  float *gate = gate_.reserve(entries), *up = up_.reserve(entries), *activations = activations_.reserve(entries);
  const int32_t* neurons = neurons_.reserve(entries);
  auto& pass = passes.of(bases);
  pass.gate_up(bases, {rows, whole_, nullptr}, inputs, gate, up, pause);
  chosen_ = whole_;
  pool_.run(whole_.size(), [&](int miss, int thread) { choose(layer, miss, thread); });
  if (!std::ranges::any_of(chosen_, &Record::count))
    return pass.down(bases, {rows, whole_, nullptr}, activations, outputs, pause);

  float *corrected = corrected_.reserve(entries), *from_residuals = from_residuals_.reserve(rows * hidden);
  pass.refine(*layer.residuals, {rows, chosen_, neurons}, inputs, gate, up, corrected, from_residuals, pause);
  if constexpr (std::is_same_v<Experts, CodedExperts>)
    pool_.run(chosen_.size(), [&](int miss, int) {
      const Record& record = chosen_[miss];
      for (int entry = record.first; entry < record.first + record.count; ++entry)
        activations[record.first + neurons[entry]] = corrected[entry];
    });
  pass.down(bases, {rows, whole_, nullptr}, activations, outputs, pause);
  pool_.run(rows, [&](int64_t row, int) {
    kernels_.add_scaled(outputs + row * hidden, from_residuals + row * hidden, 1, hidden, outputs + row * hidden);
  });
  for (const Record& record : chosen_) refined[record.row] += record.count;
}

// Activates, and moves the pre-activations of the neurons that reach the threshold to the front.
void MissPass::choose(const HeldLayer<CodedExperts>& layer, int miss, int thread) {
  Record& record = chosen_[miss];
  const CodedExperts& bases = *layer.bases;
  const int64_t stored = int64_t(record.expert) * bases.width;
  const Roughness of{bases.gate_up_scales + 2 * stored, bases.down_scales + stored, record.weight, layer.noise,
                     layer.gain};
  float *gate = gate_.data() + record.first, *up = up_.data() + record.first;
  float* scores = pool_.scratch<float>(thread, bases.width);
  int32_t* neurons = neurons_.data() + record.first;
  kernels_.score(gate, up, of, bases.width, activations_.data() + record.first, scores);
  int count = 0;
  for (int neuron = 0; neuron < bases.width && layer.residuals; ++neuron) {
    neurons[count] = neuron, gate[count] = gate[neuron], up[count] = up[neuron];
    count += scores[neuron] >= record.threshold;
  }
  record.count = count;
}

// A critical expert takes its down from the residuals alone.
void MissPass::choose(const HeldLayer<BlockExperts>& layer, int miss, int) {
  const Record record = whole_[miss];
  const bool critical = layer.residuals && record.threshold == 0;
  (critical ? whole_ : chosen_)[miss].count = 0;
  if (!critical)
    kernels_.activate(gate_.data() + record.first, up_.data() + record.first, record.count,
                      activations_.data() + record.first);
}

template void MissPass::run(Passes&, const HeldLayer<CodedExperts>&, const Selection&, const float*, float*, int32_t*,
                            const Pause&);
template void MissPass::run(Passes&, const HeldLayer<BlockExperts>&, const Selection&, const float*, float*, int32_t*,
                            const Pause&);

}  // namespace rapidmoe
