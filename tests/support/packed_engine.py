"""A small engine that packs requests into steps, and random schedules for it with the features of a real one."""

from dataclasses import dataclass, field

import torch
from torch import nn

WIDTH, VOCABULARY, PAGE = 32, 256, 4


@dataclass
class Work:
    """One request's part of a step: its tokens from `start` on. The last `wrong` of them are drafts that fail."""

    request: str
    start: int
    ids: list
    wrong: int = 0


class Attention(nn.Module):
    """Its cache is keyed by each token's whole prefix, so that it is right however requests share and drop it."""

    def __init__(self):
        super().__init__()
        self.qkv, self.cache, self.prefixes = nn.Linear(WIDTH, 3 * WIDTH), {}, []

    def forward(self, x, positions):
        queries, keys, values = self.qkv(x).chunk(3, -1)
        keys, rows = keys + (positions[:, None] * torch.arange(WIDTH) / WIDTH).sin(), []
        for prefix, query, key, value in zip(self.prefixes, queries, keys, values, strict=True):
            self.cache[prefix] = torch.stack([key, value])
            seen = torch.stack([self.cache[prefix[:end]] for end in range(1, len(prefix) + 1)])
            rows.append((seen[:, 0] @ query).softmax(0) @ seen[:, 1])
        return torch.stack(rows)


class Engine(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.attention, self.head = nn.Embedding(VOCABULARY, WIDTH), Attention(), nn.Linear(WIDTH, WIDTH)
        self.eval()

    def forward(self, input_ids, positions, cu_seqlens=None, request_ids=None):
        return self.head(self.attention(self.embed(input_ids), positions))

    def serve(self, steps, *, tells=("cu_seqlens", "request_ids"), shifts=()):
        """`shifts` has, for some steps, what to add to the positions."""
        for number, step in enumerate(steps):
            places = [(work, at) for work in step for at in range(work.start, len(work.ids))]
            self.attention.prefixes = [tuple(work.ids[: at + 1]) for work, at in places]
            known = {
                "cu_seqlens": torch.tensor([0, *(len(work.ids) - work.start for work in step)]).cumsum(0),
                "request_ids": [work.request for work in step],
            }
            ids, positions = torch.tensor([(work.ids[at], at + dict(shifts).get(number, 0)) for work, at in places]).T
            self(input_ids=ids, positions=positions, **{name: known[name] for name in tells})


def alone(name, ids, prompt_length):
    return [
        [Work(name, 0, ids[:prompt_length])],
        *([Work(name, at, ids[: at + 1])] for at in range(prompt_length, len(ids))),
    ]


@dataclass
class _Request:
    name: str
    ids: list
    known: int
    """How many of its tokens have been given or sampled."""
    done: int = 0


@dataclass
class Scheduler:
    """`features` may hold `chunks`, `drafts`, `cache` and `preemption`."""

    chance: object
    features: frozenset
    _cached: set = field(default_factory=set)

    def steps_for(self, requests):
        """`requests` maps each name to its tokens and the length of its prompt."""
        waiting, running, steps = [_Request(name, *each) for name, each in requests.items()], [], []
        self.chance.shuffle(waiting)
        while waiting or running:
            while waiting and (not running or self.chance.random() < 0.4):
                running.append(request := waiting.pop())
                pages = (end for end in range(PAGE, request.known, PAGE) if tuple(request.ids[:end]) in self._cached)
                request.done = max(pages, default=0) if "cache" in self.features else 0
            if self.chance.random() < 0.3:
                self.chance.shuffle(running)
            steps.append([self._advance(each) for each in running])
            running = [each for each in running if each.done < len(each.ids)]
            if "preemption" in self.features and running and self.chance.random() < 0.15:
                waiting.insert(0, running.pop())
        return steps

    def _advance(self, request):
        start, drafts = request.done, []
        request.done = min(request.known, start + 5) if "chunks" in self.features else request.known
        if "drafts" in self.features and start + 1 == request.known:
            count = min(3, len(request.ids) - request.known)
            request.done += self.chance.randint(0, count)
            drafts = [token + 1 for token in request.ids[request.done : request.known + count]]
        request.known = max(request.known, request.done + 1)
        self._cached.update(tuple(request.ids[:end]) for end in range(PAGE, request.done + 1, PAGE))
        return Work(request.name, start, request.ids[: request.done] + drafts, len(drafts))
