"""Requests to the Hugging Face hub, through huggingface-hub, and what their failures mean to a user.

The library writes the cache and backs off. It is imported on first use, as that takes a fifth of a second.
"""

import errno
import glob
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote

WAITS_S = (0.5, 1.0, 2.0)
"""Between the attempts at one request."""
_TRANSIENT = (404, 408, 429, *range(500, 600))
"""Mirrors and proxies answer 404 for what they have yet to fetch."""
_BACKOFF: dict[str, Any] = {
    "max_retries": len(WAITS_S),
    "base_wait_time": WAITS_S[0],
    "retry_on_status_codes": _TRANSIENT,
}

_Result = TypeVar("_Result")


class Published(NamedTuple):
    """A file of a commit."""

    size: int
    """0 where a mirror does not give it."""
    blob: str
    """Its name under blobs/ in the cache, which commits share."""


class ByteRange(NamedTuple):
    data: bytes
    file_size: int


def list_files(repo_id: str, revision: str, *, reconnects: bool) -> tuple[str, dict[str, Published]]:
    """The revision's commit, and its files. `HfApi.model_info` asks the same, but never retries."""
    from huggingface_hub import ModelInfo, constants, hf_raise_for_status
    from huggingface_hub.utils import build_hf_headers, http_backoff  # type: ignore[attr-defined]

    response = http_backoff(
        "GET",
        f"{constants.ENDPOINT}/api/models/{repo_id}/revision/{quote(revision, safe='')}",
        params={"blobs": True},
        headers=build_hf_headers(),
        timeout=constants.HF_HUB_ETAG_TIMEOUT,
        **(_BACKOFF if reconnects else _BACKOFF | {"retry_on_exceptions": ()}),
    )
    hf_raise_for_status(response)
    info = ModelInfo(**response.json())  # type: ignore[no-untyped-call]
    if not info.sha or info.siblings is None:
        raise ValueError("the reply names no commit or no files")
    return info.sha, {
        file.rfilename: Published(file.size or 0, file.lfs.sha256 if file.lfs else file.blob_id or "")
        for file in info.siblings
    }


def download(repo_id: str, name: str, revision: str, cache: Path) -> None:
    """The library retries most failures, but no 404, and no 5xx once it has asked for the file's bytes."""
    from huggingface_hub import hf_hub_download

    for wait_s in (*WAITS_S, None):
        try:
            hf_hub_download(repo_id, name, revision=revision, cache_dir=cache)
            return
        except Exception as error:
            if wait_s is None or _status(_cause(error)) not in _TRANSIENT:
                raise
            time.sleep(wait_s)


def read_range(repo_id: str, name: str, commit: str, start: int, stop: int) -> ByteRange | None:
    """None if the hub does not serve the range. A download then works, or reports why not."""
    from huggingface_hub import constants, hf_hub_url
    from huggingface_hub.utils import build_hf_headers, http_stream_backoff  # type: ignore[attr-defined]

    url = hf_hub_url(repo_id, name, revision=commit)
    headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
    with (
        suppress(Exception),
        http_stream_backoff(
            "GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT, **_BACKOFF
        ) as response,
    ):
        if response.status_code == 206 and len(data := response.read()) == stop - start:
            return ByteRange(data, int(response.headers["Content-Range"].rpartition("/")[2]))
    return None


def cache_listing(repo_id: str, cached_name: str, commit: str, cache: Path) -> None:
    """Only `snapshot_download` stores a commit's listing, so it is asked for a file that is cached."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class Hidden(tqdm):
        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            super().__init__(*arguments, **keywords | {"disable": True})  # type: ignore[no-untyped-call]

    pattern = glob.escape(cached_name)
    snapshot_download(repo_id, revision=commit, cache_dir=cache, allow_patterns=pattern, tqdm_class=Hidden)


def within(deadline_s: float, request: Callable[[], _Result]) -> _Result:
    """Abandons the request at the deadline. HTTP timeouts cover neither name lookup nor waits to retry."""
    outcome: Future[_Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(request())
        except Exception as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name="corewise-hub", daemon=True)
    thread.start()
    thread.join(deadline_s)
    if not outcome.done():
        raise TimeoutError(f"no answer in {deadline_s:g} s")
    return outcome.result()


def summary(error: Exception) -> str:
    error = _cause(error)
    if status := _status(error):
        return f"HTTP {status}"
    return next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")


def explain(error: Exception, repo_id: str, revision: str, cache: Path, *, is_partly_cached: bool) -> str:
    """`revision` is as the user named it."""
    from huggingface_hub import constants, errors

    error, hub = _cause(error), constants.ENDPOINT
    detail, code = summary(error), getattr(error, "errno", None)
    if code in (errno.ENOSPC, errno.EDQUOT) or "No space left" in str(error):
        return f"The disk of {cache} filled up with {repo_id}. Make room, or set HF_HOME elsewhere."
    if code in (errno.EACCES, errno.EROFS, errno.ENOTDIR):
        return f"Cannot save {repo_id} in {cache} ({detail}). Set HF_HOME to a writable folder."
    if isinstance(error, errors.GatedRepoError):
        page = f"{hub}/{repo_id}"
        return f"{repo_id} is gated. Ask for access at {page}, then run `hf auth login` or set HF_TOKEN."
    if isinstance(error, errors.RevisionNotFoundError) and is_partly_cached:
        return f"The cached commit of {repo_id} has left the hub. To update it, name a revision such as main."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repo_id} has no revision {revision!r}. Name one of its branches, tags or commits."
    # The hub does not tell a private model from a missing one. A 404 that does not name either is a proxy's.
    if isinstance(error, errors.RepositoryNotFoundError) or _status(error) in (401, 403):
        at = "" if revision == "main" else f" at revision {revision!r}"
        return (
            f"{repo_id} is neither a folder here nor a model that the hub offers{at} ({detail}). "
            "Check the name; for a private model, run `hf auth login` or set a valid HF_TOKEN."
        )
    state = "is only partly in the cache" if is_partly_cached else "is not in the cache"
    if isinstance(error, errors.OfflineModeIsEnabled):
        cause = "HF_HUB_OFFLINE is set. Unset it"
    elif _status(error) in _TRANSIENT:
        cause = f"{hub} keeps answering {detail}. Try again later"
    else:
        cause = f"fetching it from {hub} failed ({detail}). Check the network and try again"
    return f"{repo_id} {state}, and {cause}, or name a local folder."


def _cause(error: Exception) -> Exception:
    """The library reports most failures to reach a file as its absence from the cache."""
    from huggingface_hub import errors

    is_wrapper = isinstance(error, errors.LocalEntryNotFoundError)
    return error.__cause__ if is_wrapper and isinstance(error.__cause__, Exception) else error


def _status(error: Exception) -> int | None:
    from huggingface_hub import errors

    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
