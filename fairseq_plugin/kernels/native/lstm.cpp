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
  Matrix widest = {0, std::max(cells[0].input->inputs, 2 * width), FP32};
  Index bytes = floats_bytes(rows * stride(state_size())) + floats_bytes(rows * stride(4 * width));
  Index work = product_work(*cells[0].recurrent, rows);
  return {threads, work, attention_bytes, 2 * bytes + tiles_bytes(widest, rows)};
}

void Lstm::step(Team team, const Memories& memories, const Batch& batch, Rows inputs,
                Rows report) const {
  Index rows = batch.rows(), size = state_size();
  Rows before = team.take(rows, size), inherited = team.take(rows, 4 * width);
  Rows state = team.take(rows, size), gates = team.take(rows, 4 * width);
  Rows output = state, last = state.from(0, size - 2 * width);
  char* tiles = team.shared;
  auto kept = [&](Index row, Index place) {
    return states + (batch.sentence_of(row).slot * beam_size + place) * size;
  };

  // Siblings start from one state, so its products are computed once.
  std::vector<const float*> parents;
  std::vector<Index> parent_of(rows);
  for (Index row = 0; row < rows; ++row) {
    const float* own = kept(row, batch.hypotheses[row].parent);
    auto recent = parents.end() - std::min<Index>(parents.size(), beam_size);
    parent_of[row] = std::find(recent, parents.end(), own) - parents.begin();
    if (parent_of[row] == Index(parents.size())) parents.push_back(own);
  }
  team.for_rows(parents.size(), size, [&](Index i) { std::copy_n(parents[i], size, before[i]); });

  for (Index layer = 0; layer < layers; ++layer) {
    const Matrix& recurrent = *cells[layer].recurrent;
    Index hidden = (2 * layer + 1) * width, cell = hidden + width;
    multiply(team, recurrent, before.from(0, cell - recurrent.inputs), {inherited}, parents.size(),
             tiles);
    multiply(team, *cells[layer].input, inputs, {gates}, rows, tiles);
    team.for_rows(rows, 4 * width, [&](Index row) {
      const float *old = before[parent_of[row]], *own = gates[row],
                  *shared = inherited[parent_of[row]];
      in_steps<8>(width, [&](Index i, Index left) {
        auto gate = [&](Index number) {
          return load(own + number * width + i, left) + load(shared + number * width + i, left);
        };
        Floats memory =
            sigmoid(gate(1)) * load(old + cell + i, left) + sigmoid(gate(0)) * tanh(gate(2));
        Floats x = sigmoid(gate(3)) * tanh(memory);
        store(inputs[row] + i, has_residuals ? x + load(old + hidden + i, left) : x, left);
        store(state[row] + hidden + i, x, left);
        store(state[row] + cell + i, memory, left);
      });
    });
  }
  if (attention) {
    Rows source = {memories.by_block[0], 2 * width};
    attend_to_source(team, {1, width}, batch, source, last, output, report);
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
