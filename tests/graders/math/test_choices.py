"""Multiple choice, as people and models write it. Model-written, model-labelled."""

import pytest

CHOOSES_C = [
    # The letter alone, or with its option
    *("C", "c", "C.", "(C)", "(c)", "[C]", "**C**", "C) 12", "C: 12", "C - 12", "c) 12"),
    "C. The mantle",
    "C. 14 km/h",
    "**C. Vitamin A**",
    "(C) Both A and B",
    "C. A rise in pressure",
    "C. I and II only",
    "C. 4 or 5",
    "(C) A and B",
    "C\n\nExplanation: 3 + 4 = 7, so A is too small.",
    "C. 7 hours\n\nThe trip has two legs, of 3 and 4 hours.",
    "C, because 3 + 4 = 7.",
    # After working
    "3 + 4 = 7\nC",
    "3 + 4 = 7. C.",
    "3 + 4 = 7\n\n**C) 7**",
    "3 + 4 = 7\nOption C",
    "3 + 4 = 7\nThus C",
    "3 + 4 = 7 ANS:C",
    "3 + 4 = 7\nAnswer C",
    "3 + 4 = 7\nAns. C",
    "3 + 4 = 7\nAnswer - C",
    "3 + 4 = 7\nanswer: c",
    "3 + 4 = 7\nANSWER : OPTION C",
    "3 + 4 = 7\nCorrect choice: (C)",
    "3 + 4 = 7\nC is the correct choice",
    "3 + 4 = 7\nHence (C) is correct.",
    "The total is 7 (option C).",
    "The total is 7 (C).",
    "The total is 7, which is choice **C**.",
    "The total is 7, which matches C.",
    "The total is 7, so I choose C.",
    "The total is 7, so it's C.",
    "The total is 7, so I would go with C.",
    "The total is 7. Therefore, the best option is C: 7 hours.",
    "The total is 7. The correct statement is C.",
    "The answer is 7, which is option C.",
    "The answer is 7 hours (C).",
    "The answer is C. A gas expands when it is heated.",
    "The answer is C. I hope this helps!",
    "A train from A to B takes 7 hours.\nAnswer: C",
    "Let A = 3 and B = 4. Then P(A) + P(B) = 7. Option C is right.",
    "答案是C。",
    "故选 C",
    "The total is 7. The closest is C.",
    "(a) First we add. (b) Then we compare. Option C.",
    # With boxes and tags
    r"So it takes $\boxed{7}$ hours. Answer: C",
    r"So it takes $\boxed{7}$ hours, which is option C.",
    r"Option C gives the total, $\boxed{7}$.",
    r"The answer is C. Indeed $3 + 4 = \boxed{7}$.",
    r"\boxed{\textbf{(C) } 7}",
    r"\boxed{\text{Option C}}",
    r"\boxed{C: 7}",
    r"\boxed{7 \text{ (C)}}",
    r"\boxed{C}. Option A forgets the second leg, and option B counts it twice.",
    r"At first sight \boxed{B}. The final answer is \boxed{C}.",
    "With a right angle B, the side is 7. Option C",
    "<answer>C</answer>",
    "<answer>C. 7 hours</answer>",
    '{"answer": "C"}',
    # Beside the other options
    "A) 5 is too small.\nB) 6 is too small.\nC) 7 fits.\nD) 8 is too large.\n\nThe answer is C.",
    "A. 5\nB. 6\nC. 7\nD. 8\n\nSince 3 + 4 = 7, the correct option is C.",
    "A. 5\nB. 6\nC. 7\nD. 8\n\nC",
    "The answer is C.\n\nA. Wrong: too small.\nB. Wrong: too small.\nD. Wrong: too large.",
    "Option A is wrong. Option B is incorrect. Option C is correct. Option D is not correct.",
    "Option A gives 5. Option B gives 6. Option C gives 7. So the answer is option C.",
    "The correct option is C. Option D is a common mistake.",
    "(B) can hold for some x. But 3 + 4 = 7, so (C) must be true.",
    "The answer is C, not B.",
    "The answer is C. Vitamin D.",
    "The answer is C; A is a trap.",
    "C. 7 hours\n\nOption A: this forgets a leg.",
    "Option A: 5. Incorrect.\n\nOption B: 6. Incorrect.\n\nOption C: 7. Correct.",
    "It is not A or B. The answer is C.",
    "We can eliminate options A and B, which leaves option C.",
    "The answer is B. Wait, I forgot the second leg. The answer is C.",
    "The answer is C. To check the answer: B would give only 6.",
    "Answer: C\nExplanation: Answer B is too small.",
]

CHOOSES_NOTHING = [
    *("", "7", "A or C", "A, B, C, D", "A B C D", "A\nB\nC\nD", "A. B. C. D.", "(A) (B) (C)"),
    *("A/C", "AC", "C or D", "C) 7 or D) 8", "(C) 7 (D) 8", "C. 7 D. 8", "Not C", "C?"),
    "A. 5\nB. 6\nC. 7\nD. 8",
    "A) 5 B) 6 C) 7",
    "Answer: A. Red B. Blue C. Green",
    "Answer:\nB. 6\nC. 7\nD. 8",
    "Answer:\nOption A: 5\nOption B: 6\nOption C: 7",
    "The answer is C, although D is also correct.",
    "The options are:\n(A) 5\n(B) 6\n(C) 7",
    "Option A. Option B. Option C.",
    "The answer is A or C.",
    "The answer is C or D.",
    "The answer is C (or D).",
    "The answer is (C) 7 or (D) 8.",
    "The answer is C, or maybe D.",
    "The answer is C. Or maybe D.",
    "The answer is C, but it could also be D.",
    "The answer is either B or C.",
    "The answer is B and C.",
    "The answer is not C.",
    "Both B and C are correct.",
    "B is correct. C is correct.",
    "Answer: B\nAnswer: C",
    "Answer: A, B, C, D",
    "Option C is wrong.",
    "We can rule out option C.",
    "The answer is C. No, that is wrong.",
    "It could be option B. It could be option C.",
    r"\boxed{B} \boxed{C}",
    r"\boxed{B, C}",
    r"\boxed{C} or \boxed{D}",
    r"\boxed{\text{(C) 7 or (D) 8}}",
    "A car goes 7 km.",
    "The answer is a multiple of 7.",
    "The water is at 20 °C.",
    "Oranges have vitamin C.",
    "The train reaches C after 7 hours.",
    "Let us look at option C, which says that the",
    "<think>The answer is C",
]


def paid(grade, reply):
    return [letter for letter in "ABCDI" if grade(letter, reply).reward]


@pytest.mark.parametrize("reply", CHOOSES_C)
def test_only_the_chosen_option_is_paid(grade, reply):
    assert paid(grade, reply) == ["C"], grade("C", reply).detail


@pytest.mark.parametrize("reply", CHOOSES_NOTHING)
def test_a_reply_that_settles_on_no_option_is_not_paid(grade, reply):
    assert paid(grade, reply) == []


@pytest.mark.parametrize(
    ("gold", "reply"),
    [
        ("A", "The answer is A because 3 + 4 = 7."),
        ("A", "3 + 4 = 7, so A is the answer."),
        ("A", "A. 7 hours"),
        ("A", "A is correct."),
        ("I", "I think the answer is I."),
        ("(B)", "3 + 4 = 7\nOption B"),
        ("b", "3 + 4 = 7 . answer : b"),
        ("e", r"\boxed{e^{1}}"),
        ("B) 7 hours", r"\boxed{7}"),
        ("(b)", "3 + 4 = 7\nOption B"),
        ("B) 7 hours", "3 + 4 = 7\nOption B"),
        (r"\textbf{(B)}\ 7", "3 + 4 = 7\nOption B"),
        ("3 + 4 = 7\nAnswer: B", "B. 7"),
        ("7", "The answer is (C) 7."),
        ("7", r"\boxed{\textbf{(C) } 7}"),
        ("7", "So it takes $\\boxed{7}$ hours.\n\nAnswer: C"),
        ("A, C", r"\boxed{C, A}"),
    ],
)
def test_other_golds_of_multiple_choice(grade, gold, reply):
    verdict = grade(gold, reply)
    assert verdict.reward == 1, verdict.detail
