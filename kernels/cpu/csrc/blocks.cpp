#include "blocks.hpp"

#include <algorithm>

namespace rapidmoe {
namespace {

constexpr int kTaskRows = 4 * kPanelRows;  // A task takes this many rows of a matrix.
static_assert(kTaskRows % kSubBlock == 0, "a task of gate and up must yield whole sub-blocks of down's input");

// Every task of down reads all of the activations, so its tasks grow while each thread still has enough to share.
constexpr int kMaxDownTaskRows = 4 * kTaskRows;
constexpr int kMinTasksPerThread = 8;

constexpr int kInputsPerTask = 8192;  // Fewer inputs than this are not worth another thread.

}  // namespace

// Writes the selected experts' gate and up of inputs [rows, hidden], at the entries that their records name.
void BlockPass::gate_up(const BlockExperts& experts, const Selection& selection, const float* inputs, float* gate,
                        float* up, const Pause& pause) {
  group_by_expert(experts, selection);
  set_inputs(selection.rows, inputs);
  for_each_slice(pause,
                 [&](auto batches) { multiply_gate_up(batches, Write::replace, gate, up, [](int, int, int) {}); });
}

// Writes each row's weighted sum of its experts' down projections to outputs [rows, hidden].
void BlockPass::down(const BlockExperts& experts, const Selection& selection, const float* activations, float* outputs,
                     const Pause& pause) {
  group_by_expert(experts, selection);
  activations_.resize(experts.down.type.input_format, records_.size(), experts.width);
  pool_.run(records_.size(),
            [&](int record, int) { activations_.set(kernels_, record, activations + records_[record].first); });
  std::fill_n(outputs, int64_t(selection.rows) * experts.hidden, 0.f);
  for_each_slice(pause, [&](auto batches) { add_down(batches, outputs); });
}

// Adds the residuals' products to the rough `gate` and `up`, writes their `activations`, and applies down to those.
void BlockPass::refine(const BlockExperts& experts, const Selection& selection, Activation activation,
                       const float* inputs, float* gate, float* up, float* activations, float* outputs,
                       const Pause& pause) {
  group_by_expert(experts, selection);
  set_inputs(selection.rows, inputs);
  activations_.resize(experts.down.type.input_format, records_.size(), experts.width);
  std::fill_n(outputs, int64_t(selection.rows) * experts.hidden, 0.f);

  const auto activate = [&](int record, int first_neuron, int end_neuron) {
    const int entry = records_[record].first + first_neuron;
    kernels_.activate(gate + entry, up + entry, activation, end_neuron - first_neuron, activations + entry);
    activations_.set(kernels_, record, activations + records_[record].first, first_neuron, end_neuron);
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

// Converts values [rows, hidden] to the formats that gate and up take, and lists the address of each record's row.
void BlockPass::set_inputs(int rows, const float* values) {
  const int hidden = experts_->hidden;
  const BlockMatrices gate_and_up[] = {experts_->gate, experts_->up};
  inputs_.resize(gate_and_up, rows);
  pool_.run_ranges(rows, std::max(1, kInputsPerTask / hidden), [&](int64_t first, int64_t end, int) {
    for (int64_t row = first; row < end; ++row) inputs_.set(kernels_, row, values + row * hidden);
  });

  gate_inputs_.clear();
  up_inputs_.clear();
  for (const Record& record : records_) {
    gate_inputs_.push_back(*inputs_.of(experts_->gate).addresses(record.row));
    up_inputs_.push_back(*inputs_.of(experts_->up).addresses(record.row));
  }
}

// Computes gate and up of these experts on the pool. Calls on_neurons(record, first_neuron, end_neuron) as soon as
// those neurons' gate and up are written.
template <class OnNeurons>
void BlockPass::multiply_gate_up(std::span<const ExpertBatch> batches, Write write, float* gate, float* up,
                                 const OnNeurons& on_neurons) {
  const int tasks_per_expert = (experts_->width + kTaskRows - 1) / kTaskRows;
  pool_.run(batches.size() * tasks_per_expert, [&](int64_t task, int thread) {
    const ExpertBatch& batch = batches[task / tasks_per_expert];
    const int first_neuron = task % tasks_per_expert * kTaskRows;
    const Range neurons{.first = first_neuron, .end = std::min(first_neuron + kTaskRows, experts_->width)};
    multiply_neurons(experts_->gate, gate_inputs_.data(), batch, neurons, thread, write, gate);
    multiply_neurons(experts_->up, up_inputs_.data(), batch, neurons, thread, write, up);
    for (int i = 0; i < batch.records; ++i) on_neurons(batch.first_record + i, neurons.first, neurons.end);
  });
}

// Multiplies some neurons of an expert's gate or up by each of its records' rows. `inputs` is indexed by record, and
// `out` by entry.
void BlockPass::multiply_neurons(const BlockMatrices& matrices, const void* const* inputs, const ExpertBatch& batch,
                                 Range neurons, int thread, Write write, float* out) {
  const int panels = panel_count(neurons.size());
  float* products = pool_.scratch<float>(thread, batch.records * panels * kPanelRows);
  const MultiplyPanels multiply = kernels_.multiply_panels[matrices.type.index];
  multiply(matrices, matrices.panel(batch.expert, neurons.first / kPanelRows), panels, inputs + batch.first_record,
           batch.records, products);

  for (int i = 0; i < batch.records; ++i, products += panels * kPanelRows) {
    float* entries = out + records_[batch.first_record + i].first + neurons.first;
    for (int n = 0; n < neurons.size(); ++n) entries[n] = products[n] + (write == Write::add ? entries[n] : 0);
  }
}

// Adds these experts' down projections of `activations_`, times their routing weights, to outputs [rows, hidden].
// Each task owns some output columns and takes the experts in order, so a row's sum has the same order in any batch.
void BlockPass::add_down(std::span<const ExpertBatch> batches, float* outputs) {
  const BlockMatrices& down = experts_->down;
  const MultiplyPanels multiply = kernels_.multiply_panels[down.type.index];
  const int shared_rows = down.rows / (pool_.threads() * kMinTasksPerThread) / kPanelRows * kPanelRows;
  const int task_rows = std::clamp(shared_rows, kTaskRows, kMaxDownTaskRows);
  pool_.run_ranges(down.rows, task_rows, [&](int first_column, int end_column, int thread) {
    const int columns = end_column - first_column;
    const int panels = panel_count(columns);
    for (const ExpertBatch& batch : batches) {
      float* products = pool_.scratch<float>(thread, batch.records * panels * kPanelRows);
      multiply(down, down.panel(batch.expert, first_column / kPanelRows), panels,
               activations_.addresses(batch.first_record), batch.records, products);
      for (int i = 0; i < batch.records; ++i, products += panels * kPanelRows) {
        const Record& record = records_[batch.first_record + i];
        float* out = outputs + int64_t(record.row) * down.rows + first_column;
        kernels_.add_scaled(out, products, record.weight, columns, out);
      }
    }
  });
}

}  // namespace rapidmoe
