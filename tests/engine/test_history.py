import pytest

from corewise._engine import history
from corewise._engine.history import History, HistoryDrafter


def drafts_of(drafter, tokens, depth):
    drafts = []
    while len(drafts) < depth and (guess := drafter.guess(tokens, drafts)):
        drafts.append(guess.token)
    return drafts


@pytest.mark.parametrize(
    ("tokens", "drafts"),
    [
        ([1, 2, 3], []),
        ([1], []),
        ([1, 2, 3, 4, 5, 6, 1], [2, 3, 4, 5]),
        ([1, 2, 7, 8, 9, 2, 5, 1, 2], [7, 8, 9, 2]),  # the longer match beats the later one
        ([1, 5, 0, 1, 6, 3, 4, 4, 1], [6, 3, 4, 4]),  # of equal ones, the later
        ([3, 1, 2, 1, 2], [1, 2, 1, 2]),  # a loop goes on
        ([0xD800, 1_000_000, 0xD800], [1_000_000, 0xD800] * 2),
    ],
)
def test_the_longest_match_is_continued(tokens, drafts):
    drafter = HistoryDrafter(History())
    drafts_of(drafter, tokens[: len(tokens) // 2 + 1], 4)
    assert drafts_of(drafter, tokens, 4) == drafts


def test_a_long_match_is_followed_from_step_to_step_until_it_breaks():
    drafter, text = HistoryDrafter(History()), list(range(200))
    for length in range(10, 190, 7):
        assert drafts_of(drafter, text + text[:length], 3) == text[length : length + 3]
    assert drafts_of(drafter, [*text, *text[:190], 50], 3) == [51, 52, 53]


def test_an_earlier_request_s_text_is_matched_if_it_matches_more():
    shared = History()
    shared.add_text([1, 2, 3, 4, 5])
    assert drafts_of(HistoryDrafter(shared), [2, 9, 1, 2], 3) == [3, 4, 5]
    assert drafts_of(HistoryDrafter(shared), [2, 9, 2], 1) == [9]


def test_the_model_s_likeliest_token_beats_the_one_that_was_drawn():
    drafter = HistoryDrafter(History())
    drafter.history.record([1, 2], {7: 0.8, 8: 0.2})
    drafter.history.record([2, 7], {9: 1.0})
    assert drafts_of(drafter, [1, 2, 8, 3, 2], 2) == [7, 9]


def test_a_refused_row_s_prediction_serves_only_the_next_position():
    drafter = HistoryDrafter(History())
    drafter.lookahead = {4: 0.3, 5: 0.7}
    assert drafts_of(drafter, [1, 2], 3) == [5]


def test_a_history_is_bounded_and_keeps_the_latest(monkeypatch):
    monkeypatch.setattr(history, "_MOST_CONTEXTS", 10)
    monkeypatch.setattr(history, "_MOST_ARCHIVED_TOKENS", 20)
    shared = History()
    for token in range(100):
        shared.record([token, 0], {token: 0.5, 100 + token: 0.5})
        shared.add_text([token] * 3)
    assert (len(shared.successors), len(shared.archive), shared.archive[-1]) == (10, 20, chr(99))
    assert len(shared.successors[0,].mean) == 8
    assert shared.successors[99, 0].mean == {99: 0.5, 199: 0.5}
