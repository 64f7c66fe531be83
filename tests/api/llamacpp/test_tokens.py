def test_tokens_round_trip(http):
    tokens = http.post("/tokenize", json={"content": "é<|im_end|>"}).json()["tokens"]
    assert len(tokens) == 3
    assert http.post("/detokenize", json={"tokens": tokens}).json() == {"content": "é<|im_end|>"}


def test_a_marker_can_stay_text(http):
    tokens = http.post("/tokenize", json={"content": "<|im_end|>", "parse_special": False}).json()["tokens"]
    assert bytes(tokens) == b"<|im_end|>"


def test_half_a_character_is_shown_as_bytes(http):
    tokens = http.post("/tokenize", json={"content": "aé", "with_pieces": True}).json()["tokens"]
    assert tokens == [{"id": 97, "piece": "a"}, {"id": 195, "piece": [195]}, {"id": 169, "piece": [169]}]


def test_a_token_outside_the_vocabulary_is_a_400(http):
    assert http.post("/detokenize", json={"tokens": [10**6]}).status_code == 400


def test_add_special_adds_nothing_that_the_model_does_not_ask_for(http):
    assert http.post("/tokenize", json={"content": "a", "add_special": True}).json() == {"tokens": [97]}
