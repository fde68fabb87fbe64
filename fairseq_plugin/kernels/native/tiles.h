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

// Turns one of the two columns of sums into the outputs from `column` on.
TARGET inline void finish(const Patch& patch, Index first_row, Index rows, Index column,
                          const Vector* sums) {
  const Matrix matrix = patch.matrix;  // a copy, which the stores below cannot change
  const Rows outputs = patch.outputs.from(first_row, column);
  const float* row_scales = patch.tile.scales + first_row;
  const bool adds = patch.adds, has_integers = matrix.has_integers();
  Index left = matrix.outputs - column;
  Vector bias = matrix.bias ? load_vector(matrix.bias + column, left) : Vector{}, scales = {};
  if (has_integers) {
    auto& header = *(const PanelHeader*)matrix.panel(column / PANEL);
    scales = *(const Vector*)(header.scales + column % PANEL);
  }
  for (Index row = 0; row < rows; ++row) {
    Vector x = sums[2 * row];
    if (has_integers) x = as_floats(Words(x)) * (scales * row_scales[row]);
    x += bias;
    if (matrix.activation == RELU) x = larger(Vector{}, x);
    if (matrix.activation == GELU) x = gelu(x);
    if (adds) x += load_vector(outputs[row], left);
    store(outputs[row], x, left);
  }
}

using SumIntegers = void(const Pass&, Index rows, Prefetch, Sums);

template <SumIntegers SUM_INT16, SumIntegers SUM_INT8>
TARGET void multiply_patch(Patch patch) {
  const Matrix& matrix = patch.matrix;
  Index start = patch.strip * STRIP, end = std::min(start + STRIP, matrix.outputs);
  Index passes = ceil_div(patch.rows, MOST_ROWS);
  patch.prefetch.step = ceil_div(patch.prefetch.step, passes);
  for (Index column = start; column < end; column += 2 * LANES)
    for (Index row = 0; row < patch.rows; row += MOST_ROWS) {
      Index rows = std::min(MOST_ROWS, patch.rows - row);
      Pass pass = {patch.tile.lines()[0][row], matrix.lines(), patch.tile.starts + row,
                   *patch.tile.run_starts(matrix) + row};
      for (Index i : {0, 1}) {
        Index own = column + i * LANES, within = own % PANEL * matrix.step_bytes() / PANEL;
        pass.weights[i] = matrix.panel(own / PANEL) + matrix.header_bytes() + within;
      }
      Sums sums;
      switch (matrix.format) {
        case FP32:
          sum<Fp32>(pass, rows, patch.prefetch, sums);
          break;
        case FP16:
          sum<Fp16>(pass, rows, patch.prefetch, sums);
          break;
        case INT16:
          SUM_INT16(pass, rows, patch.prefetch, sums);
          break;
        case INT8:
          SUM_INT8(pass, rows, patch.prefetch, sums);
          break;
      }
      patch.prefetch.next += patch.prefetch.step * pass.lines * LINE * (2 * LANES / PANEL);
      for (Index i = 0; i < 2 && column + i * LANES < end; ++i)
        finish(patch, row, rows, column + i * LANES, sums[0] + i);
    }
}

}  // namespace
