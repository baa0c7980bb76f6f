import random
import re

ANIMALS = ["cat", "dog", "horse", "sheep", "tiger", "mouse", "rabbit", "wolf", "goat", "bear"]
FRUITS = ["apple", "pear", "banana", "cherry", "lemon", "mango", "peach", "plum", "grape", "melon"]


class Quiz:
    """Asks one question in each turn, and rewards each answer at once."""

    def __init__(self, seed, questions=6):
        self.words = random.Random(seed).sample(ANIMALS + FRUITS, questions)
        self.point = 1 / questions

    def prepare(self):
        return self.question()

    def question(self):
        return f"Is the {self.words[0]} an animal or a fruit?"

    def advance(self, turn):
        kind = "animal" if self.words.pop(0) in ANIMALS else "fruit"
        reward = self.point * (re.findall("animal|fruit", turn.answer.lower()) == [kind])
        if not self.words:
            return None, reward, True
        # Each question starts a new conversation, so that no answer bears on the next.
        return {"observation": self.question(), "reward": reward, "reset": True}
