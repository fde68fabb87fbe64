#include "attention.h"

constexpr Index QUERY_BLOCK = 48;

// The row has room for a whole number of vectors, and the spare lanes become zero.
static void softmax(float* row, Index length, float scale) {
  std::fill(row + length, row + round_up(length, 8), -INFINITY);
  Floats peak = all(-INFINITY), mass = all(0);
  for (Index i = 0; i < length; i += 8) peak = larger(load(row + i), peak);
  peak = all(largest_of(peak));
  for (Index i = 0; i < length; i += 8) {
    Floats weights = exponential((load(row + i) - peak) * scale);
    store(row + i, weights);
    mass += weights;
  }
  float inverse = 1 / sum_of(mass);
  for (Index i = 0; i < length; i += 8) store(row + i, load(row + i) * inverse);
}

// Eight rows of a memory. Past the end the last one repeats, since any other might hold NaN.
struct Eight {
  const float* rows[8];

  Eight(const Visible& visible, Index first) {
    for (Index i = 0; i < 8; ++i) {
      Index position = std::min(first + i, visible.length - 1);
      rows[i] = visible.memory[visible.cells ? visible.cells[position] : position];
    }
  }

  void prefetch(Index column, Index width) const {
    for (const float* row : rows)
      for (Index i = 0; i < width; i += 16) _mm_prefetch(row + column + i, _MM_HINT_T1);
  }

  Floats dots(Index column, Index width, const float* query) const {
    Floats sums[8] = {};
    auto add = [&](Index unit, Index left) {
      Floats x = load(query + unit, left);
      for (int i = 0; i < 8; ++i) sums[i] = fmadd(x, load(rows[i] + column + unit, left), sums[i]);
    };
    for (Index unit = 0; unit + 8 <= width; unit += 8) add(unit, 8);
    if (width % 8) add(width - width % 8, width % 8);
    auto fold = [](Floats a, Floats b) { return _mm256_hadd_ps(a, b); };
    Floats low = fold(fold(sums[0], sums[1]), fold(sums[2], sums[3]));
    Floats high = fold(fold(sums[4], sums[5]), fold(sums[6], sums[7]));
    return _mm256_permute2f128_ps(low, high, 0x20) + _mm256_permute2f128_ps(low, high, 0x31);
  }

  void mix(Index column, Index width, const float* weights, float* total) const {
    Floats spread[8];
    for (int i = 0; i < 8; ++i) spread[i] = all(weights[i]);
    auto add = [&](Index unit, Index left) {
      Floats sum = load(total + unit, left);
      for (int i = 0; i < 8; ++i) sum = fmadd(spread[i], load(rows[i] + column + unit, left), sum);
      store(total + unit, sum, left);
    };
    for (Index unit = 0; unit + 8 <= width; unit += 8) add(unit, 8);
    if (width % 8) add(width - width % 8, width % 8);
  }
};

Index in_place_bytes(Heads heads, Index queries, Index length) {
  return queries * heads.count * round_up(length, 8) * sizeof(float);
}

void attend_in_place(Heads heads, Range own, Visible visible, Rows queries, Index count, Rows mixed,
                     Rows report, char* scratch) {
  Index length = visible.length, width = heads.width;
  float scale = heads.scale();
  Rows weights = {(float*)scratch, round_up(length, 8)};
  // Reading the memory is the limit, so it is read once, in order, for all heads and queries.
  auto sweep = [&](Index offset, auto use) {
    for (Index position = 0; position < length; position += 8) {
      Eight rows(visible, position), next(visible, position + 8);
      for (Index head = own.first; head < own.end; ++head) {
        next.prefetch(offset + head * width, width);
        for (Index query = 0; query < count; ++query)
          use(rows, query, head * width, weights[query * heads.count + head] + position);
      }
    }
  };

  sweep(0, [&](const Eight& keys, Index query, Index column, float* scores) {
    store(scores, keys.dots(column, width, queries[query] + column) * scale);
  });
  for (Index query = 0; query < count; ++query)
    for (Index head = own.first; head < own.end; ++head) {
      Index row = query * heads.count + head;
      if (visible.distance_bias)
        for (Index back = 0; back < length; ++back)
          weights[row][length - 1 - back] += visible.distance_bias[back * heads.count + head];
      softmax(weights[row], length, 1);
      if (report.data) std::copy_n(weights[row], length, report[row]);
      std::fill_n(mixed[query] + head * width, width, 0.f);
    }
  sweep(heads.units(), [&](const Eight& values, Index query, Index column, float* shares) {
    values.mix(heads.units() + column, width, shares, mixed[query] + column);
  });
}

Index within_bytes(Heads heads, Index length) {
  return (2 * round_up(heads.width, PANEL) + QUERY_BLOCK) * round_up(length, PANEL) * sizeof(float);
}

// With as many queries as keys, it pays to pack the keys and values as the weights of two products.
void attend_within(const Team& team, Heads heads, Index head, Rows projected, Index length,
                   Rows mixed) {
  Index width = heads.width, column = head * width;
  Matrix keys = {length, width, FP32, IDENTITY, team.scratch, nullptr};
  Matrix values = {width, length, FP32, IDENTITY, keys.panel(keys.panel_count()), nullptr};
  Rows weights = {(float*)values.panel(values.panel_count()), round_up(length, PANEL)};

  for (Index panel = 0; panel < keys.panel_count(); ++panel)
    pack_panel(keys, projected.from(0, heads.units() + column), panel);
  for (Index row = 0; row < length; ++row)
    for (Index unit = 0; unit < round_up(width, PANEL); unit += 8)
      store((float*)values.panel(unit / PANEL) + row * PANEL + unit % PANEL,
            load(projected[row] + 2 * heads.units() + column + unit, width - unit));

  for (Index first = 0; first < length; first += QUERY_BLOCK) {
    Index count = std::min(QUERY_BLOCK, length - first);
    multiply(team.alone(), keys, projected.from(first, column), weights, count);
    for (Index row = 0; row < count; ++row) softmax(weights[row], length, heads.scale());
    multiply(team.alone(), values, weights, mixed.from(first, column), count);
  }
}
