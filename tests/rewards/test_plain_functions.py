import pytest

from rljax.errors import InputError
from rljax.rewards import countdown, exact_match, length_cost, think_format, token_f1


@pytest.mark.parametrize(
    ("reply", "gold", "exact", "f1"),
    [
        ("The  Eiffel Tower.", "eiffel tower", True, 1),
        ("tower Eiffel", "Eiffel tower", False, 1),
        ("in Paris, France", "Paris", False, 0.5),
        ("Paris Paris Paris", "Paris", False, 0.5),
        ("theatre", "atre", False, 0),
        ("red car", ["blue", "red car park", "car"], False, 0.8),
        ("car", ["blue", "a car"], True, 1),
        ("1066", 1066, True, 1),
        ("", "", True, 1),
        ("", [], True, 1),
        ("Paris", "", False, 0),
        ("", "Paris", False, 0),
        ("", ["Paris", "."], False, 0),
        ("", None, False, 0),
        ("<think>Rome?</think> Paris", "Paris", True, 1),
        ("Surely <answer>Paris</answer>", "Paris", True, 1),
        (r"Surely \boxed{\text{Paris}}", "Paris", True, 1),
        ("<think>Paris", "Paris", False, 0),
        ("<think>", "", False, 0),
    ],
)
def test_word_overlap(reply, gold, exact, f1):
    assert exact_match(reply, gold) is exact
    assert token_f1(reply, gold) == pytest.approx(f1)


BODY = "Six\nsevens.</think>\n<answer>42</answer>\n"


def test_format_passes_whoever_wrote_the_opening_tag():
    assert think_format("<think>" + BODY, "assistant\n")
    assert think_format(BODY, "assistant\n<think>\n")
    assert think_format("<answer>42</answer>", "assistant\n<think>\n\n</think>\n\n")
    assert not think_format("<think>" + BODY, "assistant\n<think>\n")
    assert not think_format(BODY, "Start with <think>.\nassistant\n")


@pytest.mark.parametrize(
    "rest",
    [
        "never closed",
        "a <answer>42</answer>",
        "a</think>",
        "a</think>42",
        "a</think><answer>42",
        "a</think><answer> </answer>",
        "a</think>so<answer>42</answer>",
        "a</think><answer>42</answer> more",
        "a</think><answer>41</answer><answer>42</answer>",
        "a</think><think>b</think><answer>42</answer>",
        "<answer>42</answer></think>",
    ],
)
def test_format_fails_on_missing_repeated_or_misordered_tags(rest):
    assert not think_format("<think>" + rest)
    assert not think_format(rest, "<think>")


def test_format_can_ask_for_a_plain_answer():
    assert think_format("<think>a</think>42", answer_tags=False)
    assert not think_format("<think>a</think> ", answer_tags=False)
    assert not think_format("<think>" + BODY, answer_tags=False)


def test_length_cost():
    assert [length_cost(n) for n in (2, 16)] == [2, 16]
    assert [length_cost(n, target=8) for n in (2, 8, 16)] == [0.75, 0, 1]
    assert [length_cost(n, limit=8) for n in (2, 8, 12)] == [0, 0, 0.5]
    with pytest.raises(InputError, match="not both"):
        length_cost(1, target=8, limit=8)


@pytest.mark.parametrize(
    "reply",
    [
        "(3 + 5) * 2",
        "2*(5+3) = 16",
        "16 = (3 + 5) x 2",
        "(3 + 5) * 2 = 8 * 2 = 16",
        "(3 + 5) * 2\n= 16",
        "3 * 5 + 2 = 17 is too much. Take (3 + 5) * 2. That makes 16!",
        "Try these:\n- 3 + 5 + 2\n- (3 + 5) * 2",
        "<think>3 * 5 + 2</think><answer> (3 + 5) * 2 </answer>",
        r"$\boxed{\left(3 + 5\right) \times 2 = 16}$",
    ],
)
def test_countdown_accepts_a_solution(reply):
    assert countdown(reply, [2, 3, 5], 16)
    assert not countdown(reply, [2, 3, 5], 17)
    assert not countdown(reply, [2, 2, 3, 5], 16)


@pytest.mark.parametrize(
    ("reply", "numbers", "target"),
    [
        ("", [2, 3, 5], 16),
        ("16", [2, 3, 5], 16),
        ("8 * 2", [2, 3, 5], 16),
        ("3 + 5 + 3 + 5", [3, 5], 16),
        ("3 + 5 + 2 = 16", [2, 3, 5], 16),
        ("(3 + 5) * 2 = 17", [2, 3, 5], 16),
        ("(3 + 5) * 2 or 3 * 5 + 2", [2, 3, 5], 16),
        ("(3 + 5 * 2", [2, 3, 5], 13),
        ("2(3 + 5)", [2, 3, 5], 16),
        ("2 ** 3 + 5", [2, 3, 5], 13),
        ("2^3 + 5", [3, 5], 8),
        ("2.3 + 5", [3, 5], 8),
        ("-2 + 5", [2, 5], 3),
        ("1 2 + 3", [12, 3], 15),
        ("7 / 2", [7, 2], 3),
        ("5 / (3 - 3)", [3, 3, 5], 0),
        ("<think>(3 + 5) * 2", [2, 3, 5], 16),
        ("<answer>(3 + 5) * 2", [2, 3, 5], 16),
    ],
)
def test_countdown_refuses_what_breaks_the_rules(reply, numbers, target):
    assert not countdown(reply, numbers, target)


@pytest.mark.parametrize("reply", ["8 / (3 - 8 / 3)", r"\boxed{\frac{8}{3 - \frac{8}{3}}}"])
def test_countdown_divides_exactly(reply):
    assert countdown(reply, [3, 3, 8, 8], 24)  # In floating point this is 23.99999999999999.


def test_silence_does_not_match_the_choice_a():
    assert [token_f1(reply, "A") for reply in ("", ".", "the", "(A)")] == [0, 0, 0, 1]
