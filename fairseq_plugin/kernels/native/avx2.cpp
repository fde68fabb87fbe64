// Products with AVX2, where two vectors hold a panel's outputs.
#include "matrix.h"

#define TARGET

namespace {

constexpr Index LANES = 8, MOST_ROWS = 6;
using Vector = Floats;
using Words = __v8su;
using Shorts = __v16hu;

Vector broadcast(float word) { return all(word); }
Vector load_vector(const float* from, Index left) { return load(from, left); }
Vector widened(const Half* from) { return _mm256_cvtph_ps(*(const __m128i*)from); }
Vector as_floats(Words x) { return _mm256_cvtepi32_ps(Integers(x)); }
Words pair_products(Words a, Words b) { return Words(_mm256_madd_epi16(Integers(a), Integers(b))); }
Shorts byte_products(Words a, Words b) {
  return Shorts(_mm256_maddubs_epi16(Integers(a), Integers(b)));
}

}  // namespace

#include "tiles.h"

void multiply_with_avx2(const Patch& patch) { multiply_patch<sum<Int16>, sum<Int8>>(patch); }
