"""Who gets what, and the keywords that say so."""

from itertools import chain

import pytest

from corewise import LLM, CorewiseError
from corewise._engine.config import EngineConfig
from corewise._engine.parallel.launcher import LauncherInfo, launched, note_joining
from corewise._engine.rank_layout import check_layout
from corewise._kernels import Heads
from corewise._models.graph.sharding import apportion, split_heads, split_rows


@pytest.mark.parametrize(
    ("count", "shares", "lengths"),
    [
        (8, [1, 1], [4, 4]),
        (3, [1, 1], [2, 1]),
        (8, [3, 1], [6, 2]),
        (3, [100, 1, 1], [1, 1, 1]),
        (4, [1, 1, 100], [1, 1, 2]),
    ],
)
def test_stretches_follow_the_shares_and_none_is_empty(count, shares, lengths):
    stretches = apportion(count, shares)
    assert list(map(len, stretches)) == lengths
    assert list(chain(*stretches)) == list(range(count))


def test_nine_heads_over_two_ranks_keep_their_groups():
    assert split_heads(Heads(9, 3, 64), [1, 1]) == [(range(6), range(2)), (range(6, 9), range(2, 3))]


@pytest.mark.parametrize(("heads", "kv_heads"), [(9, 3), (14, 2), (71, 1), (32, 8), (12, 12)])
def test_every_query_head_has_one_rank_which_holds_its_keys(heads, kv_heads):
    group = heads // kv_heads
    for ranks in range(1, heads + 1):
        shares = split_heads(Heads(heads, kv_heads, 64), [1 + rank % 3 for rank in range(ranks)])
        assert len(shares) == ranks
        assert list(chain(*(share.queries for share in shares))) == list(range(heads))
        for queries, keys in shares:
            own_group = len(queries) // len(keys)
            assert [keys[index // own_group] for index in range(len(queries))] == [
                q // group for q in queries
            ]


def test_rows_go_in_panels_and_the_last_may_be_ragged():
    assert split_rows(50_257, [1, 1]) == [range(25_136), range(25_136, 50_257)]


def test_too_many_ranks_are_refused_with_the_limit():
    with pytest.raises(
        CorewiseError, match=r"between 5 ranks, since it has 4 attention heads. Use at most 4"
    ):
        split_heads(Heads(4, 2, 16), [1] * 5)
    with pytest.raises(CorewiseError, match="Use at most 2"):
        split_rows(32, [1] * 3)


@pytest.mark.parametrize(
    ("ranks", "nodes", "hosts", "shares"),
    [
        (3, None, [(None, 3)], [1, 1, 1]),
        (None, "a,b", [("a", 1), ("b", 1)], [1, 1]),
        (5, " a, 10.0.0.2 ", [("a", 3), ("10.0.0.2", 2)], [1] * 5),
        (4, ["a:1", "b"], [("a", 1), ("b", 3)], [1] * 4),
        (None, "a:2=3,b=0.5", [("a", 2), ("b", 1)], [1.5, 1.5, 0.5]),
    ],
)
def test_layouts(ranks, nodes, hosts, shares):
    layout = EngineConfig("m", ranks=ranks, nodes=nodes).layout
    assert [node[:2] for node in layout.nodes] == hosts
    assert layout.shares == shares


def test_one_rank_is_no_layout():
    assert check_layout(None, None) is check_layout(1, None) is None


@pytest.mark.parametrize(
    ("ranks", "nodes", "message"),
    [
        *((ranks, None, "ranks must be a whole number") for ranks in (0, True, "2", 1.5, 10**9)),
        *(
            (None, nodes, "nodes must be a list of HOST")
            for nodes in (
                "",
                "a,",
                "-oProxyCommand=x,b",
                "a;b,c",
                "a b",
                "a:0,b",
                "a=0,b=1",
                "a=nan",
                [],
                [1],
                2,
            )
        ),
        (None, "a,A", "names a host twice"),
        (None, "a", "from 2 to 1,024 ranks in all, not 1"),
        (None, "a:1000,b:1000", "not 2,000"),
        (None, "a=2,b", "only some hosts a weight"),
        (1, "a,b", "ranks is 1, but nodes holds at least 2"),
        (5, "a:2,b:2", "ranks is 5, but nodes holds 4"),
    ],
)
def test_bad_layouts(ranks, nodes, message):
    with pytest.raises(CorewiseError, match=message):
        EngineConfig("m", ranks=ranks, nodes=nodes)


def test_a_missing_extra_is_one_line(tiny_model, monkeypatch):
    monkeypatch.setattr("corewise._engine.parallel.mpi.find_spec", lambda _: None)
    with pytest.raises(CorewiseError, match=r"^Ranks (need MPI.*'\.\[mpi\]'|do not run on Windows)"):
        LLM(tiny_model, ranks=2)


def test_a_launcher_is_known_by_its_variables(monkeypatch):
    monkeypatch.setattr(
        "os.environ", {"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}
    )  # a batch script, not a step
    assert launched() == LauncherInfo(0, 1)
    monkeypatch.setattr("os.environ", {"SLURM_PROCID": "2", "SLURM_STEP_NUM_TASKS": "4"})
    assert launched() == LauncherInfo(2, 4)
    monkeypatch.setattr("corewise._engine.parallel.launcher._joined_size", None)
    note_joining(4)
    assert launched() == LauncherInfo(0, 1)
