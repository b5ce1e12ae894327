"""Sampling's Python side: each sample's seed and penalties, and the arrays that the kernel reads."""

import hashlib
import math
import sys
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from corewise import _kernels as kernels
from corewise._engine.config import MAX_DEPTH
from corewise._engine.request_options import SamplingParams
from corewise._kernels.sampling import ProcessedLogits, TopTokens, processed_logits_layout
from corewise._models.graph import BatchCapacity
from corewise._runtime.jit import f32, i32, i64, u16, u64
from corewise._runtime.memory import ArraySpec, allocate
from corewise._runtime.team import Team

TOP_TOKENS = 8
"""How many of each draw's likeliest tokens are kept for speculation."""

Distribution: TypeAlias = dict[int, float]
"""The probabilities of a few tokens."""

_MASK_64 = (1 << 64) - 1
_HELD_BACK = -1e5
"""End tokens' bias before `min_tokens`. It is finite, for when a constraint allows nothing else."""


class LogitPenalties(NamedTuple):
    """Logits to change: each is first divided by its penalty (multiplied, if negative), then shifted."""

    ids: NDArray[np.int64]
    penalties: NDArray[Any]
    shifts: NDArray[Any]


class SamplerState:
    """All that one sample's draws depend on besides the logits."""

    def __init__(
        self,
        sampling: SamplingParams,
        seed: int,
        sample: int,
        prompt: Sequence[int],
        end_tokens: Collection[int] = (),
    ) -> None:
        self.sampling, self._end_tokens = sampling, end_tokens
        self._key = int.from_bytes(hashlib.blake2b(f"{seed:x}/{sample}".encode(), digest_size=8).digest())
        self._penalises = sampling.penalty_window != 0 and (
            sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty
        )
        self._window = sys.maxsize if sampling.penalty_window is None else sampling.penalty_window
        counts_prompt = self._penalises and sampling.repetition_penalty != 1
        self._tokens = list(prompt[max(0, len(prompt) - self._window) :]) if counts_prompt else []
        self._first_output = len(self._tokens)
        self._slots: dict[int, int] = {}
        # A row per token with an edit: its id, its counts in the window and in the window's output, its bias.
        self._table = np.zeros((16, 4))
        for token, bias in sampling.logit_bias.items():
            self._row(token)[3] = bias
        for token, count in Counter(self._tokens).items():
            self._row(token)[1] = count
        for token in end_tokens if sampling.min_tokens else ():
            self._row(token)

    def key(self, position: int) -> int:
        """A position's random key: a hash of the seed, the sample and that position, and nothing else."""
        mixed = (self._key + position * 0xD1342543DE82EF95) & _MASK_64
        for _ in range(2):
            mixed = (mixed ^ mixed >> 32) * 0xD6E8FEB86659FD93 & _MASK_64
        return mixed ^ mixed >> 32

    def record(self, token: int) -> None:
        for each, change in self._count_changes([token]):
            self._row(each)[1:3] += change
        self._tokens.append(token)

    def edits(self, drafts: Sequence[int]) -> LogitPenalties | None:
        """For the draw that would follow if `drafts` were recorded."""
        changes = list(self._count_changes(drafts))
        for token, _ in changes:
            self._row(token)  # a row of zeros changes nothing
        if not self._slots:
            return None
        table = self._table[: len(self._slots)].copy()
        for token, change in changes:
            table[self._slots[token], 1:3] += change
        ids, seen, drawn, bias = table.T
        shifts = bias - self.sampling.presence_penalty * (drawn > 0) - self.sampling.frequency_penalty * drawn
        if len(self._tokens) - self._first_output + len(drafts) < self.sampling.min_tokens:
            ends = [self._slots[token] for token in self._end_tokens]
            shifts[ends] = np.minimum(shifts[ends], _HELD_BACK)
        return LogitPenalties(
            ids.astype(np.int64), np.where(seen, self.sampling.repetition_penalty, 1.0), shifts
        )

    def _count_changes(self, new: Sequence[int]) -> Iterator[tuple[int, tuple[int, int]]]:
        """What the two counts of a token gain, for each that `new` brings into the window or pushes out."""
        length = len(self._tokens)
        for position, token in enumerate(new if self._penalises else (), length):
            yield token, (1, 1)
            if (old := position - self._window) >= 0:
                leaving = self._tokens[old] if old < length else new[old - length]
                yield leaving, (-1, -(old >= self._first_output))

    def _row(self, token: int) -> NDArray[Any]:
        slot = self._slots.setdefault(token, len(self._slots))
        if slot == len(self._table):
            self._table = np.concatenate([self._table, np.zeros_like(self._table)])
        row: NDArray[Any] = self._table[slot]
        row[0] = token
        return row


class SampleRequest(NamedTuple):
    row: int
    """Its row in the step's logits."""
    sampler_state: SamplerState
    position: int
    """The position of the token to be sampled."""
    drafts: Sequence[int] = ()
    """Draft tokens before it, which the sampler's state has not recorded."""
    mask: NDArray[np.int32] | None = None
    """A bit for each token that a grammar allows."""
    reads_logits: bool = True
    """Whether the caller will look at the row, or only needs the token."""


def max_sample_requests(capacity: BatchCapacity) -> int:
    return min(capacity.tokens, capacity.sequences * (1 + MAX_DEPTH))


def _kernel_params(sampling: SamplingParams) -> tuple[float, float, float, float]:
    """As `SamplingMetadata.params`. The order of temperature and cuts matters only if there is a cut."""
    temperature, top_p, min_p = sampling.temperature, sampling.top_p, sampling.min_p
    if sampling.temperature_last and temperature > 0 and (top_p < 1 or min_p > 0):
        return 1.0, top_p, min_p, temperature
    return temperature, top_p, min_p, 1.0


class SamplingArrays:
    """A step's draws, as kernels read them."""

    def __init__(self, logit_rows: int, vocab_size: int, rows: int, banned: Sequence[int] = ()) -> None:
        """`rows` is the most draws that a step may have. No draw gives a `banned` id."""
        self._logit_rows = logit_rows
        self._banned = np.array(banned, np.int32)
        self._is_editable = np.ones(vocab_size + 1, np.bool_)  # the last entry stands for every greater id
        self._is_editable[[*banned, vocab_size]] = False
        specs = {
            "rows": ArraySpec(i64, (rows,)),
            "params": ArraySpec(f32, (rows, 4)),
            "top_k": ArraySpec(i64, (rows,)),
            "keys": ArraySpec(u64, (rows,)),
            "edit_spans": ArraySpec(i64, (rows, 2)),
            "masked": ArraySpec(i64, (rows,)),
            "masks": ArraySpec(u16, (rows, 2 * math.ceil(vocab_size / 32))),
        }
        edits = {
            "edit_ids": ArraySpec(i32, (rows * vocab_size,)),
            "edits": ArraySpec(f32, (rows * vocab_size, 2)),
        }
        self.arrays = kernels.SamplingMetadata(**allocate(specs), **allocate(edits))
        self._vocab_size = vocab_size
        self._count = np.zeros(1, np.int64)

    def fill(self, draws: Sequence[SampleRequest]) -> None:
        arrays, edit_count = self.arrays, 0
        for index, (row, sampler_state, position, drafts, mask, _) in enumerate(draws):
            sampling = sampler_state.sampling
            if not 0 <= row < self._logit_rows:
                raise AssertionError(f"there is no row {row} of logits")
            arrays.rows[index] = row
            arrays.params[index] = _kernel_params(sampling)
            arrays.top_k[index] = min(sampling.top_k or self._vocab_size, self._vocab_size)
            arrays.keys[index] = sampler_state.key(position)
            first_edit = edit_count
            if len(self._banned):
                edit_count = self._append_bans(edit_count)
            if (edits := sampler_state.edits(drafts)) is not None:
                edit_count = self._append_edits(edits, edit_count)
            arrays.edit_spans[index] = first_edit, edit_count
            arrays.masked[index] = mask is not None
            if mask is not None:
                arrays.masks[index] = mask.view(np.uint16)
        self._count[0] = len(draws)

    def used(self) -> list[NDArray[Any]]:
        """The part of each array that the draws have filled, and of the masks only those that apply."""
        arrays, count = self.arrays, self._count[0]
        edits = arrays.edit_spans[count - 1, 1] if count else 0
        used = kernels.SamplingMetadata(*(array[:count] for array in arrays))
        masks = used.masks[used.masked > 0]
        return list(used._replace(edit_ids=arrays.edit_ids[:edits], edits=arrays.edits[:edits], masks=masks))

    def restore(self, used: Sequence[NDArray[np.uint8]]) -> int:
        """From the bytes of another's `used`. Returns the number of draws."""
        *plain, masks = (
            data.view(array.dtype).reshape(-1, *array.shape[1:])
            for array, data in zip(self.arrays, used, strict=True)
        )
        for array, values in zip(self.arrays, plain, strict=False):
            array[: len(values)] = values
        self._count[0] = count = len(plain[0])
        self.arrays.masks[:count][self.arrays.masked[:count] > 0] = masks
        self._check(count)
        return count

    def _check(self, count: int) -> None:
        """The numbers that kernels index by, but for the ids of edits, which they check themselves."""
        arrays = self.arrays
        columns = (array[:count].tolist() for array in (arrays.rows, arrays.top_k, arrays.edit_spans))
        for row, top_k, (first_edit, end) in zip(*columns, strict=True):
            if not (
                0 <= row < self._logit_rows
                and 0 < top_k <= self._vocab_size
                and 0 <= first_edit <= end <= len(arrays.edits)
            ):
                raise AssertionError("a draw is out of range")

    def _append_bans(self, start: int) -> int:
        end = start + len(self._banned)
        self.arrays.edit_ids[start:end] = self._banned
        self.arrays.edits[start:end, 0], self.arrays.edits[start:end, 1] = 1, -math.inf
        return end

    def _append_edits(self, edits: LogitPenalties, start: int) -> int:
        # A draft model's vocabulary may be padded less than its target's.
        known = self._is_editable[np.minimum(edits.ids, self._vocab_size)]
        end = start + np.count_nonzero(known)
        self.arrays.edit_ids[start:end] = edits.ids[known]
        self.arrays.edits[start:end, 0], self.arrays.edits[start:end, 1] = (
            edits.penalties[known],
            edits.shifts[known],
        )
        return int(end)


class Sampler(SamplingArrays):
    """The last kernel of a step."""

    def __init__(
        self, logits: NDArray[Any], vocab_size: int, rows: int, team: Team, banned: Sequence[int] = ()
    ) -> None:
        super().__init__(len(logits), vocab_size, rows, banned)
        self._tokens = np.zeros(rows, np.int64)
        self._top = TopTokens(
            np.zeros((rows, TOP_TOKENS), np.int32), np.zeros((rows, TOP_TOKENS), np.float32)
        )
        workspace = ProcessedLogits(**allocate(processed_logits_layout(vocab_size, team.size)))
        self.call = kernels.sample.bind(
            team.isa,
            self._tokens,
            logits,
            self._count,
            self.arrays,
            self._top,
            workspace,
            vocab_size=vocab_size,
        )

    def tokens(self) -> list[int]:
        """After the step: a token for each draw, or `NO_TOKEN`."""
        tokens: list[int] = self._tokens[: self._count[0]].tolist()
        return tokens

    def top_tokens(self, draw: int) -> Distribution:
        """After the step: a draw's likeliest tokens at temperature 1, as if there were no others."""
        if self._tokens[draw] == kernels.NO_TOKEN:
            return {}
        ids, logits = self._top.ids[draw].tolist(), self._top.logits[draw].tolist()
        odds = [math.exp(logit - logits[0]) for logit in logits]
        total = sum(odds)
        return {token: each / total for token, each in zip(ids, odds, strict=True) if each}
