// A product is cut into blocks of rows and panels of outputs. Each panel is read from memory once
// for a block, and meets its rows a tile at a time.
#include <type_traits>

#include "matrix.h"

constexpr Index BLOCK_ROWS = 192;
constexpr Index PREFETCH_BYTES = 4096;      // how far a lone tile looks ahead in its own panel
constexpr Index TILES_WORTH_WIDENING = 10;  // fewer convert fp16 weights as they read them

static Floats load(const Half* from) { return _mm256_cvtph_ps(_mm_load_si128((__m128i*)from)); }

template <int ROWS, class Weight>
static void float_tile(Rows rows, Index inputs, const Weight* panel, Prefetch prefetch, Tile sums) {
  Floats low[ROWS] = {}, high[ROWS] = {};
  prefetch.step = ceil_div(prefetch.step * sizeof(Weight), sizeof(float));
#pragma GCC unroll 4
  for (Index input = 0; input < inputs; ++input, panel += PANEL) {
    prefetch();
    Floats first = load(panel), second = load(panel + 8);
#pragma GCC unroll 6
    for (int row = 0; row < ROWS; ++row) {
      Floats x = all(rows[row][input]);
      low[row] = fmadd(x, first, low[row]);
      high[row] = fmadd(x, second, high[row]);
    }
  }
#pragma GCC unroll 6
  for (int row = 0; row < ROWS; ++row) sums[row][0] = low[row], sums[row][1] = high[row];
}

template <class Weight>
constexpr void (*FLOAT_TILES[])(Rows, Index, const Weight*, Prefetch, Tile) = {
    nullptr,       float_tile<1>, float_tile<2>, float_tile<3>,
    float_tile<4>, float_tile<5>, float_tile<6>};

static void finish(const Matrix& matrix, Index panel, Tile sums, Rows outputs, Index rows,
                   bool adds) {
  Index column = panel * PANEL, left = matrix.outputs - column;
  Floats bias[2] = {};
  for (int half : {0, 1})
    if (matrix.bias) bias[half] = load(matrix.bias + column + 8 * half, left - 8 * half);
  for (Index row = 0; row < rows; ++row)
    for (int half : {0, 1}) {
      float* to = outputs[row] + column + 8 * half;
      Floats x = sums[row][half] + bias[half];
      if (matrix.activation == RELU) x = larger(all(0), x);
      if (matrix.activation == GELU) x = gelu(x);
      if (adds) x += load(to, left - 8 * half);
      store(to, x, left - 8 * half);
    }
}

// Each of `panels` meets every row. `AT_ONCE` of them are read side by side.
template <Index AT_ONCE>
static void multiply_panels(const Matrix& matrix, Range panels, Rows inputs, Rows outputs,
                            Index rows, bool adds, char* scratch) {
  constexpr bool PAIRS = AT_ONCE == 2;
  Index depth = matrix.inputs, row_bytes = int8_row_bytes(depth);
  Index height = matrix.format == INT8 && !PAIRS ? INT8_TILE : FLOAT_TILE;
  Index tiles = ceil_div(rows, height);
  Index step = ceil_div(64, tiles), part_bytes = AT_ONCE * matrix.panel_bytes() / tiles;
  bool widens = matrix.format == FP16 && tiles >= TILES_WORTH_WIDENING;

  for (Index index = panels.first; index < panels.end; index += AT_ONCE) {
    const char *panel = matrix.panel(index), *next = matrix.panel(index + AT_ONCE);
    if (widens) {
      for (Index i = 0; i < AT_ONCE * depth * PANEL; i += 8)
        store((float*)scratch + i, load((Half*)panel + i));
      panel = scratch;
    }
    for (Index row = 0; row < rows; row += height, next += part_bytes) {
      Index count = std::min(height, rows - row);
      Prefetch prefetch = {tiles == 1 && !PAIRS ? panel + PREFETCH_BYTES : next, step};
      for (Index i = 0; i < count * AT_ONCE; ++i)
        __builtin_prefetch(outputs[row + i / AT_ONCE] + (index + i % AT_ONCE) * PANEL);
      Tile sums;
      auto float_sums = [&](auto* weights) {
        using Weight = std::remove_pointer_t<decltype(weights)>;
        if (PAIRS) return float_pair(inputs.from(row), count, depth, weights, prefetch, sums);
        FLOAT_TILES<Weight>[count](inputs.from(row), depth, weights, prefetch, sums);
      };
      auto* int8_sums = PAIRS ? int8_pair : int8_tile;
      if (matrix.format == INT8)
        int8_sums(scratch + row * row_bytes, count, depth, panel, prefetch, sums);
      else if (matrix.format == FP16 && !widens)
        float_sums((Half*)panel);
      else
        float_sums((float*)panel);
      for (Index i = 0; i < AT_ONCE; ++i)
        finish(matrix, index + i, sums + i * FLOAT_TILE, outputs.from(row), count, adds);
    }
  }
}

static void multiply_block(const Matrix& matrix, Range panels, Rows inputs, Rows outputs,
                           Index rows, bool adds, char* scratch) {
  Index row_bytes = int8_row_bytes(matrix.inputs);
  for (Index row = 0; matrix.format == INT8 && row < rows; ++row)
    quantise_row(inputs[row], matrix.inputs, *(Int8Row*)(scratch + row * row_bytes));
  Index rest = vectors == AVX2 ? panels.first : panels.end - (panels.end - panels.first) % 2;
  multiply_panels<2>(matrix, {panels.first, rest}, inputs, outputs, rows, adds, scratch);
  multiply_panels<1>(matrix, {rest, panels.end}, inputs, outputs, rows, adds, scratch);
}

void multiply(const Team& team, const Matrix& matrix, Rows inputs, Rows outputs, Index rows,
              bool adds) {
  if (rows == 0) return;
  Index panels = matrix.panel_count();
  // Many threads divide the rows too, so that each still uses its rows for several panels.
  Index for_threads = std::min(ceil_div(8 * team.size, panels), rows / (2 * FLOAT_TILE));
  Index blocks = std::max(ceil_div(rows, BLOCK_ROWS), for_threads);
  Index height = round_up(ceil_div(rows, blocks), FLOAT_TILE);
  auto [task, end] = team.share(ceil_div(rows, height) * panels);
  while (task < end) {
    Index row = task / panels * height, first = task % panels;
    Index count = std::min(panels - first, end - task);
    multiply_block(matrix, {first, first + count}, inputs.from(row), outputs.from(row),
                   std::min(height, rows - row), adds, team.scratch);
    task += count;
  }
}

Needs product_needs(const Matrix& matrix, Index rows, Index threads) {
  // With fewer than eight rows, the time goes to reading the weights.
  Needs needs = {threads, std::max<Index>(rows, 8) * matrix.outputs * matrix.inputs};
  if (matrix.format == FP16) needs.scratch_bytes = 4 * matrix.panel_bytes();
  if (matrix.format == INT8)
    needs.scratch_bytes = std::min(rows, BLOCK_ROWS) * int8_row_bytes(matrix.inputs);
  return needs;
}

EXPORT Status product(const Matrix* matrix, float* inputs, float* outputs, Index rows,
                      Index threads) {
  return run(product_needs(*matrix, rows, threads), [&](const Team& team) {
    multiply(team, *matrix, {inputs, matrix->inputs}, {outputs, matrix->outputs}, rows);
  });
}
