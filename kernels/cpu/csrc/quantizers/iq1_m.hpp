// Quantizes to IQ1_M. A weight is d x (2 x scale + 1) x (ternary +/- 1/8), where 16 weights share the scale and
// eight share the sign. Of the 6,561 patterns of eight ternaries, only the 2,048 on the grid can be stored.
#pragma once

#include <cstring>
#include <span>
#include <utility>
#include <vector>

#include "normalized_block.hpp"

namespace rapidmoe::quantizers {

// Holds the grid, and for every pattern the grid's points that are nearest to it. A digit is a ternary plus 1.
class TernaryGrid {
 public:
  static constexpr int kPoints = 2048;

  // Takes the points as `ternary_grid` in weights/quant_types.py packs them.
  explicit TernaryGrid(const uint32_t* packed) : neighbours_(kPatterns) {
    for (int point = 0; point < kPoints; ++point)
      for (int i = 0; i < 8; ++i) digits_[point][i] = std::min((packed[point] >> (i % 4 * 8 + i / 4 * 4)) & 3, 2u);
    for (int pattern = 0; pattern < kPatterns; ++pattern) neighbours_[pattern] = find_neighbours(pattern);
  }

  // Writes one block to `out`, which must hold zeros.
  void quantize(const float* weights, const float* importance, uint8_t* out) const {
    const NormalizedBlock block(weights, importance, /*evenness=*/2);
    float steps[kSuperblockGroups];
    for (int g = 0; g < kSuperblockGroups; ++g) steps[g] = ideal_step(block.x + g * kGroup, block.w + g * kGroup);

    Fit fit{.d = std::ranges::max(steps) / (2 * kTopScale + 1), .scales = {}, .codes = {}};
    for (int g = 0; g < kSuperblockGroups; ++g)
      fit.scales[g] = int(nearest_level((ratio(steps[g], fit.d) - 1) / 2, kTopScale));
    for (int pass = 0; pass < 2; ++pass) {
      for (int g = 0; g < kSuperblockGroups; ++g) try_neighbouring_scales(block, g, fit);
      fit.d = least_squares_d(block, fit);
    }
    pack(block, fit, out);
  }

 private:
  static constexpr int kPatterns = 6561;
  static constexpr int kCandidates = 12;  // the points that are tried for a pattern that is off the grid
  static constexpr int kTopScale = 7;
  // A least-squares fit this coarse shrinks every product by about a sixth. This wins back most of that.
  static constexpr float kGain = 1.1f;

  struct Neighbours {
    uint16_t count;
    uint16_t points[kCandidates];
  };

  // A code stands for eight weights. It is a point of the grid, with bit 11 set if the 1/8 is subtracted.
  struct Choice {
    float error;
    int code;
  };

  struct Fit {
    float d;
    int scales[kSuperblockGroups];
    int codes[kSuperblock / 8];
  };

  // Returns the ternary, digit - 1, plus or minus 1/8.
  static float digit_value(int digit, bool minus) { return float(digit) - (minus ? 1.125f : 0.875f); }

  // Returns the points of the grid that are nearest to a pattern, which is eight digits in base 3. One that is on the
  // grid has only itself as a neighbour.
  Neighbours find_neighbours(int pattern) const {
    int digits[8];
    for (int i = 0; i < 8; ++i, pattern /= 3) digits[i] = pattern % 3;

    std::pair<int, uint16_t> distances_and_points[kPoints];
    for (int point = 0; point < kPoints; ++point) {
      int distance = 0;
      for (int i = 0; i < 8; ++i) distance += (digits[i] - digits_[point][i]) * (digits[i] - digits_[point][i]);
      distances_and_points[point] = {distance, point};
    }
    std::ranges::partial_sort(distances_and_points, distances_and_points + kCandidates);

    Neighbours neighbours;
    const bool on_grid = distances_and_points[0].first == 0;
    neighbours.count = on_grid ? 1 : kCandidates;
    for (int i = 0; i < kCandidates; ++i) neighbours.points[i] = distances_and_points[i].second;
    return neighbours;
  }

  // Returns the size of a group's ternaries by Lloyd's algorithm, as if every pattern were on the grid.
  static float ideal_step(const float* x, const float* w) {
    float step = 0;
    for (int pass = 0; pass < 3; ++pass) {
      float sum_wx = 0, sum_w = 0;
      for (int i = 0; i < kGroup; ++i) {
        const float w_if_nonzero = std::abs(x[i]) >= step / 2 ? w[i] : 0;
        sum_wx += w_if_nonzero * std::abs(x[i]);
        sum_w += w_if_nonzero;
      }
      step = ratio(sum_wx, sum_w);
    }
    return step;
  }

  // Chooses group g's codes under its scale and under the scales next to it, and keeps the best.
  void try_neighbouring_scales(const NormalizedBlock& block, int g, Fit& fit) const {
    const float* x = block.x + g * kGroup;
    const float* w = block.w + g * kGroup;
    const int lowest_scale = std::max(fit.scales[g] - 1, 0);
    const int highest_scale = std::min(fit.scales[g] + 1, kTopScale);
    float least_error = INFINITY;
    for (int scale = lowest_scale; scale <= highest_scale; ++scale) {
      const float step = fit.d * float(2 * scale + 1);
      const Choice first = choose_code(x, w, step);
      const Choice second = choose_code(x + 8, w + 8, step);
      if (first.error + second.error < least_error) {
        least_error = first.error + second.error;
        fit.scales[g] = scale;
        fit.codes[2 * g] = first.code;
        fit.codes[2 * g + 1] = second.code;
      }
    }
  }

  // Rounds eight weights under each sign of the 1/8, and tries the neighbours of the resulting pattern.
  Choice choose_code(const float* x, const float* w, float step) const {
    Choice best{.error = INFINITY, .code = 0};
    for (const bool minus : {false, true}) {
      float costs[3][8];  // [digit][weight]
      for (int digit = 0; digit < 3; ++digit) {
        for (int i = 0; i < 8; ++i) {
          const float difference = x[i] - step * digit_value(digit, minus);
          costs[digit][i] = w[i] * difference * difference;
        }
      }
      int pattern = 0;
      for (int i = 7; i >= 0; --i) {
        // The costs are convex in the digit, so the cheapest digit is the number of times that the cost falls.
        const int digit = int(costs[1][i] < costs[0][i]) + int(costs[2][i] < costs[1][i]);
        pattern = 3 * pattern + digit;
      }

      const int sign_bit = minus ? kPoints : 0;
      for (const uint16_t point : std::span(neighbours_[pattern].points, neighbours_[pattern].count)) {
        float error = 0;
        for (int i = 0; i < 8; ++i) error += costs[digits_[point][i]][i];
        best.code = error < best.error ? point + sign_bit : best.code;
        best.error = std::min(best.error, error);
      }
    }
    return best;
  }

  // Returns the block's scale d that minimizes the weighted squared error, with its codes and group scales fixed.
  float least_squares_d(const NormalizedBlock& block, const Fit& fit) const {
    float qx = 0, qq = 0;
    for (int i = 0; i < kSuperblock; ++i) {
      const int code = fit.codes[i / 8];
      const float value = digit_value(digits_[code % kPoints][i % 8], /*minus=*/code >= kPoints);
      const float q = float(2 * fit.scales[i / kGroup] + 1) * value;
      qx += block.w[i] * q * block.x[i];
      qq += block.w[i] * q * q;
    }
    return ratio(qx, qq);
  }

  // Writes GGUF's block: the codes' low bytes, their high nibbles, and four 16-bit fields. Each field has four 3-bit
  // scales and one nibble of d.
  static void pack(const NormalizedBlock& block, const Fit& fit, uint8_t* out) {
    for (int i = 0; i < kSuperblock / 8; ++i) {
      out[i] = fit.codes[i] & 255;
      out[32 + i / 2] |= (fit.codes[i] >> 8) << (i % 2 * 4);
    }
    const uint16_t d_bits = block.half_bits(fit.d * kGain);
    uint16_t fields[4];
    for (int i = 0; i < 4; ++i) fields[i] = ((d_bits >> (4 * i)) & 15) << 12;
    for (int g = 0; g < kSuperblockGroups; ++g) fields[g / 4] |= fit.scales[g] << (g % 4 * 3);
    std::memcpy(out + 48, fields, sizeof fields);
  }

  uint8_t digits_[kPoints][8];
  std::vector<Neighbours> neighbours_;  // by pattern
};

}  // namespace rapidmoe::quantizers
