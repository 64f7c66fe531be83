"""Workloads that need a model, a template or settings of their own, and so start their own servers."""

import functools
import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks import hybrid
from benchmarks.race import Bench, Result, print_row, race
from benchmarks.servers import TUNED, llama_server, llamaserve
from benchmarks.workloads import Server, Timing, document, edit, essay, long_chat, long_prompt, ms_per_token, prose
from scripts.published_models import CACHE, real_model

RETHINKS = Path(__file__).with_name("rethinks.jinja")
RESTART_CHARACTERS = 8500  # about 2,000 tokens
ENDLESS = {"extra_body": {"ignore_eos": True}}


def _hybrid(*, mtp: bool = False, noise: float | None = None) -> Path:
    path = CACHE / f"hybrid-mtp{mtp:d}-noise{noise}.gguf"
    if not path.exists():
        hybrid.write(path.with_suffix(".part"), hybrid.add_smollm2_vocabulary, mtp=mtp, noise=noise).rename(path)
    return path


def _raw(server: Server, prompt: list[int], max_tokens: int) -> float:
    """ms for each token after the first"""
    stream = server.client.completions.create(
        model=server.model, prompt=prompt, max_tokens=max_tokens, temperature=0, stream=True, **ENDLESS
    )
    arrivals = [time.perf_counter() for chunk in stream if chunk.choices]
    return 1000 * (arrivals[-1] - arrivals[0]) / (max_tokens - 1)


def _native(server: Server, route: str, **body: object) -> dict:
    return server.client.post(route, body=body, cast_to=object)


def hybrid_copy(bench: Bench) -> None:
    @functools.cache
    def walk(start: int) -> dict:
        options = {"temperature": 0, "ignore_eos": True, "return_tokens": True}
        return _native(servers[0], "/completion", prompt=[start], n_predict=220, **options)

    def hybrid_copy(server: Server, rng: random.Random) -> float:
        """ms a token: the model walks its ring again, along 200 tokens that are in its prompt"""
        start = rng.randrange(1000, 40000)
        return _raw(server, [start, *walk(start)["tokens"], start], 200)

    def hybrid_rough_copy(server: Server, rng: random.Random) -> float:
        """The same, with the walk tokenised anew from its text, which splits a word differently every few tokens"""
        start = rng.randrange(1000, 40000)
        respelled = _native(servers[0], "/tokenize", content=walk(start)["content"])["tokens"]
        return _raw(server, [start, *respelled, start], 200)

    model = _hybrid(noise=0)
    with (
        llamaserve(model, bench.cache, loop_guard=False) as ours,
        llama_server(bench.peer, model) as peer,
        llama_server(bench.peer, model, *TUNED) as tuned,
    ):
        servers = [ours.server, peer.server, tuned.server]
        for workload in (hybrid_copy, hybrid_rough_copy):
            print_row(race(workload, servers, 2 * bench.rounds, bench.seed))


def next_turn(bench: Bench) -> None:
    def next_turn(server: Server, rng: random.Random) -> float:
        """ms to the first token: a follow-up, 3 s after a long reply, on a template that drops earlier reasoning"""
        text = f"{essay(rng)} Reference {rng.getrandbits(30)}."
        reply = server.chat(text, 300, **ENDLESS).text
        time.sleep(3)
        history = [{"role": "user", "content": text}, {"role": "assistant", "content": reply}]
        return 1000 * server.chat("Give it a title.", 1, history=history).seconds

    with (
        llamaserve(bench.model, bench.cache, template=RETHINKS) as ours,
        llama_server(bench.peer, bench.model, "--chat-template-file", str(RETHINKS)) as peer,
    ):
        print_row(race(next_turn, [ours.server, peer.server], bench.rounds, bench.seed))


def first_edits(bench: Bench) -> None:
    """The first 20 requests after a start, before the worker knows what its steps cost."""
    with llamaserve(bench.model, bench.cache) as ours, llama_server(bench.peer, bench.model) as peer:
        print_row(Result("first_edits", race(edit, [ours.server, peer.server], 20, bench.seed).times))


def large_model(bench: Bench) -> None:
    """A model of the size that people chat with. llama-server takes some minutes to prefill the long chat."""
    model = real_model("HuggingFaceTB/SmolLM3-3B:Q4_K_M")
    with llamaserve(model, bench.cache) as ours, llama_server(bench.peer, model) as peer:
        for workload in (prose, long_prompt, long_chat):
            result = race(workload, [ours.server, peer.server], min(bench.rounds, 3), bench.seed)
            print_row(Result(f"{result.workload}, SmolLM3-3B", result.times))


def _drafting(bench: Bench, name: str, model: Path, flags: tuple[str, ...], **keys: object) -> None:
    """Prose with a drafter that is free to stay out of the way, and then with one that has to draft."""
    with (
        llamaserve(model, bench.cache, **keys) as ours,
        llama_server(bench.peer, model) as peer,
        llama_server(bench.peer, model, *flags) as tuned,
    ):
        print_row(Result(name, race(prose, [ours.server, peer.server, tuned.server], bench.rounds, bench.seed).times))


def _always(bench: Bench, name: str, model: Path, **keys: object) -> None:
    rng = random.Random(bench.seed)
    with llamaserve(model, bench.cache, speculation="always", **keys) as ours:
        options = {"temperature": 0.8, "top_p": 0.95}
        replies = [ours.server.chat(essay(rng), 128, seed=rng.getrandbits(30), **options) for _ in range(bench.rounds)]
    tokens, kept, lost = (sum(getattr(r, field) for r in replies) for field in ("tokens", "kept_drafts", "lost_drafts"))
    speed = statistics.median(map(ms_per_token, replies))
    steps = f"{tokens / (tokens - kept):.2f} tokens a step, {kept / (kept + lost):.0%} kept"
    print(f"{name}, always: {steps}, {speed:.1f} ms a token")


def draft_model(bench: Bench) -> None:
    model, draft = (
        real_model("HuggingFaceTB/SmolLM2-1.7B-Instruct:Q4_K_M"),
        real_model("HuggingFaceTB/SmolLM2-135M-Instruct"),
    )
    _drafting(bench, "draft_model", model, ("--spec-type", "draft-simple", "--model-draft", str(draft)), draft=draft)
    _always(bench, "draft_model", model, draft=draft)


def mtp_head(bench: Bench) -> None:
    _drafting(bench, "mtp_head", _hybrid(mtp=True), ("--spec-type", "draft-mtp"))
    _always(bench, "mtp_head without noise", _hybrid(mtp=True, noise=0))


def restart(bench: Bench) -> None:
    """ms to the first token of a long prompt: from the disk cache after a restart, against our own cold time."""
    rng, warm, cold = random.Random(bench.seed), [], []
    for _ in range(min(bench.rounds, 3)):
        text = document(rng, RESTART_CHARACTERS)
        for times in (cold, warm):
            with llamaserve(bench.model, bench.cache, "--disk-cache", "1GiB") as racer:
                times.append(1000 * racer.server.chat("Summarise.", 1, text).seconds)
    print_row(Result("restart, against our own cold time", [warm, cold]))


def trimmed_chat(bench: Bench) -> None:
    rng, history, replies = random.Random(bench.seed), [], []
    with llamaserve(bench.model, bench.cache, context=2048, overflow="trim") as ours:
        for _ in range(50):
            replies.append(ours.server.chat(text := document(rng, 300), 32, history=history, **ENDLESS))
            history += [{"role": "user", "content": text}, {"role": "assistant", "content": replies[-1].text}]
    print(f"trimmed_chat: {statistics.fmean(reply.cached for reply in replies[20:]):.0%} of the last 30 prompts cached")


def hybrid_questions(bench: Bench) -> None:
    def ask(question: str) -> Timing:
        return ours.server.chat(f"{text}\n\n{question}", 8)

    text = document(random.Random(bench.seed), 6000)
    with llamaserve(_hybrid(), bench.cache) as ours:
        _, second, third = map(ask, ("What is the title?", "What are the key words?", "Summarise it."))
    print(f"hybrid_questions: {second.cached:.0%} of the second prompt cached, and {third.cached:.0%} of the third")


SCENARIOS: dict[str, Callable[[Bench], None]] = {
    each.__name__: each
    for each in (
        large_model,
        hybrid_copy,
        next_turn,
        first_edits,
        draft_model,
        mtp_head,
        restart,
        trimmed_chat,
        hybrid_questions,
    )
}
