// Scaled dot-product attention. A memory's row is all heads' keys, and then their values.
#pragma once
#include "matrix.h"

struct Range {
  Index first, end;
};

struct Heads {
  Index count, width;
  Index units() const { return count * width; }
  float scale() const { return 1 / std::sqrt(float(width)); }
};

// The rows of a memory that some queries all see.
struct Visible {
  Rows memory;
  Index length;
  const Index* rows;           // [length]
  const float* distance_bias;  // [length, heads], from the last row backwards; or null
  bool is_cold = true;         // whether the rows are unlikely to be in the processor's cache
};

// A few queries, on a memory as it lies. `report` is [queries * heads] rows of weights, or null.
void attend_in_place(Heads, Range own_heads, Visible, Rows queries, Index count, Rows mixed,
                     Rows report, char* scratch);
Index in_place_bytes(Heads, Index queries, Index length);

// One head of many queries, on the first `length` rows of a memory. If it is causal, query i sees
// only the rows up to i.
void attend_packed(Heads, Index head, Rows queries, Index count, Rows memory, Index length,
                   bool is_causal, Rows mixed, char* scratch);
Index packed_bytes(Heads, Index length);
