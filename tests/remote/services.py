"""Mocks of the Hugging Face Hub, Google Cloud Storage, S3 and a web server, for the real clients to
talk to.
"""

import hashlib
import http.server
import json
import re
import threading
import urllib.parse
from typing import NamedTuple


class Seen(NamedTuple):
    method: str
    path: str
    query: dict
    headers: object
    status: int
    nbytes: int


class Call(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def do_GET(self):
        parts = urllib.parse.urlsplit(self.path)
        self.name, self.query = (
            urllib.parse.unquote(parts.path),
            dict(urllib.parse.parse_qsl(parts.query)),
        )
        self.server.answer(self)

    do_HEAD = do_CONNECT = do_GET

    def reply(self, status, body=b"", headers=None):
        if not isinstance(body, bytes):
            body, headers = json.dumps(body).encode(), {"Content-Type": "application/json"}
        sent = b"" if self.command == "HEAD" else body
        self.server.seen.append(
            Seen(self.command, self.name, self.query, self.headers, status, len(sent))
        )
        self.send_response_only(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(sent)

    def reply_object(self, data, headers=None):
        """Send an object or the range that was asked of it, with an ETag unless other headers are
        given.
        """
        if data is None:
            return self.reply(404)
        headers = {"ETag": f'"{digest(data)}"'} if headers is None else headers
        if "ETag" in headers and self.headers.get("If-Match", headers["ETag"]) != headers["ETag"]:
            return self.reply(412)
        if "Range" not in self.headers:
            return self.reply(200, data, headers)
        first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        part = data[first : last + 1]
        self.reply(
            206,
            part,
            {**headers, "Content-Range": f"bytes {first}-{first + len(part) - 1}/{len(data)}"},
        )


_digests = {}


def digest(data):
    if data not in _digests:
        _digests[data] = hashlib.sha1(data).hexdigest()
    return _digests[data]


def one_level(names, prefix):
    """Return the files directly under a prefix, and the folders."""
    rests = [
        name.removeprefix(prefix).partition("/")
        for name in sorted(names)
        if name.startswith(prefix)
    ]
    files = [prefix + first for first, slash, _ in rests if not slash]
    return files, sorted({f"{prefix}{first}/" for first, slash, _ in rests if slash})


class Mock(http.server.ThreadingHTTPServer):
    """A server on loopback that answers by a function, or as a subclass says, and notes each
    request.
    """

    request_queue_size = 512

    def __init__(self, answer=None):
        super().__init__(("127.0.0.1", 0), Call)
        self.url, self.seen = f"http://127.0.0.1:{self.server_port}", []
        self.answer = answer or self.answer
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        pass  # A client may hang up. Any other failure shows as a reset.

    def sent(self):
        return sum(one.nbytes for one in self.seen)


class Hub(Mock):
    """This has the dataset o/d.

    Large files are on another host, by URLs that expire when `epoch` changes.
    """

    def __init__(self, token):
        super().__init__()
        self.token, self.commits, self.refs, self.epoch, self.blobs = token, {}, {}, 0, {}
        self.store = Mock(self.answer_for_store)
        self.options = {"endpoint": self.url, "token": token}

    def __exit__(self, *_):
        self.store.__exit__()
        super().__exit__()

    def commit(self, files, ref="main"):
        commit = digest(str(len(self.commits)).encode())
        self.commits[commit] = {**self.commits.get(self.refs.get(ref), {}), **files}
        self.refs[ref] = commit
        self.blobs |= {digest(data): data for data in files.values()}

    def api_calls(self):
        return [one for one in self.seen if one.path.startswith("/api/")]

    def answer(self, call):
        if call.headers["Authorization"] != f"Bearer {self.token}":
            return call.reply(401, headers={"X-Error-Code": "RepoNotFound"})
        route = re.fullmatch(
            r"(?:/api)?/datasets/o/d(?:/(\w+)/([^/]+)/?(.*))?", call.path.partition("?")[0]
        )
        if route is None:
            return call.reply(404, headers={"X-Error-Code": "RepoNotFound"})
        verb, revision, path = (urllib.parse.unquote(part or "") for part in route.groups())
        commit = self.refs.get(revision or "main", revision)
        if (files := self.commits.get(commit)) is None:
            return call.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        if verb == "tree":
            return self.list(call, files, f"{path}/".lstrip("/"))
        if verb != "resolve":
            return call.reply(200, {"id": "o/d", "sha": commit})
        if path not in files or len(files[path]) < 1000:
            return call.reply_object(files.get(path), {"X-Repo-Commit": commit})
        query = urllib.parse.urlencode(
            {"Expires": self.epoch, "range": call.headers.get("Range", "")}
        )
        location = f"{self.store.url}/{digest(files[path])}?{query}"
        call.reply(302, headers={"Location": location, "X-Repo-Commit": commit})

    def list(self, call, files, prefix):
        names, folders = one_level(files, prefix)
        if not names and not folders:
            return call.reply(404, headers={"X-Error-Code": "EntryNotFound"})
        if call.query.get("recursive", "").lower() == "true":
            names = [name for name in files if name.startswith(prefix)]
        entries = [
            {"type": "file", "path": one, "size": len(files[one]), "oid": digest(files[one])}
            for one in names
        ]
        call.reply(
            200, entries + [{"type": "directory", "path": one[:-1], "oid": "0"} for one in folders]
        )

    def answer_for_store(self, call):
        if call.query["Expires"] != str(self.epoch) or call.query.get("range") not in (
            None,
            call.headers["Range"],
        ):
            return call.reply(403)
        call.reply_object(self.blobs[call.name[1:]])


class Gcs(Mock):
    """This has the bucket b. With `is_versioned`, it keeps the generations that were replaced."""

    def __init__(self):
        super().__init__()
        self.objects, self.generations, self.is_versioned = {}, {}, False

    def put(self, name, data):
        self.objects[name] = generation = str(1_700_000_000_000_000 + len(self.generations))
        self.generations[generation] = data

    def described(self, name):
        generation = self.objects[name]
        size = str(len(self.generations[generation]))
        return {
            "kind": "storage#object",
            "name": name,
            "size": size,
            "generation": generation,
            "etag": generation[-4:],
        }

    def answer(self, call):
        if call.headers["Authorization"] != "Bearer dummy-token":
            return call.reply(403, {"error": {"code": 403, "message": "No access"}})
        name = call.name.partition("/b/b/o")[2][1:]
        if call.name.endswith("/b/b"):
            return call.reply(200, {"kind": "storage#bucket", "name": "b"})
        if not name:
            prefix = call.query.get("prefix", "")
            names, folders = one_level(self.objects, prefix)
            if not call.query.get("delimiter"):
                names, folders = [one for one in self.objects if one.startswith(prefix)], []
            items = list(map(self.described, names))
            return call.reply(200, {"kind": "storage#objects", "items": items, "prefixes": folders})
        if name not in self.objects:
            return call.reply(404)
        if call.query.get("alt") != "media":
            return call.reply(200, self.described(name))
        generation = call.query.get("generation", self.objects[name])
        if generation != self.objects[name] and not self.is_versioned:
            return call.reply(404)
        call.reply_object(self.generations[generation], {"x-goog-generation": generation})


class S3(Mock):
    """This has the bucket b in one region, and takes only signatures of version 4 for
    that region.
    """

    def __init__(self, region="eu-west-1"):
        super().__init__()
        self.region, self.objects, self.denied, self.takes_signed_urls = region, {}, set(), True
        self.options = {"endpoint_url": self.url, "key": "dummy-key", "secret": "dummy-secret"}

    def fail(self, call, status, code):
        body = (
            f"<Error><Code>{code}</Code><Message>No</Message><Region>{self.region}</Region></Error>"
        )
        call.reply(status, body.encode(), {"x-amz-bucket-region": self.region})

    def answer(self, call):
        scope = call.query.get("X-Amz-Credential") or call.headers.get("Authorization", "")
        if f"/{self.region}/s3/aws4_request" not in scope:
            return self.fail(call, 400, "AuthorizationHeaderMalformed")
        if "X-Amz-Signature" in call.query:
            signed = call.query["X-Amz-SignedHeaders"].split(";")
            if not self.takes_signed_urls or not all(name in call.headers for name in signed):
                return self.fail(call, 403, "AccessDenied")
        if name := call.name[3:]:
            return call.reply_object(self.objects.get(name))
        if call.command == "HEAD":
            return call.reply(
                403 if self.denied else 200, headers={"x-amz-bucket-region": self.region}
            )
        if (prefix := call.query.get("prefix", "")) in self.denied:
            return self.fail(call, 403, "AccessDenied")
        names, folders = one_level(self.objects, prefix)
        if not call.query.get("delimiter"):
            names, folders = [one for one in self.objects if one.startswith(prefix)], []
        entries = [f"<CommonPrefixes><Prefix>{one}</Prefix></CommonPrefixes>" for one in folders]
        for one in names:
            data = self.objects[one]
            entries.append(
                f'<Contents><Key>{one}</Key><Size>{len(data)}</Size><ETag>"{digest(data)}"</ETag></Contents>'
            )
        call.reply(200, f"<ListBucketResult>{''.join(entries)}</ListBucketResult>".encode())
