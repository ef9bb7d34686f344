// One experience of a group: as a conversation, and token by token.

import { el, fill, set } from "../dom.js";
import { counted, number, signed } from "../format.js";

export const HINT = "Point at a token for its id, logprob and version.";
const DARKEST_LOGPROB = -5;
const VERSION_COLOURS = 4;
const LONGEST_OPEN_THOUGHT = 600;
// The browser lays out a turn of more tokens than this only when it comes into view.
const MANY_TOKENS = 500;
// So many equal tokens in a row that were not sampled, as an image's placeholders are, show as one with their count.
const SHORTEST_RUN = 4;
const METRICS_IN_HEADING = 2;
const ROLES = ["system", "user", "assistant", "tool", "reference"];

const roleLabel = (role) => el(`span.role${ROLES.includes(role) ? `.${role}` : ""}`, role);

// An image of the group at a journal position, as a link to its full size.
function image(digest, position) {
  const src = `api/outcomes/${position}/images/${digest}`;
  const picture = set(el("img"), { src, alt: `image ${digest.slice(0, 12)}`, loading: "lazy" });
  return set(el("a.image", picture), { href: src, target: "_blank" });
}

export function message({ role, content, parts, reasoning, calls = [], call_id }, position) {
  const body = parts?.map((part) => (part.image ? image(part.image, position) : el("div.text", part)));
  const thought = reasoning && el("details.reasoning", el("summary", "reasoning"), el("div.text", reasoning));
  const call = ({ name, arguments: values, id }) =>
    el("div.call", el("span.quiet", "calls "), el("b", name), ` ${values}`, id && el("span.quiet", ` ${id}`));
  const isEmpty = !content && !parts && !reasoning && !calls.length;
  return el(
    "div.message",
    roleLabel(role),
    el(
      "div",
      thought && set(thought, { open: reasoning.length <= LONGEST_OPEN_THOUGHT }),
      call_id && el("div.facts", `result of ${call_id}`),
      isEmpty ? el("span.quiet", "(empty)") : (body ?? (content && el("div.text", content))),
      calls.map(call),
    ),
  );
}

function conversation(experience, { position }) {
  const { conversation, turns, pieces, images } = experience;
  if (conversation.length) return conversation.map((one) => message(one, position));
  const shown = images.length > 0 && message({ role: "images", parts: images.map((image) => ({ image })) }, position);
  if (!pieces) return [shown, el("p.quiet", "The run kept no text, and there is no tokenizer to decode its tokens.")];
  const decoded = (turn) => {
    const texts = runs(experience, turn).map(({ text }) => text);
    return message({ role: turnLabel(turn.roles, turn.sampled), content: texts.join("") });
  };
  return [shown, turns.map(decoded)];
}

// Return the `index` and the `text` of each token of a turn, where one stands for each run of an image's placeholders.
function runs({ ids, pieces, images }, { start, end, sampled }) {
  const found = [];
  for (let index = start; index < end; ) {
    let count = 1;
    while (images.length && !sampled && index + count < end && ids[index + count] === ids[index]) count++;
    if (count < SHORTEST_RUN) count = 1;
    const text = pieces ? pieces[index] : `${ids[index]} `;
    found.push({ index, text: count > 1 ? `${text}×${count} ` : text });
    index += count;
  }
  return found;
}

const turnLabel = (roles, sampled) => roles.join(", ") || (sampled ? "assistant" : "context");

function tokens(experience, { colour, versions, readout }) {
  const { ids, logprobs, mask } = experience;
  const token = ({ index, text }, sampled) => {
    const span = set(el("span", text), { index });
    if (!sampled) return span;
    if (colour === "version")
      span.className = `version${versions.indexOf(experience.versions[index]) % VERSION_COLOURS}`;
    else span.style.setProperty("--surprise", Math.min(1, logprobs[index] / DARKEST_LOGPROB));
    span.classList.toggle("masked", !mask[index]);
    return span;
  };
  const turns = experience.turns.map(({ start, end, roles, sampled }) => {
    const spans = runs(experience, { start, end, sampled }).map((run) => token(run, sampled));
    return el(
      "div.message",
      roleLabel(turnLabel(roles, sampled)),
      el(`div.tokens${sampled ? "" : ".given"}${spans.length > MANY_TOKENS ? ".long" : ""}`, spans),
    );
  });
  const view = el("div.token-view", turns);
  view.onpointerover = ({ target: { index } }) => {
    if (index === undefined) return;
    const [logprob, version] = [logprobs[index], experience.versions[index]];
    const sampled = `logprob ${number(logprob)} (p ${number(Math.exp(logprob))}) · version ${version}`;
    fill(
      readout,
      [`id ${ids[index]}`, version >= 0 ? sampled : "not sampled", !mask[index] && "masked out"]
        .filter(Boolean)
        .join(" · "),
    );
  };
  view.onpointerleave = () => fill(readout, HINT);
  return view;
}

export function tokenKey({ colour, versions }) {
  const scale =
    colour === "version"
      ? versions.map((version, index) => el(`span.swatch.version${index % VERSION_COLOURS}`, version))
      : el("span", "0 ", el("span.ramp"), ` ${DARKEST_LOGPROB}`);
  return [scale, el("span.swatch.given", "not sampled"), el("span.swatch.masked", "masked out")];
}

export function sample(experience, context) {
  const { turn, reward, advantage, ids, mask, prompt } = experience;
  const { raw_reward: before, ...metrics } = experience.metrics;
  const masked = experience.versions.filter((version, index) => version >= 0 && !mask[index]).length;
  const versions = [...new Set(experience.versions)].filter((version) => version >= 0);
  const facts = [
    counted(ids.length, "token") + (masked ? `, ${number(masked)} sampled but masked out` : ""),
    experience.finish_reason !== "stop" && "cut short",
    versions.length > 0 && `version ${versions.join(", ")}`,
  ].filter(Boolean);
  const figures = Object.entries(metrics).map(([name, value]) => `${name} ${number(value)}`);
  if (figures.length <= METRICS_IN_HEADING) facts.push(...figures.splice(0));
  const [format, isShaped] = [context.format, context.isShaped || before !== undefined];
  return el(
    "article.answer",
    el(
      "div.title",
      el(
        "h3",
        `Sample ${experience.sample}`,
        turn > 0 && `, part ${turn + 1}`,
        " ",
        el("span.facts", facts.join(" · ")),
      ),
      advantage !== null && el("span.facts", `advantage ${signed(advantage)}`),
      before !== undefined && el("span.pill", `reward ${format(before)} before operators`),
      el(
        `span.pill${advantage > 0 ? ".better" : advantage < 0 ? ".worse" : ""}`,
        `reward ${format(reward)}${isShaped ? " after operators" : ""}`,
      ),
    ),
    figures.length > 0 && el("div.facts", figures.join(" · ")),
    el(
      "div.views",
      context.view !== "tokens" && el("div.conversation", conversation(experience, context)),
      context.view !== "conversation" &&
        el(
          "div",
          tokens(experience, context),
          prompt &&
            el(
              "details.facts",
              el("summary", `Prompt, ${counted(experience.prompt_length, "token")}`),
              el("pre", prompt),
            ),
        ),
    ),
  );
}
