from tests.support.scripts import CHATML


def test_props_have_what_zed_and_sillytavern_read(http):
    props = http.get("/props").json()
    assert (props["chat_template"], props["eos_token"]) == (CHATML, "<|im_end|>")
    assert props["chat_template_caps"]["supports_tools"] and not props["modalities"]["vision"]
    assert props["default_generation_settings"]["params"]["top_k"] == 40
