"""Servers on loopback that answer reads as Google's storage, Azure's and the Hugging Face Hub do.

They follow those services' documentation and the source of their clients, and none was compared
with the live service. The usual emulators need Docker, Go or Node, or leave out what is tested.
"""

import gzip
import hashlib
import io
import json
import re
import threading
from collections import Counter
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from urllib.parse import parse_qsl, unquote, urlsplit

import numpy as np
from support.http_server import wait_for_downloads

import tfrecord_lite as tfr

SCHEMA = {"id": tfr.FixedLenFeature([], "int64")}
_generations = count(1000)


def content(first, records=10, padding=0):
    with tfr.Writer(file := io.BytesIO()) as writer:
        ids = np.arange(first, first + records)
        writer.write_batch({"id": ids, "padding": [bytes(padding)] * records})
    return file.getvalue()


@dataclass
class Stored:
    data: bytes
    encoding: str | None = None
    cache_control: str = ""
    generation: int = field(default_factory=lambda: next(_generations))
    metageneration: int = 1


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def do_GET(self):
        url = urlsplit(self.path)
        status, headers, body = self.server.answer(
            unquote(url.path), dict(parse_qsl(url.query)), self.headers
        )
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        if "Transfer-Encoding" in headers:
            body = b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)
        self.wfile.write(body if self.command == "GET" else b"")

    def do_HEAD(self):
        self.do_GET()


class Service(ThreadingHTTPServer):
    """`objects` are its files by name, and `seen` counts its requests by their kind."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.objects, self.seen, self._lock = {}, Counter(), threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()
        return self

    def __exit__(self, *_):
        wait_for_downloads()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client may hang up at any time."""

    def put(self, name, data, **details):
        self.objects[name] = Stored(data, **details)

    def ids(self, source, **options):
        return tfr.load(source, SCHEMA, storage_options=self.options, **options)["id"].tolist()

    def dataset(self, source, **options):
        return tfr.Dataset(source, SCHEMA, storage_options=self.options, **options)

    def _count(self, kind, number=1):
        with self._lock:
            self.seen[kind] += number

    def _listing(self, prefix, is_flat):
        """The objects and the folders whose names begin with the prefix."""
        names = sorted(name for name in self.objects if name.startswith(prefix))
        deep = [] if is_flat else [name for name in names if "/" in name[len(prefix) :]]
        folders = {name[: name.index("/", len(prefix)) + 1] for name in deep}
        return [name for name in names if name not in deep], sorted(folders)

    def _ranged(self, data, wanted, headers):
        status = 200
        if bounds := re.fullmatch(r"bytes=(\d+)-(\d*)", wanted or ""):
            first, size = int(bounds[1]), len(data)
            data = data[first : int(bounds[2] or size) + 1]
            status = 206 if data else 416
            headers = headers | {"Content-Range": f"bytes {first}-{first + len(data) - 1}/{size}"}
        self._count("bytes", len(data))
        return status, headers, data


def _json(value, status=200):
    return status, {"Content-Type": "application/json"}, json.dumps(value).encode()


class GoogleStorage(Service):
    """The JSON API of a bucket named `b`, over TLS: gcsfs starts gRPC only for https://."""

    def __init__(self, tls):
        super().__init__()
        self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.options = {"token": "anon", "endpoint_url": self.url.replace("http", "https")}
        self.refuses_listing, self.needs_project = False, False

    def answer(self, path, query, headers):
        name = path.partition("/b/b/o")[2].removeprefix("/")
        kind = "download" if query.get("alt") == "media" else "look-up" if name else "list"
        self._count(kind)
        if self.needs_project and "userProject" not in query:
            return self._error(400, "Bucket is a requester pays bucket.")
        # Whoever may not list is not told what is absent, either.
        if self.refuses_listing and name not in self.objects:
            return self._error(self.refuses_listing, "Permission denied.")
        if not name:
            names, folders = self._listing(query.get("prefix", ""), not query.get("delimiter"))
            return _json({"items": list(map(self._resource, names)), "prefixes": folders})
        if name not in self.objects:
            return self._error(404, "No such object.")
        if kind == "look-up":
            return _json(self._resource(name))
        stored = self.objects[name]
        about = {
            "X-Goog-Generation": stored.generation,
            "X-Goog-Stored-Content-Encoding": stored.encoding or "identity",
        }
        is_wanted_as_stored = "gzip" in headers.get("Accept-Encoding", "")
        if stored.encoding and not is_wanted_as_stored and stored.cache_control != "no-transform":
            # Decompressive transcoding: the range is ignored, and the length is not told.
            unsized = {"Content-Length": None, "Transfer-Encoding": "chunked"}
            return 200, about | unsized, gzip.decompress(stored.data)
        about["Content-Encoding"] = stored.encoding
        return self._ranged(stored.data, headers["Range"], about)

    def _error(self, status, message):
        return _json({"error": {"code": status, "message": message}}, status)

    def _resource(self, name):
        stored = self.objects[name]
        return {
            "bucket": "b",
            "name": name,
            "size": str(len(stored.data)),
            "generation": str(stored.generation),
            "etag": f"{stored.generation}/{stored.metageneration}",
            "cacheControl": stored.cache_control,
        } | ({"contentEncoding": stored.encoding} if stored.encoding else {})


class AzureBlobs(Service):
    """The Blob service of an account named `team`, with a container named `box`."""

    def __init__(self):
        super().__init__()
        connection = f"AccountName=team;AccountKey=ZHVtbXk=;BlobEndpoint={self.url}/team"
        self.options = {"connection_string": connection}

    def answer(self, path, query, headers):
        name = path.removeprefix("/team/box").removeprefix("/")
        if query.get("comp") == "list":
            self._count("list")
            names, folders = self._listing(query.get("prefix", ""), not query.get("delimiter"))
            entries = [f"<BlobPrefix><Name>{folder}</Name></BlobPrefix>" for folder in folders]
            blobs = "".join([*map(self._element, names), *entries])
            root = 'EnumerationResults ContainerName="box"'
            page = f"<{root}><Blobs>{blobs}</Blobs></EnumerationResults>"
            return 200, {"Content-Type": "application/xml"}, page.encode()
        self._count("download" if headers["x-ms-range"] else "look-up")
        if not name:
            return 200, {}, b""
        if not (stored := self.objects.get(name)):
            return 404, {"x-ms-error-code": "BlobNotFound"}, b""
        about = {"ETag": f'"0x{stored.generation}"', "Content-Encoding": stored.encoding}
        return self._ranged(
            stored.data, headers["x-ms-range"], about | {"x-ms-blob-type": "BlockBlob"}
        )

    def _element(self, name):
        stored = self.objects[name]
        properties = {
            "Etag": f"0x{stored.generation}",  # Unlike the header, it has no quotes.
            "Content-Length": len(stored.data),
            "Content-Encoding": stored.encoding or "",
            "BlobType": "BlockBlob",
        }
        inner = "".join(f"<{key}>{value}</{key}>" for key, value in properties.items())
        return f"<Blob><Name>{name}</Name><Properties>{inner}</Properties></Blob>"


class Hub(Service):
    """The API, the resolver and the CDN of the dataset `team/data`, whose files are all in LFS."""

    def __init__(self):
        super().__init__()
        self.options = {"endpoint": self.url, "token": False}
        self.refusals, self.authorizations = [], set()

    def answer(self, path, query, headers):
        self._count(kind := path.split("/")[1].replace("datasets", "resolve"))
        if kind == "cdn":
            stored = self.objects[path.removeprefix("/cdn/")]
            return self._ranged(stored.data, headers["Range"], {"ETag": '"of the CDN"'})
        if kind == "resolve":
            self.authorizations.add(headers["Authorization"])
            if self.refusals:
                return *self.refusals.pop(), b""
            name = path.partition("/resolve/main/")[2]
            location = {"Location": f"{self.url}/cdn/{name}?Signature=secret"}
            return 302, location | {"X-Linked-Etag": f'"{self._sha256(name)}"'}, b""
        if "/tree/main" not in path:
            return _json({"id": "team/data"})
        prefix = (path.partition("/tree/main")[2] + "/").removeprefix("/")
        names, folders = self._listing(prefix, query.get("recursive", "").lower() == "true")
        entries = [{"type": "directory", "path": each[:-1], "oid": "0"} for each in folders]
        for name in names:
            size = len(self.objects[name].data)
            lfs = {"oid": self._sha256(name), "size": size, "pointerSize": 134}
            entries.append({"type": "file", "path": name, "size": size, "oid": "0", "lfs": lfs})
        return _json(entries) if entries else (404, {"X-Error-Code": "EntryNotFound"}, b"")

    def _sha256(self, name):
        return hashlib.sha256(self.objects[name].data).hexdigest()
