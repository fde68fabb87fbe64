// The inner loops of a product, for vectors of either width.
//
// The file that includes this defines, in an unnamed namespace: TARGET, the attribute that enables
// its instructions; Vector and Words, of LANES floats and integers; MOST_ROWS, whose sums fit in
// the registers, two vectors each; and the operations on vectors that are used below.
#pragma once
#include <type_traits>
#include <utility>

namespace {

// What a pass over all the inputs reads. It gives two vectors of sums for each of some rows.
struct Pass {
  const float* words;  // the first row's, in the tile's first line
  Index lines;
  const float *starts, *run_starts;  // the first row's
  const char* weights[2];
};
using Sums = Vector[MOST_ROWS][2];

// Each kind of arithmetic says how to read a step's weights, and how to add its products.
struct Fp32 {
  static constexpr Index STEP_BYTES = PANEL * sizeof(float);
  TARGET static Vector weights(const char* from) { return *(const Vector*)from; }
  TARGET static Vector add(Vector sum, Vector x, Vector weights) { return fmadd(x, weights, sum); }
};

struct Fp16 : Fp32 {
  static constexpr Index STEP_BYTES = PANEL * sizeof(Half);
  TARGET static Vector weights(const char* from) { return widened((const Half*)from); }
};

struct Int16 : Fp32 {
  TARGET static Vector add(Vector sum, Vector x, Vector weights) {
    sum = Vector(Words(sum) + pair_products(Words(x), Words(weights)));
    asm("" : "+v"(sum));  // or the compiler reorders the sums, and spills
    return sum;
  }
};

struct Int8 : Fp32 {
  TARGET static Vector add(Vector sum, Vector x, Vector weights) {
    sum = Vector(Shorts(sum) + byte_products(Words(weights), Words(x)));
    asm("" : "+v"(sum));
    return sum;
  }
};

// Adds one step's products to the sums, and moves on to the next step's weights.
template <class Arithmetic, int ROWS>
[[gnu::always_inline]] TARGET inline void add_step(const float* words, const char*& left,
                                                   const char*& right, Prefetch& prefetch,
                                                   Vector* low, Vector* high) {
  for (int panel = 0; panel < 2 * LANES / PANEL; ++panel) prefetch();
  Vector first = Arithmetic::weights(left), second = Arithmetic::weights(right);
  left += Arithmetic::STEP_BYTES, right += Arithmetic::STEP_BYTES;
#pragma GCC unroll 12
  for (int row = 0; row < ROWS; ++row) {
    Vector x = broadcast(words[row * LINE]);
    low[row] = Arithmetic::add(low[row], x, first);
    high[row] = Arithmetic::add(high[row], x, second);
  }
}

template <class Arithmetic, int ROWS>
[[gnu::noinline]] TARGET void sum_rows(const Pass& pass, Prefetch prefetch, Sums sums) {
  Vector low[ROWS], high[ROWS];
#pragma GCC unroll 12
  for (int row = 0; row < ROWS; ++row) low[row] = high[row] = broadcast(pass.starts[row]);
  const float* words = pass.words;
  const char *left = pass.weights[0], *right = pass.weights[1];
  for (Index line = 0; line < pass.lines; ++line, words += (TILE - 1) * LINE) {
    // GCC copies each integer sum once in every turn of this loop, so those take a line in one.
    if constexpr (std::is_same_v<Arithmetic, Int16>) {
#pragma GCC unroll 16
      for (int step = 0; step < LINE; ++step)
        add_step<Arithmetic, ROWS>(words++, left, right, prefetch, low, high);
    } else {
#pragma GCC unroll 4
      for (int step = 0; step < LINE; ++step)
        add_step<Arithmetic, ROWS>(words++, left, right, prefetch, low, high);
    }
  }
#pragma GCC unroll 12
  for (int row = 0; row < ROWS; ++row) sums[row][0] = low[row], sums[row][1] = high[row];
}

// Without VNNI, bytes are multiplied into 16-bit sums, and widening those costs as much again. So
// a run of steps is added in 16 bits first. A sum may wrap around on its way, but pack.cpp's scales
// make it end within range.
template <int ROWS>
[[gnu::noinline]] TARGET void sum_bytes(const Pass& pass, Prefetch prefetch, Sums sums) {
  for (int row = 0; row < ROWS; ++row) sums[row][0] = sums[row][1] = Vector{};
  const float *words = pass.words, *starts = pass.run_starts;
  const char *left = pass.weights[0], *right = pass.weights[1];
  for (Index end = RUN, steps = pass.lines * LINE; end <= steps; end += RUN) {
    Vector low[ROWS], high[ROWS], ones = Vector(Shorts{} + 1);
#pragma GCC unroll 12
    for (int row = 0; row < ROWS; ++row) low[row] = high[row] = broadcast(starts[row]);
#pragma GCC unroll 8
    for (int step = 0; step < RUN; ++step)
      add_step<Int8, ROWS>(words++, left, right, prefetch, low, high);
#pragma GCC unroll 12
    for (int row = 0; row < ROWS; ++row) {
      sums[row][0] = Int16::add(sums[row][0], low[row], ones);
      sums[row][1] = Int16::add(sums[row][1], high[row], ones);
    }
    starts += std::extent_v<Tile::ByRow>;
    if (end % LINE == 0) words += (TILE - 1) * LINE;
  }
}

template <class Arithmetic, int ROWS = MOST_ROWS>
TARGET void sum(const Pass& pass, Index rows, Prefetch prefetch, Sums sums) {
  if constexpr (ROWS > 1)
    if (rows < ROWS) return sum<Arithmetic, ROWS - 1>(pass, rows, prefetch, sums);
  if constexpr (std::is_same_v<Arithmetic, Int8>)
    sum_bytes<ROWS>(pass, prefetch, sums);
  else
    sum_rows<Arithmetic, ROWS>(pass, prefetch, sums);
}

// Turns the sums of one vector of outputs, for some rows, into those outputs.
struct Finisher {
  Vector bias, scales, floor;
  Index left;  // the outputs from this vector's first on

  [[gnu::always_inline]] TARGET Finisher(const Matrix& matrix, const char* panel, Index column)
      : left(matrix.outputs - column) {
    bias = matrix.bias && left > 0 ? load_vector(matrix.bias + column, left) : Vector{};
    auto* header = (const PanelHeader*)panel;
    scales = matrix.has_integers() ? *(const Vector*)(header->scales + column % PANEL) : Vector{};
    floor = broadcast(matrix.activation == RELU ? 0 : -INFINITY);
  }

  // `IS_PLAIN` promises a whole vector and no GELU, which leaves the loop with no branches.
  template <bool HAS_INTEGERS, bool IS_PLAIN>
  [[gnu::always_inline]] TARGET void apply(const Vector* sums, const float* row_scales, Index rows,
                                           Rows outputs, bool adds, bool has_gelu) const {
    Index count = IS_PLAIN ? LANES : left;
    for (Index row = 0; row < rows; ++row) {
      Vector x = sums[2 * row];
      if (HAS_INTEGERS) x = as_floats(Words(x)) * (scales * row_scales[row]);
      x = larger(floor, x + bias);
      if (!IS_PLAIN && has_gelu) x = gelu(x);
      if (adds) x += load_vector(outputs[row], count);
      store(outputs[row], x, count);
    }
  }
};

using Sum = void(const Pass&, Index rows, Prefetch, Sums);

template <Format FORMAT, Sum SUM>
TARGET void multiply_strip(const Patch& patch) {
  constexpr bool HAS_INTEGERS = FORMAT == INT16 || FORMAT == INT8;
  Matrix matrix = patch.matrix;  // a copy, which the stores below cannot change
  matrix.format = FORMAT;
  const Tile& tile = patch.tile;
  const Rows outputs = patch.outputs;
  const bool adds = patch.adds, has_gelu = matrix.activation == GELU;
  const Index rows = patch.rows, start = patch.strip * STRIP;
  Prefetch prefetch = patch.prefetch;
  if (rows > MOST_ROWS) prefetch.step = ceil_div(prefetch.step, TILE / MOST_ROWS);

  for (Index column = start; column < std::min(start + STRIP, matrix.outputs); column += 2 * LANES)
    for (Index row = 0; row < rows; row += MOST_ROWS) {
      Index count = std::min(MOST_ROWS, rows - row);
      Pass pass = {tile.lines()[0][row], matrix.lines(), tile.starts + row,
                   *tile.run_starts(matrix) + row};
      const char* panels[2];
      for (Index i = 0; i < 2; ++i) {
        size_t own = column + i * LANES, within = own % PANEL * matrix.step_bytes() / PANEL;
        panels[i] = matrix.panel(own / PANEL);
        pass.weights[i] = panels[i] + matrix.header_bytes() + within;
      }
      Sums sums;
      SUM(pass, count, prefetch, sums);
      prefetch.next += prefetch.step * pass.lines * LINE * (2 * LANES / PANEL);
#pragma GCC unroll 2
      for (Index i = 0; i < 2; ++i) {
        Finisher finisher(matrix, panels[i], column + i * LANES);
        Rows own = outputs.from(row, column + i * LANES);
        const float* scales = tile.scales + row;
        if (finisher.left >= LANES && !has_gelu)
          finisher.apply<HAS_INTEGERS, true>(sums[0] + i, scales, count, own, adds, false);
        else if (finisher.left > 0)
          finisher.apply<HAS_INTEGERS, false>(sums[0] + i, scales, count, own, adds, has_gelu);
      }
    }
}

template <Sum SUM_INT16, Sum SUM_INT8>
TARGET void multiply_patch(const Patch& patch) {
  switch (patch.matrix.format) {
    case FP32:
      return multiply_strip<FP32, sum<Fp32>>(patch);
    case FP16:
      return multiply_strip<FP16, sum<Fp16>>(patch);
    case INT16:
      return multiply_strip<INT16, SUM_INT16>(patch);
    case INT8:
      return multiply_strip<INT8, SUM_INT8>(patch);
  }
}

}  // namespace
