import gguf
import pytest

from llamaserve.core.errors import ModelUnavailable
from llamaserve.core.files import ModelFiles
from llamaserve.core.jobs import Prompt
from llamaserve.core.model.plan import LoadOptions
from llamaserve.llama.loading.model import load
from llamaserve.llama.vocabulary import Vocabulary
from tests.support.checkpoints import BYTE_LEVEL, bert_repo, llama_repo
from tests.support.described import describe


def pieces(path, text, kind="chat"):
    model = load(LoadOptions(files=ModelFiles.of(path), context=64, kind=kind), threads=1)
    vocabulary = Vocabulary(model.model)
    return [vocabulary.piece(token) for token in vocabulary.tokenize(Prompt((text,)))]


def test_markers_and_padding_get_their_types(tmp_path):
    fields = gguf.GGUFReader(llama_repo().convert(tmp_path)).fields
    tokens, types = fields["tokenizer.ggml.tokens"].contents(), fields["tokenizer.ggml.token_type"].contents()
    kinds = {text: gguf.TokenType(kind).name for text, kind in zip(tokens, types, strict=True)}
    assert len(kinds) == 288
    assert [kinds[text] for text in ("a", "</s>", "<|turn|>", "<think>", "[PAD287]")] == [
        *("NORMAL", "CONTROL", "CONTROL", "USER_DEFINED", "UNUSED")
    ]


def test_the_engine_splits_as_the_tokenizer_says(tmp_path):
    repo = llama_repo()
    assert pieces(repo.convert(tmp_path / "plain"), "12 a") == [b"12", b" a"]
    digits = {"type": "Sequence", "pretokenizers": [{"type": "Digits", "individual_digits": True}, BYTE_LEVEL]}
    repo.files["tokenizer.json"] |= {"pre_tokenizer": digits, "normalizer": {"type": "NFC"}}
    assert pieces(repo.convert(tmp_path / "digits"), "12 a") == [b"1", b"2", b" a"]


def test_bos_is_added_when_the_tokenizer_adds_it(tmp_path):
    repo = llama_repo()
    single = [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}]
    repo.files["tokenizer.json"]["post_processor"] = {"type": "TemplateProcessing", "single": single}
    assert pieces(repo.convert(tmp_path), "a") == [b"<s>", b"a"]


def test_template_files_come_before_the_tokenizer_config(tmp_path):
    repo = llama_repo()
    assert describe(repo.convert(tmp_path / "inline")).template == "{{ messages }}"
    repo.files |= {"chat_template.jinja": "né", "additional_chat_templates/tool_use.jinja": "tools"}
    info = describe(repo.convert(tmp_path / "files"))
    assert (info.template, info.tool_template) == ("né", "tools")


@pytest.mark.parametrize(("lowercase", "piece"), [(True, b" a"), (False, b" A")])
def test_wordpiece_keeps_case_when_the_tokenizer_does(tmp_path, lowercase, piece):
    repo = bert_repo()
    repo.files["tokenizer.json"]["normalizer"]["lowercase"] = lowercase
    assert pieces(repo.convert(tmp_path), "Ab", "embedding") == [b"[CLS]", piece, b"b"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"normalizer": {"type": "NFKC"}}, "'NFKC'"), ({"added_tokens": [{"id": 288, "content": "x"}]}, "token id 288")],
)
def test_refusals(tmp_path, change, cause):
    repo = llama_repo()
    repo.files["tokenizer.json"] |= change
    with pytest.raises(ModelUnavailable, match=cause):
        repo.convert(tmp_path)
