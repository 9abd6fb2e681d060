"""A model hub on loopback, with one repository. Both Cleave and huggingface_hub can download from it."""

import collections
import contextlib
import hashlib
import re
from urllib.parse import parse_qs, quote, unquote, urlsplit

from loopback import listen

REPOSITORY = "acme/tiny"
PAGE_SIZE = 4


def in_lfs(name):
    return name.lower().endswith((".safetensors", ".gguf"))


def git_hash(content):
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()


class Hub:
    """Large files are redirected to `storage_url`, as the real hub redirects them to its CDN."""

    def __init__(self, files):
        self.files = files
        self.listed = {}  # what the listing says of a file, in place of the truth
        self.info = {}  # the same for the repository
        self.faults = collections.defaultdict(list)  # by file name or "api": each answers one request
        self.downloads = []  # (name, first byte)
        self.tokens = []  # (host, Authorization) of every request

    @property
    def commit(self):
        return git_hash(repr(sorted(self.files.items())).encode())

    def downloaded(self):
        return sorted(name for name, _ in self.downloads)

    def blob_name(self, name):
        content = self.files[name]
        return hashlib.sha256(content).hexdigest() if in_lfs(name) else git_hash(content)

    def entry(self, name):
        stored = {"oid": self.blob_name(name), "size": len(self.files[name])} | self.listed.get(name, {})
        if in_lfs(name):
            stored = {"oid": "0" * 40, "size": stored["size"], "lfs": stored | {"pointerSize": 134}}
        return {"type": "file", "path": name} | stored

    def respond(self, exchange):
        self.tokens.append((f"http://{exchange.headers['Host']}", exchange.headers["Authorization"]))
        url = urlsplit(exchange.path)
        path = unquote(url.path)
        if path.startswith("/api/") and self.faults["api"]:
            self.faults["api"].pop(0)(exchange)
        elif re.fullmatch(f"/api/models/{REPOSITORY}(/revision/main)?", path):
            exchange.reply(200, {"id": REPOSITORY, "sha": self.commit, "gated": False} | self.info)
        elif path == f"/api/models/{REPOSITORY}/tree/{self.commit}":
            self.list_files(exchange, url.path, parse_qs(url.query))
        elif found := re.fullmatch(f"/{REPOSITORY}/resolve/(?:main|{self.commit})/(.+)", path):
            self.resolve(exchange, found[1])
        elif path.startswith("/storage/"):
            self.send_file(exchange, path.removeprefix("/storage/"))
        else:
            exchange.reply(401, {"error": "Invalid username or password."})

    def list_files(self, exchange, path, query):
        entries = [self.entry(name) for name in self.files if "recursive" in query or "/" not in name]
        folders = sorted({name.split("/")[0] for name in self.files if "/" in name})
        entries += [{"type": "directory", "path": name, "oid": "0" * 40, "size": 0} for name in folders]
        start = int(query.get("cursor", [0])[0])
        end = start + PAGE_SIZE
        link = {"Link": f'<{self.url}{path}?recursive=true&cursor={end}>; rel="next"'}
        exchange.reply(200, entries[start:end], link if end < len(entries) else {})

    def resolve(self, exchange, name):
        if not in_lfs(name):
            self.send_file(exchange, name)
            return
        headers = {
            "Location": f"{self.storage_url}/storage/{quote(name)}",
            "X-Linked-Etag": f'"{self.blob_name(name)}"',
            "X-Linked-Size": len(self.files[name]),
            "X-Repo-Commit": self.commit,
        }
        exchange.reply(302, b"Found", headers)

    def send_file(self, exchange, name):
        content = self.files[name]
        first = int(exchange.headers.get("Range", "bytes=0-").removeprefix("bytes=").removesuffix("-"))
        headers = {"ETag": f'"{self.blob_name(name)}"', "X-Repo-Commit": self.commit}
        if first:
            headers["Content-Range"] = f"bytes {first}-{len(content) - 1}/{len(content)}"
        if exchange.command == "GET":
            self.downloads.append((name, first))
        if self.faults[name]:
            self.faults[name].pop(0)(exchange)
        else:
            exchange.reply(206 if first else 200, content[first:], headers)


@contextlib.contextmanager
def mock_hub(files, storage_host="127.0.0.2"):
    hub = Hub(files)
    with listen(hub.respond) as hub.url, listen(hub.respond, storage_host) as hub.storage_url:
        yield hub
