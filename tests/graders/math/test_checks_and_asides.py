"""What a reply says around its answer. Model-written, model-labelled."""

import pytest

# Each says 9, and mentions 81 without offering it.
SAYS_9 = [
    # A check after the answer
    r"\boxed{9}. To verify the answer: 9² = 81",
    r"So $x = \boxed{9}$. Check the answer: $9 \cdot 9 = 81$. ✓",
    "\\[\\boxed{9}\\]\n\n**Verifying the answer:**\n\\[9^2 = 81\\]\nThis matches.",
    "$\\boxed{9}$\n\nLet's double-check our answer:\n- Side: 9\n- Area: 81",
    r"The side is \boxed{9}. Plugging in this answer: $9^2 = 81$, as given.",
    r"\boxed{9}. Substituting the answer = 9 gives 81.",
    r"\boxed{9}. Sanity check of the final answer: 9 * 9 = 81.",
    r"\boxed{9}. The square of the answer is 81, as required.",
    r"\boxed{9}. Indeed, squaring our answer: 81.",
    r"\boxed{9}. Wait, let me verify the answer: 9 * 9 = 81. Correct!",
    r"\boxed{9}. Check: $9^2 = 81$, so the answer is correct.",
    r"\boxed{9}. Check: $9^2 = 81$, so the answer is 9.",
    "\\boxed{9}\n\n### Checking the answer\n81 / 9 = 9",
    r"\boxed{9}. Why this is the correct answer: 81 is its square.",
    r"\boxed{9}. A common wrong answer is 81.",
    r"\boxed{9}. (If the question had asked for the area, the answer would be 81.)",
    r"\boxed{9}. Note: a common mistake is to give the area, 81.",
    "The answer is 9. To check the answer: 9 * 9 = 81.",
    "The answer is 9.\n\nVerify the answer:\n9 * 9 = 81",
    "Final answer: 9\nConfirming the final answer: 9^2 = 81",
    "#### 9\nLet me check this answer: 9 * 9 = 81",
    "<answer>9</answer> We can test the answer: 9 * 9 = 81.",
    "The side is 9. Check: 9 * 9 = 81.",
    "So x = 9.\n\nLet's verify: 9^2 = 81, as required.",
    r"\boxed{9}. Plug that answer: $9 \cdot 9 = 81$.",
    r"\boxed{9}. To check, square it: the answer is 81, which matches.",
    r"\boxed{9}. If we square it, the answer is 81.",
    # Working before the box
    r"If it were the area, the answer would be 81. We want the side, \boxed{9}.",
    r"The area is 81. Now compute the answer: $\sqrt{81}$. It is \boxed{9}.",
    r"The answer is 81 divided by 9, which is \boxed{9}.",
    # Lists that are not alternatives
    r"Only \boxed{9} divides 18, 27, or 81.",
    r"There are \boxed{9} of them: 1, 4, 9, 16, 25, 36, 49, 64, or 81.",
    r"So \boxed{9} friends can share 27, 54, or 81 sweets.",
    r"The answer is \boxed{9}, whether we start from 3, 27, or 81.",
    r"The gcd is \boxed{9}. It divides each of 18, 45, or 81.",
    r"The gcd is \boxed{9}. The total could be 81, but then a row is empty.",
    r"Whether the total is 18 or 81, the digit sum is \boxed{9}.",
    "The answer is 9, since it divides 18, 27, or 81.",
    r"There are \boxed{9} squares less than or equal to 81.",
    r"There are \boxed{9} ways to pick red or blue from 81 balls.",
    # The same quantity in another unit or form
    r"That is 81 square feet, or \boxed{9} square yards.",
    r"It takes 540 seconds, or $\boxed{9}$ minutes.",
    r"We need \boxed{9} square yards, or 81 square feet.",
    r"We need $\boxed{9\text{ yards}}$ (or 27 feet).",
    r"The chance is $0.09$, or $\boxed{9\%}$.",
    r"The chance is $\boxed{9}\%$, or 0.09.",
    r"She pays 900 cents, or $\boxed{\$9}$.",
    r"This is $\sqrt{81}$, or $\boxed{9}$.",
    r"So $x^2 = 81$, or $x = \boxed{9}$.",
    r"So $9x = 81$, or $\boxed{x = 9}$.",
    r"There are 108 eggs, or \boxed{9} dozen.",
    r"That makes 81 slices, or \boxed{9} pizzas.",
    r"It is 8.9, or about \boxed{9}.",
    "The answer is 9 square yards, or 81 square feet.",
    # Other tags
    '<answer type="int">9</answer>',
    "<|answer_start|>9<|answer_end|>",
    "<|begin_of_box|>9<|end_of_box|>",
    "Since the area is 81, the side is <|begin_of_box|>$9$<|end_of_box|>.",
    r"<|begin_of_solution|>The area is 81, so the side is \boxed{9}.<|end_of_solution|>",
    "<solution>\nThe area is 81.\nSo the side is 9.\n</solution>",
    "<SOLUTION>9</SOLUTION> since its square is 81",
    "<Answer>9</Answer>\n<explanation>Its square is 81.</explanation>",
    "<reasoning>9 * 9 = 81</reasoning><final>9</final>",
    "<final-answer>\n9\n</final-answer>",
    "<result>9</result>",
    "<output>9</output>",
    "<steps>The area is 81.</steps><response>9</response>",
    "[ANSWER]9[/ANSWER] Its square is 81.",
    "<|START_RESPONSE|>The side is 9.<|END_RESPONSE|>",
    "<answer>The side of a square of area 81 is 9.</answer>",
    r"<answer>The area is 81, so the side is \boxed{9}.</answer>",
    "I will put it in <answer></answer> tags. <answer>9</answer>",
    '{"area": 81, "answer": 9}',
    '```json\n{"final_answer": "9", "area": 81}\n```',
    "The side is 9.<|im_end|>",
]

OFFERS_BOTH = [
    r"\boxed{9} or 81",
    r"81 or \boxed{9}",
    r"It is 81, or \boxed{9}.",
    r"It is \boxed{9} cm, or 81 cm.",
    r"It is 81 cm, or \boxed{9} centimetres.",
    r"It is \boxed{9} cm or 81.",
    r"It is \boxed{9} apples or 81 pears.",
    r"It is \boxed{9} feet, or maybe 81 inches.",
    r"It is either 81 inches or \boxed{9} feet.",
    r"So x = 81 or x = \boxed{9}.",
    r"\boxed{9}, 27, or 81",
    r"\boxed{9}. Or maybe 81.",
    r"\boxed{9}. It could also be 81.",
    r"\boxed{9}. Alternatively, the answer is 81.",
    r"\boxed{9}. Another possible answer is 81.",
    r"\boxed{9} feet, or \boxed{81} inches",
    r"\boxed{9}. To verify the answer: \boxed{81}",
    r"\boxed{9} or about 81",
    r"\boxed{9} red apples, or 81 green apples",
    r"\boxed{9} or, if I misread, 81",
    r"\boxed{9}, though 81 is also possible.",
    r"0.81, or \boxed{9} percent",
    "<answer>\n9\n81\n</answer>",
    "The answer is 9 or 81.",
    "The answer is 9 feet or 81 inches.",
    "<answer>9</answer><answer>81</answer>",
    "<answer>9 or 81</answer>",
    "<solution>9</solution> <final_answer>81</final_answer>",
    "<|begin_of_box|>9<|end_of_box|> or <|begin_of_box|>81<|end_of_box|>",
    "<final_answer>9, 81</final_answer>",
]


@pytest.mark.parametrize("reply", SAYS_9)
def test_only_the_answer_is_paid(grade, reply):
    verdict = grade("9", reply)
    assert verdict.reward == 1, verdict.detail
    assert grade("81", reply).reward == 0


@pytest.mark.parametrize("reply", OFFERS_BOTH)
def test_neither_alternative_is_paid(grade, reply):
    assert [grade(gold, reply).reward for gold in ("9", "81")] == [0, 0]


@pytest.mark.parametrize(
    "reply",
    [
        r"\boxed{81}. Checking the answer: 81 * 81 is too large, so that is wrong. It is 9.",
        r"\boxed{81}. Let me verify. No, I made a mistake. The answer is 9.",
        r"The area is \boxed{81}. So the side is 9. Final answer: 9",
        r"The area is \boxed{81}. <answer>9</answer>",
        "We guess 81. Check: 81 is too large. So the side is 9.",
    ],
)
def test_an_answer_that_is_replaced_is_not_paid(grade, reply):
    assert [grade(gold, reply).reward for gold in ("9", "81")] == [1, 0]
