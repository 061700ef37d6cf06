"""Stand-ins on loopback for Google Cloud Storage and Hugging Face, for their real clients."""

import base64
import email.parser
import hashlib
import itertools
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, unquote, urlsplit


@contextmanager
def serve(handler, **state):
    """Gives the server, which carries `state` and its `address`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        vars(server).update(state, address=f"http://127.0.0.1:{server.server_port}")
        server.handle_error = lambda *_: (
            None
        )  # clients hang up on requests that they no longer need
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def dispatch(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        url = urlsplit(self.path)
        self.answer(url.path, dict(parse_qsl(url.query)))

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = dispatch

    def reply(self, status, content=b"", headers=()):
        headers = dict(headers)
        if not isinstance(content, bytes):
            content, headers["Content-Type"] = json.dumps(content).encode(), "application/json"
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


class Hub(Handler):
    """Serves `files` by (repository, name) at one `commit`, and lists the `requests`."""

    def answer(self, path, _):
        self.server.requests.append((self.command, path))
        found = re.fullmatch(r"/(.+)/resolve/[^/]+/(.+)", path)
        if found and found[1].endswith("gated"):
            return self.reply(401, headers={"X-Error-Code": "GatedRepo"})
        if found and found[1].endswith("blocked"):
            return self.reply(403, headers={"X-Error-Message": "Blocked by your proxy"})
        if not found or found.groups() not in self.server.files:
            return self.reply(401, headers={"X-Error-Code": "RepoNotFound"})
        content = self.server.files[found.groups()]
        etag = hashlib.sha256(content).hexdigest()
        if path.endswith(".json"):
            etag = hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
        self.reply(200, content, {"ETag": f'"{etag}"', "X-Repo-Commit": self.server.commit})


class Bucket(Handler):
    """One flat bucket, "bucket", of `objects` by name: no folders, no appending, no renaming."""

    generations = itertools.count(1)
    lock = threading.Lock()

    def answer(self, path, query):
        found = re.fullmatch(r"(/upload|/download)?/storage/v1/b/bucket(/o)?/?([^/]*)(.*)", path)
        with self.lock:
            if not found:
                self.fail(404)
            elif not found[2]:
                self.reply(200, {"kind": "storage#bucket", "name": "bucket"})
            elif found[1] == "/upload":
                self.upload(query)
            elif not found[3]:
                self.list(query)
            else:
                self.use(unquote(found[3]), found[4], query)

    def fail(self, status):
        self.reply(status, {"error": {"code": status, "message": self.responses[status][0]}})

    def describe(self, name):
        content, generation = self.server.objects[name]
        return {
            **{"kind": "storage#object", "bucket": "bucket", "name": name},
            **{"size": str(len(content)), "generation": str(generation), "metageneration": "1"},
            **dict.fromkeys(("updated", "timeCreated"), "2020-01-01T00:00:00.000Z"),
            "md5Hash": base64.b64encode(hashlib.md5(content).digest()).decode(),
        }

    def conflicts(self, name, query):
        generation = str(self.server.objects.get(name, (b"", 0))[1])
        return query.get("ifGenerationMatch", generation) != generation

    def store(self, name, content):
        self.server.objects[name] = content, next(self.generations)
        return self.describe(name)

    def upload(self, query):
        name, content = query.get("name"), self.body
        if query["uploadType"] == "multipart":
            head = f"Content-Type: {self.headers['Content-Type']}\n\n".encode()
            parts = email.parser.BytesParser().parsebytes(head + content).get_payload()
            details, content = (part.get_payload(decode=True) for part in parts)
            name = json.loads(details)["name"]
        elif query["uploadType"] == "resumable" and "begun" not in query:  # one piece follows
            name = name or json.loads(content)["name"]
            place = f"{self.server.address}{self.path}&begun=1&name={quote(name)}"
            return self.reply(200, headers={"Location": place})
        if self.conflicts(name, query):
            return self.fail(412)
        self.reply(200, self.store(name, content))

    def list(self, query):
        prefix, items, folders = query.get("prefix", ""), [], set()
        for name in sorted(self.server.objects):
            if name.startswith(prefix) and name >= query.get("startOffset", ""):
                head, slash, _ = name.removeprefix(prefix).partition("/")
                if slash and query.get("delimiter"):
                    folders.add(f"{prefix}{head}/")
                else:
                    items.append(self.describe(name))
        self.reply(200, {"kind": "storage#objects", "items": items, "prefixes": sorted(folders)})

    def use(self, name, action, query):
        if name not in self.server.objects:
            return self.fail(404)
        if self.conflicts(name, query):
            return self.fail(412)
        content, generation = self.server.objects[name]
        if action.startswith("/rewriteTo"):
            copy = self.store(unquote(action.rpartition("/")[2]), content)
            self.reply(200, {"done": True, "resource": copy})
        elif action:
            self.fail(400)
        elif self.command == "DELETE":
            del self.server.objects[name]
            self.reply(204)
        elif query.get("alt") != "media":
            self.reply(200, self.describe(name))
        elif asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            first = int(asked[1])
            part = content[first : int(asked[2] or len(content)) + 1]
            extent = f"bytes {first}-{first + len(part) - 1}/{len(content)}"
            self.reply(206, part, {"Content-Range": extent, "x-goog-generation": generation})
        else:
            self.reply(200, content, {"x-goog-generation": generation})
