"""A model hub on loopback that has one model, and counts the bytes that it sends."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

COMMIT = "a" * 40


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        folder, path = self.server.folder, self.path.partition("?")[0]
        files = [
            {"type": "file", "path": p.name, "size": p.stat().st_size, "oid": COMMIT}
            for p in folder.iterdir()
        ]
        if path.endswith("/additional_chat_templates"):
            self.reply(404, b"")
        elif "/tree/" in path or "/paths-info/" in path:
            self.reply(200, json.dumps(files).encode())
        elif path.startswith("/api/"):
            siblings = [{"rfilename": file["path"]} for file in files]
            info = {"id": "org/model", "sha": COMMIT, "siblings": siblings}
            self.reply(200, json.dumps(info).encode())
        elif not (file := folder / path.rpartition("/")[2]).is_file():
            self.reply(404, b"")
        elif wanted := self.headers["Range"]:
            first, last = map(int, wanted.removeprefix("bytes=").split("-"))
            self.reply(206, file.read_bytes()[first : last + 1])
        else:
            self.reply(200, file.read_bytes())

    do_HEAD = do_POST = do_GET

    def reply(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", Path(self.path).name.replace(".", "-"))
        if status == 404:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)
            self.server.bytes_sent += len(body)


@contextlib.contextmanager
def hub(folder):
    """Gives the server, whose `url` is for `HF_ENDPOINT`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.folder, server.bytes_sent = Path(folder), 0
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever).start()
        try:
            yield server
        finally:
            server.shutdown()
