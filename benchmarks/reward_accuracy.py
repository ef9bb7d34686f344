"""How often the built-in rewards agree with public data sets. Each option is the path of one, and may be left out.

python -m benchmarks.reward_accuracy --humaneval HumanEval.jsonl.gz --math500 test.json \
    --math-verify pairs.jsonl --gsm8k model_solutions.jsonl
"""

import argparse
import gzip
import json
from collections import Counter
from pathlib import Path

import rollstream as rs
from rollstream.errors import PermanentError


def read_rows(path):
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    return json.loads(data) if path.suffix == ".json" else [json.loads(line) for line in data.splitlines()]


def score(reward, response, reference):
    """Return the reward, or "refused"."""
    try:
        return int(reward(response, rs.Task(reference=reference)))
    except PermanentError:
        return "refused"


def humaneval(path):
    """Rows have `prompt`, `canonical_solution`, `test` and `entry_point`. It is read as a task file with no options."""
    rows, tasks = read_rows(path), list(rs.read_tasks(path))
    always_equal = "    return type('Anything', (), {'__eq__': lambda *_: True})()"
    replies = {
        "the canonical body": lambda row: row["canonical_solution"],
        "the body, stripped": lambda row: row["canonical_solution"].strip(),
        "the whole function, then an example": lambda row: (
            f"```python\n{row['prompt']}{row['canonical_solution']}```\n"
            f"Use:\n```python\nx = {row['entry_point']}(y)\n```"
        ),
        "an empty reply": lambda row: "",
        "a stub": lambda row: f"```python\n{row['prompt']}    pass\n```",
        "an exit with status 0": lambda row: "    raise SystemExit(0)",
        "an always-equal object": lambda row: always_equal,
        "the solution in an unfinished thought": lambda row: f"<think>{row['prompt']}{row['canonical_solution']}",
    }
    for name, reply in replies.items():
        passed = sum(rs.rewards.code(reply(row), task) for row, task in zip(rows, tasks, strict=True))
        print(f"HumanEval, {name}: {passed:.0f} of {len(rows)} score 1")


def math500(path):
    """Rows have `answer`. Each is graded against itself, and against the next row's if that is written differently."""
    answers = [row["answer"] for row in read_rows(path)]
    others = [(one, other) for one, other in zip(answers, answers[1:] + answers[:1], strict=True) if one != other]
    for reward in (rs.rewards.math, rs.rewards.symbolic):
        for form in ("\\boxed{%s}", "The answer is $%s$."):
            scores = [score(reward, form % answer, answer) for answer in answers]
            missed = [answer for answer, value in zip(answers, scores, strict=True) if value == 0]
            print(f"MATH-500, {reward.__name__}, its own answer as {form % '…'}: {dict(Counter(scores))}", *missed)
        paid = [pair for pair in others if score(reward, f"\\boxed{{{pair[1]}}}", pair[0]) == 1]
        print(f"MATH-500, {reward.__name__}, another's answer: {len(paid)} of {len(others)} score 1", *paid)


def math_verify(path):
    """Rows have `reference`, `response` and `equal`."""
    for reward in (rs.rewards.math, rs.rewards.symbolic):
        outcomes = Counter()
        for line, row in enumerate(read_rows(path), 1):
            value = score(reward, row["response"], row["reference"])
            wrong = "false positive" if value else "false negative"
            outcome = value if value == "refused" else "agree" if value == row["equal"] else wrong
            outcomes[outcome] += 1
            if outcome == wrong:
                print(f"  line {line}, {outcome}: {row['reference'][-60:]!r} and {row['response'][-100:]!r}")
        print(f"Math-Verify, {reward.__name__}: {dict(outcomes)}")


def gsm8k(path):
    """Rows have `ground_truth`, and maps of `solution` and `is_correct`."""
    rows = read_rows(path)
    pairs = [(given, row["ground_truth"]) for row in rows for given in row.values() if isinstance(given, dict)]
    agreed = sum(score(rs.rewards.math, given["solution"], truth) == given["is_correct"] for given, truth in pairs)
    print(f"GSM8K, math: {agreed} of {len(pairs)} labels agree")


if __name__ == "__main__":
    measurements = (humaneval, math500, math_verify, gsm8k)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for measure in measurements:
        parser.add_argument(f"--{measure.__name__.replace('_', '-')}", type=Path, help=measure.__doc__)
    paths = vars(parser.parse_args())
    for measure in measurements:
        if path := paths[measure.__name__]:
            measure(path)
