// The output layer, and the passes over its logits: the normaliser and the best continuations.
#pragma once
#include "matrix.h"

constexpr Index BLOCK = 128;

// Rows of logits, in blocks. A block's mass is the sum of its exponentials, over its maximum's.
struct Logits {
  float* data;
  Index blocks, row_stride, block_stride;
  float *maxima, *masses;  // [rows, blocks]

  float* block(Index row, Index index) const {
    return data + row * row_stride + index * block_stride;
  }
  float& at(Index row, Index token) const { return block(row, token / BLOCK)[token % BLOCK]; }
  // This is NaN wherever a softmax would be.
  float normaliser(Index row) const;
};

// Computes the logits, with their blocks' maxima and masses.
void project(const Team&, const Matrix&, Rows inputs, const Logits&, Index rows, char* tiles);

struct Candidate {
  float sum;
  Index entry;  // `row * V + token`
  // Better, so that a heap has its worst on top. Of two equal sums, the earlier wins.
  bool operator<(const Candidate& other) const {
    return sum > other.sum || (sum == other.sum && entry < other.entry);
  }
};

// The `count` best candidates so far, as a heap. They must be offered in the order of their
// entries.
struct Best {
  Candidate* candidates;
  Index count;

  Best(char* memory, Index count) : candidates((Candidate*)memory), count(count) {
    std::fill_n(candidates, count, Candidate{-INFINITY, 0});
  }
  float threshold() const { return candidates->sum; }
  Candidate* sorted() {
    std::sort(candidates, candidates + count);
    return candidates;
  }

  // NaN is never above the threshold, and so never enters.
  void offer(float sum, Index entry) {
    if (!(sum > threshold())) return;
    Candidate offered = {sum, entry};
    Index hole = 0;
    for (Index child = 1; child < count; hole = child, child = 2 * child + 1) {
      child += child + 1 < count && candidates[child] < candidates[child + 1];
      if (!(offered < candidates[child])) break;
      candidates[hole] = candidates[child];
    }
    candidates[hole] = offered;
  }
  // Offers each logit of a row, plus an offset. No logit may exceed its block's maximum.
  void offer_row(const Logits&, Index row, float offset, Index first_entry);
};

// What it takes to compute some of a row's logits again, in fp32.
struct Rescoring {
  Index words, width, best_count, pinned_count;
  const float *weight, *bias, *centre;  // the logits are `(weight - centre) @ input + bias`

  Index scratch_bytes() const { return (best_count + pinned_count) * sizeof(Candidate); }
  // Redoes the best logits, and those of the pinned tokens, whatever their rank.
  void apply(const Logits&, Index row, const float* input, const Index* pinned,
             char* scratch) const;
};
