#include "experts.hpp"

#include <algorithm>
#include <numeric>

namespace rapidmoe {
namespace {

// Up to this many rows, each thread sums its own neurons into a private output. Beyond, threads own columns instead.
constexpr int kFewRows = 8;
constexpr int kPrefetchBytes = 4096;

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

}  // namespace

void ExpertPass::gate_up(const CodedExperts& coded, const Selection& selection, const float* inputs, float* gate,
                         float* up, const Pause& pause) {
  plan(coded, selection, pause);
  round_inputs(inputs);
  in_slices([&](int first, int end) {
    pool_.run(end - first, [&](int task, int thread) { project(first + task, thread, false, gate, up); });
  });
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
  in_slices([&](int first, int end) {
    pool_.run(end - first, [&](int task, int thread) {
      const Block& block = blocks_[first + task];
      project(first + task, thread, true, gate, up);
      for (const Piece& piece : pieces_of(block))
        kernels_.activate(gate + piece.first, up + piece.first, piece.count, activations + piece.first);
      weigh(block, activations);
    });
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
      Block block{int64_t(expert) * coded.width + neuron, neuron, limit - neuron, int(pieces_.size()), 0, 0};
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

// Calls body(first block, end block): once, or with a pause after every few blocks per thread.
template <class Body>
void ExpertPass::in_slices(const Body& body) {
  const int blocks = blocks_.size(), slice = *pause_ ? 4 * pool_.threads() : blocks;
  for (int first = 0; first < blocks; first += slice) {
    body(first, std::min(first + slice, blocks));
    if (*pause_) (*pause_)();
  }
}

int ExpertPass::offset_in(const Block& block, const Piece& piece, int i) const {
  return selection_.neurons ? selection_.neurons[piece.first + i] - selection_.first_neuron - block.first_neuron : i;
}

// Whether down should unpack the whole span once for all pieces, multiplying by zero where a piece lacks a neuron.
// Unpacking a vector costs about as much as four multiplications by it.
bool ExpertPass::shares_vectors(const Block& block) const {
  return block.neurons * (4 + block.pieces) < block.entries * (4 + 1);
}

// The addresses of one piece's vectors, or with no piece, of the whole span's.
int ExpertPass::list_vectors(const Block& block, const Piece* only, const uint8_t* table, int64_t stride,
                             const uint8_t** out) const {
  const int count = only ? only->count : block.neurons;
  for (int i = 0; i < count; ++i) out[i] = table + (block.start + (only ? offset_in(block, *only, i) : i)) * stride;
  return count;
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

void ExpertPass::project(int index, int thread, bool add, float* gate, float* up) {
  const Block& block = blocks_[index];
  const auto pieces = pieces_of(block);
  const int hidden = coded_->hidden;
  const int64_t stride = 2 * coded_->vector_bytes();
  Carver carver(pool_, thread, project_scratch(hidden) + pieces.size() * (8 + 16 * kSpan));
  auto* scratch = carver.take<uint8_t>(project_scratch(hidden));
  auto* inputs = carver.take<const int8_t*>(pieces.size());
  auto* products = carver.take<int32_t>(pieces.size() * kSpan * 2);
  const auto input_of = [&](int row) { return inputs_.data() + row * row_stride(); };
  const auto write = [&](const int32_t* product, int offset, int row, int entry) {
    const float* scales = coded_->gate_up_scales + 2 * (block.start + offset);
    const Rounded& input = input_scales_[row];
    const auto value = [&](int v) { return float(2 * product[v] - kTopLevel * input.sum) * (scales[v] * input.scale); };
    gate[entry] = add ? gate[entry] + value(0) : value(0);
    up[entry] = add ? up[entry] + value(1) : value(1);
  };

  // This block's vectors, then those of the next, which this thread will most likely take too.
  const uint8_t* vectors[3 * kSpan];
  const auto list = [&](const Block& of, const uint8_t** out) {
    return list_vectors(of, of.pieces == 1 ? &pieces_[of.first_piece] : nullptr, coded_->gate_up, stride, out);
  };
  const int count = list(block, vectors);
  const int listed = count + (index + 1 < int(blocks_.size()) ? list(blocks_[index + 1], vectors + count) : 0);
  const int ahead = std::clamp<int>(kPrefetchBytes / stride, 1, kSpan);
  std::fill_n(vectors + listed, ahead, vectors[listed - 1]);
  for (int at = 0; at < 2 * block.neurons; at += 16) __builtin_prefetch(coded_->gate_up_scales + 2 * block.start + at);
  const auto kernel = kernels_.codes(coded_->book).project;

  if (block.entries == count * block.pieces) {  // every piece has the same neurons
    for (int p = 0; p < block.pieces; ++p) inputs[p] = input_of(pieces[p].row);
    kernel(coded_->book, {vectors, vectors + ahead, count}, hidden, inputs, block.pieces, products, scratch);
    for (int p = 0; p < block.pieces; ++p)
      for (int i = 0; i < count; ++i)
        write(products + 2 * (p * count + i), offset_in(block, pieces[p], i), pieces[p].row, pieces[p].first + i);
    return;
  }

  // Otherwise turn the lists around, so that each neuron is unpacked once for the rows that chose it.
  struct Use {
    int row, entry;
  };
  Use* uses = carver.take<Use>(pieces.size() * kSpan);
  int use_counts[kSpan] = {};
  for (const Piece& piece : pieces)
    for (int i = 0; i < piece.count; ++i) {
      const int offset = offset_in(block, piece, i);
      uses[offset * block.pieces + use_counts[offset]++] = {piece.row, piece.first + i};
    }
  for (int offset = 0; offset < block.neurons; ++offset, uses += block.pieces) {
    const int users = use_counts[offset];
    if (users == 0) continue;
    for (int u = 0; u < users; ++u) inputs[u] = input_of(uses[u].row);
    kernel(coded_->book, {vectors + offset, vectors + offset + ahead, 1}, hidden, inputs, users, products, scratch);
    for (int u = 0; u < users; ++u) write(products + 2 * u, offset, uses[u].row, uses[u].entry);
  }
}

// Rounds each piece's down coefficients to int8, laid out as `combine` will list the vectors.
void ExpertPass::weigh(const Block& block, const float* activations) {
  const bool spread = selection_.neurons && shares_vectors(block);
  const float* scales = coded_->down_scales + block.start;
  for (Piece& piece : pieces_of(block)) {
    alignas(64) float exact[kSpan] = {};
    for (int i = 0; i < piece.count; ++i) {
      const int offset = offset_in(block, piece, i);
      exact[spread ? offset : i] = activations[piece.first + i] * scales[offset] * piece.weight;
    }
    piece.rounded = kernels_.round_to_int8(exact, kSpan, coefficients_of(piece));
  }
}

// Adds one block to `sums`, within a range of tiles and of rows. Blocks before `end` may be prefetched.
void ExpertPass::combine(int index, int end, int thread, int first_tile, int last_tile, int first_row, int last_row,
                         int32_t* sums) {
  const Block& block = blocks_[index];
  Carver carver(pool_, thread, kCombineScratch + block.pieces * sizeof(Term));
  auto* scratch = carver.take<uint8_t>(kCombineScratch);
  Term* terms = carver.take<Term>(block.pieces);
  const int64_t stride = coded_->vector_bytes();

  const uint8_t *vectors[kSpan], *ahead[kSpan];
  const Block& next = blocks_[std::min(index + 1, end - 1)];
  const int known =
      list_vectors(next, next.pieces == 1 ? &pieces_[next.first_piece] : nullptr, coded_->down, stride, ahead);
  std::fill(ahead + known, ahead + kSpan, ahead[0]);
  const auto run = [&](const Piece* only, int term_count) {
    const int count = list_vectors(block, only, coded_->down, stride, vectors), padded = (count + 3) / 4 * 4;
    std::fill(vectors + count, vectors + padded, vectors[0]);
    kernels_.codes(coded_->book)
        .combine(coded_->book, {vectors, ahead, padded}, first_tile, last_tile, terms, term_count, scratch);
  };

  const bool shared = shares_vectors(block);
  int term_count = 0;
  for (const Piece& piece : pieces_of(block)) {
    if (piece.row < first_row || piece.row >= last_row) continue;
    const float scale = units_[piece.row] > 0 ? float(piece.rounded.scale / units_[piece.row]) : 0;
    terms[shared ? term_count++ : 0] = {coefficients_of(piece), piece.rounded.sum, scale,
                                        sums + piece.row * row_stride()};
    if (!shared) run(&piece, 1);
  }
  if (term_count > 0) run(nullptr, term_count);
}

// Pieces are added in fixed point, where order does not matter, in a unit that keeps the row's worst case in 31 bits.
void ExpertPass::sum_down(float* outputs) {
  const int rows = selection_.rows, hidden = coded_->hidden, tiles = coded_->tiles(), threads = pool_.threads();
  units_.assign(rows, 0);
  for (const Piece& piece : pieces_)
    units_[piece.row] += double(piece.rounded.scale) * (piece.rounded.magnitude * kTopLevel) * 0x1p-30;

  const bool few = rows <= kFewRows;
  const int copies = few ? threads : 1;
  const int64_t copy_stride = rows * row_stride();
  int32_t* sums = sums_.reserve(copies * copy_stride);
  const int across = std::min(tiles, threads), along = (threads + across - 1) / across;
  in_slices([&](int first, int end) {
    if (few) {
      pool_.run(end - first, [&](int task, int thread) {
        combine(first + task, end, thread, 0, tiles, 0, rows, sums + thread * copy_stride);
      });
      return;
    }
    pool_.run(across * along, [&](int task, int thread) {
      const int x = task % across, y = task / across;
      for (int block = first; block < end; ++block)
        combine(block, end, thread, tiles * x / across, tiles * (x + 1) / across, rows * y / along,
                rows * (y + 1) / along, sums);
    });
  });

  const int strips = hidden / kRotationBlock;
  pool_.run_ranges(rows * strips, std::max(1, 32 / copies), [&](int64_t first, int64_t last, int) {
    for (int64_t strip = first; strip < last; ++strip) {
      const int64_t row = strip / strips, column = strip % strips * kRotationBlock;
      int32_t total[kRotationBlock] = {};
      for (int copy = 0; copy < copies; ++copy) {
        int32_t* part = sums + copy * copy_stride + row * row_stride() + column;
        for (int i = 0; i < kRotationBlock; ++i) total[i] += part[i], part[i] = 0;
      }
      const float unit = float(units_[row]);
      for (int i = 0; i < kRotationBlock; ++i) outputs[row * hidden + column + i] = float(total[i]) * unit;
    }
  });
}

}  // namespace rapidmoe
