// Quantizes to Q2_K and Q4_K.
#pragma once

#include <array>
#include <cstring>

#include "normalized_block.hpp"

namespace rapidmoe::quantizers {

// Fits one superblock, in which a weight is d x scale x level - dmin x minimum. A group shares its integer scale and
// minimum. The inner loops run across the groups, so that they vectorise.
template <int Groups, int TopLevel, int TopScale>
class AffineFit {
  static constexpr int kGroupSize = kSuperblock / Groups;
  using ByGroup = std::array<float, Groups>;

  // A group's weights are approximated by step x level - offset.
  struct Grids {
    ByGroup steps{}, offsets{};
  };

  // Holds each group's weighted sums of q, q^2 and q x, where q is the level that weight x rounds to.
  struct Moments {
    ByGroup q{}, qq{}, qx{};
  };

 public:
  // Fits 256 weights. It finds each group's best real step and offset, rounds those to integer multiples of d and dmin,
  // and then twice improves the integers and refits d and dmin.
  AffineFit(const float* weights, const float* importance) : block_(weights, importance, /*evenness=*/1) {
    for (int i = 0; i < kSuperblock; ++i) {
      const int g = i / kGroupSize;
      x_[i % kGroupSize][g] = block_.x[i];
      w_[i % kGroupSize][g] = block_.w[i];
      sum_w_[g] += block_.w[i];
      sum_wx_[g] += block_.w[i] * block_.x[i];
    }

    const Grids grids = fit_real_grids();
    d_ = block_.storable(std::ranges::max(grids.steps) / TopScale);
    dmin_ = block_.storable(std::ranges::max(grids.offsets) / TopScale);
    for (int g = 0; g < Groups; ++g) {
      scales_[g] = nearest_level(ratio(grids.steps[g], d_), TopScale);
      minimums_[g] = nearest_level(ratio(grids.offsets[g], dmin_), TopScale);
    }
    for (int pass = 0; pass < 2; ++pass) {
      try_neighbouring_scales();
      refit_d_and_dmin();
    }
  }

  int scale(int group) const { return int(scales_[group]); }
  int minimum(int group) const { return int(minimums_[group]); }

  // Returns the level that is stored for weight i.
  int level(int i) const {
    const int g = i / kGroupSize;
    return int(nearest_level(ratio(block_.x[i] + dmin_ * minimums_[g], d_ * scales_[g]), TopLevel));
  }

  // Writes the two fp16 values, in four bytes.
  void store_d_and_dmin(uint8_t* out) const {
    const uint16_t halves[] = {block_.half_bits(d_), block_.half_bits(dmin_)};
    std::memcpy(out, halves, sizeof halves);
  }

 private:
  // Rounds every weight to its group's grid, and returns the sums from which a fit and its error follow.
  Moments round_to(const Grids& grids) const {
    Moments sums;
    ByGroup inverse_steps;
    for (int g = 0; g < Groups; ++g) inverse_steps[g] = ratio(1, grids.steps[g]);
    for (int i = 0; i < kGroupSize; ++i) {
#pragma GCC unroll 1  // Once unrolled, this loop is no longer vectorised.
      for (int g = 0; g < Groups; ++g) {
        const float q = nearest_level((x_[i][g] + grids.offsets[g]) * inverse_steps[g], TopLevel);
        const float wq = w_[i][g] * q;
        sums.q[g] += wq;
        sums.qq[g] += wq * q;
        sums.qx[g] += wq * x_[i][g];
      }
    }
    return sums;
  }

  // Returns the steps and offsets that these integer scales and minimums give under the current d and dmin.
  Grids grids_of(const ByGroup& scales, const ByGroup& minimums) const {
    Grids grids;
    for (int g = 0; g < Groups; ++g) {
      grids.steps[g] = d_ * scales[g];
      grids.offsets[g] = dmin_ * minimums[g];
    }
    return grids;
  }

  // Returns a group's weighted squared error, less a term that does not depend on the fit.
  float error(const Moments& sums, int g, float step, float offset) const {
    return step * (step * sums.qq[g] - 2 * (offset * sums.q[g] + sums.qx[g])) +
           offset * (offset * sum_w_[g] + 2 * sum_wx_[g]);
  }

  // Lays grids of several widths over each group's range, and keeps the best regression on any of their levels.
  Grids fit_real_grids() const {
    ByGroup lowest{};  // An offset cannot be negative, so the range starts at 0 or below.
    ByGroup highest = x_[0];
    for (const ByGroup& weights : x_) {
      for (int g = 0; g < Groups; ++g) {
        lowest[g] = std::min(lowest[g], weights[g]);
        highest[g] = std::max(highest[g], weights[g]);
      }
    }

    Grids best;
    ByGroup least_errors;
    least_errors.fill(INFINITY);
    for (float extra_levels = -0.8f; extra_levels < 1.7f; extra_levels += 0.3f) {
      for (const float fraction_below : {0.f, 0.5f, 1.f}) {
        Grids grids;
        for (int g = 0; g < Groups; ++g) {
          grids.steps[g] = (highest[g] - lowest[g]) / (TopLevel + extra_levels);
          grids.offsets[g] = -lowest[g] - fraction_below * extra_levels * grids.steps[g];
        }
        regress(round_to(grids), best, least_errors);
      }
    }
    regress(round_to(best), best, least_errors);
    return best;
  }

  // Fits each group's step and offset to its levels by least squares, and puts them in `best` if they are better.
  void regress(const Moments& sums, Grids& best, ByGroup& least_errors) const {
    for (int g = 0; g < Groups; ++g) {
      const float determinant = sum_w_[g] * sums.qq[g] - sums.q[g] * sums.q[g];
      float step = ratio(sum_w_[g] * sums.qx[g] - sum_wx_[g] * sums.q[g], determinant);
      float offset = ratio(step * sums.q[g] - sum_wx_[g], sum_w_[g]);
      if (offset < 0 || determinant <= 1e-5f * sum_w_[g] * sums.qq[g]) {
        offset = 0;
        step = ratio(sums.qx[g], sums.qq[g]);
      }
      if (sums.qq[g] == 0) offset = std::max(ratio(-sum_wx_[g], sum_w_[g]), 0.f);  // The group is constant.

      const float new_error = error(sums, g, step, offset);
      if (new_error < least_errors[g]) {
        least_errors[g] = new_error;
        best.steps[g] = step;
        best.offsets[g] = offset;
      }
    }
  }

  // Moves each group's integer scale and minimum by up to 1, if that lowers its error.
  void try_neighbouring_scales() {
    const ByGroup first_scales = scales_;
    const ByGroup first_minimums = minimums_;
    ByGroup least_errors;
    least_errors.fill(INFINITY);
    for (const float scale_change : {0, -1, 1}) {
      for (const float minimum_change : {0, -1, 1}) {
        ByGroup scales, minimums;
        for (int g = 0; g < Groups; ++g) {
          scales[g] = nearest_level(first_scales[g] + scale_change, TopScale);
          minimums[g] = nearest_level(first_minimums[g] + minimum_change, TopScale);
        }
        const Grids grids = grids_of(scales, minimums);
        const Moments sums = round_to(grids);
        for (int g = 0; g < Groups; ++g) {
          const float new_error = error(sums, g, grids.steps[g], grids.offsets[g]);
          if (new_error < least_errors[g]) {
            least_errors[g] = new_error;
            scales_[g] = scales[g];
            minimums_[g] = minimums[g];
          }
        }
      }
    }
  }

  // Solves the normal equations for d and dmin. In the sums' names, s is scale x level and m is the minimum.
  void refit_d_and_dmin() {
    const Moments sums = round_to(grids_of(scales_, minimums_));
    double ss = 0, sm = 0, mm = 0, sx = 0, mx = 0;
    for (int g = 0; g < Groups; ++g) {
      ss += scales_[g] * scales_[g] * sums.qq[g];
      sm += scales_[g] * minimums_[g] * sums.q[g];
      mm += minimums_[g] * minimums_[g] * sum_w_[g];
      sx += scales_[g] * sums.qx[g];
      mx += minimums_[g] * sum_wx_[g];
    }
    const double determinant = ss * mm - sm * sm;
    if (determinant <= 1e-5 * ss * mm) return;
    d_ = block_.storable((sx * mm - sm * mx) / determinant);
    dmin_ = block_.storable((sx * sm - ss * mx) / determinant);
  }

  const NormalizedBlock block_;
  ByGroup x_[kGroupSize], w_[kGroupSize];  // the block's, transposed
  ByGroup sum_w_{}, sum_wx_{};
  ByGroup scales_, minimums_;
  float d_, dmin_;
};

// Writes one block to `out`, which must hold zeros.
inline void quantize_q2_k(const float* weights, const float* importance, uint8_t* out) {
  const AffineFit</*Groups=*/16, /*TopLevel=*/3, /*TopScale=*/15> fit(weights, importance);
  for (int g = 0; g < 16; ++g) out[g] = fit.scale(g) | fit.minimum(g) << 4;
  for (int i = 0; i < kSuperblock; ++i) out[16 + i / 128 * 32 + i % 32] |= fit.level(i) << (i / 32 % 4 * 2);
  fit.store_d_and_dmin(out + 80);
}

// Writes one block to `out`, which must hold zeros.
inline void quantize_q4_k(const float* weights, const float* importance, uint8_t* out) {
  const AffineFit</*Groups=*/8, /*TopLevel=*/15, /*TopScale=*/63> fit(weights, importance);
  fit.store_d_and_dmin(out);
  for (int g = 0; g < 4; ++g) {
    out[4 + g] = fit.scale(g) | (fit.scale(g + 4) >> 4) << 6;
    out[8 + g] = fit.minimum(g) | (fit.minimum(g + 4) >> 4) << 6;
    out[12 + g] = (fit.scale(g + 4) & 15) | (fit.minimum(g + 4) & 15) << 4;
  }
  for (int i = 0; i < kSuperblock; ++i) out[16 + i / 64 * 32 + i % 32] |= fit.level(i) << (i / 32 % 2 * 4);
}

}  // namespace rapidmoe::quantizers
