"""Repositories of the Hugging Face Hub.

Each is listed and read at one commit, and a read makes no call to the API.
"""

import re
import threading
import urllib.parse
from collections.abc import Mapping
from typing import Any, NamedTuple

from torchdata_ext.storage.remote.connections import HttpRequest
from torchdata_ext.storage.remote.services import ObjectInfo, Service

AT_COMMIT = " at commit "
"""A version is a file's hash, this, and a commit that has the file.

Only the hash tells contents apart.
"""

# The client's own parser calls the API, which allows a few requests a second for all workers
# together.
_PATH = re.compile(
    r"(?:(?P<kind>dataset|space|model|kernel)s/)?+(?P<repository>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/convert/[\w.-]+|refs/pr/[0-9]+|[^/]+))?(?:/(?P<inner>.*))?",
    re.DOTALL,
)


class _HubPath(NamedTuple):
    """The parts of an `hf://` URL."""

    kind: str
    repository: str
    revision: str | None
    inner: str

    @classmethod
    def of(cls, path: str) -> "_HubPath":
        match = _PATH.fullmatch(path)
        if match is None:
            raise FileNotFoundError(path)  # It is above any repository.
        revision = match["revision"] and urllib.parse.unquote(match["revision"])
        return cls(match["kind"] or "model", match["repository"], revision, match["inner"] or "")

    def at(self, commit: str) -> str:
        """Return the client's path for this place at a commit."""
        root = self.repository if self.kind == "model" else f"{self.kind}s/{self.repository}"
        return f"{root}@{commit}/{self.inner}".rstrip("/")


class Hub(Service):
    """This asks for a repository's commit once.

    A commit never changes, so the client's listings of it stay true.
    """

    lists_deep = lists_cheaply = True
    is_immutable = True

    def __init__(self, system: Any, url: str) -> None:
        super().__init__(system, url)
        self.is_thread_safe = True
        self._commits: dict[tuple[str, str, str | None], str] = {}
        # One listing answers for all the files of its folder, if the others wait.
        self._lock = threading.Lock()

    def _pinned(self, path: str) -> str:
        from huggingface_hub import HfApi

        place = _HubPath.of(path)
        key = place[:3]
        if key not in self._commits:
            api = HfApi(endpoint=self.system.endpoint, token=self.system.token)
            about = api.repo_info(
                place.repository, revision=place.revision, repo_type=place.kind, expand=["sha"]
            )
            self._commits[key] = str(about.sha)
        return place.at(self._commits[key])

    def version_in(self, details: Mapping[str, Any]) -> str:
        return f"{details['blob_id']}{AT_COMMIT}{_HubPath.of(details['name']).revision}"

    def info(self, path: str) -> ObjectInfo:
        with self._lock:
            return super().info(self._pinned(path))

    def children(self, path: str, prefix: str = "") -> dict[str, ObjectInfo]:
        with self._lock:
            return super().children(self._pinned(path))

    def files_below(self, path: str) -> dict[str, ObjectInfo]:
        with self._lock:
            return super().files_below(self._pinned(path))

    def request(self, name: str, path: str, version: str) -> HttpRequest:
        from huggingface_hub import hf_hub_url
        from huggingface_hub.utils import build_hf_headers

        place, commit = _HubPath.of(path), version.partition(AT_COMMIT)[2]
        endpoint = self.system.endpoint
        url = hf_hub_url(
            place.repository, place.inner, repo_type=place.kind, revision=commit, endpoint=endpoint
        )
        headers = build_hf_headers(token=self.system.token)
        return HttpRequest(name, url, headers, pin=("X-Repo-Commit", commit), resolves_by_head=True)

    def read(self, path: str, version: str, start: int, stop: int) -> bytes:
        pinned = _HubPath.of(path).at(version.partition(AT_COMMIT)[2])
        return self.system.cat_file(pinned, start=start, end=stop, cache_type="none")
