"""A dataset's way to remote objects: its options, its URLs' secrets, and each read's route."""

import hashlib
import os
import time
from collections.abc import Container, Mapping
from typing import Any

from torchdata_ext.core.errors import DataError
from torchdata_ext.core.once import Once
from torchdata_ext.core.warning import warn
from torchdata_ext.storage.remote import connections, http, pages, retrying, urls
from torchdata_ext.storage.remote.connections import HttpRequest
from torchdata_ext.storage.remote.hub import AT_COMMIT
from torchdata_ext.storage.remote.mirror import DataCache
from torchdata_ext.storage.remote.services import ObjectInfo
from torchdata_ext.storage.remote.systems import FileSystems, service_of

_MOST_REQUESTS = 100_000
_DIGEST_FORMAT = 2


class Access:
    """An access holds all that is secret. The rest of the library knows only an object's name."""

    def __init__(
        self, options: Mapping[str, Any] | None = None, cache: DataCache | None = None
    ) -> None:
        self.cache, self._options = cache, dict(options or {})
        self._systems = FileSystems(self._options)
        self._logins: dict[str, str] = {}
        self._with_queries: dict[str, str] = {}
        """The URLs that have a query, spelt as given, since a signature may cover the spelling."""
        self._requests: dict[tuple[str, str], tuple[float, HttpRequest | None]] = {}
        self._indirect: set[str] = set()
        """The buckets that only their own client can read."""
        self._warned = Once()
        self._salt = os.urandom(8).hex()
        self.secrets_taken = 0
        """How many URLs have given up a login or a query, which a stored index can't restore."""

    def __repr__(self) -> str:
        return "Access()"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_requests": {}}

    def name_of(self, url: str, taken: Container[str] = ()) -> str:
        """Return a URL's name, and keep its login and query for reading it.

        Args:
            taken: The names that are in use, even without a query.
        """
        return "::".join(self._name_of_link(link, taken) for link in urls.links(url))

    def _name_of_link(self, url: str, taken: Container[str]) -> str:
        urls.check_secrets(url)
        bare, login, query = urls.parted(url)
        name = urls.unquoted(bare) if urls.is_http(bare) else bare
        if login:
            self._logins[urls.origin(name)] = login
        if query:
            # The same path with another query, or with none, may be another object.
            digest = urls.query_digest(query)
            is_in_use = name in self._with_queries or name in taken
            if is_in_use and urls.query_digest(self._with_queries.get(name, "")) != digest:
                name += f"#{digest}"
            self._with_queries[name] = bare + query
        self.secrets_taken += bool(login or query)
        return name

    def _http_url(self, name: str) -> str:
        return self._with_queries.get(name) or urls.quoted(name)

    def _url(self, name: str) -> str:
        """Return the URL for fsspec, with all of its secrets."""
        links = []
        for link in urls.links(name):
            url = self._http_url(link) if urls.is_http(link) else link
            if "://" in link:
                url = url.replace("://", f"://{self._logins.get(urls.origin(link), '')}", 1)
            links.append(url)
        return "::".join(links)

    def _http_request(self, name: str) -> HttpRequest | None:
        """Return the request for an HTTP URL, or None if it or its options need fsspec."""
        if not urls.is_http(name) or self._options.keys() - {"headers"}:
            return None
        headers = self._options.get("headers", {})
        login = self._logins.get(urls.origin(name))
        if login:
            headers = {"Authorization": connections.basic_login(login.removesuffix("@")), **headers}
        return HttpRequest(name, self._http_url(name), headers)

    def digest(self, name: str, size: int, version: str) -> bytes:
        """Return a digest of an object and its version, however its URL was signed."""
        options = {**self._options.get("client_kwargs", {}), **self._options}
        # Nothing tells whether an object without a version is the one that an earlier dataset
        # stored or cached.
        content = version.partition(AT_COMMIT)[0] or self._salt
        query = urls.query_digest(self._with_queries.get(urls.links(name)[-1], ""))
        described = _DIGEST_FORMAT, name, size, content, query, options.get("endpoint_url")
        return hashlib.sha256(ascii(described).encode()).digest()[:16]

    def info(self, name: str) -> ObjectInfo:
        """Describe a file or a folder, or raise `FileNotFoundError`."""
        request = self._http_request(name)
        if request is None:
            return self._systems.info(name, self._url(name))
        return ObjectInfo(False, *http.describe(request))

    def children(self, folder: str, prefix: str = "") -> dict[str, ObjectInfo]:
        """Return what a folder holds, by name.

        Names that don't begin with `prefix` may be left out.
        """
        if not urls.is_http(folder):
            return self._systems.call(
                folder, self._url(folder), lambda service, path: service.children(path, prefix)
            )
        folder = folder.rstrip("/") + "/"
        request = self._http_request(folder)
        if request is not None:
            return pages.children(request)
        links = self._systems.call(
            folder, self._url(folder), lambda service, url: service.system.ls(url, detail=False)
        )
        return pages.children_among(urls.quoted(folder), links)

    def files_below(self, folder: str) -> dict[str, ObjectInfo] | None:
        """Return all files below a folder, by relative path, or None if it must be walked."""
        if not service_of(folder).lists_deep:
            return None
        return self._systems.call(
            folder, self._url(folder), lambda service, path: service.files_below(path)
        )

    def read_into(
        self, name: str, size: int, version: str, offset: int, buffer: memoryview
    ) -> None:
        """Fill a buffer from an offset in an object that must still have this size and version."""
        try:
            request = self._http_request(name)
            if request is not None:
                return http.read_into(request, size, version, offset, buffer)
            request = self._service_request(name, version)
            if request is not None:
                try:
                    return http.read_into(request, size, version, offset, buffer)
                except retrying.RateLimited:
                    raise
                except (DataError, OSError):
                    # Our request may lack the region, the encryption key or a certificate. The
                    # client decides.
                    pass
            self._systems.read_into(name, self._url(name), size, version, offset, buffer)
            if request is not None:
                self._try_service_request(name, size, version)
        except FileNotFoundError:
            raise retrying.changed(name, "was deleted or moved") from None

    def _service_request(
        self, name: str, version: str, *, afresh: bool = False
    ) -> HttpRequest | None:
        """Return a pinned request, which takes a sixth of the processor time of fsspec's read."""
        if urls.origin(name) in self._indirect or len(urls.links(name)) > 1:
            return None
        due, request = self._requests.get((name, version), (0.0, None))
        if afresh or time.monotonic() >= due:
            url = self._url(name)
            try:
                request = self._systems.attempt(
                    name, url, lambda service, path: service.request(name, path, version)
                )
            # A token could not be renewed. The client tries again.
            except (retrying.Passing, OSError):
                return None
            if len(self._requests) >= _MOST_REQUESTS:
                self._requests.clear()
            self._requests[name, version] = (
                time.monotonic() + service_of(name).request_seconds,
                request,
            )
        return request

    def _try_service_request(self, name: str, size: int, version: str) -> None:
        """Leave a bucket to its client if a fresh request of ours fails where it succeeds."""
        self._systems.correct(name, self._url(name))
        request = self._service_request(name, version, afresh=True)
        if request is None:
            return
        try:
            http.read_into(request, size, version, 0, memoryview(bytearray(1)))
        except (DataError, OSError) as error:
            self._indirect.add(urls.origin(name))
            if self._warned.take():
                text = (
                    f"{name} and its neighbours are read through fsspec, at several times the "
                    f"cost, since a direct request failed: {str(error).rstrip('.')}. Such a "
                    "request takes its certificates and proxy from the environment, and a bucket's "
                    "policy must allow signed URLs."
                )
                warn(text, RuntimeWarning)
