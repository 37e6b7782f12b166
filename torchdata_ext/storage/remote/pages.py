"""What a folder holds, according to the page that a web server shows for it."""

import html.parser
import urllib.parse
from collections.abc import Iterable

from torchdata_ext.storage.remote import connections, retrying, urls
from torchdata_ext.storage.remote.connections import HttpRequest
from torchdata_ext.storage.remote.services import ObjectInfo


class _Links(html.parser.HTMLParser):
    """This parser collects the targets of a page's links."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a" and (link := dict(attrs).get("href")):
            self.found.append(link)


def children(request: HttpRequest) -> dict[str, ObjectInfo]:
    """Return the files and folders that a folder's page links to, by name."""

    def attempt() -> dict[str, ObjectInfo]:
        with connections.get(request, {}) as (answer, url):
            if answer.status != 200:
                raise retrying.for_status(request.name, answer.status, answer.headers)
            is_page = "html" in answer.headers.get("Content-Type", "text/html").lower()
            # A redirect may lead to a form for logging in.
            if not is_page or not url.partition("?")[0].endswith("/"):
                raise retrying.Refused(
                    f"The server of {request.name} shows no page of links for it. Name its files."
                )
            links = _Links()
            links.feed(answer.read(decode_content=True).decode(errors="surrogateescape"))
            return children_among(url, links.found)

    return retrying.retried(request.name, attempt)


def children_among(folder: str, links: Iterable[str]) -> dict[str, ObjectInfo]:
    """Return the links that lead straight into a folder.

    A page also has others, to sort it and to go up.
    """
    base = urllib.parse.urlsplit(folder)
    top = urls.unquoted(base.path).rstrip("/") + "/"
    found: dict[str, ObjectInfo] = {}
    for link in links:
        try:
            target = urllib.parse.urlsplit(urllib.parse.urljoin(folder, link))
        except ValueError:
            continue
        path = urls.unquoted(target.path)
        name = path.removeprefix(top).rstrip("/")
        if target.hostname == base.hostname and path.startswith(top) and name and "/" not in name:
            found[name] = ObjectInfo(
                is_folder=path.endswith("/") or found.get(name, ObjectInfo(False)).is_folder
            )
    return found
