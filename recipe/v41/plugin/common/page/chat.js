// A plain chat. The conversation lives only in this tab.

import { ApiError, seesImages, streamChat } from "./api.js";
import { byId, element, figure, rate, say } from "./dom.js";

const FOLLOW_PIXELS = 40; // a reader who has scrolled up further than this is left there

let history = [];
let images = []; // data URLs, for the next message
let running = null; // the AbortController of the reply that is being written

export function startChat() {
  const [message, files, composer] = ["message", "files", "composer"].map(byId);
  composer.addEventListener("submit", (event) => {
    event.preventDefault();
    if (!running && (message.value.trim() || images.length)) send();
  });
  message.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    composer.requestSubmit();
  });
  message.addEventListener("paste", ({ clipboardData }) => {
    // Cells that are copied from a spreadsheet come as both text and an image.
    if (!clipboardData.types.includes("text/plain")) attach([...clipboardData.files]);
  });
  byId("chat").addEventListener("dragover", (event) => event.preventDefault());
  byId("chat").addEventListener("drop", (event) => {
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    attach([...event.dataTransfer.files]);
  });
  files.addEventListener("change", () => {
    attach([...files.files]);
    files.value = "";
  });
  byId("attach").addEventListener("click", () => files.click());
  byId("stop").addEventListener("click", () => running?.abort());
  byId("clear").addEventListener("click", () => {
    running?.abort();
    history = [];
    byId("turns").replaceChildren();
    say(byId("chat-problem"), "");
  });
}

async function attach(files) {
  say(byId("chat-problem"), "");
  for (const file of files) {
    try {
      const url = await readImage(file);
      setImages([...images, url]);
    } catch {
      say(byId("chat-problem"), `${file.name} cannot be read as a PNG, JPEG, WebP or GIF image.`);
    }
  }
  // A server that does not answer is reported when the message is sent.
  if (images.length) byId("no-images").hidden = await seesImages().catch(() => true);
}

async function readImage(file) {
  if (!byId("files").accept.split(",").includes(file.type)) throw new TypeError(file.type);
  const reader = new FileReader();
  await new Promise((onload, onerror) => Object.assign(reader, { onload, onerror }).readAsDataURL(file));
  await element("img", { src: reader.result }).decode();
  return reader.result;
}

const picture = (src) => element("img", { src, alt: "An attached image" });

function setImages(urls) {
  images = urls;
  const button = (url, at) => {
    const onclick = () => setImages(urls.filter((_, other) => other !== at));
    return element("button", { type: "button", ariaLabel: "Remove this image", onclick }, picture(url), "×");
  };
  byId("attached").replaceChildren(...urls.map(button));
}

function setRunning(controller) {
  running = controller;
  byId("stop").hidden = !running;
  byId("send").hidden = Boolean(running);
}

async function send() {
  const [text, sent, conversation] = [byId("message").value, images, history];
  const parts = sent.map((url) => ({ type: "image_url", image_url: { url } }));
  const question = { role: "user", content: sent.length ? [...parts, { type: "text", text }] : text };
  const fields = { messages: [...conversation, question] };
  if (byId("thinking").value) fields.thinking = byId("thinking").value === "on";

  const words = element("div", { className: "text" }, text);
  const asked = element("div", { className: "user" }, ...sent.map(picture), words);
  const reply = new Reply();
  byId("turns").append(asked, reply.node);
  byId("turns").scrollTop = byId("turns").scrollHeight;
  byId("message").value = "";
  setImages([]);
  say(byId("chat-problem"), "");
  setRunning(new AbortController());
  try {
    for await (const chunk of streamChat(fields, running.signal)) reply.add(chunk);
    reply.end(reply.summary());
  } catch (error) {
    const cause = error instanceof ApiError ? error.message : `The connection failed (${error.message}).`;
    if (!running.signal.aborted) say(byId("chat-problem"), cause);
    reply.end(running.signal.aborted ? "Stopped." : "The reply broke off.");
  }
  setRunning(null);
  if (conversation !== history) return; // "New chat" was pressed meanwhile
  if (reply.answer.length) {
    // With its thinking, so that the next prompt matches what the server has cached.
    history.push(question, { role: "assistant", content: reply.answer.data, reasoning_content: reply.thought.data });
  } else {
    // Without an answer the turn is no part of the conversation, so the message goes back to be sent again.
    asked.remove();
    reply.node.remove();
    byId("message").value = [text, byId("message").value].filter(Boolean).join("\n");
    setImages([...sent, ...images]);
  }
}

class Reply {
  thought = new Text();
  answer = new Text();
  #thinking = element(
    "details",
    { hidden: true },
    element("summary", {}, "Thinking"),
    element("div", { className: "text" }, this.thought),
  );
  #note = element("p", { className: "quiet" }, "Waiting for the first token…");
  #began = performance.now();
  #first = null;
  #last = null;
  #usage = null;
  #isCut = false;
  node = element(
    "div",
    { className: "reply" },
    this.#thinking,
    element("div", { className: "text answer" }, this.answer),
    this.#note,
  );

  add({ choices: [choice], usage }) {
    this.#usage = usage ?? this.#usage;
    this.#isCut ||= choice?.finish_reason === "length";
    const { reasoning_content: thought, content } = choice?.delta ?? {};
    if (!thought && !content) return;
    this.#last = performance.now();
    this.#first ??= this.#last;
    following(() => {
      this.thought.appendData(thought ?? "");
      this.answer.appendData(content ?? "");
      this.#thinking.hidden = !this.thought.length;
      say(this.#note, this.answer.length ? "" : "Thinking…");
    });
  }

  end(note) {
    if (!this.answer.length && this.#isCut) say(byId("chat-problem"), "The token limit came before any answer.");
    following(() => say(this.#note, note));
  }

  summary() {
    const { completion_tokens: written, prompt_tokens: read, prompt_tokens_details: details } = this.#usage;
    const seconds = (this.#last - this.#first) / 1000;
    return [
      `${figure(written)} tokens${seconds ? ` at ${rate((written - 1) / seconds)} a second` : ""}`,
      `first after ${figure((this.#first - this.#began) / 1000, 2, " s")}`,
      `${figure(details?.cached_tokens ?? 0)} of ${figure(read)} cached`,
      ...(this.#isCut ? ["cut off by the token limit"] : []),
    ].join(" · ");
  }
}

/** Makes a change, and keeps the conversation's end in view if it was. */
function following(change) {
  const turns = byId("turns");
  const wasAtEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < FOLLOW_PIXELS;
  change();
  if (wasAtEnd) turns.scrollTop = turns.scrollHeight;
}
