#include "experts.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

namespace rapidmoe {
namespace {

// Up to this many rows, each thread sums its own neurons into a private output. Beyond, threads own columns instead.
constexpr int kFewRows = 8;
constexpr int kScatteredAhead = 4 * kStreamAhead;  // the hardware's own prefetching is no help there
// With fewer, a thread that is late or slow keeps the others waiting.
constexpr int kTasksPerThread = 4;
// The sums of so many columns, for the rows of one expert, stay in L2 from span to span.
constexpr int kStripColumns = 1024;

int divide_up(int count, int size) { return (count + size - 1) / size; }

// One of `parts` nearly equal parts of [0, count).
Range share(int count, int part, int parts) { return {count * part / parts, count * (part + 1) / parts}; }

// Hands out consecutive cache-line-aligned parts of one thread's scratch memory.
class Carver {
 public:
  Carver(Pool& pool, int thread, size_t bytes) : next_(pool.scratch<uint8_t>(thread, bytes + 8 * 64)) {}

  template <class T>
  T* take(size_t count) {
    T* part = reinterpret_cast<T*>(next_);
    next_ += (count * sizeof(T) + 63) / 64 * 64;
    return part;
  }

 private:
  uint8_t* next_;
};

// From products with levels, and the vectors' scales, both in pairs of gate and up.
inline void write_products(const int32_t* products, const float* scales, Rounded input, int count, bool add,
                           float* __restrict gate, float* __restrict up) {
  const auto value = [&](int at) {
    return float(2 * products[at] - kTopLevel * input.sum) * (scales[at] * input.scale);
  };
  for (int i = 0; i < count; ++i) {
    gate[i] = add ? gate[i] + value(2 * i) : value(2 * i);
    up[i] = add ? up[i] + value(2 * i + 1) : value(2 * i + 1);
  }
}

}  // namespace

void ExpertPass::gate_up(const CodedExperts& coded, const Selection& selection, const float* inputs, float* gate,
                         float* up, const Pause& pause) {
  plan(coded, selection, pause);
  round_inputs(inputs);
  project_all(false, gate, up, [](const Block&) {});
}

void ExpertPass::down(const CodedExperts& coded, const Selection& selection, const float* activations, float* outputs,
                      const Pause& pause) {
  plan(coded, selection, pause);
  pool_.run(blocks_.size(), [&](int block, int) { weigh(blocks_[block], activations); });
  sum_down(outputs);
}

void ExpertPass::refine(const CodedExperts& coded, const Selection& selection, const float* inputs, float* gate,
                        float* up, float* activations, float* outputs, const Pause& pause) {
  plan(coded, selection, pause);
  round_inputs(inputs);
  project_all(true, gate, up, [&](const Block& block) {
    for (const Piece& piece : pieces_of(block))
      kernels_.activate(gate + piece.first, up + piece.first, piece.count, activations + piece.first);
    weigh(block, activations);
  });
  sum_down(outputs);
}

// Cuts the records into pieces and groups those into blocks, in order of expert and span.
void ExpertPass::plan(const CodedExperts& coded, const Selection& selection, const Pause& pause) {
  coded_ = &coded, selection_ = selection, pause_ = &pause;
  const auto records = selection.records;
  order_.resize(records.size());
  std::iota(order_.begin(), order_.end(), 0);
  std::ranges::sort(order_, {}, [&](int record) { return std::pair(records[record].expert, record); });
  cursors_.assign(records.size(), 0);
  pieces_.clear();
  blocks_.clear();
  for (size_t first = 0, end = 0; first < order_.size(); first = end) {
    const int expert = records[order_[first]].expert;
    while (end < order_.size() && records[order_[end]].expert == expert) ++end;
    for (int neuron = 0; neuron < coded.width; neuron += kSpan) {
      const int limit = std::min(neuron + kSpan, coded.width);
      Block block{int64_t(expert) * coded.width + neuron, neuron, limit - neuron, int(pieces_.size()), 0, 0, 0};
      for (size_t at = first; at < end; ++at) {
        const Record& record = records[order_[at]];
        const int from = record.first + cursors_[at];
        int count = std::min(block.neurons, record.count);
        if (const int32_t* neurons = selection.neurons)
          count =
              std::lower_bound(neurons + from, neurons + record.first + record.count, selection.first_neuron + limit) -
              (neurons + from);
        if (count == 0) continue;
        pieces_.push_back({record.row, from, count, record.weight, {}});
        cursors_[at] += count, block.entries += count, ++block.pieces;
      }
      if (block.pieces > 0) blocks_.push_back(block);
    }
  }
  coefficients_.reserve(pieces_.size() * kSpan);
}

// Calls body(blocks): once, even for none, or with a pause after every few blocks per thread.
template <class Body>
void ExpertPass::in_slices(const Body& body) {
  const int blocks = blocks_.size(), slice = *pause_ ? kTasksPerThread * pool_.threads() : blocks;
  int first = 0;
  do {
    body(Range{first, std::min(first + slice, blocks)});
    if (*pause_) (*pause_)();
  } while ((first += slice) < blocks);
}

// Into how many tasks to cut each of some blocks.
int ExpertPass::cuts(Range blocks, int most) const {
  return std::min(most, divide_up(kTasksPerThread * pool_.threads(), std::max(1, blocks.size())));
}

// Whichever thread ends a block's last part calls then(block).
template <class Then>
void ExpertPass::project_all(bool add, float* gate, float* up, const Then& then) {
  in_slices([&](Range blocks) {
    const int parts = cuts(blocks, 8);
    pool_.run(blocks.size() * parts, [&](int task, int thread) {
      const int index = blocks.first + task / parts;
      project(index, task % parts, parts, thread, add, gate, up);
      if (parts == 1 || ++std::atomic_ref(blocks_[index].projected) == parts) then(blocks_[index]);
    });
  });
}

int ExpertPass::offset_in(const Block& block, const Piece& piece, int i) const {
  return selection_.neurons ? selection_.neurons[piece.first + i] - selection_.first_neuron - block.first_neuron : i;
}

// Whether down should unpack the whole span once for all pieces, multiplying by zero where a piece lacks a neuron.
// Unpacking a vector costs about as much as four multiplications by it.
bool ExpertPass::shares_vectors(const Block& block) const {
  return block.neurons * (4 + block.pieces) < block.entries * (4 + 1);
}

// The addresses of one piece's down vectors, or with no piece, of the whole span's.
int ExpertPass::list_down(const Block& block, const Piece* only, const uint8_t** __restrict out) const {
  const int64_t stride = coded_->vector_bytes();
  const uint8_t* first = coded_->down + block.start * stride;
  if (!only || only->count == block.neurons) {
    for (int i = 0; i < block.neurons; ++i) out[i] = first + i * stride;
    return block.neurons;
  }
  for (int i = 0; i < only->count; ++i) out[i] = first + offset_in(block, *only, i) * stride;
  return only->count;
}

// One scale a row is enough: rotation has spread any outlier over its whole block.
void ExpertPass::round_inputs(const float* inputs) {
  const int64_t hidden = coded_->hidden;
  int8_t* rounded = inputs_.reserve(selection_.rows * row_stride());
  input_scales_.resize(selection_.rows);
  pool_.run_ranges(selection_.rows, kFewRows, [&](int64_t first, int64_t last, int) {
    for (int64_t row = first; row < last; ++row)
      input_scales_[row] = kernels_.round_to_int8(inputs + row * hidden, hidden, rounded + row * row_stride());
  });
}

void ExpertPass::project(int index, int part, int parts, int thread, bool add, float* gate, float* up) {
  struct Use {
    int row, entry;
  };
  const Block& block = blocks_[index];
  const auto pieces = pieces_of(block);
  const int hidden = coded_->hidden, room = block.pieces | 1;  // for a neuron's uses; odd, or they collide in the cache
  Carver carver(pool_, thread, project_scratch(hidden) + room * (8 + 16 * kSpan));
  auto* scratch = carver.take<uint8_t>(project_scratch(hidden));
  auto* inputs = carver.take<const int8_t*>(pieces.size());
  auto* products = carver.take<int32_t>(pieces.size() * kSpan * 2);
  Use* uses = carver.take<Use>(room * kSpan);
  const auto prefetch_entries = [&](const Piece& piece) {
    for (int entry = piece.first; entry < piece.first + piece.count; entry += 16)
      __builtin_prefetch(gate + entry, 0, 2), __builtin_prefetch(up + entry, 0, 2);
  };

  // Where the pieces differ, their lists are turned around, so that a neuron is unpacked once for all that chose it.
  const bool alike = block.pieces == 1 || block.entries == block.neurons * block.pieces;
  int offsets[kSpan], users[kSpan], count = 0;
  if (alike) {
    for (; count < pieces[0].count; ++count) offsets[count] = offset_in(block, pieces[0], count);
  } else {
    std::fill_n(users, kSpan, 0);
    for (const Piece& piece : pieces) {
      if (&piece + 4 <= &pieces.back()) __builtin_prefetch(selection_.neurons + (&piece)[4].first);
      prefetch_entries(piece);
      for (int i = 0; i < piece.count; ++i) {
        const int offset = offset_in(block, piece, i);
        uses[offset * room + users[offset]++] = {piece.row, piece.first + i};
      }
    }
    for (int offset = 0; offset < block.neurons; ++offset) offsets[count] = offset, count += users[offset] > 0;
  }
  const Range mine = share(count, part, parts);

  // This block's vectors, then the first of those after it, which this thread will most likely take too.
  const int64_t stride = 2 * coded_->vector_bytes();
  const int ahead = std::min(divide_up(selection_.neurons ? kScatteredAhead : kStreamAhead, stride), kSpan);
  const uint8_t* vectors[2 * kSpan];
  int listed = 0;
  for (; listed < count; ++listed) vectors[listed] = coded_->gate_up + (block.start + offsets[listed]) * stride;
  for (auto next = blocks_.begin() + index + 1; next < blocks_.end() && listed < count + ahead; ++next) {
    const Piece& piece = pieces_[next->first_piece];
    for (int i = 0; i < piece.count && listed < count + ahead; ++i)
      vectors[listed++] = coded_->gate_up + (next->start + offset_in(*next, piece, i)) * stride;
  }
  std::fill(vectors + listed, vectors + count + ahead, vectors[0]);
  const float* scales = coded_->gate_up_scales + 2 * block.start;
  for (int at = 0; at < block.neurons; at += 8) __builtin_prefetch(scales + 2 * at, 0, 2);
  for (int at = 0; at < block.neurons; at += 16) __builtin_prefetch(coded_->down_scales + block.start + at, 0, 2);

  const auto multiply = [&](Range some, int input_count) {
    kernels_.codes(coded_->book)
        .project(coded_->book, {vectors + some.first, some.size(), vectors + some.first + ahead, some.size()}, hidden,
                 inputs, input_count, products, scratch);
  };
  const auto input_of = [&](int row) { return inputs_.data() + row * row_stride(); };
  if (alike) {
    for (int p = 0; p < block.pieces; ++p) inputs[p] = input_of(pieces[p].row);
    multiply(mine, block.pieces);
    float own_scales[2 * kSpan];
    for (int i = 0; i < mine.size(); ++i) std::copy_n(scales + 2 * offsets[mine.first + i], 2, own_scales + 2 * i);
    for (const Piece& piece : pieces) {
      if (&piece + 2 <= &pieces.back()) prefetch_entries((&piece)[2]);
      const int entry = piece.first + mine.first;
      write_products(products, own_scales, input_scales_[piece.row], mine.size(), add, gate + entry, up + entry);
      products += 2 * mine.size();
    }
    return;
  }
  for (int i = mine.first; i < mine.end; ++i) {
    const std::span<const Use> of_neuron(uses + offsets[i] * room, users[offsets[i]]);
    std::ranges::transform(of_neuron, inputs, input_of, &Use::row);
    multiply({i, i + 1}, of_neuron.size());
    for (const int32_t* product = products; const auto [row, entry] : of_neuron)
      write_products(product, scales + 2 * offsets[i], input_scales_[row], 1, add, gate + entry, up + entry),
          product += 2;
  }
}

// Rounds each piece's down coefficients to int8, laid out as `combine` will list the vectors.
void ExpertPass::weigh(const Block& block, const float* activations) {
  const bool spread = shares_vectors(block);
  const float* scales = coded_->down_scales + block.start;
  for (Piece& piece : pieces_of(block)) {
    alignas(64) float exact[kSpan] = {};
    if (piece.count == block.neurons)
      for (int i = 0; i < piece.count; ++i) exact[i] = activations[piece.first + i] * scales[i] * piece.weight;
    else
      for (int i = 0; i < piece.count; ++i) {
        const int offset = offset_in(block, piece, i);
        exact[spread ? offset : i] = activations[piece.first + i] * scales[offset] * piece.weight;
      }
    piece.rounded = kernels_.round_to_int8(exact, kSpan, coefficients_of(piece));
  }
}

// Adds one block to `sums`, within some tiles and rows. Blocks before `end` may be prefetched.
void ExpertPass::combine(int index, int end, int thread, Range tiles, Range rows, int32_t* sums) {
  const Block& block = blocks_[index];
  Carver carver(pool_, thread, kCombineScratch + block.pieces * sizeof(Term));
  auto* scratch = carver.take<uint8_t>(kCombineScratch);
  Term* terms = carver.take<Term>(block.pieces);

  const uint8_t *vectors[kSpan], *ahead[kSpan];
  const Block& next = blocks_[std::min(index + 1, end - 1)];
  int unfetched = list_down(next, next.pieces == 1 ? &pieces_[next.first_piece] : nullptr, ahead);
  const auto run = [&](const Piece* only, int term_count) {
    const int count = list_down(block, only, vectors), padded = (count + 3) / 4 * 4;
    const int ahead_count = std::max(padded, unfetched);
    std::fill(vectors + count, vectors + padded, vectors[0]);
    std::fill(ahead + std::exchange(unfetched, 0), ahead + ahead_count, vectors[0]);
    kernels_.codes(coded_->book)
        .combine(coded_->book, {vectors, padded, ahead, ahead_count}, tiles.first, tiles.end, terms, term_count,
                 scratch);
  };

  const bool shared = shares_vectors(block);
  int term_count = 0;
  for (const Piece& piece : pieces_of(block)) {
    if (piece.row < rows.first || piece.row >= rows.end) continue;
    const float scale = units_[piece.row] > 0 ? float(piece.rounded.scale / units_[piece.row]) : 0;
    terms[shared ? term_count++ : 0] = {coefficients_of(piece), piece.rounded.sum, scale,
                                        sums + piece.row * row_stride()};
    if (!shared) run(&piece, 1);
  }
  if (term_count > 0) run(nullptr, term_count);
}

// Pieces are added in fixed point, where order does not matter, in a unit that keeps the row's worst case in 31 bits.
void ExpertPass::sum_down(float* outputs) {
  units_.assign(selection_.rows, 0);
  for (const Piece& piece : pieces_)
    units_[piece.row] += double(piece.rounded.scale) * (piece.rounded.magnitude * kTopLevel) * 0x1p-30;
  selection_.rows <= kFewRows ? sum_by_neurons(outputs) : sum_by_columns(outputs);
}

// Each thread has sums of its own, and all of them then add those up.
void ExpertPass::sum_by_neurons(float* outputs) {
  const int rows = selection_.rows, hidden = coded_->hidden, copies = pool_.threads();
  const int64_t copy_stride = rows * row_stride();
  int32_t* sums = sums_.reserve(copies * copy_stride);
  in_slices([&](Range blocks) {
    const int strips = cuts(blocks, divide_up(hidden, kStripColumns));
    pool_.run(strips * blocks.size(), [&](int task, int thread) {
      const Range tiles = share(coded_->tiles(), task / blocks.size(), strips);
      combine(blocks.first + task % blocks.size(), blocks.end, thread, tiles, {0, rows}, sums + thread * copy_stride);
    });
  });
  const int strips = hidden / kTileCodes;
  pool_.run_ranges(rows * strips, std::max(1, 64 / copies), [&](int first, int last, int) {
    for (int strip = first; strip < last; ++strip) {
      const int64_t row = strip / strips, column = strip % strips * kTileCodes;
      kernels_.collect_sums(sums + row * row_stride() + column, copies, copy_stride, kTileCodes, float(units_[row]),
                            outputs + row * hidden + column);
    }
  });
}

// Each task has some columns to itself. Rows are cut too only if there are more threads than tiles.
void ExpertPass::sum_by_columns(float* outputs) {
  const int hidden = coded_->hidden, threads = pool_.threads(), tile = tile_weights(coded_->book.dims);
  const int across = std::min(coded_->tiles(), divide_up(hidden, kStripColumns * threads) * threads);
  const int along = divide_up(threads, across);
  int32_t* sums = sums_.reserve(selection_.rows * row_stride());
  in_slices([&](Range blocks) {
    pool_.run(across * along, [&](int task, int thread) {
      const Range tiles = share(coded_->tiles(), task % across, across);
      const Range rows = share(selection_.rows, task / across, along);
      for (int block = blocks.first; block < blocks.end; ++block) combine(block, blocks.end, thread, tiles, rows, sums);
      for (int64_t row = rows.first; row < rows.end && blocks.end == std::ssize(blocks_); ++row)
        kernels_.collect_sums(sums + row * row_stride() + tiles.first * tile, 1, row_stride(), tiles.size() * tile,
                              float(units_[row]), outputs + row * hidden + tiles.first * tile);
    });
  });
}

}  // namespace rapidmoe
