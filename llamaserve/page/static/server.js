// Every call to the server, with the API key that it may ask for, and the banner while it is away.

import { clearBanner, showBanner } from "./banners.js";
import { ask, byId, sleep } from "./dom.js";
import { recall, remember } from "./preferences.js";

const RETRY_MS = 1000;
const UNREACHABLE = "The server can't be reached. Check that llamaserve is still running.";
const NEEDS_KEY = "This server needs its API key.";
const GATEWAY_ERRORS = [502, 503, 504];

/** Fires "back" when the server answers again, after an outage or a missing key. */
export class Server extends EventTarget {
  #key = recall("key");
  #asking = null;
  #isKeyDeclined = false; // then it is asked for again only after `allowAsking`
  #problem = ""; // why calls fail
  #isProbing = false;

  get isAway() {
    return this.#problem !== "";
  }

  /** Lets the next call ask for the key, since the user has asked for something. */
  allowAsking() {
    this.#isKeyDeclined = false;
  }

  async get(path, signal) {
    return (await this.#call("GET", path, undefined, signal)).json();
  }

  async post(path, body, signal) {
    return (await this.#call("POST", path, body, signal)).json();
  }

  async delete(path, body) {
    await this.#call("DELETE", path, body);
  }

  /** Yields the lines of a streamed answer. */
  async *stream(path, body, signal) {
    const reader = (await this.#call("POST", path, body, signal)).body.pipeThrough(new TextDecoderStream()).getReader();
    let unfinished = "";
    for (;;) {
      const { done, value } = await reader.read().catch((cause) => this.#lost(cause, signal));
      if (done) return;
      const parts = (unfinished + value).split("\n");
      unfinished = parts.pop();
      yield* parts;
    }
  }

  /** Yields the chunks of a streamed chat completion. */
  async *chat(request, signal) {
    const body = { ...request, stream: true, stream_options: { include_usage: true } };
    for await (const line of this.stream("v1/chat/completions", body, signal)) {
      if (line === "data: [DONE]") return;
      if (!line.startsWith("data: ")) continue;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw toError(chunk.error);
      yield chunk;
    }
    throw new Error("The server closed the connection before the reply ended.");
  }

  /** Resolves when a call that failed is worth another try. */
  whenBack() {
    if (!this.isAway) return sleep(3 * RETRY_MS);
    return new Promise((resolve) => this.addEventListener("back", resolve, { once: true }));
  }

  async #call(method, path, body, signal) {
    const key = this.#key;
    const response = await fetch(path, {
      method,
      headers: { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) },
      body: JSON.stringify(body),
      signal,
    }).catch((cause) => this.#lost(cause, signal));
    if (response.ok) {
      this.#found();
      return response;
    }
    if (response.status === 401) {
      const hasNewKey = key !== this.#key || (!this.#isKeyDeclined && (await (this.#asking ??= this.#askForKey())));
      if (hasNewKey) return this.#call(method, path, body, signal);
      this.#away(NEEDS_KEY, { label: "Enter the key", run: () => this.#askAgain() });
    }
    const { error, code } = (await response.json().catch(() => null)) ?? {};
    if (!error && GATEWAY_ERRORS.includes(response.status)) this.#lost();
    throw toError(error ?? `The server answered with status ${response.status}.`, response.status, code);
  }

  #lost(cause, signal) {
    if (signal?.aborted) throw cause;
    this.#away(UNREACHABLE);
    this.#probe();
    throw new Error(UNREACHABLE, { cause });
  }

  #away(why, action) {
    if (why !== this.#problem) showBanner("server", why, action);
    this.#problem = why;
  }

  #found() {
    if (!this.isAway) return;
    this.#problem = "";
    clearBanner("server");
    this.dispatchEvent(new Event("back"));
  }

  async #probe() {
    if (this.#isProbing) return;
    this.#isProbing = true;
    while (this.#problem === UNREACHABLE) {
      await sleep(RETRY_MS);
      await this.get("health").catch(() => {});
    }
    this.#isProbing = false;
  }

  #askAgain() {
    this.allowAsking();
    this.get("v1/models").catch(console.warn);
  }

  async #askForKey() {
    const form = byId("key").querySelector("form");
    byId("key-refused").hidden = !this.#key;
    const given = await ask(byId("key"));
    if (given) {
      this.#key = form.key.value.trim();
      remember("key", this.#key, { thisTabOnly: !form.remember.checked });
    }
    form.key.value = "";
    this.#asking = null;
    this.#isKeyDeclined = !given;
    return given;
  }
}

/** Makes an Error from OpenAI's error object, or from Ollama's message with the code beside it. */
function toError(error, status, code = error.code) {
  return Object.assign(new Error(error.message ?? error), { code, status });
}

/** Whether the request itself is at fault, so that it would fail again. */
export const isRefusal = ({ status }) => status === 400 || status === 413;
