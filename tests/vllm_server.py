"""A stand-in for `vllm serve --enable-lora`, with vLLM 0.35's routes, fields, defaults and errors.

It samples with plain transformers and PEFT, from the adapter folders that it is told to load.
"""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
import transformers
from peft import PeftModel

GENERATION_CONFIG = {"temperature": 0.6, "top_k": 3}
"""What a request gets for a setting that it leaves out."""


class Refusal(Exception):
    pass


class Server:
    def __init__(self, model):
        self.name, self.port = model, 0
        self.runtime_loading = self.processed_logprobs = self.uses_adapters = True
        self.requests, self.loads, self.most_loaded = [], [], 0
        self.before_completion = lambda: None
        self._lock = threading.Lock()
        self.start()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}/v1"

    def start(self):
        """On the port that it had before, with no adapters."""
        self.adapters = {}
        self._base = self._load_base()
        self._http = _Http(("127.0.0.1", self.port), _Handler)
        self._http.owner, self.port = self, self._http.server_port
        threading.Thread(target=self._http.serve_forever, args=[0.01], daemon=True).start()

    def stop(self):
        self._http.owner = None
        self._http.shutdown()
        self._http.server_close()

    def answer(self, path, body):
        routes = {"/v1/models": self._models, "/v1/completions": self._complete}
        if self.runtime_loading:
            routes |= {"/v1/load_lora_adapter": self._load, "/v1/unload_lora_adapter": self._unload}
        if path not in routes:
            return 404, {"detail": "Not Found"}
        try:
            with self._lock:
                return 200, routes[path](body)
        except Refusal as refusal:
            code, message = refusal.args
            return code, {"error": {"message": message, "type": "Error", "param": None, "code": code}}

    def _load_base(self):
        return transformers.LlamaForCausalLM.from_pretrained(self.name)

    def _models(self, _):
        base = {"id": self.name, "root": self.name, "parent": None, "max_model_len": 1500}
        return {"object": "list", "data": [base, *({"id": n, "parent": self.name} for n in self.adapters)]}

    def _load(self, body):
        name, path = body["lora_name"], body["lora_path"]
        if name in self.adapters:
            raise Refusal(400, f"The lora adapter '{name}' has already been loaded.")
        if not Path(path).is_dir():
            raise Refusal(404, f"No adapter found for {path}")
        self.adapters[name] = PeftModel.from_pretrained(self._load_base(), path)
        self.loads.append(name)
        self.most_loaded = max(self.most_loaded, len(self.adapters))
        return f"Success: LoRA adapter '{name}' added successfully."

    def _unload(self, body):
        if self.adapters.pop(body["lora_name"], None) is None:
            raise Refusal(404, f"The lora adapter '{body['lora_name']}' cannot be found.")
        return "Success"

    @torch.no_grad()
    def _complete(self, body):
        self.before_completion()
        if body["model"] != self.name and body["model"] not in self.adapters:
            raise Refusal(404, f"The model `{body['model']}` does not exist.")
        if not -(2**63) <= body["seed"] < 2**63 or not all(isinstance(t, int) for t in body["prompt"]):
            raise Refusal(400, "validation error")
        self.requests.append(body := GENERATION_CONFIG | body)
        model = self.adapters.get(body["model"], self._base) if self.uses_adapters else self._base
        draws, ids, logprobs, finish = torch.Generator().manual_seed(body["seed"]), [], [], "length"
        while len(ids) < body.get("max_tokens", 16) and finish == "length":
            raw = model(input_ids=torch.tensor([body["prompt"] + ids])).logits[0, -1]
            logits = raw / (body["temperature"] or 1)
            if body["top_k"] > 0:
                logits[logits < logits.topk(body["top_k"]).values[-1]] = float("-inf")
            sampled = torch.multinomial(logits.softmax(-1), 1, generator=draws)
            ids.append(int(sampled if body["temperature"] else logits.argmax()))
            logprobs.append((logits if self.processed_logprobs else raw).log_softmax(-1)[ids[-1]].item())
            finish = "stop" if ids[-1] in body.get("stop_token_ids", []) else finish
        choice = {
            "index": 0,
            "text": "",
            "finish_reason": finish,
            "token_ids": ids if body.get("return_token_ids") else None,
            "logprobs": None if body.get("logprobs") is None else {"token_logprobs": logprobs},
        }
        return {"object": "text_completion", "model": body["model"], "choices": [choice]}


class _Http(ThreadingHTTPServer):
    request_queue_size = 256


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        owner = self.server.owner
        status, reply = owner.answer(self.path, body) if owner else (0, None)
        if self.server.owner:  # Otherwise it was stopped meanwhile, and the connection just drops.
            self.send_response(status)
            if not isinstance(reply, str):
                self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write((reply if isinstance(reply, str) else json.dumps(reply)).encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass
