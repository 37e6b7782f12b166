"""Each storage service's rules: what a version is, how to list, and how to request a range."""

import contextlib
import urllib.parse
from collections.abc import Mapping
from typing import Any, NamedTuple

from torchdata_ext.storage.remote import urls
from torchdata_ext.storage.remote.connections import HttpRequest

_VERSIONS = (
    "ETag", "etag", "xet_hash", "CRC", "mtime", "Last-Modified", "LastModified", "last_modified",
    "updated", "modify", "modificationTime", "created",
)  # fmt: skip
_SIGNED_SECONDS = 3600
_THREAD_SAFE = ("memory", "hdfs", "webhdfs", "arrow")


class ObjectInfo(NamedTuple):
    """This describes a remote file or folder.

    `version` changes with a file's content, and is empty if not known.
    """

    is_folder: bool
    size: int = 0
    version: str = ""


class Service:
    """A service is one of fsspec's file systems, used only in ways that all of them support."""

    lists_deep = False
    """Whether `find` is one listing of a prefix.

    Otherwise fsspec walks, and passes over the folders that fail.
    """
    lists_cheaply = False
    """Whether such a listing is the cheaper way even when a glob wants only a few levels."""
    is_immutable = False
    """Whether all that is listed and read is of one snapshot, and so needs no second look."""
    request_seconds = 600.0
    """How long a request may be used again.

    Temporary credentials may expire before a signature does.
    """

    def __init__(self, system: Any, url: str) -> None:
        self.system = system
        self.is_thread_safe: bool = system.async_impl or url.partition(":")[0] in _THREAD_SAFE
        """Clients such as FTP's have one position, so two reads at once would mix their bytes."""

    def version_in(self, details: Mapping[str, Any]) -> str:
        return str(next((details[key] for key in _VERSIONS if details.get(key)), ""))

    def _described(self, details: Mapping[str, Any]) -> ObjectInfo:
        if details["type"] == "directory":
            return ObjectInfo(is_folder=True)
        return ObjectInfo(False, details["size"] or 0, self.version_in(details))

    def _forget(self) -> None:
        if not self.is_immutable:
            self.system.invalidate_cache()

    def info(self, path: str) -> ObjectInfo:
        self._forget()
        return self._described(self.system.info(path))

    def _listed(self, path: str, prefix: str) -> list[Mapping[str, Any]]:
        return self.system.ls(path, detail=True)

    def children(self, path: str, prefix: str = "") -> dict[str, ObjectInfo]:
        """Return what a folder holds, by name.

        Names that don't begin with `prefix` may be left out.
        """
        self._forget()
        found = {}
        for details in self._listed(path, prefix):
            name = details["name"].strip("/")
            if name == path.strip("/"):
                continue
            info = self._described(details)
            if details["type"] == "link":  # SFTP lists a link to a folder so.
                with contextlib.suppress(FileNotFoundError):
                    info = self.info(details["name"])
            # Some file systems list less than they tell of one object, or write its time in another
            # way.
            if not (details.get("ETag") or details.get("etag") or details.get("blob_id")):
                info = info._replace(version="")
            found[name.rpartition("/")[2]] = info
        return found

    def files_below(self, path: str) -> dict[str, ObjectInfo]:
        """Return all files below a folder, by relative path, if the service `lists_deep`."""
        self._forget()
        top = path.rstrip("/") + "/"
        return {
            name.removeprefix(top): self._described(details)
            for name, details in self.system.find(path, detail=True).items()
            # Consoles mark a folder with such an object.
            if name.startswith(top) and not name.endswith("/")
        }

    def request(self, name: str, path: str, version: str) -> HttpRequest | None:
        """Return an HTTP request that gives only this version of an object, if there is one."""
        return self._signed(name, path, version)

    def _signed(self, name: str, path: str, version: str, **options: str) -> HttpRequest | None:
        if not version.startswith('"'):  # Only an ETag can pin a signed URL.
            return None
        try:
            url = self.system.sign(path, expiration=_SIGNED_SECONDS, **options)
        # Reading through the file system then tells whether anything is really wrong.
        except Exception:
            return None
        if not isinstance(url, str) or not urls.is_http(url):
            return None
        return HttpRequest(name, url, {})

    def corrections(self, path: str) -> dict[str, Any]:
        """Return the options with which a new client might avoid this refusal."""
        return {}

    def read(self, path: str, version: str, start: int, stop: int) -> bytes:
        """Read a range through the client.

        Unless the service is immutable, it may be of another version.
        """
        return self.system.cat_file(path, start=start, end=stop)


class Azure(Service):
    """Azure's blob storage lists everything below a prefix at once."""

    lists_deep = True


class Http(Service):
    """This serves HTTP URLs that have options which only fsspec knows."""

    def info(self, path: str) -> ObjectInfo:
        try:
            return super().info(path)
        except FileNotFoundError as error:  # fsspec calls every failure so, even an outage.
            raise (error.__cause__ or error) from None


class S3(Service):
    """S3 is read through URLs that are signed with version 4, and pinned by ETag."""

    lists_deep = True

    def __init__(self, system: Any, url: str) -> None:
        super().__init__(system, url)
        # botocore signs URLs with version 2 by default. Directory buckets and access points have
        # their own schemes.
        bucket = urls.origin(url).partition("://")[2]
        if not bucket.endswith("--x-s3") and not bucket.startswith("arn:"):
            system.config_kwargs = {"signature_version": "s3v4", **system.config_kwargs}

    def _listed(self, path: str, prefix: str) -> list[Mapping[str, Any]]:
        if prefix:
            try:
                return list(
                    self.system.find(
                        path, maxdepth=1, withdirs=True, detail=True, prefix=prefix
                    ).values()
                )
            except ValueError:  # Older clients take a prefix only for a deep listing.
                pass
        return super()._listed(path, prefix)

    def request(self, name: str, path: str, version: str) -> HttpRequest | None:
        request = self._signed(name, path, version, **self.system.req_kw)
        if request is not None and self.system.req_kw:
            return request._replace(headers={"x-amz-request-payer": "requester"})
        return request

    def corrections(self, path: str) -> dict[str, Any]:
        """Return the bucket's region.

        The client finds it for its own requests, but signs URLs for its default.
        """
        try:
            answer = self.system.call_s3("head_bucket", Bucket=self.system.split_path(path)[0])
        except OSError as error:  # A refusal tells the region too.
            answer = getattr(error.__cause__, "response", {})
        region = (
            answer.get("ResponseMetadata", {}).get("HTTPHeaders", {}).get("x-amz-bucket-region")
        )
        if region in (None, self.system.s3.meta.region_name):
            return {}
        return {"client_kwargs": {**self.system.client_kwargs, "region_name": region}}


class Gcs(Service):
    """Google Cloud Storage is read with the client's own token, by each object's generation."""

    lists_deep = lists_cheaply = True
    request_seconds = 60.0  # gcsfs renews a token that has five minutes left.

    def version_in(self, details: Mapping[str, Any]) -> str:
        return str(details.get("generation") or super().version_in(details))

    def _listed(self, path: str, prefix: str) -> list[Mapping[str, Any]]:
        try:
            return self.system.ls(path, detail=True, prefix=prefix)
        except FileNotFoundError:
            if not prefix:
                raise
            return []  # The folder may well be there, with other names.

    def request(self, name: str, path: str, version: str) -> HttpRequest | None:
        if not version.isdecimal():
            return None
        url = self.system.url(path)
        if "&generation=" not in url:
            url += f"&generation={version}"
        payer = self.system.requester_pays
        if payer:
            project = payer if isinstance(payer, str) else self.system.project
            url += "&userProject=" + urllib.parse.quote(project)
        headers: dict[str, str] = {}
        self.system.credentials.apply(headers)
        return HttpRequest(name, url, headers, pin=("x-goog-generation", version))


class HubBucket(Service):
    """A Hugging Face bucket has no commits, so its client reads it, without reading ahead."""

    def read(self, path: str, version: str, start: int, stop: int) -> bytes:
        return self.system.cat_file(path, start=start, end=stop, cache_type="none")
