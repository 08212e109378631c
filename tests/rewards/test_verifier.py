"""The maths verifier. The verdicts here and in verifier_cases.jsonl are model-labelled."""

import json
import pathlib
import threading
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rljax.rewards import countdown, math_correct, think_format, token_f1

CASES = pathlib.Path(__file__).with_name("verifier_cases.jsonl").read_text().splitlines()
quick = settings(derandomize=True, deadline=None, database=None, max_examples=150)


def box(text):
    return rf"So it is $\boxed{{{text}}}$."


@pytest.mark.parametrize("case", [json.loads(line) for line in CASES], ids=lambda c: c["kind"])
def test_labelled_case(case):
    assert math_correct(case["completion"], case["answer"]) is case["correct"]


@pytest.mark.parametrize(
    "reply",
    [
        r"\boxed{41}, no wait: \boxed{42}",
        r"\boxed{42} and \boxed{42}",
        r"\boxed{42}" + " Then 7 more words follow." * 500,
        r"\boxed{42}. The answer is correct.",
        r"\boxed{42}. The answer is 2 more than last time.",
        r"\boxed{41}. That missed a case, so the final answer is 42.",
        r"$\boxed 42$ it is, from 6 and 7",
        r"\boxed{\textbf{42}}",
        "#### 42.\nThat took 3 steps.",
        "#### 42 apples",
        "####\n42",
        "#### Step 1\nAdd them.\n#### Step 2\nWe get 42.",
        "#### 1. Add the numbers\nWe get 42.",
        "#### Final Answer\n42\nThat took 3 steps.",
        "<answer>41</answer> <answer> 42 </answer> in 3 steps",
        "<answer>The sum of 12 and 30 is 42.</answer>",
        "<think>41?</think>It is 42",
        "41?</think>It is 42",
        "The answer is **42**. It took 3 steps.",
        "The answer is 42!",
        "The answer is 42 dollars for 3 people.",
        "The answer is:\n12 + 30\n= 42",
        r"\boxed{42}. We check our answer: 42 - 30 = 12.",
        r"\boxed{42}. The answer is 6 times 7.",
        "The answer is 42 because 6 * 7 gives it.",
        "The answer is 42, found in 3 steps.",
        "The answer is 12 + 30 = 42.",
        "**Final Answer:**\n\\[\n42\n\\]\nChecked 2 times.",
        "Final Answer: The final answer is $42$. I hope it is correct.",
        "Answer: First we take the 12 apples.\nAdding 30 gives 42.",
        "12 + 30 = 42. I hope the answer is correct.",
    ],
    ids=lambda reply: reply[:50],
)
def test_the_last_marked_answer_wins(reply):
    assert math_correct(reply, "42")
    assert not any(math_correct(reply, other) for other in (41, 4242, 2, 3, 7, 12, 30))


@pytest.mark.parametrize(
    "reply",
    [
        "42",
        "12 + 30 = 42.",
        "12+30=42",
        "12 + 30\n= 42",
        "The sum of 12 and 30 is 42.",
        "12 plus 30 equals 42!",
        "She has $42 left.",
        r"We get \(12 + 30 = 42\).",
        "It is a 42-year-old tree.",
        "2 + 10 = 12 and 12 + 30 = 42",
        "Add them (12 and 30 make 42).",
        "I count 42 apples in all.",
        "The total:\n- 42",
        "So it is *42*.",
        "12 + 30 = 42 - that is the sum.",
        "答案是42。",
        "12 + 30 = 42 \N{PARTY POPPER}",
        "Whether you add 12 to 30 or the other way round, the result is 42.",
    ],
)
def test_without_a_marker_the_last_number_counts(reply):
    assert math_correct(reply, 42)
    assert not any(math_correct(reply, other) for other in (-42, 2, 12, 30))


@pytest.mark.parametrize(
    "reply",
    [
        "",
        "41 or 42",
        "It is 41, or maybe 42.",
        "41 apples or 42 apples",
        "It is 41. Or 42.",
        "12 + 30 = 41 or 42",
        "40, 41, 42",
        "40 41 42",
        "Between 41 and 42.",
        "About 41-42.",
        "It is not 42.",
        "The answer is not 42.",
        "The answer is 41 or 42.",
        "The answer is 41, or 42.",
        "The answer is 41 (or 42).",
        "The answer is 41. Or 42.",
        "#### 41 or 42",
        "<answer>41, 42</answer>",
        r"\boxed{41 \text{ or } 42}",
        r"\boxed{42 \text{ or more}}",
        r"$\boxed{41}$ or $\boxed{42}$",
        r"\boxed{41} \quad \text{or} \quad \boxed{42}",
        r"\boxed{4}\boxed{2}",
        "It is 142.",
        "It is 0.42.",
        "It is 1/42.",
        "It is 42 million.",
        r"It is $42\sqrt{3}$.",
        r"It is $2 \sqrt{42}$.",
        "It is x + 42.",
        "x > 42",
        r"42, so \boxed{42",
        r"\boxed{41}, no: \boxed{",
        "<answer>42",
        r"<think>\boxed{42}",
        r"<think>\boxed{42}</think>",
        r"<think>a</think>\boxed{42}<think>but",
    ],
)
def test_hedges_fragments_and_unfinished_replies_are_wrong(reply):
    assert not math_correct(reply, 42)
    assert not math_correct(reply, 41)


@pytest.mark.parametrize("reply", ["12 + 30", "The answer is 12 + 30.", box("12+30"), box("6*7")])
def test_copying_the_sum_from_the_question_is_wrong(reply):
    assert not any(math_correct(reply, gold) for gold in (42, 30, 7))


EQUAL = r"""
    1,000 | 1000 ;; 1{,}000 | 1000 ;; 10,\!080 | 10080 ;; 1\,000 | 1 000 ;; \$1,250.50 | 1250.5
    €5 | 5 euros ;; -\$5 | -5 ;; 007 | 7.0 ;; .5 | \dfrac12 ;; 2/4 | \frac 1 2 ;; 1 1/2 | 1.5
    -1\frac{4}{5} | -1.8 ;; 0.\overline{3} | 1/3 ;; 0.1\overline{6} | 1/6 ;; 1e-3 | 0.001
    5 cm | 5\text{ centimeters} ;; 15\mbox{ cm}^2 | 15 square centimeters ;; 5 m | 5 ;; 5km | 5
    18 apples | 18 ;; 60 mph | 60 miles per hour ;; 90^{\circ} | 90 degrees ;; 2.5 million | 2500000
    25\% | 25 ;; 25\% | 0.25 ;; 52_8 | 52_{8} ;; 52_8 | 52 ;; 3rd | 3 ;; 2**10 | 1024 ;; 5! | 120
    2\sqrt{2} | \sqrt{8} ;; \frac{1}{\sqrt3} | \frac{\sqrt{3}}{3} ;; sqrt(12) | √12 ;; 2pi | 2π
    \sqrt[3]{-8} | -2 ;; \sqrt2\sqrt2-2 | 0 ;; \log_2 8 | 3 ;; \binom{5}{2} | 10 ;; \sin\pi | 0
    x^2+2x+1 | (x+1)^2 ;; (a+5)(b+2) | ab+2a+5b+10 ;; \cot x | \frac{\cos x}{\sin x}
    \sin 2x | 2\sin x\cos x ;; \sin^2 x+\cos^2 x | 1 ;; (1+i)^2 | 2i ;; 6-5i | -5i+6 ;; x=5 | 5
    y=2x+3 | 2x-y+3=0 ;; x+y=1 | 2y+2x=2 ;; 1,-2 | -2, 1 ;; x=1 \text{ or } x=-2 | \{-2,1\}
    1\pm\sqrt{2} | 1-\sqrt2, 1+\sqrt2 ;; \{1\pm i,0\} | 0,1+i,1-i ;; (x,y)=(1,2) | (1,2)
    \left( 3, \frac{\pi}{2} \right) | (3,\pi/2) ;; (12,102) | (12, 102) ;; x \in [-2,7] | [-2,7]
    -2 \le x < 7 | [-2,7) ;; x>3 | (3,+\infty) ;; (0,1)\cup(2,3) | (2,3) \cup (0,1)
    \begin{pmatrix} 1/2 \\ 2 \end{pmatrix} | (0.5,2) ;; \text{(C)} | C ;; \text{East} | east
    \begin{pmatrix}1&0\\0&1\end{pmatrix} | \begin{bmatrix} 1 & 0 \\ 0 & 1.0 \end{bmatrix}
    \emptyset | \{\} ;; 3:4 | 3 : 4 ;; 2^{2^{99}} | 2^{ 2^{99} } ;; \frac{\pi}{2} | \frac\pi2
"""
DIFFERENT = r"""
    -5 | 5 ;; 5 km | 5 m ;; 5 cm^2 | 5 cm ;; \$5 | 5 cents ;; \$5 | €5 ;; 52_8 | 52_9 ;; 5m | 5
    2 xy | 2 ;; 2\pi | 2 ;; 2 pi | 2 ;; 5 million | 5 ;; 5 squared | 5 ;; 2 and a half | 2
    (1,2) | (2,1) ;; (1,2] | (1,2) ;; (1,2) | 1,2 ;; (1,234) | 1234 ;; 1,2 | 1,2,3 ;; 1,1,2 | 1,2,2
    1,23 | 123 ;; 4 2 | 8 ;; 4 2 | 42 ;; 3\frac{1}{2} | 1.5 ;; 3 1/2 | 31/2 ;; 1e-30 | 0
    1e-30 | 2e-30 ;; e^{-1000} | 0 ;; 10^{20}+\pi | 10^{20} ;; 2^{64} | 18446744073709551617
    \sqrt{4}\cdot 2^{60} | 2305843009213693953 ;; 0.333 | 1/3 ;; 3.14159 | \pi ;; 2500\% | 25\%
    1.41421356 | \sqrt2 ;; 25\% | 2500 ;; x | y ;; a+c | 2b ;; \sqrt{x^2} | x ;; x^2+1 | (x+1)^2
    east | seat ;; x=1,y=2 | x=2,y=1 ;; y=2x | y=3x ;; x+y-5=0 | 0 ;; x<3 | x\le 3 ;; x<3 | 3
    1\pm\sqrt2 | 1+\sqrt2 ;; \infty | -\infty ;; 2^{2^{99}} | 2^{2^{98}} ;; 5!! | 120 ;; 3:4 | 4:3
    \begin{pmatrix}1&2\\3&4\end{pmatrix} | \begin{pmatrix}1&3\\2&4\end{pmatrix}
"""


def pairs(table):
    cells = table.strip().replace("\n", ";;").split(";;")
    return [tuple(side.strip() for side in cell.split(" | ")) for cell in cells]


@pytest.mark.parametrize(("a", "b"), pairs(EQUAL))
def test_spellings_of_one_answer_match(a, b):
    assert math_correct(box(a), b)
    assert math_correct(box(b), a)


@pytest.mark.parametrize(("a", "b"), pairs(DIFFERENT))
def test_different_answers_are_told_apart(a, b):
    assert math_correct(box(a), a) and math_correct(box(b), b)
    assert not math_correct(box(a), b)
    assert not math_correct(box(b), a)


def test_units_and_formulas_are_read_in_prose_too():
    assert math_correct("It is 5 km away.", "5 kilometers")
    assert not math_correct("It is 5 km away.", "5 cm")
    assert math_correct(r"The side is $5 \sqrt{3}$ long.", r"\sqrt{75}")
    assert math_correct("The point is (2, -5).", "(2,-5)")
    assert math_correct("12 - 30 = -18", -18)


@pytest.mark.parametrize(
    ("gold", "value"),
    [
        (0, "0"),
        (2**70, "1180591620717411303424"),
        (0.1, r"\frac{1}{10}"),
        (1e-7, "0.0000001"),
        (r"$\frac{\pi}{2}$", r"\pi/2"),
        (r"\lfloor x \rfloor", r"\lfloor x\rfloor"),
        ("She has 3 * 4 = <<3*4=12>>12 eggs, and 2 break.\n#### 1,010", "1010"),
        (r"We have $x=2$, so $y = \boxed{\frac{1}{2}}$ by rule 3.", "0.5"),
        (["1/2", "50"], "50"),
    ],
)
def test_every_kind_of_gold_matches_its_value(gold, value):
    assert math_correct(box(value), gold)
    assert not math_correct(box(2), gold)


@pytest.mark.parametrize(
    "gold", ["", " ", None, float("nan"), [], "?", "$$", "####", r"\boxed{}", r"\frac{1}", "1/0"]
)
def test_an_unreadable_gold_matches_nothing(gold):
    assert not any(math_correct(reply, gold) for reply in ("", "0", str(gold), box(gold)))


@quick
@given(st.fractions(), st.integers(1, 50))
def test_fractions_are_compared_exactly(value, scale):
    reply = box(rf"\frac{{{value.numerator * scale}}}{{{value.denominator * scale}}}")
    assert math_correct(reply, str(value))
    assert not math_correct(reply, str(value + Fraction(1, 10**40)))


PIECES = r"""\boxed{ { } ( ) [ ] \{ \} \frac \sqrt \binom \pm \cup \text{ \sin \log _ ^ ! | , . = <
    + - * / \ $ % & \\ 0 1 9 1e308 .5 x i e \pi #### <answer> </answer> or and cm million ² ٣"""
soup = st.lists(st.sampled_from([*PIECES.split(), " ", "\n", "answer is "]), max_size=12)


@quick
@given(soup.map("".join), soup.map("".join))
def test_any_text_gets_a_verdict(reply, gold):
    assert math_correct(reply, gold) in (True, False)
    assert math_correct(box(reply), reply) in (True, False)
    assert countdown(reply, [1, 9], 9) in (True, False)


COSTLY = [
    "9^{9^{9^{9^9}}}",
    "9^" * 400 + "9",
    "(10^{9})!",
    "((99!)!)!",
    r"\binom{10^{100}}{10^{50}}",
    r"\sqrt[10^{-99}]{3}",
    "1e" + "9" * 900,
    "7" * 5000,
    "(" * 450 + "2" + ")" * 450,
    "{" * 20_000 + "2" + "}" * 20_000,
    r"\sqrt" * 190 + "2",
    r"\log_" * 190 + "2",
    r"\{2\pm" * 100 + "3" + r"\}" * 100,
    "x^{99}" * 150,
    "2," * 490 + "2",
    *(piece * 20_000 for piece in (r"\boxed{", "#### ", "answer is ", "2 or ", " ", "(", "2+")),
]


def test_costly_replies_get_a_verdict_off_the_main_thread():
    verdicts = []

    def judge():
        for text in COSTLY:
            for reply in (text, box(text), f"#### {text}"):
                verdicts.append(
                    math_correct(reply, 1)
                    or math_correct("1", reply)
                    or countdown(reply, [2, 3], 5)
                    or think_format(reply)
                    or token_f1(reply, "Paris")
                )

    thread = threading.Thread(target=judge, daemon=True)
    thread.start()
    thread.join(timeout=120)
    assert verdicts == [False] * (3 * len(COSTLY))


def test_a_number_too_long_to_evaluate_is_compared_as_text():
    assert math_correct(box("7" * 5000), "7" * 5000)
    assert not math_correct(box("7" * 4999 + "8"), "7" * 5000)
