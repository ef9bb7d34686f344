"""The `symbolic` reward, on real math-verify."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import rollstream as rs
from rollstream.pipeline.scoring.scorer import run_scorer
from tests.rewards import answers

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("response", "reference", "expected"),
    [
        (r"So \boxed{18}.", "18", 1),
        ("#### 18", "9 * 2 = 18\n#### 18", 1),
        ("She makes $18.00", "18", 1),
        ("1,000", "1000", 1),
        (r"\boxed{\frac{1}{\sqrt{2}}}", r"\frac{\sqrt{2}}{2}", 1),
        (r"\boxed{(x+1)^2}", r"It is $\boxed{x^2 + 2x + 1}$.", 1),
        (r"\boxed{\{2, 1\}}", r"\{1, 2\}", 1),
        (r"\boxed{2}", r"2\pi", 0),
        (r"\boxed{\frac{1}{", "18", 0),
        ("no idea", "18", 0),
        (r"\boxed{13}", r"3\sqrt{13}", 0),
        (r"The answer is $\sqrt{117}$.", r"3\sqrt{13}", 1),
        (r"The answer is $\frac{1}{\sqrt{2}}$ or $\frac{\sqrt{2}}{2}$.", r"\frac{\sqrt{2}}{2}", 1),
        (r"The answer is $\sqrt{2}$ or $\sqrt{3}$.", r"\sqrt{2}", 0),
        (r"The answer is $\pi$ or $e$.", r"\pi", 0),
        (r"It is \(e\) or \(\boxed{2\pi}\).", r"2\pi", 0),
        (r"As $x$ or $y$ is even, it is $\boxed{\pi}$.", r"\pi", 1),
        (r"The answer is not $\pi$.", r"\pi", 0),
        (r"The answer is $\frac{a}{b}$, as step 2 shows.", "a/b", 1),
        (r"The answer is $\begin{pmatrix} -2 \\ 7 \end{pmatrix}$.", r"\begin{pmatrix} -2 \\ 7 \end{pmatrix}", 1),
        (r"\boxed{1} and \boxed{-2}", "-2, 1", 1),
        (r"\boxed{\pi}", r'["e", "\\pi"]', 1),
        (r"\boxed{[2, 5]}", "[2, 5]", 1),
        (r"\boxed{2}", "[2, 5]", 0),
        ("5", "2,5", 0),
        ("${-3, 3}$", r"\pm 3", 1),
        (r"\boxed{2}", "2t", 0),
        (r"\boxed{2t + 1}", r"So it is $\boxed{1 + 2t}$.", 1),
        (r"\boxed{c + b + a}", "a + b + c", 1),
        (r"\boxed{3\sqrt{2} \text{ m}}", r"\sqrt{18}", 1),
        (r"\boxed{3.2 \times 10^{-19}}", r"1.6 \times 10^{-19}", 0),
        (r"\boxed{0.0}", r"1.6 \times 10^{-9}", 0),
        (r"\boxed{\frac{1}{2^{98}}}", r"\frac{1}{2^{99}}", 0),
        (r"\boxed{2^{-99}}", r"\frac{1}{2^{99}}", 1),
        ("The answer is $7!$", "5040", 1),
    ],
)
def test_it_compares_expressions_on_any_thread(response, reference, expected):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(rs.rewards.symbolic, response, rs.Task(reference=reference)).result() == expected


def test_it_grades_numbers_hedges_and_thoughts_as_math_does():
    cases = [(reply, "18", 1) for reply in answers.RIGHT] + [(reply, "18", 0) for reply in answers.WRONG]
    cases += [(reply, reference, 1) for reply, reference in answers.EQUAL]
    assert [case for case in cases if rs.rewards.symbolic(case[0], rs.Task(reference=case[1])) != case[2]] == []


async def test_an_answer_too_big_to_work_out_is_killed_and_is_a_scoring_failure(rig):
    reward = {"use": "symbolic", "timeout": 4, "retries": 0}
    replies = {"args": {"replies": [r"\boxed{9^{9^{9^{9}}}}"]}}
    started = await rig(reward=reward, engine=replies, sampling={"max_tokens": 64})
    await started.start_service("scorer", run_scorer)
    await started.roll([rs.Task(prompt="?", reference="18")])

    (dead,) = await started.store.batches.dead()
    assert dead.reason == "reward 'symbolic' failed on sample 0: timed out after 4 s"
