// Products in 8-bit integers, with a scale for each output and for each row.
//
// AVX2 multiplies bytes into 16-bit sums, and widening those costs as much as multiplying. So eight
// products are added in 16 bits first. That cannot overflow: inputs lie in 0..127, and an output's
// scale keeps the positive weights of any such eight, and the negative ones, within 258 in all.
#include <cstring>

#include "matrix.h"

// For 16 weights, the sums of the positive ones among the two eights that share a 16-bit lane.
static Floats lane_sums(Floats low, Floats high) {
  Floats sums = larger(low, all(0)) + larger(high, all(0));
  sums += other_half(sums);
  return sums + neighbour(sums);
}

static __m128i as_bytes(Integers low, Integers high) {
  Integers words = _mm256_permute4x64_epi64(_mm256_packs_epi32(low, high), 0b11011000);
  return _mm_packs_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
}

// The step that divides a range in 127. Its inverse is finite, and `poison` is zero or NaN.
static float step_of(float range, Floats poison) {
  return std::max(range / 127, 1e-30f) + sum_of(poison);
}

static float weight_scale(const float* weights, Index inputs) {
  Floats peak = all(0), poison = all(0);
  for (Index i = 0; i < inputs; i += GROUP) {
    Floats low = load(weights + i, inputs - i), high = load(weights + i + 8, inputs - i - 8);
    // Half of a sum may reach 127. Rounding adds at most 4 to those 254.
    Floats sums = 0.5f * larger(lane_sums(low, high), lane_sums(-low, -high));
    peak = larger(peak, larger(sums, larger(magnitude(low), magnitude(high))));
    poison += (low + high) * 0.f;
  }
  return step_of(largest_of(peak), poison);
}

void quantise_panel(Rows weight, Index outputs, Index inputs, char* panel) {
  std::memset(panel, 0, sizeof(Int8Header) + round_up(inputs, GROUP) * PANEL);
  auto& header = *(Int8Header*)panel;
  auto* fours = (int32_t*)(&header + 1);
  for (Index output = 0; output < outputs; ++output) {
    header.scales[output] = weight_scale(weight[output], inputs);
    float inverse = 1 / header.scales[output];
    auto rounded = [&](Index i) {
      return _mm256_cvtps_epi32(load(weight[output] + i, inputs - i) * inverse);
    };
    Integers total = {};
    for (Index i = 0; i < inputs; i += GROUP) {
      Integers low = rounded(i), high = rounded(i + 8);
      total = _mm256_add_epi32(total, _mm256_add_epi32(low, high));
      auto bytes = __v4si(as_bytes(low, high));
      for (int four = 0; four < 4; ++four) fours[(i / 4 + four) * PANEL + output] = bytes[four];
    }
    for (int lane = 0; lane < 8; ++lane) header.sums[output] += __v8su(total)[lane];
  }
}

void quantise_row(const float* row, Index inputs, Int8Row& quantised) {
  Floats least = all(0), most = all(0), poison = all(0);
  for (Index i = 0; i < inputs; i += GROUP) {
    Floats low = load(row + i, inputs - i), high = load(row + i + 8, inputs - i - 8);
    least = smaller(least, smaller(low, high));
    most = larger(most, larger(low, high));
    poison += (low + high) * 0.f;
  }
  float below = largest_of(-least);
  quantised.scale = step_of(below + largest_of(most), poison);
  Floats inverse = all(1 / quantised.scale);
  // A whole number, so that zeros stay zeros.
  quantised.zero = _mm_cvtss_si32(_mm_set_ss(below * inverse[0]));
  Floats zero = all(quantised.zero);
  auto rounded = [&](Index i) {
    return _mm256_cvtps_epi32(larger(fmadd(load(row + i, inputs - i), inverse, zero), all(0)));
  };
  for (Index i = 0; i < inputs; i += GROUP)
    _mm_storeu_si128((__m128i*)(quantised.bytes + i), as_bytes(rounded(i), rounded(i + 8)));
}

// A group's weights stay in registers while the rows go by, and the totals stay in the cache.
[[gnu::noinline]] static void accumulate(const uint8_t* bytes, Index stride, Index count,
                                         Index inputs, const Integers* weights, Prefetch prefetch,
                                         Integers* totals) {
  const Integers ones = _mm256_set1_epi16(1);
  for (const uint8_t* end = bytes + inputs; bytes < end; bytes += GROUP, weights += 8) {
    Integers group[8];
    for (int i = 0; i < 8; ++i) group[i] = weights[i];
    for (int line = 0; line < 4; ++line) prefetch();
    const uint8_t* row = bytes;
    for (Integers* total = totals; total < totals + 2 * count; total += 2, row += stride) {
      Integers low = {}, high = {};
      for (int four = 0; four < 4; ++four) {
        Integers x = _mm256_set1_epi32(((const int32_t*)row)[four]);
        low = _mm256_add_epi16(low, _mm256_maddubs_epi16(x, group[2 * four]));
        high = _mm256_add_epi16(high, _mm256_maddubs_epi16(x, group[2 * four + 1]));
        asm("" : "+x"(low), "+x"(high));  // or the compiler reorders the sums, and spills weights
      }
      total[0] = _mm256_add_epi32(total[0], _mm256_madd_epi16(low, ones));
      total[1] = _mm256_add_epi32(total[1], _mm256_madd_epi16(high, ones));
    }
  }
}

void int8_tile(const char* rows, Index count, Index inputs, const char* panel, Prefetch prefetch,
               Tile sums) {
  auto& header = *(const Int8Header*)panel;
  auto* totals = (Integers*)sums;
  Index stride = int8_row_bytes(inputs);
  auto row_at = [&](Index row) { return (const Int8Row*)(rows + row * stride); };

  for (Index row = 0; row < count; ++row)
    for (int half : {0, 1})
      totals[2 * row + half] = _mm256_mullo_epi32(((const Integers*)header.sums)[half],
                                                  _mm256_set1_epi32(-uint32_t(row_at(row)->zero)));
  accumulate(row_at(0)->bytes, stride, count, inputs, (const Integers*)(&header + 1), prefetch,
             totals);
  for (Index row = 0; row < count; ++row)
    for (int half : {0, 1})
      sums[row][half] = _mm256_cvtepi32_ps(totals[2 * row + half]) *
                        (load(header.scales + 8 * half) * row_at(row)->scale);
}
