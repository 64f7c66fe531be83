"""A seeded walk through all that changes a chat, in two tabs, checked against a plain record of what was said."""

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
    prompt,
    reload,
    rename,
    send,
    stored_chats,
    texts,
)
from tests.support.server import wait_until

ROUNDS = 2
SEEDS = range(int(os.environ.get("WALKS", "2")))
SHOWN = "[...document.querySelectorAll('article')].map((turn) => turn.querySelector('.content').textContent.trim())"
MARK_REPLIES = """{
    const realFetch = fetch;
    window.calls = 0;
    const counted = async (path, options) => {
        window.calls += 1;
        const read = async (response) => new Response(await response.blob(), response);
        return realFetch(path, options).then(read).finally(() => (window.calls -= 1));
    };
    window.fetch = async (path, options) => {
        if (!path.endsWith("chat/completions")) return counted(path, options);
        window.prompted = JSON.parse(options.body).messages.map(({ content }) => content);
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
READ_ALL_VERSIONS = """() => {
    const seen = [];
    const arrow = (place, name) => transcript.children[place].querySelector(`[name=${name}][aria-disabled=false]`);
    const readFrom = (place) => {
        if (place === transcript.children.length) return;
        while (arrow(place, "previous")) arrow(place, "previous").click();
        for (let next = true; next; next?.click()) {
            seen.push(transcript.children[place].querySelector(".content").textContent.trim().split(" ")[0]);
            readFrom(place + 1);
            next = arrow(place, "next");
        }
    };
    readFrom(0);
    return seen;
}"""
MODELS = {
    "finish": "hello",
    "unreachable": "hello",
    "refuse": "silent",
    "stop": "endless",
    "reload": "endless",
    "cut": "endless",
}


def stored_line(page):
    """The labels that a reload would show."""
    script = """async ([chat]) => {
        const { shownMessages } = await import("./page/versions.js");
        return shownMessages(chat).map(({ content }) => content.split(" ")[0]);
    }"""
    return page.evaluate(script, stored_chats(page))


class Walk:
    """A scripted model always says the same, so each reply is marked on its way with the question that was sent."""

    def __init__(self, context, seed):
        self.page, self.random, self.count = open_tab(context), random.Random(seed), 0
        self.other = None  # the tab that is not in use
        self.kept = {}  # each question's label to the labels of its finished replies
        self.unsent = {}  # each draft's label to the tab that it was typed in

    def run(self):
        """Takes every kind of step, in a random order."""
        changes = [self.send] * 3 + [self.edit, self.regenerate, self.search, self.change_tab, self.type] * 2
        others = [self.rewrite, self.delete, self.delete_version, self.switch, self.reload, self.replace_tab]
        for _ in range(ROUNDS):
            for action in self.random.sample([*changes, *others], len(changes) + len(others)):
                action() if self.shown() else self.send()
                self.check()

    def send(self):
        text, typed = self.question(), prompt(self.page).input_value().split()
        self.unsent = {label: tab for label, tab in self.unsent.items() if label not in typed or tab is self.other}
        before = [label for label in self.labels() if label]
        self.answer(text, lambda: send(self.page, text), lambda: self.check_prompt([*before, text]))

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
        self.delete_at(self.random.randrange(len(self.shown())))

    def delete_version(self):
        if not self.page.locator(".versions:not([hidden])").count():
            self.edit()
        self.send()  # so that the version has later turns
        turns = self.page.locator("article .versions").evaluate_all("(groups) => groups.map((group) => group.hidden)")
        self.delete_at(self.random.choice([place for place, is_single in enumerate(turns) if not is_single] or [0]))

    def delete_at(self, place):
        """Deletes a message. The other turns must stay on the screen, in their order."""
        before, is_question = self.labels(), place % 2 == 0
        button(self.page.locator("article").nth(place), "Delete").click()
        if is_question:
            del self.kept[before[place]]
        else:
            self.kept[before[place - 1]].discard(before[place])
        earlier, later, after = before[:place], before[place + 1 + is_question :], self.labels()
        assert (after[:place], after[len(after) - len(later) :]) == (earlier, later)

    def search(self):
        """Finds any question. The chat must open as it was left, and offer the question if it is hidden."""
        page, before, question = self.page, self.labels(), self.random.choice(list(self.kept))
        page.get_by_label("Search chats").fill(question)
        page.keyboard.press("Enter")
        assert self.labels() == before
        if question not in before:
            button(page, "Show that version").click()
        expect(page.locator("article.user", has_text=question)).to_be_in_viewport()
        page.get_by_label("Search chats").fill("")
        expect(page.locator("#chats mark")).to_have_count(0)

    def type(self):
        label = self.label("D") + "."
        prompt(self.page).fill(f"{prompt(self.page).input_value()} {label}")
        self.unsent[label] = self.page

    def change_tab(self):
        """A new title is the sign that the other tab has caught up."""
        self.other = self.other or open_tab(self.page.context, self.page.url)
        self.page.wait_for_function("() => !window.calls")
        rename(self.page, title := self.label("T"))
        expect(self.other).to_have_title(f"{title} · llamaserve")
        self.page, self.other, before = self.other, self.page, self.labels()
        assert self.labels() == before

    def replace_tab(self):
        self.change_tab()
        self.other.close()
        self.other = None

    def switch(self):
        arrows = self.page.locator(".versions:not([hidden]) button[aria-disabled=false]")
        if count := arrows.count():
            arrows.nth(self.random.randrange(count)).click()

    def reload(self):
        before = self.labels()
        wait_until(lambda: stored_line(self.page) == before, seconds=30)
        reload(self.page)
        assert self.labels() == before

    def answer(self, question, ask, once_asked=lambda: None):
        page, fate, label = self.page, self.random.choice(["finish", *MODELS]), self.label("R")
        page.evaluate("(plan) => { window.plan = plan; window.prompted = null }", {"fate": fate, "label": label})
        picker(page).select_option(MODELS[fate])
        ask()
        once_asked()
        self.kept.setdefault(question, set())
        if fate in ("stop", "reload"):
            expect(texts(page).last).to_contain_text(label)
            reload(page) if fate == "reload" else page.keyboard.press("Escape")
        expect(last_reply(page)).to_contain_text({"finish": "ended by the model", "stop": "stopped"}.get(fate, ""))
        if fate in ("finish", "stop", "cut"):
            self.kept[question].add(label)

    def check_prompt(self, expected):
        """The prompt has all that was on the screen, in its order, and any good version in place of an empty one."""
        sent = iter(text.split()[0] for text in self.page.wait_for_function("() => window.prompted").json_value())
        assert all(label in sent for label in expected)

    def check_reachable(self):
        """In a fresh tab, the arrows lead to every kept message, and every draft is there or is offered."""
        self.replace_tab()
        page = open_tab(self.page.context, self.page.url)
        self.page.close()
        while button(page, "Add it here").is_visible():
            button(page, "Add it here").click()
        assert set(self.unsent) <= set(prompt(page).input_value().split())
        assert {*self.kept}.union(*self.kept.values()) <= set(page.evaluate(READ_ALL_VERSIONS))

    def check(self):
        shown = self.shown()
        for question, reply in zip(shown[::2], shown[1::2], strict=True):
            assert not reply or reply.split()[1:3] == ["answers", question]
        wait_until(self.is_stored, lambda: f"{self.kept} is not in {stored_chats(self.page)}", seconds=30)
        for tab in filter(None, (self.page, self.other)):
            shared = "(labels) => labels.every((label) => JSON.stringify(localStorage).includes(label))"
            tab.wait_for_function(shared, arg=list(self.unsent), polling=50)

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
def test_no_text_becomes_unreachable_or_is_paired_with_another_question(context, seed):
    context.add_init_script(MARK_REPLIES)
    walk = Walk(context, seed)
    walk.run()
    assert any(walk.kept.values())
    walk.check_reachable()
