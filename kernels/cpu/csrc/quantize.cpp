// Importance-weighted quantizers for GGUF's Q2_K, Q4_K and IQ1_M. docs/bundle.md describes the fields.
//
// Each finds good real-valued scales, rounds them to the format's integers, then alternates between trying the
// neighbouring integers with fresh codes and refitting the block's fp16 scales by least squares.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include "isa/quant_types.hpp"
#include "operands.hpp"

namespace rapidmoe {
namespace {

constexpr int kGridPoints = IQ1_M::kTableWords;

// One block, divided by its largest magnitude so that no square underflows.
struct Block {
  float x[kSuperblock], w[kSuperblock], size = 0;

  // Large weights count for more than importance alone says, which keeps the fit from shrinking them.
  Block(const float* weights, const float* importance, float floor) {
    for (int i = 0; i < kSuperblock; ++i) size = std::max(size, std::abs(weights[i]));
    if (size < 1e-20f) size = 1;  // fp16 scales cannot reach these
    float mean_square = 0;
    for (int i = 0; i < kSuperblock; ++i) x[i] = weights[i] / size, mean_square += x[i] * x[i] / kSuperblock;
    for (int i = 0; i < kSuperblock; ++i) w[i] = importance[i] * std::sqrt(floor * mean_square + x[i] * x[i]);
  }

  uint16_t half(float scale) const {
    const float value = std::clamp(scale * size, 0.f, 65504.f);
    if (value < 0x1p-14f) return uint16_t(std::lrint(value * 0x1p24f));
    return uint16_t((std::bit_cast<uint32_t>(value) - 0x38000000 + 0x1000) >> 13);
  }

  float storable(float scale) const {
    const uint32_t bits = half(scale);
    return (bits < 0x400 ? float(bits) * 0x1p-24f : std::bit_cast<float>((bits << 13) + 0x38000000)) / size;
  }
};

float ratio(float a, float b) { return b > 1e-30f ? a / b : 0; }

// Written so that loops over it vectorise without SSE4.
float nearest(float x, float most) {
  x = x > 0 ? x : 0;
  return ((x < most ? x : most) + 0x1p23f) - 0x1p23f;
}

// Q2_K and Q4_K: a weight is d x s x level - dmin x m, with s and m shared by a group. Loops run across the groups.
template <int Groups, int TopLevel, int TopScale>
class AffineBlock {
  static constexpr int kSize = kSuperblock / Groups;
  using Row = std::array<float, Groups>;

  // Weighted sums over each group's levels q.
  struct Moments {
    Row q{}, qq{}, qx{};
  };

 public:
  AffineBlock(const float* weights, const float* importance) : block_(weights, importance, 1) {
    for (int i = 0; i < kSuperblock; ++i) {
      x_[i % kSize][i / kSize] = block_.x[i], w_[i % kSize][i / kSize] = block_.w[i];
      sum_w_[i / kSize] += block_.w[i], sum_x_[i / kSize] += block_.w[i] * block_.x[i];
    }
    const auto [steps, offsets] = free_fit();
    d_ = block_.storable(std::ranges::max(steps) / TopScale);
    dmin_ = block_.storable(std::ranges::max(offsets) / TopScale);
    for (int g = 0; g < Groups; ++g)
      s_[g] = nearest(ratio(steps[g], d_), TopScale), m_[g] = nearest(ratio(offsets[g], dmin_), TopScale);
    for (int pass = 0; pass < 2; ++pass) try_neighbours(), refit();
  }

  int s(int group) const { return int(s_[group]); }
  int m(int group) const { return int(m_[group]); }
  uint32_t halves() const { return block_.half(d_) | uint32_t(block_.half(dmin_)) << 16; }
  int level(int i) const {
    return int(nearest(ratio(block_.x[i] + dmin_ * m_[i / kSize], d_ * s_[i / kSize]), TopLevel));
  }

 private:
  Moments round(const Row& steps, const Row& offsets) const {
    Moments sums;
    Row inverse;
    for (int g = 0; g < Groups; ++g) inverse[g] = ratio(1, steps[g]);
    for (int i = 0; i < kSize; ++i) {
#pragma GCC unroll 1
      for (int g = 0; g < Groups; ++g) {
        const float q = nearest((x_[i][g] + offsets[g]) * inverse[g], TopLevel), wq = w_[i][g] * q;
        sums.q[g] += wq, sums.qq[g] += wq * q, sums.qx[g] += wq * x_[i][g];
      }
    }
    return sums;
  }

  Moments round_scaled(const Row& s, const Row& m) const {
    Row steps, offsets;
    for (int g = 0; g < Groups; ++g) steps[g] = d_ * s[g], offsets[g] = dmin_ * m[g];
    return round(steps, offsets);
  }

  // Up to a constant.
  float error(const Moments& sums, int g, float step, float offset) const {
    return step * (step * sums.qq[g] - 2 * (offset * sums.q[g] + sums.qx[g])) +
           offset * (offset * sum_w_[g] + 2 * sum_x_[g]);
  }

  // Lays grids of several widths over each group's range, and regresses a step and an offset on each one's levels.
  std::pair<Row, Row> free_fit() const {
    Row low{}, high = x_[0], best, best_steps{}, best_offsets{}, steps, offsets;
    best.fill(INFINITY);
    for (const Row& row : x_)
      for (int g = 0; g < Groups; ++g) low[g] = std::min(low[g], row[g]), high[g] = std::max(high[g], row[g]);
    const auto regress = [&](const Moments& sums) {
      for (int g = 0; g < Groups; ++g) {
        const float spread = sum_w_[g] * sums.qq[g] - sums.q[g] * sums.q[g];
        float step = ratio(sum_w_[g] * sums.qx[g] - sum_x_[g] * sums.q[g], spread);
        float offset = ratio(step * sums.q[g] - sum_x_[g], sum_w_[g]);
        if (offset < 0 || spread <= 1e-5f * sum_w_[g] * sums.qq[g]) offset = 0, step = ratio(sums.qx[g], sums.qq[g]);
        if (sums.qq[g] == 0) offset = std::max(ratio(-sum_x_[g], sum_w_[g]), 0.f);  // a constant group
        if (const float found = error(sums, g, step, offset); found < best[g])
          best[g] = found, best_steps[g] = step, best_offsets[g] = offset;
      }
    };
    for (float extra = -0.8f; extra < 1.7f; extra += 0.3f)
      for (const float anchor : {0.f, 0.5f, 1.f}) {
        for (int g = 0; g < Groups; ++g) {
          steps[g] = (high[g] - low[g]) / (TopLevel + extra);
          offsets[g] = -low[g] - anchor * extra * steps[g];
        }
        regress(round(steps, offsets));
      }
    regress(round(best_steps, best_offsets));
    return {best_steps, best_offsets};
  }

  void try_neighbours() {
    const Row first_s = s_, first_m = m_;
    Row best, s, m;
    best.fill(INFINITY);
    for (const float more_s : {0, -1, 1})
      for (const float more_m : {0, -1, 1}) {
        for (int g = 0; g < Groups; ++g)
          s[g] = nearest(first_s[g] + more_s, TopScale), m[g] = nearest(first_m[g] + more_m, TopScale);
        const Moments sums = round_scaled(s, m);
        for (int g = 0; g < Groups; ++g)
          if (const float found = error(sums, g, d_ * s[g], dmin_ * m[g]); found < best[g])
            best[g] = found, s_[g] = s[g], m_[g] = m[g];
      }
  }

  void refit() {
    const Moments sums = round_scaled(s_, m_);
    double ss = 0, sm = 0, mm = 0, sx = 0, mx = 0;
    for (int g = 0; g < Groups; ++g) {
      ss += s_[g] * s_[g] * sums.qq[g], sm += s_[g] * m_[g] * sums.q[g], mm += m_[g] * m_[g] * sum_w_[g];
      sx += s_[g] * sums.qx[g], mx += m_[g] * sum_x_[g];
    }
    const double spread = ss * mm - sm * sm;
    if (spread <= 1e-5 * ss * mm) return;
    d_ = block_.storable((sx * mm - sm * mx) / spread), dmin_ = block_.storable((sx * sm - ss * mx) / spread);
  }

  const Block block_;
  Row x_[kSize], w_[kSize], sum_w_{}, sum_x_{}, s_, m_;
  float d_, dmin_;
};

void quantize_q2_k(const float* weights, const float* importance, uint8_t* out) {
  const AffineBlock<16, 3, 15> fit(weights, importance);
  for (int g = 0; g < 16; ++g) out[g] = fit.s(g) | fit.m(g) << 4;
  for (int i = 0; i < kSuperblock; ++i) out[16 + i / 128 * 32 + i % 32] |= fit.level(i) << i / 32 % 4 * 2;
  const uint32_t halves = fit.halves();
  std::memcpy(out + 80, &halves, 4);
}

void quantize_q4_k(const float* weights, const float* importance, uint8_t* out) {
  const AffineBlock<8, 15, 63> fit(weights, importance);
  const uint32_t halves = fit.halves();
  std::memcpy(out, &halves, 4);
  for (int j = 0; j < 4; ++j) {
    out[4 + j] = fit.s(j) | fit.s(j + 4) >> 4 << 6;
    out[8 + j] = fit.m(j) | fit.m(j + 4) >> 4 << 6;
    out[12 + j] = (fit.s(j + 4) & 15) | (fit.m(j + 4) & 15) << 4;
  }
  for (int i = 0; i < kSuperblock; ++i) out[16 + i / 64 * 32 + i % 32] |= fit.level(i) << i / 32 % 2 * 4;
}

// IQ1_M: a weight is d x (2s + 1) x (ternary +/- 1/8), and only 2,048 of the 6,561 runs of eight ternaries exist.
class TernaryGrid {
 public:
  explicit TernaryGrid(const uint32_t* packed) : near_(kPatterns) {
    for (int point = 0; point < kGridPoints; ++point)
      for (int i = 0; i < 8; ++i) digits_[point][i] = std::min(packed[point] >> (i % 4 * 8 + i / 4 * 4) & 3, 2u);
    std::vector<std::pair<int, uint16_t>> ranked(kGridPoints);
    for (int pattern = 0; pattern < kPatterns; ++pattern) {
      int digits[8];
      for (int i = 0, rest = pattern; i < 8; ++i, rest /= 3) digits[i] = rest % 3;
      for (int point = 0; point < kGridPoints; ++point) {
        int distance = 0;
        for (int i = 0; i < 8; ++i) distance += (digits[i] - digits_[point][i]) * (digits[i] - digits_[point][i]);
        ranked[point] = {distance, point};
      }
      std::ranges::partial_sort(ranked, ranked.begin() + kCandidates);
      near_[pattern].count = ranked[0].first == 0 ? 1 : kCandidates;
      for (int c = 0; c < kCandidates; ++c) near_[pattern].points[c] = ranked[c].second;
    }
  }

  void quantize(const float* weights, const float* importance, uint8_t* out) const {
    const Block block(weights, importance, 2);
    float free[kSuperblockGroups];
    for (int g = 0; g < kSuperblockGroups; ++g) free[g] = free_scale(block.x + g * kGroup, block.w + g * kGroup);
    float d = std::ranges::max(free) / 15;
    int s[kSuperblockGroups], codes[2 * kSuperblockGroups] = {};
    for (int g = 0; g < kSuperblockGroups; ++g) s[g] = int(nearest((ratio(free[g], d) - 1) / 2, 7));

    for (int pass = 0; pass < 2; ++pass) {
      for (int g = 0; g < kSuperblockGroups; ++g) {
        float least = INFINITY;
        for (int tried = std::max(s[g] - 1, 0), last = std::min(s[g] + 1, 7); tried <= last; ++tried) {
          const float *x = block.x + g * kGroup, *w = block.w + g * kGroup, t = d * float(2 * tried + 1);
          const Choice first = choose(x, w, t), second = choose(x + 8, w + 8, t);
          if (first.error + second.error < least)
            least = first.error + second.error, s[g] = tried, codes[2 * g] = first.code, codes[2 * g + 1] = second.code;
        }
      }
      float qx = 0, qq = 0;
      for (int i = 0; i < kSuperblock; ++i) {
        const float q = float(2 * s[i / kGroup] + 1) * value(codes[i / 8], i % 8);
        qx += block.w[i] * q * block.x[i], qq += block.w[i] * q * q;
      }
      d = ratio(qx, qq);
    }

    for (int c = 0; c < 2 * kSuperblockGroups; ++c)
      out[c] = codes[c] & 255, out[32 + c / 2] |= codes[c] >> 8 << c % 2 * 4;
    uint16_t scales[4];
    for (int j = 0; j < 4; ++j) scales[j] = (block.half(d * kGain) >> 4 * j & 15) << 12;
    for (int g = 0; g < kSuperblockGroups; ++g) scales[g / 4] |= s[g] << g % 4 * 3;
    std::memcpy(out + 48, scales, sizeof scales);
  }

 private:
  static constexpr int kPatterns = 6561, kCandidates = 12;
  // A least-squares fit this coarse shrinks every product by about a sixth. This wins back most of that.
  static constexpr float kGain = 1.1f;

  struct Choice {
    float error;
    int code;  // the grid point, and bit 11 for minus
  };

  float value(int code, int i) const {
    return float(digits_[code % kGridPoints][i]) - (code < kGridPoints ? 0.875f : 1.125f);
  }

  // Lloyd's algorithm on one group, as if every ternary pattern existed.
  static float free_scale(const float* x, const float* w) {
    float t = 0;
    for (int pass = 0; pass < 3; ++pass) {
      float sum = 0, total = 0;
      for (int i = 0; i < kGroup; ++i) {
        const float counted = std::abs(x[i]) >= t / 2 ? w[i] : 0;
        sum += counted * std::abs(x[i]), total += counted;
      }
      t = ratio(sum, total);
    }
    return t;
  }

  // Rounds eight weights under each sign of the 1/8. A pattern off the grid tries the points nearest to it.
  Choice choose(const float* x, const float* w, float t) const {
    Choice best{INFINITY, 0};
    for (const int minus : {0, 1}) {
      float costs[3][8];
      int pattern = 0;
      for (int digit = 0; digit < 3; ++digit)
        for (int i = 0; i < 8; ++i) {
          const float miss = x[i] - t * (float(digit) - (minus ? 1.125f : 0.875f));
          costs[digit][i] = w[i] * miss * miss;
        }
      for (int i = 7; i >= 0; --i) pattern = 3 * pattern + (costs[1][i] < costs[0][i]) + (costs[2][i] < costs[1][i]);
      for (const uint16_t point : std::span(near_[pattern].points, near_[pattern].count)) {
        float error = 0;
        for (int i = 0; i < 8; ++i) error += costs[digits_[point][i]][i];
        best.code = error < best.error ? point + minus * kGridPoints : best.code;
        best.error = std::min(best.error, error);
      }
    }
    return best;
  }

  struct Near {
    uint16_t count, points[kCandidates];
  };
  uint8_t digits_[kGridPoints][8];  // ternary + 1
  std::vector<Near> near_;          // by pattern, in base 3
};

void quantize_blocks(Stream& stream, int type_id, const TernaryGrid& grid, Array weight_array, Array importance_array,
                     Array out_array) {
  require(type_id == Q2_K::kId || type_id == Q4_K::kId || type_id == IQ1_M::kId, "no quantizer for this type");
  const int64_t rows = weight_array.shape(0), blocks = weight_array.shape(1) / kSuperblock,
                bytes = quant_type(type_id).block_bytes;
  Operands operands;
  operands.keep(py::cast(&grid));
  const float* weights = operands.in<float>(weight_array, "weights", {rows, blocks * kSuperblock});
  const float* importance = operands.in<float>(importance_array, "importance", {blocks * kSuperblock});
  uint8_t* out = operands.out<uint8_t>(out_array, "out", {rows, blocks * bytes});
  operands.launch(stream, [=, &stream, &grid] {
    stream.pool.run(rows * blocks, [&](int64_t block, int) {
      const float *x = weights + block * kSuperblock, *counts = importance + block % blocks * kSuperblock;
      uint8_t* bits = out + block * bytes;
      std::fill_n(bits, bytes, 0);
      if (type_id == Q2_K::kId) quantize_q2_k(x, counts, bits);
      if (type_id == Q4_K::kId) quantize_q4_k(x, counts, bits);
      if (type_id == IQ1_M::kId) grid.quantize(x, counts, bits);
    });
  });
}

}  // namespace

void bind_quantize(py::module_& module) {
  py::class_<TernaryGrid>(module, "TernaryGrid").def(py::init([](Array grid) {
    return TernaryGrid(Operands().in<uint32_t>(grid, "grid", {kGridPoints}));
  }));
  module.def("quantize_blocks", &quantize_blocks);
}

}  // namespace rapidmoe
