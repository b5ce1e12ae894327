"""The scheduler, the page pool and the batch's arrays, over a cache that remembers what was written where."""

from itertools import accumulate, takewhile

from corewise._engine.pages import PagePool, PagingSpec
from corewise._engine.scheduler import ScheduledSequence, Scheduler
from corewise._engine.state_pool import StatePool
from corewise._kernels import PAGE_TOKENS
from corewise._kernels.state import SCRATCH
from corewise._models.graph import BatchCapacity
from corewise._models.graph.batch import BatchArrays

_REFUSED = 9999
_STATE = "state"


class Simulation:
    """A page holds a group and slots, each a hash of the namespace and all tokens so far, like real keys.

    A recurrent state is the last of those hashes, and is held in each of its pages.
    """

    def __init__(self, pages, limits, windows=(None,), state_pages=0):
        self.windows, self.paging = windows, PagingSpec(windows, limits.max_tokens, state_pages)
        self.pool = (StatePool if state_pages else PagePool)(pages, self.paging)
        self.scheduler = Scheduler(self.pool, limits)
        self.memory = [(None, [None] * PAGE_TOKENS) for _ in range(pages)]
        self.lengths, self.finished, self.computed, self.most_in_use = {}, [], 0, 0
        capacity = BatchCapacity(limits.max_tokens, limits.max_sequences, 8192)
        self._batch = BatchArrays(
            capacity, vocab_size=10_000, pages=pages, windows=windows, state_pages=state_pages
        )
        self._hashes, self._log = {}, {}

    def add(self, tokens, new_tokens, namespace, leader=None, boundaries=()):
        sequence = ScheduledSequence(
            list(tokens), namespace, [*boundaries, len(tokens)], first_logit=len(tokens) - 1, leader=leader
        )
        self.lengths[sequence] = len(tokens) + new_tokens
        self._hashes[sequence] = _hashes(id(namespace), tokens)
        self.scheduler.add(sequence)
        return sequence

    def step(self, token_budget=None, refused_drafts=0, right_drafts=0):
        step = self.scheduler.schedule(token_budget)
        room = self.scheduler.limits.max_tokens - sum(count for _, count in step)
        assert step
        assert room >= 0
        assert len(self.scheduler.running) <= self.scheduler.limits.max_sequences
        drafted = {}
        for sequence, count in step:
            drafts = _continuation(sequence.tokens, right_drafts) + [_REFUSED] * refused_drafts
            drafts = drafts[: room if count == sequence.pending else 0]
            drafted[sequence] = drafts * self.pool.grow(
                sequence, sequence.num_computed_tokens + count + len(drafts)
            )
            room -= len(drafted[sequence])
        chunks, hashes = [], []
        for sequence, count in step:
            end, drafts = sequence.num_computed_tokens + count, drafted[sequence]
            chunks.append(self.pool.chunk(sequence, sequence.tokens[end - count : end] + drafts, 0))
            hashes.append(self._hashes[sequence][:end] + _hashes(self._hashes[sequence][end - 1], drafts))
        self._compute(chunks, hashes, [id(sequence.namespace) for sequence, _ in step])
        for sequence, count in step:
            self._commit(sequence, count, len(list(takewhile(_REFUSED.__ne__, drafted[sequence]))))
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
        assert list(filter(pool._is_cached, range(pool.size))) == sorted(pool._idle)
        pool._take(pool.size)
        assert not tree._children
        assert not tree._boundaries
        if isinstance(pool, StatePool):
            assert not any([pool._running, pool._snapshots, pool._by_age, pool._by_page])
            assert sorted(pool._log_slots) == list(range(8))

    def _compute(self, chunks, hashes, seeds):
        """All writes come before any read, so that one which lands in another's page shows."""
        for source, destination in self.pool.take_copies():
            self.memory[destination] = self.memory[source][0], list(self.memory[source][1])
        self._batch.fill(chunks)
        self.computed += sum(len(chunk.tokens) for chunk in chunks)
        self.most_in_use = max(self.most_in_use, self.pool.size - self.pool.available)
        firsts = accumulate((len(chunk.tokens) for chunk in chunks), initial=0)
        reads = []
        for chunk, own, token in zip(chunks, hashes, firsts, strict=False):
            for group, window in enumerate(self.windows):
                for page, slots, positions in self._pieces(group, token, chunk.position, len(own)):
                    if self.memory[page][0] != group:
                        self.memory[page] = group, [None] * PAGE_TOKENS
                    self.memory[page][1][slots] = own[positions]
                oldest = max(0, chunk.position - window + 1) if window else 0
                reads += [(group, own, *piece) for piece in self._pieces(group, token, oldest, len(own))]
        if self.paging.state_pages:
            self._recur(
                seeds,
                [each for chunk, own in zip(chunks, hashes, strict=True) for each in own[chunk.position :]],
            )
        for group, own, page, slots, positions in reads:
            owner, held = self.memory[page]
            assert (owner, held[slots]) == (group, own[positions]), "these keys are not the sequence's own"

    def _recur(self, seeds, wanted):
        """As a recurrent kernel does. Sequences run at once, so none may touch a page that another writes."""
        (spans, updates, pages, logged, sizes), tokens = (
            self._batch.states.metadata,
            self._batch.rows.tokens.tolist(),
        )
        readers, writers = {}, {}
        for sequence, scratch in enumerate(seeds):
            for row, source, target in updates[spans[sequence, 0] :][: spans[sequence, 1]].tolist():
                old = scratch
                if source != SCRATCH:
                    ((owner, old),) = {
                        (self.memory[page][0], self.memory[page][1][0]) for page in pages[source]
                    }
                    assert owner == _STATE
                    readers |= {(page, sequence): None for page in pages[source]}
                new = hash((old, self._log[~row] if row < 0 else tokens[row]))
                assert row < 0 or new == wanted[row], "this state is not the sequence's own"
                scratch = new if target == SCRATCH else None
                for page in pages[target] if target != SCRATCH else ():
                    assert writers.setdefault(page, sequence) == sequence
                    self.memory[page] = _STATE, [new]
        assert all(writers.get(page, sequence) == sequence for page, sequence in readers)
        self._log |= {log_row: tokens[row] for row, log_row in logged[: sizes[1]].tolist()}

    def _pieces(self, group, token, start, stop):
        """Each page that holds some of these positions, found as a kernel finds it."""
        _, _, table_starts, block_table, *_ = self._batch.rows.metadata[group]
        while start < stop:
            row, slot = divmod(start, PAGE_TOKENS)
            count, entry = min(PAGE_TOKENS - slot, stop - start), table_starts[token] + row
            assert entry >= 0
            yield block_table[entry], slice(slot, slot + count), slice(start, start + count)
            start += count

    def _commit(self, sequence, count, accepted):
        if count == sequence.pending:
            new = _continuation(
                sequence.tokens, min(accepted + 1, self.lengths[sequence] - len(sequence.tokens))
            )
            sequence.tokens += new
            self._hashes[sequence] += _hashes(self._hashes[sequence][-1], new)
            self.scheduler.advance(sequence, len(new) - 1)
        self.scheduler.advance(sequence, count)
        if len(sequence.tokens) == self.lengths[sequence]:
            self.scheduler.remove(sequence)
            self.finished.append(sequence)
        else:
            self.pool.publish(sequence, partial=count > 1)


def _continuation(tokens, count):
    """What the simulated model generates."""
    last = tokens[-3:]
    for _ in range(count):
        last.append(sum(last[-3:]) % 3)
    return last[len(last) - count :]


def _hashes(seed, tokens):
    return list(accumulate(tokens, lambda *pair: hash(pair), initial=seed))[1:]
