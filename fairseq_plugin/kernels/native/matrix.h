// Packed weights, and products with them.
//
// A panel holds the weights of 16 outputs, in the order in which a product reads them. Each output
// is summed over its inputs in one fixed order, so it depends on neither the rows nor the threads.
#pragma once
#include "team.h"

constexpr Index PANEL = 16;
constexpr Index GROUP = 16;  // the inputs that an int8 product takes at once

enum Format : Index { FP32, FP16, INT8 };
enum Activation : Index { IDENTITY, RELU, GELU };
using Half = uint16_t;

struct Matrix {
  Index outputs, inputs;
  Format format;
  Activation activation;
  char* panels;
  const float* bias;  // or null

  Index panel_count() const { return ceil_div(outputs, PANEL); }
  Index panel_bytes() const;
  char* panel(Index index) const { return panels + index * panel_bytes(); }
};

// An int8 panel is this, and then [inputs / 4][PANEL][4] weights.
struct Int8Header {
  float scales[PANEL];
  int32_t sums[PANEL];
};

inline Index Matrix::panel_bytes() const {
  if (format == INT8) return sizeof(Int8Header) + round_up(inputs, GROUP) * PANEL;
  return inputs * PANEL * (format == FP16 ? sizeof(Half) : sizeof(float));
}

// The part of the next panel that a tile fetches while it computes.
struct Prefetch {
  const char* next;
  Index step;  // for each 64 bytes that the tile reads
  void operator()() {
    _mm_prefetch(next, _MM_HINT_T1);
    next += step;
  }
};

// A row of inputs is `scale * (byte - zero)`.
struct Int8Row {
  float scale;
  int32_t zero;
  uint8_t bytes[];
};
// An odd number of cache lines, so that rows fall in different sets of the cache.
inline Index int8_row_bytes(Index inputs) {
  return (ceil_div(sizeof(Int8Row) + round_up(inputs, GROUP), 64) | 1) * 64;
}

constexpr Index FLOAT_TILE = 6, INT8_TILE = 24;  // the most rows that meet a panel at once
using Tile = Floats[INT8_TILE][2];

void pack_panel(const Matrix& matrix, Rows weight, Index panel);
void quantise_panel(Rows weight, Index outputs, Index inputs, char* panel);
void quantise_row(const float* row, Index inputs, Int8Row& quantised);
void int8_tile(const char* rows, Index count, Index inputs, const char* panel, Prefetch, Tile sums);

enum Vectors { AVX2, AVX512, VNNI };
extern Vectors vectors;
// Two panels, and at most FLOAT_TILE rows. The second panel's sums start at that row.
template <class Weight>
void float_pair(Rows rows, Index count, Index inputs, const Weight* panel, Prefetch, Tile sums);
void int8_pair(const char* rows, Index count, Index inputs, const char* panel, Prefetch, Tile sums);

// `outputs = activation(inputs @ weight.T + bias)`, or `+=`. It ends with no barrier.
void multiply(const Team&, const Matrix&, Rows inputs, Rows outputs, Index rows, bool adds = false);
Needs product_needs(const Matrix&, Index rows, Index threads);
