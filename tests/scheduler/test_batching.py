from llamaserve.scheduler.sequence import Draft
from tests.support.fake_engine import LETTERS, FakeBackend, FakeEngine
from tests.support.running import drain, job_of

COUNTING = [*LETTERS] * 10


def step_sizes(cost, jobs=1, memory="plain", **options):
    engine = FakeEngine(FakeBackend(memory, cost=cost), surprise=0, **options)
    engine.add(*(job_of(id=id, prompt=COUNTING, max_tokens=200) for id in range(jobs)))
    replies = drain(engine.scheduler)
    assert all(len(reply.text) == 200 for reply in replies.values())
    return [sum(len(span.tokens) for span in spans) for spans in engine.backend.steps], replies[0].finish.usage


def test_a_predictable_reply_takes_few_steps_and_reports_its_drafts():
    sizes, usage = step_sizes(lambda size: 0.01 + size / 5000)
    assert len(sizes) < 20
    assert usage.accepted_draft_tokens + len(sizes) >= 200 and usage.rejected_draft_tokens == 0


def test_nothing_is_drafted_where_a_larger_step_never_pays():
    sizes, usage = step_sizes(lambda size: size / 100)
    assert set(sizes[1:]) == {1} and usage.accepted_draft_tokens == 0


def test_a_recurrent_model_is_drafted_for_unless_saving_its_state_costs_more(monkeypatch):
    assert len(step_sizes(lambda size: 0.01, memory="recurrent")[0]) < 20
    monkeypatch.setattr(FakeBackend, "save_seconds", 1)
    assert step_sizes(lambda size: 0.01, memory="recurrent")[1].accepted_draft_tokens == 0


def test_a_draft_is_no_longer_than_the_model_can_take_back():
    engine = FakeEngine(FakeBackend("window", cost=lambda size: 0.01), surprise=0.2)
    engine.backend.max_rollback = 3
    engine.add(job_of(COUNTING, id=1, max_tokens=200))
    drain(engine.scheduler)
    assert max(span.n_logits for spans in engine.backend.steps for span in spans) == 1 + 3
    assert all(len(span.tokens) == span.n_logits for spans in engine.backend.steps[2:] for span in spans)


def test_a_drafter_is_asked_once_a_step_for_all_sequences():
    asked = []

    class Counting:
        def has_draft(self, sequence):
            return True

        def observe_step(self, spans):
            pass

        def propose(self, sequences, limit):
            asked.append(len(sequences))
            return [Draft([LETTERS[each.tokens.ids[-1] % len(LETTERS)]], [1.0]) for each in sequences]

    engine = FakeEngine(FakeBackend(cost=lambda size: 0.01), surprise=0, drafter=Counting())
    engine.add(*(job_of([id], id=id, max_tokens=20) for id in (1, 2, 3)))
    replies = drain(engine.scheduler)
    assert asked == [3] * len(engine.backend.steps)
    assert [reply.finish.usage.accepted_draft_tokens for reply in replies.values()] == [10] * 3


def test_drafts_settle_on_the_size_that_the_kernels_favour():
    sizes, _ = step_sizes(lambda size: 0.012 if size == 4 else size / 100)
    assert set(sizes[1:-3]) == {4}


def test_a_step_is_padded_where_a_larger_one_is_cheaper():
    engine = FakeEngine(FakeBackend(cost=lambda size: {1: 0.01, 2: 0.018, 3: 0.024}.get(size, size / 200)), surprise=1)
    engine.add(*(job_of(id=id, prompt=[id], max_tokens=5) for id in range(3)))
    drain(engine.scheduler)
    assert sum(len(span.tokens) for span in engine.backend.steps[1]) == 4


def test_a_short_prompt_is_padded_to_a_whole_group_of_a_size_that_has_not_run_yet():
    engine = FakeEngine(FakeBackend(cost=lambda size: 0.005 + 0.012 * (size // 4) + 0.007 * (size % 4)))
    engine.add(job_of(id=1, prompt=list(range(11)), max_tokens=1))
    drain(engine.scheduler)
    assert [len(span.tokens) for (span,) in engine.backend.steps] == [12]


def test_two_streams_take_turns_where_a_step_of_two_costs_more_than_two_steps():
    sizes, _ = step_sizes(lambda size: 0.013 if size == 1 else 0.016 * size, jobs=2, speculate=False)
    assert sizes.count(1) > 10 * sizes.count(2)


def test_a_prompt_is_read_in_short_chunks_only_while_another_streams():
    engine = FakeEngine(FakeBackend(max_batch=512, cost=lambda size: 0.01 + size / 500), speculate=False)
    engine.add(job_of(id=1, prompt=[1], max_tokens=10))
    engine.scheduler.step()
    engine.add(job_of(id=2, prompt=COUNTING * 30, max_tokens=1))
    drain(engine.scheduler)
    sizes = [sum(len(span.tokens) for span in spans) for spans in engine.backend.steps]
    assert all(0.05 < engine.backend.cost(size) <= 0.1 for size in sizes[1:10])
    assert sizes[10] == 512
