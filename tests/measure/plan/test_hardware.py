import json

import pytest

from corewise import CorewiseError
from corewise._measure.plan import host
from corewise._measure.plan.hardware import LinkSpec, MemorySpec, hardware_presets, open_hardware

BOX = """\
isa = "amx"
cores = 32
clock = "2 GHz"
sockets = 2
socket_link = { bandwidth = "400 Gbit/s", latency = "2 us" }

[[memory]]
name = "DDR"
size = "256 GiB"
nominal_bandwidth = "300 GB/s"

[[memory]]
name = "HBM"
size = "64GB"
bandwidth = "0.6 TB/s"
"""


@pytest.fixture
def read(tmp_path):
    def opened(text, encoding="utf-8"):
        (tmp_path / "box.toml").write_bytes(text.encode(encoding))
        return open_hardware(str(tmp_path / "box.toml"))

    return opened


def test_a_file_is_read_in_its_units_and_any_spelling(read):
    box = read(BOX)
    assert (box.name, box.int8, box.socket_link) == ("box", 32 * 2e9 * 2048, LinkSpec(50e9, 2e-6))
    assert box.memory == (MemorySpec("HBM", 64e9, 600e9), MemorySpec("DDR", 256 * 2**30, 228e9))
    for encoding in ("utf-8-sig", "utf-16"):
        assert read(BOX.replace("\n", "\r\n\r\n"), encoding) == box


def test_a_base_supplies_what_a_file_leaves_out(read):
    box, preset = read('base = "graviton4"\ncores = 48\nprice = 2'), open_hardware("Graviton4")
    assert (box.name, box.price, box.int8, box.memory) == ("box", 2, preset.int8 / 2, preset.memory)


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("cores", "core", "unknown key 'core'. Did you mean cores"),
        ('size = "64GB"', 'sise = "64GB"', "memory 2 has the unknown key 'sise'"),
        ("300 GB/s", "300 Gb/s", "memory 1: nominal_bandwidth has the unit 'Gb/s'"),
        ('"2 GHz"', "2.0", "clock must be a number above zero and a unit"),
        ("64GB", "64", "size must be a number above zero and a unit"),
        ("0.6 TB", "0 TB", "bandwidth must be a number above zero"),
        ("cores = 32", "cores = true", "cores must be a whole number"),
        ("cores = 32", "cores = 32\nprice = nan", "price must be a number"),
        ("cores = 32", 'cores = 32\nint8 = "9 TOPS"', "either clock or int8"),
        ("cores = 32", 'cores = 32\nname = "\\u001b[2J"', "no control characters"),
        ("cores = 32", "cores = 32\ngpu = 1", "gpu must be a table"),
        ("cores = 32", 'cores = 32\nbase = "z80"', "base must be one of"),
        ("sockets = 2", "hosts = 2", "host_link is missing"),
        ('"amx"', '"sse"', "isa must be one of"),
        ("size =", "cache = true\nsize =", "no tier that is not a cache"),
        ("cores = 32", "cores 32", "not valid TOML .*line 2"),
    ],
)
def test_a_mistake_is_named(read, right, wrong, message):
    with pytest.raises(CorewiseError, match=rf"box\.toml.*{message}"):
        read(BOX.replace(right, wrong))


@pytest.mark.parametrize("name", hardware_presets())
def test_every_preset_has_a_source(name):
    assert open_hardware(name).source


def test_a_cache_is_told_from_noise():
    assert host.summarize(1, {4: 90, 8: 80, 16: 40, 32: 22, 64: 20, 128: 21}) == (1, 20.5, 16, 40)
    assert host.summarize(1, {4: 21, 8: 40, 16: 19, 32: 20}) == (1, 20.5, 0, 0)


def test_idle_cpus_that_may_not_be_used_do_not_hide_busy_ones(monkeypatch):
    monkeypatch.setattr("psutil.cpu_percent", lambda *_, **__: [100, 50, 0, 0])
    assert host._idle_cpus(frozenset({0, 1})) == 0.5
    assert host._idle_cpus(frozenset(range(8, 12))) == 2.5


def test_measure_host_is_measured_once_unless_asked_or_busy(cache_folder, monkeypatch, caplog):
    monkeypatch.setattr(host, "_LEAST_S", 0)
    measure, results = host._measure, []
    monkeypatch.setattr(
        host, "_measure", lambda team, _: results.append(measure(team, 8 << 20)) or results[-1]
    )
    monkeypatch.setattr(host, "_idle_cpus", lambda _: 0)
    host.measure_host(1)
    assert "busy" in caplog.text

    monkeypatch.setattr(host, "_idle_cpus", lambda _: 1)
    assert host.measure_host(1).int8 == host.measure_host(1).int8 == results[1].int8 > 0
    assert host.measure_host(1, remeasure=True).int8 == host.measure_host(1).int8 == results[2].int8

    kept = json.loads((cache_folder / "ceilings.json").read_text())
    damaged = {key: value if key == "version" else {"ceilings": [0, 0, 0, 0]} for key, value in kept.items()}
    (cache_folder / "ceilings.json").write_text(json.dumps(damaged))
    assert host.measure_host(1).int8 == results[3].int8
