"""Sending a request over kept connections, through the environment's proxy, and along redirects."""

import base64
import contextlib
import string
import threading
import urllib.parse
import urllib.request
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torchdata_ext.storage import traffic
from torchdata_ext.storage.remote import retrying, urls
from torchdata_ext.storage.remote.retrying import Passing
from torchdata_ext.system.cache import Cache
from torchdata_ext.system.per_process import PerProcess

CONNECTIONS = 64
STALL_SECONDS = 30.0
_DRAINED = 1 << 16  # Up to this many unwanted bytes are read, to keep the connection.
_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 10
# How long to wait for another thread's redirect. Stalled ones must not add up.
_FOLLOW_SECONDS = 5.0
_PUBLIC_HEADERS = ("user-agent", "accept")  # Any other header of the user's may be a credential.


class HttpRequest(NamedTuple):
    """This says how to ask for an object. Only `name` may appear in a message."""

    name: str
    url: str
    headers: Mapping[str, str]
    pin: tuple[str, str] | None = None
    """If the URL selects a version: the header that may name the version given, and its value."""
    resolves_by_head: bool = False
    """Whether to ask for the redirect without a range, lest it be signed for that range alone."""

    def __repr__(self) -> str:
        return f"Request({self.name!r})"


class _Redirect:
    """This is where one version's redirects led, and the lock of whoever is finding that out."""

    def __init__(self) -> None:
        self.target: str | None = None
        self.lock = threading.Lock()


# By origin. A forked child must leave its parent's sockets alone.
_pools = PerProcess[dict[str, Any]](dict, keep_inherited=True)
_routes: Cache[_Redirect] = Cache(50_000)
# The origins that have ever redirected. Requests to others need no route.
_redirecting: set[str] = set()


def basic_login(login: str) -> str:
    """Return the value of an authorization header for the `user:password` of a URL."""
    user, _, password = login.partition(":")
    return "Basic " + base64.b64encode(urllib.parse.unquote_to_bytes(f"{user}:{password}")).decode()


def _new_pool(url: str) -> Any:
    import urllib3

    parts = urllib.parse.urlsplit(url)
    options: dict[str, Any] = {"maxsize": CONNECTIONS, "block": True, "retries": False}
    proxy = urllib.request.getproxies().get(parts.scheme)
    if not proxy or urllib.request.proxy_bypass(parts.netloc):
        return urllib3.PoolManager(**options)
    scheme, _, address = proxy.rpartition("://")
    login, _, address = address.rpartition("@")
    if login:
        options["proxy_headers"] = {"Proxy-Authorization": basic_login(login)}
    return urllib3.ProxyManager(f"{scheme or 'http'}://{address}", **options)


def _is_same_host(first: str, second: str) -> bool:
    """Return whether the credentials for one URL are also meant for another.

    An upgrade to TLS keeps them.
    """
    own, other = urls.origin(first).lower(), urls.origin(second).lower()
    return other in (own, own.replace("http://", "https://", 1))


def _send(request: HttpRequest, url: str, headers: Mapping[str, str], method: str = "GET") -> Any:
    """Send one request to the object's own URL, or to one that it was redirected to."""
    own = request.headers
    if url != request.url and not _is_same_host(request.url, url):
        own = {name: value for name, value in own.items() if name.lower() in _PUBLIC_HEADERS}
    pools, origin = _pools.get(), urls.origin(url)
    if origin not in pools:
        pools.setdefault(origin, _new_pool(url))
    options = {
        "redirect": False,
        "preload_content": False,
        "decode_content": False,
        "timeout": STALL_SECONDS,
    }
    answer = pools[origin].urlopen(
        method, url, headers={**own, **headers, "Accept-Encoding": "identity"}, **options
    )
    if request.pin is not None and answer.headers.get(*request.pin) != request.pin[1]:
        _release(answer)
        raise retrying.changed(request.name)
    return answer


def _follow(
    request: HttpRequest, headers: Mapping[str, str], *, by_head: bool = False
) -> tuple[Any, str]:
    """Return the first answer that is no redirect, and the URL that gave it."""
    url = request.url
    for _ in range(_MOST_REDIRECTS + 1):
        by_head = by_head and _is_same_host(request.url, url)
        answer = _send(request, url, {}, "HEAD") if by_head else _send(request, url, headers)
        is_redirect = answer.status in _REDIRECTS and "Location" in answer.headers
        if not is_redirect and (not by_head or answer.status == 429):
            return answer, url
        _release(answer)
        traffic.count(requests=1)
        if not is_redirect:
            by_head = False
            continue
        _redirecting.add(urls.origin(request.url))
        # Headers are decoded as Latin-1, so this gives a bare non-ASCII location its own bytes
        # back.
        url = urllib.parse.urljoin(
            url, urllib.parse.quote(answer.headers["Location"], string.punctuation, "latin-1")
        )
        if not urls.is_http(url):
            raise retrying.Refused(
                f"The server of {request.name} redirects to something other than an HTTP URL."
            )
    raise retrying.Refused(
        f"The server of {request.name} redirects more than {_MOST_REDIRECTS} times."
    )


def keep_redirect(request: HttpRequest, version: str, target: str) -> None:
    """Send later requests for this version of an object straight to the URL that gave it."""
    if target != request.url:
        _routes.get((request.url, version), _Redirect).target = target


def _learn(route: _Redirect, request: HttpRequest, headers: Mapping[str, str]) -> tuple[Any, str]:
    answer, target = _follow(
        request, headers, by_head=request.resolves_by_head and route.target is None
    )
    if answer.status in (200, 206):
        route.target = target
    return answer, target


def _by_route(request: HttpRequest, headers: Mapping[str, str], version: str) -> tuple[Any, str]:
    """Ask where the redirects led the last time.

    If that is refused, one thread follows them again for all.
    """
    route = _routes.get((request.url, version), _Redirect)
    for _ in range(2):
        with contextlib.ExitStack() as stack:
            if route.lock.acquire(timeout=_FOLLOW_SECONDS):
                stack.callback(route.lock.release)
            target = route.target
            if target is None:
                return _learn(route, request, headers)
        if target == request.url:
            break
        is_kept = False
        try:
            answer = _send(request, target, headers)
            is_kept = answer.status in (200, 206, 429)
        finally:
            if not is_kept and route.target is target:
                route.target = None
        if is_kept or answer.status >= 500:
            return answer, target
        _release(answer)
        traffic.count(requests=1)
    return _learn(route, request, headers)


@contextlib.contextmanager
def get(
    request: HttpRequest, headers: Mapping[str, str], version: str | None = None
) -> Iterator[tuple[Any, str]]:
    """Give the answer to a request and the URL that it came from.

    A fault, in the block too, quotes no secret.

    Args:
        version: The version that is wanted of the object, under which its redirects are kept.
    """
    import urllib3

    answer, fault = None, None
    try:
        if version is not None and (
            request.resolves_by_head or urls.origin(request.url) in _redirecting
        ):
            answer, url = _by_route(request, headers, version)
        else:
            answer, url = _follow(request, headers)
            if version is not None and answer.status in (200, 206):
                keep_redirect(request, version, url)
        yield answer, url
    except urllib3.exceptions.HTTPError as error:
        fault = _fault(request, error)
    except ValueError as error:
        if "Invalid header" not in str(error):
            raise
        fault = ValueError(
            f"A header for {request.name} is not valid. Check that no token ends with a line break."
        )
    finally:
        if answer is not None:
            _release(answer)
    if fault is not None:
        raise fault


def _fault(request: HttpRequest, error: Exception) -> Exception:
    from urllib3 import exceptions

    text = urls.scrubbed(str(error))
    if "Tunnel connection failed: 407" in text:
        return retrying.proxy_refuses(request.name)
    if isinstance(error, exceptions.LocationValueError) or "CERTIFICATE_VERIFY_FAILED" in text:
        return ConnectionError(f"{request.name} can't be reached: {text}")
    if isinstance(error, exceptions.ReadTimeoutError):
        return Passing(f"the server stalled for {STALL_SECONDS:g} s")
    if "IncompleteRead" in text:
        return Passing("the server sent too few bytes", is_short=True)
    return Passing(f"the connection failed ({text})")


def _release(answer: Any) -> None:
    if answer.length_remaining is not None and answer.length_remaining <= _DRAINED:
        answer.drain_conn()
    else:
        answer.close()
    answer.release_conn()
