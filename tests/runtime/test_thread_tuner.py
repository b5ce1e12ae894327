from types import SimpleNamespace

import pytest

from corewise._runtime.thread_tuner import ThreadTuner


def team(size, fast_cores=None, is_elastic=True):
    return SimpleNamespace(size=size, fast_cores=fast_cores or size, is_elastic=is_elastic)


def used(tuner, seconds, tokens=lambda step: 1):
    """The threads of each of 200 steps."""
    counts = []
    for step in range(200):
        counts.append(tuner.threads)
        tuner.observe(tuner.threads, tokens(step), seconds(tuner.threads, tokens(step)))
    return counts


@pytest.mark.parametrize(("work_s", "best"), [(1, 128), (2.5e-4, 16), (1e-6, 4)])
def test_decode_settles_on_the_fastest_count_and_tries_only_one_slower(work_s, best):
    counts = used(ThreadTuner.for_decode(team(128)), lambda threads, _: work_s / threads + 1e-6 * threads)
    assert set(counts[40:]) == {best}
    assert min(counts) == max(4, best // 2)


@pytest.mark.parametrize(("with_slow_cores_s", "best"), [(0.8, 10), (1.5, 6)])
def test_efficiency_cores_stay_only_if_they_help(with_slow_cores_s, best):
    tuner = ThreadTuner.for_prefill(team(10, 6))
    counts = used(
        tuner, lambda threads, n: n * (with_slow_cores_s if threads == 10 else 1), lambda i: 300 + i
    )
    assert (set(counts), counts[-1]) == ({6, 10}, best)


def test_steps_of_unlike_sizes_are_not_compared():
    counts = used(ThreadTuner.for_decode(team(8)), lambda *_: 1, lambda step: 1 if step < 5 else 8)
    assert (counts[5], counts[-1]) == (4, 8)


def test_a_stated_number_of_threads_and_a_small_team_are_left_alone():
    for each in (team(64, is_elastic=False), team(7)):
        assert set(used(ThreadTuner.for_decode(each), lambda threads, _: threads)) == {each.size}


def test_steps_on_a_busy_machine_say_nothing():
    tuner = ThreadTuner.for_decode(team(16))
    for _ in range(50):
        tuner.observe(15, 1, 1.0)
    assert tuner.threads == 16
