// Eight floats at a time, in AVX2. NaN passes through everything here but the maxima.
#pragma once
#include <immintrin.h>

#include <algorithm>
#include <cmath>
#include <cstdint>

using Index = int64_t;
using Floats = __m256;
using Integers = __m256i;

constexpr Index ceil_div(Index count, Index unit) { return (count + unit - 1) / unit; }
constexpr Index round_up(Index count, Index unit) { return ceil_div(count, unit) * unit; }
constexpr bool is_below(Index index, Index size) { return 0 <= index && index < size; }
inline bool are_below(const Index* indices, Index count, Index size) {
  return std::all_of(indices, indices + count, [&](Index each) { return is_below(each, size); });
}

// Strides are an odd number of cache lines, so that rows fall in different sets of the cache.
constexpr Index stride(Index width) { return (ceil_div(width, 16) | 1) * 16; }

// Calls `use(first, left)`, with a constant `left` for all but a last, partial step.
template <int STEP, class Use>
[[gnu::always_inline]] inline void in_steps(Index count, Use use) {
  for (Index first = 0; first + STEP <= count; first += STEP) use(first, STEP);
  if (count % STEP) use(count - count % STEP, count % STEP);
}

struct Rows {
  float* data;
  Index stride;
  float* operator[](Index row) const { return data + row * stride; }
  Rows from(Index row, Index column = 0) const { return {data + row * stride + column, stride}; }
};

inline Floats all(float value) { return _mm256_set1_ps(value); }
inline Floats fmadd(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Floats magnitude(Floats x) { return _mm256_andnot_ps(all(-0.f), x); }
// If either is NaN, these give the second.
inline Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
inline Floats smaller(Floats a, Floats b) { return _mm256_min_ps(a, b); }

inline Integers first_lanes(Index count) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

// `left` floats remain in the row. Lanes past them are read as zero, and not written.
inline Floats load(const float* from, Index left = 8) {
  return left >= 8 ? _mm256_loadu_ps(from) : _mm256_maskload_ps(from, first_lanes(left));
}

inline void store(float* to, Floats x, Index left = 8) {
  left >= 8 ? _mm256_storeu_ps(to, x) : _mm256_maskstore_ps(to, first_lanes(left), x);
}

inline Floats other_half(Floats x) { return _mm256_permute2f128_ps(x, x, 1); }
inline Floats other_pair(Floats x) { return _mm256_permute_ps(x, 0b01001110); }
inline Floats neighbour(Floats x) { return _mm256_permute_ps(x, 0b10110001); }

inline float sum_of(Floats x) {
  x += other_half(x);
  x += other_pair(x);
  return x[0] + x[1];
}

inline float largest_of(Floats x) {
  x = larger(x, other_half(x));
  x = larger(x, other_pair(x));
  return larger(x, neighbour(x))[0];
}

// For x <= 0, with Cephes's polynomial. What would be subnormal is zero.
inline Floats exponential(Floats x) {
  Floats twos = _mm256_round_ps(x * 1.44269504f, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
  Floats rest = fmadd(twos, all(2.12194440e-4f), fmadd(twos, all(-0.693359375f), x));
  Floats series = all(1.9875691500e-4f);
  for (float term : {1.3981999507e-3f, 8.3334519073e-3f, 4.1665795894e-2f, 1.6666665459e-1f,
                     5.0000001201e-1f, 1.f, 1.f})
    series = fmadd(series, rest, all(term));
  Floats power = Floats(_mm256_slli_epi32(_mm256_cvtps_epi32(twos + 127.f), 23));
  return _mm256_andnot_ps(_mm256_cmp_ps(x, all(-87.f), _CMP_LT_OQ), series * power);
}

// erf is formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7.
inline Floats gelu(Floats x) {
  Floats t = 1.f / fmadd(magnitude(x), all(0.3275911f * 0.70710678f), all(1));
  Floats series = all(1.061405429f);
  for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f})
    series = fmadd(series, t, all(term));
  Floats tail = 0.5f * series * t * exponential(-0.5f * x * x);
  return x * _mm256_blendv_ps(1.f - tail, tail, x);
}
