"""Sends a model server one greedy request under a given id, in the form that its engine takes."""

import json
import os
import re
import secrets
import uuid
from dataclasses import dataclass
from typing import Any

import httpx

from dumpd_client._errors import DumpClientError, InvalidRequestError
from dumpd_client._operations import Operation, ServerRequest

ANSWER_SECONDS = 300.0
_KEY_VARIABLES = {"target": ("OPENAI_API_KEY",), "baseline": ("DUMPD_BASELINE_API_KEY", "OPENAI_API_KEY")}
_MAX_QUOTED = 400

Prompt = str | list[int]


@dataclass(frozen=True)
class Answer:
    """What a server generated. Only vLLM and SGLang give the ids."""

    text: str
    prompt_tokens: int | None
    new_tokens: int | None
    prompt_ids: list[int] | None = None
    new_ids: list[int] | None = None


class Server:
    """One model server. Its API key goes only into a header, and only once the server has asked for one."""

    def __init__(self, role: str, url: str) -> None:
        self.role, self.url = role, _base_url(role, url)
        self.engine, self.model = "", ""
        self.fixes_length = False
        """Whether it is told to go on past the end of its text."""
        self._variable = next((name for name in _KEY_VARIABLES[role] if os.environ.get(name)), _KEY_VARIABLES[role][0])
        self._key = os.environ.get(self._variable, "").strip()
        self._wants_key = self._only_chats = False
        if not re.fullmatch(r"[!-~]*", self._key):
            raise DumpClientError(f"{self._variable} is not one word of ASCII characters. Check that it holds the key.")

    @property
    def takes_ids(self) -> bool:
        return self.engine in ("vllm", "sglang")

    def connect(self, model: str | None) -> Operation[None]:
        """Learns the engine and the model's name. A server need not list its models."""
        status, text = yield from self._send("GET", "/v1/models")
        try:
            cards = {str(card["id"]): card for card in json.loads(text)["data"]} if status == 200 else {}
        except (ValueError, TypeError, KeyError):
            cards = {}
        # An adapter has a parent, and `transformers serve` also lists what it could load.
        served = [name for name, card in cards.items() if not card.get("parent")]
        served = [name for name in served if cards[name].get("status") != {"value": "unloaded"}] or served
        if model is None and len(served) > 1:
            names = self._quoted(", ".join(served))
            raise InvalidRequestError(400, f"The {self.role} serves several models: {names}. Choose one with --model.")
        has_its_own_name = self.role == "baseline" and model not in cards and len(served) == 1
        self.model = model if model is not None and not has_its_own_name else next(iter(served), "")
        self.engine = next((str(card.get("owned_by")) for card in cards.values()), "")

    def complete(self, prompt: Prompt, count: int, request_id: str) -> Operation[Answer]:
        path, body = self.request_for(prompt, count, request_id)
        status, text = yield from self._send("POST", path, body, request_id)
        if status in (404, 405) and path == "/v1/completions":
            chat = yield from self._send("POST", "/v1/chat/completions", _as_chat(body), request_id)
            if chat[0] not in (404, 405):
                self._only_chats, (status, text) = True, chat
        if status != 200:
            raise DumpClientError(f"The {self.role} at {self.url}{path} answered {status}: {self._quoted(text)}")
        try:
            return self._read(json.loads(text))
        except (ValueError, TypeError, LookupError, AttributeError):
            raise DumpClientError(
                f"The {self.role} at {self.url}{path} answered with no completion: {self._quoted(text)}. "
                "Give the URL of an OpenAI-compatible server."
            ) from None

    def request_for(self, prompt: Prompt, count: int, request_id: str) -> tuple[str, dict[str, Any]]:
        # A new salt keeps the request from meeting any cached prefix. A model's own defaults may set a penalty.
        salt = {"cache_salt": uuid.uuid4().hex}
        greedy = {"temperature": 0, "repetition_penalty": 1.0, "ignore_eos": self.fixes_length}
        if self.engine == "sglang":
            given = {"text" if isinstance(prompt, str) else "input_ids": prompt, "rid": request_id}
            sampling = {**greedy, "max_new_tokens": count}
            return "/generate", {**given, **salt, "sampling_params": sampling, "return_prompt_token_ids": True}
        # Other servers may refuse any field that OpenAI's API lacks.
        body: dict[str, Any] = {"model": self.model} if self.model else {}
        body |= {"prompt": prompt, "max_tokens": count, "temperature": 0, "frequency_penalty": 0}
        if self._only_chats:
            return "/v1/chat/completions", _as_chat(body)
        return "/v1/completions", body | ({**salt, **greedy, "return_token_ids": True} if self.engine == "vllm" else {})

    def _read(self, answer: Any) -> Answer:
        if self.engine == "sglang":
            choice, usage, new_ids = answer, answer["meta_info"], answer.get("output_ids")
        else:
            choice, usage = answer["choices"][0], answer.get("usage") or {}
            new_ids = choice.get("token_ids")
        text = self._without_key((choice["message"]["content"] if self._only_chats else choice["text"]) or "")
        counts = (int(usage[key]) if usage.get(key) else None for key in ("prompt_tokens", "completion_tokens"))
        return Answer(text, next(counts), next(counts), choice.get("prompt_token_ids"), new_ids)

    def _send(
        self, method: str, path: str, body: dict[str, Any] | None = None, request_id: str | None = None
    ) -> Operation[tuple[int, str]]:
        headers = {"X-Request-Id": request_id} if request_id else {}
        headers |= {"Authorization": f"Bearer {self._key}"} if self._wants_key else {}
        try:
            status, text = yield ServerRequest(method, self.url + path, body, headers, ANSWER_SECONDS)
        except DumpClientError as error:  # A reply that is no HTTP is quoted in it.
            raise type(error)(self._without_key(str(error))) from None
        if status not in (401, 403):
            return status, text
        if self._key and not self._wants_key:
            self._wants_key = True
            return (yield from self._send(method, path, body, request_id))
        if method == "GET":  # A gateway may let a key generate, and not list the models.
            return status, text
        remedy = f"It refuses the key in {self._variable}." if self._key else f"Put its API key in {self._variable}."
        raise DumpClientError(f"The {self.role} at {self.url} answered {status}. {remedy}")

    def _quoted(self, text: str) -> str:
        return repr(self._without_key(text)[:_MAX_QUOTED])

    def _without_key(self, text: str) -> str:
        """A server's error may repeat the request's headers."""
        for spelling in (self._key, json.dumps(self._key)[1:-1]) if self._wants_key else ():
            text = text.replace(spelling, "***")
        return text


def with_new_prefix(prompt: str) -> str:
    """It takes the place of an earlier one, so that the tokens keep their positions."""
    return f"{secrets.randbelow(10**9):09} {re.sub(r'^[0-9]{9} ', '', prompt)}"


def _as_chat(body: dict[str, Any]) -> dict[str, Any]:
    rest = {key: value for key, value in body.items() if key != "prompt"}
    return {**rest, "messages": [{"role": "user", "content": body["prompt"]}]}


def _base_url(role: str, url: str) -> str:
    """No error repeats the URL, since a refused one may hold a secret."""
    try:
        parsed = httpx.URL(url if "://" in url else f"http://{url}")
    except httpx.InvalidURL:
        parsed = httpx.URL()
    if parsed.scheme not in ("http", "https") or not parsed.host:
        raise InvalidRequestError(400, f"The {role} is not a server's URL. Give one like http://HOST:8000.")
    if parsed.userinfo or parsed.query or parsed.fragment:
        raise InvalidRequestError(
            400, f"The {role}'s URL has a password or a query. Leave that out, and put an API key in OPENAI_API_KEY."
        )
    return re.sub(r"(/v1(/(chat/)?completions)?|/generate)?/*$", "", str(parsed), count=1)
