// Draws the reply of /v41/status. cli/status_screen.py prints the same.

import { byId, element, figure, percent, rate, say } from "./dom.js";

const ID_CHARACTERS = 17;
const GIB = 2 ** 30;

export function showLoading({ done_bytes: done, total_bytes: total }) {
  const bar = byId("loaded");
  if (done < total) bar.value = done / total;
  else bar.removeAttribute("value");
  let note = `The first rank has read ${figure(done / 1e9, 1)} of ${figure(total / 1e9, 1, " GB")}.`;
  if (done >= total) note = total ? "The weights are read. Warming up." : "Starting the processes, and checking them.";
  say(byId("loading-note"), note);
}

export function showServing(status) {
  const { throughput, server } = status;
  say(byId("about"), `${server.model} · ${server.weights} · ${server.hardware}`);
  replace(byId("figures"), figures(status));
  drawCharts(throughput);
  replace(byId("open-requests"), openRequests(status));
  const none = element("tr", {}, element("td", { className: "quiet", colSpan: 7 }, "None yet."));
  replace(byId("recent"), status.recent_requests.length ? status.recent_requests.map(recentRow) : [none]);
}

/** Leaves an unchanged list alone, so that a selection or a tooltip in it survives the next poll. */
function replace(parent, children) {
  const old = parent.children;
  if (old.length !== children.length || children.some((child, at) => !child.isEqualNode(old[at]))) {
    parent.replaceChildren(...children);
  }
}

function figures({ running_requests: running, recent_requests: recent, experts, prefix_cache: cache, drafter }) {
  const tile = (name, value, note) =>
    element(
      "div",
      { className: "card" },
      element("dt", { className: "quiet" }, name),
      element("dd", { className: "value" }, value),
      element("dd", { className: "quiet" }, note),
    );
  const cacheNote = cache && `${figure(cache.ram_bytes / GIB, 1)} of ${figure(cache.ram_limit_bytes / GIB, 1, " GiB")}`;
  const draftNote = drafter && `${figure(drafter.tokens_per_round, 1)} tokens a round`;
  const speeds = (requests) => requests.map((request) => request.decode_tokens_per_second).filter(Boolean);
  const together = speeds(running).reduce((sum, speed) => sum + speed, 0);
  return [
    tile(together ? "Writing now" : "Last reply", rate(together || speeds(recent)[0]), "tokens a second"),
    tile("Expert hits", percent(experts.hit_rate), `${percent(experts.resident_fraction)} resident`),
    tile("Cache hits", percent(cache?.hit_rate), cacheNote ?? "no prefix cache"),
    tile("Drafts accepted", percent(drafter?.acceptance), draftNote ?? "no drafter"),
  ];
}

/** They span as many whole minutes as have any tokens in them. */
function drawCharts({ prompt, reply, interval_seconds: intervalSeconds }) {
  const first = reply.findIndex((value, at) => value || prompt[at]);
  const perMinute = 60 / intervalSeconds;
  const count = perMinute * (first < 0 ? 1 : Math.ceil((reply.length - first) / perMinute));
  drawChart(byId("reply-chart"), reply.slice(-count), intervalSeconds);
  drawChart(byId("prompt-chart"), prompt.slice(-count), intervalSeconds);
}

function drawChart(chart, rates, intervalSeconds) {
  const peak = Math.max(...rates);
  const points = rates.map((value, at) => `${at},${1 - value / (peak || 1)}`);
  chart.querySelector("svg").setAttribute("viewBox", `0 0 ${rates.length - 1} 1`);
  // The outline closes outside the view, so that only its top edge shows.
  chart.querySelector("path").setAttribute("d", `M-9,2 ${points.join(" ")} ${rates.length + 9},2`);
  say(chart.querySelector("figcaption span"), `peak ${rate(peak)}`);
  say(chart.querySelector(".axis span"), `${figure((rates.length * intervalSeconds) / 60)} min ago`);
}

const shortId = (id) => element("span", { className: "id", title: id }, id.slice(0, ID_CHARACTERS));

function openRequests({ running_requests: running, waiting_requests: waiting, queued }) {
  const item = (id, text, ...rest) => element("li", {}, shortId(id ?? "new"), element("span", {}, text), ...rest);
  const items = running.map((request) => {
    const { id, computed_tokens: done, prompt_tokens: all, reply_tokens: written } = request;
    if (written) return item(id, `writing: ${figure(written)} tokens, ${rate(request.decode_tokens_per_second)} a second`);
    const text = `reading: ${figure(done)} of ${figure(all)} tokens, ${figure(request.cached_tokens)} cached`;
    return item(id, text, element("progress", { max: all, value: done, ariaLabel: "Prompt read" }));
  });
  for (const { id, prompt_tokens: tokens, queue_seconds: seconds } of waiting) {
    items.push(item(id, `waiting: ${figure(tokens)} tokens, for ${figure(seconds, 0, " s")}`));
  }
  const note = queued > waiting.length ? `${figure(queued - waiting.length)} more wait.` : items.length ? "" : "None.";
  return note ? [...items, element("li", { className: "quiet" }, note)] : items;
}

function recentRow(request) {
  const cell = (content, title = "") => element("td", { title }, content);
  const firstToken = request.reply_tokens ? request.queue_seconds + request.prefill_seconds : null;
  return element(
    "tr",
    {},
    cell(shortId(request.id)),
    cell(request.end),
    cell(figure(request.prompt_tokens)),
    cell(figure(request.cached_tokens), request.cache ?? ""),
    cell(figure(firstToken, 2, " s")),
    cell(figure(request.reply_tokens)),
    cell(rate(request.decode_tokens_per_second)),
  );
}
