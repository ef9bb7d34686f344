"""The table of known layouts, each of which says which columns make up a row's prompt and its reference."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from rollstream.producers.sources.columns import find_column

PROMPT = ("messages", "prompt", "question", "problem")
REFERENCE = ("reference", "answer", "reward_model.ground_truth", "ground_truth", "solution")
"""`PROMPT` and `REFERENCE` are all that reading 1 looks for. Only a reference from one of these leaves `task.data`."""

ACCEPTED = ("answers.text", "answers", "golden_answers")
"""The columns that list every accepted answer."""
FIRST_OPTION = ("a", "option_a", "choice_a")
"""The first of several columns that hold one option each."""

_QUESTION = ("question", "problem")
_CONTEXT = ("body", "context", "passage", "article", "story")
_FINAL = ("final_answer", "expected_answer", "correct_answer")
_INDEX = ("correct", "answer_index", "answer_idx")
_KEY = ("answerkey", "answer_key", *_INDEX, "label", "gold")


class RowLayout(NamedTuple):
    """The names of the columns that are tried for each role, best first.

    A row has the layout if it has a column for each of `prompt`, `options`, `tests` and `needs` that lists any.
    """

    prompt: tuple[str, ...]
    reference: tuple[str, ...] = ()
    """Columns that hold the reference in this layout only."""
    system: tuple[str, ...] = ()
    history: tuple[str, ...] = ()
    """Earlier turns, as pairs of a user's message and the reply."""
    context: tuple[str, ...] = ()
    """Text that goes before the prompt."""
    input: tuple[str, ...] = ()
    """Text that goes after the prompt."""
    options: tuple[str, ...] = ()
    """The options of a multiple-choice question."""
    tests: tuple[str, ...] = ()
    """Tests that show the model which function to write."""
    needs: tuple[str, ...] = ()

    def fits(self, keys: tuple[Any, ...]) -> bool:
        return all(_has(keys, names) for names in (self.prompt, self.options, self.tests, self.needs) if names)

    def references(self, keys: tuple[Any, ...]) -> tuple[str, ...]:
        """Return the columns that are tried for the reference of a row with these keys."""
        *answers, solution = REFERENCE
        # Beside a column that says which is right, `answers` are options, and not all of them are accepted.
        accepted = () if _has(keys, _INDEX) else ACCEPTED
        # Beside a final answer, even a blank one, `solution` is the proof.
        return (*answers, *_FINAL, *self.reference, *accepted, *(() if _has(keys, _FINAL) else (solution,)))


PARTS = ("system", "history", "context", "input", "options", "tests")
"""The roles that add to the prompt."""

LAYOUTS = (
    # OpenAI's chat format.
    RowLayout(("messages",)),
    # Sanitized MBPP.
    RowLayout(("prompt",), tests=("test_list",)),
    # verl and HumanEval. A column of this name is the whole prompt, so no other is added to it.
    RowLayout(("prompt",)),
    # MMLU, MMLU-Pro, ARC, AQuA, RACE and C-Eval.
    RowLayout(_QUESTION, _KEY, context=_CONTEXT, options=("options", "choices", *FIRST_OPTION)),
    # Quizzes that call their options `answers`.
    RowLayout(_QUESTION, _INDEX, context=_CONTEXT, options=("answers",), needs=_INDEX),
    # GSM8K, MATH, SVAMP, ASDiv and SQuAD.
    RowLayout(_QUESTION, context=_CONTEXT),
    # ShareGPT.
    RowLayout(("conversations", "conversation"), system=("system",)),
    # Alpaca and Dolly.
    RowLayout(("instruction",), ("output", "response"), ("system",), ("history",), input=("input", "context")),
    # MBPP.
    RowLayout(("text",), tests=("test_list",)),
)
"""A row is read by the first layout that fits it and whose prompt is not blank."""


def _has(keys: tuple[Any, ...], names: Sequence[str]) -> bool:
    return any(find_column(keys, name) for name in names)
