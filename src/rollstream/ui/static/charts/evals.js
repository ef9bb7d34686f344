// The table of evals.

import { el } from "../dom.js";
import { number, scoreText } from "../format.js";
import { showPanel } from "../status.js";
import { scoreNames } from "./lines.js";

const MOST_EVALS_LISTED = 200;

export function showEvals({ own, pass_reward }) {
  const evals = own.evals.slice(-MOST_EVALS_LISTED).reverse();
  const names = scoreNames(evals).filter((name) => name === "mean" || name.startsWith("pass@"));
  const rows = evals.map((one) => [
    one.name,
    `${number(one.step)}${one.abandoned ? " (abandoned)" : ""}`,
    ...names.map((name) => scoreText(name === "mean" ? Object.values(one.scores)[0] : one.scores[name])),
    one.heading.slice(one.heading.lastIndexOf("(") + 1, -1),
  ]);
  const some = evals.length < own.evals.length && `, the latest ${evals.length} of ${number(own.evals.length)}`;
  const title = ["Evals", some, el("span.quiet", ` ± one standard error; a reward of ${number(pass_reward)} passes`)];
  showPanel("evals", title, ["Set", "Step", ...names, "Scored"], rows);
}
