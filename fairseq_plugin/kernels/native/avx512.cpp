// Tiles for AVX-512, where a vector holds a whole panel's outputs, so a tile takes two panels.
// They add in the same order as the AVX2 tiles, and give the same bits.
#include "matrix.h"

#define WIDE [[gnu::target("avx512f,avx512bw")]]

Vectors vectors = AVX2;

EXPORT Status limit_vectors(Index limit) {
  Vectors wide = __builtin_cpu_supports("avx512vnni") ? VNNI : AVX512;
  vectors = __builtin_cpu_supports("avx512bw") ? std::min(wide, Vectors(limit)) : AVX2;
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

// VNNI. With the intrinsic, GCC copies the total before and after.
WIDE static __m512i add_products(__m512i total, __m512i (&inputs)[1], __m512i (&weights)[1]) {
  asm("vpdpbusd %2, %1, %0" : "+v"(total) : "v"(inputs[0]), "v"(weights[0]));
  return total;
}

// Without it, a group's products are added in 16 bits first, as in int8.cpp.
WIDE static __m512i add_products(__m512i total, __m512i (&inputs)[4], __m512i (&weights)[4]) {
  __m512i sums = {};
  for (int i = 0; i < 4; ++i)
    sums = _mm512_add_epi16(sums, _mm512_maddubs_epi16(inputs[i], weights[i]));
  total = _mm512_add_epi32(total, _mm512_madd_epi16(sums, _mm512_set1_epi16(1)));
  asm volatile("" : "+v"(total));  // or the compiler interleaves the rows, and spills
  return total;
}

WIDE static __m512 scaled(__m512i total, const Int8Header& header, const Int8Row& row) {
  __m512i excess = _mm512_mullo_epi32(_mm512_loadu_si512(header.sums), _mm512_set1_epi32(row.zero));
  return _mm512_cvtepi32_ps(_mm512_sub_epi32(total, excess)) *
         (load_panel(header.scales) * row.scale);
}

template <int ROWS, Vectors VECTORS>
WIDE static void int8_pair(const char* rows, Index inputs, const char* panel, Prefetch prefetch,
                           Tile sums) {
  Index stride = int8_row_bytes(inputs), fours = round_up(inputs, GROUP) / 4;
  auto weights_of = [](const Int8Header* header) { return (const __m512i*)(header + 1); };
  auto row_at = [&](Index row) { return (const Int8Row*)(rows + row * stride); };
  auto *header = (const Int8Header*)panel, *other = (const Int8Header*)(weights_of(header) + fours);

  __m512i low[ROWS] = {}, high[ROWS] = {};
  constexpr int AT_ONCE = VECTORS == VNNI ? 1 : GROUP / 4;
#pragma GCC unroll 2
  for (Index four = 0; four < fours; four += AT_ONCE) {
    __m512i first[AT_ONCE], second[AT_ONCE];
    for (int i = 0; i < AT_ONCE; ++i) {
      prefetch(), prefetch();
      first[i] = weights_of(header)[four + i], second[i] = weights_of(other)[four + i];
    }
#pragma GCC unroll 6
    for (int row = 0; row < ROWS; ++row) {
      __m512i x[AT_ONCE];
      for (int i = 0; i < AT_ONCE; ++i)
        x[i] = _mm512_set1_epi32(((const int32_t*)row_at(row)->bytes)[four + i]);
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

template <Vectors V>
constexpr void (*INT8_PAIRS[])(const char*, Index, const char*, Prefetch, Tile) = {
    int8_pair<1, V>, int8_pair<2, V>, int8_pair<3, V>,
    int8_pair<4, V>, int8_pair<5, V>, int8_pair<6, V>};

void int8_pair(const char* rows, Index count, Index inputs, const char* panel, Prefetch prefetch,
               Tile sums) {
  auto* tiles = vectors == VNNI ? INT8_PAIRS<VNNI> : INT8_PAIRS<AVX512>;
  tiles[count - 1](rows, inputs, panel, prefetch, sums);
}
