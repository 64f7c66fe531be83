"""The pipeline on the real engine, with scripted models."""

import asyncio
import logging
import math
from contextlib import aclosing
from dataclasses import replace

import gguf
import pytest

from llamaserve.core.errors import (
    BadModelFile,
    ContextOverflow,
    InvalidRequest,
    LimitExceeded,
    QueueFull,
    UnknownModel,
)
from llamaserve.core.events import Accepted
from llamaserve.core.jobs import Prompt
from llamaserve.core.requests import ChatRequest, CompletionRequest, EmbedRequest, Message, Tool
from llamaserve.core.sampling import Sampling
from llamaserve.registry.pool.worker_process import WorkerProcess
from llamaserve.service.reply import fold
from llamaserve.service.request_log import RequestRecord, log_request
from llamaserve.service.service import Service
from llamaserve.settings import Settings
from tests.support.scripts import agent, chatml, turns
from tests.support.server import write_catalog

pytestmark = pytest.mark.anyio

WORDS = [f" w{i}" for i in range(40)]
CONTEXT = 256
PICKY = turns(
    "m.content", "'>'", guard="{% if 'secret' in m.content %}{{ raise_exception('I refuse ' ~ m.content) }}{% endif %}"
)


@pytest.fixture(scope="module")
async def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("service")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gguf.GGUFWriter, "add_name", add_sampling)
        chatml(*WORDS, context=CONTEXT).write(folder / "words.gguf")
    (folder / "cut.gguf").write_bytes((folder / "words.gguf").read_bytes()[:2000])
    call = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
    tuned = {"sampling": {"top_k": 7, "temperature": 0.3}, "max_tokens": 3, "overflow": "trim", "stop": " w9"}
    models = {
        "words": folder / "words.gguf",
        "tuned": {"path": folder / "words.gguf", **tuned},
        "endless": chatml("a", "b ", loop_from=0, context=32768),
        "agent": agent("<think>\n", "Hmm", " so", "\n</think>\n\n", call),
        "brooder": agent("<think>\n", "Hmm."),
        "picky": chatml("Yes", template=PICKY),
        "cut": folder / "cut.gguf",
        "remote": {"hf": "nobody/nothing", "context": 512},
    }
    async with Service(
        Settings(catalog=write_catalog(folder, models), cache_dir=folder / "cache", threads=1)
    ) as service:
        yield service


def add_sampling(writer, name):
    writer.add_float32("general.sampling.temp", 0.125)
    writer.add_int32("general.sampling.top_k", 3)
    writer.add_float32("general.sampling.top_p", 0.5)


@pytest.fixture
def jobs(monkeypatch):
    """The jobs that reach a worker."""
    seen, run = [], WorkerProcess.run
    monkeypatch.setattr(WorkerProcess, "run", lambda self, job, *to: seen.append(job) or run(self, job, *to))
    return seen


def chat(model="words", text="Hello", **fields):
    return ChatRequest(model=model, **{"messages": (Message("user", text),)} | fields)


async def ask(service, *arguments, **fields):
    return await fold(service.generate(chat(*arguments, **fields)))


def codes(reply):
    return [notice.code for notice in reply.notices]


def ending(reply):
    return reply.choices[0].finished.reason, reply.choices[0].finished.cause


async def requests_in(service, name, count):
    async with asyncio.timeout(60):
        while (await service.models.describe(name)).requests != count:
            await asyncio.sleep(0.01)


async def test_a_reply_runs_to_its_end(service):
    reply = await ask(service, None)
    assert (reply.model, reply.choices[0].text.split()) == ("words", "".join(WORDS).split())
    assert (ending(reply), codes(reply)) == (("stop", "end_token"), [])
    assert reply.usage.prompt_tokens == await service.count_tokens(chat())


async def test_sampling_comes_from_the_request_then_the_catalog_then_the_file(service, jobs):
    await ask(service, "tuned", sampling=Sampling(temperature=0.8))
    chosen = jobs[0].sampling
    assert (chosen.temperature, chosen.top_k, chosen.top_p, chosen.min_p) == (0.8, 7, 0.5, 0.05)


async def test_the_catalogs_limit_is_a_default_and_is_named_when_it_cuts(service):
    cut, longer = await ask(service, "tuned"), await ask(service, "tuned", max_tokens=5)
    assert (cut.usage.completion_tokens, ending(cut), codes(cut)) == (
        3,
        ("length", "max_tokens"),
        ["catalog_max_tokens"],
    )
    assert (longer.usage.completion_tokens, codes(longer)) == (5, [])


async def test_the_catalogs_stop_strings_hold_beside_the_requests(service):
    for ignore_eos in False, True:
        reply = await ask(service, "tuned", max_tokens=10**30, stop=("never",), ignore_eos=ignore_eos)
        assert reply.choices[0].text.endswith(" w8")


async def test_choices_have_seeds_of_their_own_and_count_each_prompt_once(service):
    request = CompletionRequest(model="words", prompts=(("abc",), ("de",)), choices=2, seed=2**64 - 1, max_tokens=20)
    request = replace(request, logit_bias={"x": 100, "y": 100}, sampling=Sampling(temperature=1, top_p=1))
    reply = await fold(service.generate(request))
    first, second, *others = [choice.text for choice in reply.choices]
    alone = await fold(service.generate(replace(request, choices=1, seed=request.seed + 1)))
    assert first != second == alone.choices[0].text and others == [first, second]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (5, 80)


async def test_bias_and_prediction_are_given_as_text(service, jobs):
    reply = await ask(service, logit_bias={"z": 100, 1: -math.inf}, prediction="ab", max_tokens=3)
    assert reply.choices[0].text == "zzz"
    assert jobs[0].prediction == Prompt(("ab",), add_bos=False)


async def test_ignore_eos_goes_past_the_end(service):
    reply = await ask(service, ignore_eos=True, max_tokens=60)
    assert (reply.usage.completion_tokens, ending(reply)) == (60, ("length", "max_tokens"))


async def test_ignore_eos_wins_over_a_bias_for_the_end(service):
    (end,) = await service.tokenize("words", Prompt(("<|im_end|>",)))
    reply = await ask(service, ignore_eos=True, max_tokens=2, logit_bias={end: 100, "<|im_end|>": 100})
    assert reply.choices[0].text == "".join(WORDS[:2])


async def test_a_prompt_must_leave_room_for_one_token(service):
    def complete(length):
        return service.generate(CompletionRequest(model="words", prompts=(("x" * length,),)))

    reply = await fold(complete(CONTEXT - 1))
    assert (reply.usage.completion_tokens, ending(reply), codes(reply)) == (
        1,
        ("length", "context_full"),
        ["context_full"],
    )
    for length in CONTEXT, 10**7:
        with pytest.raises(ContextOverflow):
            await anext(complete(length))


async def test_trim_drops_the_oldest_turns_and_says_so(service, jobs):
    turns = [Message(role, f"{role}{i}") for i in range(50) for role in ("user", "assistant")]
    messages = (Message("system", "rules"), *turns[:-1])
    reply = await ask(service, "tuned", messages=messages, max_tokens=50)
    prompt = "".join(jobs[0].prompts[0].parts)
    assert ("rules" in prompt, "user0" in prompt, "user48" in prompt) == (True, False, True)
    assert (CONTEXT - 50) // 3 < reply.usage.prompt_tokens <= CONTEXT - 50
    assert codes(reply) == ["history_trimmed"]
    assert codes(await ask(service, "tuned", messages=messages[:4], max_tokens=1)) == []
    for model, refused in ("words", messages), ("tuned", (*messages[:3], Message("user", "x" * CONTEXT))):
        with pytest.raises(ContextOverflow):
            await ask(service, model, messages=refused)


async def test_an_unknown_name_gets_the_default_only_when_asked(service, monkeypatch):
    with pytest.raises(UnknownModel, match="words"):
        await ask(service, "gpt-4")
    monkeypatch.setattr(service.settings, "unknown_model", "default")
    reply = await ask(service, "gpt-4")
    assert (reply.model, codes(reply)) == ("words", ["unknown_model"])


async def test_the_wrong_kind_of_model_is_named(service):
    with pytest.raises(InvalidRequest, match="needs an embedding model"):
        await service.encode(EmbedRequest(model="words", inputs=["a"]))


async def test_a_loop_and_an_empty_reply_are_explained(service):
    looped = await ask(service, "endless")
    assert (ending(looped), codes(looped)) == (("length", "loop"), ["loop"])
    assert codes(await ask(service, logit_bias={"<|im_end|>": 100})) == ["empty_reply"]
    assert codes(await ask(service, stop=(" w0",))) == ["empty_reply"]


async def test_a_call_and_a_limit_spent_thinking(service):
    tools = (Tool("f", "", {"type": "object"}),)
    assert ending(await ask(service, "agent", tools=tools))[0] == "tool_calls"
    assert codes(await ask(service, "agent", tools=tools, max_tokens=3)) == ["spent_on_thinking"]
    gave_up = await ask(service, "brooder")
    assert (ending(gave_up), codes(gave_up)) == (("stop", "end_token"), ["spent_on_thinking"])


async def test_half_a_character_is_mended_with_a_warning(service):
    assert codes(await ask(service, text="cut \ud83d and \0")) == ["invalid_unicode"]


async def test_a_full_queue_refuses_and_a_closed_reply_frees_its_place(service, monkeypatch):
    monkeypatch.setattr(service.settings, "max_queue", 1)
    async with aclosing(service.generate(chat("endless", loop_guard=False))) as running:
        assert isinstance(await anext(running), Accepted)
        with pytest.raises(QueueFull, match="max_queue"):
            await ask(service)
    await requests_in(service, "endless", 0)
    assert ending(await ask(service)) == ("stop", "end_token")


async def test_a_client_that_stops_reading_holds_no_model_and_loses_nothing(service):
    stalled = service.generate(chat())
    await anext(stalled)
    await requests_in(service, "words", 0)
    await service.models.unload("words")
    assert (await service.models.describe("words")).state == "on_disk"
    assert (await fold(stalled)).choices[0].text.endswith(WORDS[-1])


async def test_a_client_that_falls_too_far_behind_is_told_so(service, monkeypatch):
    monkeypatch.setattr(service.settings, "max_unread", 10_000)
    stalled = service.generate(chat("endless", loop_guard=False))
    await anext(stalled)
    await requests_in(service, "endless", 0)
    with pytest.raises(LimitExceeded, match="max_unread"):
        await fold(stalled)


async def test_cards_give_the_context_without_a_load(service):
    await service.models.unload("endless")
    card = await service.models.describe("endless")
    assert (card.state, card.context, card.info.kind) == ("on_disk", 32768, "chat")
    cards = {card.spec.name: card for card in await service.models.describe_all()}
    assert (cards["remote"].state, cards["remote"].context, cards["cut"].info) == ("not_downloaded", 512, None)
    assert (await service.models.describe("remote")).chat_format is None
    with pytest.raises(BadModelFile):
        await ask(service, "cut")


async def test_the_list_does_not_wait_for_a_load(service, monkeypatch):
    start, may_start = WorkerProcess.start, asyncio.Event()

    async def start_later(*arguments):
        await may_start.wait()
        return await start(*arguments)

    await service.models.unload("agent")
    monkeypatch.setattr(WorkerProcess, "start", start_later)
    load = asyncio.create_task(service.load("agent"))
    await requests_in(service, "agent", 1)
    assert [card.state for card in await service.models.describe_all() if card.spec.name == "agent"] == ["loading"]
    may_start.set()
    await load


async def test_the_log_has_one_line_a_request_and_no_prompt(service, caplog):
    await service.load("tuned")
    with caplog.at_level(logging.INFO, "llamaserve.service"):
        await ask(service, "tuned", "a secret")
    (line,) = [record.message for record in caplog.records if record.name.startswith("llamaserve.service")]
    assert line.startswith("tuned: 27 prompt tokens")
    assert all(part in line for part in ("3 reply tokens, ", "max_tokens", "[catalog_max_tokens]"))
    assert "secret" not in line


async def test_a_reply_of_one_token_takes_a_step_and_a_longer_one_has_its_speed_in_the_log(service, caplog):
    assert (await ask(service, max_tokens=1)).choices[0].finished.timings.reply_seconds > 0
    with caplog.at_level(logging.INFO, "llamaserve.service"):
        await ask(service, max_tokens=20)
    assert "20 reply tokens at" in caplog.text


async def test_a_templates_refusal_reaches_the_client_and_its_words_stay_out_of_the_log(service, caplog):
    with caplog.at_level(logging.DEBUG, "llamaserve"), pytest.raises(InvalidRequest, match="I refuse my secret plan"):
        await ask(service, "picky", "my secret plan")
    assert "picky: refused, invalid_request in messages: The chat template refuses this conversation" in caplog.messages
    assert "secret plan" not in caplog.text  # the engine logs the template, which has only the first word


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        ("`tool_choice` names 'a secret', but the tools are: f.", "`tool_choice` names ..., but the tools are"),
        ('The grammar has no rule "a secret', "The grammar has no rule"),
    ],
)
def test_a_refusal_is_logged_with_its_reason_and_without_what_it_quotes(caplog, message, reason):
    log_request(RequestRecord(True, "m", error=InvalidRequest(message, "field")))
    assert caplog.messages == [f"m: refused, invalid_request in field: {reason}"]
    assert "secret" not in caplog.text
