#include "misses.hpp"

#include <algorithm>
#include <cmath>

namespace rapidmoe {

// Computes the requested experts from their bases, and refines whatever reaches each record's threshold. Writes outputs
// [rows, hidden], and the cost of what each row refined to `refined`.
template <class Experts>
void MissPass::run(Passes& passes, const HeldLayer<Experts>& layer, const Selection& requested, const float* inputs,
                   float* outputs, int32_t* refined, const Pause& pause) {
  const Experts& bases = *layer.bases;
  const int rows = requested.rows;
  const int64_t hidden = bases.hidden;
  list_misses(requested, bases.width);
  std::fill_n(refined, rows, 0);
  if (from_base_.empty()) {
    std::fill_n(outputs, rows * hidden, 0.f);
    return;
  }

  const size_t entries = from_base_.size() * bases.width;
  float* gate = gate_.reserve(entries);
  float* up = up_.reserve(entries);
  const float* activations = activations_.reserve(entries);
  const int32_t* neurons = neurons_.reserve(entries);
  const uint8_t* depths = depths_.reserve(entries);
  const Selection base_selection{.rows = rows, .records = from_base_};
  auto& pass = passes.of(bases);
  pass.gate_up(bases, base_selection, inputs, gate, up, pause);

  to_refine_ = from_base_;
  costs_.resize(from_base_.size());
  pool_.run(from_base_.size(), [&](int miss, int thread) {
    if (!layer.biases.empty()) add_biases(layer.biases.data(), from_base_[miss]);
    costs_[miss] = select(layer, miss, thread);
  });
  if (std::ranges::none_of(to_refine_, &Record::count)) {
    pass.down(bases, base_selection, activations, outputs, pause);
    return;
  }

  float* refined_activations = refined_activations_.reserve(entries);
  float* residual_outputs = residual_outputs_.reserve(rows * hidden);
  const Selection residual_selection{.rows = rows,
                                     .records = to_refine_,
                                     .neurons = neurons,
                                     .depths = depths,
                                     .vector_gain = float(std::cbrt(double(layer.gain)))};
  pass.refine(residuals_of(layer), residual_selection, layer.activation, inputs, gate, up, refined_activations,
              residual_outputs, pause);
  if constexpr (std::is_same_v<Experts, CodedExperts>) correct_activations();
  pass.down(bases, base_selection, activations, outputs, pause);
  pool_.run(rows, [&](int64_t row, int) {
    kernels_.add_scaled(outputs + row * hidden, residual_outputs + row * hidden, 1, hidden, outputs + row * hidden);
  });
  for (size_t miss = 0; miss < costs_.size(); ++miss) refined[to_refine_[miss].row] += costs_[miss];
}

// Keeps the records that have a weight, and gives each an entry for every neuron.
void MissPass::list_misses(const Selection& requested, int width) {
  from_base_.clear();
  for (Record record : requested.records) {
    if (record.weight == 0) continue;
    record.first = int(from_base_.size()) * width;
    record.count = width;
    from_base_.push_back(record);
  }
}

// Adds its expert's `biases` [experts, 2, width] to gate and up of a miss that still has all its neurons.
void MissPass::add_biases(const float* biases, const Record& record) {
  const int64_t width = record.count;
  const float* gate_biases = biases + 2 * width * record.expert;
  float* gate = gate_.data() + record.first;
  float* up = up_.data() + record.first;
  kernels_.add_scaled(gate, gate_biases, 1, width, gate);
  kernels_.add_scaled(up, gate_biases + width, 1, width, up);
}

// Activates a miss's neurons, and moves gate and up of those that are refined to the front of its entries. Returns
// the cost of refining them.
int MissPass::select(const HeldLayer<CodedExperts>& layer, int miss, int thread) {
  Record& record = to_refine_[miss];
  const CodedExperts& bases = *layer.bases;
  const int64_t expert_start = int64_t(record.expert) * bases.width;
  const Roughness roughness{.gate_up_scales = bases.gate_up_scales + 2 * expert_start,
                            .down_scales = bases.down_scales + expert_start,
                            .weight = record.weight,
                            .noise = layer.noise,
                            .gain = layer.gain,
                            .activation = layer.activation};
  float* gate = gate_.data() + record.first;
  float* up = up_.data() + record.first;
  const int width = bases.width;
  float* scores = pool_.scratch<float>(thread, kNeuronVectors * width);
  kernels_.score(gate, up, roughness, width, activations_.data() + record.first, scores + kGate * width,
                 scores + kUp * width, scores + kDown * width);

  record.count = 0;
  if (layer.residuals.empty()) return 0;
  const NeuronList out{
      .neurons = neurons_.data() + record.first, .depths = depths_.data() + record.first, .gate = gate, .up = up};
  const Chosen chosen = kernels_.choose_neurons(scores, gate, up, width, record.threshold, layer.residuals.size(), out);
  record.count = chosen.neurons;
  return chosen.cost;
}

// Decides whether a miss is refined whole, which a threshold of 0 asks for. If so, its down comes from the residuals
// alone, which hold that whole matrix. Otherwise it is activated here, and its down comes from its base.
// Returns the cost of refining it.
int MissPass::select(const HeldLayer<BlockExperts>& layer, int miss, int) {
  Record& record = from_base_[miss];
  if (!layer.residuals.empty() && record.threshold == 0) {
    record.count = 0;
    return to_refine_[miss].count * kNeuronCost;
  }
  to_refine_[miss].count = 0;
  kernels_.activate(gate_.data() + record.first, up_.data() + record.first, layer.activation, record.count,
                    activations_.data() + record.first);
  return 0;
}

// Puts the refined neurons' activations in place of their rough ones, for the base's down.
void MissPass::correct_activations() {
  const int32_t* neurons = neurons_.data();
  const float* refined = refined_activations_.data();
  float* activations = activations_.data();
  pool_.run(to_refine_.size(), [&](int miss, int) {
    const Record& record = to_refine_[miss];
    for (int entry = record.first; entry < record.first + record.count; ++entry)
      activations[record.first + neurons[entry]] = refined[entry];
  });
}

template void MissPass::run(Passes&, const HeldLayer<CodedExperts>&, const Selection&, const float*, float*, int32_t*,
                            const Pause&);
template void MissPass::run(Passes&, const HeldLayer<BlockExperts>&, const Selection&, const float*, float*, int32_t*,
                            const Pause&);

}  // namespace rapidmoe
