"""The scheduler, the page pool and the batch's arrays, over a cache that remembers what was written where."""

from itertools import accumulate

from corewise._engine.pages import PagePool, PagingSpec
from corewise._engine.scheduler import ScheduledSequence, Scheduler
from corewise._kernels import PAGE_TOKENS
from corewise._models.graph import BatchCapacity, SequenceChunk
from corewise._models.graph.batch import BatchArrays

_REFUSED = 9999


class Simulation:
    """A page holds a group and slots, each a hash of the scope and all tokens so far, like real keys."""

    def __init__(self, pages, limits, windows=(None,)):
        self.windows, self.paging = windows, PagingSpec(windows, limits.max_tokens)
        self.pool = PagePool(pages, self.paging)
        self.scheduler = Scheduler(self.pool, limits)
        self.memory = [(None, [None] * PAGE_TOKENS) for _ in range(pages)]
        self.lengths, self.finished, self.computed, self.most_in_use = {}, [], 0, 0
        capacity = BatchCapacity(limits.max_tokens, limits.max_sequences, 8192)
        self._batch = BatchArrays(capacity, vocab_size=10_000, pages=pages, windows=windows)
        self._states = {}

    def add(self, tokens, new_tokens, namespace, leader=None, boundaries=()):
        sequence = ScheduledSequence(
            list(tokens), namespace, [*boundaries, len(tokens)], first_logit=len(tokens) - 1, leader=leader
        )
        self.lengths[sequence] = len(tokens) + new_tokens
        self._states[sequence] = _states(id(namespace), tokens)
        self.scheduler.add(sequence)
        return sequence

    def step(self, token_budget=None, refused_drafts=0):
        step = self.scheduler.schedule(token_budget)
        room = self.scheduler.limits.max_tokens - sum(count for _, count in step)
        assert step
        assert room >= 0
        assert len(self.scheduler.running) <= self.scheduler.limits.max_sequences
        spans, states = [], []
        for sequence, count in step:
            end = sequence.num_computed_tokens + count
            drafts = [_REFUSED] * min(refused_drafts if count == sequence.pending else 0, room)
            drafts *= self.pool.grow(sequence, end + len(drafts))
            room -= len(drafts)
            spans.append(
                SequenceChunk(
                    sequence.tokens[sequence.num_computed_tokens : end] + drafts,
                    end - count,
                    sequence.block_table,
                    0,
                )
            )
            states.append(self._states[sequence][:end] + _states(self._states[sequence][end - 1], drafts))
        self._compute(spans, states)
        for sequence, count in step:
            self._commit(sequence, count)
        return step

    def run(self):
        while not self.scheduler.is_idle:
            self.step()

    def complete(self, tokens, new_tokens, namespace, boundaries=()):
        sequence = self.add(tokens, new_tokens, namespace, boundaries=boundaries)
        self.run()
        return sequence

    def assert_nothing_leaked(self):
        pool, tree = self.pool, self.pool._tree
        assert not any(pool._ref_counts)
        assert sorted([*pool._free, *pool._idle]) == list(range(pool.size))
        assert tree._nodes.keys() == pool._idle.keys()
        pool._take(pool.size)
        assert not tree._children
        assert not tree._boundaries

    def _compute(self, spans, states):
        """All writes come before any read, so that one which lands in another's page shows."""
        for source, destination in self.pool.take_copies():
            self.memory[destination] = self.memory[source][0], list(self.memory[source][1])
        self._batch.fill(spans)
        self.computed += sum(len(span.tokens) for span in spans)
        self.most_in_use = max(self.most_in_use, self.pool.size - self.pool.available)
        firsts = accumulate((len(span.tokens) for span in spans), initial=0)
        reads = []
        for span, state, token in zip(spans, states, firsts, strict=False):
            for group, window in enumerate(self.windows):
                for page, slots, positions in self._pieces(group, token, span.position, len(state)):
                    if self.memory[page][0] != group:
                        self.memory[page] = group, [None] * PAGE_TOKENS
                    self.memory[page][1][slots] = state[positions]
                oldest = max(0, span.position - window + 1) if window else 0
                reads += [(group, state, *piece) for piece in self._pieces(group, token, oldest, len(state))]
        for group, state, page, slots, positions in reads:
            owner, held = self.memory[page]
            assert (owner, held[slots]) == (group, state[positions]), "these keys are not the sequence's own"

    def _pieces(self, group, token, start, stop):
        """Each page that holds some of these positions, found as a kernel finds it."""
        *_, table_starts, block_table = self._batch.rows.metadata[group]
        while start < stop:
            row, slot = divmod(start, PAGE_TOKENS)
            count, entry = min(PAGE_TOKENS - slot, stop - start), table_starts[token] + row
            assert entry >= 0
            yield block_table[entry], slice(slot, slot + count), slice(start, start + count)
            start += count

    def _commit(self, sequence, count):
        self.scheduler.advance(sequence, count)
        if not sequence.pending:
            sequence.tokens.append(sum(sequence.tokens[-3:]) % 3)
            self._states[sequence] += _states(self._states[sequence][-1], sequence.tokens[-1:])
        if len(sequence.tokens) == self.lengths[sequence]:
            self.scheduler.remove(sequence)
            self.finished.append(sequence)
        else:
            self.pool.publish(sequence, partial=count > 1)


def _states(state, tokens):
    return list(accumulate(tokens, lambda *pair: hash(pair), initial=state))[1:]
