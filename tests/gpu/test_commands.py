import json

from corewise._cli import main
from corewise._measure import selftest


def output(capsys, *arguments):
    assert main([*map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_doctor_lists_the_adapters_and_tests_one(gpu, capsys, monkeypatch):
    for name in ("test_fp32", "test_int4"):
        monkeypatch.setattr(selftest._TestModel, name, lambda self: [])
    facts = output(capsys, "doctor")
    assert [each["name"] for each in facts["gpus"] if each["chosen"]] == [gpu.adapter.name]
    (check,) = facts["self_test"]
    assert (check["passed"], "; 0 of " in check["detail"]) == (True, True)


def test_bench_sweeps_the_layers(tiny_model, capsys):
    results = output(capsys, "bench", tiny_model, "--gpu-layers", "0,2", "--mix", "8/2", "--repeats", 1)[
        "results"
    ]
    assert [(each["settings"]["gpu_layers"], bool(each["timing"])) for each in results] == [
        (0, True),
        (2, True),
    ]
