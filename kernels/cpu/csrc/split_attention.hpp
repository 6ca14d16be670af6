// Runs dense attention on the pool, in splits along the context, as flash decoding does.
//
// A split is kSplitTokens tokens whatever the step holds, and splits are merged in order. So it changes no bit of the
// result whether one thread takes all of a query's splits, as in prefill, or many share them, as in decode.
#pragma once

#include <algorithm>
#include <cmath>

#include "stream.hpp"

namespace rapidmoe {

constexpr int kSplitTokens = 512;

// Holds queries that read the same head of the same sequence. None attends to fewer tokens than the one before it.
struct QueryGroup {
  HeadCache cache;
  Query queries[kMaxQueries];
  int count;

  int splits() const { return divide_up(queries[count - 1].length, kSplitTokens); }
};

// Attends from groups of queries to contexts of at most `longest` tokens.
class SplitAttention {
 public:
  SplitAttention(Stream& stream, int key_dim, int value_dim, int longest, float scale)
      : stream_(stream),
        key_dim_(key_dim),
        value_dim_(value_dim),
        splits_(divide_up(longest, kSplitTokens)),
        scale_(scale) {}

  // `group_at(index, room)` returns each of the `groups`. It may keep their queries in `room`, which holds kMaxQueries.
  template <class GroupAt>
  void run(int64_t groups, const GroupAt& group_at) const {
    Pool& pool = stream_.pool;
    if (splits_ <= 1 || groups >= kTasksPerThread * pool.threads()) {
      pool.run(groups, [&](int64_t index, int thread) {
        const Scratch scratch = scratch_of(thread);
        const QueryGroup group = group_at(index, scratch.queries);
        if (group.splits() == 1) return attend_whole(group, scratch);
        for (int split = 0; split < group.splits(); ++split) attend_split(group, split, scratch, scratch.parts);
        merge(group, scratch.parts);
      });
      return;
    }

    float* parts = stream_.floats.reserve(groups * group_floats());
    pool.run(groups * splits_, [&](int64_t task, int thread) {
      const Scratch scratch = scratch_of(thread);
      const QueryGroup group = group_at(task / splits_, scratch.queries);
      if (task % splits_ < group.splits())
        attend_split(group, task % splits_, scratch, parts + task / splits_ * group_floats());
    });
    pool.run(groups, [&](int64_t index, int thread) {
      merge(group_at(index, scratch_of(thread).queries), parts + index * group_floats());
    });
  }

 private:
  static constexpr int kTasksPerThread = 4;
  static constexpr int kTotalsFloats = kMaxQueries * sizeof(SoftmaxTotal) / sizeof(float);

  struct Scratch {
    float *queries, *for_kernel, *parts;
  };

  // A group's *parts* hold, for each split, every query's `SoftmaxTotal` and then every query's output.
  int64_t split_floats() const { return kTotalsFloats + kMaxQueries * value_dim_; }
  int64_t group_floats() const { return splits_ * split_floats(); }
  SoftmaxTotal* totals_in(float* parts, int split) const {
    return reinterpret_cast<SoftmaxTotal*>(parts + split * split_floats());
  }
  float* output_in(float* parts, int split, int query) const {
    return parts + split * split_floats() + kTotalsFloats + query * value_dim_;
  }

  Scratch scratch_of(int thread) const {
    const int64_t query_floats = kMaxQueries * key_dim_;
    const int64_t kernel_floats = attend_scratch(kMaxQueries, kSplitTokens, key_dim_);
    float* floats = stream_.pool.scratch<float>(thread, query_floats + kernel_floats + group_floats());
    return {.queries = floats, .for_kernel = floats + query_floats, .parts = floats + query_floats + kernel_floats};
  }

  void attend_whole(const QueryGroup& group, Scratch scratch) const {
    SoftmaxTotal totals[kMaxQueries];
    stream_.kernels.attend(group.cache, group.queries, group.count, scale_, totals, scratch.for_kernel);
  }

  // Writes one split's part for each query that reaches it. Only the first split has the sinks.
  void attend_split(QueryGroup group, int split, Scratch scratch, float* parts) const {
    int ended = 0;
    for (int q = 0; q < group.count; ++q) {
      Query& query = group.queries[q];
      query.out = output_in(parts, split, q);
      query.length = std::min(query.length - split * kSplitTokens, kSplitTokens);
      if (split > 0) query.sink = kNoSink;
      ended += query.length <= 0;
    }
    group.cache.pages += split * kSplitTokens / kPageTokens;
    stream_.kernels.attend(group.cache, group.queries + ended, group.count - ended, scale_,
                           totals_in(parts, split) + ended, scratch.for_kernel);
  }

  // Writes each query's output: the mean of its splits' outputs, weighted by their softmax denominators.
  void merge(const QueryGroup& group, float* parts) const {
    for (int q = 0; q < group.count; ++q) {
      const int splits = divide_up(group.queries[q].length, kSplitTokens);
      float maximum = -INFINITY;
      for (int split = 0; split < splits; ++split) maximum = std::max(maximum, totals_in(parts, split)[q].maximum);
      const auto denominator = [&](int split) {
        const SoftmaxTotal total = totals_in(parts, split)[q];
        return total.sum * std::exp(total.maximum - maximum);
      };
      float sum = 0;
      for (int split = 0; split < splits; ++split) sum += denominator(split);
      float* out = group.queries[q].out;
      std::fill_n(out, value_dim_, 0.f);
      for (int split = 0; split < splits; ++split)
        stream_.kernels.add_scaled(out, output_in(parts, split, q), denominator(split) / sum, value_dim_, out);
    }
  }

  Stream& stream_;
  int key_dim_, value_dim_, splits_;
  float scale_;
};

}  // namespace rapidmoe
