// Polls the status, and shows what it calls for: the form for the key, the loading, or the server and the chat.

import { ApiError, getStatus, hasKey, setKey } from "./api.js";
import { startChat } from "./chat.js";
import { byId, say } from "./dom.js";
import { showLoading, showServing } from "./status.js";

const POLL_MS = 1000;
const TIMEOUT_MS = 15000;
const STATES = { prefill: "reading", decode: "writing" };

const nextEvent = (target, type) => new Promise((resolve) => target.addEventListener(type, resolve, { once: true }));

function show(view, state, problem = "") {
  for (const id of ["key-form", "loading", "main"]) byId(id).hidden = id !== view;
  say(byId("state"), state);
  say(byId("problem"), problem);
  byId("state").classList.toggle("up", view === "main" && !problem);
  byId("watch").classList.toggle("stale", Boolean(problem));
  document.title = `v41: ${state}`;
}

async function askForKey() {
  show("key-form", "locked");
  byId("wrong-key").hidden = !hasKey();
  byId("key").focus();
  await nextEvent(byId("key-form"), "submit");
  setKey(byId("key").value.trim());
  byId("key").value = "";
}

async function refresh() {
  const status = await getStatus(AbortSignal.timeout(TIMEOUT_MS));
  const isLoading = status.state === "loading";
  if (isLoading) showLoading(status.loading);
  else showServing(status);
  show(isLoading ? "loading" : "main", STATES[status.state] ?? status.state);
}

byId("key-form").addEventListener("submit", (event) => event.preventDefault());
startChat();
for (;;) {
  try {
    await refresh();
  } catch (error) {
    if (error.status === 401) {
      await askForKey();
      continue;
    }
    const cause = error instanceof ApiError ? error.message : `The server does not answer (${error.message}).`;
    // The conversation stays in view, and can go on once the server is back.
    show(byId("main").hidden ? null : "main", "unreachable", `${cause} This page keeps trying.`);
  }
  await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  if (document.hidden) await nextEvent(document, "visibilitychange");
}
