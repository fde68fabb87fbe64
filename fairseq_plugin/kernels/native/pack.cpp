// From `[outputs, inputs]` weights to panels.
#include "matrix.h"

static void transpose(Floats (&x)[8]) {
  Floats pairs[8], fours[8];
  for (int i = 0; i < 8; i += 2) {
    pairs[i] = _mm256_unpacklo_ps(x[i], x[i + 1]);
    pairs[i + 1] = _mm256_unpackhi_ps(x[i], x[i + 1]);
  }
  for (int i : {0, 1, 4, 5}) {
    fours[i + i % 2] = _mm256_shuffle_ps(pairs[i], pairs[i + 2], 0x44);
    fours[i + i % 2 + 1] = _mm256_shuffle_ps(pairs[i], pairs[i + 2], 0xee);
  }
  for (int i = 0; i < 4; ++i) {
    x[i] = _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x20);
    x[i + 4] = _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x31);
  }
}

static __m128i narrowed(Floats x) { return _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
static void store(Half* to, Floats x) { _mm_storeu_si128((__m128i*)to, narrowed(x)); }

template <class Weight>
static void transpose_panel(Rows weight, Index outputs, Index inputs, Weight* panel) {
  for (Index first = 0; first < PANEL; first += 8)
    for (Index input = 0; input < inputs; input += 8) {
      Floats square[8];
      for (Index i = 0; i < 8; ++i)
        square[i] = first + i < outputs ? load(weight[first + i] + input, inputs - input) : all(0);
      transpose(square);
      for (Index i = 0; i < 8; ++i)
        if (input + i < inputs) store(panel + (input + i) * PANEL + first, square[i]);
    }
}

void pack_panel(const Matrix& matrix, Rows weight, Index index) {
  Index outputs = std::min(PANEL, matrix.outputs - index * PANEL);
  Rows part = weight.from(index * PANEL);
  char* panel = matrix.panel(index);
  if (matrix.format == FP32) transpose_panel(part, outputs, matrix.inputs, (float*)panel);
  if (matrix.format == FP16) transpose_panel(part, outputs, matrix.inputs, (Half*)panel);
  if (matrix.format == INT8) quantise_panel(part, outputs, matrix.inputs, panel);
}

// Narrows the format to fp16 if that changes no weight, and says how many bytes the panels need.
EXPORT Status plan_matrix(Matrix* matrix, const float* weight, Index* bytes) {
  Index count = matrix->outputs * matrix->inputs;
  bool fits = matrix->format == FP32;
  for (Index i = 0; fits && i < count; i += 8) {
    Floats x = load(weight + i, count - i);
    fits = !_mm256_movemask_ps(_mm256_cmp_ps(x, _mm256_cvtph_ps(narrowed(x)), _CMP_NEQ_UQ));
  }
  if (fits) matrix->format = FP16;
  *bytes = matrix->panel_count() * matrix->panel_bytes();
  return DONE;
}

EXPORT Status pack_matrix(const Matrix* matrix, float* weight, Index threads) {
  return run({threads, 16 * matrix->outputs * matrix->inputs}, [&](const Team& team) {
    auto [first, end] = team.share(matrix->panel_count());
    for (Index panel = first; panel < end; ++panel)
      pack_panel(*matrix, {weight, matrix->inputs}, panel);
  });
}
