"""Telling URLs from paths, and parting a URL's name, which anyone may see, from its secrets.

The name of an HTTP URL spells its path as a file system would, so a manifest's file name can be
appended to a folder's as it is. `quoted` turns a name back into a URL.
"""

import hashlib
import os
import posixpath
import re
import urllib.parse

_SCHEME = r"[a-z][a-z0-9+_-]+"
_URL = re.compile(rf"(?:[a-z][a-z0-9_]+::)*{_SCHEME}://", re.IGNORECASE)
_LINK = re.compile(rf"::(?={_SCHEME}://)", re.IGNORECASE)
_URL_IN_PATH = re.compile(rf"(?:^|[/\\])(?:\w+::)*({_SCHEME}):[/\\]", re.IGNORECASE)
_LOGIN = re.compile(r"(?<=://)[^/@:]*:[^/]*@|(?<=http://)[^/]*@|(?<=https://)[^/]*@", re.IGNORECASE)
_ORIGIN = re.compile(r".*?://[^/?]*")
_HOST = re.compile(r"https?://(\[[^\]/]*\]|[^:/]*)(:[0-9]*)?(/|$)", re.IGNORECASE)
# In a message, a URL may have lost its scheme, or a slash to pathlib.
_SHOWN_LOGIN = re.compile(
    r"(\w\w:[/\\]{1,2})[^/\\@:\s]*:[^/\\]*@|(https?:[/\\]{1,2})[^/\\\s]*@", re.IGNORECASE
)
_SHOWN_QUERY = re.compile(
    r"(https?:[/\\][^\s?]*)\?\S*[^\s'\"),.:]|\?[^\s'\")]*=[^\s'\")]*", re.IGNORECASE
)
# The parameters of S3, CloudFront, GCS and Azure that say who may read an object, and not which
# object it is.
_SIGNING = re.compile(
    r"(x-amz-[\w-]+|x-goog-[\w-]+|awsaccesskeyid|googleaccessid|signature|expires|policy|key-pair-id"
    r"|sig|s[eptvr]|spr|sk\w+)=",
    re.IGNORECASE,
)
# A name keeps the escapes of * + / ; and ?, which mean something else bare, and of a % that would
# begin an escape.
_KEPT_ESCAPE = re.compile(r"(%(?:2[abf]|3[bf]|25(?=[0-9a-f]{2})))", re.IGNORECASE)
_BARE_IN_PATHS = "/!$&'()*+,;=:@"


def is_url(path: str) -> bool:
    return "://" in path and _URL.match(path) is not None


def is_http(url: str) -> bool:
    return url[:8].lower().startswith(("http://", "https://"))


def is_folded_url(path: str) -> bool:
    """Return whether a path is what `pathlib` makes of a URL, such as `https:/host/a.h5`."""
    match = _URL_IN_PATH.search(path) if ":" in path else None
    if match is None or os.path.lexists(path[: match.end()]):
        return False
    import fsspec

    return match[1].lower() in fsspec.available_protocols()


def origin(url: str) -> str:
    """Return a URL up to the end of its host or bucket."""
    match = _ORIGIN.match(url)
    assert match is not None
    return match[0]


def links(url: str) -> list[str]:
    """Return the URLs of one of fsspec's chains, such as `zip://a.h5::s3://bucket/a.zip`.

    Most URLs have one.
    """
    if "::" not in url or is_http(url):
        return [url]
    return _LINK.split(url)


def split_archive(url: str) -> tuple[str, str]:
    """Split a chain after the link that has the file's path.

    The rest, from its `::` on, names an archive.
    """
    if is_http(url) or (match := _LINK.search(url, url.index("://"))) is None:
        return url, ""
    return url[: match.start()], url[match.start() :]


def folded(url: str) -> str:
    """Return a URL without `.` and `..`, which object stores would take literally."""
    if "/./" not in url and "/../" not in url:
        return url
    own, archive = split_archive(url)
    # No number of `..` leads to another host, which would get this one's credentials.
    host = origin(own)
    return host + posixpath.normpath(own[len(host) :] or "/") + archive


def parted(url: str) -> tuple[str, str, str]:
    """Return a URL without its secrets, its `user:password@`, and its `?query`.

    Either of the last two may be empty.
    """
    bare, mark, query = url.partition("?") if is_http(url) else (url, "", "")
    if "@" not in bare or (login := _LOGIN.search(bare)) is None:
        return bare, "", mark + query
    return bare.replace(login[0], "", 1), login[0], mark + query


def check_secrets(url: str) -> None:
    """Raise `ValueError` for a URL whose secret `parted` would leave in its name."""
    if is_http(url):
        if "@" in url and not _HOST.match(parted(url)[0]):
            raise ValueError("A URL has no valid host. In a password, write / as %2F and ? as %3F.")
    elif "?" in url and any(map(_SIGNING.match, url.partition("?")[2].split("&"))):
        shown = scrubbed(url.partition("?")[0])
        raise ValueError(
            f"{shown} has a signature. Give it as an https URL, or use storage_options."
        )


def unquoted(text: str) -> str:
    """Return part of an HTTP URL as its name spells it."""
    if "%" not in text:
        return text
    pieces = _KEPT_ESCAPE.split(text)
    pieces[::2] = [urllib.parse.unquote(piece, errors="surrogateescape") for piece in pieces[::2]]
    return "".join(pieces)


def quoted(name: str) -> str:
    """Return the HTTP URL that a name stands for."""
    host = origin(name)
    pieces = _KEPT_ESCAPE.split(name[len(host) :])
    pieces[::2] = [
        urllib.parse.quote(piece, _BARE_IN_PATHS, errors="surrogateescape") for piece in pieces[::2]
    ]
    return host + "".join(pieces)


def query_digest(url: str) -> str:
    """Return a digest of the parameters that may choose an object, or "" if all of them sign."""
    choosing = "&".join(
        part for part in url.partition("?")[2].split("&") if not _SIGNING.match(part)
    )
    if choosing:
        return hashlib.sha256(choosing.encode()).hexdigest()[:16]
    return ""


def scrubbed(text: str) -> str:
    """Return a message without the logins and queries of any URLs in it."""
    if "/" not in text and "\\" not in text:
        return text
    return _SHOWN_LOGIN.sub(r"\1\2", _SHOWN_QUERY.sub(r"\1", text))
