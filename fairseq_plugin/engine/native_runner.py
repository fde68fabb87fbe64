"""Runs the plain beam search in the native library, with no Python between its steps."""

from collections.abc import Callable
from functools import partial

from fairseq_plugin.engine.fast.decoder import FastDecoder
from fairseq_plugin.engine.generic import GenericDecoder
from fairseq_plugin.engine.lstm import LstmDecoder, is_plain_lstm
from fairseq_plugin.engine.runners import Runner
from fairseq_plugin.kernels import PAGES_AHEAD, in_native, native
from fairseq_plugin.search.finalizers.first import FirstToFinish
from fairseq_plugin.search.processors import ApplyRules, BanRepeatedNgrams, EndOnlyAtLimit
from fairseq_plugin.search.selectors import TopK
from fairseq_plugin.search.state import Beam, Extent
from fairseq_plugin.search.step import Search

# Pages for later steps may take this much memory. Where that is only one step's worth, the step is
# so long that the Python around it does not count.
MOST_BYTES_AHEAD = 4 * 2**20
# The library has these exact classes' work in it. Any other part keeps the step in Python.
NATIVE_PROCESSORS = {ApplyRules, EndOnlyAtLimit, BanRepeatedNgrams, FirstToFinish}


class NativeRunner(Runner):
    """Works on the search's own tensors, and leaves them as `Search.step` would."""

    skips_empty_rows = True

    def __init__(self, search: Search, model: Callable[[Extent], native.Model]):
        super().__init__(search)
        self.model = model
        assert isinstance(search.finalizer, FirstToFinish)
        self.endings = search.finalizer.endings
        self.bans = native.Bans(
            any(isinstance(each, EndOnlyAtLimit) for each in search.processors),
            sum(each.size for each in search.processors if isinstance(each, BanRepeatedNgrams)),
        )
        slot_bytes = sum(table.rows[0].nbytes for table, _ in search.cache.target.tables)
        affordable = MOST_BYTES_AHEAD // (slot_bytes * search.capacity.rows)
        self.pages_ahead = min(max(affordable, 1), PAGES_AHEAD)

    def run(self, beam: Beam, extent: Extent) -> int:
        model, trellis, attention = self.model(extent), self.search.trellis, None
        if model.source and model.source.columns is not None:
            attention = trellis.attention_table(model.source.columns.size(1)).rows
        state = beam, self.search.rules, self.bans, self.endings, trellis.links, attention
        return native.search(model, *state, self.paged_steps, self.patience, self.bell)


def eager_runner(search: Search) -> Runner:
    """Return the native runner if the library has every part of the search, or the plain one."""
    scorer = search.scorer
    if (
        search.kernels is in_native
        and type(search.selector) is TopK
        and set(map(type, search.processors)) <= NATIVE_PROCESSORS
        and not search.finalizer.gives_up
    ):
        if type(scorer) is FastDecoder and (embedding := _plain_embedding(scorer)):
            return NativeRunner(search, partial(_transformer, scorer, embedding))
        if type(scorer) is GenericDecoder and is_plain_lstm(scorer):
            return NativeRunner(search, LstmDecoder(scorer))
    return Runner(search)


def _plain_embedding(decoder: FastDecoder) -> native.Embedding | None:
    """Return its embedding, if the library can compute that and all the rest of the decoder."""
    weights = decoder.weights
    has_extras = weights.factor_tables or decoder.shortlist or decoder.temperature != 1
    # A language model may predict only the first words of its dictionary.
    predicts_all = len(weights.output_weight) == len(weights.embedding.table)
    if has_extras or not predicts_all or not weights.layers.stack:
        return None
    return weights.embedding.for_native(decoder.positions)


def _transformer(decoder: FastDecoder, embedding: native.Embedding, extent: Extent) -> native.Model:
    """Describe the decoder as it is now, since its tables move when the cache grows."""
    weights, source, screened = decoder.weights, decoder.source, decoder.screened
    output = screened.layer if screened else decoder.projection.native
    assert weights.layers.stack
    assert output
    tables = {block: table.rows for block, table in source.tables.items()}
    return native.Model(
        embedding=embedding,
        layers=weights.layers.stack,
        project_out=weights.project_out.native if weights.project_out else None,
        output=output,
        logits=decoder.logits,
        source=native.Source(tables, source.rows, source.lengths, source.columns)
        if tables
        else None,
        past={block: table.rows for block, table in decoder.past.items()},
        distance_bias=decoder.distance_bias,
        best_count=screened.best_count if screened else 0,
        pinned=screened.pinned if screened else None,
    )
