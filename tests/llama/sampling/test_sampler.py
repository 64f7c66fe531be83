"""Sampling, grammars and thinking budgets, on the real engine."""

import json
import math

import pytest

from llamaserve.chat.schemas.compiler import styled
from llamaserve.core.errors import ContextOverflow, InvalidRequest
from llamaserve.core.jobs import Ending, Grammar, ThinkingBlock, Triggers
from llamaserve.core.sampling import Sampling
from tests.support.random_models import CLOSER, write_random_model
from tests.support.running import job_of, running
from tests.support.scripts import chatml

ASCII_ONLY = dict.fromkeys(range(128, 256), -math.inf)
RECORD = {
    "type": "object",
    "properties": {"is_express_delivery": {"type": "boolean"}, "colour": {"enum": ["red", "blue"]}},
    "required": ["is_express_delivery", "colour"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_random_model(tmp_path_factory.mktemp("random") / "model.gguf", "llama")


@pytest.fixture(scope="module")
def engine(model):
    with running(model, context=256, speculation=False) as engine:
        yield engine


def job(**fields):
    defaults = {"prompt": [1, 2, 3], "max_tokens": 80, "seed": 1, "logit_bias": ASCII_ONLY}
    return job_of(id=0, **defaults | fields)


def schema(value, **options):
    return Grammar(lark="start: @answer", schemas={"answer": styled(value)}, **options)


def test_a_seed_repeats_a_reply(engine):
    texts = [engine.reply(job(seed=seed)).text for seed in (-1, -1, 2**64)]
    assert texts[0] == texts[1] != texts[2]


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1e-40},
        {"temperature": 2},
        {"top_k": 3},
        {"top_p": 0},
        {"min_p": 1},
        {"typical_p": 0.2},
        {"top_n_sigma": 0.1},
        {"presence_penalty": 2},
        {"frequency_penalty": -2},
        {"repeat_penalty": 5, "repeat_last_n": -1},
        {"dry_multiplier": 5, "dry_allowed_length": 0},
        {"xtc_probability": 1, "xtc_threshold": 0.02},
        {"dynatemp_range": 0.7},
        {"mirostat": 1, "mirostat_tau": 1},
        {"mirostat": 2, "mirostat_tau": 1},
    ],
    ids=str,
)
def test_each_setting_changes_the_reply(engine, settings):
    assert engine.reply(job(sampling=Sampling(**settings))).text != engine.reply(job()).text


def test_a_reply_without_a_call_is_the_one_that_it_would_be_without_tools(engine):
    grammar = Grammar('start: "never"', is_calls=True, triggers=Triggers("(?=never)", "(?=never)"))
    sampling = Sampling(repeat_penalty=1.3)
    assert engine.reply(job(grammar=grammar, sampling=sampling)).text == engine.reply(job(sampling=sampling)).text


def test_logprobs_come_from_the_raw_logits(engine):
    plain = engine.reply(job(max_tokens=1, top_logprobs=259)).logprobs[0]
    biased = engine.reply(job(max_tokens=1, top_logprobs=0, logit_bias={97: 100})).logprobs[0]
    assert sum(math.exp(token.logprob) for token in plain.top) == pytest.approx(1, abs=1e-4)
    assert (biased.id, biased.top) == (97, ())
    assert biased.logprob == pytest.approx(next(token.logprob for token in plain.top if token.id == 97), abs=0.01)


def test_forced_text_takes_no_steps_and_changes_nothing(model, engine):
    with running(model) as speculating:
        quick = speculating.reply(job(grammar=schema(RECORD)))
    slow = engine.reply(job(grammar=schema(RECORD)))
    assert quick.text == slow.text == json.dumps(json.loads(slow.text))
    assert (quick.steps, quick.finish.cause) == (2, "grammar")


def test_gbnf_may_end_with_the_model_s_own_token(engine):
    grammar = Grammar(gbnf='root ::= "n" [0-9]+')
    reply = engine.reply(job(grammar=grammar, ending=Ending(frozenset([CLOSER])), logit_bias={CLOSER: 100}))
    assert reply.text[0] == "n" and reply.text[1:].isdigit() and reply.finish.cause == "end_token"


def test_banning_all_that_a_grammar_allows_fails_that_reply_alone(engine):
    bans = dict.fromkeys(b"ab", -math.inf)
    assert engine.reply(job(grammar=Grammar(gbnf='root ::= "a" | "b"'), logit_bias=bans)).error.param == "logit_bias"
    assert engine.reply(job()).finish.cause == "max_tokens"


def test_a_grammar_that_fails_midway_is_an_error_and_not_an_end(engine):
    reply = engine.reply(job(grammar=schema({"$ref": "#"}), ending=Ending(frozenset([CLOSER]))))
    assert "could not be held" in reply.error.message


def test_xtc_never_takes_a_token_that_the_grammar_forbids(engine):
    sampling = Sampling(xtc_probability=1, xtc_threshold=0, min_p=0, top_p=1)
    assert engine.reply(job(grammar=schema(RECORD), sampling=sampling)).finish.cause == "grammar"


def test_a_dynamic_temperature_near_zero_takes_the_likeliest_token(engine):
    sampling = Sampling(dynatemp_range=1, dynatemp_exponent=10, min_p=0, top_p=1)
    assert engine.reply(job(sampling=sampling, logit_bias={97: 12, 98: 30})).text == "b" * 80


@pytest.mark.parametrize("budget", [0, 5])
def test_a_spent_budget_closes_the_thinking_and_the_schema_follows(engine, budget):
    thinking = ThinkingBlock("<think>", "</think>", starts_inside=True, budget=budget)
    reply = engine.reply(job(thinking=thinking, grammar=schema(RECORD, lead="=")))
    assert budget <= len(reply.reasoning) <= 2 * budget
    assert json.loads(reply.text.strip().removeprefix("="))["colour"] in ("red", "blue")


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"grammar": schema({"type": "array", "uniqueItems": True})}, "uniqueItems"),
        ({"grammar": schema({"$ref": "#/$defs/missing"})}, "missing"),
        ({"grammar": schema({"$ref": "other.json"})}, "other.json"),
        ({"grammar": schema({"not": {"type": "null"}, "x-guidance": {"lenient": True}})}, "not"),
        ({"grammar": Grammar(gbnf="root ::= (")}, "GBNF"),
        ({"grammar": Grammar(gbnf="root ::= " + '"a"? ' * 3000)}, "limit is 2000"),
        ({"grammar": Grammar(gbnf='root ::= "a"\n' * 1001)}, "limit is 1000"),
        ({"prompt": [259]}, "259"),
        ({"prompt": []}, "empty"),
        ({"logit_bias": {-1: 1}}, "logit_bias"),
    ],
)
def test_a_bad_job_is_refused_by_name(engine, fields, named):
    with pytest.raises(InvalidRequest, match=named):
        engine.reply(job(**fields))


def test_the_last_cell_of_the_context_is_usable(engine):
    assert engine.reply(job(prompt=[1] * 255)).finish.cause == "context_full"
    with pytest.raises(ContextOverflow):
        engine.reply(job(prompt=[1] * 256))


def test_logprobs_give_away_no_part_of_a_stop_string(tmp_path):
    chatml("one", " E", "N", "D", " two").write(tmp_path / "model.gguf")
    with running(tmp_path / "model.gguf") as engine:
        reply = engine.reply(job(stop=(" END",), top_logprobs=0))
    assert [token.piece for token in reply.logprobs] == [b"one"]
