"""A small OpenAI-compatible server in the tests' own process. It can also answer as vLLM's or SGLang's API does."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch

import dumpd

OPENAI_FIELDS = {"model", "prompt", "messages", "max_tokens", "temperature", "frequency_penalty"}


class CompletionServer:
    """Serves a transformers model with a key-value cache. Its tokens are the prompt's bytes."""

    def __init__(self, model, *, engine="own", key=None, caches_prefixes=False, routes=("/v1/completions",)):
        self.model, self.engine, self.key, self.routes = model, engine, key, routes
        self.models = ["tiny"]
        self.requests = []
        """The headers and the body of each request to generate."""
        self.before_answer = lambda body: None
        self.choose = lambda logits, tokens: int(logits.argmax())
        self.encode = lambda text: list(text.encode("latin-1"))
        self._prompts = [] if caches_prefixes else None
        self._lock = threading.Lock()
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _handler_for(self))
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self._http.shutdown()
        self._http.server_close()

    def answer(self, method, path, headers, body):
        if self.key and (given := headers.get("Authorization")) != f"Bearer {self.key}":
            return 401, {"error": f"{given} is not the key"}
        if (method, path) == ("GET", "/v1/models"):
            return 200, {"data": [{"id": name, "owned_by": self.engine} for name in self.models]}
        if path not in (("/generate",) if self.engine == "sglang" else self.routes):
            return 404, {}
        if self.engine == "own" and body.keys() - OPENAI_FIELDS:
            return 422, {"detail": "unknown fields"}
        self.requests.append((headers, body))
        prompt = body.get("prompt") or body.get("text") or body.get("input_ids") or body["messages"][0]["content"]
        ids = self.encode(prompt) if isinstance(prompt, str) else prompt
        count = body.get("max_tokens") or body["sampling_params"]["max_new_tokens"]
        new = self._generate(ids, count, body["rid"] if self.engine == "sglang" else headers["X-Request-Id"])
        if refusal := self.before_answer(body):
            return refusal
        text, usage = bytes(new).decode("latin-1"), {"prompt_tokens": len(ids), "completion_tokens": count}
        if self.engine == "sglang":
            return 200, {"text": text, "output_ids": new, "prompt_token_ids": ids, "meta_info": usage}
        choice = {"message": {"content": text}} if "messages" in body else {"text": text}
        choice |= {"prompt_token_ids": ids, "token_ids": new} if body.get("return_token_ids") else {}
        return 200, {"choices": [choice], "usage": usage}

    def forward(self, ids, cache):
        result = self.model(ids, cache=cache)
        return result.logits[0, -1], result.cache

    def _generate(self, prompt, count, request_id):
        tokens, cache, done = list(prompt), None, 0
        with self._lock, torch.no_grad():
            if self._prompts is not None:
                done = 8 * (prompt[:8] in self._prompts)
                cache = self.model(torch.tensor([prompt[:done]])).cache if done else None
                self._prompts.append(prompt[:8])
            with dumpd.context(request_id=request_id):
                for _ in range(count):
                    (logits, cache), done = self.forward(torch.tensor([tokens[done:]]), cache), len(tokens)
                    tokens.append(self.choose(logits, tokens))
        return tokens[len(prompt) :]


def _handler_for(server):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
            status, answer = server.answer(self.command, self.path, self.headers, body)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        do_GET = do_POST

        def log_message(self, *_):
            pass

    return Handler
