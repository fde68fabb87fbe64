// Packed weights, and products with them.
//
// In every format, a product goes by steps. A step multiplies one 32-bit word of a row, which holds
// one, two or four inputs, by a word of weights for each output. A panel holds the weights of 16
// outputs, step by step. Each output is summed in one fixed order, so it depends on neither the
// other rows, the threads nor the width of the processor's vectors.
#pragma once
#include "team.h"

constexpr Index PANEL = 16;
constexpr Index STRIP = 2 * PANEL;  // the outputs of a task
constexpr Index LINE = 16;          // the steps in a cache line of a row
constexpr Index TILE = 12;          // the rows that meet a strip at once

enum Format : Index { FP32, FP16, INT16, INT8 };  // FP16 is only stored so, and multiplied in fp32
enum Activation : Index { IDENTITY, RELU, GELU };
using Half = uint16_t;

// The processor multiplies unsigned bytes by signed ones, so this is added to each weight in INT8.
// A row's sums start below zero by as much as that adds to them.
constexpr int WEIGHT_ZERO = 100;
// Without VNNI, the products of this many steps are added in 16 bits before they are widened.
constexpr Index RUN = 8;

// What comes before the weights in a panel of integers.
struct PanelHeader {
  float scales[PANEL];
};

struct Matrix {
  Index outputs, inputs;
  Format format;
  Activation activation;
  char* panels;
  const float* bias;  // or null

  bool has_integers() const { return format == INT16 || format == INT8; }
  Index lines() const {
    Index halvings = format == INT8 ? 2 : format == INT16;  // from inputs to steps
    return ceil_div((inputs + (1 << halvings) - 1) >> halvings, LINE);
  }
  Index strips() const { return ceil_div(outputs, STRIP); }
  Index header_bytes() const { return has_integers() ? sizeof(PanelHeader) : 0; }
  Index step_bytes() const { return PANEL * (format == FP16 ? sizeof(Half) : sizeof(float)); }
  Index panel_bytes() const { return header_bytes() + lines() * LINE * step_bytes(); }
  Index bytes() const { return 2 * strips() * panel_bytes(); }
  char* panel(Index index) const { return panels + index * panel_bytes(); }
};

// Rows of inputs, in a matrix's format. They are interleaved, so that a product reads one stream.
struct alignas(64) Tile {
  using ByRow = float[16];  // of words
  using Line = float[TILE][LINE];

  ByRow scales, starts;

  Line* lines() const { return (Line*)(this + 1); }
  // In INT8, the two 16-bit sums that each run of steps starts from.
  ByRow* run_starts(const Matrix& matrix) const { return (ByRow*)(lines() + matrix.lines()); }
  static Index bytes(const Matrix& matrix) {
    Index runs = matrix.format == INT8 ? LINE / RUN : 0;
    return sizeof(Tile) + matrix.lines() * (sizeof(Line) + runs * sizeof(ByRow));
  }
};

// `weight` starts at the panel's first output. Those past `count` get zeros.
void pack_panel(const Matrix&, Rows weight, Index count, Index panel);
void pack_row(const Matrix&, const float* inputs, Tile&, Index row);

// The part of the next strip that a tile fetches while it computes.
struct Prefetch {
  const char* next;
  Index step;  // for each step of each panel
  void operator()() {
    _mm_prefetch(next, _MM_HINT_T1);
    next += step;
  }
};

// One tile times one strip.
struct Patch {
  const Matrix& matrix;
  Index strip;
  const Tile& tile;
  Index rows;
  Rows outputs;  // from the tile's first row
  bool adds;
  Prefetch prefetch;
};

enum Vectors { AVX2, AVX512, VNNI };
void multiply_with_avx2(const Patch&);
void multiply_with_avx512(const Patch&);
void multiply_with_vnni(const Patch&);

// Where a product's outputs go. A task computes one group of them, for some rows.
struct Outputs {
  Rows rows;
  bool adds = false;
  Index group_size = STRIP, group_stride = STRIP;
  Callback<Index /*row*/, Index /*group*/>
      then;  // if set, it is called while they are in the cache
};

// `outputs = activation(inputs @ weight.T + bias)`, or `+=`. `tiles` has room for `tiles_bytes`.
void multiply(const Team&, const Matrix&, Rows inputs, const Outputs&, Index rows, char* tiles);
Index tiles_bytes(const Matrix&, Index rows);
Index product_work(const Matrix&, Index rows);
