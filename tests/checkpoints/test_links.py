"""Links are only parsed here. test_hub.py follows them."""

import random
from contextlib import suppress

import pytest
from huggingface_hub import constants

from corewise import CorewiseError
from corewise._checkpoints.links import HubLink, parse_link


@pytest.fixture(autouse=True)
def mirror(monkeypatch):
    monkeypatch.setattr(constants, "ENDPOINT", "https://mirror.example/hub")


@pytest.mark.parametrize(
    ("name", "link"),
    [
        ("https://huggingface.co/a/b", HubLink("a/b")),
        (" HTTP://WWW.HuggingFace.co/a/b/?library=x#usage\n", HubLink("a/b")),
        ("huggingface.co/a/b.git", HubLink("a/b")),
        ("https://mirror.example/hub/a/b", HubLink("a/b")),
        ("hf.co/a/b:UD-Q4_K_XL", HubLink("a/b", choice="UD-Q4_K_XL")),
        ("hf.co/a/b:Q8_0/m.gguf", HubLink("a/b", choice="Q8_0/m.gguf")),
        ("hf.co/a/b/tree/v1.0/x/y%20z/", HubLink("a/b", "v1.0", folder="x/y z")),
        ("hf.co/a/tree/tree/main", HubLink("a/tree", "main")),
        ("hf.co/gpt2/tree/main", HubLink("gpt2", "main")),
        ("hf.co/a/b/blob/refs%2Fpr%2F7/m+n.gguf", HubLink("a/b", "refs/pr/7", file="m+n.gguf")),
        ("hf.co/a/b/resolve/refs/pr/7/x/m.gguf?download=true", HubLink("a/b", "refs/pr/7", file="x/m.gguf")),
        *((name, None) for name in ("a/b", "a/b:Q4_0", "./hf.co/a/b", "/hf.co/a/b", "v1.0/a/b", "m.gguf")),
    ],
)
def test_links(name, link):
    assert parse_link(name) == link


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("https://other.example/a/b?token=secret", '"https://other.example", which is not the hub'),
        ("https://hf.co.other.example/a/b", "not the hub"),
        ("https://hf.co:secret@other.example/a/b", "not the hub"),
        ("https://mirror.example/hubs/a/b", "not the hub"),
        ("ftp://hf.co/a/b", "not the hub"),
        ("https://me:secret@hf.co/a/b", "holds credentials"),
        ("https://hf.co/a/b?token=secret", "holds credentials"),
        *(
            (f"https://hf.co{path}", "not a model's page")
            for path in (
                *("", "/datasets/a/b", "/a/b/discussions/1", "/a/b/blob/main", "/a/b/blob/main/m.gguf:Q4_0"),
                *("/a/b/tree/main/../c", "/a/b/blob/main/%2e%2e%2fm.gguf", "/a/b/tree/main/%2Fetc", "/a/%00"),
            )
        ),
    ],
)
def test_refusals(name, message):
    with pytest.raises(CorewiseError, match=message) as caught:
        parse_link(name)
    assert "secret" not in str(caught.value)


def test_no_link_leads_out_of_its_repository():
    draw = random.Random(0)
    parts = [
        "/",
        "/",
        "..",
        "%2e",
        "%2F",
        "%00",
        "\\",
        ":",
        "?",
        "#",
        "@",
        "[",
        "%",
        "x",
        "refs/pr/",
        "\udcff",
    ]
    links = []
    for _ in range(3000):
        with suppress(CorewiseError):
            links.append(
                parse_link(f"hf.co/a/b/{draw.choice(['tree', 'blob'])}/" + "".join(draw.choices(parts, k=6)))
            )
    paths = [path for link in links if (path := link.file or link.folder)]
    assert len(paths) > 100
    assert not any({"", ".", ".."} & set(path.split("/")) for path in paths)
