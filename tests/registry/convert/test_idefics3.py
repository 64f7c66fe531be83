import numpy as np
import pytest

from llamaserve.core.errors import ModelUnavailable
from llamaserve.core.files import ModelFiles
from llamaserve.core.model.plan import LoadOptions, ProjectorPlan
from llamaserve.llama.loading.model import load
from llamaserve.llama.projector import Projector, Tile
from llamaserve.registry.convert import PROJECTOR, convert
from tests.support.checkpoints import llama_repo, smolvlm_embeddings, smolvlm_repo
from tests.support.logits import last_logits
from tests.support.projectors import noise


def test_the_text_half_is_the_llama_inside(tmp_path):
    seeing, plain = smolvlm_repo().convert(tmp_path / "seeing"), llama_repo().convert(tmp_path / "plain")
    assert last_logits(seeing) == pytest.approx(last_logits(plain))


def test_the_projector_computes_what_the_safetensors_mean(tmp_path):
    repo, picture = smolvlm_repo(), noise(1, (16, 16))
    model = load(LoadOptions(files=ModelFiles.of(repo.convert(tmp_path)), context=64), threads=1)
    convert(tmp_path / "repo", tmp_path / "mmproj.gguf", PROJECTOR)
    projector = Projector(ProjectorPlan(ModelFiles.of(tmp_path / "mmproj.gguf"), None), model.model, 1, 64)
    chunks = projector.cut(picture.size, picture.tobytes())
    *_, whole = (index for index, chunk in enumerate(chunks) if isinstance(chunk, Tile))
    encoded = projector.encode(chunks, whole, lambda: True)
    assert encoded.embeddings == pytest.approx(smolvlm_embeddings(repo, np.asarray(picture)), abs=0.01)


def test_a_missing_part_of_the_encoder_is_found_with_the_text_half(tmp_path):
    repo = smolvlm_repo()
    del repo.weights["model.vision_model.post_layernorm.bias"]
    with pytest.raises(ModelUnavailable, match=r"lack model\.vision_model\.post_layernorm\.bias"):
        repo.convert(tmp_path)
