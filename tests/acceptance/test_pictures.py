"""SmolVLM, converted from its safetensors, looks at drawn pictures. Each takes seconds, so only two run by default."""

import base64
import os

import pytest

from scripts.published_models import CACHE
from tests.acceptance.pictures import PICTURES
from tests.support.server import serve

pytestmark = pytest.mark.real_model


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = {"m": {"hf": "HuggingFaceTB/SmolVLM-256M-Instruct"}}
    environment = {"LLAMASERVE_CACHE_DIR": str(CACHE), "LLAMASERVE_THREADS": ""}
    with serve(tmp_path_factory.mktemp("smolvlm"), models, env=environment) as server:
        yield server


@pytest.mark.parametrize("picture", PICTURES if os.environ.get("ALL_PICTURES") else PICTURES[4:6], ids=lambda p: p.name)
def test_it_answers(server, picture):
    url = f"data:image/png;base64,{base64.b64encode(picture.encoded()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": picture.question}]
    reply = server.openai.chat.completions.create(
        model="m", messages=[{"role": "user", "content": content}], temperature=0, max_tokens=40
    )
    assert picture.is_answered_by(reply.choices[0].message.content)
