// A decoder's step, an encoder's pass and a decoder's pass over known tokens, each in one call.
#include "decoder.h"

// The encoder takes whole sentences up to about this many rows at once, which bounds its memory.
constexpr Index ENCODED_ROWS = 768;

EXPORT_SIZE(Norm);
EXPORT_SIZE(Block);
EXPORT_SIZE(Embedding);
EXPORT_SIZE(Stack);
EXPORT_SIZE(Memories);

bool Memories::cover_sources(const Batch& batch) const {
  return std::all_of(batch.sentences.begin(), batch.sentences.end(), [&](const auto& own) {
    return !own.source_rows || (own.source_length > 0 && own.source_length <= source_width &&
                                are_below(own.source_rows, own.source_length, source_size));
  });
}

bool Memories::cover_past(const Batch& batch) const {
  return std::all_of(batch.hypotheses.begin(), batch.hypotheses.end(), [&](const auto& own) {
    Index step = batch.sentences[own.sentence].step;
    return is_below(step, positions) && is_below(own.cache_slot, past_size) &&
           are_below(own.ancestors, step + 1, past_size);
  });
}

// The work of attending with one unit of one query to one position.
constexpr Index ATTENTION_WORK = 16;

// Calls `use(item, heads, scratch)`. An item's heads are divided only if there are few items.
template <class Use>
static void for_heads(const Team& team, Index items, Index heads, Index work, Use use) {
  Index parts = std::min(heads, ceil_div(2 * team.size, std::max<Index>(items, 1)));
  team.for_each(items * parts, work, [&](Index task, Member self) {
    Index part = task % parts;
    use(task / parts, Range{heads * part / parts, heads * (part + 1) / parts}, self.scratch);
  });
}

static void attend_to_past(const Team& team, Heads heads, const Batch& batch, Rows past,
                           const float* distance_bias, Rows projected, Rows mixed) {
  Index work = 0;
  for (const auto& own : batch.sentences)
    work += ATTENTION_WORK * own.rows * heads.units() * round_up(own.step + 1, 8);
  // A sentence's hypotheses share most of their past, so one thread takes them all.
  for_heads(
      team, batch.sentences.size(), heads.count, work, [&](Index i, Range own, char* scratch) {
        const Batch::Sentence& sentence = batch.sentences[i];
        for (Index row = sentence.first_row; row < sentence.first_row + sentence.rows; ++row) {
          const Batch::Hypothesis& hypothesis = batch.hypotheses[row];
          for (Index column : {own.first * heads.width, (heads.count + own.first) * heads.width})
            std::copy_n(projected[row] + heads.units() + column,
                        (own.end - own.first) * heads.width, past[hypothesis.cache_slot] + column);
          Visible visible = {past, sentence.step + 1, hypothesis.ancestors, distance_bias,
                             row == sentence.first_row};
          attend_in_place(heads, own, visible, projected.from(row), 1, mixed.from(row), {},
                          scratch);
        }
      });
}

void attend_to_source(const Team& team, Heads heads, const Batch& batch, Rows source, Rows queries,
                      Rows mixed, Rows report) {
  Index work = 0;
  for (const auto& own : batch.sentences)
    work += ATTENTION_WORK * own.rows * heads.units() * round_up(own.source_length, 8);
  for_heads(team, batch.sentences.size(), heads.count, work,
            [&](Index i, Range own, char* scratch) {
              const Batch::Sentence& sentence = batch.sentences[i];
              Index row = sentence.first_row;
              Visible visible = {source, sentence.source_length, sentence.source_rows, nullptr};
              attend_in_place(heads, own, visible, queries.from(row), sentence.rows,
                              mixed.from(row), report.from(row * heads.count), scratch);
            });
}

void decode_step(const Team& team, const Stack& stack, const Memories& memories, const Batch& batch,
                 Rows hidden, Rows report) {
  Index reporting = stack.block_count - 1;
  while (reporting > 0 && stack.blocks[reporting].kind != SOURCE_ATTENTION) --reporting;
  auto attend = [&](Index block, Rows projected, Rows mixed) {
    Rows memory = {memories.by_block[block], 2 * stack.heads.units()};
    if (stack.blocks[block].kind == SELF_ATTENTION)
      attend_to_past(team, stack.heads, batch, memory, memories.distance_bias, projected, mixed);
    else
      attend_to_source(team, stack.heads, batch, memory, projected, mixed,
                       block == reporting ? report : Rows{});
  };
  stack.apply(team, hidden, hidden, batch.rows(), attend);
}

// The layers alone, for a search whose other parts run in Python.
struct Step {
  Index sentences, beam;
  Index sentence_stride, beam_stride;  // of the indirection
  Index report_width;
  const Index *cache_slots, *indirection, *steps, *source_rows, *source_lengths;
  float* report;
  Memories memories;
};

EXPORT_SIZE(Step);

EXPORT Status decode(const Stack* stack, const Step* step, float* hidden, Index threads) {
  const Memories& memories = step->memories;
  Batch batch;
  for (Index i = 0; i < step->sentences; ++i) {
    Batch::Sentence own = {i, step->steps[i], batch.rows(), step->beam};
    if (step->source_rows) {
      own.source_length = step->source_lengths[i];
      own.source_rows = step->source_rows + i * memories.source_width;
    }
    batch.sentences.push_back(own);
    for (Index row = 0; row < step->beam; ++row) {
      const Index* ancestors =
          step->indirection + i * step->sentence_stride + row * step->beam_stride;
      batch.hypotheses.push_back({i, 0, 0, step->cache_slots[batch.rows()], ancestors});
    }
  }
  if (!memories.cover_sources(batch) || !memories.cover_past(batch)) return BAD_INDEX;
  Heads heads = stack->heads;
  Index bytes = std::max(in_place_bytes(heads, 1, memories.positions),
                         in_place_bytes(heads, step->beam, memories.source_width));
  Rows report = {step->report, step->report_width};
  return run(stack->needs(batch.rows(), threads, bytes), [&](const Team& team) {
    decode_step(team, *stack, memories, batch, {hidden, heads.units()}, report);
  });
}

// Sequences that lie end to end, between `count + 1` offsets.
struct Spans {
  Index count;
  const Index* offsets;

  Index start(Index i) const { return offsets[i] - offsets[0]; }
  Index length(Index i) const { return offsets[i + 1] - offsets[i]; }
  Index rows() const { return start(count); }
  bool cover(Index total) const {
    return !offsets[0] && offsets[count] == total && std::is_sorted(offsets, offsets + count + 1);
  }
  Index longest() const {
    Index most = 0;
    for (Index i = 0; i < count; ++i) most = std::max(most, length(i));
    return most;
  }
};

// Each span of the queries attends to the span of the memory that has the same number.
static void attend_by_span(const Team& team, Heads heads, Rows queries, Spans asking, Rows memory,
                           Spans seen, bool is_causal, Rows mixed) {
  Index work = ATTENTION_WORK * asking.rows() * heads.units() * seen.longest();
  team.for_each(asking.count * heads.count, work, [&](Index task, Member self) {
    Index i = task / heads.count, row = asking.start(i);
    attend_packed(heads, task % heads.count, queries.from(row), asking.length(i),
                  memory.from(seen.start(i)), seen.length(i), is_causal, mixed.from(row),
                  self.scratch);
  });
}

EXPORT Status embed(const Embedding* embedding, const Index* offsets, const Index* tokens,
                    float* hidden, Index sentences, Index rows) {
  Spans all = {sentences, offsets};
  if (!all.cover(rows) || all.longest() > embedding->position_count ||
      !are_below(tokens, rows, embedding->words))
    return BAD_INDEX;
  for (Index i = 0; i < sentences; ++i)
    for (Index row = offsets[i]; row < offsets[i + 1]; ++row)
      embedding->apply(tokens[row], row - offsets[i], hidden + row * embedding->width);
  return DONE;
}

EXPORT Status encode(const Stack* stack, const Index* offsets, float* inputs, float* outputs,
                     Index sentences, Index rows, Index threads) {
  Spans all = {sentences, offsets};
  if (!all.cover(rows)) return BAD_INDEX;
  Heads heads = stack->heads;
  Index width = heads.units(), most_rows = std::min(rows, ENCODED_ROWS + all.longest());
  Index bytes = packed_bytes(heads, all.longest());

  return run(stack->needs(most_rows, threads, bytes), [&](const Team& team) {
    for (Index first = 0, end = 0; first < sentences; first = end) {
      Index start = offsets[first];
      while (end < sentences && offsets[end] - start < ENCODED_ROWS) ++end;
      Spans some = {end - first, offsets + first};
      auto attend = [&](Index, Rows projected, Rows mixed) {
        attend_by_span(team, heads, projected, some, projected.from(0, width), some, false, mixed);
      };
      stack->apply(team, {inputs + start * width, width}, {outputs + start * width, width},
                   some.rows(), attend);
    }
  });
}

// Writes the keys and values of an encoder's states to the rows `places` of a memory.
EXPORT Status write_source(const Matrix* matrix, float* states, const Index* places, float* memory,
                           Index rows, Index memory_size, Index threads) {
  if (!are_below(places, rows, memory_size)) return BAD_INDEX;
  Index most = std::min(rows, ENCODED_ROWS), width = matrix->outputs;
  Index bytes = floats_bytes(most * stride(width)) + tiles_bytes(*matrix, most);
  return run({threads, product_work(*matrix, most), 0, bytes}, [&](Team team) {
    Rows inputs = {states, matrix->inputs}, projected = team.take(most, width);
    for (Index first = 0; first < rows; first += most) {
      Index count = std::min(most, rows - first);
      multiply(team, *matrix, inputs.from(first), {projected}, count, team.shared);
      team.for_rows(count, width, [&](Index row) {
        std::copy_n(projected[row], width, memory + places[first + row] * width);
      });
    }
  });
}

struct Prefill {
  Index rows, past_size, source_size;
  Spans targets, by_source, sources;  // the last two are the targets' rows and the memory's
  const Index* cache_slots;           // [rows], or null to keep no keys and values
  float* const* memories;             // by block

  bool is_in_range() const {
    if (cache_slots && !are_below(cache_slots, rows, past_size)) return false;
    if (!sources.offsets) return targets.cover(rows);
    return targets.cover(rows) && by_source.cover(rows) && sources.cover(source_size) &&
           by_source.count == sources.count;
  }
};

EXPORT_SIZE(Spans);
EXPORT_SIZE(Prefill);

EXPORT Status prefill(const Stack* stack, const Prefill* job, float* inputs, float* outputs,
                      Index threads) {
  if (!job->is_in_range()) return BAD_INDEX;
  Heads heads = stack->heads;
  Index width = heads.units(), longest = std::max(job->targets.longest(), job->sources.longest());

  return run(stack->needs(job->rows, threads, packed_bytes(heads, longest)), [&](const Team& team) {
    auto attend = [&](Index block, Rows projected, Rows mixed) {
      Rows memory = {job->memories[block], 2 * width}, own = projected.from(0, width);
      if (stack->blocks[block].kind == SOURCE_ATTENTION)
        return attend_by_span(team, heads, projected, job->by_source, memory, job->sources, false,
                              mixed);
      if (job->cache_slots)
        team.for_rows(job->rows, 2 * width, [&](Index row) {
          std::copy_n(own[row], 2 * width, memory[job->cache_slots[row]]);
        });
      attend_by_span(team, heads, projected, job->targets, own, job->targets, true, mixed);
    };
    stack->apply(team, {inputs, width}, {outputs, width}, job->rows, attend);
  });
}
