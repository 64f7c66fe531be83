from prometheus_client.parser import text_string_to_metric_families


def test_requests_tokens_and_models_are_counted(http):
    def read():
        families = text_string_to_metric_families(http.get("/metrics").text)
        return {
            (s.name.removeprefix("llamaserve_"), *sorted(s.labels.values())): s.value
            for f in families
            for s in f.samples
        }

    before = read()
    http.post("/completion", json={"prompt": "Go:", "n_predict": 2, "stream": True})
    http.post("/completion", json={"prompt": "Go:", "model": "made-up"})
    after = read()
    grown = {key: value - before.get(key, 0) for key, value in after.items()}
    assert grown["requests_total", "ok"] == grown["requests_total", "model_not_found"] == 1
    assert (grown["tokens_total", "hello", "prompt"], grown["tokens_total", "completion", "hello"]) == (3, 2)
    assert grown["replies_total", "hello", "max_tokens"] == grown["prompt_seconds_count", "hello"] == 1
    assert (after["model_loaded", "hello"], after["model_loaded", "unused"]) == (1, 0)
    assert not any("made-up" in key for key in after)
