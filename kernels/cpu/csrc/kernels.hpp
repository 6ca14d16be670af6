// The single-threaded kernels, as one table per instruction set. Everything else in the extension is built for the
// baseline CPU and reaches vector code only through this table.
//
// No kernel's result for a row depends on which other rows share the call, or on how a job is cut into tasks: integer
// sums are exact, and float sums run in a fixed order. That is what makes an answer independent of its batch.
#pragma once

#include <cstdint>

#include "gated_delta.hpp"
#include "matrices.hpp"

namespace rapidmoe {

// Coded vectors (docs/bundle.md). A tile is 64 codes of `dims` weights each: 32 bytes of 4-bit entry numbers, then
// dims - 1 sign planes of 8 bytes. A weight is an odd integer in [-31, 31]; kernels use its level, (weight + 31) / 2.
constexpr int kTileCodes = 64;
constexpr int kEntries = 16;
constexpr int kTopLevel = 31;
constexpr int tile_weights(int dims) { return kTileCodes * dims; }
constexpr int tile_bytes(int dims) { return kTileCodes / 2 + kTileCodes / 8 * (dims - 1); }

struct Codebook {
  int dims;
  uint8_t levels[4][kEntries];  // [weight within the code][entry]
};

// Down sums neurons in spans of this many, each with one scale for its int8 coefficients.
constexpr int kSpan = 128;

// How many bytes ahead to prefetch weights that lie in a row. Further ahead, reading measured a tenth slower.
constexpr int kStreamAhead = 3072;

// Coded vectors by address, and those to prefetch meanwhile. There are at least as many of those.
struct VectorList {
  const uint8_t* const* at;
  int count;
  const uint8_t* const* ahead;
  int ahead_count;
};

// One row's share of a weighted sum: out += round(scale x the sum of coefficient x weight).
struct Term {
  const int8_t* coefficients;  // one per vector, zero-padded to a multiple of 4
  int32_t coefficient_sum;
  float scale;
  int32_t* out;
};

// Keys and values are bf16 in strips of 32: word i holds element i in its low half and element i + 16 in its high
// half, so that widening takes one shift or one mask and no shuffle.
constexpr int kStrip = 32;
struct Strip {
  uint32_t words[kStrip / 2];
};

// A page holds 32 tokens, in squares of 32 dimensions. A square of keys is a strip of tokens for each dimension, and
// one of values a strip of dimensions for each token. An 8-bit cache has this in place of each square's strips.
constexpr int kPageTokens = kStrip;
struct ByteSquare {
  int8_t strips[kStrip][kStrip];
  Strip scales;  // one for each token
};

// One KV head of one sequence. A latent cache holds each token once, laid out as values are, with `keys == values`: all
// of it is the key, and its first `value_dim` elements are also the value.
struct HeadCache {
  const uint8_t *keys, *values;  // of page 0
  int64_t page_bytes, square_bytes;
  const int32_t* pages;
  int key_dim, value_dim;
};

struct Query {
  const float* in;
  float* out;
  int length;  // it sees tokens [0, length)
};
constexpr int kMaxQueries = 8;
constexpr int64_t attend_scratch(int64_t queries, int64_t longest, int64_t key_dim) {
  return key_dim * kStrip / 2 + queries * (longest + kPageTokens);
}

struct Rounded {
  float scale;
  int32_t sum, magnitude;  // of the integers, and of their absolute values
};

// Mirrors `Activation` in kernels/activation.py.
struct Activation {
  static constexpr float kNoLimit = __builtin_inff();
  float limit = kNoLimit;
};

// Holds what `ExpertOps.score_neurons` knows of one routed expert.
struct Roughness {
  const float *gate_up_scales, *down_scales;
  float weight, noise, gain;
  Activation activation;
};

struct CodeKernels {
  // out[input][neuron][gate, up] = levels . input. A neuron's up vector follows its gate vector.
  // Scratch: `project_scratch(hidden)` bytes.
  void (*project)(const Codebook&, VectorList neurons, int hidden, const int8_t* const* inputs, int input_count,
                  int32_t* out, uint8_t* scratch);
  // Adds tiles [first, last) of each term's weighted sum. `vectors` is padded to a multiple of 4, at most kSpan.
  // The sums are in an order that only `collect_sums` knows. Scratch: kCombineScratch bytes.
  void (*combine)(const Codebook&, VectorList vectors, int first, int last, const Term* terms, int term_count,
                  uint8_t* scratch);
  // Codes one tile of 16 rows; see `search_tile` in isa/search.hpp.
  void (*search)(const Codebook&, const float* targets, int64_t stride, const float* feedback, uint8_t* codes,
                 float* chosen, float* errors);
};
constexpr int kUnpackedBytes = 16384;  // half of the smallest L1 cache
constexpr int64_t project_scratch(int64_t hidden) { return kUnpackedBytes + 4 * hidden; }
constexpr int kCombineScratch = kSpan * (tile_bytes(4) + 64);
constexpr int kSearchRows = 16;

struct Kernels {
  const char* name;
  CodeKernels pairs, quads;  // 2 and 4 weights a code
  const CodeKernels& codes(const Codebook& book) const { return book.dims == 2 ? pairs : quads; }

  const MultiplyPanel* multiply_panel;  // indexed by `QuantType::index`
  // Scratch: `attend_scratch` floats.
  void (*attend)(const HeadCache&, const Query* queries, int count, float scale, float* scratch);

  // out = unit x the total of some copies of `combine`'s sums, which become zero. `count` is a multiple of kTileCodes.
  void (*collect_sums)(int32_t* sums, int copies, int64_t stride, int count, float unit, float* out);
  uint32_t (*sum_words)(const uint32_t* words, int count);  // as fast as memory can be read
  Rounded (*round_to_int8)(const float* x, int count, int8_t* out);
  void (*round_blocks)(const float* x, int blocks, InputBlock* out);
  void (*round_groups)(const float* x, int groups, InputGroup* out);
  // out = matrix [rows, count] . x
  void (*dots)(const float* x, const float* matrix, int rows, int count, float* out);
  void (*add_scaled)(const float* x, const float* y, float scale, int count, float* out);
  void (*rms_norm)(const float* x, const float* weight, float eps, int count, float* out);
  void (*rotate)(const float* x, const float* signs, bool inverse, int count, float* out);
  void (*activate)(const float* gate, const float* up, Activation, int count, float* out);
  void (*score)(const float* gate, const float* up, const Roughness&, int count, float* activations, float* scores);
  void (*sigmoid_gate)(const float* y, const float* gate, int count, float* out);

  // out = silu(the sum over taps of inputs[tap] x weight[tap]), for `count` channels
  void (*convolve)(const float* const* inputs, const float* weight, int64_t weight_stride, int taps, int count,
                   float* out);
  // out = gain x x / sqrt(x . x + eps)
  void (*l2_norm)(const float* x, float eps, float gain, int count, float* out);
  // Takes one tile of a head's state through `count` tokens, at least one. The tile's first column is `column`.
  void (*delta_rule)(const DeltaToken* tokens, int count, int key_dim, int column, float* tile);
};

constexpr int kRotationBlock = 256;

}  // namespace rapidmoe
