"""Replies and answer keys are read as a person reads them."""

from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from num2words import num2words

from ict.data.answer_keys import AnswerKey, answer_key
from ict.data.short_answers import normalise, number_of, options_in
from ict.scoring.replies import read_choice, read_number, read_reply

COLOURS = ["red", "dark red", "green", "a dog"]


@given(st.integers(0, 10**7))
def test_a_number_is_read_in_words_and_in_digits(number):
    for text in (num2words(number).replace(",", ""), str(number), f"{number:,}"):
        assert number_of(text) == read_number(f"There are {text} cups.") == number


NUMBERS = {
    3: ["3", "3.", "Three.", "**3**", "3.0", "Answer: 3", "I see 3 dogs.", "<think>2, 4</think>3", "\\boxed{3}",
        "2 on the left and 1 on the right, so 3 in total.", "There are three dogs, one black and one white.",
        "3. They sit on 2 chairs.", "I count 4. Wait. The final answer is three."],
    0: ["0", "None.", "There are no dogs.", "Zero", "No one is there."],
    1: ["1.", "One.", "There is a single dog.", "Only one dog."],
    12: ["a dozen"], 21: ["twenty-one"], -4: ["-4", "−4"], "0.5": [".5", "0.50"],
    None: ["", "Many.", "2 or 3", "2-3", "More than 3", "2 dogs and 3 cats", "I cannot tell which one", "It is not 3",
           "1. a dog\n2. a cat", "No.", "3,5", "1/2", "<think>3", "There are no cats, but 2 dogs.", "The 3rd"],
}  # fmt: skip
CHOICES = {
    "A": ["A", "a", "(A)", "A.", "A. red", "A red", "Red.", "Answer: A", "The car is red.", "A is correct."],
    "B": ["B", "B) dark red", "It is dark red.", "The answer is (B).", "Option B", "**B**", "I think it is B.",
          "B. It is not green."],
    "C": ["C: green", "<think>A or B</think>C", "The correct option is C.", "Green. A red bus is behind it."],
    "D": ["A dog", "A dog is shown.", "dog"],
    None: ["", "E", "A or B", "A, B", "A. green", "red or green", "It is not red.", "A cat", "I do not know",
           "A. red\nB. dark red\nC. green", "It is B or C.", "B is wrong.", "Bored"],
}  # fmt: skip


def test_numbers_in_replies():
    expected = {reply: None if n is None else Decimal(n) for n, replies in NUMBERS.items() for reply in replies}
    assert {reply: read_number(reply) for reply in expected} == expected


def test_options_in_replies():
    expected = {reply: letter for letter, replies in CHOICES.items() for reply in replies}
    assert {reply: read_choice(reply, COLOURS) for reply in expected} == expected
    assert [read_choice(reply, ["-1", "1", "12"]) for reply in ("-1", "one", "Twelve.", "-12")] == ["A", "B", "C", None]
    replies = ("Sample A is hotter.", "Sample A is hotter than sample B.", "The sample is hot.")
    assert [read_choice(reply, ["sample A", "sample B"]) for reply in replies] == ["A", None, None]


def test_text_is_normalised_as_in_vqa():
    texts = ["The T-shirt.", "Two dogs!", "1,000.5 m", "don't", "A", "?"]
    assert [*map(normalise, texts)] == ["t shirt", "2 dogs", "1000.5 m", "dont", "a", "?"]


@given(st.permutations(COLOURS), st.sampled_from(["\n{}. {}", " ({}) {}", " {}: {},", " {}) {}"]), st.booleans())
def test_options_are_found_in_the_question(options, form, lower):
    listed = "".join(form.format(*pair) for pair in zip("abcd" if lower else "ABCD", options, strict=True))
    question = f"Which is at point A. of the U.S. map?{listed}\nAnswer with the letter."
    assert options_in(question) == options
    assert answer_key(question, ["Green"], []).answers == ("ABCD"[options.index("green")],)


@pytest.mark.parametrize(
    ("question", "answers", "choices", "kind", "kept"),
    [
        ("Is there a dog?", ["1"], [], "yes/no", "yes"),
        ("Are there 1 or 2 dogs?", ["1"], [], "number", "1"),
        ("How many?", ["0"], [], "number", "0"),
        ("Which letter?", ["N"], [], "text", "N"),
        ("Which code?", ["007"], [], "text", "007"),
        ("A dog?", ["False"], [], "yes/no", "no"),
        ("A dog? A. yes B. no", ["no"], [], "choice", "B"),
        ("Is (a) left of (b) here?", ["no"], [], "yes/no", "no"),
        ("How many?", ["2"], ["2", "3"], "choice", "A"),
        ("Which?", ["B. A"], ["B", "A"], "choice", "B"),
    ],
)
def test_the_kind_follows_from_the_answer_and_the_choices(question, answers, choices, kind, kept):
    key = answer_key(question, answers, choices)
    assert (key.kind, key.answers) == (kind, (kept,))


@given(st.text(st.sampled_from("AB ab.,-()1 0\n:é٣"), max_size=12) | st.text(max_size=20))
def test_any_reply_is_read_or_counted_as_unparsed(reply):
    for key in (AnswerKey("number", ("1",)), AnswerKey("choice", ("A",), ("x", "1")), AnswerKey("yes/no", ("no",))):
        read, right = read_reply(reply, key)
        assert right == (read is not None and (Decimal(read) == 1 if key.kind == "number" else read in key.answers))
