// A step of an LSTM decoder, with input feeding and attention.
#include "decoder.h"

EXPORT_SIZE(Lstm);

static Floats sigmoid(Floats x) {
  Floats small = exponential(-magnitude(x));
  return _mm256_blendv_ps(all(1), small, x) / (1.f + small);
}

static Floats tanh(Floats x) {
  Floats small = exponential(-2.f * magnitude(x));
  return _mm256_or_ps((1.f - small) / (1.f + small), _mm256_and_ps(x, all(-0.f)));
}

Needs Lstm::needs(Index rows, Index threads, Index attention_bytes) const {
  Matrix widest = {0, std::max(input_width(), width), FP32};
  Index bytes = floats_bytes(rows * stride(state_size())) + floats_bytes(rows * stride(4 * width));
  Index work = product_work(*cells[0].input, rows);
  return {threads, work, attention_bytes, bytes + tiles_bytes(widest, rows)};
}

void Lstm::step(Team team, const Memories& memories, const Batch& batch, Rows inputs,
                Rows report) const {
  Index rows = batch.rows(), size = state_size();
  Rows state = team.take(rows, size), gates = team.take(rows, 4 * width);
  Rows output = state.from(0, size - width), last = output.from(0, -2 * width);
  char* tiles = team.shared;
  auto kept = [&](Index row, Index place) {
    return states + (batch.sentence_of(row).slot * beam_size + place) * size;
  };

  team.for_rows(rows, size, [&](Index row) {
    std::copy_n(kept(row, batch.hypotheses[row].parent), size, state[row]);
    if (feeds_output) std::copy_n(output[row], width, inputs[row] + input_width() - width);
  });
  for (Index layer = 0; layer < layers; ++layer) {
    Rows hidden = state.from(0, 2 * layer * width), cell = hidden.from(0, width);
    multiply(team, *cells[layer].input, inputs, {gates}, rows, tiles);
    multiply(team, *cells[layer].hidden, hidden, {gates, /*adds=*/true}, rows, tiles);
    team.for_rows(rows, 4 * width, [&](Index row) {
      in_steps<8>(width, [&](Index i, Index left) {
        auto gate = [&](Index number) { return load(gates[row] + number * width + i, left); };
        Floats memory =
            sigmoid(gate(1)) * load(cell[row] + i, left) + sigmoid(gate(0)) * tanh(gate(2));
        Floats x = sigmoid(gate(3)) * tanh(memory);
        store(inputs[row] + i, has_residuals ? x + load(hidden[row] + i, left) : x, left);
        store(hidden[row] + i, x, left);
        store(cell[row] + i, memory, left);
      });
    });
  }
  if (attention) {
    attend_to_source(team, {1, width}, batch, {memories.by_block[0], 2 * width}, last, output,
                     report);
    multiply(team, *attention, last, {output, /*adds=*/true}, rows, tiles);
  }
  team.for_rows(rows, size, [&](Index row) {
    in_steps<8>(width, [&](Index i, Index left) {
      Floats x = attention ? tanh(load(output[row] + i, left)) : load(last[row] + i, left);
      store(output[row] + i, x, left), store(inputs[row] + i, x, left);
    });
    std::copy_n(state[row], size, kept(row, row - batch.sentence_of(row).first_row));
  });
}
