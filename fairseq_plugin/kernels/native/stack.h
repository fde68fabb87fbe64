// A transformer's layers, as `engine.fast.weights.Layers` arranges and runs them.
#pragma once
#include "attention.h"

struct Norm {
  const float *weight, *bias;  // null for no norm
  float epsilon;
};

enum Kind : Index { SELF_ATTENTION, SOURCE_ATTENTION, FEED_FORWARD };

struct Block {
  Kind kind;
  const Matrix *input, *output;
  Norm norm;  // of the residual sum
};

[[gnu::flatten]] inline void layer_norm(const Norm& norm, const float* row, float* normed,
                                        Index width) {
  // A sum has two halves, which the processor adds to side by side.
  Floats totals[2] = {}, squares[2] = {};
  in_steps<16>(width, [&](Index i, Index left) {
    for (int half : {0, 1}) totals[half] += load(row + i + 8 * half, left - 8 * half);
  });
  float mean = sum_of(totals[0] + totals[1]) / width;
  auto centred = [&](Index i, Index left) {
    Floats x = load(row + i, left) - mean;
    return left >= 8 ? x : _mm256_and_ps(x, Floats(first_lanes(left)));
  };
  in_steps<16>(width, [&](Index i, Index left) {
    for (int half : {0, 1}) {
      Floats x = centred(i + 8 * half, left - 8 * half);
      squares[half] = fmadd(x, x, squares[half]);
    }
  });
  float inverse = 1 / std::sqrt(sum_of(squares[0] + squares[1]) / width + norm.epsilon);
  const float *weight = norm.weight, *bias = norm.bias;
  in_steps<8>(width, [&](Index i, Index left) {
    Floats x = centred(i, left) * inverse;
    store(normed + i, fmadd(x, load(weight + i, left), load(bias + i, left)), left);
  });
}

struct Embedding {
  Index words, width, position_count;
  const float *table, *positions;  // the positions may be null
  float scale;
  Norm norm;

  void apply(Index token, Index position, float* hidden) const {
    in_steps<8>(width, [&](Index i, Index left) {
      Floats x = load(table + token * width + i, left) * scale;
      store(hidden + i, positions ? x + load(positions + position * width + i, left) : x, left);
    });
    if (norm.weight) layer_norm(norm, hidden, hidden, width);
  }
};

struct Stack {
  const Block* blocks;
  Index block_count, is_pre_norm;
  Heads heads;
  Norm first_norm;

  Index widest() const {
    Index most = 0;
    for (Index i = 0; i < block_count; ++i) most = std::max(most, blocks[i].input->outputs);
    return most;
  }

  Needs needs(Index rows, Index threads, Index attention_bytes) const {
    Index work = 0, most_tiles = 0;
    for (Index i = 0; i < block_count; ++i)
      for (const Matrix* matrix : {blocks[i].input, blocks[i].output}) {
        work += product_work(*matrix, rows) / (2 * block_count);
        most_tiles = std::max(most_tiles, tiles_bytes(*matrix, rows));
      }
    Index row_bytes = (3 * stride(heads.units()) + stride(widest())) * sizeof(float);
    return {threads, work, attention_bytes, rows * row_bytes + most_tiles};
  }

  // `attend(block, projected, mixed)` does a block's attention.
  template <class Attend>
  void apply(const Team& team, Rows inputs, Rows outputs, Index rows, Attend attend) const {
    Index width = heads.units();
    Rows residual = {(float*)team.shared, stride(width)};
    Rows normed = residual.from(rows), mixed = normed.from(rows), hidden = residual;
    Rows projected = {mixed[rows], stride(widest())};
    char* tiles = (char*)projected[rows];
    auto copy = [&](Rows from, Rows to) {
      team.for_rows(rows, width, [&](Index row) { std::copy_n(from[row], width, to[row]); });
    };
    auto normalise = [&](const Norm& norm, Rows to) {
      hidden = norm.weight ? to : residual;
      if (!norm.weight) return;
      team.for_rows(rows, width,
                    [&](Index row) { layer_norm(norm, residual[row], hidden[row], width); });
    };

    copy(inputs, residual);
    normalise(first_norm, normed);
    for (Index index = 0; index < block_count; ++index) {
      const Block& block = blocks[index];
      multiply(team, *block.input, hidden, {projected}, rows, tiles);
      if (block.kind != FEED_FORWARD) attend(index, projected, mixed);
      multiply(team, *block.output, block.kind == FEED_FORWARD ? projected : mixed,
               {residual, /*adds=*/true}, rows, tiles);
      normalise(block.norm, is_pre_norm ? normed : residual);
    }
    copy(hidden, outputs);
  }
};
