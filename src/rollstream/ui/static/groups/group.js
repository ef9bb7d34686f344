// The chosen group: its task, how that task did each time that it came up, and its samples.

import { LONG_TIMEOUT_MS, get } from "../api.js";
import { $, el, fill, option, set } from "../dom.js";
import { HINT, message, sample, tokenKey } from "./episode.js";
import { distinguishing, number } from "../format.js";
import { asLink, choices, choose, onChoice, run } from "../state.js";

const VIEWS = { both: "Conversation and tokens", conversation: "Conversation", tokens: "Tokens" };
let shown = null;
let requests = 0;
let needsLoad = true;
// How many rewinds the run had when the shown group was asked for.
let rewindsSeen = 0;

const meanFormat = (group) =>
  distinguishing([group.reward, group.reward_after, ...group.history.map((row) => row.reward)]);

function history(group, format) {
  if (group.history.length < 2) return null;
  const rewards = group.history.map((row) => row.reward).filter(Number.isFinite);
  const [low, high] = [Math.min(0, ...rewards), Math.max(1, ...rewards)];
  const visits = group.history.map((row) => {
    const when = [
      row.epoch !== null && `epoch ${row.epoch + 1}`,
      row.step !== null && `step ${number(row.step)}`,
    ].filter(Boolean);
    const outcome = !["delivered", "evaluated"].includes(row.outcome) && el(`span.pill.${row.outcome}`, row.outcome);
    const link = el(
      "a.visit",
      el("span.quiet", when.join(", ") || row.batch),
      el("span", row.reward !== null && el("b", format(row.reward)), outcome),
    );
    link.style.setProperty("--filled", row.reward === null ? 0 : (row.reward - low) / (high - low));
    link.classList.toggle("chosen", row.position === group.position);
    return asLink(link, { group: row.position });
  });
  return el("nav.history", el("span.quiet", group.taskset ? "this task" : "same id"), el("div", visits));
}

function heading(group, format) {
  const { reward, reward_after: after, epoch, step } = group;
  const facts = [
    group.taskset && `set ${group.taskset}`,
    epoch !== null && `epoch ${epoch + 1}`,
    step !== null && `step ${number(step)}`,
    reward !== null &&
      (after === null
        ? `mean reward ${format(reward)}`
        : `mean reward ${format(reward)} before operators, ${format(after)} after`),
  ];
  return el(
    "div.title",
    el(
      "h2",
      `Task ${group.task}`,
      el(
        "span.quiet",
        ` of batch ${group.batch}`,
        facts.filter(Boolean).map((fact) => ` · ${fact}`),
      ),
    ),
    group.superseded && el("span.pill.stale", "superseded"),
    el(`span.pill.${group.outcome}`, group.outcome),
  );
}

function chooser(name, label, options) {
  const select = el(
    "select",
    Object.entries(options).map(([value, text]) => option(value, text)),
  );
  if (Object.hasOwn(options, choices[name])) select.value = choices[name];
  return el("label", `${label} `, set(select, { name, onchange: () => choose({ [name]: select.value }) }));
}

function show() {
  if (!shown) return;
  const group = shown;
  const { experiences = [], messages = [], rewards } = group;
  const mean = meanFormat(group);
  const versions = [...new Set(experiences.flatMap((one) => [...new Set(one.versions)]))].filter(
    (version) => version >= 0,
  );
  const context = {
    view: Object.hasOwn(VIEWS, choices.view) ? choices.view : "both",
    colour: choices.colour,
    position: group.position,
    versions: versions.sort((a, b) => a - b),
    readout: el("span.readout", HINT),
    format: distinguishing(experiences.flatMap((one) => [one.reward, one.metrics.raw_reward])),
    isShaped: group.reward_after !== null,
  };
  const left = group.experience_count - experiences.length;
  const more = left > 0 && set(el("button.more", `Show more: ${number(left)} left`), { onclick: () => loadMore(more) });
  const unstored = !experiences.length && rewards.length > 0;
  fill(
    $("group"),
    heading(group, mean),
    group.reason && el("p.note", group.outcome === "filtered" && "Filtered by ", group.reason),
    group.outcome === "retried" && el("p.note", "This attempt died, and the task was then retried."),
    group.traceback && el("pre", group.traceback),
    history(group, mean),
    el(
      "div.prompt",
      messages.map((one) => message(one, group.position)),
      group.reference !== null &&
        group.reference !== undefined &&
        message({ role: "reference", content: group.reference }),
    ),
    unstored &&
      el("p.quiet", `Its samples are not kept. Their rewards were ${rewards.map(distinguishing(rewards)).join(", ")}.`),
    group.note && el("p.note", group.note),
    experiences.length > 0 && [
      el(
        `div.answers.${context.view}`,
        experiences.map((experience) => sample(experience, context)),
      ),
      more,
      el(
        "div.key",
        chooser("view", "Show", VIEWS),
        context.view !== "conversation" && [
          chooser("colour", "Colour by", { logprob: "logprob", version: "version" }),
          tokenKey(context),
          context.readout,
        ],
      ),
    ],
  );
}

async function loadMore(button) {
  const group = shown;
  button.disabled = true;
  try {
    group.experiences.push(
      ...(await get(`outcomes/${group.position}`, { skip: group.experiences.length }, LONG_TIMEOUT_MS)).experiences,
    );
    if (group === shown) keepingScroll(show);
  } catch (error) {
    fill(button, `Try again: ${error.message}`).disabled = false;
  }
}

function keepingScroll(redraw) {
  const top = $("group").scrollTop;
  redraw();
  $("group").scrollTop = top;
}

async function load() {
  const request = ++requests;
  needsLoad = !run.overview;
  if (needsLoad || !/^[1-9]\d*$/.test(choices.group)) return ([shown] = [null, fill($("group"))]);
  const rewinds = run.overview.rewinds.length;
  $("group").classList.add("loading");
  try {
    const group = await get(`outcomes/${choices.group}`, { skip: 0 }, LONG_TIMEOUT_MS);
    if (request !== requests) return;
    const isSame = shown?.position === group.position && shown.run === group.run;
    if (!(isSame && group.ask_again)) {
      [shown, rewindsSeen] = [group, rewinds];
      show();
      if (!isSame) $("group").scrollTop = 0;
    }
    if (group.ask_again) load();
  } catch (error) {
    if (request !== requests) return;
    [shown, needsLoad] = [null, true];
    fill($("group"), el("p.note", error.message));
  }
  $("group").classList.remove("loading");
}

// Change only the heading of a group that has been retried or superseded, since the rest may be being read.
async function refreshHeading(group) {
  const rewinds = run.overview.rewinds.length;
  const latest = await get(`outcomes/${group.position}`, { skip: 0 }, LONG_TIMEOUT_MS).catch(() => null);
  if (group !== shown || latest?.run !== group.run) return;
  rewindsSeen = rewinds;
  if (latest.outcome === group.outcome && latest.superseded === group.superseded) return;
  set(group, { outcome: latest.outcome, superseded: latest.superseded });
  $("group").firstElementChild.replaceWith(heading(group, meanFormat(group)));
}

// Load the chosen group if that has yet to succeed. One that is shown is never redrawn, so that it can be read.
export function refreshGroup() {
  const isStillDead = ({ position }) => run.overview.dead.some((row) => row.position === position);
  const mayHaveChanged = (group) =>
    rewindsSeen !== run.overview.rewinds.length || (group.outcome === "dead" && !isStillDead(group));
  if (needsLoad) load();
  else if (shown && mayHaveChanged(shown)) refreshHeading(shown);
}

onChoice(["group", "run"], load);
onChoice(["view", "colour"], () => keepingScroll(show));
