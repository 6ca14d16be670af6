// Computes down, as weighted sums of coded vectors. A *quad* is four consecutive vectors of a list, which are zipped
// together. Both stages go into the same sums, because finishing those costs as much as adding a quad to them.
#pragma once

#include "codes.hpp"

namespace rapidmoe {
namespace {

// Holds `Registers` registers of columns for each of `Terms` terms.
template <class Isa, int Registers, int Terms>
class ColumnSums {
 public:
  // Adds some quads, whose coefficients begin at `first_vector`. `levels_of(quad, levels)` supplies their levels, as
  // `Decoder` gives them when zipped.
  template <class Levels>
  RAPIDMOE_INLINE void add(const Levels& levels_of, int quads, const Term* terms, int64_t first_vector) {
    const auto add_and_fold = [&](int64_t first, auto size) {
      RAPIDMOE_UNROLL
      for (int step = 0; step < size.value; ++step) {
        const int64_t quad = first + step;
        typename Isa::U8 levels[Registers];
        levels_of(quad, levels);
        RAPIDMOE_UNROLL
        for (int t = 0; t < Terms; ++t) {
          const auto coefficients = Isa::splat(terms[t].coefficients + first_vector + 4 * quad);
          RAPIDMOE_UNROLL
          for (int r = 0; r < Registers; ++r) sums_[t][r].add(levels[r], coefficients);
        }
      }
      RAPIDMOE_UNROLL
      for (int i = 0; i < Terms * Registers; ++i) sums_[i / Registers][i % Registers].fold();
    };
    int64_t first = 0;
    for (; first + Isa::kAddsPerFold <= quads; first += Isa::kAddsPerFold)
      add_and_fold(first, Constant<Isa::kAddsPerFold>{});
    if constexpr (Isa::kAddsPerFold > 1)
      if (first < quads)
        with_constant<Isa::kAddsPerFold - 1>(quads - first, [&](auto size) { add_and_fold(first, size); });
  }

  // Adds the sums to the terms' outputs, from `column` on. Each quarter of a zipped tile has had `Dims` registers.
  template <int Dims>
  RAPIDMOE_INLINE void finish(const Term* terms, int column) const {
    using I32 = typename Isa::I32;
    RAPIDMOE_UNROLL
    for (int t = 0; t < Terms; ++t) {
      const Term term = terms[t];
      // A weight is 2 x (its level - kTopLevel / 2). The sums are small enough for floats to hold their halves exactly.
      const float offset = kTopLevel / 2.f * term.coefficient_sum;
      const float scale = 2 * term.scale;
      RAPIDMOE_UNROLL
      for (int r = 0; r < Registers; ++r) {
        const auto exact = __builtin_convertvector(sums_[t][r].lanes, typename Isa::F32) - offset;
        int32_t* out = term.out + column + r / Dims * Isa::kLanes + r % Dims * kTileCodes;
        store(out, load<I32>(out) + Isa::nearest(exact * scale));
      }
    }
  }

 private:
  typename Isa::Sum sums_[Terms][Registers];
};

// Adds one register of unpacked codes to any number of terms, in groups that fill the registers.
template <class Isa, int Dims>
RAPIDMOE_APART void combine_unpacked(const typename Isa::U8 (*unpacked)[Dims], int quads, const Term* terms,
                                     int term_count, int column) {
  const auto stored = [&](int64_t quad, typename Isa::U8* levels) {
    RAPIDMOE_UNROLL
    for (int d = 0; d < Dims; ++d) levels[d] = Isa::load_once(&unpacked[quad][d]);
  };
  in_groups<Isa::kSums / Dims>(term_count, [&](int term, auto size) {
    ColumnSums<Isa, Dims, size> sums;
    sums.add(stored, quads, terms + term, /*first_vector=*/0);
    sums.template finish<Dims>(terms + term, column);
  });
}

// Widens the tails of four vectors, which begin `offset` bytes into them, and zips them as any other tile.
template <class Isa, Code C>
RAPIDMOE_APART void zip_tails(const uint8_t* const* vectors, int64_t offset, int octets, uint8_t* out) {
  WidenedTail<C> tails[4];
  const uint8_t* tiles[4];
  for (int v = 0; v < 4; ++v) {
    tails[v].read(vectors[v] + offset, octets);
    tiles[v] = tails[v].tile();
  }
  Decoder<Isa, C>::zip(tiles, 0, out);
}

// Takes one stage's vectors through `combine`, a tile at a time.
template <class Isa, Code C>
class ZippedStage {
  using Zipped = uint8_t[Decoder<Isa, C>::kZippedBytes];

 public:
  const int first_vector;  // This is the place of its first coefficient.
  const int quads;

  RAPIDMOE_INLINE ZippedStage(const StageVectors& stage, int first_vector, int hidden, uint8_t* scratch)
      : first_vector(first_vector),
        quads(stage.vectors.count / 4),
        decode_(*stage.book),
        vectors_(stage.vectors),
        layout_{.code = C, .hidden = hidden},
        zipped_(reinterpret_cast<Zipped*>(scratch)) {}

  RAPIDMOE_INLINE void zip(int tile) {
    offset_ = tile * C.tile_bytes();
    if (tile < layout_.whole_tiles()) {
      for (int64_t quad = 0; quad < quads; ++quad) decode_.zip(vectors_.at + 4 * quad, offset_, zipped_[quad]);
    } else {
      for (int64_t quad = 0; quad < quads; ++quad)
        zip_tails<Isa, C>(vectors_.at + 4 * quad, offset_, layout_.octets(), zipped_[quad]);
    }
    for (int v = vectors_.count; v < vectors_.ahead_count; ++v) prefetch(vectors_.ahead[v] + offset_);
  }

  // Returns the `levels_of` for some quarters of the zipped tile, from the one that `pass` numbers. The prefetches are
  // spread over the passes, because the core would drop most of a burst.
  template <int Quarters>
  RAPIDMOE_INLINE auto levels_of(int pass) const {
    return [this, pass](int64_t quad, typename Isa::U8* levels) {
      RAPIDMOE_UNROLL
      for (int q = 0; q < Quarters; ++q) {
        constexpr int kPassesPerPrefetch = kTileCodes / Isa::kBytes;
        if ((pass + q) % kPassesPerPrefetch == 0)
          prefetch(vectors_.ahead[4 * quad + (pass + q) / kPassesPerPrefetch] + offset_);
        decode_(zipped_[quad], pass / 4 * Isa::kBytes, pass % 4 + q, levels + q * C.dims);
      }
    };
  }

 private:
  const Decoder<Isa, C> decode_;
  const VectorList vectors_;
  const VectorLayout layout_;
  Zipped* const zipped_;
  int64_t offset_ = 0;
};

// Calls add_tile(column, stages...) for each of some tiles, once all the stages have zipped it.
template <class Isa, Code C, class AddTile>
RAPIDMOE_INLINE void for_zipped_tiles(const DownVectors& down, int first_tile, int last_tile, uint8_t* scratch,
                                      const AddTile& add_tile) {
  const auto run = [&](auto... stages) {
    for (int tile = first_tile; tile < last_tile; ++tile) {
      (stages.zip(tile), ...);
      add_tile(tile * C.tile_weights(), stages...);
    }
  };
  const ZippedStage<Isa, C> first(down.stages[0], /*first_vector=*/0, down.hidden, scratch);
  if constexpr (C == kFirstStageCode) {
    const int count = down.stages[0].vectors.count;
    run(first, ZippedStage<Isa, kSecondStageCode>(down.stages[1], count, down.hidden,
                                                  scratch + count / 4 * Decoder<Isa, C>::kZippedBytes));
  } else {
    run(first);
  }
}

// A zipped tile is decoded in this many passes, each of which takes a quarter of one register of codes.
template <class Isa>
constexpr int kPasses = 4 * kTileCodes / Isa::kBytes;

// Does what `combine` does for one term. The levels go straight from the registers into the sums.
template <class Isa, Code C>
RAPIDMOE_APART void combine_one(const DownVectors& down, int first_tile, int last_tile, const Term term,
                                uint8_t* scratch) {
  constexpr int kQuarters = Isa::kSums / 2 / C.dims;
  for_zipped_tiles<Isa, C>(down, first_tile, last_tile, scratch, [&](int column, const auto&... stages) {
    RAPIDMOE_UNROLL
    for (int pass = 0; pass < kPasses<Isa>; pass += kQuarters) {
      ColumnSums<Isa, kQuarters * C.dims, 1> sums;
      (sums.add(stages.template levels_of<kQuarters>(pass), stages.quads, &term, stages.first_vector), ...);
      sums.template finish<C.dims>(&term, column + pass * Isa::kLanes);
    }
  });
}

// Implements `CodeKernels::combine`. The first half of the scratch is for zipped codes, and the second for levels.
template <class Isa, Code C>
RAPIDMOE_KERNEL void combine(const DownVectors& down, int first_tile, int last_tile, const Term* terms, int term_count,
                             uint8_t* scratch) {
  if (term_count == 1) return combine_one<Isa, C>(down, first_tile, last_tile, terms[0], scratch);
  auto* const unpacked = reinterpret_cast<typename Isa::U8(*)[C.dims]>(scratch + kCombineScratch / 2);
  for_zipped_tiles<Isa, C>(down, first_tile, last_tile, scratch, [&](int column, const auto&... stages) {
    RAPIDMOE_UNROLL
    for (int pass = 0; pass < kPasses<Isa>; ++pass) {
      const auto unpack = [&](const auto& stage) {
        const auto levels_of = stage.template levels_of<1>(pass);
        for (int quad = 0; quad < stage.quads; ++quad) levels_of(quad, unpacked[stage.first_vector / 4 + quad]);
      };
      (unpack(stages), ...);
      combine_unpacked<Isa, C.dims>(unpacked, (stages.quads + ...), terms, term_count, column + pass * Isa::kLanes);
    }
  });
}

// Adds one tile of a term, whose vectors' levels are in their slots of `unpacked`.
template <class Isa, Code C>
RAPIDMOE_APART void combine_picked(const uint8_t (*unpacked)[C.tile_weights()], const Term term, int column) {
  using U8 = typename Isa::U8;
  constexpr int kRegisters = Isa::kSums / 2;
  for (int first = 0; first < C.tile_weights(); first += kRegisters * Isa::kLanes) {
    const auto zipped = [&](int64_t quad, U8* quarters) {
      RAPIDMOE_UNROLL
      for (int r = 0; r < kRegisters; r += 4) {
        const int at = first + r * Isa::kLanes;
        const auto levels = [&](int v) { return Isa::load_once(unpacked[term.picks[4 * quad + v]] + at); };
        interleave_four(levels(0), levels(1), levels(2), levels(3), quarters + r);
      }
    };
    ColumnSums<Isa, kRegisters, /*Terms=*/1> sums;
    sums.add(zipped, term.pick_count / 4, &term, /*first_vector=*/0);
    sums.template finish</*Dims=*/1>(&term, column + first);
  }
}

// Stores the levels of one tile of each of a stage's vectors in its slot.
template <class Isa, Code C>
RAPIDMOE_INLINE void unpack_into_slots(const StageVectors& stage, int hidden, int tile, uint8_t* slots) {
  const Decoder<Isa, C> decode(*stage.book);
  const VectorLayout layout{.code = C, .hidden = hidden};
  const bool is_tail = tile == layout.whole_tiles();
  for (int v = 0; v < stage.vectors.count; ++v) {
    const uint8_t* codes = stage.vectors.at[v] + tile * C.tile_bytes();
    WidenedTail<C> tail;
    if (is_tail) tail.read(codes, layout.octets());
    unpack_tile(decode, is_tail ? tail.tile() : codes, slots + stage.slots[v] * C.tile_weights());
  }
}

// Prefetches a tile of one of `parts` parts of the vectors that come next.
template <Code C>
RAPIDMOE_INLINE void prefetch_part(const VectorList& vectors, int tile, int part, int parts) {
  for (int v = part; v < vectors.ahead_count; v += parts) prefetch(vectors.ahead[v] + tile * C.tile_bytes());
}

// Implements `CodeKernels::combine_picks`. Each vector's tile is decoded once, and each term zips the levels of its
// own. The prefetches are spread over the terms.
template <class Isa, Code C>
RAPIDMOE_KERNEL void combine_picks(const DownVectors& down, int first_tile, int last_tile, const Term* terms,
                                   int term_count, uint8_t* scratch) {
  constexpr bool kHasSecond = C == kFirstStageCode;
  const auto& [first, second] = down.stages;
  auto* const unpacked = reinterpret_cast<const uint8_t (*)[C.tile_weights()]>(scratch);
  for (int tile = first_tile; tile < last_tile; ++tile) {
    unpack_into_slots<Isa, C>(first, down.hidden, tile, scratch);
    if constexpr (kHasSecond) unpack_into_slots<Isa, kSecondStageCode>(second, down.hidden, tile, scratch);
    for (int term = 0; term < term_count; ++term) {
      prefetch_part<C>(first.vectors, tile, term, term_count);
      if constexpr (kHasSecond) prefetch_part<kSecondStageCode>(second.vectors, tile, term, term_count);
      const Term& later = terms[smaller(term + 2, term_count - 1)];
      __builtin_prefetch(later.coefficients);
      __builtin_prefetch(later.picks);
      __builtin_prefetch(later.picks + later.pick_count - 1);
      const int32_t* later_sums = later.out + tile * C.tile_weights();
      for (int column = 0; column < C.tile_weights(); column += kLineBytes / 4) __builtin_prefetch(later_sums + column);
      combine_picked<Isa, C>(unpacked, terms[term], tile * C.tile_weights());
    }
  }
}

// Implements `Kernels::collect_sums`. Within each run of Isa::kBytes columns, `combine` leaves the groups of four
// transposed, and this puts them back.
template <class Isa>
void collect_sums(int32_t* sums, int copies, int64_t stride, int count, float unit, float* out) {
  using I32 = typename Isa::I32;
  for (int first = 0; first < count; first += Isa::kLanes) {
    I32 total{};
    for (int copy = 0; copy < copies; ++copy) {
      int32_t* part = sums + copy * stride + first;
      total += load<I32>(part);
      store(part, I32{});
    }
    const auto values = __builtin_convertvector(total, typename Isa::F32) * unit;
    float* group = out + first / Isa::kBytes * Isa::kBytes + first / Isa::kLanes % 4 * 4;
    RAPIDMOE_UNROLL
    for (int lane = 0; lane < Isa::kBytes / 16; ++lane)
      __builtin_memcpy(group + 16 * lane, reinterpret_cast<const char*>(&values) + 16 * lane, 16);
  }
}

}  // namespace
}  // namespace rapidmoe
