#include "blocks.hpp"

#include <algorithm>

namespace rapidmoe {
namespace {

constexpr int kTaskPanels = 4;
constexpr int kTaskNeurons = kTaskPanels * kPanelRows;
static_assert(kTaskNeurons % kBlock == 0, "a task of gate and up must yield whole blocks of down's input");

constexpr int kRoundedPerTask = 8192;  // Fewer inputs than this are not worth another thread.

}  // namespace

// Writes the selected experts' gate and up of inputs [rows, hidden], at the entries that their records name.
void BlockPass::gate_up(const BlockExperts& experts, const Selection& selection, const float* inputs, float* gate,
                        float* up, const Pause& pause) {
  group_by_expert(experts, selection);
  round_inputs(selection.rows, inputs);
  for_each_slice(pause,
                 [&](auto batches) { multiply_gate_up(batches, Write::replace, gate, up, [](int, int, int) {}); });
}

// Writes each row's weighted sum of its experts' down projections to outputs [rows, hidden].
void BlockPass::down(const BlockExperts& experts, const Selection& selection, const float* activations, float* outputs,
                     const Pause& pause) {
  group_by_expert(experts, selection);
  activations_.resize(experts.down, records_.size());
  pool_.run(records_.size(),
            [&](int record, int) { activations_.round(kernels_, record, activations + records_[record].first); });
  std::fill_n(outputs, int64_t(selection.rows) * experts.hidden, 0.f);
  for_each_slice(pause, [&](auto batches) { add_down(batches, outputs); });
}

// Adds the residuals' products to the rough `gate` and `up`, writes their `activations`, and applies down to those.
void BlockPass::refine(const BlockExperts& experts, const Selection& selection, Activation activation,
                       const float* inputs, float* gate, float* up, float* activations, float* outputs,
                       const Pause& pause) {
  group_by_expert(experts, selection);
  round_inputs(selection.rows, inputs);
  activations_.resize(experts.down, records_.size());
  std::fill_n(outputs, int64_t(selection.rows) * experts.hidden, 0.f);

  const auto activate = [&](int record, int first_neuron, int end_neuron) {
    const int entry = records_[record].first + first_neuron;
    kernels_.activate(gate + entry, up + entry, activation, end_neuron - first_neuron, activations + entry);
    activations_.round(kernels_, record, activations + records_[record].first, first_neuron, end_neuron);
  };
  for_each_slice(pause, [&](auto batches) {
    multiply_gate_up(batches, Write::add, gate, up, activate);
    add_down(batches, outputs);
  });
}

// Sorts the records that have neurons, and finds each expert's among them.
void BlockPass::group_by_expert(const BlockExperts& experts, const Selection& selection) {
  experts_ = &experts;
  records_.clear();
  for (const Record& record : selection.records)
    if (record.count > 0) records_.push_back(record);
  std::ranges::sort(records_, {}, [](const Record& record) { return std::pair(record.expert, record.row); });

  batches_.clear();
  for (int index = 0; index < std::ssize(records_); ++index) {
    const int expert = records_[index].expert;
    if (batches_.empty() || batches_.back().expert != expert)
      batches_.push_back({.expert = expert, .first_record = index, .records = 0});
    ++batches_.back().records;
  }
}

// Calls body(batches) once for all experts. If there is a pause, calls it for one expert at a time, and pauses after.
template <class Body>
void BlockPass::for_each_slice(const Pause& pause, const Body& body) {
  const size_t slice_size = pause ? 1 : batches_.size();
  for (size_t first = 0; first < batches_.size(); first += slice_size) {
    body(std::span<const ExpertBatch>(batches_).subspan(first, slice_size));
    if (pause) pause();
  }
}

// Tells whether gate and up round their inputs in the same way, so that one rounding serves both.
bool BlockPass::up_shares_inputs() const { return experts_->up.type.input_format == experts_->gate.type.input_format; }

void BlockPass::round_inputs(int rows, const float* values) {
  round_inputs_for(experts_->gate, rows, values, gate_inputs_);
  if (!up_shares_inputs()) round_inputs_for(experts_->up, rows, values, up_inputs_);
}

// Rounds values [rows, hidden] to int8 as `matrices` take them, and lists the address of each record's row.
void BlockPass::round_inputs_for(const BlockMatrices& matrices, int rows, const float* values, Inputs& inputs) {
  const int hidden = experts_->hidden;
  inputs.rows.resize(matrices, rows);
  pool_.run_ranges(rows, std::max(1, kRoundedPerTask / hidden), [&](int64_t first, int64_t end, int) {
    for (int64_t row = first; row < end; ++row) inputs.rows.round(kernels_, row, values + row * hidden);
  });
  inputs.by_record.clear();
  for (const Record& record : records_) inputs.by_record.push_back(*inputs.rows.addresses(record.row));
}

// Computes gate and up of these experts on the pool. Calls on_neurons(record, first_neuron, end_neuron) as soon as
// those neurons' gate and up are written.
template <class OnNeurons>
void BlockPass::multiply_gate_up(std::span<const ExpertBatch> batches, Write write, float* gate, float* up,
                                 const OnNeurons& on_neurons) {
  const Inputs& up_inputs = up_shares_inputs() ? gate_inputs_ : up_inputs_;
  const int tasks_per_expert = (experts_->width + kTaskNeurons - 1) / kTaskNeurons;
  pool_.run(batches.size() * tasks_per_expert, [&](int64_t task, int thread) {
    const ExpertBatch& batch = batches[task / tasks_per_expert];
    const int first_neuron = task % tasks_per_expert * kTaskNeurons;
    const int end_neuron = std::min(first_neuron + kTaskNeurons, experts_->width);
    for (int panel = first_neuron / kPanelRows; panel * kPanelRows < end_neuron; ++panel) {
      multiply_neurons(experts_->gate, gate_inputs_, batch, panel, thread, write, gate);
      multiply_neurons(experts_->up, up_inputs, batch, panel, thread, write, up);
    }
    for (int i = 0; i < batch.records; ++i) on_neurons(batch.first_record + i, first_neuron, end_neuron);
  });
}

// Multiplies one panel of an expert's gate or up by each of its records' rows. `out` is indexed by entry.
void BlockPass::multiply_neurons(const BlockMatrices& matrices, const Inputs& inputs, const ExpertBatch& batch,
                                 int panel, int thread, Write write, float* out) {
  float* products = pool_.scratch<float>(thread, batch.records * kPanelRows);
  const MultiplyPanel multiply = kernels_.multiply_panel[matrices.type.index];
  multiply(matrices, matrices.panel(batch.expert, panel), &inputs.by_record[batch.first_record], batch.records,
           products, kPanelRows);

  const int neurons = std::min(kPanelRows, matrices.rows - panel * kPanelRows);
  for (int i = 0; i < batch.records; ++i, products += kPanelRows) {
    float* entries = out + records_[batch.first_record + i].first + panel * kPanelRows;
    for (int n = 0; n < neurons; ++n) entries[n] = products[n] + (write == Write::add ? entries[n] : 0);
  }
}

// Adds these experts' down projections of `activations_`, times their routing weights, to outputs [rows, hidden].
// Each task owns some output columns and takes the experts in order, so a row's sum has the same order in any batch.
void BlockPass::add_down(std::span<const ExpertBatch> batches, float* outputs) {
  const BlockMatrices& down = experts_->down;
  const MultiplyPanel multiply = kernels_.multiply_panel[down.type.index];
  pool_.run_ranges(down.panels, kTaskPanels, [&](int first_panel, int end_panel, int thread) {
    for (const ExpertBatch& batch : batches) {
      float* products = pool_.scratch<float>(thread, batch.records * kPanelRows);
      for (int panel = first_panel; panel < end_panel; ++panel) {
        multiply(down, down.panel(batch.expert, panel), activations_.addresses(batch.first_record), batch.records,
                 products, kPanelRows);
        for (int i = 0; i < batch.records; ++i) {
          const Record& record = records_[batch.first_record + i];
          float* out = outputs + int64_t(record.row) * experts_->hidden + panel * kPanelRows;
          for (int n = 0; n < kPanelRows; ++n) out[n] += record.weight * products[i * kPanelRows + n];
        }
      }
    }
  });
}

}  // namespace rapidmoe
