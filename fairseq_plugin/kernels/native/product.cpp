// A product is cut into blocks of rows and strips of outputs. Each strip is read from memory once
// for a block, and meets its rows a tile at a time.
#include "matrix.h"

constexpr Index MOST_ROWS = 128 * TILE;   // packed at once, which bounds the memory
constexpr Index BLOCK_BYTES = 512 << 10;  // of tiles, which stay in the second-level cache
constexpr Index FEWEST_BLOCK_TILES = 8;  // or reading the weights would take longer than using them
constexpr Index TASK_TILES = 4;

static void (*multiply_patch)(const Patch&) = multiply_with_avx2;

EXPORT Status limit_vectors(Index limit) {
  multiply_patch = multiply_with_avx2;
  if (limit >= AVX512 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq")) {
    bool has_vnni = limit >= VNNI && __builtin_cpu_supports("avx512vnni");
    multiply_patch = has_vnni ? multiply_with_vnni : multiply_with_avx512;
  }
  return DONE;
}

static void multiply_tiles(const Team& team, const Matrix& matrix, const char* tiles,
                           const Outputs& outputs, Index first_row, Index rows) {
  Index tile_bytes = Tile::bytes(matrix), count = ceil_div(rows, TILE);
  Index strips = outputs.group_size / STRIP, groups = matrix.strips() / strips;
  Index blocks = ceil_div(count, std::max(BLOCK_BYTES / tile_bytes, FEWEST_BLOCK_TILES));
  Index parts = ceil_div(count, blocks * TASK_TILES);  // the tasks of one block and one group
  Index strip_bytes = 2 * matrix.panel_bytes();
  auto first_tile = [&](Index part) { return count * part / (blocks * parts); };

  team.for_each(blocks * groups * parts, product_work(matrix, rows), [&](Index task, Member self) {
    Index block = task / parts / groups, group = task / parts % groups;
    Index part = block * parts + task % parts, first = first_tile(part), end = first_tile(part + 1);
    Index start = first_tile(block * parts), height = first_tile((block + 1) * parts) - start;
    Index share = strip_bytes / height, step = ceil_div(matrix.step_bytes(), height);
    Rows own = outputs.rows.from(first_row, group * (outputs.group_stride - outputs.group_size));
    const char* next = matrix.panel(2 * strips * ((group + groups + self.direction) % groups));
    for (Index strip = group * strips; strip < (group + 1) * strips; ++strip, next += strip_bytes)
      for (Index tile = first; tile < end; ++tile) {
        Index row = tile * TILE, own_rows = std::min(TILE, rows - row);
        for (Index i = 0; i < own_rows; ++i)
          for (Index column : {Index(0), PANEL})
            __builtin_prefetch(own[row + i] + strip * STRIP + column);
        Prefetch prefetch = {next + share * (tile - start), step};
        auto& inputs = *(const Tile*)(tiles + tile * tile_bytes);
        multiply_patch({matrix, strip, inputs, own_rows, own.from(row), outputs.adds, prefetch});
      }
    for (Index row = first * TILE; outputs.then.call && row < std::min(end * TILE, rows); ++row)
      outputs.then(first_row + row, group);
  });
}

void multiply(const Team& team, const Matrix& matrix, Rows inputs, const Outputs& outputs,
              Index rows, char* tiles) {
  Index tile_bytes = Tile::bytes(matrix);
  for (Index first = 0; first < rows; first += MOST_ROWS) {
    Index count = std::min(MOST_ROWS, rows - first);
    team.for_rows(count, matrix.inputs, [&](Index row) {
      pack_row(matrix, inputs[first + row], *(Tile*)(tiles + row / TILE * tile_bytes), row % TILE);
    });
    multiply_tiles(team, matrix, tiles, outputs, first, count);
  }
}

Index tiles_bytes(const Matrix& matrix, Index rows) {
  return ceil_div(std::min(rows, MOST_ROWS), TILE) * Tile::bytes(matrix);
}

// With fewer than eight rows, the time goes to reading the weights.
Index product_work(const Matrix& matrix, Index rows) {
  return std::max<Index>(rows, 8) * matrix.outputs * matrix.inputs;
}

EXPORT Status product(const Matrix* matrix, float* inputs, float* outputs, Index rows,
                      Index threads) {
  Needs needs = {threads, product_work(*matrix, rows), 0, tiles_bytes(*matrix, rows)};
  return run(needs, [&](const Team& team) {
    multiply(team, *matrix, {inputs, matrix->inputs}, {{outputs, matrix->outputs}}, rows,
             team.shared);
  });
}
