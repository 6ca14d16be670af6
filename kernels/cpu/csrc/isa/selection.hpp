// Chooses the vectors to refine, and prepares the chosen neurons for the products. Few of a register's lanes are
// chosen, and no branch could predict which, so they are packed together by `Isa::compress`.
#pragma once

#include "rows.hpp"

namespace rapidmoe {
namespace {

template <class Isa>
RAPIDMOE_INLINE typename Isa::I32 lane_numbers() {
  static constexpr uint8_t kNumbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return Isa::bytes(kNumbers);
}

// Implements `Kernels::choose_neurons`.
template <class Isa>
RAPIDMOE_KERNEL Chosen choose_neurons(const float* scores, const float* gate, const float* up, int width,
                                      float threshold, int stages, NeuronList out) {
  using F32 = typename Isa::F32;
  using I32 = typename Isa::I32;
  const float second_threshold = stages > 1 ? threshold * kSecondStageFactor : __builtin_nanf("");
  int count = 0;
  I32 costs{};
  int first = 0;
  for (; first + Isa::kLanes <= width; first += Isa::kLanes) {
    I32 depths{};
    RAPIDMOE_UNROLL
    for (int vector = 0; vector < kNeuronVectors; ++vector) {
      const F32 score = load<F32>(scores + vector * width + first);
      prefetch(scores + (kNeuronVectors + vector) * width + first);  // The next expert's come from memory in prefill.
      const I32 reads_first = score >= threshold;
      const I32 reads_second = score >= second_threshold;
      depths |= -(reads_first + reads_second) << kDepthBits * vector;
      costs += (reads_first & kFirstStageCost) + (reads_second & kSecondStageCost);
    }
    prefetch(gate + width + first);
    prefetch(up + width + first);
    prefetch(out.neurons + count + kSpan);
    prefetch(out.gate + count + kSpan);
    prefetch(out.up + count + kSpan);
    const unsigned marks = Isa::marks(depths != 0);
    store(out.neurons + count, Isa::compress(first + lane_numbers<Isa>(), marks));
    Isa::narrow(Isa::compress(depths, marks), out.depths + count);
    store(out.gate + count, Isa::compress(load<I32>(gate + first), marks));
    store(out.up + count, Isa::compress(load<I32>(up + first), marks));
    count += __builtin_popcount(marks);
  }

  int cost = 0;
  for (int lane = 0; lane < Isa::kLanes; ++lane) cost += costs[lane];
  for (int neuron = first; neuron < width; ++neuron) {
    int depths = 0;
    for (int vector = 0; vector < kNeuronVectors; ++vector) {
      const bool reads_first = scores[vector * width + neuron] >= threshold;
      const bool reads_second = scores[vector * width + neuron] >= second_threshold;
      depths |= (reads_first + reads_second) << kDepthBits * vector;
      cost += (reads_first ? kFirstStageCost : 0) + (reads_second ? kSecondStageCost : 0);
    }
    out.neurons[count] = neuron;
    out.depths[count] = depths;
    out.gate[count] = gate[neuron];
    out.up[count] = up[neuron];
    count += depths != 0;
  }
  return {.neurons = count, .cost = cost};
}

// Implements `Kernels::list_down`.
template <class Isa>
RAPIDMOE_KERNEL int list_down(const DownPiece& piece, int stage, const float* scales, uint8_t* slots, float* exact) {
  using F32 = typename Isa::F32;
  using I32 = typename Isa::I32;
  if (!piece.depths) {
    for (int i = 0; i < piece.entries; ++i) slots[i] = stage * kSpan + i;
    for (int i = 0; i < piece.entries; ++i) exact[i] = piece.activations[i] * scales[i] * piece.weight;
    return piece.entries;
  }

  alignas(kLineBytes) int32_t offsets[kSpan + Isa::kLanes];
  int count = 0;
  for (int first = 0; first < piece.entries; first += Isa::kLanes) {
    const int left = piece.entries - first;
    const I32 depths = Isa::first_bytes(piece.depths + first, left) >> kDown * kDepthBits & 3;
    const unsigned marks = Isa::marks(depths > stage);
    const I32 chosen = Isa::compress(Isa::first_words(piece.neurons + first, left) - piece.first_neuron, marks);
    store(offsets + count, chosen);
    Isa::narrow((chosen & (kSpan - 1)) + stage * kSpan, slots + count);
    store(exact + count, Isa::compress(Isa::first_words(piece.activations + first, left), marks));
    count += __builtin_popcount(marks);
  }
  store(offsets + count, I32{});
  for (int first = 0; first < count; first += Isa::kLanes) {
    const auto* indices = reinterpret_cast<const uint32_t*>(offsets + first);
    const F32 own_scales = F32(Isa::gather(reinterpret_cast<const uint32_t*>(scales), indices));
    store(exact + first, load<F32>(exact + first) * own_scales * piece.weight);
  }
  return count;
}

// Implements `Kernels::activate_refined`. A piece is short, so its last few entries take a whole register too.
template <class Isa>
RAPIDMOE_KERNEL void activate_refined(const float* gate, const float* up, const uint8_t* depths, Activation activation,
                                      float vector_gain, int count, float* out) {
  using F32 = typename Isa::F32;
  using I32 = typename Isa::I32;
  alignas(kLineBytes) float gates[kSpan], ups[kSpan], activated[kSpan];
  int padded = 0;
  for (; padded < count; padded += Isa::kLanes) {
    store(gates + padded, Isa::first_words(gate + padded, count - padded));
    store(ups + padded, Isa::first_words(up + padded, count - padded));
  }
  activate(gates, ups, activation, padded, activated);
  for (int first = 0; first < count; first += Isa::kLanes) {
    const I32 packed = Isa::first_bytes(depths + first, count - first);
    const auto gain_of = [&](int vector) -> F32 {
      return (packed >> kDepthBits * vector & 3) == 0 ? broadcast<F32>(vector_gain) : broadcast<F32>(1);
    };
    const F32 gains = gain_of(kGate) * gain_of(kUp) * gain_of(kDown);
    Isa::store_first(out + first, I32(load<F32>(activated + first) * gains), count - first);
  }
}

// Implements `Kernels::write_products`.
void write_products(const int32_t* products, const float* scales, Rounded input, int count, bool add,
                    float* __restrict gate, float* __restrict up) {
  const auto value = [&](int at) { return coded_product(products[at], scales[at], input); };
  for (int i = 0; i < count; ++i) {
    gate[i] = add ? gate[i] + value(2 * i) : value(2 * i);
    up[i] = add ? up[i] + value(2 * i + 1) : value(2 * i + 1);
  }
}

}  // namespace
}  // namespace rapidmoe
