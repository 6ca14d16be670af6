// Launches the two operations that carry recurrent state: the causal convolution and the gated delta rule.
//
// Prefill runs the same recurrence as decode, token by token. The chunkwise form that a GPU needs would save no
// arithmetic here, and it would make a result depend on where a prompt is cut.
#include <pybind11/stl.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <optional>

#include "operands.hpp"
#include "sequences.hpp"

namespace rapidmoe {
namespace {

constexpr int kMaxTaps = 16;
constexpr int kMaxDilation = 16;
constexpr float kNormEps = 1e-6f;
// A task normalizes this many tokens at a time. Their queries and keys then stay in L2 for all of a head's tiles.
constexpr int kTokensAtOnce = 64;

// Holds the operands of one convolution. A state slot holds a sequence's last (taps - 1) x dilation inputs, oldest
// first.
struct CausalConv {
  Sequences sequences;
  int64_t channels;
  int taps, dilation;
  StridedRows x;
  const float* weight;
  float* out;

  // Convolves `count` channels of one sequence. No other task touches their state, so it can be updated in place.
  void run_band(Stream& stream, int thread, int64_t sequence, int64_t channel, int64_t count) const {
    const int64_t first = sequences.first_row(sequence), end = sequences.end_row(sequence);
    const int history = (taps - 1) * dilation;
    const float* old_state = sequences.old_state(sequence, channel);
    float* zeros = stream.pool.scratch<float>(thread, count);
    if (!old_state) std::fill_n(zeros, count, 0.0f);
    const auto input = [&](int64_t row) -> const float* {
      if (row >= first) return x[row] + channel;
      return old_state ? old_state + (row - first + history) * channels : zeros;
    };

    for (int64_t row = first; row < end; ++row) {
      const float* inputs[kMaxTaps];
      for (int tap = 0; tap < taps; ++tap) inputs[tap] = input(row - history + tap * dilation);
      stream.kernels.convolve(inputs, weight + channel, channels, taps, count, out + row * channels + channel);
    }
    float* new_state = sequences.new_state(sequence, channel);
    if (!new_state) return;
    for (int i = 0; i < history; ++i)
      std::memmove(new_state + i * channels, input(end - history + i), count * sizeof(float));
  }

  void run(Stream& stream) const {
    sequences.check();
    // Each thread gets about two bands, of whole cache lines. At most 1,024 channels keep a row's inputs in L1.
    const int64_t band = std::clamp<int64_t>(channels / (2 * stream.pool.threads()) / 16 * 16, 128, 1024);
    const int64_t bands = divide_up(channels, band);
    stream.pool.run(sequences.count() * bands, [&](int64_t task, int thread) {
      const int64_t channel = task % bands * band;
      run_band(stream, thread, task / bands, channel, std::min(band, channels - channel));
    });
  }
};

// Implements `DenseOps.causal_conv`. `row_starts` and the slots are those of a `Batch`.
void causal_conv(Stream& stream, Array x, Array weight, int dilation, Array state, Array row_starts, Array read_slots,
                 Array write_slots, Array out) {
  const int64_t rows = x.shape(0), channels = x.shape(1), taps = weight.shape(0), slots = state.shape(0);
  require(2 <= taps && taps <= kMaxTaps, "a convolution must have from 2 to 16 taps");
  require(1 <= dilation && dilation <= kMaxDilation, "a convolution's dilation must be from 1 to 16");
  const int64_t history = (taps - 1) * dilation;
  Operands operands;
  float* inputs = operands.out<float>(state, "state", {slots, history, channels});
  const CausalConv work{
      .sequences = {operands, rows, inputs, slots, history * channels, row_starts, read_slots, write_slots},
      .channels = channels,
      .taps = int(taps),
      .dilation = dilation,
      .x = operands.rows(x, "x", {rows, channels}),
      .weight = operands.in<float>(weight, "weight", {taps, channels}),
      .out = operands.out<float>(out, "out", {rows, channels}),
  };
  operands.launch(stream, [work, &stream] { work.run(stream); });
}

// Above 20 the result equals x in float32, and exp could overflow.
float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

// Holds the operands of one call of the delta rule. A state slot holds each value head's tiles (gated_delta.hpp).
struct GatedDelta {
  Sequences sequences;
  int64_t key_heads, value_heads, key_dim, value_dim;
  bool tiled_heads;
  StridedRows q, k, v, a, b;
  const float *decay_rate, *dt_bias;
  std::optional<float> lower_bound;  // With one, each key channel has its own decay.
  float* out;

  // Returns how many floats `token` writes: the normalized query and key, and any channels' decays and decayed key.
  int64_t token_floats() const { return (lower_bound ? 4 : 2) * key_dim; }

  // Returns a row as a value head sees it. The vectors that are computed for it go to `buffer`.
  DeltaToken token(const Kernels& kernels, int64_t row, int64_t head, float* buffer) const {
    const int64_t key_head = tiled_heads ? head % key_heads : head / (value_heads / key_heads);
    float* query = buffer;
    float* key = buffer + key_dim;
    kernels.l2_norm(q[row] + key_head * key_dim, kNormEps, 1 / std::sqrt(float(key_dim)), key_dim, query);
    kernels.l2_norm(k[row] + key_head * key_dim, kNormEps, 1, key_dim, key);
    DeltaToken prepared{
        .query = query,
        .key = key,
        .value = v[row] + head * value_dim,
        .out = out + (row * value_heads + head) * value_dim,
        .decay = lower_bound ? 1 : head_decay(row, head),
        .beta = 1 / (1 + std::exp(-b[row][head])),
    };
    if (lower_bound) {
      float* decays = buffer + 2 * key_dim;
      float* decayed_key = buffer + 3 * key_dim;
      kernels.decay_channels(a[row] + head * key_dim, dt_bias + head * key_dim, decay_rate[head], *lower_bound, key,
                             key_dim, decays, decayed_key);
      prepared.channel_decays = decays;
      prepared.decayed_key = decayed_key;
    }
    return prepared;
  }

  float head_decay(int64_t row, int64_t head) const {
    const float log_decay = decay_rate[head] * softplus(a[row][head] + dt_bias[head]);
    return log_decay < -40 ? 0 : std::exp(log_decay);  // Subnormal products would be slow.
  }

  // Takes tiles [first_tile, end_tile) of one head through all the rows of one sequence.
  void run_tiles(Stream& stream, int thread, int64_t sequence, int64_t head, int first_tile, int end_tile) const {
    const int64_t tile_size = key_dim * kStateColumns, size = (end_tile - first_tile) * tile_size;
    const int64_t offset = head * key_dim * value_dim + first_tile * tile_size;
    float* scratch = stream.pool.scratch<float>(thread, size + kTokensAtOnce * token_floats());
    float* normalized = scratch + size;

    const float* old_state = sequences.old_state(sequence, offset);
    float* state = sequences.new_state(sequence, offset);
    if (!state) state = scratch;
    if (!old_state)
      std::fill_n(state, size, 0.0f);
    else if (old_state != state)
      std::copy_n(old_state, size, state);

    const int64_t end = sequences.end_row(sequence);
    for (int64_t row = sequences.first_row(sequence); row < end; row += kTokensAtOnce) {
      const int count = std::min<int64_t>(kTokensAtOnce, end - row);
      DeltaToken tokens[kTokensAtOnce];
      for (int i = 0; i < count; ++i) tokens[i] = token(stream.kernels, row + i, head, normalized + i * token_floats());
      for (int tile = first_tile; tile < end_tile; ++tile)
        stream.kernels.delta_rule(tokens, count, key_dim, tile * kStateColumns,
                                  state + (tile - first_tile) * tile_size);
    }
  }

  void run(Stream& stream) const {
    sequences.check();
    // Every part of a head prepares the tokens again, so a head is cut only if some threads would have no task.
    const int64_t tiles = value_dim / kStateColumns;
    const int64_t parts = std::min(tiles, divide_up(stream.pool.threads(), value_heads));
    // Heads vary slowest, so that each thread's share of the tasks has the long sequences as well as the short ones.
    stream.pool.run(value_heads * sequences.count() * parts, [&](int64_t task, int thread) {
      const int64_t part = task % parts, sequence = task / parts % sequences.count();
      const int64_t head = task / parts / sequences.count();
      run_tiles(stream, thread, sequence, head, tiles * part / parts, tiles * (part + 1) / parts);
    });
  }
};

// Implements `DenseOps.gated_delta`, which gives the shapes. `row_starts` and the slots are those of a `Batch`.
void gated_delta(Stream& stream, Array q, Array k, Array v, Array a, Array b, Array decay_rate, Array dt_bias,
                 bool tiled_heads, std::optional<float> lower_bound, Array state, Array row_starts, Array read_slots,
                 Array write_slots, Array out) {
  const int64_t rows = q.shape(0), key_heads = q.shape(1), key_dim = q.shape(2);
  const int64_t value_heads = v.shape(1), value_dim = v.shape(2), slots = state.shape(0);
  require(key_heads > 0 && value_heads > 0 && value_heads % key_heads == 0,
          "the value heads must divide evenly among the key heads");
  require(key_dim > 0 && value_dim > 0 && key_dim % 32 == 0 && value_dim % kStateColumns == 0,
          "the sizes of key and value heads must be multiples of 32");
  Operands operands;
  float* matrices = operands.out<float>(state, "state", {slots, value_heads, key_dim, value_dim});
  const int64_t slot_size = value_heads * key_dim * value_dim;
  const GatedDelta work{
      .sequences = {operands, rows, matrices, slots, slot_size, row_starts, read_slots, write_slots},
      .key_heads = key_heads,
      .value_heads = value_heads,
      .key_dim = key_dim,
      .value_dim = value_dim,
      .tiled_heads = tiled_heads,
      .q = operands.rows(q, "q", {rows, key_heads, key_dim}),
      .k = operands.rows(k, "k", {rows, key_heads, key_dim}),
      .v = operands.rows(v, "v", {rows, value_heads, value_dim}),
      .a = lower_bound ? operands.rows(a, "a", {rows, value_heads, key_dim})
                       : operands.rows(a, "a", {rows, value_heads}),
      .b = operands.rows(b, "b", {rows, value_heads}),
      .decay_rate = operands.in<float>(decay_rate, "decay rate", {value_heads}),
      .dt_bias = lower_bound ? operands.in<float>(dt_bias, "dt bias", {value_heads, key_dim})
                             : operands.in<float>(dt_bias, "dt bias", {value_heads}),
      .lower_bound = lower_bound,
      .out = operands.out<float>(out, "out", {rows, value_heads, value_dim}),
  };
  operands.launch(stream, [work, &stream] { work.run(stream); });
}

}  // namespace

void bind_gated_delta(py::module_& module) {
  using namespace py::literals;
  module.def("causal_conv", &causal_conv, "stream"_a, "x"_a, "weight"_a, "dilation"_a, "state"_a, "row_starts"_a,
             "read_slots"_a, "write_slots"_a, "out"_a);
  module.def("gated_delta", &gated_delta, "stream"_a, "q"_a, "k"_a, "v"_a, "a"_a, "b"_a, "decay_rate"_a, "dt_bias"_a,
             "tiled_heads"_a, "lower_bound"_a, "state"_a, "row_starts"_a, "read_slots"_a, "write_slots"_a, "out"_a);
}

}  // namespace rapidmoe
