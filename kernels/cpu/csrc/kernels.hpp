// Declares the single-threaded kernels, as one table per instruction set. Everything else in the extension is built for
// the baseline CPU and reaches vector code only through this table.
//
// No kernel's result for a row depends on which other rows share the call, or on how a job is cut into tasks: integer
// sums are exact, and float sums run in a fixed order. That is what makes an answer independent of its batch.
#pragma once

#include <cstdint>

#include "gated_delta.hpp"
#include "matrices.hpp"
#include "stages.hpp"

namespace rapidmoe {

// A coded vector is a row of tiles (docs/internals/bundle.md). A tile is 64 codes: 32 bytes of nibbles that choose
// among 16 entries, and then any sign planes of 8 bytes. A weight is an odd integer in [-31, 31]; kernels use its
// level, (weight + 31) / 2.
constexpr int kTileCodes = 64;
constexpr int kEntries = 16;
constexpr int kTopLevel = 31;

// What whole tiles leave of a vector is its *tail*, a multiple of kTailBlock weights long. It is a row of *octets*: a
// word of eight nibbles and, if the code has sign planes, a word of their flips. Kernels widen a tail to one more
// tile, whose other columns get inputs of zero and have their outputs dropped.
constexpr int kTailBlock = 64;
constexpr int kOctetCodes = 8;

// Mirrors `Code` in weights/planes.py. Its methods and those of `VectorLayout` are always inlined, or the linker might
// keep a copy that was built for a wider instruction set.
struct Code {
  int dims;         // Each code stands for this many weights.
  int sign_planes;  // This is dims - 1, or 0 if the nibble has the flip too, and the last 8 entries negate the first.

  [[gnu::always_inline]] constexpr int tile_weights() const { return kTileCodes * dims; }
  [[gnu::always_inline]] constexpr int tile_bytes() const { return kTileCodes / 2 + kTileCodes / 8 * sign_planes; }
  [[gnu::always_inline]] constexpr int octet_bytes() const { return sign_planes > 0 ? 8 : 4; }
  constexpr bool operator==(const Code&) const = default;
};
constexpr Code kBaseCode{.dims = 4, .sign_planes = 3};
constexpr Code kFirstStageCode{.dims = 2, .sign_planes = 1};
constexpr Code kSecondStageCode{.dims = 2, .sign_planes = 0};

// Describes how a coded vector of `hidden` weights is divided.
struct VectorLayout {
  Code code;
  int hidden;

  [[gnu::always_inline]] constexpr int whole_tiles() const { return hidden / code.tile_weights(); }
  [[gnu::always_inline]] constexpr int tail_start() const { return whole_tiles() * code.tile_weights(); }
  [[gnu::always_inline]] constexpr int octets() const { return (hidden - tail_start()) / (kOctetCodes * code.dims); }
  [[gnu::always_inline]] constexpr int tail_bytes() const { return octets() * code.octet_bytes(); }
  [[gnu::always_inline]] constexpr int bytes() const { return whole_tiles() * code.tile_bytes() + tail_bytes(); }

  // These two count the widened tail as a tile.
  [[gnu::always_inline]] constexpr int tiles() const { return whole_tiles() + (octets() > 0); }
  [[gnu::always_inline]] constexpr int columns() const { return tiles() * code.tile_weights(); }

  // Returns which element of the vector is weight `dim` of the tail's code number `index`.
  constexpr int tail_element(int index, int dim) const {
    return tail_start() + (index / kOctetCodes * code.dims + dim) * kOctetCodes + index % kOctetCodes;
  }
  // Returns the number that a code of the tail has in the widened tile, where each octet's entries stay one word.
  static constexpr int widened_code(int index) { return index / 2 + index % 2 * (kTileCodes / 2); }
};

// Holds the entries that a code's four bits choose from.
struct Codebook {
  Code code;
  uint8_t levels[4][kEntries];  // [weight within the code][entry]
};

// The down projection sums neurons in spans of this many, each with one scale for its int8 coefficients.
constexpr int kSpan = 128;

// Consecutive weights are prefetched this many bytes ahead. Further ahead, reading measured a tenth slower.
constexpr int kStreamAhead = 3072;

// Lists the addresses of the coded vectors to read (`at`), and of at least as many to prefetch (`ahead`).
struct VectorList {
  const uint8_t* const* at;
  int count;
  const uint8_t* const* ahead;
  int ahead_count;
};

// Lists the down vectors of one stage, or of the bases. They are padded to a multiple of 4, and are at most kSpan.
struct StageVectors {
  const Codebook* book;
  VectorList vectors;
  const uint8_t* slots;  // Each vector has a number of its own, by which a `Term` picks it.
};

// Lists the vectors of a weighted sum. The second list is empty unless the first has kFirstStageCode.
struct DownVectors {
  StageVectors stages[kMostStages];
  int hidden;
};

// Describes one row's weighted sum of coded vectors: out += round(scale x the sum of coefficient x weight).
struct Term {
  const int8_t* coefficients;  // There is one for each vector of each stage, and those of padding are zeros.
  int32_t coefficient_sum;
  float scale;
  int32_t* out;
  // Only `combine_picks` reads these. They give the slot of each coefficient's vector, and include the padding.
  const uint8_t* picks;
  int pick_count;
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
  Strip scales;  // There is one for each token.
};

// Locates one KV head of one sequence. A latent cache holds each token once, laid out as values are, with
// `keys == values`: all of it is the key, and its first `value_dim` elements are also the value.
struct HeadCache {
  const uint8_t *keys, *values;  // These point into page 0.
  int64_t page_bytes, square_bytes;
  const int32_t* pages;
  int key_dim, value_dim;
};

// A sink is one more score in a head's softmax, which adds nothing to the output. This one changes nothing.
constexpr float kNoSink = -__builtin_inff();

// Points to one head's query for one token, and to where its output goes.
struct Query {
  const float* in;
  float* out;
  int length;  // The query attends to tokens [0, length).
  float sink = kNoSink;
};

// Describes the softmax over some tokens: its denominator is `sum` x e^`maximum`.
struct SoftmaxTotal {
  float maximum, sum;
};
constexpr int kMaxQueries = 8;
// Returns the floats of scratch that `attend` needs, if no query attends to more than `longest` tokens.
constexpr int64_t attend_scratch(int64_t queries, int64_t longest, int64_t key_dim) {
  return key_dim * kStrip / 2 + queries * (longest + kPageTokens);
}

// Sparse and windowed attention read scattered tokens, so there each token's elements lie together, in blocks of 32.
enum class Storage { float32, bf16, int8 };
struct ByteBlock {
  int8_t values[kStrip];
  uint16_t scale;  // This is a bf16.
};
// Returns the bytes that hold this many elements, which are whole blocks.
constexpr int64_t stored_bytes(Storage storage, int64_t elements) {
  if (storage == Storage::int8) return elements / kStrip * sizeof(ByteBlock);
  return elements * (storage == Storage::bf16 ? sizeof(uint16_t) : sizeof(float));
}

// Points to the keys and the values of all KV heads of one token, or to one entry.
struct StoredToken {
  const void *key, *value;
  Storage storage;
};

// Lists `count` tokens to read, at least one. The array goes on up to `listed`, and the later tokens are prefetched.
struct TokenList {
  const StoredToken* at;
  int count, listed;
};

// Scattered tokens are gathered into strips of floats. This many of those stay in L1 while every head reads them.
struct FloatStrip {
  float values[kStrip];
};
constexpr int kGatheredStrips = 128;

// Describes a weighted sum of the same strips for each of several heads. The strides lead from one head to the next.
struct StripProduct {
  int64_t heads;
  const float* factors;  // A head has one for each strip.
  int64_t factor_stride;
  float* sums;  // A head has 32.
  int64_t sum_stride;
};

// Points to the columns of one token that go into a pooled entry. For a plain mean, `gates` and `bias` are null.
struct PooledToken {
  const float *values, *gates, *bias;
};

// Describes floats that were rounded to int8. Each is about `scale` times its integer.
struct Rounded {
  float scale;
  int32_t sum;        // This is the sum of the integers.
  int32_t magnitude;  // This is the sum of their absolute values.
};

// Points to inputs that were rounded to int8. Each row has `VectorLayout::columns` values.
struct RoundedRows {
  const int8_t* values;
  int64_t stride;
  const Rounded* rounded;  // Each row has one.
};

// Returns the product of a coded vector of this `scale` with an input, given the product of its levels with that.
[[gnu::always_inline]] inline float coded_product(int32_t level_product, float scale, Rounded input) {
  return float(2 * level_product - kTopLevel * input.sum) * (scale * input.scale);  // A weight is 2 x its level - 31.
}

// Says that a vector's product with one row of the inputs is to be added to one entry of an output.
struct Use {
  int row, entry;
};

// Describes a gate or up vector that some rows read.
struct UsedVector {
  const uint8_t* codes;
  const float* scale;  // It is read last, so that its prefetch has time.
  int use_count;
  const Use* uses;
  float* out;
};

// Points to the entries that one row has in one span. Without `depths`, it has every neuron, and `neurons` is not read.
struct DownPiece {
  const float* activations;
  const int32_t* neurons;
  const uint8_t* depths;
  int entries;
  int first_neuron;  // This is the span's.
  float weight;
};
constexpr int kListSlack = 16;

// Mirrors `Activation` in kernels/activation.py.
struct Activation {
  static constexpr float kNoLimit = __builtin_inff();
  float limit = kNoLimit;
  float alpha = 1;
  float up_offset = 0;
};

constexpr float kBaseError = 0.136f;  // kernels/stages.py explains it.

// Holds what `ExpertOps.score_vectors` knows of one routed expert.
struct Roughness {
  const float *gate_up_scales, *down_scales;
  float weight, noise, gain;
  Activation activation;
};

// Holds the kernels that read or choose codes of one size.
struct CodeKernels {
  // Computes out[input][neuron][gate, up] = levels . input for up to kSpan neurons, whose vectors are in that order.
  // An input has `VectorLayout::columns` values. It needs `project_scratch` bytes of scratch for that many.
  void (*project)(const Codebook&, const uint8_t* codes, int neurons, int hidden, const int8_t* const* inputs,
                  int input_count, int32_t* out, uint8_t* scratch);
  // Computes out[vector] = levels . input for single vectors. It uses both `out` and `ahead` up to a multiple of 4.
  void (*project_row)(const Codebook&, VectorList vectors, int hidden, const int8_t* input, int32_t* out);
  // Adds each vector's products with the rows that use it to its output. Each use needs kUseScratch bytes of scratch.
  void (*project_uses)(const Codebook&, const UsedVector* vectors, int count, int hidden, RoundedRows,
                       uint8_t* scratch);
  // Adds tiles [first, last) of each term's weighted sum. The sums are in an order that only `collect_sums` knows. It
  // needs kCombineScratch bytes of scratch.
  void (*combine)(const DownVectors&, int first, int last, const Term* terms, int term_count, uint8_t* scratch);
  // Does the same for terms that each pick a few of the vectors.
  void (*combine_picks)(const DownVectors&, int first, int last, const Term* terms, int term_count, uint8_t* scratch);
  // Codes one tile of 16 rows; see `search_tile` in isa/search.hpp.
  void (*search)(const Codebook&, float* targets, int64_t stride, const float* feedback, uint8_t* codes, float* errors);
};
constexpr int kUnpackedBytes = 16384;  // This is half of the smallest L1 cache.
constexpr int64_t project_scratch(int64_t columns) { return kUnpackedBytes + 4 * columns; }
constexpr int kCombineScratch = kMostStages * kSpan * kFirstStageCode.tile_weights();  // The bases need no more.
constexpr int kSearchRows = 16;
// A use keeps its sum in one register, and this is the widest.
constexpr int kUseScratch = 64;

// Holds every kernel of one instruction set.
struct Kernels {
  const char* name;
  CodeKernels base, first_stage, second_stage;
  const CodeKernels& codes(const Codebook& book) const {
    if (book.code == kBaseCode) return base;
    return book.code == kFirstStageCode ? first_stage : second_stage;
  }

  const MultiplyPanels* multiply_panels;  // `QuantType::index` indexes this array.
  // Attends from up to kMaxQueries queries that share a KV head. It writes a total for each, and needs
  // `attend_scratch` floats of scratch.
  void (*attend)(const HeadCache&, const Query* queries, int count, float scale, SoftmaxTotal* totals, float* scratch);

  // Gathers elements [first, first + count) of up to 32 tokens' keys, as a strip of tokens for each element.
  void (*gather_keys)(TokenList, int first, int count, FloatStrip* out);
  // Gathers elements [first, first + 32) of the tokens' values, as a strip for each token.
  void (*gather_values)(TokenList, int first, FloatStrip* out);
  // Adds each head's factors times the strips to its sums, one strip after another.
  void (*add_strips)(const FloatStrip* strips, int count, const StripProduct&);
  // Replaces `count` scores, at least one, by the softmax of scale x score. It overwrites the rest of their last strip.
  void (*softmax)(float* scores, int count, float scale, float sink);
  // Computes one entry of `DenseOps.pool`.
  void (*pool_tokens)(const PooledToken* tokens, int count, int columns, float* out);
  // Writes 32 integers that are ordered as the sums over heads of weight x relu(product) are. `weights` may be null.
  void (*score_entries)(const FloatStrip* products, const float* weights, int heads, int32_t* scores);
  // Writes the ascending indices of the `count` largest of `length` scores. Of equal scores, the earlier wins.
  void (*select_largest)(const int32_t* scores, int length, int count, int32_t* indices);

  // Lists the neurons of one expert of which any vector reads any of the `stages`. `scores` is [3, width], and the list
  // needs room for `width` items. Its gate and up may be the given ones.
  Chosen (*choose_neurons)(const float* scores, const float* gate, const float* up, int width, float threshold,
                           int stages, NeuronList out);
  // Turns an input's integer products with levels into gate and up. `products` and `scales` alternate between the two.
  void (*write_products)(const int32_t* products, const float* scales, Rounded input, int count, bool add, float* gate,
                         float* up);
  // Activates at most kSpan neurons, and multiplies each by `vector_gain` for each vector whose depth is 0.
  void (*activate_refined)(const float* gate, const float* up, const uint8_t* depths, Activation, float vector_gain,
                           int count, float* out);
  // Writes the slot and the coefficient of each down vector that reads a stage, and returns their number. `scales` are
  // the span's in that stage. It may overwrite kListSlack more items.
  int (*list_down)(const DownPiece&, int stage, const float* scales, uint8_t* slots, float* coefficients);
  // Computes out = unit x the total of some copies of `combine`'s sums, and zeroes those.
  // `count` is a multiple of kTileCodes.
  void (*collect_sums)(int32_t* sums, int copies, int64_t stride, int count, float unit, float* out);
  uint32_t (*sum_words)(const uint32_t* words, int count);  // It runs as fast as memory can be read.
  Rounded (*round_to_int8)(const float* x, int count, int8_t* out);
  void (*round_inputs)(InputFormat, const float* x, int sub_blocks, RoundedInputs* out);
  // Computes out = matrix [rows, count] . x.
  void (*dots)(const float* x, const float* matrix, int rows, int count, float* out);
  void (*add_scaled)(const float* x, const float* y, float scale, int count, float* out);
  // Computes out = the sum of `term_count` rows, each times its factor.
  void (*weighted_sum)(const float* const* terms, const float* factors, int term_count, int count, float* out);
  void (*rms_norm)(const float* x, const float* weight, float eps, int count, float* out);
  void (*layer_norm)(const float* x, const float* weight, const float* bias, float eps, int count, float* out);
  void (*rotate)(const float* x, const float* signs, bool inverse, int count, float* out);
  void (*activate)(const float* gate, const float* up, Activation, int count, float* out);
  void (*score)(const float* gate, const float* up, const Roughness&, int count, float* activations, float* gate_scores,
                float* up_scores, float* down_scores);
  void (*sigmoid_gate)(const float* y, const float* gate, int count, float* out);

  // Computes out = silu(the sum over taps of inputs[tap] x weight[tap]), for `count` channels.
  void (*convolve)(const float* const* inputs, const float* weight, int64_t weight_stride, int taps, int count,
                   float* out);
  // Computes out = gain * x / sqrt(x . x + eps).
  void (*l2_norm)(const float* x, float eps, float gain, int count, float* out);
  // Computes a token's decay for each key channel, as `DeltaWeights` defines it, and multiplies the key by them.
  void (*decay_channels)(const float* a, const float* dt_bias, float decay_rate, float lower_bound, const float* key,
                         int count, float* decays, float* decayed_key);
  // Takes one tile of a head's state through `count` tokens, at least one. The tile's first column is `column`.
  void (*delta_rule)(const DeltaToken* tokens, int count, int key_dim, int column, float* tile);
};

// `rotate` applies a Hadamard matrix to each block of this many values, and to the rest in blocks of kTailBlock.
constexpr int kRotationBlock = 256;

}  // namespace rapidmoe
