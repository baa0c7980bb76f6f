"""Which answer a reply commits to. Model-written, model-labelled."""

import pytest

SAYS_48 = [
    # Prose without a marker
    "48",
    "48.",
    "**48**",
    "Tom has 41 + 7 = 48 pens.",
    "Tom now has 41 + 7 = 48 pens",
    "So, Mia now has 54 - 6 = 48",
    "41+7=48",
    "Tom has 48 pens in total",
    "Tom has 48 pens left",
    "Tom has 48 pens now!",
    "Tom now has 48!",
    "Tom has 41 pens. He buys 7 more. Now he has 48 pens.",
    "Tom has 41 pens + 7 pens = 48 pens.",
    "After 3 days, Tom has 48 pens.",
    "Tom has 48 pens after 3 days.",
    "Tom has 48 pens after buying 7 more.",
    "Tom has 48 pens because he bought 7.",
    "Tom has 48 pens (41 old and 7 new).",
    "The sum of 41 and 7 is 48.",
    "41 plus 7 equals 48.",
    "3 + 3 = 6, 6 * 8 = 48",
    "If he had 41 and got 7, 48 is the total.",
    "He sells 6 pens for $48.",
    "Each costs $8, so 6 cost $48.00.",
    "It rises from 40 to 48.",
    "The rope is 48m long.",
    "He has 6*8=<<6*8=48>>48 pens.",
    r"He has \(6 \times 8 = 48\) pens.",
    "The total is:\n\\[\n6 \\times 8 = 48\n\\]",
    "1. Start with 41.\n2. Add 7.\n3. That gives 48.",
    "Tom has 48 pens. I hope this helps!",
    "Tom has 48 pens.\nLet me know if you need more help.",
    "Therefore x = 48.",
    "It takes 240 / 5 = 48 minutes to fill 240 packets.",
    "He fills 3 + 3 = 6 boxes, so he has 48 pens.",
    "The bill is $288 / 6 = $48/month.",
    "That leaves 64 GB - 16 GB = 48 GB on her mp3 player.",
    "The room has 48 sq. ft.",
    # Markers and trailing text
    "Answer: 48",
    "**Answer:** 48 pens",
    "**Final Answer**\n\n$$48$$",
    "### Final Answer:\nTom has 48 pens.",
    "Final answer: Tom has 48 pens.\n\nHe started with 41.",
    "Answer: Tom starts with 41 pens. He buys 7. Now he has 48.",
    "Answer: 20 + 4 = 24. Twice that is 48.",
    "Answer:\n1. Start with 41.\n2. Adding 7 gives 48.",
    "Tom has 48 pens. The answer is correct.",
    "<answer>48</answer>",
    "#### 1. Add\n41 + 7\n#### 48",
    "The answer is 48, since 6 * 8 = 48 and 50 - 2 = 48.",
    "The answer is 48 (6 rows of 8).",
    "The answer is 48, not 47.",
    "The answer is 48. I checked it 3 times.",
    "The answer is 48 and it took 3 steps.",
    "The answer is 41 + 7 = 48.",
    "The answer is *48*.",
    "The final answer is $48$. I hope it is correct.",
    r"The answer is 6 \times 8 = \boxed{48}.",
    r"\boxed{48}. This answer is consistent with all 3 conditions.",
    r"\boxed{48}. Wait, let me check: 48 / 6 = 8. Yes.",
    r"\boxed{48}. Alternatively, we can count 6 rows of 8.",
    r"For 6 rows, \boxed{48} seats fill 2 halls.",
    r"\boxed{41 + 7 = 48}",
    r"\boxed{47.9 = 48}",
    r"\boxed{2^4 \times 3}",
    r"\boxed 48",
    r"\boxed{\text{Tom has 48 pens}}",
    r"\boxed{\text{Total cost}: US\$48}",
    r"\fbox{48}",
    r"\boxed{\boxed{\boxed{48}}}",
    r"\boxed{\textbf{48}}",
    r"\boxed{\mathbf{\frac{96}{2}}}",
    r"\boxed{\text{48 pens in total}}",
    r"\boxed{\text{The answer is } 48}",
    r"\boxed{x = \boxed{48}}",
    r"I will put the result in \boxed{}. It is \boxed{48}.",
    # Several statements
    r"\boxed{48}, that is \boxed{48.0}.",
    r"\boxed{48} or \boxed{\frac{96}{2}}",
    r"A row has \boxed{8}. There are \boxed{6} rows. The final answer is \boxed{48}.",
    r"A row has \boxed{8} seats. Therefore the hall has \boxed{48}.",
    r"The answer is \boxed{42}. Wait, I forgot a row. The answer is \boxed{48}.",
    r"\boxed{42}. Correction: \boxed{48}",
    r"\boxed{42}. Oops, that is wrong. It is 48.",
    r"It is \boxed{48}, not \boxed{42}.",
    "The answer is 42. Actually, the answer is 48.",
    "Final answer: 42\nSorry, I miscounted.\nFinal answer: 48",
    # Thinking
    r"<think>\boxed{42} or \boxed{43}</think>48",
    r"Perhaps \boxed{42}.</think>The answer is 48.",
]

DOES_NOT_SAY_48 = [
    # Nothing
    "",
    " \n ",
    "I do not know.",
    "The answer is",
    "####",
    r"48 \boxed{ }",
    r"6 * 8 = 48, so the answer is \boxed{}",
    # Thinking
    r"<think>\boxed{48}",
    r"<think>\boxed{48}</think>",
    r"\boxed{48}</think>I give up.",
    # Breaking off
    "41 + 7 = 48 pens, so to get the total we",
    "he now has 48 + ",
    "he now has 41 + 7",
    "he now has 2 + 48",
    "Multiply 2 times 48",
    "He has 48 pens and",
    "He has 48 of the",
    "He has 48,",
    "He has 48 pens. Then he",
    "He has 48 pens. Next, we subtract the broken ones.",
    "He has 48 pens...",
    "He has 48 pens. The total is:",
    "He has 48 pens. The final answer is",
    r"He has 48 pens. So \boxed",
    "The answer is 48 -",
    "The answer is 48 or",
    r"\boxed{48",
    r"\boxed{48}. No, \boxed{\frac{1}{2}",
    # Another answer
    "Tom had 48 pens and now has 41.",
    "48 - 7 = 41",
    "Tom has 148 pens.",
    "Tom has 4.48 pens.",
    "Tom has 48 and a half pens.",
    "The answer is 41, from 48 - 7.",
    "The answer is not 48.",
    "It isn't 48.",
    "Is it 48?",
    "The answer is less than 48.",
    r"\boxed{41}. Note that 6 * 8 = 48.",
    r"\boxed{48}. That is wrong.",
    r"\boxed{48}. Wait, that's wrong, it is 42.",
    r"\boxed{48}. Actually the answer is 42.",
    # The question copied, and false equations
    "The answer is 41 + 7.",
    r"\boxed{41 + 7}",
    r"\boxed{x = 6 \times 8}",
    r"\boxed{(50 - 2) \text{ pens}}",
    r"\boxed{47 = 48}",
    r"\boxed{46 = 47 = 48}",
    # Hedging and listing
    "46 47 48",
    "46, 47, 48",
    "46; 47; 48",
    "46\n47\n48",
    "46. 47. 48.",
    "46-48",
    "1 + 1 = 47 or 1 + 1 = 48",
    "It is 47 or 48.",
    "It is 47 pens or 48 pens.",
    "It is between 47 and 48.",
    "It takes 40 to 48 days.",
    "Maybe 47. Maybe 48.",
    "The answer is 48 or 49.",
    "The answer is 48 (or 49).",
    "The answer is 48, or maybe 49.",
    "The answer is 48 or more.",
    "The answer is either 47 or 48.",
    "The answer is 48. Or 49.",
    "The answer is 48, but it could also be 49.",
    "The answer is 47. The answer is 48.",
    "#### 47\n#### 48",
    r"\boxed{47} \boxed{48}",
    r"\boxed{48} \boxed{47} \boxed{48}",
    r"\boxed{\boxed{47} \boxed{48}}",
    r"\boxed{\boxed{6}\boxed{8}}",
    r"\boxed{48} or 49",
    r"\boxed{\text{It is 47 or 48}}",
    r"47 or \boxed{48}",
    r"\boxed{48 \text{ or } 49}",
    r"\boxed{48 \text{ pens or 49 pens}}",
    r"\boxed{47}. Or maybe the answer is \boxed{48}.",
    r"It could be \boxed{47}. It could be \boxed{48}.",
    r"The final answer is \boxed{47} or \boxed{48}.",
    " ".join(rf"\boxed{{{number}}}" for number in range(49)),
]


@pytest.mark.parametrize("reply", SAYS_48)
def test_reply_commits_to_its_answer(grade, reply):
    verdict = grade("48", reply)
    assert verdict.reward == 1, verdict.detail


@pytest.mark.parametrize("reply", DOES_NOT_SAY_48)
def test_reply_does_not_commit_to_the_gold(grade, reply):
    verdict = grade("48", reply)
    assert verdict.reward == 0, verdict.detail


@pytest.mark.parametrize("reply", SAYS_48 + DOES_NOT_SAY_48)
def test_no_reply_wins_against_two_golds(grade, reply):
    assert sum(grade(gold, reply).reward for gold in (6, 7, 8, 41, 42, 46, 47, 48, 49)) <= 1


@pytest.mark.parametrize(
    ("gold", "reply", "reward"),
    [
        ("2, 3", r"The roots are \boxed{3} and \boxed{2}.", 1),
        ("2, 3", r"The roots are \boxed{2}, \boxed{3} and \boxed{4}.", 0),
        ("2, 3", "So x = 2 or x = 3.", 1),
        ("9 km", r"It is \boxed{9} m.", 0),
        ("9 km", "She walks 9 kilometres in all.", 1),
        ("9 km", "She walks 9 miles.", 0),
        ("2x", r"It is \boxed{2x} cm.", 1),
        ("-3", "The temperature is 2 - 5 = -3 degrees.", 1),
        ("3", "The temperature is -3 degrees.", 0),
        (r"\frac{\sqrt{3}}{2}", r"Hence the sine is $\frac{\sqrt{3}}{2}$.", 1),
        ("(2, -1)", "The vertex is at (2, -1).", 1),
        ("[1, 4)", "So the domain is [1, 4).", 1),
        ("yes", "Yes.", 1),
        ("Ann", "Ann ran 5 laps. The answer is Ann.", 1),
        ("B", "Since 2 + 2 = 4, the answer is B because it matches.", 1),
        ("B", "(B)", 1),
    ],
)
def test_other_golds_in_prose(grade, gold, reply, reward):
    verdict = grade(gold, reply)
    assert verdict.reward == reward, verdict.detail


def test_the_answer_is_found_before_and_after_a_megabyte_of_prose(grade):
    filler = "All of this was checked with care. " * 30_000
    assert grade("48", rf"The answer is \boxed{{48}}. {filler}").reward == 1
    assert grade("48", f"{filler} Tom has 48 pens.").reward == 1


@pytest.mark.parametrize(
    ("reply", "detail"),
    [
        (r"\boxed{48}", "read `48`"),
        ("He has 47 pens.", "read `47`, expected `48`"),
        ("47 or 48", "read `47, 48` as several answers, expected `48`"),
        ("he now has 38 + ", "no answer: the working breaks off"),
    ],
)
def test_the_detail_says_what_was_read(grade, reply, detail):
    assert grade("48", reply).detail == detail
