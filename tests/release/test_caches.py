"""The memo of dry loads, and the prompt cache on disk."""

import json
import shutil

import pytest

from tests.release import stored
from tests.release.stored import SAMPLES


def test_an_older_memo_is_not_trusted(tmp_path):
    """Version 2 could hold a KV cache of no bytes."""
    catalog, model = stored.write_memo_catalog(tmp_path)
    profile, plan = (json.loads((SAMPLES / f"memo-{kind}.json").read_bytes()) for kind in ("survey", "plan"))
    # No dry load would give these two, so they would show that an answer came from the files.
    profile["info"]["sampling"] = {"top_k": 77}
    plan["notices"] = [{"code": "remembered", "message": "From the memo."}]
    (folder := tmp_path / "cache" / "dry-loads" / "v2").mkdir(parents=True)
    for name, answer in zip(stored.memo_names(model).values(), (profile, plan), strict=True):
        (folder / name).write_text(json.dumps(answer))

    shown = json.loads(stored.command("show", "m", "--json", "--catalog", catalog))
    assert shown["settings"]["sampling.top_k"]["source"] == "default"
    assert plan["notices"][0] not in shown["warnings"]
    assert "<|im_end|>" in [marker["text"] for marker in shown["end_markers"]]


@pytest.mark.parametrize(("architecture", "split"), [("llama", False), ("qwen35", False), ("llama", True)])
def test_the_disk_cache_still_hits(tmp_path, architecture, split):
    model, *other_parts = stored.write_cached_model(tmp_path, architecture, split=split)
    assert bool(other_parts) == split
    cold_text, cold_cached = stored.ask_cached_model(tmp_path, model)

    (sample,) = SAMPLES.glob(f"{architecture}-*.kv")
    shutil.rmtree(folder := tmp_path / "cache" / "prompts")
    folder.mkdir()
    (folder / stored.disk_cache_name(model, sample)).write_bytes(sample.read_bytes())
    text, cached = stored.ask_cached_model(tmp_path, model)
    assert (text, cold_cached) == (cold_text, 0)
    assert cached > 80
