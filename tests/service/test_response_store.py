from llamaserve.service.response_store import ResponseStore, StoredResponse


def stored(letter, size=1000):
    return StoredResponse((letter * size,), (letter.upper() * size,))


def test_the_least_recently_used_goes_when_the_store_is_full():
    store = ResponseStore(6000, 60)
    assert store.put("a", stored("a")) and store.put("b", stored("b")) and store.get("a")
    assert store.put("c", stored("c"))
    assert [store.get(id) for id in "abc"] == [stored("a"), None, stored("c")]


def test_one_that_is_larger_than_the_store_costs_no_other():
    store = ResponseStore(3000, 60)
    assert store.put("a", stored("a")) and not store.put("b", stored("b", 1500))
    assert store.get("a") == stored("a")


def test_age_counts_from_the_last_use():
    now = [0]
    store = ResponseStore(6000, 60, lambda: now[0])
    store.put("a", stored("a"))
    kept = [bool(store.get("a")) for now[0] in (50, 100, 161)]
    assert kept == [True, True, False]


def test_equal_texts_are_one_object_until_their_last_response_goes():
    store = ResponseStore(5000, 60)
    assert all(store.put(id, stored("a")) for id in "abc")
    assert store.get("a").input[0] is store.get("c").input[0]
    assert store.delete("a") and store.delete("b") and store.get("c") == stored("a")
    assert store.delete("c") and store.put("d", stored("d", 1500)) and store.put("e", stored("e", 100))
    assert store.get("d") == stored("d", 1500)
