#include "blocks.hpp"

#include <algorithm>

namespace rapidmoe {
namespace {

constexpr int kTaskPanels = 4;
static_assert(kPanelRows == kGroup, "a panel of gate and up yields one group of down's input");

}  // namespace

void BlockPass::gate_up(const BlockExperts& experts, const Selection& selection, const float* inputs, float* gate,
                        float* up, const Pause& pause) {
  plan(experts, selection);
  round_inputs(selection.rows, inputs);
  in_slices(pause, [&](auto runs) { project(runs, false, gate, up, [](int, int, int) {}); });
}

void BlockPass::down(const BlockExperts& experts, const Selection& selection, const float* activations, float* outputs,
                     const Pause& pause) {
  plan(experts, selection);
  pool_.run(records_.size(), [&](int record, int) {
    for (int panel = 0; panel < experts.gate.panels; ++panel) round_activations(record, panel, activations);
  });
  std::fill_n(outputs, int64_t(selection.rows) * experts.hidden, 0.f);
  in_slices(pause, [&](auto runs) { add_down(runs, outputs); });
}

void BlockPass::refine(const BlockExperts& experts, const Selection& selection, const float* inputs, float* gate,
                       float* up, float* activations, float* outputs, const Pause& pause) {
  plan(experts, selection);
  round_inputs(selection.rows, inputs);
  std::fill_n(outputs, int64_t(selection.rows) * experts.hidden, 0.f);
  in_slices(pause, [&](auto runs) {
    project(runs, true, gate, up, [&](int record, int panel, int neurons) {
      const int entry = records_[record].first + panel * kPanelRows;
      kernels_.activate(gate + entry, up + entry, neurons, activations + entry);
      round_activations(record, panel, activations);
    });
    add_down(runs, outputs);
  });
}

// Calls body(runs): once, or with a pause after each expert.
template <class Body>
void BlockPass::in_slices(const Pause& pause, const Body& body) {
  const size_t slice = pause ? 1 : runs_.size();
  for (size_t first = 0; first < runs_.size(); first += slice) {
    body(std::span<const Run>(runs_).subspan(first, slice));
    if (pause) pause();
  }
}

void BlockPass::plan(const BlockExperts& experts, const Selection& selection) {
  experts_ = &experts;
  records_.clear();
  std::ranges::copy_if(selection.records, std::back_inserter(records_), [](const Record& r) { return r.count > 0; });
  std::ranges::sort(records_, {}, [](const Record& record) { return std::pair(record.expert, record.row); });
  const int64_t input_groups = experts.gate.blocks * kBlockGroups, down_groups = experts.down.blocks * kBlockGroups;
  InputGroup* inputs = inputs_.reserve(selection.rows * input_groups);
  InputGroup* activations = activations_.reserve(records_.size() * down_groups);
  runs_.clear(), input_of_.clear(), activations_of_.clear();
  for (int at = 0; at < int(records_.size()); ++at, activations += down_groups) {
    if (runs_.empty() || runs_.back().expert != records_[at].expert) runs_.push_back({records_[at].expert, at, 0});
    ++runs_.back().count;
    input_of_.push_back(inputs + records_[at].row * input_groups);
    activations_of_.push_back(activations);
    std::fill(activations + experts.gate.panels, activations + down_groups, InputGroup{});  // for the padding
  }
}

void BlockPass::round_inputs(int rows, const float* inputs) {
  pool_.run_ranges(int64_t(rows) * experts_->hidden / kGroup, 512, [&](int64_t first, int64_t last, int) {
    kernels_.round_groups(inputs + first * kGroup, last - first, inputs_.data() + first);
  });
}

void BlockPass::round_activations(int record, int panel, const float* activations) {
  float padded[kGroup] = {};
  const int first = panel * kGroup;
  std::copy_n(activations + records_[record].first + first, std::min(kGroup, experts_->width - first), padded);
  kernels_.round_groups(padded, 1,
                        activations_.data() + int64_t(record) * experts_->down.blocks * kBlockGroups + panel);
}

// Calls then(record, panel, its neurons) as soon as those neurons' gate and up are in place.
template <class Then>
void BlockPass::project(std::span<const Run> runs, bool add, float* gate, float* up, const Then& then) {
  const int panels = experts_->gate.panels, tasks = (panels + kTaskPanels - 1) / kTaskPanels;
  pool_.run(runs.size() * tasks, [&](int64_t task, int thread) {
    const Run& run = runs[task / tasks];
    float* products = pool_.scratch<float>(thread, run.count * kPanelRows);
    const int first = task % tasks * kTaskPanels;
    for (int panel = first; panel < std::min(first + kTaskPanels, panels); ++panel) {
      const int neurons = std::min(kPanelRows, experts_->width - panel * kPanelRows);
      for (const auto& [matrices, all] : {std::pair(&experts_->gate, gate), std::pair(&experts_->up, up)}) {
        kernels_.multiply_panel(*matrices, matrices->panel(run.expert, panel), &input_of_[run.first], run.count,
                                products);
        for (int r = 0; r < run.count; ++r) {
          float* out = all + records_[run.first + r].first + panel * kPanelRows;
          for (int i = 0; i < neurons; ++i) out[i] = products[r * kPanelRows + i] + (add ? out[i] : 0);
        }
      }
      for (int r = 0; r < run.count; ++r) then(run.first + r, panel, neurons);
    }
  });
}

// Threads own columns and take the experts in order of number, so a row's sum has one order in any batch.
void BlockPass::add_down(std::span<const Run> runs, float* outputs) {
  const BlockMatrices& down = experts_->down;
  pool_.run_ranges(down.panels, kTaskPanels, [&](int first, int last, int thread) {
    for (const Run& run : runs) {
      float* products = pool_.scratch<float>(thread, run.count * kPanelRows);
      for (int panel = first; panel < last; ++panel) {
        kernels_.multiply_panel(down, down.panel(run.expert, panel), &activations_of_[run.first], run.count, products);
        for (int r = 0; r < run.count; ++r) {
          const Record& record = records_[run.first + r];
          float* out = outputs + int64_t(record.row) * experts_->hidden + panel * kPanelRows;
          for (int i = 0; i < kPanelRows; ++i) out[i] += record.weight * products[r * kPanelRows + i];
        }
      }
    }
  });
}

}  // namespace rapidmoe
