// Whole steps of the plain beam search. Each piece has the name of the torch function that defines
// it, in `kernels.in_pytorch`, and each struct mirrors the tensors of that name in `kernels`.
#include <utility>

#include "decoder.h"
#include "vocabulary.h"

struct BeamState {
  Index sentences, size, pages_ahead;
  Index *slots, *steps;
  bool* done;
  Index *next_pages, *tokens;
  float* scores;
  Index *parents, *cache_slots, *indirection;
};

struct Rules {
  Index pad, unk, eos, min_length, prefix_width;
  Index ends_only_at_limit, no_repeat_ngram_size;
  const Index *limits, *prefixes;
  Index* saw_nan;
  float unk_penalty;
};

struct Endings {
  Index *counts, *places;
  float* totals;
};

struct Trellis {
  float* scores;
  Index *tokens, *parents;
  float* attention;  // [cache slots, attention_width], or null
  Index attention_width;
};

// A decoder, from its embedding to its output layer.
struct Model {
  Embedding embedding;
  const Stack* stack;  // one of these two is null
  const Lstm* lstm;
  const Index *source_rows, *source_lengths;  // by slot, or null
  const Index* source_columns;                // where the attention to each row is recorded
  const Matrix *project_out, *output;         // the first may be null
  const Rescoring* rescoring;                 // null if the output layer is exact
  const Index* pinned;                        // [slots, prefix_width, pinned_count]
  float* logits;

  Heads heads() const { return stack ? stack->heads : Heads{1, lstm->width}; }
  Index widest() const { return std::max({embedding.width, heads().units(), output->inputs}); }
};

struct Search {
  Index slots;
  BeamState beam;
  Rules rules;
  Endings endings;
  Trellis trellis;
  Memories memories;
  Model model;
};

EXPORT_SIZE(BeamState);
EXPORT_SIZE(Rules);
EXPORT_SIZE(Endings);
EXPORT_SIZE(Trellis);
EXPORT_SIZE(Model);
EXPORT_SIZE(Search);

namespace {

// Empty rows come last in a beam, and are left out. So a sentence's first step has one row.
struct Stepper : Search {
  Batch batch;

  Index* ancestors(Index place, Index row) const {
    return beam.indirection + (place * beam.size + row) * memories.positions;
  }
  Index next_page(Index place) const {
    return beam.next_pages[place * beam.pages_ahead + (beam.steps[place] + 1) % beam.pages_ahead];
  }
  Index prefix_column(const Batch::Sentence& own) const {
    return own.slot * rules.prefix_width + std::min(own.step, rules.prefix_width - 1);
  }
  const Index* pinned(const Batch::Sentence& own) const {
    return model.pinned + prefix_column(own) * model.rescoring->pinned_count;
  }
  const Index* columns(const Batch::Sentence& own) const {
    return model.source_columns + own.slot * memories.source_width;
  }
  Index report_rows(Index rows) const { return trellis.attention ? rows * model.heads().count : 0; }

  // Returns whether every index that the step will follow is in range.
  bool list_rows() {
    batch.sentences.clear(), batch.hypotheses.clear();
    for (Index place = 0; place < beam.sentences; ++place) {
      auto& own = batch.sentences.emplace_back();
      if (beam.done[place]) continue;
      own = {beam.slots[place], beam.steps[place], batch.rows()};
      if (!is_below(own.slot, slots) || !is_below(own.step, memories.positions - 1) ||
          !is_below(next_page(place), memories.past_size / beam.size) ||
          !is_below(endings.counts[own.slot], beam.size) ||
          !is_below(rules.prefixes[prefix_column(own)], model.embedding.words) ||
          (model.rescoring &&
           !are_below(pinned(own), model.rescoring->pinned_count, model.embedding.words)))
        return false;
      if (model.source_rows) {
        own.source_length = model.source_lengths[own.slot];
        own.source_rows = model.source_rows + own.slot * memories.source_width;
      }
      if (trellis.attention &&
          !are_below(columns(own), memories.source_width, trellis.attention_width))
        return false;
      for (Index i = place * beam.size; own.rows < beam.size && beam.scores[i] > -INFINITY; ++i) {
        if (!is_below(beam.tokens[i], model.embedding.words) ||
            !is_below(beam.parents[i], beam.size))
          return false;
        batch.hypotheses.push_back({place, beam.tokens[i], beam.parents[i], beam.cache_slots[i],
                                    ancestors(place, own.rows++)});
      }
    }
    return memories.cover_sources(batch) && memories.cover_past(batch);
  }

  // Keeps the mean of the heads' attention.
  void record(Rows report, Index row) const {
    const Batch::Sentence& own = batch.sentence_of(row);
    Index heads = model.heads().count, width = trellis.attention_width;
    float* kept = trellis.attention + batch.hypotheses[row].cache_slot * width;
    std::fill_n(kept, width, 0.f);
    for (Index head = row * heads; head < (row + 1) * heads; ++head)
      for (Index i = 0; i < own.source_length; ++i)
        kept[columns(own)[i]] += report[head][i] / heads;
  }

  // Edits a row's logits, and offers its continuations. Those of a forced row escape the bans.
  void apply_rules_and_top_k(const Logits& logits, Index row, Best& best) const {
    const Batch::Sentence& own = batch.sentence_of(row);
    Index parent = row - own.first_row, first_entry = parent * logits.blocks * BLOCK;
    float score = beam.scores[batch.hypotheses[row].sentence * beam.size + parent];
    float normaliser = logits.normaliser(row), offset = score - normaliser;
    if (std::isnan(normaliser)) rules.saw_nan[own.slot] = 1;
    logits.at(row, rules.pad) = -INFINITY;
    float unk = logits.at(row, rules.unk) -= rules.unk_penalty;
    float& ceiling = logits.maxima[row * logits.blocks + rules.unk / BLOCK];
    ceiling = std::max(ceiling, unk);

    bool is_at_limit = own.step >= rules.limits[own.slot];
    Index forced = is_at_limit ? rules.eos : rules.prefixes[prefix_column(own)];
    if (is_at_limit && rules.ends_only_at_limit) return best.offer(score, first_entry + forced);
    if (forced != rules.pad)
      return best.offer(logits.at(row, forced) + offset, first_entry + forced);
    if (own.step < rules.min_length || rules.ends_only_at_limit)
      logits.at(row, rules.eos) = -INFINITY;
    if (rules.no_repeat_ngram_size) ban_repeated_ngrams(logits, row);
    best.offer_row(logits, row, offset, first_entry);
  }

  void ban_repeated_ngrams(const Logits& logits, Index row) const {
    const Index *output = batch.hypotheses[row].ancestors + 1,
                context = rules.no_repeat_ngram_size - 1;
    auto is_same = [&](Index a, Index b) { return trellis.tokens[a] == trellis.tokens[b]; };
    for (Index first = 0, last = batch.sentence_of(row).step - context; first < last; ++first)
      if (std::equal(output + first, output + first + context, output + last, is_same))
        if (Index token = trellis.tokens[output[first + context]];
            is_below(token, model.embedding.words))
          logits.at(row, token) = -INFINITY;
  }

  // Leaves the K survivors first among the 2K candidates. Returns whether the sentence is done.
  bool keep_first_finished(const Batch::Sentence& own, Candidate* candidates) const {
    Index size = beam.size, vocabulary = model.output->outputs, kept = 0;
    Index& count = endings.counts[own.slot];
    for (Index rank = 0; rank < 2 * size && kept < size; ++rank) {
      auto [sum, entry] = candidates[rank];
      if (sum == -INFINITY) break;
      if (entry % vocabulary != rules.eos) {
        candidates[kept++] = candidates[rank];
      } else if (rank < size) {
        Index column = own.slot * (1 + 2 * size) + ++count;
        endings.places[column] = own.step * size + entry / vocabulary;
        endings.totals[column] = sum;
      }
    }
    std::fill(candidates + kept, candidates + size, Candidate{-INFINITY, rules.eos});
    return !kept || count >= size;
  }

  // `before` has room for the sentence's indirection.
  void advance_beam(Index place, const Candidate* survivors, bool is_done, Index* before) const {
    const Batch::Sentence& own = batch.sentences[place];
    Index length = own.step + 1, first_slot = next_page(place) * beam.size;
    for (Index row = 0; row < beam.size; ++row)
      std::copy_n(ancestors(place, row), length, before + row * length);
    for (Index row = 0; row < beam.size; ++row) {
      auto [sum, entry] = survivors[row];
      Index parent = entry / model.output->outputs, token = entry % model.output->outputs;
      Index i = place * beam.size + row, cache_slot = first_slot + row;
      trellis.scores[cache_slot] = sum;
      trellis.tokens[cache_slot] = beam.tokens[i] = token;
      trellis.parents[cache_slot] = before[parent * length + own.step];
      *std::copy_n(before + parent * length, length, ancestors(place, row)) = cache_slot;
      beam.scores[i] = is_done ? -INFINITY : sum;
      beam.cache_slots[i] = is_done ? row : cache_slot;
      beam.parents[i] = parent;
    }
    beam.steps[place] = length;
    beam.done[place] = is_done;
  }

  Index candidates_bytes() const { return 2 * beam.size * sizeof(Candidate); }

  // What any step of these sentences may need.
  Needs needs(Index threads) const {
    Index rows = beam.sentences * beam.size, blocks = model.output->outputs / BLOCK;
    Heads heads = model.heads();
    Index longest = memories.positions;
    Index scratch = std::max({in_place_bytes(heads, 1, longest),
                              in_place_bytes(heads, beam.size, memories.source_width),
                              candidates_bytes() + beam.size * longest * Index(sizeof(Index)),
                              model.rescoring ? model.rescoring->scratch_bytes() : 0});
    Needs needs = model.stack ? model.stack->needs(rows, threads, scratch)
                              : model.lstm->needs(rows, threads, scratch);
    for (const Matrix* matrix : {model.project_out, model.output})
      if (matrix) needs.shared_bytes = std::max(needs.shared_bytes, tiles_bytes(*matrix, rows));
    needs.shared_bytes +=
        floats_bytes(rows * stride(model.widest())) + 2 * floats_bytes(rows * blocks);
    needs.shared_bytes += floats_bytes(report_rows(rows) * stride(memories.source_width));
    needs.work = std::max({needs.work, product_work(*model.output, rows), rows * SEARCH_WORK});
    return needs;
  }

  void step(Team team) const {
    Index rows = batch.rows(), blocks = model.output->outputs / BLOCK;
    Rows hidden = team.take(rows, model.widest());
    // A block's rows lie together, so that the product writes them in one stream.
    Logits logits = {model.logits,
                     blocks,
                     BLOCK,
                     rows * BLOCK,
                     team.take(rows * blocks),
                     team.take(rows * blocks)};
    Rows report = trellis.attention ? team.take(report_rows(rows), memories.source_width) : Rows{};

    team.for_rows(rows, model.embedding.width, [&](Index row) {
      model.embedding.apply(batch.hypotheses[row].token, batch.sentence_of(row).step, hidden[row]);
    });
    if (model.stack) decode_step(team, *model.stack, memories, batch, hidden, report);
    if (model.lstm) model.lstm->step(team, memories, batch, hidden, report);
    // A product packs all of a row's inputs before it writes any output.
    if (model.project_out) multiply(team, *model.project_out, hidden, {hidden}, rows, team.shared);
    project(team, *model.output, hidden, logits, rows, team.shared);

    team.for_each(beam.sentences, rows * SEARCH_WORK, [&](Index place, Member self) {
      const Batch::Sentence& own = batch.sentences[place];
      if (beam.done[place]) return;
      Index end = own.first_row + own.rows;
      for (Index row = own.first_row; row < end; ++row) {
        if (report.data) record(report, row);
        if (model.rescoring)
          model.rescoring->apply(logits, row, hidden[row], pinned(own), self.scratch);
      }
      Best best(self.scratch, 2 * beam.size);
      for (Index row = own.first_row; row < end; ++row) apply_rules_and_top_k(logits, row, best);
      bool is_done = keep_first_finished(own, best.sorted());
      advance_beam(place, best.candidates, is_done, (Index*)(self.scratch + candidates_bytes()));
    });
  }

  static constexpr Index SEARCH_WORK = 1 << 14;  // for each row
};

}  // namespace

// Takes at least one step, and goes on until `patience` sentences have ended or another thread sets
// the bell. `steps` holds the most to take, and gets the number that were taken.
EXPORT Status search(const Search* job, Index* steps, Index patience, const int32_t* bell,
                     Index threads) {
  Stepper stepper = {*job};
  const BeamState& beam = job->beam;
  Index most = std::exchange(*steps, 0);
  auto may_go_on = [&] {
    Index ended = std::count(beam.done, beam.done + beam.sentences, true);
    bool has_rung = bell && __atomic_load_n(bell, __ATOMIC_RELAXED);
    return *steps < most && ended < std::min(patience, beam.sentences) && !has_rung;
  };
  bool is_in_range = stepper.list_rows();
  if (!is_in_range) return BAD_INDEX;
  Status status = run(stepper.needs(threads), [&](const Team& team) {
    do {
      stepper.step(team);
      ++*steps;
    } while (may_go_on() && (is_in_range = stepper.list_rows()));
  });
  return is_in_range ? status : BAD_INDEX;
}
