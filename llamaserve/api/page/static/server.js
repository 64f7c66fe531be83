// Every call to the server, with the API key that it may ask for.

import { ask, byId } from "./dom.js";
import { recall, remember } from "./preferences.js";

export class Server {
  #key = recall("key");
  #asking = null;

  async models() {
    return (await (await this.#call("v1/models")).json()).data;
  }

  async render(text) {
    return (await this.#call("page/render", { text })).json();
  }

  /** Yields the chunks of a streamed chat completion. */
  async *chat(request, signal) {
    const body = { ...request, stream: true, stream_options: { include_usage: true } };
    for await (const line of lines(await this.#call("v1/chat/completions", body, signal))) {
      if (line === "data: [DONE]") return;
      if (!line.startsWith("data: ")) continue;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
    throw new Error("The server closed the connection before the reply ended.");
  }

  async #call(path, body, signal) {
    const key = this.#key;
    const response = await fetch(path, {
      method: body ? "POST" : "GET",
      headers: { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) },
      body: JSON.stringify(body),
      signal,
    }).catch(unreachable);
    if (response.ok) return response;
    if (response.status === 401 && (key !== this.#key || (await (this.#asking ??= this.#askForKey())))) {
      return this.#call(path, body, signal);
    }
    const problem = await response.json().catch(() => null);
    throw new Error(problem?.error?.message ?? `The server answered with status ${response.status}.`);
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
    return given;
  }
}

async function* lines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { done, value } = await reader.read().catch(unreachable);
    if (done) return;
    const parts = (unfinished + value).split("\n");
    unfinished = parts.pop();
    yield* parts;
  }
}

function unreachable(cause) {
  throw new Error("The server can't be reached. Check that llamaserve is still running.", { cause });
}
