"""A stand-in for an OpenAI-compatible server, on loopback."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

KEY = "sk-not-a-real-key"


def by_length(question):
    replies = re.findall(r"<reply(?:_[AB])?>\n(.*?)\n</reply", question, re.S)
    if len(replies) == 1:
        return str(min(1 + len(replies[0]), 5))
    return "A" if len(replies[0]) >= len(replies[1]) else "B"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.keys.append(self.headers["Authorization"])
            server.busy += 1
            server.busiest = max(server.busiest, server.busy)
            answer = server.script.pop(0) if server.script else server.answer
        answer = answer(body["messages"][0]["content"]) if callable(answer) else answer
        server.over.wait(60 if answer == "hang" else 0.01)
        with server.lock:
            server.busy -= 1
        if answer == "hang":
            return
        status, reply = 200, {"choices": [{"message": {"role": "assistant", "content": answer}}]}
        if isinstance(answer, int):
            status, reply = answer, {"error": {"message": f"No, not with {server.keys[-1]}"}}
        data = answer if isinstance(answer, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.send_header("retry-after-ms", "1")
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.fixture
def endpoint(tmp_path, monkeypatch):
    """It works through `script`, and then gives `answer`: text, a status, raw bytes or "hang"."""
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.script, server.answer, server.keys = [], by_length, []
    server.lock, server.over, server.busy, server.busiest = (
        threading.Lock(),
        threading.Event(),
        0,
        0,
    )

    def file(**keys):
        keys = {"model": "judge-1", "url": f"http://127.0.0.1:{server.server_port}/v1"} | keys
        lines = (
            f"{name} = {json.dumps(value)}" for name, value in (keys | {"cache": "kept"}).items()
        )
        (tmp_path / "judge.toml").write_text("\n".join(lines), encoding="utf-8")
        return tmp_path / "judge.toml"

    server.file = file
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.over.set()
    server.shutdown()
    server.server_close()
