import asyncio
import random
from collections import Counter
from itertools import product

import pytest

from orchestrator.errors import InputError
from orchestrator.images.drawing import COLORS
from orchestrator.images.files import pixels
from orchestrator.images.messages import pieces_of
from orchestrator.integrations.games.moves import read_move
from orchestrator.integrations.games.sokoban import (
    MOVES,
    BoardState,
    Level,
    Room,
    Sokoban,
    SokobanConfig,
    SokobanEnvironment,
)
from orchestrator.integrations.games.wordle import (
    Wordle,
    WordleConfig,
    WordleEnvironment,
    mark_guess,
)

WAYS = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}


def wordle(**settings):
    return WordleEnvironment(WordleConfig(kind="wordle", **settings))


def sokoban(**settings):
    return SokobanEnvironment(SokobanConfig(kind="sokoban", **settings))


def board(environment, task):
    return environment.check_task(task).messages[0]["content"].partition("\n")[2]


def squares(drawing, signs):
    rows = enumerate(line.split() for line in drawing.splitlines())
    return frozenset((r, c) for r, row in rows for c, sign in enumerate(row) if sign in signs)


def drawn(drawing, **settings):
    floor, targets, boxes, (player,) = (
        frozenset(16 * row + column for row, column in squares(drawing, signs))
        for signs in (".PBT*+", "T*+", "B*", "P+")
    )
    config = SokobanConfig(kind="sokoban", size=len(drawing.splitlines()), **settings)
    return Sokoban(config, Level(Room(floor, targets), BoardState(player, boxes)))


def shortest_solution(drawing):
    """A search forwards that knows only what the player is shown."""
    floor, targets = squares(drawing, ".PBT*+"), squares(drawing, "T*+")
    layer, length = {(*squares(drawing, "P+"), squares(drawing, "B*"))}, 0
    while all(boxes != targets for _, boxes in layer):
        assert layer
        assert length < 30
        earlier, layer, length = layer, set(), length + 1
        for ((r, c), boxes), (dr, dc) in product(earlier, WAYS.values()):
            near, far = (r + dr, c + dc), (r + 2 * dr, c + 2 * dc)
            if near in floor - boxes:
                layer.add((near, boxes))
            elif near in boxes and far in floor - boxes:
                layer.add((near, boxes - {near} | {far}))
    return length


def said(outcome):
    return outcome.observations[0]["content"]


@pytest.mark.parametrize(
    ("guess", "secret", "marks"),
    [
        ("speed", "abide", "--y-y"),
        ("speed", "erase", "y-yy-"),
        ("geese", "those", "---gg"),
        ("llama", "label", "gyy--"),
        ("allee", "level", "-yygy"),
    ],
)
def test_a_letter_of_the_secret_answers_for_one_of_the_guess(guess, secret, marks):
    names = {"g": "green", "y": "yellow", "-": "gray"}
    assert mark_guess(guess, secret) == tuple(names[each] for each in marks)


def test_each_letter_is_marked_as_often_as_both_words_have_it():
    words = ["".join(letters) for letters in product("abc", repeat=4)]
    for guess, secret in product(words, repeat=2):
        marked = Counter(
            g for g, m in zip(guess, mark_guess(guess, secret), strict=True) if m != "gray"
        )
        assert marked == Counter(guess) & Counter(secret)


@pytest.mark.parametrize(
    ("reply", "move"),
    [
        ("Up.", "up"),
        (" L\n", "l"),
        ("I'd go right", "right"),
        ("<think>left or up?</think>down", "down"),
        ("The box is to the left, so my move is: up", "up"),
        ("Not left. **Down**", "down"),
        ("Left is a wall. <answer>right</answer>", "right"),
        ("up, then left", None),
        ("don't go up", None),
        ("Don\N{RIGHT SINGLE QUOTATION MARK}t go **up**!", None),
        ("I cannot move up, or down", None),
        ("My move is not up", None),
        ("<answer>never up</answer>", None),
        ("Up won't work.", None),
        ("**Up** is blocked", None),
        ("Don't go up, go left", "left"),
        ("not up but left", "left"),
        ("Left instead of up", "left"),
        ("**Don't go up**, go **left**", "left"),
        ("Up is not possible so down", "down"),
        ("Go up to avoid the wall", "up"),
        ("No, up", "up"),
        ("Why not up?", "up"),
        ("Left is near, but I have no other move: up", "up"),
        ("It does not matter <answer>up</answer>", "up"),
        pytest.param("not " * 50_000 + "up", None, id="a flood of denials"),
        ("Move: up or left", None),
        ("<think>up", None),
        ("<think>up</think>", None),
        ("upset about the leftovers", None),
        ("plan d it is", None),
        ("I give up", None),
        ("Answer: I give up.", None),
        ("<answer>I give up</answer>", None),
        ("**I give up!**", None),
        ("There are three moves left.", None),
        ("You are right.", None),
        ("Right, let me see.", None),
        ("Right. Let me see.", None),
        ("That was hard, right?", None),
        ("Up to you", None),
        ("Calm down", None),
        ("The box is to the left.", None),
        ("If I go up, I hit a wall.", None),
        ("Go up or left", None),
        ("up up up", "up"),
        ("I messed up. Go left.", "left"),
        ("Right, I'll push the box down.", "down"),
        ("Move one step to the right", "right"),
        ("Right\nThat pushes the box.", "right"),
        ("Up. That gets me closer.", "up"),
        ("", None),
        pytest.param("[" * 100_000 + "move is" * 10_000, None, id="a flood"),
    ],
)
def test_a_move_is_read_only_where_the_reply_names_one(reply, move):
    assert read_move(reply, MOVES.__contains__) == move


@pytest.mark.parametrize(
    ("reply", "guess"),
    [
        ("CRANE", "crane"),
        ("c r a n e", "crane"),
        ("I guess crane.", "crane"),
        ("guess", "guess"),
        ("My guess is think", "think"),
        ("After slate, there are three left. Guess: crane", "crane"),
        ("Since slate fails: \\boxed{\\text{crane}}", "crane"),
        ("<think>slate</think>[crane]", "crane"),
        ('{"guess": "crane"}', "crane"),
        ("_crane_", "crane"),
        ("never", "never"),
        ("Avoid is my guess", "avoid"),
        ("Guess: **avoid** for its vowels", "avoid"),
        ("It isn't slate, try crane", "crane"),
        ("not crane", None),
        ("never crane", None),
        ("crane doesn't match", None),
        ("crane or slate", None),
        ("**crane** or **slate**", None),
        ("cranes", None),
        ("Sorry, I give up.", None),
        ("I have no clues", None),
        ("I need a few hints", None),
        ("Hello! How can I help?", None),
        ("I will try again", None),
        ("I guess there is a trick", None),
        ("That was tough", None),
        ("The answer is still unknown", None),
        ("Great, three greens. Let's try crane.", "crane"),
        ("Sure! crane", "crane"),
        ("How about crane?", "crane"),
        ("I think the word is crane", "crane"),
        ("crane\n\nIt has five handy letters.", "crane"),
        ("cr4ne", None),
    ],
)
def test_a_guess_is_read_only_where_the_reply_names_one(reply, guess):
    assert Wordle(wordle(), "level").respond(reply).info == {"move": guess}


def test_an_invalid_guess_costs_a_turn_and_the_game_goes_on():
    game = Wordle(wordle(guesses=3, listed_only=True), "level")
    first, second, third = map(game.respond, ("no", "zzzzz", "llama"))
    assert said(first) == "Invalid: reply with one 5-letter word. Tries left: 2."
    assert "zzzzz is not on my list" in said(second)
    assert said(third) == "l green, l yellow, a gray, m gray, a gray. Tries left: 0."
    assert [each.done for each in (first, second, third)] == [False, False, True]
    assert game.respond("level").reward == 0
    assert asyncio.run(game.grade([])).components == {"solved": 0}


def test_wordle_pays_for_no_progress_twice():
    game = Wordle(wordle(), "level")
    rewards = [game.respond(each).reward for each in ("lemon", "lemon", "brick", "lemon", "level")]
    assert rewards == pytest.approx([0.2, 0, 0, 0, 0.3])
    grade = asyncio.run(game.grade([]))
    assert (grade.reward, grade.components, game.turns_left) == (1, {"solved": 1}, 0)


def test_pushing_a_box_on_and_off_a_target_pays_once():
    game = drawn(". . . . .\n. . . . .\nP B T . .\nB . . . .\nT . . . .", spare_moves=30)
    on_and_off = "rrurrdll"
    outcomes = [game.respond(move) for move in on_and_off]
    assert ["*" in said(each) for each in outcomes] == [True, *[False] * 5, True, False]
    assert outcomes[0].reward > 0
    assert not any(each.reward for each in outcomes[1:])


def test_walls_edges_and_other_boxes_block_and_the_game_goes_on():
    start = "# . . . .\nP B B . .\n. T T . .\n. . . . .\n. . . . ."
    game = drawn(start, max_solution=20)
    for move in ("up", "left", "right"):
        outcome = game.respond(move)
        assert (said(outcome), outcome.reward, outcome.done) == (f"Blocked.\n{start}", 0, False)
    assert said(game.respond("jump")).startswith("Invalid")


def test_the_view_in_words_says_where_things_lie_from_the_player():
    game = drawn("T B .\n. . P\n. . #", view="words", rules="Go.")
    opening = "Go.\nT B .\n. . P\n. . #\nBox: 1 up, 1 left. Target: 1 up, 2 left."
    assert game.introduction() == opening
    assert said(game.respond("up")) == "Box: 1 left. Target: 2 left."
    assert said(game.respond("left")) == "Solved."


@pytest.mark.parametrize(
    "settings",
    [{}, {"size": 3, "walls": 1}, {"boxes": 2, "min_solution": 6, "spare_moves": 0}],
)
def test_every_level_is_as_hard_as_asked_and_the_solver_wins_it_in_the_fewest_moves(settings):
    environment = sokoban(held_out=10, **settings)
    for task in (*environment.train_tasks[:10], *environment.eval_tasks):
        game, rng, rewards = environment.game(task), random.Random(0), []
        while game.turns_left:
            rewards.append(game.respond(game.solver_reply(rng)).reward)
        assert game.is_solved
        assert sum(rewards) == pytest.approx(0.5)
        assert len(rewards) == shortest_solution(board(environment, task))
        assert settings.get("min_solution", 2) <= len(rewards) <= 8


def test_held_out_levels_differ_from_each_other_and_from_all_training_levels():
    few = {"size": 3, "walls": 0, "max_solution": 4}
    environment, again = sokoban(held_out=15, **few), sokoban(held_out=5, name="other", **few)
    held_out = [board(environment, task) for task in environment.eval_tasks]
    assert len(set(held_out)) == 15
    assert not {board(environment, task) for task in environment.train_tasks[:1000]} & {*held_out}
    assert [board(again, task) for task in again.eval_tasks] == held_out[:5]
    with pytest.raises(InputError, match=r"has only \d+ levels to hold out"):
        asyncio.run(sokoban(**few).start())


def test_a_training_seed_that_finds_no_level_borrows_one(monkeypatch):
    monkeypatch.setattr("orchestrator.integrations.games.sokoban.MAX_ROOMS", 1)
    environment = sokoban(walls=8)
    boards = [board(environment, task) for task in environment.train_tasks[:60]]
    assert 20 < len(set(boards)) < 60


@pytest.mark.parametrize("length", [3, 4, 5])
def test_held_out_words_are_never_trained_on(length):
    environment = wordle(word_length=length)
    trained, held_out = (
        {task.row["word"] for task in tasks}
        for tasks in (environment.train_tasks, environment.eval_tasks)
    )
    assert len(held_out) == 64 < len(trained)
    assert not trained & held_out
    assert {len(word) for word in trained | held_out} == {length}


def test_a_word_file_is_read_whatever_its_case_order_and_repeats(tmp_path):
    def tasks(text):
        (tmp_path / "words.txt").write_text(text, encoding="utf-8-sig")
        environment = wordle(words=str(tmp_path / "words.txt"), word_length=3)
        return [task.id for task in (*environment.eval_tasks, *environment.train_tasks)]

    assert sorted(tasks("CAT\r\ncat\n\ndog\nit's\nhorse\nO\u0308de\n")) == [
        "word-cat",
        "word-dog",
        "word-öde",
    ]
    assert tasks("cat\ndog\nhen") == tasks("hen\ndog\ncat")


def test_the_wordle_solver_goes_by_the_marks_alone_and_mostly_wins():
    environment, wins = wordle(), 0
    alike = [Wordle(environment, secret) for secret in ("crane", "brave")]
    for game in alike:
        game.respond("moist")
    assert len({game.solver_reply(random.Random(0)) for game in alike}) == 1
    for task in environment.train_tasks[:50]:
        game = environment.game(task)
        while game.turns_left:
            game.respond(game.solver_reply(random.Random(0)))
        wins += game.is_solved
    assert wins >= 49


@pytest.mark.parametrize("make", [wordle, lambda: sokoban(min_solution=5)])
def test_a_restored_game_goes_on_alike_and_a_wrong_snapshot_is_refused(make):
    async def check():
        task, other = make().train_tasks[:2]
        first, second, foreign = (
            make().open(task, 0, 0),
            make().open(task, 1, 1),
            make().game(other),
        )
        assert await first.snapshot() == await second.snapshot()
        first.respond("nonsense!")
        first.respond(first.solver_reply(random.Random(0)))
        saved = await first.snapshot()
        assert saved != await second.snapshot()
        await second.restore(saved)
        for wrong in (b"", b"\xff", saved[:-2], b"[1" + saved[2:], await foreign.snapshot()):
            with pytest.raises(InputError, match="damaged, or is of another task"):
                await second.restore(wrong)
        assert await second.snapshot() == saved
        while first.turns_left:
            reply = first.solver_reply(random.Random(0))
            assert first.respond(reply) == second.respond(reply)
        assert second.is_solved

    asyncio.run(check())


@pytest.mark.parametrize("build", [wordle, sokoban])
def test_a_game_has_your_rules_and_pays_what_you_set_for_progress(build):
    environment = build(rules="Play.", progress_reward=0.2, held_out=2)
    game, paid = environment.game(environment.train_tasks[0]), 0
    while game.turns_left:
        paid += game.respond(game.solver_reply(random.Random(0))).reward
    assert (game.introduction().splitlines()[0], paid) == ("Play.", pytest.approx(0.2))


def test_a_sokoban_board_is_as_configured():
    own = {"size": 6, "boxes": 2, "walls": 5, "min_solution": 4, "max_solution": 6}
    environment = sokoban(**own, spare_moves=1)
    game = environment.game(environment.train_tasks[0])
    squares = game.introduction().partition("\n")[2].split()
    assert (len(squares), squares.count("B"), squares.count("#"), game.turns_left) == (36, 2, 5, 7)


def read_picture(image, size):
    """The board, from the colors at the middle of each square and near its edge."""
    picture, names = pixels(image), {color: name for name, color in COLORS.items()}
    signs = {"black": "#", "white": ".", "brown": "B", "green": "*", "red": "T", "blue": "P"}
    step = picture.width // (size + 1)

    def sign(x, y):
        both = "".join(signs[names[picture.getpixel((x + offset, y))]] for offset in (0, 17))
        return "+" if both == "PT" else both[0]

    middles = range(step, picture.width, step)
    return "\n".join(" ".join(sign(x, y) for x in middles) for y in middles)


@pytest.mark.extras
def test_a_sokoban_picture_shows_the_whole_board_and_its_text_shows_none():
    texts, signs = set(), set()
    written, pictured = (sokoban(boxes=2, view=view) for view in ("board", "picture"))
    for task in written.train_tasks[:8]:
        games = (each.demonstrate(task, random.Random(0))[::2] for each in (written, pictured))
        for as_text, as_picture in zip(*games, strict=True):
            *text, image = pieces_of(as_picture)
            assert as_text["content"].splitlines()[-5:] == read_picture(image, 5).splitlines()
            texts.update(text)
            signs.update(read_picture(image, 5).split())
    assert signs == set(".#PBT*+")
    (rules,) = texts
    assert "blue circle" in rules


@pytest.mark.parametrize(("reply", "text"), [("up", "Blocked."), ("what?", "Invalid: reply")])
def test_a_move_that_fails_is_followed_by_the_same_picture(reply, text):
    game = drawn("P B T\n. . .\n. . .", view="picture")
    first, later = game.initial_observation().messages[0], game.respond(reply).observations[0]
    assert later["images"] == first["images"] != []
    assert later["content"].startswith(text)
