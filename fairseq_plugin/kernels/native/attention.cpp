#include "attention.h"

constexpr Index MOST_QUERIES = 6;  // whose sums fit in the registers
constexpr Index QUERY_BLOCK = 48;  // whose weights stay in the cache, in an encoder

// The row has room for a whole number of vectors, and the spare lanes become zero.
static void softmax(float* row, Index length, float scale) {
  if (length < 1) return;
  Index last = (length - 1) / 8 * 8;
  store(row + last,
        _mm256_blendv_ps(all(-INFINITY), load(row + last), Floats(first_lanes(length - last))));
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
      rows[i] = visible.memory[visible.rows[position]];
    }
  }

  // `scores[query][:8] = queries[query] . rows * scale`, with each key read once for all queries.
  template <int QUERIES>
  void dots(Index column, Index width, Rows queries, Rows scores, float scale) const {
    Floats pairs[QUERIES][4];
    for (int pair = 0; pair < 4; ++pair) {
      Floats even[QUERIES] = {}, odd[QUERIES] = {};
      in_steps<8>(width, [&](Index unit, Index left) {
        Floats first = load(rows[2 * pair] + column + unit, left);
        Floats second = load(rows[2 * pair + 1] + column + unit, left);
        for (int i = 0; i < QUERIES; ++i) {
          Floats x = load(queries[i] + unit, left);
          even[i] = fmadd(x, first, even[i]);
          odd[i] = fmadd(x, second, odd[i]);
        }
      });
      for (int i = 0; i < QUERIES; ++i) pairs[i][pair] = _mm256_hadd_ps(even[i], odd[i]);
    }
    for (int i = 0; i < QUERIES; ++i) {
      Floats low = _mm256_hadd_ps(pairs[i][0], pairs[i][1]);
      Floats high = _mm256_hadd_ps(pairs[i][2], pairs[i][3]);
      store(scores[i],
            _mm256_blend_ps(low + other_half(low), high + other_half(high), 0xf0) * scale);
    }
  }

  // `totals[query] += weights[query][:8] @ rows`
  template <int QUERIES>
  void mix(Index column, Index width, Rows weights, Rows totals) const {
    in_steps<16>(width, [&](Index unit, Index left) {
      Floats low[QUERIES], high[QUERIES];
      for (int i = 0; i < QUERIES; ++i)
        low[i] = load(totals[i] + unit, left), high[i] = load(totals[i] + unit + 8, left - 8);
#pragma GCC unroll 1
      for (int row = 0; row < 8; ++row) {
        const float* value = rows[row] + column + unit;
        Floats first = load(value, left), second = load(value + 8, left - 8);
        for (int i = 0; i < QUERIES; ++i) {
          low[i] = fmadd(all(weights[i][row]), first, low[i]);
          high[i] = fmadd(all(weights[i][row]), second, high[i]);
        }
      }
      for (int i = 0; i < QUERIES; ++i)
        store(totals[i] + unit, low[i], left), store(totals[i] + unit + 8, high[i], left - 8);
    });
  }
};

Index in_place_bytes(Heads heads, Index queries, Index length) {
  return std::min(queries, MOST_QUERIES) * heads.count * round_up(length, 8) * sizeof(float);
}

template <int QUERIES>
[[gnu::flatten]] static void attend(Heads heads, Range own, Visible visible, Rows queries,
                                    Rows mixed, Rows report, char* scratch) {
  Index length = visible.length, width = heads.width;
  float scale = heads.scale();
  Rows weights = {(float*)scratch, round_up(length, 8)};
  // Reading the memory is the limit, so it is read once, in order, for all heads and queries. Each
  // eight keys or values are fetched while the eight before them are used.
  auto prefetch = [&](Index position, Index first_column, Index end_column) {
    for (Index i = position; visible.is_cold && i < std::min(position + 8, length); ++i)
      for (Index column = first_column; column < end_column; column += 16)
        _mm_prefetch(visible.memory[visible.rows[i]] + column, _MM_HINT_T1);
  };
  auto sweep = [&](Index offset, auto use) {
    for (Index position = 0; position < length; position += 8) {
      Eight rows(visible, position);
      bool turns_to_values = !offset && position + 8 >= length;
      for (Index head = own.first; head < own.end; ++head) {
        Index column = (turns_to_values ? heads.units() : offset) + head * width;
        prefetch(turns_to_values ? 0 : position + 8, column, column + width);
        use(rows, head * width, Rows{weights[head] + position, heads.count * weights.stride});
      }
    }
  };

  prefetch(0, own.first * width, own.end * width);
  sweep(0, [&](const Eight& keys, Index column, Rows scores) {
    keys.dots<QUERIES>(column, width, queries.from(0, column), scores, scale);
  });
  for (Index query = 0; query < QUERIES; ++query)
    for (Index head = own.first; head < own.end; ++head) {
      Index row = query * heads.count + head;
      if (visible.distance_bias)
        for (Index back = 0; back < length; ++back)
          weights[row][length - 1 - back] += visible.distance_bias[back * heads.count + head];
      softmax(weights[row], length, 1);
      if (report.data) std::copy_n(weights[row], length, report[row]);
    }
  for (Index query = 0; query < QUERIES; ++query)
    std::fill(mixed[query] + own.first * width, mixed[query] + own.end * width, 0.f);
  sweep(heads.units(), [&](const Eight& values, Index column, Rows shares) {
    values.mix<QUERIES>(heads.units() + column, width, shares, mixed.from(0, column));
  });
}

void attend_in_place(Heads heads, Range own, Visible visible, Rows queries, Index count, Rows mixed,
                     Rows report, char* scratch) {
  constexpr decltype(&attend<1>) kernels[MOST_QUERIES] = {attend<1>, attend<2>, attend<3>,
                                                          attend<4>, attend<5>, attend<6>};
  for (Index first = 0; first < count; first += MOST_QUERIES)
    kernels[std::min(MOST_QUERIES, count - first) - 1](heads, own, visible, queries.from(first),
                                                       mixed.from(first),
                                                       report.from(first * heads.count), scratch);
}

// With many queries, it pays to pack the keys and values as the weights of two products.
struct PackedHead {
  Matrix keys, values;
  Index weights_stride;

  PackedHead(Heads heads, Index length)
      : keys{length, heads.width, FP32},
        values{heads.width, length, FP32},
        weights_stride(round_up(length, LINE)) {}
  Index weights_bytes() const { return QUERY_BLOCK * weights_stride * sizeof(float); }
};

Index packed_bytes(Heads heads, Index length) {
  PackedHead head(heads, length);
  return head.keys.bytes() + head.values.bytes() + head.weights_bytes() +
         std::max(tiles_bytes(head.keys, QUERY_BLOCK), tiles_bytes(head.values, QUERY_BLOCK));
}

void attend_packed(Heads heads, Index head, Rows queries, Index count, Rows memory, Index length,
                   bool is_causal, Rows mixed, char* scratch) {
  Index width = heads.width, column = head * width;
  PackedHead packed(heads, length);
  Matrix &keys = packed.keys, &values = packed.values;
  keys.panels = scratch, values.panels = keys.panels + keys.bytes();
  Rows weights = {(float*)(values.panels + values.bytes()), packed.weights_stride};
  char* tiles = (char*)weights.data + packed.weights_bytes();

  for (Index panel = 0; panel < 2 * keys.strips(); ++panel) {
    Index first = std::min(panel * PANEL, length);
    pack_panel(keys, memory.from(first, column), length - first, panel);
  }
  for (Index unit = 0; unit < round_up(width, STRIP); unit += 8) {
    float* steps = (float*)values.panel(unit / PANEL) + unit % PANEL;
    Rows from = memory.from(0, heads.units() + column + unit);
    for (Index row = 0; row < round_up(length, LINE); ++row)
      store(steps + row * PANEL, row < length ? load(from[row], width - unit) : all(0));
  }

  for (Index first = 0; first < count; first += QUERY_BLOCK) {
    Index rows = std::min(QUERY_BLOCK, count - first);
    multiply(Team::alone(), keys, queries.from(first, column), {weights}, rows, tiles);
    for (Index row = 0; row < rows; ++row) {
      Index seen = is_causal ? first + row + 1 : length;
      softmax(weights[row], seen, heads.scale());
      std::fill(weights[row] + seen, weights[row] + length, 0.f);
    }
    multiply(Team::alone(), values, weights, {mixed.from(first, column)}, rows, tiles);
  }
}
