import datetime
import json

import pytest

from rljax.data import Layout, as_row, load
from rljax.errors import InputError
from rljax.task import Task

USER = {"role": "user", "content": "Hi"}
REPLY = {"role": "assistant", "content": "Hello"}
SYSTEM = {"role": "system", "content": "Be brief."}
BOXED = r"Not \boxed{1} but $\boxed{\{\frac{1}{2}}$."
LAYOUTS = {
    "plain": ({"prompt": "Hi", "completion": " you"}, ("Hi", None, " you", False)),
    "conversation": ({"prompt": [USER], "completion": [REPLY]}, ([USER], None, [REPLY], True)),
    "conversation in a cell": ({"prompt": json.dumps([USER])}, ([USER], None, None, True)),
    "messages": ({"messages": [USER, REPLY] * 2}, ([USER, REPLY, USER], None, [REPLY], True)),
    "text": ({"text": "Once."}, ("", None, "Once.", False)),
    "text with answer": ({"text": "1+1=", "answer": 2}, ("1+1=", "2", None, False)),
    "gsm8k": (
        {"question": "Q", "answer": "2*500=<<2*500=1000>>1000\n#### 1,000"},
        ("Q", "1,000", "2*500=1000\n#### 1,000", True),
    ),
    "math": ({"problem": "Q", "solution": BOXED, "answer": "x"}, ("Q", "x", BOXED, True)),
    "math box": ({"problem": "Q", "solution": BOXED}, ("Q", r"\{\frac{1}{2}", BOXED, True)),
    "svamp": ({"Body": "Two", "Question": "Q?", "Answer": 51.0}, ("Two. Q?", "51", None, True)),
    "alpaca": (
        {"instruction": "Do", "input": "it", "output": "ok"},
        ("Do\n\nit", None, "ok", True),
    ),
    "alpaca without input": ({"instruction": "Do", "input": ""}, ("Do", None, None, True)),
    "big-bench": ({"input": "Q", "answer": "B", "target": "A"}, ("Q", "A", None, True)),
}


def one(row, **layout):
    [task] = load([row], Layout(**layout))
    return task


@pytest.mark.parametrize("name", LAYOUTS)
def test_common_layouts_are_found_and_keep_their_raw_columns(name):
    row, expected = LAYOUTS[name]
    task = one(row)
    assert (task.prompt, task.answer, task.completion, task.chat) == expected
    assert task.columns == {key: value for key, value in row.items() if key != "prompt"}


@pytest.mark.parametrize(
    ("value", "text"),
    [(0, "0"), (100.0, "100"), (1e-7, "0.0000001"), (2**60 + 1, str(2**60 + 1)), (False, "false")],
)
def test_answers_become_exact_text(value, text):
    assert one({"question": "Q", "answer": value}).answer == text


def test_empty_answers_are_none_and_counted(caplog):
    golds = ["1", " ", None, float("nan"), "So\n#### "]
    tasks = load([{"question": f"Q{i}", "answer": gold} for i, gold in enumerate(golds)])
    assert [task.answer for task in tasks] == ["1", None, None, None, None]
    assert "4 of 5 rows have an empty or unreadable answer (first: row 2)" in caplog.text


def test_rival_answer_columns_are_reported(caplog):
    load([{"question": f"Q{target}", "answer": "1", "target": target} for target in (1, 2)])
    assert "1 of 2 rows differ in answer, target" in caplog.text


def test_chosen_columns_reach_nested_fields_and_must_exist():
    row = {"prompt": "no", "meta": {"ask": "Q", "golds": [7]}, "demo": "D"}
    task = one(
        row, prompt_column="meta.ask", answer_column="meta.golds.0", completion_column="demo"
    )
    assert (task.prompt, task.answer, task.completion) == ("Q", "7", "D")
    with pytest.raises(InputError, match=r"row 1: answer_column .* did you mean 'meta\.golds'"):
        one(row, answer_column="meta.gold")


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{question}|{prompt}|{n}", "{answer}|{answer}|3"),
        (r"{n} \boxed{} \boxed{answer} \frac{a}{b} x^{k}", None),
        (r'{n} \boxed{\frac{1}{2}} {"a": {"b": 1}} \neq \nu \times', None),
        (r"{n} \boxed{{}} {{n}} \boxed{{{n}}}", r"3 \boxed{} {n} \boxed{3}"),
        (r"Q:\n{n}\nnext\\n", "Q:\n3\nnext\\n"),
    ],
)
def test_templates_fill_fields_once_and_leave_latex_alone(template, expected):
    task = one({"question": "{answer}", "answer": "secret", "n": 3.0}, template=template)
    assert task.prompt == (expected or template.replace("{n}", "3"))


def test_a_template_rewords_the_last_user_turn_only():
    task = one({"prompt": [USER, REPLY, USER]}, template="{prompt}!")
    assert task.prompt == [USER, REPLY, {"role": "user", "content": "Hi!"}]


def test_a_system_prompt_makes_a_conversation_and_is_added_once():
    task = one({"prompt": "Hi"}, system_prompt="Be brief.")
    assert task.prompt == one(task, system_prompt="Be brief.").prompt == [SYSTEM, USER]


def test_a_rows_own_system_message_wins_with_a_warning(caplog):
    assert one({"prompt": [SYSTEM, USER]}, system_prompt="Other").prompt == [SYSTEM, USER]
    assert "1 of 1 rows keep their own system message" in caplog.text


def test_chat_can_be_forced_either_way():
    assert one({"prompt": "Hi"}, chat="always").chat
    assert not one({"question": "Hi"}, chat="never").chat


@pytest.mark.parametrize(
    ("row", "layout", "message"),
    [
        ({"question": "Q"}, {"template": "{qestion}"}, "did you mean 'question'"),
        ({"question": "Q"}, {"template": "Solve it"}, "has no field"),
        ({"question": "Q"}, {"chat": "alway"}, "did you mean 'always'"),
        ({"question": "Q"}, {"chat": "never", "system_prompt": "S"}, "chat=never"),
        ({"prompt": [USER]}, {"chat": "never"}, "chat=never"),
        ({"prompt": [{"role": "user"}]}, {}, "role and content"),
        ({"text": "Once."}, {"system_prompt": "S"}, "no prompt"),
    ],
)
def test_mistakes_in_a_layout_are_named(row, layout, message):
    with pytest.raises(InputError, match=message):
        one(row, **layout)


def test_a_printed_row_is_strict_json_led_by_prompt_and_answer():
    columns = {"day": datetime.date(2020, 1, 2), "answer": "raw", "score": [float("nan")]}
    assert json.dumps(as_row(Task("Q", "1", columns=columns)), allow_nan=False) == (
        '{"prompt": "Q", "answer": "1", "day": "2020-01-02", "score": [null]}'
    )
