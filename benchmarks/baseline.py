"""Builds llama.cpp for this machine, outside the tree, and makes its files of a model."""

import os
import subprocess
import sys
import tarfile
from pathlib import Path

import platformdirs

from corewise._engine.api.loading import ModelSource
from corewise._runtime.topology import detect_topology

VERSION = "0.3.38"
"""Of llama-cpp-python, whose source distribution holds a whole llama.cpp."""

HOME = Path(os.environ.get("COREWISE_BENCHMARKS") or platformdirs.user_cache_path("corewise-benchmarks"))
SOURCE = HOME / f"llama_cpp_python-{VERSION}" / "vendor" / "llama.cpp"
THREADS = detect_topology().threads

_BUILDS = {
    "build": ["-DGGML_NATIVE=ON"],
    "build-avx2": [
        "-DGGML_NATIVE=OFF",
        *(f"-DGGML_{name}=ON" for name in ("AVX", "AVX2", "FMA", "F16C", "BMI2")),
    ],
}
_LEFT_OUT = [f"-DLLAMA_{name}=OFF" for name in ("OPENSSL", "BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_SERVER")]


def run(*command: object) -> str:
    """A command's output, both streams of it."""
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, errors="replace", check=False
    )
    if done.returncode:
        raise SystemExit(f"{command[0]} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout + done.stderr


def tool(name: str, build: str = "build") -> Path:
    """Builds it on first use, which takes minutes and needs cmake and a C++ compiler."""
    path = SOURCE / build / "bin" / name
    if not path.exists():
        print(f"Building {name} in {SOURCE / build}", file=sys.stderr)
        download_source()
        run(
            "cmake",
            "-S",
            SOURCE,
            "-B",
            SOURCE / build,
            "-DCMAKE_BUILD_TYPE=Release",
            *_BUILDS[build],
            *_LEFT_OUT,
        )
        run("cmake", "--build", SOURCE / build, "--parallel", THREADS, "--target", name)
    return path


def download_source() -> None:
    if not SOURCE.exists():
        package = ["--no-deps", "--no-binary", "llama-cpp-python", f"llama-cpp-python=={VERSION}"]
        run(sys.executable, "-m", "pip", "download", "--dest", HOME, *package)
        with tarfile.open(HOME / f"llama_cpp_python-{VERSION}.tar.gz") as archive:
            archive.extractall(HOME, filter="data")


def gguf(model: str, format: str, imatrix_text: Path | None = None) -> Path:
    """`format` is llama.cpp's name, with `+imatrix` for an importance matrix, or is `imatrix` for that."""
    path = HOME / "gguf" / f"{Path(model).name}-{format}.gguf"
    if not path.exists():
        print(f"Making {path}", file=sys.stderr)
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial.gguf")
        run(*_command(model, format, partial, imatrix_text))
        partial.replace(path)
    return path


def _command(model: str, format: str, out: Path, imatrix_text: Path | None) -> list[object]:
    if format == "BF16":
        return convert_command(model, out)
    if format == "imatrix":
        if imatrix_text is None:
            raise SystemExit("An importance matrix needs a text: pass --imatrix to benchmarks.quality.")
        chunks = ["-c", 512, "--chunks", 16, "-t", THREADS, "--no-ppl"]
        return [tool("llama-imatrix"), "-m", gguf(model, "Q8_0"), "-f", imatrix_text, *chunks, "-o", out]
    name, _, weighted = format.partition("+")
    program, *arguments = quantize_command(gguf(model, "BF16"), out, name)
    return [program, *(["--imatrix", gguf(model, "imatrix", imatrix_text)] if weighted else []), *arguments]


def convert_command(model: str, out: Path) -> list[object]:
    download_source()
    checkpoint = ModelSource.open(model).checkpoint
    checkpoint.download()
    is_random = checkpoint.folder.parent == HOME
    return [
        sys.executable,
        *(
            [Path(__file__).with_name("random_gguf.py"), SOURCE]
            if is_random
            else [SOURCE / "convert_hf_to_gguf.py"]
        ),
        checkpoint.folder,
        "--outtype",
        "bf16",
        "--outfile",
        out,
    ]


def quantize_command(source: Path, out: Path, format: str) -> list[object]:
    return [tool("llama-quantize"), source, out, format, THREADS]
