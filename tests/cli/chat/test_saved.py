import pytest

from llamaserve.cli.chat import saved
from llamaserve.core.errors import InvalidRequest

FIRST_VERSION = """{"format": "llamaserve conversation", "version": 1, "model": "m", "system": "Be brief.",
"parameters": {"temperature": 0.5}, "messages": [{"role": "user", "content": "月\\udc80"}]}"""


def test_the_first_version_opens_and_is_written_again_whole(tmp_path):
    (tmp_path / "old.json").write_text(FIRST_VERSION, encoding="utf-8")
    conversation = saved.load(tmp_path / "old.json")
    assert (conversation.system, conversation.messages[0].content) == ("Be brief.", "月\udc80")
    saved.save(conversation, tmp_path / "deep" / "new.json")
    assert saved.load(tmp_path / "deep" / "new.json") == conversation


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (FIRST_VERSION.replace('"version": 1', '"version": 2'), "has version 2.*Upgrade"),
        (FIRST_VERSION.replace('"user"', '"tool"'), r"damaged at messages\.0\.role"),
        (FIRST_VERSION[:80], "not a conversation"),
        ("[" * 100_000, "not a conversation"),
    ],
    ids=["newer", "damaged", "cut", "deep"],
)
def test_another_file_is_refused_with_its_cause(tmp_path, text, cause):
    (tmp_path / "chat.json").write_text(text, encoding="utf-8")
    with pytest.raises(InvalidRequest, match=cause):
        saved.load(tmp_path / "chat.json")


def test_a_place_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InvalidRequest, match="can't be written"):
        saved.save(saved.SavedConversation(model="m"), tmp_path / "file" / "chat.json")
