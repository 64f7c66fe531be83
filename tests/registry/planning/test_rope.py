import pytest

from llamaserve.core.errors import ModelUnavailable
from llamaserve.core.model.info import ModelInfo, VocabularyInfo
from llamaserve.core.model.spec import ModelSpec, Rope
from llamaserve.registry.planning.rope import overrides, rope_notices

YARN = Rope(scaling="yarn", factor=4, original_context=2048)


def info(kind="chat", **facts):
    return ModelInfo("llama", kind, 8192, VocabularyInfo(1, {}), **facts)


def notices(model, context, **rope):
    return {
        notice.code: notice.message for notice in rope_notices(ModelSpec(name="m", rope=Rope(**rope)), model, context)
    }


@pytest.mark.parametrize("model", [info(), info(rope=YARN), info(positions="long_rope")])
def test_rope_is_never_changed_unasked(model):
    assert overrides(Rope(), model, 10**6) == Rope()


def test_yarn_takes_its_factor_from_the_context():
    assert overrides(Rope(scaling="yarn"), info(), 20480) == Rope(scaling="yarn", factor=2.5)
    assert notices(info(), 20480, scaling="yarn") == {}


def test_yarn_keeps_the_files_factor_until_the_context_needs_more():
    assert overrides(Rope(scaling="yarn"), info(rope=YARN), 4096) == Rope()
    assert overrides(Rope(scaling="yarn"), info(rope=YARN), 16384) == Rope(factor=8)


def test_a_context_past_training_shows_the_line_that_cures_it():
    assert notices(info(), 8192) == {}
    message = notices(info(), 20000)["context_past_training"]
    assert "rope: {scaling: yarn, factor: 2.45, original_context: 8192}" in message
    assert notices(info(), 20000, scaling="yarn", factor=2.45, original_context=8192) == {}


def test_too_little_scaling_is_reported():
    assert "16384 that its rope scaling reaches" in notices(info(), 32768, factor=2)["context_past_training"]
    assert "past the 2048" in notices(info(rope=YARN), 8192, scaling="none")["context_past_training"]


@pytest.mark.parametrize(
    ("model", "rope", "code", "words"),
    [
        (info(), {"scaling": "none", "factor": 2}, "rope_ignored", "`rope.factor` has no effect"),
        (info(), {"scaling": "linear"}, "rope_ignored", "it has no factor"),
        (info(), {"scaling": "yarn"}, "rope_ignored", "within the trained length"),
        (info(), {"original_context": 4096}, "rope_ignored", "`rope.original_context` has no effect"),
        (info(positions="other"), {"base": 1e6}, "rope_ignored", "does not use rope"),
        (info(positions="rope_factors"), {"scaling": "none"}, "rope_partly_applied", "no setting turns off"),
        (info(positions="long_rope", rope=Rope(original_context=2048)), {}, "long_rope", "`context: 2048`"),
    ],
)
def test_what_does_not_take_effect_is_reported(model, rope, code, words):
    assert words in notices(model, 4096, **rope)[code]


def test_a_table_of_positions_cannot_be_outrun():
    with pytest.raises(ModelUnavailable, match="Write `context: 8192`"):
        notices(info(positions="learned"), 9000)
    assert "reads at most the 8192" in notices(info("embedding", positions="learned"), 9000)["context_past_training"]
