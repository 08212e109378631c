"""A stand-in for Cloud Storage on loopback: as much of its JSON API as gcsfs and TensorStore use.

The bucket "runs" works. "private" refuses anonymous callers, and any other is missing.
"""

import contextlib
import http.server
import itertools
import json
import os
import re
import tempfile
import threading
import urllib.parse
from unittest import mock


class Bucket(http.server.ThreadingHTTPServer):
    """`objects` maps a name to its generation and bytes. `changes` lists (name, bytes or None)."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.objects, self.changes, self.uploads = {}, [], {}
        self.lock, self.numbers = threading.Lock(), itertools.count(1)

    def files(self, folder):
        """The contents of the objects in a folder, by sorted relative name."""
        with self.lock:
            found = sorted(self.objects.items())
        return {x[len(folder) + 1 :]: data for x, (_, data) in found if x.startswith(folder + "/")}

    def put(self, name, data):
        """Writes an object, or removes it if `data` is None."""
        self.changes.append((name, data))
        self.objects.pop(name, None)
        if data is not None:
            self.objects[name] = (next(self.numbers), data)

    def handle_error(self, request, client_address):
        """gcsfs drops requests whose answer it no longer needs."""


@contextlib.contextmanager
def serving():
    """A bucket, with every client in this process and its children aimed at it.

    TensorStore reads its address once, so a process can have only one.
    """
    with Bucket() as bucket, tempfile.TemporaryDirectory() as empty:
        variables = {
            "STORAGE_EMULATOR_HOST": f"http://{bucket.address}",
            "TENSORSTORE_GCS_HTTP_URL": f"http://{bucket.address}",
            # Only HTTP: the gRPC clients have addresses of their own.
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "EPATH_USE_TF": "false",
            # No client may look for credentials, and none may ask a real metadata server.
            "FSSPEC_GCS_TOKEN": "anon",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
            "CLOUDSDK_CONFIG": empty,
            "NO_GCE_CHECK": "true",
            "GCSFS_NO_TELEMETRY": "1",
            **{f"GCE_METADATA_{part}": bucket.address for part in ("HOST", "ROOT", "IP")},
            **dict.fromkeys(("no_proxy", "NO_PROXY"), "127.0.0.1"),
        }
        with mock.patch.dict(os.environ, variables), contextlib.ExitStack() as stack:
            os.environ.pop("GOOGLE_APPLICATION_CREDENTIALS", None)
            _aim_imported_clients(stack)
            threading.Thread(target=bucket.serve_forever, daemon=True).start()
            stack.callback(bucket.shutdown)
            yield bucket


def _aim_imported_clients(stack):
    """These read the variables when they are imported, which may have happened already."""
    import fsspec
    import gcsfs.core
    import google.auth.exceptions

    none = google.auth.exceptions.DefaultCredentialsError("the tests have no credentials")
    stack.enter_context(mock.patch("google.auth.default", side_effect=none))
    stack.enter_context(mock.patch.dict(fsspec.config.conf, gcs={"token": "anon"}))
    fsspec.register_implementation("gcs", gcsfs.core.GCSFileSystem, clobber=True)


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle_request(self):
        url = urllib.parse.urlsplit(self.path)
        self.query = dict(urllib.parse.parse_qsl(url.query))
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            status, body, headers = self.route(url.path)
        if status >= 400:
            body = {"error": {"code": status, "message": body}}
        if isinstance(body, dict):
            body, headers = json.dumps(body).encode(), {"Content-Type": "application/json"}
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = do_PUT = do_DELETE = handle_request

    def route(self, path):
        match = re.fullmatch(r"(/upload|/download)?/storage/v1/b/([^/]+)(/o)?(?:/(.*))?", path)
        if match and match[2] == "private":
            return 401, "Anonymous caller does not have storage.objects.list access", {}
        if not match or match[2] != "runs":
            return 404, "The specified bucket does not exist.", {}
        if match[1] == "/upload":
            return self.upload()
        if match[4]:
            return self.object(urllib.parse.unquote(match[4]))
        return 200, self.listing() if match[3] else {"kind": "storage#bucket", "name": "runs"}, {}

    def describe(self, name):
        generation, data = self.server.objects[name]
        times = dict.fromkeys(("timeCreated", "updated"), "2020-01-01T00:00:00.000Z")
        numbers = {"size": str(len(data)), "generation": str(generation), "metageneration": "1"}
        return {"kind": "storage#object", "bucket": "runs", "name": name, **numbers, **times}

    def listing(self):
        prefix, items, folders = self.query.get("prefix", ""), [], set()
        for name in sorted(x for x in self.server.objects if x.startswith(prefix)):
            head, slash, _ = name[len(prefix) :].partition("/")
            if slash and "delimiter" in self.query:
                folders.add(prefix + head + slash)
            elif self.query.get("startOffset", "") <= name < self.query.get("endOffset", "\uffff"):
                items.append(self.describe(name))
        return {"kind": "storage#objects", "items": items, "prefixes": sorted(folders)}

    def generation(self, name):
        return str(self.server.objects.get(name, (0,))[0])

    def conflicts(self, name):
        return self.query.get("ifGenerationMatch") not in (None, self.generation(name))

    def object(self, name):
        if name not in self.server.objects:
            return 404, "No such object", {}
        if self.conflicts(name):
            return 412, "Precondition failed", {}
        if self.command == "DELETE":
            self.server.put(name, None)
            return 204, b"", {}
        if self.query.get("ifGenerationNotMatch") == self.generation(name):
            return 304, b"", {}
        if self.query.get("alt") != "media":
            return 200, self.describe(name), {}
        data, headers = self.server.objects[name][1], {"x-goog-generation": self.generation(name)}
        if not (span := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))):
            return 200, data, headers
        start = int(span[1]) if span[1] else max(len(data) - int(span[2]), 0)
        if start >= len(data):
            return 416, "Requested range not satisfiable", {}
        part = data[start : int(span[2]) + 1 if span[1] and span[2] else None]
        headers["Content-Range"] = f"bytes {start}-{start + len(part) - 1}/{len(data)}"
        return 206, part, headers

    def upload(self):
        kind, data = self.query.get("uploadType"), self.body
        if number := self.query.get("upload_id"):
            name, received = self.server.uploads[number]
            received += data
            if self.headers["Content-Range"].endswith("/*"):
                return 308, b"", {"Range": f"bytes=0-{len(received) - 1}"}
            data = bytes(received)
        elif kind == "resumable":
            number, name = str(next(self.server.numbers)), json.loads(data)["name"]
            self.server.uploads[number] = (name, bytearray())
            return (
                200,
                b"",
                {"Location": f"http://{self.server.address}{self.path}&upload_id={number}"},
            )
        elif kind == "multipart":
            boundary = b"\n" + data.partition(b"\n")[0]
            described, data = (x.partition(b"\n\n")[2] for x in data.split(boundary)[:2])
            name = json.loads(described)["name"]
        else:
            name = self.query["name"]
        if self.conflicts(name):
            return 412, "Precondition failed", {}
        self.server.put(name, data)
        return 200, self.describe(name), {}
