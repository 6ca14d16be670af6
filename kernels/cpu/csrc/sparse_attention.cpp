// Launches the forms of attention in which a row sees only part of its context: chosen groups, or a sliding window.
// Each lists a row's tokens for `GatheredAttention`, which reads nothing else.
#include <algorithm>
#include <span>

#include "gathered_attention.hpp"
#include "sparse_caches.hpp"
#include "token_ring.hpp"

namespace rapidmoe {
namespace {

// Holds the indices of a `ChosenGroups` (kernels/sparse.py).
class ChosenGroups {
 public:
  ChosenGroups(Operands& operands, int64_t rows, Array indices)
      : count_(indices.shape(1)), indices_(operands.rows<int32_t>(indices, "chosen groups", {rows, count_})) {}

  int64_t count() const { return count_; }

  // Returns those of a row's groups that are among the first `ended`, once each and in order, in a thread's scratch.
  std::span<const int32_t> among_ended(Pool& pool, int thread, int64_t row, int ended) const {
    int32_t* groups = pool.scratch<int32_t>(thread, count_);
    const auto has_ended = [=](int32_t group) { return 0 <= group && group < ended; };
    int32_t* end = std::copy_if(indices_[row], indices_[row] + count_, groups, has_ended);
    if (!std::is_sorted(groups, end)) std::sort(groups, end);
    return {groups, std::unique(groups, end)};
  }

 private:
  int64_t count_;
  Strided<int32_t> indices_;
};

// Checks the operands of attention whose keys and values are [rows, kv_heads, dim], as far as the queries decide them.
GatheredAttention grouped_queries(Operands& operands, Array q, int64_t kv_heads, float scale, OptionalArray sinks,
                                  Array out) {
  const int64_t rows = q.shape(0), heads = q.shape(1), dim = q.shape(2);
  require(heads > 0 && kv_heads > 0 && heads % kv_heads == 0, "the query heads must divide evenly among the KV heads");
  require(dim > 0 && dim % kStrip == 0, "the head size must be a multiple of 32");
  return {
      .rows = rows,
      .heads = heads,
      .kv_heads = kv_heads,
      .dim = dim,
      .q = operands.rows(q, "q", {rows, heads, dim}),
      .sinks = operands.optional_in<float>(sinks, "sinks", {heads}),
      .scale = scale,
      .out = operands.out<float>(out, "out", {rows, heads, dim}),
  };
}

// Holds the operands of GQA or MLA over chosen groups. A cached token has two parts: the keys and the values of all KV
// heads, or the latent vector and any RoPE key.
struct SparseAttention {
  GatheredAttention attention;
  TokenCache cache;
  StridedRows first_part, second_part;
  int64_t first_width, second_width;
  ChosenGroups chosen;
  int64_t group_tokens;

  // Lists the tokens of a row's chosen groups, and then those of its unfinished group.
  int list_tokens(Pool& pool, int thread, int64_t row, StoredToken* tokens) const {
    const int length = cache.context_length(row);
    const int ended = length / group_tokens;
    int count = 0;
    const auto add = [&](int first, int end) {
      for (int position = first; position < end; ++position) tokens[count++] = cache.token(row, position);
    };
    for (const int32_t group : chosen.among_ended(pool, thread, row, ended))
      add(group * group_tokens, (group + 1) * group_tokens);
    add(ended * group_tokens, length);
    return count;
  }

  void run(Stream& stream) const {
    cache.check();
    for_each_row(stream, cache.rows(), first_width + second_width, [&](int64_t row) {
      cache.append(row, 0, first_part[row], first_width);
      cache.append(row, first_width, second_part[row], second_width);
    });
    const int64_t most_tokens = std::min<int64_t>((chosen.count() + 1) * group_tokens - 1, cache.longest_context());
    attention.run(stream, most_tokens, [&](int64_t row, int thread, StoredToken* tokens) {
      return list_tokens(stream.pool, thread, row, tokens);
    });
  }
};

// Implements `DenseOps.attention` with `chosen`. `positions`, `sequences` and `tables` are those of a `Batch`.
void sparse_attention(Stream& stream, Array q, Array k, Array v, Array cache, Array positions, Array sequences,
                      Array tables, float scale, OptionalArray sinks, Array chosen, int group_tokens, Array out) {
  const int64_t rows = q.shape(0), dim = q.shape(2), kv_heads = k.shape(1);
  const int64_t width = kv_heads * dim;
  require(group_tokens > 0, "a group must have at least one token");
  Operands operands;
  const SparseAttention work{
      .attention = grouped_queries(operands, q, kv_heads, scale, sinks, out),
      .cache = {operands, rows, 2 * width, /*first_value=*/width, cache, positions, sequences, tables},
      .first_part = operands.rows(k, "k", {rows, kv_heads, dim}),
      .second_part = operands.rows(v, "v", {rows, kv_heads, dim}),
      .first_width = width,
      .second_width = width,
      .chosen = {operands, rows, chosen},
      .group_tokens = group_tokens,
  };
  operands.launch(stream, [work, &stream] { work.run(stream); });
}

// Implements `CpuDense.latent_attention` with `chosen`. `positions`, `sequences` and `tables` are those of a `Batch`.
void sparse_latent_attention(Stream& stream, Array q, OptionalArray q_rope, Array latent, OptionalArray k_rope,
                             Array cache, Array positions, Array sequences, Array tables, float scale, Array chosen,
                             int group_tokens, Array out) {
  const int64_t rows = q.shape(0), heads = q.shape(1), rank = q.shape(2);
  require(q_rope.has_value() == k_rope.has_value(), "the query and the key must both have a rotary part, or neither");
  const int64_t rope_dim = q_rope ? q_rope->shape(2) : 0;
  require(rank % kStrip == 0 && rope_dim % kStrip == 0, "the latent and rotary sizes must be multiples of 32");
  require(group_tokens > 0, "a group must have at least one token");
  Operands operands;
  GatheredAttention attention = grouped_queries(operands, q, /*kv_heads=*/1, scale, /*sinks=*/std::nullopt, out);
  attention.rope_dim = rope_dim;
  attention.q_rope = operands.optional_rows(q_rope, "rotary q", {rows, heads, rope_dim});
  const SparseAttention work{
      .attention = attention,
      .cache = {operands, rows, rank + rope_dim, /*first_value=*/0, cache, positions, sequences, tables},
      .first_part = operands.rows(latent, "latent", {rows, rank}),
      .second_part = operands.optional_rows(k_rope, "rotary k", {rows, rope_dim}),
      .first_width = rank,
      .second_width = rope_dim,
      .chosen = {operands, rows, chosen},
      .group_tokens = group_tokens,
  };
  operands.launch(stream, [work, &stream] { work.run(stream); });
}

// Holds the operands of attention over a sliding window, and over any entries.
struct WindowAttention {
  GatheredAttention attention;
  TokenRing window;
  std::optional<EntryCache> entries = {};
  std::optional<ChosenGroups> chosen = {};

  // Lists a row's window, and then its entries.
  int list_tokens(Pool& pool, int thread, int64_t row, StoredToken* tokens) const {
    int count = 0;
    window.visit_latest(row, [&](int64_t, TokenRing::Token token) {
      tokens[count++] = {.key = token.first, .value = token.second, .storage = Storage::float32};
    });
    const int ended = entries ? entries->ended_groups(row) : 0;
    if (chosen) {
      for (const int32_t group : chosen->among_ended(pool, thread, row, ended))
        tokens[count++] = entries->entry(row, group);
    } else {
      for (int group = 0; group < ended; ++group) tokens[count++] = entries->entry(row, group);
    }
    return count;
  }

  void run(Stream& stream) const {
    window.check();
    if (entries) entries->check();
    int64_t most_entries = entries ? entries->most_ended_groups() : 0;
    if (chosen) most_entries = std::min(most_entries, chosen->count());
    attention.run(stream, window.length() + most_entries, [&](int64_t row, int thread, StoredToken* tokens) {
      return list_tokens(stream.pool, thread, row, tokens);
    });
    window.save(stream);
  }
};

// Implements `DenseOps.window_attention`. The arrays from `positions` to `write_slots` are those of a `Batch`.
// `group_tokens` counts only if there are entries.
void window_attention(Stream& stream, Array q, Array k, OptionalArray v, Array state, Array positions, Array sequences,
                      Array tables, Array row_starts, Array read_slots, Array write_slots, float scale,
                      OptionalArray sinks, OptionalArray entries, int group_tokens, OptionalArray chosen, Array out) {
  const int64_t rows = q.shape(0), dim = q.shape(2), kv_heads = k.shape(1);
  require(v || kv_heads == 1, "without values, there must be one KV head");
  require(!entries || !v, "entries go only with a key that is also its value");
  require(!chosen || entries, "a window's chosen groups need entries");
  Operands operands;
  const StridedRows keys = operands.rows(k, "k", {rows, kv_heads, dim});
  const StridedRows values = operands.optional_rows(v, "v", {rows, kv_heads, dim});
  WindowAttention work{
      .attention = grouped_queries(operands, q, kv_heads, scale, sinks, out),
      .window = {operands, rows, kv_heads * dim, keys, values, state, positions, row_starts, read_slots, write_slots},
  };
  if (entries) work.entries.emplace(operands, rows, dim, *entries, group_tokens, positions, sequences, tables);
  if (chosen) work.chosen.emplace(operands, rows, *chosen);
  operands.launch(stream, [work, &stream] { work.run(stream); });
}

}  // namespace

void bind_sparse_attention(py::module_& module) {
  using namespace py::literals;
  module.def("sparse_attention", &sparse_attention);
  module.def("sparse_latent_attention", &sparse_latent_attention);
  module.def("window_attention", &window_attention, "stream"_a, "q"_a, "k"_a, "v"_a, "state"_a, "positions"_a,
             "sequences"_a, "tables"_a, "row_starts"_a, "read_slots"_a, "write_slots"_a, "scale"_a, "sinks"_a,
             "entries"_a, "group_tokens"_a, "chosen"_a, "out"_a);
}

}  // namespace rapidmoe
