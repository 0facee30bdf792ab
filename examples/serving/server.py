"""A server's loop for a language model: a paged cache, shared prefixes, chunked prefill and graphs.

    pip install transformers
    python examples/serving/server.py "The keel of a ship is" "The mast of a ship is"

Each step packs the next token of every running request, and chunks of new prompts, into one row.
Only attention looks across tokens, so the rest of the model runs as transformers wrote it.
Decoding is greedy. To serve over a network, call `submit` and `step` from your own event loop.
"""

import argparse
import itertools
import time
from collections import deque
from dataclasses import dataclass, field

import torch
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import torchkeel
from torchkeel.attention import PagedCache, mods, varlen_attn

PAGE = 16  # Tokens.
ATTENTION = "torchkeel_server"  # It has no mask function, so transformers makes no masks.


@dataclass(eq=False)
class Request:
    prompt: list[int]
    max_new_tokens: int
    output: list[int] = field(default_factory=list)
    cached: int = 0  # How many of its tokens have their keys and values in the cache.
    reused: int = 0  # How many of those came from another request.
    finished_at: int | None = None  # The number of its last step.

    @property
    def tokens(self):
        return self.prompt + self.output

    @property
    def longest(self):
        """What it may have to cache. Its last token is never fed back."""
        return len(self.prompt) + self.max_new_tokens - 1

    @property
    def is_running(self):
        return self.finished_at is None


def pages_for(tokens):
    return -(-tokens // PAGE)


def common_length(first, second):
    pairs = zip(first, second, strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


class Runner:
    """Runs the model on a packed step, and owns each layer's cache."""

    def __init__(self, model, slots, max_length, pages, step_tokens):
        config = model.config.get_text_config()
        kinds = set(getattr(config, "layer_types", None) or ())
        if kinds - {"full_attention", "sliding_attention"} or not model.is_backend_compatible():
            raise ValueError(f"{config.model_type} models need more than plain attention")
        AttentionInterface.register(ATTENTION, attend)
        model.set_attn_implementation(ATTENTION)
        self.model, self.step_tokens = model.eval(), step_tokens
        self.sizes = {"batch": slots, "max_length": max_length, "pages": pages, "page_size": PAGE}
        self.caches, self.graphs = {}, {}
        self.graph_memory = torch.cuda.graph_pool_handle() if model.device.type == "cuda" else None

        # A graph reads its inputs from fixed addresses. In one tensor, they take one copy a step.
        sizes = [step_tokens, step_tokens, slots + 1]
        self.inputs = torch.zeros(sum(sizes), dtype=torch.int64, device=model.device)
        self.tokens, self.positions, self.boundaries = self.inputs.split(sizes)
        self.forward(1)  # In its first call, each layer makes a cache that fits it.

    @torch.no_grad()
    def forward(self, size):
        """The token that follows each slot's last one."""
        logits = self.model(
            input_ids=self.tokens[None, :size],
            position_ids=self.positions[None, :size],
            logits_to_keep=(self.boundaries[1:] - 1).clamp(min=0),
            use_cache=False,
            runner=self,
        ).logits
        return logits[0].argmax(1)

    def run(self, chunks, starts):
        """Slot `i` brings the tokens `chunks[i]`, of which the first has position `starts[i]`."""
        tokens = [token for chunk in chunks for token in chunk]
        positions = [
            x + i for x, chunk in zip(starts, chunks, strict=True) for i in range(len(chunk))
        ]
        boundaries = [0, *itertools.accumulate(map(len, chunks))]
        # Attention ignores the tokens after the last boundary, so a few sizes serve every step.
        size = min(1 << (len(tokens) - 1).bit_length(), self.step_tokens)
        if self.graph_memory and size not in self.graphs:
            self.capture(size)
        padding = [0] * (self.step_tokens - len(tokens))
        self.inputs.copy_(torch.tensor(tokens + padding + positions + padding + boundaries))
        if size not in self.graphs:
            return self.forward(size).tolist()
        graph, result = self.graphs[size]
        graph.replay()
        torchkeel.check()  # A replay cannot raise by itself.
        return result.tolist()

    def capture(self, size):
        self.inputs.zero_()  # Every slot is then empty, so the run that compiles changes no cache.
        self.forward(size)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self.graph_memory):
            self.graphs[size] = graph, self.forward(size)


def attend(layer, query, key, value, mask, *, runner, scaling=None, **options):
    """What the model's layers call. The tensors are `[1, heads, tokens, dimension]`."""
    if any(options.get(name) is not None for name in ("s_aux", "position_bias", "indices")):
        raise ValueError(f"{type(layer).__name__} needs more than plain attention")
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    if layer not in runner.caches:
        sizes = {"key_heads": key.size(1), "head_dim": key.size(2), "value_dim": value.size(2)}
        runner.caches[layer] = PagedCache(
            **runner.sizes, **sizes, dtype=key.dtype, device=key.device
        )
        return value.new_zeros(1, *query.shape[:2], value.size(2)), None

    cache = runner.caches[layer]
    cache.append(key, value, cu_seq=runner.boundaries)
    window, cap = options.get("sliding_window"), options.get("softcap")
    output = varlen_attn(
        query,
        cache.key.transpose(1, 2),
        cache.value.transpose(1, 2),
        runner.boundaries,
        seqused_k=cache.lengths,
        block_table=cache.page_table,
        scale=scaling,
        window_size=(window - 1 if window else -1, 0),
        score_mod=mods.soft_cap(cap) if cap else None,
        enable_gqa=True,
    )
    return output[None], None


class Server:
    """Decides what each step computes.

    A request gets a slot, and all the pages that it may need, before it starts. So it never has to
    be interrupted. Once finished it stays, as a prefix for others, until its room is needed.
    """

    def __init__(self, model, *, slots=16, max_length=1024, pages=512, step_tokens=256):
        if step_tokens < slots:
            raise ValueError(f"step_tokens must be at least slots, {slots}, got {step_tokens}")
        limit = getattr(model.config, "max_position_embeddings", max_length)
        self.max_length = min(max_length, limit, pages * PAGE)
        self.runner = Runner(model, slots, self.max_length, pages, step_tokens)
        self.caches = list(self.runner.caches.values())  # They all hand out the same pages.
        self.vocabulary = model.get_input_embeddings().num_embeddings
        ends = model.generation_config.eos_token_id
        self.ends = set(ends if isinstance(ends, list) else [ends])
        self.slots = [None] * slots
        self.waiting = deque()
        self.steps = 0

    def submit(self, prompt, max_new_tokens):
        """Queues a list of tokens. The `output` of the returned request grows as steps are made."""
        request = Request(list(prompt), max_new_tokens)
        if not request.prompt or not all(0 <= token < self.vocabulary for token in request.prompt):
            raise ValueError(f"a prompt must be one or more tokens below {self.vocabulary}")
        if max_new_tokens < 1 or request.longest > self.max_length:
            raise ValueError(
                f"a request must ask for new tokens, and fit in {self.max_length}, got "
                f"{len(request.prompt)} tokens and {max_new_tokens} new ones"
            )
        self.waiting.append(request)
        return request

    @property
    def is_busy(self):
        return bool(self.waiting) or any(request and request.is_running for request in self.slots)

    def step(self):
        """Runs the model once, and returns the requests that got a token."""
        while self.waiting and self.admit(self.waiting[0]):
            self.waiting.popleft()
        chunks = self.schedule()
        if not any(chunks):
            return []
        starts = [request.cached if request else 0 for request in self.slots]
        following = self.runner.run(chunks, starts)
        self.steps += 1
        advanced = []
        for request, chunk, token in zip(self.slots, chunks, following, strict=True):
            if not chunk:
                continue
            request.cached += len(chunk)
            if request.cached >= len(request.prompt):
                request.output.append(token)
                advanced.append(request)
                if token in self.ends or len(request.output) == request.max_new_tokens:
                    request.finished_at = self.steps
        return advanced

    def schedule(self):
        """Each slot's tokens. The shortest go first, so a long prompt never stalls decoding."""
        pending = [x.tokens[x.cached :] if x and x.is_running else [] for x in self.slots]
        room = self.runner.step_tokens
        for chunk in sorted(pending, key=len):
            del chunk[room:]
            room -= len(chunk)
        return pending

    def admit(self, request):
        """Starts a request if there is room for it, and says whether it did."""
        if None not in self.slots and not self.evict():
            return False
        while True:
            source, length = self.longest_prefix(request)
            if source is not None and self.slots[source].cached < length:
                return False  # It is about to be cached, which is sooner than computing it twice.
            if pages_for(request.longest) - length // PAGE <= self.caches[0].free_pages:
                break
            if not self.evict():
                return False
        slot = self.slots.index(None)
        for cache in self.caches:
            if source is not None:
                cache.share_prefix(source, slot, length)
            cache.reserve(slot, request.longest)
        request.cached = request.reused = length
        self.slots[slot] = request
        return True

    def longest_prefix(self, request):
        """The slot that starts with most of the prompt, in whole pages, and how many tokens."""
        best = None, 0
        for slot, other in enumerate(self.slots):
            if other is not None:
                # The prompt's last token has to run in any case, to give the first new one.
                known = other.tokens[: max(other.cached, len(other.prompt))]
                length = common_length(known, request.prompt[:-1]) // PAGE * PAGE
                best = (slot, length) if length > best[1] else best
        return best

    def evict(self):
        """Frees the slot that finished first, and says whether there was one."""
        finished = [request for request in self.slots if request and not request.is_running]
        if finished:
            slot = self.slots.index(min(finished, key=lambda request: request.finished_at))
            for cache in self.caches:
                cache.release(slot)
            self.slots[slot] = None
        return bool(finished)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("prompts", nargs="+")
    add("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name on the Hub, or a folder")
    add("--prefix", default="", help="a text that goes before every prompt")
    add("--new-tokens", type=int, default=32, help="the most to generate for a prompt")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=["cpu", "cuda"])
    options = parser.parse_args(arguments)

    dtype = torch.bfloat16 if options.device == "cuda" else torch.float32
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype).to(options.device)
    server = Server(model)
    try:
        prompts = [tokenizer.encode(options.prefix + prompt) for prompt in options.prompts]
        requests = [server.submit(prompt, options.new_tokens) for prompt in prompts]
    except ValueError as error:
        parser.error(str(error))

    began = time.perf_counter()
    while server.is_busy:
        server.step()
    seconds = time.perf_counter() - began
    for prompt, request in zip(options.prompts, requests, strict=True):
        print(f"{prompt!r} -> {tokenizer.decode(request.output)!r}")
    made, reused = sum(len(x.output) for x in requests), sum(x.reused for x in requests)
    print(f"{made} new tokens in {server.steps} steps and {seconds:.1f} s, {reused} tokens reused")


if __name__ == "__main__":
    main()
