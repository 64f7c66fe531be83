"""A seeded walk through all that changes a chat, checked against a plain record of what was said."""

import os
import random

import pytest
from playwright.sync_api import expect

from tests.support.browser import (
    button,
    edit,
    last_reply,
    open_tab,
    picker,
    reload,
    send,
    stored_chats,
    texts,
)
from tests.support.server import wait_until

STEPS = 40
SEEDS = range(int(os.environ.get("WALKS", "2")))
SHOWN = "[...document.querySelectorAll('article')].map((turn) => turn.querySelector('.content').textContent.trim())"
MARK_REPLIES = """{
    const realFetch = fetch;
    window.fetch = async (path, options) => {
        if (!path.endsWith("chat/completions")) return realFetch(path, options);
        const { fate, label } = window.plan;
        if (fate === "unreachable") throw new TypeError("Failed to fetch");
        const response = await realFetch(path, options);
        if (!response.ok) return response;
        const question = JSON.parse(options.body).messages.findLast(({ role }) => role === "user").content;
        const transform = (text, stream) => {
            const isCut = fate === "cut" && text.includes("and on");
            stream.enqueue(text.replace(/"content":"(Hello|```python)/, `"content":"${label} answers ${question} $1`));
            if (isCut) stream.terminate();
        };
        const text = response.body.pipeThrough(new TextDecoderStream()).pipeThrough(new TransformStream({ transform }));
        return new Response(text.pipeThrough(new TextEncoderStream()));
    };
}"""
MODELS = {
    "finish": "hello",
    "unreachable": "hello",
    "refuse": "silent",
    "stop": "endless",
    "reload": "endless",
    "cut": "endless",
}


class Walk:
    """A scripted model always says the same, so each reply is marked on its way with the question that was sent."""

    def __init__(self, page, seed):
        self.page, self.random, self.count = page, random.Random(seed), 0
        self.kept = {}  # each question's label to the labels of its finished replies

    def step(self):
        actions = (
            [self.send] * 3 + [self.edit, self.regenerate] * 2 + [self.rewrite, self.delete, self.switch, self.reload]
        )
        self.random.choice(actions if self.shown() else [self.send])()
        self.check()

    def send(self):
        text = self.question()
        self.answer(text, lambda: send(self.page, text))

    def edit(self):
        text, (turn, _) = self.question(), self.pick("user")
        self.answer(text, lambda: edit(turn, text))

    def regenerate(self):
        turn, question = self.pick("assistant")
        self.answer(question, button(turn, "Regenerate").click)

    def rewrite(self):
        (turn, question), label = self.pick("assistant"), self.label("R")
        edit(turn, f"{label} answers {question}")
        self.kept[question].add(label)

    def delete(self):
        role = self.random.choice(["user", "assistant"])
        turn, question = self.pick(role)
        label = turn.locator(".content").text_content().strip().partition(" ")[0]
        button(turn, "Delete").click()
        if role == "user":
            del self.kept[question]
        else:
            self.kept[question].discard(label)

    def switch(self):
        arrows = self.page.locator(".versions:not([hidden]) button[aria-disabled=false]")
        if count := arrows.count():
            arrows.nth(self.random.randrange(count)).click()

    def reload(self):
        before = self.labels()
        reload(self.page)
        assert self.labels() == before

    def answer(self, question, ask):
        page, fate, label = self.page, self.random.choice(["finish", *MODELS]), self.label("R")
        page.evaluate("(plan) => window.plan = plan", {"fate": fate, "label": label})
        picker(page).select_option(MODELS[fate])
        ask()
        self.kept.setdefault(question, set())
        if fate in ("stop", "reload"):
            expect(texts(page).last).to_contain_text(label)
            reload(page) if fate == "reload" else page.keyboard.press("Escape")
        expect(last_reply(page)).to_contain_text({"finish": "ended by the model", "stop": "stopped"}.get(fate, ""))
        if fate in ("finish", "stop", "cut"):
            self.kept[question].add(label)

    def check(self):
        shown = self.shown()
        for question, reply in zip(shown[::2], shown[1::2], strict=True):
            assert not reply or reply.split()[1:3] == ["answers", question]
        wait_until(self.is_stored, lambda: f"{self.kept} is not in {stored_chats(self.page)}", seconds=30)

    def is_stored(self):
        """All that was finished and not deleted, in any version, under its own question."""
        (record,) = stored_chats(self.page)
        messages = {message["id"]: message for message in record["messages"]}
        found = {message["content"]: set() for message in messages.values() if message["role"] == "user"}
        for message in messages.values():
            if message["role"] == "assistant" and message["content"]:
                label, _, question = message["content"].split()[:3]
                assert question == messages[message["parent"]]["content"]
                found[question].add(label)
        return found.keys() == self.kept.keys() and all(self.kept[question] <= found[question] for question in found)

    def pick(self, role):
        shown = self.shown()
        turn = self.random.randrange(len(shown) // 2)
        return self.page.locator(f"article.{role}").nth(turn), shown[2 * turn]

    def shown(self):
        return self.page.evaluate(SHOWN)

    def labels(self):
        return [text.partition(" ")[0] for text in self.shown()]

    def question(self):
        return self.label("Q") + "-" * 64  # too long for `silent`

    def label(self, kind):
        self.count += 1
        return f"{kind}{self.count}"


@pytest.mark.parametrize("seed", SEEDS)
def test_no_finished_text_is_lost_or_paired_with_another_question(context, seed):
    context.add_init_script(MARK_REPLIES)
    walk = Walk(open_tab(context), seed)
    for _ in range(STEPS):
        walk.step()
    assert sum(map(len, walk.kept.values())) > 0
