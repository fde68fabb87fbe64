// Tiles for AVX-512, where a vector holds a whole panel's outputs, so a tile takes two panels.
// They add in the same order as the AVX2 tiles, and give the same bits.
#include "matrix.h"

#define WIDE [[gnu::target("avx512f,avx512vnni")]]

Vectors vectors = AVX2;

EXPORT Status use_avx512(Index is_wanted) {
  bool has_vnni = __builtin_cpu_supports("avx512vnni");
  vectors = !is_wanted || !__builtin_cpu_supports("avx512f") ? AVX2 : has_vnni ? VNNI : AVX512;
  return DONE;
}

WIDE static __m512 load_panel(const float* from) { return _mm512_loadu_ps(from); }
WIDE static __m512 load_panel(const Half* from) {
  return _mm512_cvtph_ps(_mm256_load_si256((const __m256i*)from));
}

template <int ROWS, class Weight>
WIDE static void float_pair(Rows rows, Index inputs, const Weight* panel, Prefetch prefetch,
                            Tile sums) {
  __m512 low[ROWS] = {}, high[ROWS] = {};
  const Weight* other = panel + inputs * PANEL;
  prefetch.step = ceil_div(prefetch.step * sizeof(Weight), sizeof(float));
#pragma GCC unroll 4
  for (Index input = 0; input < inputs; ++input, panel += PANEL, other += PANEL) {
    prefetch(), prefetch();
    __m512 first = load_panel(panel), second = load_panel(other);
#pragma GCC unroll 6
    for (int row = 0; row < ROWS; ++row) {
      __m512 x = _mm512_set1_ps(rows[row][input]);
      low[row] = _mm512_fmadd_ps(x, first, low[row]);
      high[row] = _mm512_fmadd_ps(x, second, high[row]);
    }
  }
#pragma GCC unroll 6
  for (int row = 0; row < ROWS; ++row) {
    _mm512_storeu_ps(sums[row], low[row]);
    _mm512_storeu_ps(sums[FLOAT_TILE + row], high[row]);
  }
}

// With the intrinsic, GCC copies the total before and after.
WIDE static __m512i add_products(__m512i total, __m512i inputs, __m512i weights) {
  asm("vpdpbusd %2, %1, %0" : "+v"(total) : "v"(inputs), "v"(weights));
  return total;
}

WIDE static __m512 scaled(__m512i total, const Int8Header& header, const Int8Row& row) {
  __m512i excess = _mm512_mullo_epi32(_mm512_loadu_si512(header.sums), _mm512_set1_epi32(row.zero));
  return _mm512_cvtepi32_ps(_mm512_sub_epi32(total, excess)) *
         (load_panel(header.scales) * row.scale);
}

template <int ROWS>
WIDE static void int8_pair(const char* rows, Index inputs, const char* panel, Prefetch prefetch,
                           Tile sums) {
  Index stride = int8_row_bytes(inputs), fours = round_up(inputs, GROUP) / 4;
  auto weights_of = [](const Int8Header* header) { return (const __m512i*)(header + 1); };
  auto row_at = [&](Index row) { return (const Int8Row*)(rows + row * stride); };
  auto *header = (const Int8Header*)panel, *other = (const Int8Header*)(weights_of(header) + fours);

  __m512i low[ROWS] = {}, high[ROWS] = {};
#pragma GCC unroll 2
  for (Index four = 0; four < fours; ++four) {
    prefetch(), prefetch();
    __m512i first = weights_of(header)[four], second = weights_of(other)[four];
#pragma GCC unroll 6
    for (int row = 0; row < ROWS; ++row) {
      __m512i x = _mm512_set1_epi32(((const int32_t*)row_at(row)->bytes)[four]);
      low[row] = add_products(low[row], x, first);
      high[row] = add_products(high[row], x, second);
    }
  }
#pragma GCC unroll 6
  for (int row = 0; row < ROWS; ++row) {
    _mm512_storeu_ps(sums[row], scaled(low[row], *header, *row_at(row)));
    _mm512_storeu_ps(sums[FLOAT_TILE + row], scaled(high[row], *other, *row_at(row)));
  }
}

template <class Weight>
void float_pair(Rows rows, Index count, Index inputs, const Weight* panel, Prefetch prefetch,
                Tile sums) {
  static constexpr void (*TILES[])(Rows, Index, const Weight*, Prefetch, Tile) = {
      float_pair<1>, float_pair<2>, float_pair<3>, float_pair<4>, float_pair<5>, float_pair<6>};
  TILES[count - 1](rows, inputs, panel, prefetch, sums);
}
template void float_pair(Rows, Index, Index, const float*, Prefetch, Tile);
template void float_pair(Rows, Index, Index, const Half*, Prefetch, Tile);

void int8_pair(const char* rows, Index count, Index inputs, const char* panel, Prefetch prefetch,
               Tile sums) {
  static constexpr void (*TILES[])(const char*, Index, const char*, Prefetch, Tile) = {
      int8_pair<1>, int8_pair<2>, int8_pair<3>, int8_pair<4>, int8_pair<5>, int8_pair<6>};
  TILES[count - 1](rows, inputs, panel, prefetch, sums);
}
