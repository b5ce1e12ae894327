"""Sampling from a vocabulary that is cut into stretches, each with its logits in another process.

The best k tokens of the vocabulary are among the best k of the stretches. So each stretch gives only those,
and the usual sampler draws the same token from a row in which every other logit is hopeless.
"""

from corewise._jit import LANES, Array, constant, f32, i32, i64, lanes, loop, reduce_max, scratch, var, when
from corewise._kernels.sample import STRIPES, Candidates, SamplingMetadata, edit, stripe_peaks
from corewise._runtime import ThreadContext, kernel, round_up

MAX_TOP_K = STRIPES

SPARE_ENTRIES = 2
"""Room in a shortlist for ties at the cut, which stay in."""

_NEARLY = 1 - 1e-5
"""Odds this close to the cut may round to a tie once they are held against another stretch's best."""

_HOPELESS = -1e30
"""Finite, also after any penalty."""

_UNUSED = -1
_NAN = float("nan")


@kernel
def shortlist(
    team: ThreadContext,
    out: Array,
    logits: Array,
    lists: Array,
    count: Array,
    draws: SamplingMetadata[Array],
    *,
    ids: range,
) -> None:
    """Fills `out[entry]`, an id and the bits of its unedited logit, for `lists[i]`: a draw and its entries.

    A list that cannot stand for its stretch holds a NaN, so that the draw gives `NO_TOKEN`.
    """
    row = scratch(f32, round_up(len(ids), STRIPES))
    field = Candidates(row.width)
    for index in team.parallel_for(count[0]):
        draw, first, end = (lists[index, i] for i in range(3))
        raw, entry = logits.at(draws.rows[draw]), var(first)
        sound = edit(row, raw, draws, draw, ids)
        stripes = stripe_peaks(row)
        with when(sound & (reduce_max(stripes) > float("-inf"))):
            field.admit(row, stripes, draws.shaping[draw, 0], draws.top_k[draw])
            for place in loop(field.size):
                with when(field.odds[place] >= field.least_odds * _NEARLY):
                    with when(entry < end):
                        id = field.ids[place]
                        out[entry, 0], out[entry, 1] = id + ids.start, raw[id.to(i64)].view(i32)
                    entry.set(entry + 1)
        for spare in loop(end, start=entry.get()):
            out[spare, 0] = _UNUSED
        with when(~sound | (entry > end)):
            out[first, 0], out[first, 1] = ids.start, constant(f32, _NAN).view(i32)


@kernel
def merge_shortlists(
    team: ThreadContext,
    out: Array,
    entries: Array,
    lists: Array,
    count: Array,
    rows: Array,
    *,
    vocab_size: int,
) -> None:
    """`out[rows[draw]]` from `entries[stretch, entry]`."""
    for index in team.parallel_for(count[0]):
        row, found = out.at(rows[lists[index, 0]]), var(0)
        for start in loop(vocab_size, step=LANES):
            row[lanes(start)] = _HOPELESS
        for stretch in loop(entries.length):
            for entry in loop(lists[index, 2], start=lists[index, 1]):
                id = entries[stretch, entry, 0].to(i64)
                with when((id >= 0) & (id < vocab_size)):
                    row[id] = entries[stretch, entry, 1].view(f32)
                    found.set(1)
        with when(found.equals(0)):
            row[0] = _NAN


@kernel
def concat_logits(
    team: ThreadContext,
    out: Array,
    parts: Array,
    rows: Array,
    count: Array,
    *,
    vocab_ranges: tuple[range, ...],
) -> None:
    """`out[rows[i]]` is `parts[stretch, i]` of each stretch in turn. Each begins at a whole vector."""
    for index in team.parallel_for(count[0]):
        for stretch, ids in enumerate(vocab_ranges):
            for start in loop(len(ids), step=LANES):
                out[rows[index], lanes(ids.start + start)] = parts[stretch, index, lanes(start)]
