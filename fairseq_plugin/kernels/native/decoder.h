// One step of a decoder's layers: a transformer's or an LSTM's.
#pragma once
#include <vector>

#include "stack.h"

// The rows that a step computes. Those of one sentence lie together.
struct Batch {
  struct Sentence {
    Index slot, step, first_row, rows;
    Index source_length;
    const Index* source_rows;
  };
  struct Hypothesis {
    Index sentence, token, parent, cache_slot;
    const Index* ancestors;  // the cache slot of each position so far
  };
  std::vector<Sentence> sentences;
  std::vector<Hypothesis> hypotheses;

  Index rows() const { return hypotheses.size(); }
  const Sentence& sentence_of(Index row) const { return sentences[hypotheses[row].sentence]; }
};

// The keys and values that a batch attends to, in rows of twice the decoder's width.
struct Memories {
  float* const* by_block;
  Index past_size, source_size;
  Index positions, source_width;  // the most of either that a hypothesis may see
  const float* distance_bias;     // [positions, heads], or null

  bool cover_sources(const Batch&) const;
  bool cover_past(const Batch&) const;
};

// Unless it is null, a `report` gets the attention to the source, as [rows * heads] rows of
// weights.
void attend_to_source(const Team&, Heads, const Batch&, Rows source, Rows queries, Rows mixed,
                      Rows report);

// Turns each row's embedding into its last state, in place. The last layer reports.
void decode_step(const Team&, const Stack&, const Memories&, const Batch&, Rows hidden,
                 Rows report);

// fairseq's LSTM decoder, as `engine.lstm` arranges it.
struct Lstm {
  // The first layer's recurrent matrix reads the last output too, if that is fed back.
  struct Cell {
    const Matrix *input, *recurrent;
  };
  const Cell* cells;
  Index layers, width, has_residuals;
  const Matrix* attention;  // the part of its output layer that reads the last cell, or null
  float* states;            // [slots, beam_size, state_size()]
  Index beam_size;

  // The last output, and then each layer's hidden state and cell.
  Index state_size() const { return (2 * layers + 1) * width; }
  Needs needs(Index rows, Index threads, Index attention_bytes) const;
  // Turns each row's embedding into its output, in place.
  void step(Team, const Memories&, const Batch&, Rows hidden, Rows report) const;
};
