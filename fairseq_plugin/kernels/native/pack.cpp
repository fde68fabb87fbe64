// From weights to panels, and from rows of inputs to tiles.
//
// Integers have a scale for each output and for each row, chosen so that no sum can overflow.
#include "matrix.h"

EXPORT_SIZE(Matrix);

// Eight words at a time of a vector of `count` floats, in a matrix's format. Zeros follow them.
struct Encoder {
  const float* values;
  Index count;
  float scale = 1;

  Floats eight(Index first) const { return load(values + first, count - first); }

  template <Format FORMAT>
  Floats words(Index step) const {
    if (FORMAT == FP32 || FORMAT == FP16) return eight(step);
    Floats inverse = all(1 / scale);
    auto shorts = [&](Index first) {
      return _mm256_packs_epi32(_mm256_cvtps_epi32(eight(first) * inverse),
                                _mm256_cvtps_epi32(eight(first + 8) * inverse));
    };
    // Packing interleaves the halves of its two vectors, which the permutations undo.
    if (FORMAT == INT16) return Floats(_mm256_permute4x64_epi64(shorts(2 * step), 0b11011000));
    Integers bytes = _mm256_packs_epi16(shorts(4 * step), shorts(4 * step + 16));
    return Floats(_mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
  }
};

// No dot product exceeds the product of the two lengths, so each length may be the root of 2^31.
// Rounding lengthens a vector by at most half the root of its size. A NaN becomes the scale.
static void scale_for_int16(Encoder& vector) {
  Floats peak = all(0), squares[4] = {};
  for (Index i = 0; i < vector.count; i += 32)
    for (int part = 0; part < 4; ++part) {
      Floats x = vector.eight(i + 8 * part);
      peak = larger(peak, magnitude(x));
      squares[part] = fmadd(x, x, squares[part]);
    }
  float length = std::sqrt(sum_of(squares[0] + squares[1] + squares[2] + squares[3]));
  float longest = 46300 - std::sqrt(float(vector.count)) / 2;
  vector.scale = std::max(length / longest, std::max(largest_of(peak) / 32767, 1e-18f));
}

// A run adds 16 products in each 16-bit lane. Their sum cannot exceed the product of the two
// lengths, so each may be the root of 2^15, less the 2 that rounding can add. The processor also
// saturates each sum of two neighbouring products, which bounds the sum of two inputs.
static void scale_for_int8(Encoder& vector, float largest, float largest_pair) {
  Floats peak = all(0), pairs = all(0), lengths = all(0), poison = all(0);
  for (Index i = 0; i < vector.count; i += 4 * RUN) {
    Floats squares = all(0);
    for (Index part = 0; part < 4 * RUN; part += 8) {
      Floats x = vector.eight(i + part);
      peak = larger(peak, magnitude(x));
      pairs = larger(pairs, magnitude(x + neighbour(x)));
      squares = fmadd(x, x, squares);
    }
    squares += other_half(squares);
    lengths = larger(lengths, squares + neighbour(squares));
    poison = fmadd(squares, all(0), poison);
  }
  float scale = std::max({std::sqrt(largest_of(lengths)) / 179, largest_of(peak) / largest,
                          largest_of(pairs) / largest_pair, 1e-18f});
  vector.scale = scale + sum_of(poison);
}

// Returns what a run of a row's words adds to the two 16-bit lanes, when each weight is one.
static __v8hi lane_sums(Floats words) {
  auto pairs = __v16hi(_mm256_maddubs_epi16(_mm256_set1_epi8(1), Integers(words)));
  pairs += __v16hi(other_half(Floats(pairs)));
  pairs += __v16hi(other_pair(Floats(pairs)));
  pairs += __v16hi(neighbour(Floats(pairs)));
  return __v8hi(_mm256_castsi256_si128(Integers(pairs)));
}

template <Format FORMAT>
[[gnu::flatten]] static void pack_row(Encoder inputs, const Matrix& matrix, Tile& tile, Index row) {
  if (FORMAT == INT16) scale_for_int16(inputs);
  if (FORMAT == INT8) scale_for_int8(inputs, 127, INT16_MAX / (2 * WEIGHT_ZERO) - 1);
  Tile::ByRow* run_starts = tile.run_starts(matrix);
  int32_t total = 0;
  for (Index step = 0, end = matrix.lines() * LINE; step < end; step += RUN) {
    Floats words = inputs.words<FORMAT>(step);
    store(tile.lines()[step / LINE][row] + step % LINE, words);
    if (FORMAT != INT8) continue;
    __v8hi sums = lane_sums(words);
    total += sums[0] + sums[1];
    _mm_store_ss(run_starts[step / RUN] + row, __m128(-(__v8hu(sums) * WEIGHT_ZERO)));
  }
  tile.scales[row] = inputs.scale;
  *(int32_t*)(tile.starts + row) = -total * WEIGHT_ZERO;
}

void pack_row(const Matrix& matrix, const float* inputs, Tile& tile, Index row) {
  auto* pack = matrix.format == INT8    ? pack_row<INT8>
               : matrix.format == INT16 ? pack_row<INT16>
                                        : pack_row<FP32>;
  pack({inputs, matrix.inputs}, matrix, tile, row);
}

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

template <Format FORMAT>
[[gnu::flatten]] static void pack_panel(const Matrix& matrix, Rows weight, Index count,
                                        char* panel) {
  auto* header = (PanelHeader*)panel;
  char* steps = panel + matrix.header_bytes();
  for (Index first = 0, end = matrix.lines() * LINE; first < PANEL; first += 8) {
    Encoder outputs[8];
    for (Index i = 0; i < 8; ++i) {
      outputs[i] =
          first + i < count ? Encoder{weight[first + i], matrix.inputs} : Encoder{weight.data, 0};
      if (FORMAT == INT16) scale_for_int16(outputs[i]);
      if (FORMAT == INT8) scale_for_int8(outputs[i], WEIGHT_ZERO, INFINITY);
      if (matrix.has_integers()) header->scales[first + i] = outputs[i].scale;
    }
    for (Index step = 0; step < end; step += 8) {
      Floats square[8];
      for (Index i = 0; i < 8; ++i) square[i] = outputs[i].words<FORMAT>(step);
      transpose(square);
      for (Index i = 0; i < 8; ++i) {
        Index place = (step + i) * PANEL + first;
        if (FORMAT == INT8) square[i] = Floats(__v32qu(square[i]) + WEIGHT_ZERO);
        if (FORMAT == FP16)
          *(__m128i*)((Half*)steps + place) = narrowed(square[i]);
        else
          store((float*)steps + place, square[i]);
      }
    }
  }
}

void pack_panel(const Matrix& matrix, Rows weight, Index count, Index panel) {
  constexpr void (*BY_FORMAT[])(const Matrix&, Rows, Index, char*) = {
      pack_panel<FP32>, pack_panel<FP16>, pack_panel<INT16>, pack_panel<INT8>};
  BY_FORMAT[matrix.format](matrix, weight, count, matrix.panel(panel));
}

// Narrows the format to fp16 if that changes no weight, and says how many bytes the panels need.
EXPORT Status plan_matrix(Matrix* matrix, const float* weight, Index rows, Index* bytes) {
  Index count = rows * matrix->inputs;
  bool fits = matrix->format == FP32;
  for (Index i = 0; fits && i < count; i += 8) {
    Floats x = load(weight + i, count - i);
    fits = !_mm256_movemask_ps(_mm256_cmp_ps(x, _mm256_cvtph_ps(narrowed(x)), _CMP_NEQ_UQ));
  }
  if (fits) matrix->format = FP16;
  *bytes = matrix->bytes();
  return DONE;
}

// Outputs past the weight's `rows` get zeros. `centre`, unless it is null, is taken from each row.
EXPORT Status pack_matrix(const Matrix* matrix, float* weight, Index rows, const float* centre,
                          Index threads) {
  Index inputs = matrix->inputs, work = 16 * matrix->outputs * inputs;
  return run({threads, work, PANEL * inputs * Index(sizeof(float))}, [&](const Team& team) {
    team.for_each(2 * matrix->strips(), work, [&](Index panel, Member self) {
      Index first = std::min(panel * PANEL, rows), count = std::min(PANEL, rows - first);
      Rows own = Rows{weight, inputs}.from(first), centred = {(float*)self.scratch, inputs};
      for (Index row = 0; centre && row < count; ++row)
        for (Index i = 0; i < inputs; ++i) centred[row][i] = own[row][i] - centre[i];
      pack_panel(*matrix, centre ? centred : own, count, panel);
    });
  });
}
