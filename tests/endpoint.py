"""An OpenAI-compatible endpoint on loopback that says what a test tells it to."""

import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def endpoint(reply, delay=0.0):
    """`reply(body)` gives a text, a message, or a status and headers to refuse with. It yields the server."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            with lock:
                server.requests.append(body | {"key": self.headers["Authorization"], "at": time.monotonic()})
                server.running += 1
                server.most = max(server.most, server.running)
            time.sleep(delay)
            said = "ok" if len(body["messages"]) == 1 else reply(body)
            with lock:
                server.running -= 1
            status, headers = said if isinstance(said, tuple) else (200, {})
            message = said if isinstance(said, dict) else {"content": said}
            choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant"} | message}
            choice["logprobs"] = choice["message"].pop("logprobs", None)
            answer = {"choices": [choice], "usage": {"prompt_tokens": 100, "completion_tokens": 10}}
            data = json.dumps(answer if status == 200 else {"error": self.headers["Authorization"]}).encode()
            self.send_response(status)
            for name, value in {
                "Content-Type": "application/json",
                "Content-Length": len(data),
                **headers,
            }.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(data)

        def log_message(self, *_):
            pass

    lock, server = threading.Lock(), ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.requests, server.running, server.most = [], 0, 0
    server.url = f"http://127.0.0.1:{server.server_port}/v1"
    server.role = lambda role, **more: [
        f"roles.{role}.{key}={value}" for key, value in {"url": server.url, "model": "big", **more}.items()
    ]
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
