from dataclasses import replace

import pytest

from llamaserve.chat.format import ChatFormat
from llamaserve.core.files import ModelFiles
from llamaserve.core.model.plan import LoadOptions, Plan
from llamaserve.core.model.spec import ModelSpec
from llamaserve.service.overview import Overview, as_data
from tests.support.described import describe
from tests.support.scripts import CHATML, chatml


@pytest.mark.parametrize(("own", "value", "source"), [(None, "chatml", "manifest"), (CHATML, "embedded", "GGUF")])
def test_a_fallback_template_is_shown_with_its_origin_when_it_is_used(tmp_path, own, value, source):
    path = tmp_path / "m.gguf"
    replace(chatml("Hi"), template=own).write(path)
    spec = ModelSpec(name="m", fallback_template="chatml", origins={"fallback_template": "manifest"})
    info, plan = describe(path), Plan(LoadOptions(files=ModelFiles.of(path), context=512))
    shown = as_data(Overview(spec, info, plan, ChatFormat(spec, info)))
    assert shown["settings"]["template"] == {"value": value, "source": source}
