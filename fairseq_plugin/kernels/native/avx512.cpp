// Products with AVX-512, where one vector holds a panel's outputs.
#include "matrix.h"

#define TARGET [[gnu::target("avx512f,avx512bw,avx512dq")]]

namespace {

constexpr Index LANES = 16, MOST_ROWS = TILE;
using Vector = __m512;
using Words = __v16su;
using Shorts = __v32hu;

using ::fmadd, ::gelu, ::larger, ::store;

TARGET __mmask16 mask_of(Index left) { return left >= LANES ? 0xffff : (1 << left) - 1; }
TARGET Vector broadcast(float word) { return _mm512_set1_ps(word); }
TARGET Vector load_vector(const float* from, Index left) {
  return _mm512_maskz_loadu_ps(mask_of(left), from);
}
TARGET void store(float* to, Vector x, Index left) { _mm512_mask_storeu_ps(to, mask_of(left), x); }
TARGET Vector widened(const Half* from) { return _mm512_cvtph_ps(*(const __m256i*)from); }
TARGET Vector as_floats(Words x) { return _mm512_cvtepi32_ps(__m512i(x)); }
TARGET Vector fmadd(Vector a, Vector b, Vector c) { return _mm512_fmadd_ps(a, b, c); }
TARGET Vector larger(Vector a, Vector b) { return _mm512_max_ps(a, b); }
[[gnu::flatten]] TARGET Vector gelu(Vector x) {
  Floats low = gelu(_mm512_castps512_ps256(x)), high = gelu(_mm512_extractf32x8_ps(x, 1));
  return _mm512_insertf32x8(_mm512_castps256_ps512(low), high, 1);
}
TARGET Words pair_products(Words a, Words b) {
  return Words(_mm512_madd_epi16(__m512i(a), __m512i(b)));
}
TARGET Shorts byte_products(Words a, Words b) {
  return Shorts(_mm512_maddubs_epi16(__m512i(a), __m512i(b)));
}

}  // namespace

#include "tiles.h"

namespace {

// These are in assembly because, with the intrinsics, GCC copies the sum before and after.
struct VnniInt16 : Fp32 {
  TARGET static Vector add(Vector sum, Vector x, Vector weights) {
    asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(x), "v"(weights));
    return sum;
  }
};

struct VnniInt8 : Fp32 {
  TARGET static Vector add(Vector sum, Vector x, Vector weights) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(x));
    return sum;
  }
};

}  // namespace

void multiply_with_avx512(const Patch& patch) { multiply_patch<sum<Int16>, sum<Int8>>(patch); }
void multiply_with_vnni(const Patch& patch) {
  multiply_patch<sum<VnniInt16>, sum<VnniInt8>>(patch);
}
