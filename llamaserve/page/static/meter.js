// Shows how full the context would be if the draft were sent.

import { byId, debounced, number } from "./dom.js";
import { isTooLong } from "./reply.js";
import { shownMessages } from "./versions.js";

const PAUSE_MS = 400;
const NEARLY_FULL = 0.9;

export class ContextMeter {
  #app;
  #latest = 0;

  constructor(app) {
    this.#app = app;
    byId("trim").onclick = () => app.current.configure({ trims: true });
  }

  update = debounced(() => this.#measure(), PAUSE_MS);

  hide() {
    this.#latest += 1;
    byId("context").hidden = byId("overflow").hidden = true;
  }

  async #measure() {
    const { current, counter, models } = this.#app;
    const [{ chat, draft }, turn] = [current, ++this.#latest];
    const messages = shownMessages(chat);
    const isBlank = !draft.message.content && !draft.message.attachments.length;
    if (isBlank && !messages.length) return this.hide();
    if (current.busy) return;
    await models.refreshIfOld(); // or counting could load a model that has just given way to another
    const prompt = await counter.ofPrompt(chat, messages, draft.message);
    const context = models.card?.context_length;
    const alone = prompt.tokens >= context && (await counter.ofPrompt(chat, [], draft.message));
    if (turn !== this.#latest) return;
    draw(prompt, context, chat, alone.tokens < context);
    // Until there is a next message, the buttons under a reply that had no room are the ways on.
    const outcome = messages.at(-1)?.outcome ?? {};
    if (isBlank && isTooLong(outcome) && outcome.model === chat.model) byId("overflow").hidden = true;
  }
}

function draw({ tokens, isEstimate }, context, { trims, system }, trimmingHelps) {
  const [meter, label] = byId("context").children;
  byId("context").hidden = false;
  label.textContent = `${isEstimate ? "about " : ""}${number(tokens)}${context ? ` of ${number(context)}` : ""} tokens`;
  Object.assign(meter, { hidden: !context, value: context ? tokens / context : 0, high: NEARLY_FULL });

  const what = system ? "This message, with the system prompt," : "This message";
  byId("overflow").hidden = !(tokens >= context);
  byId("trim").hidden = trims || !trimmingHelps;
  byId("overflow").firstElementChild.textContent = !trimmingHelps
    ? `${what} is too long for the model's context. Shorten it, or choose another model.`
    : `This chat is too long for the model's context${trims ? ", so its oldest turns will be left out" : ""}.`;
}
