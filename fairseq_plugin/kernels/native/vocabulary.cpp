#include "vocabulary.h"

#include <cfloat>
#include <iterator>

EXPORT_SIZE(Rescoring);

// Leaves out NaN.
static float block_maximum(const float* block) {
  Floats peaks[4] = {all(-INFINITY), all(-INFINITY), all(-INFINITY), all(-INFINITY)};
  for (Index i = 0; i < BLOCK; i += 8) peaks[i / 8 % 4] = larger(load(block + i), peaks[i / 8 % 4]);
  return largest_of(larger(larger(peaks[0], peaks[1]), larger(peaks[2], peaks[3])));
}

// Minimax polynomials for 2^x within half a unit of zero. The first is within 1e-7, and the second
// within 1e-4, which is far less than int8 changes a logit.
constexpr float EXACT[] = {1.326472707e-3f, 9.671512649e-3f, 5.550733744e-2f,
                           2.402224209e-1f, 6.931469776e-1f, 1.f};
constexpr float ROUGH[] = {5.500893e-2f, 2.4221097e-1f, 6.9328293e-1f, 1.f};

template <const auto& TERMS>
static void summarise(const Logits& logits, Index row, Index index) {
  const float* block = logits.block(row, index);
  float peak = block_maximum(block), shift = std::max(peak, -FLT_MAX);
  // Adding this rounds to a whole number, and leaves the exponent of its power in the lowest bits.
  const Floats rounder = all(0x1.8p23f + 127), log2_e = all(1.44269504f);
  Floats masses[2] = {};
  // Four vectors go side by side, since each term has to wait for the one before.
#pragma GCC unroll 1
  for (const float* end = block + BLOCK; block < end; block += 32) {
    Floats rounded[4], rests[4], series[4];
    for (int i = 0; i < 4; ++i) {
      Floats x = larger(all(-88), load(block + 8 * i) - shift);  // whose power has exponent zero
      rounded[i] = fmadd(x, log2_e, rounder);
      rests[i] = fmadd(x, log2_e, rounder - rounded[i]), series[i] = all(TERMS[0]);
    }
    for (size_t term = 1; term < std::size(TERMS); ++term)
      for (int i = 0; i < 4; ++i) {
        series[i] = fmadd(series[i], rests[i], all(TERMS[term]));
        asm volatile("" : "+x"(series[i]));  // or the compiler takes them one by one again
      }
    for (int i = 0; i < 4; ++i) {
      Floats power = Floats(_mm256_slli_epi32(Integers(rounded[i]), 23));
      masses[i % 2] = fmadd(series[i], power, masses[i % 2]);
    }
  }
  logits.maxima[row * logits.blocks + index] = peak;
  logits.masses[row * logits.blocks + index] = sum_of(masses[0] + masses[1]);
}

float Logits::normaliser(Index row) const {
  const float *own_maxima = maxima + row * blocks, *own_masses = masses + row * blocks;
  float peak = *std::max_element(own_maxima, own_maxima + blocks);
  double mass = 0;
  for (Index i = 0; i < blocks; i += 8) {
    Floats below = smaller(all(0), load(own_maxima + i, blocks - i) - peak);
    mass += sum_of(exponential(below) * load(own_masses + i, blocks - i));
  }
  return peak + std::log(mass);
}

void project(const Team& team, const Matrix& matrix, Rows inputs, const Logits& logits, Index rows,
             char* tiles) {
  auto then = [&](Index row, Index block) {
    matrix.format == INT8 ? summarise<ROUGH>(logits, row, block)
                          : summarise<EXACT>(logits, row, block);
  };
  Outputs outputs = {{logits.data, logits.row_stride},
                     false,
                     BLOCK,
                     logits.block_stride,
                     Callback<Index, Index>::to(then)};
  multiply(team, matrix, inputs, outputs, rows, tiles);
}

void Best::offer_row(const Logits& logits, Index row, float offset, Index first_entry) {
  if (!(offset > -INFINITY)) return;
  for (Index index = 0; index < logits.blocks; ++index) {
    if (logits.maxima && logits.maxima[row * logits.blocks + index] + offset <= threshold())
      continue;
    const float* block = logits.block(row, index);
    for (Index i = 0; i < BLOCK; i += 8) {
      Floats sums = load(block + i) + offset;
      int above = _mm256_movemask_ps(_mm256_cmp_ps(sums, all(threshold()), _CMP_GT_OQ));
      for (; above; above &= above - 1) {
        int lane = __builtin_ctz(above);
        offer(sums[lane], first_entry + index * BLOCK + i + lane);
      }
    }
  }
}

static float dot(const float* a, const float* b, Index count) {
  Floats sums[4] = {};
  in_steps<32>(count, [&](Index first, Index left) {
    for (int part = 0; part < 4; ++part) {
      Index at = 8 * part;
      sums[part] =
          fmadd(load(a + first + at, left - at), load(b + first + at, left - at), sums[part]);
    }
  });
  return sum_of(sums[0] + sums[1] + sums[2] + sums[3]);
}

void Rescoring::apply(const Logits& logits, Index row, const float* input, const Index* pinned,
                      char* scratch) const {
  Best best(scratch, best_count);
  best.offer_row(logits, row, 0, 0);
  Candidate *first = best.candidates, *end = first + best_count;
  for (Index i = 0; i < pinned_count; ++i) *end++ = {0, pinned[i]};
  std::sort(first, end, [](Candidate a, Candidate b) { return a.entry < b.entry; });
  float shift = dot(centre, input, width);
  for (Candidate* each = first; each < end; ++each) {
    Index token = each->entry, block = token / BLOCK;
    if (token < words)
      logits.at(row, token) = dot(weight + token * width, input, width) - shift + bias[token];
    if (each + 1 == end || each[1].entry / BLOCK != block) summarise<EXACT>(logits, row, block);
  }
}

// `bounds` may be null.
EXPORT Status top_k(float* data, const float* offsets, float* bounds, float* sums, Index* entries,
                    Index sentences, Index rows, Index blocks, Index count, Index threads) {
  Index size = blocks * BLOCK, work = 4 * (sentences - 1) * rows * size;
  Logits logits = {data, blocks, size, BLOCK, bounds};
  return run({threads, work, count * Index(sizeof(Candidate))}, [&](const Team& team) {
    team.for_each(sentences, work, [&](Index i, Member self) {
      Best best(self.scratch, count);
      for (Index row = 0; row < rows; ++row)
        best.offer_row(logits, i * rows + row, offsets[i * rows + row], row * size);
      const Candidate* ranked = best.sorted();
      for (Index rank = 0; rank < count; ++rank) {
        sums[i * count + rank] = ranked[rank].sum;
        entries[i * count + rank] = ranked[rank].entry;
      }
    });
  });
}

EXPORT Status normalise(float* data, float* normalisers, float* maxima, Index rows, Index blocks,
                        Index threads) {
  Index work = 16 * rows * blocks * BLOCK;
  return run({threads, work, 0, floats_bytes(rows * blocks)}, [&](Team team) {
    Logits logits = {data, blocks, blocks * BLOCK, BLOCK, maxima, team.take(rows * blocks)};
    team.for_each(rows, work, [&](Index row, Member) {
      for (Index block = 0; block < blocks; ++block) summarise<EXACT>(logits, row, block);
      normalisers[row] = logits.normaliser(row);
    });
  });
}

// `pinned` is [rows, pinned_count].
EXPORT Status screen(const Matrix* matrix, const Rescoring* rescoring, float* inputs,
                     const Index* pinned, float* data, float* normalisers, float* maxima,
                     Index rows, Index threads) {
  if (!are_below(pinned, rows * rescoring->pinned_count, rescoring->words)) return BAD_INDEX;
  Index blocks = matrix->outputs / BLOCK, work = product_work(*matrix, rows);
  Index bytes = floats_bytes(rows * blocks) + tiles_bytes(*matrix, rows);
  return run({threads, work, rescoring->scratch_bytes(), bytes}, [&](Team team) {
    Logits logits = {data, blocks, blocks * BLOCK, BLOCK, maxima, team.take(rows * blocks)};
    Rows hidden = {inputs, matrix->inputs};
    project(team, *matrix, hidden, logits, rows, team.shared);
    team.for_each(rows, work, [&](Index row, Member self) {
      const Index* own = pinned + row * rescoring->pinned_count;
      rescoring->apply(logits, row, hidden[row], own, self.scratch);
      normalisers[row] = logits.normaliser(row);
    });
  });
}
