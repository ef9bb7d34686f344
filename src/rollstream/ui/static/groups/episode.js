// One experience of a group: as a conversation, and token by token.

import { el, fill, set } from "../dom.js";
import { counted, number, signed } from "../format.js";

export const HINT = "Point at a token for its id, logprob and version.";
const DARKEST_LOGPROB = -5;
const VERSION_COLOURS = 4;
const LONGEST_OPEN_THOUGHT = 600;
// The browser lays out a turn of more tokens than this only when it comes into view.
const MANY_TOKENS = 500;
const METRICS_IN_HEADING = 2;
const ROLES = ["system", "user", "assistant", "tool", "reference"];

const roleLabel = (role) => el(`span.role${ROLES.includes(role) ? `.${role}` : ""}`, role);

export function message({ role, content, reasoning, calls = [], call_id }) {
  const thought = reasoning && el("details.reasoning", el("summary", "reasoning"), el("div.text", reasoning));
  const call = ({ name, arguments: values, id }) =>
    el("div.call", el("span.quiet", "calls "), el("b", name), ` ${values}`, id && el("span.quiet", ` ${id}`));
  const isEmpty = !content && !reasoning && !calls.length;
  return el(
    "div.message",
    roleLabel(role),
    el(
      "div",
      thought && set(thought, { open: reasoning.length <= LONGEST_OPEN_THOUGHT }),
      call_id && el("div.facts", `result of ${call_id}`),
      isEmpty ? el("span.quiet", "(empty)") : content && el("div.text", content),
      calls.map(call),
    ),
  );
}

function conversation({ conversation, turns, pieces }) {
  if (conversation.length) return conversation.map(message);
  if (!pieces) return el("p.quiet", "The run kept no text, and there is no tokenizer to decode its tokens.");
  return turns.map(({ start, end, roles, sampled }) =>
    message({ role: turnLabel(roles, sampled), content: pieces.slice(start, end).join("") }),
  );
}

const turnLabel = (roles, sampled) => roles.join(", ") || (sampled ? "assistant" : "context");

function tokens(experience, { colour, versions, readout }) {
  const { ids, pieces, logprobs, mask } = experience;
  const token = (index, sampled) => {
    const span = set(el("span", pieces ? pieces[index] : `${ids[index]} `), { index });
    if (!sampled) return span;
    if (colour === "version")
      span.className = `version${versions.indexOf(experience.versions[index]) % VERSION_COLOURS}`;
    else span.style.setProperty("--surprise", Math.min(1, logprobs[index] / DARKEST_LOGPROB));
    span.classList.toggle("masked", !mask[index]);
    return span;
  };
  const turns = experience.turns.map(({ start, end, roles, sampled }) => {
    const spans = Array.from({ length: end - start }, (_, offset) => token(start + offset, sampled));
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
      context.view !== "tokens" && el("div.conversation", conversation(experience)),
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
