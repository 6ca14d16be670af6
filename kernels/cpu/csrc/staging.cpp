#include "staging.hpp"

#include <algorithm>
#include <cstring>

namespace rapidmoe {

bool stage(Pool& pool, const CodedExperts& held, Slice slice, std::span<const Record> records, std::span<uint8_t> out) {
  const int64_t count = records.size(), vector = held.vector_bytes(), spans = (held.width + kSpan - 1) / kSpan;
  const std::pair<const void*, int64_t> planes[] = {
      {held.gate_up, 2 * vector}, {held.gate_up_scales, 8}, {held.down, vector}, {held.down_scales, 4}};
  if (count * slice.whole_width * (3 * vector + 12) > std::ssize(out)) return false;
  pool.run(count * spans, [&](int64_t task, int) {
    const int64_t at = task / spans, first = task % spans * kSpan;
    const int64_t from = records[at].expert * int64_t(held.width) + first;
    const int64_t to = at * slice.whole_width + slice.first_neuron + first;
    uint8_t* plane = out.data();
    for (const auto& [source, neuron_bytes] : planes) {
      std::memcpy(plane + to * neuron_bytes, static_cast<const uint8_t*>(source) + from * neuron_bytes,
                  std::min<int64_t>(kSpan, held.width - first) * neuron_bytes);
      plane += count * slice.whole_width * neuron_bytes;
    }
  });
  return true;
}

bool stage(Pool& pool, const BlockExperts& held, Slice slice, std::span<const Record> records, std::span<uint8_t> out) {
  // The held matrices are `rows` high. Each goes at `start` in a whole one of `size` words, in rows `stride` apart.
  struct Plane {
    const BlockMatrices& from;
    int64_t rows, stride, start, size;
  };
  const auto inward = [&](const BlockMatrices& from) -> Plane {
    const int64_t words = from.row_words();
    return {from, held.width, words, slice.first_neuron * words, slice.whole_width * words};
  };
  const int64_t count = records.size(), block_words = block_bytes(held.down.type) / 4;
  const int64_t across = (slice.whole_width + kBlockWeights - 1) / kBlockWeights * block_words;
  const Plane down{held.down, held.hidden, across, slice.first_neuron / kBlockWeights * block_words,
                   held.hidden * across};
  const Plane planes[] = {inward(held.gate), inward(held.up), down};
  if (4 * count * (planes[0].size + planes[1].size + down.size) > std::ssize(out)) return false;

  auto* target = reinterpret_cast<uint32_t*>(out.data());
  for (const Plane& plane : planes) {
    const int words = plane.from.row_words();
    pool.run(count * plane.from.panels, [&](int64_t task, int) {
      const int64_t at = task / plane.from.panels, panel = task % plane.from.panels, first = panel * kPanelRows;
      const uint32_t* from = plane.from.panel(records[at].expert, panel);
      for (int row = 0; row < std::min<int64_t>(kPanelRows, plane.rows - first); ++row) {
        uint32_t* to = target + at * plane.size + plane.start + (first + row) * plane.stride;
        for (int word = 0; word < words; ++word) to[word] = from[word * kPanelRows + row];
      }
    });
    target += count * plane.size;
  }
  return true;
}

}  // namespace rapidmoe
