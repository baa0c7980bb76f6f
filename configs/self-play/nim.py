"""Nim for two players: whoever takes the last stone wins."""

import random
import re

MOVES = (1, 2, 3)
RULES = "Take 1, 2 or 3 stones. The last one wins. Reply with a number. Stones: "


class Nim:
    def __init__(self, seed, rules=RULES):
        self.rules = rules
        self.random = random.Random(seed)
        self.stones = self.random.randint(4, 9)

    def prepare(self):
        return self.question()

    def advance(self, turn):
        move = re.search("[123]", turn.answer)
        # A reply without a move gets a random one, so only better moves raise the win rate.
        self.stones -= int(move[0]) if move else self.random.choice(MOVES)
        if self.stones > 0:
            return {"observation": self.question(), "reset": True}
        loser = "second" if turn.seat == "first" else "first"
        return None, {turn.seat: 1, loser: -1}, True

    def question(self):
        return f"{self.rules}{self.stones}"


def random_move(messages, seed):
    return str(random.Random(seed).choice(MOVES))
