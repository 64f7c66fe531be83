import pytest
from gguf import TokenType

from llamaserve.core.errors import ContextOverflow, InvalidRequest
from llamaserve.core.jobs import Prompt, Verbatim
from tests.support.puppet import Puppet
from tests.support.running import running


@pytest.fixture(scope="module")
def vocabulary(tmp_path_factory):
    path = tmp_path_factory.mktemp("puppet") / "model.gguf"
    Puppet(["x" * 200], None, ["<|user|>", "<|open|>"], {"<|open|>": TokenType.USER_DEFINED}, add_bos=True).write(path)
    with running(path) as engine:
        yield engine.vocabulary


def pieces(vocabulary, *parts, **options):
    return [vocabulary.piece(token).decode() for token in vocabulary.tokenize(Prompt(parts, **options))]


def test_there_is_exactly_one_bos(vocabulary):
    assert pieces(vocabulary, "a") == pieces(vocabulary, "<s>a") == ["<s>", "a"]
    assert pieces(vocabulary, "a", add_bos=False) == ["a"]


@pytest.mark.parametrize("marker", ["<|user|>", "<|open|>"])
def test_a_verbatim_marker_stays_text(vocabulary, marker):
    assert pieces(vocabulary, marker, Verbatim(marker), 0, "\0") == ["<s>", marker, *marker, "\0", "\0"]


def test_a_long_piece_comes_back_whole(vocabulary):
    assert vocabulary.piece(vocabulary.size - 1) == b"x" * 200


@pytest.mark.parametrize("part", [-1, 10**12, "half \ud83c"])
def test_what_would_abort_the_engine_is_refused(vocabulary, part):
    with pytest.raises(InvalidRequest):
        vocabulary.tokenize(Prompt((part,)))


def test_a_huge_prompt_is_refused_before_its_end_is_read(vocabulary):
    with pytest.raises(ContextOverflow) as refusal:
        vocabulary.tokenize(Prompt(("word " * 10**6 + "\ud83c",)), context=4096)
    assert refusal.value.prompt_tokens == pytest.approx(5 * 10**6, rel=0.01)


def test_slices_of_a_long_text_split_no_marker(vocabulary):
    assert pieces(vocabulary, "<|user|>a" * 20_000, add_bos=False) == ["<|user|>", "a"] * 20_000
