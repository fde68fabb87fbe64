// The two passes over the logits: their normaliser, and the best continuations.
#include "team.h"

constexpr Index BLOCK = 128;

// Leaves out NaN.
static float block_maximum(const float* block) {
  Floats even = all(-INFINITY), odd = even;
  for (Index i = 0; i < BLOCK; i += 16) {
    even = larger(load(block + i), even);
    odd = larger(load(block + i + 8), odd);
  }
  return largest_of(larger(even, odd));
}

static float normalise_row(const float* logits, Index blocks, float* maxima) {
  float peak = -INFINITY;
  for (Index block = 0; block < blocks; ++block)
    peak = std::max(peak, maxima[block] = block_maximum(logits + block * BLOCK));
  double mass = 0;
  for (const float* end = logits + blocks * BLOCK; logits < end; logits += BLOCK) {
    Floats part = all(0);
    for (Index i = 0; i < BLOCK; i += 8) part += exponential(load(logits + i) - peak);
    mass += sum_of(part);
  }
  return peak + std::log(mass);
}

EXPORT Status normalise(const float* logits, float* normalisers, float* maxima, Index rows,
                        Index blocks, Index threads) {
  return run({threads, 16 * rows * blocks * BLOCK}, [&](const Team& team) {
    auto [first, end] = team.share(rows);
    for (Index row = first; row < end; ++row)
      normalisers[row] =
          normalise_row(logits + row * blocks * BLOCK, blocks, maxima + row * blocks);
  });
}

struct Candidate {
  float sum;
  Index entry;
  // Better, so that a heap has its worst on top. Of two equal sums, the earlier wins.
  bool operator<(const Candidate& other) const {
    return sum > other.sum || (sum == other.sum && entry < other.entry);
  }
};

// One sentence's best, in order. NaN is never above the threshold, and so never enters.
static void select(const float* logits, const float* offsets, const float* bounds, Index rows,
                   Index blocks, Candidate* best, Index count) {
  std::fill_n(best, count, Candidate{-INFINITY, 0});
  for (Index row = 0; row < rows; ++row) {
    float offset = offsets[row];
    if (!(offset > -INFINITY)) continue;
    for (Index block = row * blocks; block < (row + 1) * blocks; ++block) {
      float bound = bounds ? bounds[block] : block_maximum(logits + block * BLOCK);
      if (bound + offset <= best->sum) continue;
      for (Index entry = block * BLOCK; entry < (block + 1) * BLOCK; ++entry) {
        float sum = logits[entry] + offset;
        if (!(sum > best->sum)) continue;
        std::pop_heap(best, best + count);
        best[count - 1] = {sum, entry};
        std::push_heap(best, best + count);
      }
    }
  }
  std::sort_heap(best, best + count);
}

EXPORT Status top_k(const float* logits, const float* offsets, const float* bounds, float* sums,
                    Index* entries, Index sentences, Index rows, Index blocks, Index count,
                    Index threads) {
  Index size = rows * blocks * BLOCK, scratch_bytes = count * sizeof(Candidate);
  return run({threads, 4 * (sentences - 1) * size, scratch_bytes}, [&](const Team& team) {
    auto* best = (Candidate*)team.scratch;
    auto [first, end] = team.share(sentences);
    for (Index i = first; i < end; ++i) {
      const float* own_bounds = bounds ? bounds + i * rows * blocks : nullptr;
      select(logits + i * size, offsets + i * rows, own_bounds, rows, blocks, best, count);
      for (Index rank = 0; rank < count; ++rank) {
        sums[i * count + rank] = best[rank].sum;
        entries[i * count + rank] = best[rank].entry;
      }
    }
  });
}
