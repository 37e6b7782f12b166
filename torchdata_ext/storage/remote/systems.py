"""Calling fsspec, which knows each service and its credentials, and explaining its failures."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from torchdata_ext.storage import traffic
from torchdata_ext.storage.remote import retrying, urls
from torchdata_ext.storage.remote.hub import Hub
from torchdata_ext.storage.remote.services import (
    S3,
    Azure,
    Gcs,
    Http,
    HubBucket,
    ObjectInfo,
    Service,
)
from torchdata_ext.system.per_process import PerProcess

T = TypeVar("T")

_EXTRAS = {
    "s3": "s3",
    "s3a": "s3",
    "gs": "gcs",
    "gcs": "gcs",
    "hf": "hf",
    "http": "http",
    "https": "http",
}
_SERVICES: dict[str, type[Service]] = {
    **dict.fromkeys(("s3", "s3a"), S3),
    **dict.fromkeys(("gs", "gcs"), Gcs),
    **dict.fromkeys(("az", "abfs", "abfss"), Azure),
    **dict.fromkeys(("http", "https"), Http),
    "hf": Hub,
}
_SECRET_WORDS = (
    "key",
    "secret",
    "token",
    "pass",
    "credential",
    "auth",
    "connection_string",
    "cookie",
)
# Python's own, then aiohttp's and httpx's. The clients of S3 and GCS have made several attempts
# before they raise.
_PASSING = {
    "ConnectionError",
    "TimeoutError",
    "ClientConnectionError",
    "ClientPayloadError",
    "TransportError",
}


def service_of(url: str) -> type[Service]:
    if len(urls.links(url)) > 1:
        return Service
    if url.startswith("hf://buckets/"):
        return HubBucket
    return _SERVICES.get(url.partition(":")[0].lower(), Service)


def _secrets(options: Any, is_secret: bool = False) -> Iterator[str]:
    if isinstance(options, Mapping):
        for name, value in options.items():
            yield from _secrets(
                value, is_secret or any(word in str(name).lower() for word in _SECRET_WORDS)
            )
    elif is_secret and isinstance(options, str) and options:
        yield options


def _for_status(name: str, error: Exception) -> Exception | None:
    """Return our error for the HTTP status that a client's error has, if it has one."""
    response = getattr(error, "response", error)
    status = getattr(response, "status_code", None) or getattr(response, "status", None)
    if not isinstance(status, int) or status < 400:
        return None
    return retrying.for_status(name, status, getattr(response, "headers", None) or {})


class FileSystems:
    """This makes a file system for each host or bucket, anew after a fork, which none survives."""

    def __init__(
        self, options: Mapping[str, Any], corrections: dict[str, dict[str, Any]] | None = None
    ) -> None:
        self._options = options
        self._corrections = corrections or {}
        """The options that were learnt for each bucket."""
        # Dropping a parent's would close connections that the parent is using.
        self._made = PerProcess[dict[object, Service]](dict, keep_inherited=True)
        self._locks = PerProcess[dict[object, threading.Lock]](dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return FileSystems, (self._options, self._corrections)

    @contextlib.contextmanager
    def _opened(self, url: str) -> Iterator[tuple[Service, str]]:
        """Give a URL's service and its path there.

        A client that threads can't share is ours alone in this block.
        """
        import fsspec

        if len(urls.links(url)) > 1:  # Each link of a chain has a path of its own.
            system, path = fsspec.core.url_to_fs(url, **self._options)
            yield Service(system, url), path
            return
        kind = service_of(url)
        corrections = self._corrections.get(urls.origin(url), {})
        key = urls.origin(url), kind, bool(corrections)
        made = self._made.get()
        with self._locks.get().setdefault(key, threading.Lock()):
            if key not in made:
                system, _ = fsspec.core.url_to_fs(
                    url, **{**self._options, **corrections, "skip_instance_cache": True}
                )
                made[key] = kind(system, url)
            service = made[key]
            path = service.system._strip_protocol(url)
            if not service.is_thread_safe:
                yield service, path
                return
        yield service, path

    def attempt(self, name: str, url: str, use: Callable[[Service, str], T]) -> T:
        """Call `use` with the URL's service and its path there.

        Errors name the object, and quote no secret.
        """
        service = None
        try:
            with self._opened(url) as (service, path):
                return use(service, path)
        except Exception as error:
            fault = self._fault(name, url, error, has_client=service is not None)
        raise fault

    def call(self, name: str, url: str, use: Callable[[Service, str], T]) -> T:
        """Make attempts until no passing fault is met."""
        return retrying.retried(name, lambda: self.attempt(name, url, use))

    def _fault(self, name: str, url: str, error: Exception, *, has_client: bool) -> Exception:
        text = urls.scrubbed(f"{type(error).__name__}: {error}")
        for secret in _secrets(self._options):
            text = text.replace(secret, "...")
        kinds = {kind.__name__ for kind in type(error).__mro__}
        if isinstance(error, ImportError):
            extra = _EXTRAS.get(urls.links(url)[-1].partition(":")[0].lower())
            remedy = f" Run: pip install 'torchdata_ext[{extra}]'" if extra else ""
            return ImportError(f"{name} needs another package: {error}.{remedy}")
        if isinstance(error, FileNotFoundError | NotADirectoryError):
            return retrying.missing(name)
        is_denied_by_gcs = str(error).startswith("Forbidden") or vars(error).get("code") == 401
        lacks_credentials = "credentials" in type(error).__name__.lower()
        if isinstance(error, PermissionError) or is_denied_by_gcs or lacks_credentials:
            return retrying.forbidden(name, text)
        fault = _for_status(name, error)
        if fault is not None:
            return fault
        if kinds & _PASSING:
            return retrying.Passing(text)
        if isinstance(error, ValueError | TypeError) and not has_client:
            return ValueError(f"{name} can't be read ({text}). Check the URL and storage_options.")
        return ConnectionError(f"{name} can't be read ({text}).")

    def correct(self, name: str, url: str) -> None:
        """Learn, once for each bucket, whether other options would have avoided a refusal."""
        bucket = urls.origin(url)
        with self._locks.get().setdefault(bucket, threading.Lock()):
            if bucket not in self._corrections:
                self._corrections[bucket] = self.call(
                    name, url, lambda service, path: service.corrections(path)
                )

    def info(self, name: str, url: str) -> ObjectInfo:
        return self.call(name, url, lambda service, path: service.info(path))

    def read_into(
        self, name: str, url: str, size: int, version: str, offset: int, buffer: memoryview
    ) -> None:
        """Fill a buffer from an offset in an object that must still have this size and version."""
        stop = offset + len(buffer)
        try:
            data = self.call(
                name, url, lambda service, path: service.read(path, version, offset, stop)
            )
        finally:
            # fsspec can't pin a version, so only a look after the read vouches for it, or explains
            # its failure.
            if not service_of(url).is_immutable and self.info(name, url) != ObjectInfo(
                False, size, version
            ):
                raise retrying.changed(name)
        traffic.count(nbytes=len(data))
        if len(data) > len(buffer):
            raise retrying.ignores_ranges(name)
        if len(data) < len(buffer):
            raise retrying.changed(name, "gave too few bytes, and may have been cut short")
        buffer[:] = data
