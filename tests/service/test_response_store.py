from llamaserve.service.response_store import ResponseStore, StoredResponse

STORED = StoredResponse("r" * 1000, "i" * 1000)


def test_the_least_recently_used_goes_when_the_store_is_full():
    store = ResponseStore(6000, 60)
    assert store.put("a", STORED) and store.put("b", STORED) and store.get("a") and store.put("c", STORED)
    assert [bool(store.get(id)) for id in "abc"] == [True, False, True]


def test_one_that_is_larger_than_the_store_costs_no_other():
    store = ResponseStore(3000, 60)
    assert store.put("a", STORED) and not store.put("b", StoredResponse("r" * 3000, ""))
    assert store.get("a") == STORED


def test_age_counts_from_the_last_use():
    now = [0]
    store = ResponseStore(6000, 60, lambda: now[0])
    store.put("a", STORED)
    kept = [bool(store.get("a")) for now[0] in (50, 100, 161)]
    assert kept == [True, True, False]
