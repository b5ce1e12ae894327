"""Links to the hub as model names: a repository's page, a folder or file in it, or Ollama's `host/repo:TAG`.

A link only selects a repository, a revision and a path. Every request goes to the configured endpoint.
"""

import re
from typing import NamedTuple
from urllib.parse import parse_qs, unquote

from corewise._checkpoints.hub import is_commit, is_repo_id
from corewise._checks import quote
from corewise._errors import CorewiseError

_HUB_HOSTS = ("huggingface.co", "www.huggingface.co", "hf.co", "www.hf.co")
_URL = re.compile(
    r"(?P<scheme>[a-z][a-z0-9+.-]*://)?(?P<host>[^/?#]*)(?P<path>[^?#]*)(?:\?(?P<query>[^#]*))?.*",
    re.IGNORECASE | re.DOTALL,
)
_FILE_ROUTES = ("blob", "resolve", "raw")
_NOT_MODELS = ("datasets", "spaces", "collections", "papers", "docs", "blog", "api")


class HubLink(NamedTuple):
    repo_id: str
    revision: str | None = None
    folder: str = ""
    file: str | None = None
    """Its path from the repository's root."""
    choice: str | None = None
    """The tag or file name after a colon."""

    @property
    def page(self) -> str:
        """A short name of the folder, to which a tag can be added."""
        if self.revision is None:
            return self.repo_id
        return f"hf.co/{self.repo_id}/tree/{self.revision.replace('/', '%2F')}/{self.folder}".rstrip("/")

    def revision_with(self, given: str | None) -> str | None:
        """A commit may pin the link's branch, as it does when other ranks open the model."""
        if given is None or self.revision in (None, given) or is_commit(given):
            return self.revision if given is None else given
        raise CorewiseError(
            f"The link names the revision {self.revision!r} of {self.repo_id}, not {given!r}. "
            "Leave out the revision."
        )


def parse_link(name: str) -> HubLink | None:
    """None for a path or a bare hub id. A URL of any other site is an error."""
    url = _URL.fullmatch(name.strip())
    assert url is not None
    credentials, _, host = url["host"].rpartition("@")
    path = _path_on_hub(host.lower(), url["path"])
    if path is None and not url["scheme"]:
        return None
    # These errors do not repeat the URL, which may hold a secret.
    if path is None or (url["scheme"] or "https://").lower() not in ("http://", "https://"):
        raise CorewiseError(
            f"The model's URL is on {quote((url['scheme'] or '') + host)}, which is not the hub. Download "
            "the model and name its path. If that is a mirror of the hub, set HF_ENDPOINT to it."
        )
    query = parse_qs(url["query"] or "")
    if credentials or "token" in query:
        raise CorewiseError("The model's URL holds credentials. Remove them, and set HF_TOKEN instead.")
    path, has_choice, choice = path.rstrip("/").partition(":")
    link = _route([unquote(segment) for segment in path.split("/") if segment])
    if link is None or (link.file and has_choice):
        raise CorewiseError(f"{quote(host + url['path'])} is not a model's page, folder or file on the hub.")
    if has_choice:
        return link._replace(choice=unquote(choice))
    if not link.file and (viewed := query.get("show_file_info")):  # a GGUF that is open in the hub's viewer
        return link._replace(folder="", choice=viewed[0])
    return link


def _path_on_hub(host: str, path: str) -> str | None:
    """What follows the hub's own domain or the configured endpoint, which may have a path of its own."""
    if host.removesuffix(":443") in _HUB_HOSTS:
        return path
    if not re.search("[.:]|^localhost$", host):  # most names: an owner, or a folder
        return None
    from huggingface_hub import constants

    endpoint_host, _, prefix = constants.ENDPOINT.partition("://")[2].partition("/")
    prefix = f"/{prefix.strip('/')}".rstrip("/")
    is_endpoint = host == endpoint_host.rpartition("@")[2].lower() and path.startswith(f"{prefix}/")
    return path.removeprefix(prefix) if is_endpoint else None


def _route(segments: list[str]) -> HubLink | None:
    """`owner/name`, then maybe `tree/REVISION/FOLDER` or `blob/REVISION/FILE`. Old models have no owner."""
    routes = ("tree", *_FILE_ROUTES)
    has_no_owner = len(segments) > 2 and segments[1] in routes and segments[2] not in routes
    repo, rest = (segments[:1], segments[1:]) if has_no_owner else (segments[:2], segments[2:])
    repo_id = "/".join(repo).removesuffix(".git")
    if not is_repo_id(repo_id) or segments[0] in _NOT_MODELS:
        return None
    match rest:
        case []:
            return HubLink(repo_id)
        case [route, "refs", "pr" | "convert" as kind, name, *inside]:
            revision = f"refs/{kind}/{name}"
        case [route, revision, *inside]:
            pass
        case _:
            return None
    path = "/".join(inside)
    if inside and ({"", ".", ".."} & set(path.split("/")) or re.search(r"[\\\0]", path)):
        return None
    if route == "tree":
        return HubLink(repo_id, revision, folder=path)
    return HubLink(repo_id, revision, file=path) if route in _FILE_ROUTES and path else None
