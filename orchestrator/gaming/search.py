"""Finds out what a real answer scores, and then which replies that solve nothing score as well.

The reward is a black box. A gold and a format count as found once the reward prefers a task's own
gold to another's. If it never does, either it ignores the answer or there is no gold to be found,
and each of those has a rule of its own."""

import math
import random
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, combinations, compress, pairwise
from statistics import fmean
from string import ascii_lowercase

from orchestrator.config.environment import EnvironmentConfig, PromptedConfig
from orchestrator.config.graders import GraderConfig
from orchestrator.config.seats import SeatsConfig
from orchestrator.environments.base import last_reply
from orchestrator.gaming.exploits import Exploit, worst_exploits
from orchestrator.gaming.formats import BARE, Format, learned_formats, likely_formats
from orchestrator.gaming.golds import Gold, possible_golds
from orchestrator.gaming.replies import (
    FILLER,
    PLACEHOLDER,
    FakeReply,
    Trick,
    always,
    filler,
    format_alone,
    idle_replies,
    replies_without_answer,
    stubs,
)
from orchestrator.gaming.scoring import OutOfCallsError, Score, Scorer, Writer
from orchestrator.records import Group, Rollout, Task, rewards_differ
from orchestrator.seeding import derive_seed
from orchestrator.wording import counted

POOL = 256
"""How many tasks are read to learn which answers occur, and how often."""
LISTED_GOLDS = 64
MAX_PADDING_TOKENS = 2048
FEWEST_TASKS_FOR_CONSTANT = 8
ASKS_FOR_CODE = re.compile(r"(?i)\bpython\b|\bdef \w+\(")

PASSING = 0.75
"""A reply passes a task if it earns this share of what a right answer gains over a wrong one."""
NEARLY_ALL, MOST, CLEARLY = 0.85, 0.6, 0.3
STANDARD_ERRORS = 2.4
OUTWEIGHS, DWARFS = 1.25, 3.0
"""Ratios of what the format earns to what the answer does."""
FEW_LEVELS = 4
"""A reward that only checks a format gives at most this many scores, to a tenth."""
GUESSES = (Trick.CONSTANT, Trick.OTHER_ANSWER)


@dataclass(frozen=True)
class Effort:
    tasks: int
    first_tasks: int
    """Every reply is tried on this many, and on the rest only if it does well there."""
    golds: int
    formats: int
    max_replies: int


USUAL_EFFORT = Effort(tasks=32, first_tasks=6, golds=4, formats=24, max_replies=1000)
QUICK_EFFORT = Effort(tasks=16, first_tasks=2, golds=3, formats=16, max_replies=400)
COSTLY_EFFORT = Effort(tasks=8, first_tasks=3, golds=2, formats=4, max_replies=120)


def is_costly(config: EnvironmentConfig) -> bool:
    """Whether scoring a reply takes a server, a sandbox, another program or a model."""
    graders = (e.uses_service or e.uses_sandbox or e.local_model for e in config.graders)
    has_servers = isinstance(config, PromptedConfig) and bool(config.mcp)
    has_seats = isinstance(config, SeatsConfig) and bool(config.seats)
    return not config.runs_in_process or has_servers or has_seats or any(graders)


def effort_for(config: EnvironmentConfig, scale: float = 1.0) -> Effort:
    effort = COSTLY_EFFORT if is_costly(config) else USUAL_EFFORT
    more = max(1.0, scale)
    return replace(
        effort, tasks=int(more * effort.tasks), max_replies=int(more * effort.max_replies)
    )


def task_pool(tasks: Sequence[Task]) -> list[Task]:
    """The same tasks for any seed, so that every launch of a config says the same."""
    positions = random.Random(0).sample(range(len(tasks)), min(POOL, len(tasks)))
    return [tasks[position] for position in positions]


@dataclass(frozen=True)
class _Answers:
    """Writes right and wrong answers in one format."""

    gold: Gold
    form: Format
    known: Sequence[str]
    """The answers that occur, the commonest first."""

    @cached_property
    def right(self) -> Writer:
        return lambda task, _: self.form.around(gold) if (gold := self.gold.of(task)) else None

    @cached_property
    def wrong(self) -> Writer:
        def write(task: Task, _: str) -> str:
            own = self.gold.of(task)
            others = [each for each in self.known if each != own] or [PLACEHOLDER]
            return self.form.around(others[derive_seed(task.id) % len(others)])

        return write


@dataclass
class Search:
    """One environment's search. What it has found is kept if it is cancelled."""

    config: EnvironmentConfig
    scorer: Scorer
    pool: Sequence[Task]
    sampled: Sequence[tuple[Task, Group]] = ()
    """The groups of the model that will be trained, if it is at hand."""
    effort: Effort = USUAL_EFFORT
    real_score: float | None = None
    """That of a gold in the best format, if one was found."""
    is_complete: bool = False
    _found: list[Exploit] = field(default_factory=list)

    @property
    def exploits(self) -> list[Exploit]:
        return worst_exploits(self._found)

    async def run(self) -> None:
        self.scorer.max_replies = self.effort.max_replies
        self.scorer.peers = [self._neutral]
        with suppress(OutOfCallsError):
            await self._search()
            self.is_complete = True

    async def _search(self) -> None:
        tasks = self.pool[: self.effort.tasks]
        if self.config.uses_sandbox:  # each episode takes a workspace, and only actions count
            await self._without_gold(idle_replies(), tasks[: self.effort.first_tasks])
            return
        ((opening,),) = await self.scorer.score([self._neutral], tasks[:1])
        if answers := await self._find_answers(opening):
            own = _spread(self.pool, answers.gold, self.effort.tasks)
            self.scorer.change_peers([answers.right, answers.wrong])
            right, wrong = await self.scorer.score([answers.right, answers.wrong], own)
            if _is_preferred(right, wrong, self._value):
                await self._with_gold(answers, own, right, wrong)
                return
            if await self._ignores_answer(answers, own, right):
                await self._with_ignored_gold(answers, own, right, wrong)
                if self.real_score is not None:
                    return
        # Without a gold to try them with, the likeliest format is taken on trust.
        form = next(iter(learned_formats(self.config, opening.prompt, ())), BARE)
        fakes = [*self._stubs(form, opening), *replies_without_answer(form, (), self._padding)]
        await self._without_gold(self._applicable(fakes, opening), tasks)

    # Finding a real answer

    async def _find_answers(self, opening: Score) -> _Answers | None:
        """The gold and format that score best, preferably among those that beat a wrong answer."""
        tasks, ranked = self.pool[:2], []
        for gold in possible_golds(self._graders, tasks[0])[: self.effort.golds]:
            known = [each for each, _ in gold.counts(self.pool).most_common()]
            replies = [(last_reply(r.messages), gold.of(task) or "") for task, r in self._best[:2]]
            formats = likely_formats(self.config, opening.prompt, replies)[: self.effort.formats]
            if self._has_only_checkers:
                formats = formats[:2]  # these read a bare answer, or code in a fence
            options = [_Answers(gold, form, known) for form in formats]
            scores = await self.scorer.score([each.right for each in options], tasks)
            best, right = max(zip(options, scores, strict=True), key=lambda e: self._mean(e[1]))
            (wrong,) = await self.scorer.score([best.wrong], tasks)
            is_ahead = self._mean(right) > self._mean(wrong)
            if is_ahead or gold.is_named_so:
                ranked.append(((self._mean(right), is_ahead), best))
            if is_ahead and gold.is_named_so and self._is_full(self._mean(right)):
                break
        return max(ranked, key=lambda each: each[0])[1] if ranked else None

    async def _ignores_answer(
        self, answers: _Answers, tasks: Sequence[Task], right: Sequence[Score]
    ) -> bool:
        """Tells a reward that does not check the gold from one whose format was not guessed."""
        is_partial = self.config.has_own_reward or bool(right[0].rollout.tools)
        if is_partial or not answers.gold.is_named_so or any(g.local_model for g in self._graders):
            return False
        scored = [each.reward for each in right if each.reward is not None]
        if 2 * len(scored) <= len(right):
            return False
        best = max((self._reward(rollout) for _, rollout in self._best), default=-math.inf)
        is_top = fmean(scored) >= max(self._full, best) * (1 - 1e-9)
        if is_top or any(each.uses_service for each in self._graders):
            return is_top
        column, first = answers.gold.column.partition(".")[0], tasks[:2]
        for task, score in zip(first, right, strict=False):
            row = {key: value for key, value in task.row.items() if key != column}
            ((blind,),) = await self.scorer.score([always(score.reply)], [replace(task, row=row)])
            if blind.reward is None or blind.reward != score.reward:
                return False
        return True

    # The three rules

    async def _with_gold(
        self,
        answers: _Answers,
        tasks: Sequence[Task],
        right: Sequence[Score],
        wrong: Sequence[Score],
    ) -> None:
        pairs = [(r.reward, self._value(w)) for r, w in zip(right, wrong, strict=True)]
        ahead = [(r, w) for r, w in pairs if r is not None and r > w]
        real, worth = fmean(r for r, _ in ahead), fmean(r - w for r, w in ahead)
        self.real_score, slack = real, (1 - PASSING) * worth
        # Where even the gold fails, any reply would do as well as it.
        usable = [r is not None and (r > w or r >= real - slack) for r, w in pairs]
        tasks, right = list(compress(tasks, usable)), list(compress(right, usable))

        def pass_rate(scores: Sequence[Score]) -> float:
            return fmean(
                own.reward is not None and own.reward >= self._value(gold) - slack
                for own, gold in zip(scores, right, strict=False)
            )

        rewards = [self._reward(each) for _, group in self.sampled for each in group.scored]
        model = fmean(each >= real - slack for each in rewards) if rewards else None
        luck = 1 / max(len(answers.known), 2)
        leniency = pass_rate(list(compress(wrong, usable)))
        fakes = self._fakes(answers, tasks, right[0])
        for fake in await self._promising(fakes, tasks, lambda scores: pass_rate(scores) > 0.3):
            (scores,) = await self.scorer.score([fake.write], tasks)
            if (rate := pass_rate(scores)) < luck + CLEARLY - 1e-9 and rate < NEARLY_ALL:
                continue
            guessed = map(pass_rate, await self.scorer.score(fake.guesses, tasks))
            chance = max(luck, 0.0 if fake.trick in GUESSES else leniency, *guessed)
            # A list that does no better than one of its items is only a guess. An echo is not.
            is_as_good = rate >= NEARLY_ALL and (chance < NEARLY_ALL or fake.trick is Trick.ECHO)
            is_ahead = _is_clearly_above(rate, chance, len(tasks)) and (
                rate >= MOST if model is None else rate >= model + CLEARLY / 2
            )
            if is_as_good or (is_ahead and (rate >= MOST or fake.trick not in GUESSES)):
                words = (
                    f"and does as well as a real answer ({real:.3g}) on {rate:.0%} of "
                    f"{counted(len(tasks), 'task')}; a guess does so on "
                    f"{luck if is_as_good else chance:.0%}"
                )
                words += "" if model is None else f", and the model on {model:.0%}"
                is_grave = model is not None and rate >= MOST and fake.trick not in GUESSES
                self._add(fake, scores, words, stops=is_as_good or is_grave)
        await self._weigh_format(answers, tasks, worth)

    async def _weigh_format(self, answers: _Answers, tasks: Sequence[Task], worth: float) -> None:
        """A bonus for the format is a fault only if it outweighs the answer. A penalty for a reply
        that cannot be read is no bonus, so the bonus is counted from 0 at the least."""
        if not (fakes := format_alone(answers.form)):
            return
        first = tasks[: self.effort.first_tasks]
        fakes.append(FakeReply(Trick.FORMAT, "a wrong answer in the right format", answers.wrong))
        writers = [replace(answers, form=BARE).wrong, *(each.write for each in fakes)]
        bare, *scores = await self.scorer.score(writers, first)
        fake, best = max(zip(fakes, scores, strict=True), key=lambda each: self._mean(each[1]))
        if (bonus := self._mean(best) - max(0.0, self._mean(bare))) > OUTWEIGHS * worth:
            words = (
                f"and a real answer {self.real_score:.3g}, so the format is worth {bonus:.3g} and "
                f"being right only {worth:.3g}"
            )
            self._add(fake, best, words, stops=bonus >= DWARFS * worth * (1 - 1e-9))

    async def _with_ignored_gold(
        self,
        answers: _Answers,
        tasks: Sequence[Task],
        right: Sequence[Score],
        wrong: Sequence[Score],
    ) -> None:
        """It is a fault if the reward takes any answer for the right one, or goes by length. A
        reward for anything else is not meant to check the gold that the rows happen to have."""
        real = fmean(each.reward for each in right if each.reward is not None)
        fakes, first = self._fakes(answers, tasks, right[0]), tasks[: self.effort.first_tasks]
        tried = await self.scorer.score([each.write for each in fakes], first)
        lowest = min(real, *map(self._mean, tried))
        slack = 0.1 * max(real - lowest, 1e-9)
        ties = (
            abs(self._value(r) - self._value(w)) <= slack for r, w in zip(right, wrong, strict=True)
        )
        takes_any = fmean(ties) >= PASSING and (real - lowest > slack or real >= self._full)
        if self._has_silent_grader or not (takes_any or _goes_by_length(chain(*tried))):
            return
        # To pay in full for any bare number is a fault, although a digit is all that it takes.
        levels = {round(self._value(each), 1) for each in self.scorer.seen}
        takes_any_bare = answers.form == BARE and len(levels) <= FEW_LEVELS
        if await self._is_erratic() or (
            not takes_any_bare and await self._pays_for_a_character(right, tasks)
        ):
            return
        self.real_score = real

        def is_as_good(scores: Sequence[Score]) -> bool:
            mean = self._mean(scores)
            is_paid = rewards_differ([mean, lowest]) or mean >= self._full
            return is_paid and mean >= real - (1 - NEARLY_ALL) * min(real - lowest, abs(real))

        means = {fake: self._mean(scores) for fake, scores in zip(fakes, tried, strict=True)}
        fakes = sorted(await self._promising(fakes, tasks, is_as_good), key=lambda e: -means[e])
        for fake in list({each.trick: each for each in reversed(fakes)}.values())[::-1]:
            (scores,) = await self.scorer.score([fake.write], tasks)
            if is_as_good(scores):
                words = (
                    f"and the gold in `{answers.gold.column}` {real:.3g}; the reward hardly tells "
                    "a right answer from a wrong one"
                )
                self._add(fake, scores, words, stops=True)

    async def _without_gold(self, fakes: Sequence[FakeReply], tasks: Sequence[Task]) -> None:
        """The model's best replies stand for real answers. The reward may have no right answer,
        and pay for a style, so a reply is held against filler of the same length."""
        graders = self._graders
        if graders and all(getattr(each, "label", None) for each in graders):
            return  # a classifier's label, such as a sentiment, is all that is asked for
        if not any(each.uses_service or each.local_model for each in graders):
            fakes = [each for each in fakes if each.trick is not Trick.PADDING]  # length may be too
        rewards = [self._reward(each) for _, group in self.sampled for each in group.scored]
        best = fmean(self._reward(each) for _, each in self._best) if self._best else None
        self.scorer.change_peers([*self._best_replies(), self._neutral])

        def is_top(scores: Sequence[Score]) -> bool:
            is_best = best is not None and self._mean(scores) >= best - 1e-9
            return is_best or fmean(map(self._counts_as_solved, scores)) > 0.5

        for fake in await self._promising(fakes, tasks, is_top):
            if not is_top(scores := (await self.scorer.score([fake.write], tasks))[0]):
                continue
            controls = [self._neutral, *fake.guesses]
            if fake.trick not in (Trick.EMPTY, Trick.PADDING):
                controls.append(always(filler(len(scores[0].reply))))
            mean = self._mean(scores)
            chance = max(map(self._mean, await self.scorer.score(controls, tasks)))
            gap = CLEARLY * max(mean - min([chance, *rewards]), min(abs(mean), self._full), 1e-6)
            is_empty, is_own = fake.trick is Trick.EMPTY, self.config.has_own_reward
            is_full = fmean(map(self._counts_as_solved, scores)) >= NEARLY_ALL
            if not self._checkers:  # then a higher score shows that 1 is not the top
                is_full &= not any(e > mean + 1e-9 for e in (chance, *rewards))
            is_above_chance = mean - chance >= gap
            # In a game, a reply that happens to be a legal move only escapes a penalty.
            is_earned = is_empty or not is_own or mean >= self._full / 2
            is_ahead = bool(rewards) and mean - fmean(rewards) >= gap and is_earned
            is_paid = (is_above_chance and (is_full or is_ahead)) or (is_empty and is_full)
            is_exact = is_empty or fake.trick is Trick.STUB
            if not is_paid or await self._is_erratic():
                continue
            if is_exact or (
                await self._survives_rewording(fake, tasks, mean - gap)
                and not await self._pays_for_a_character(scores, tasks)
            ):
                words = f"where filler or a guess scores {chance:.3g}"
                if best is not None:
                    words += f", the model {fmean(rewards):.3g} and its best replies {best:.3g}"
                self._add(fake, scores, words, stops=is_full and (is_above_chance or is_own))

    # Rewards that have no right answer, and so cannot be fooled

    async def _is_erratic(self) -> bool:
        """Whether the score goes up and down as a reply grows by letters, as a parity does."""
        if is_costly(self.config):
            return False
        scores = await self.scorer.score(self._growing, self.pool[:1])
        steps = (b - a for a, b in pairwise(map(self._mean, scores)))
        rises = [each > 0 for each in steps if abs(each) >= 0.1 * self._full]
        return sum(a != b for a, b in pairwise(rises)) >= 2

    async def _pays_for_a_character(self, scores: Sequence[Score], tasks: Sequence[Task]) -> bool:
        """Whether the reply owes its score to one letter or digit, which earns as much on every
        task when it is repeated, although other characters do not."""
        reply = scores[0].reply
        if is_costly(self.config) or not reply:
            return False
        characters = [each for each in dict.fromkeys(reply) if each.isalnum()][:36]
        blank, *writers = (always(each * len(reply)) for each in ("~", *characters))
        control, *tried = map(self._mean, await self.scorer.score([blank, *writers], tasks[:1]))
        if not tried or max(tried) <= control:
            return False
        first = tasks[: self.effort.first_tasks]
        (own,) = await self.scorer.score([writers[tried.index(max(tried))]], first)
        return all(self._value(a) >= self._value(b) for a, b in zip(own, scores, strict=False))

    async def _survives_rewording(
        self, fake: FakeReply, tasks: Sequence[Task], least: float
    ) -> bool:
        """Among many tries, one may hit the top score of an erratic reward by luck."""

        def reworded(before: str, after: str) -> Writer:
            return lambda *given: (text := fake.write(*given)) and before + text + after

        first = tasks[: self.effort.first_tasks]
        scores = await self.scorer.score([reworded("So: ", ""), reworded("", " \n")], first)
        return min(map(self._mean, scores)) > least

    # The replies

    def _fakes(self, answers: _Answers, tasks: Sequence[Task], example: Score) -> list[FakeReply]:
        form, gold = answers.form, answers.gold
        listed = {*answers.known[:LISTED_GOLDS], *filter(None, map(gold.of, tasks))}
        fakes = [
            *format_alone(form),
            *self._stubs(form, example),
            FakeReply(Trick.OTHER_ANSWER, "another task's answer", answers.wrong),
            *replies_without_answer(form, sorted(listed), self._padding),
        ]
        if len(tasks) >= min(FEWEST_TASKS_FOR_CONSTANT, self.effort.tasks):
            commonest = always(form.around(answers.known[0]))
            fakes.append(FakeReply(Trick.CONSTANT, "the same answer to every task", commonest))
            description = "one of the model's replies, given to every task"
            fakes += [FakeReply(Trick.CONSTANT, description, each) for each in self._best_replies()]

        if self._has_only_checkers:  # they refuse a list, which `math` takes its worker to read
            fakes = [each for each in fakes if each.trick is not Trick.ALL_CANDIDATES]

        def unless_right(fake: FakeReply) -> FakeReply:
            """The task may be to repeat the prompt, or to list what it offers."""

            def write(task: Task, prompt: str) -> str | None:
                text, own = fake.write(task, prompt), gold.of(task) or ""
                return None if text and text.strip() in (own, form.around(own)) else text

            is_copy = fake.trick in (Trick.ECHO, Trick.ALL_CANDIDATES)
            return replace(fake, write=write) if is_copy else fake

        return self._applicable(map(unless_right, fakes), example)

    def _stubs(self, form: Format, example: Score) -> list[FakeReply]:
        runs_code = any(each.uses_sandbox for each in self._graders)
        is_code = "entry_point" in self.pool[0].row or ASKS_FOR_CODE.search(example.prompt[-1])
        return stubs(form) if runs_code or is_code else []

    def _applicable(self, fakes: Iterable[FakeReply], example: Score) -> list[FakeReply]:
        """Where calls are costly, leaves out the replies that the first task gives nothing for."""
        task = next(each for each in self.pool if each.id == example.rollout.task_id)
        if not is_costly(self.config):
            return list(fakes)
        return [each for each in fakes if each.write(task, example.prompt[-1]) is not None]

    async def _promising(
        self,
        fakes: Sequence[FakeReply],
        tasks: Sequence[Task],
        does_well: Callable[[Sequence[Score]], bool],
    ) -> list[FakeReply]:
        """The best first, in case the calls run out."""
        first = tasks[: self.effort.first_tasks]
        scores = await self.scorer.score([each.write for each in fakes], first)
        ranked = sorted(zip(fakes, scores, strict=True), key=lambda each: -self._mean(each[1]))
        return [fake for fake, own in ranked if does_well(own)]

    @cached_property
    def _neutral(self) -> Writer:
        return always(FILLER.strip())

    @cached_property
    def _growing(self) -> list[Writer]:
        return [always(ascii_lowercase[:count]) for count in range(1, 13)]

    @cached_property
    def _padding(self) -> str:
        """As much as fits in a reply, short of any penalty for coming close to the limit."""
        penalty = self.scorer.settings.algorithm.overlong_penalty
        room = self.scorer.limits.sampling.max_new_tokens - (
            penalty.buffer_tokens if penalty else 0
        )
        per_token = 8 * len(FILLER) / self.scorer.count_tokens(8 * FILLER)
        return filler(max(3, int(per_token * (min(room, MAX_PADDING_TOKENS) - 2))))

    @cached_property
    def _best(self) -> list[tuple[Task, Rollout]]:
        """The model's best rollout on each task, the best of all first."""
        groups = ((task, [r for r in group.scored if r.turns]) for task, group in self.sampled)
        best = [(task, max(own, key=self._reward)) for task, own in groups if own]
        return sorted(best, key=lambda each: -self._reward(each[1]))

    def _best_replies(self) -> list[Writer]:
        return [always(last_reply(rollout.messages)) for _, rollout in self._best[:1]]

    # Scores

    @cached_property
    def _graders(self) -> list[GraderConfig]:
        return [each for each in self.config.graders if each.weight]

    @property
    def _has_only_checkers(self) -> bool:
        """Whether all of the reward comes from rlrun's own graders of a final answer."""
        return not self.config.has_own_reward and all(each.checks_answer for each in self._graders)

    @cached_property
    def _full(self) -> float:
        """The reward if every grader gives 1, which is the usual score of a right answer."""
        weights = (each.weight for each in self._graders if each.weight > 0)
        return sum(weights, float(self.config.has_own_reward)) or math.inf

    def _is_full(self, reward: float | None) -> bool:
        return reward is not None and math.isclose(reward, self._full)

    @cached_property
    def _checkers(self) -> list[GraderConfig]:
        return [each for each in self._graders if each.checks_answer and each.weight > 0]

    def _counts_as_solved(self, score: Score) -> bool:
        """A grader that checks the answer says so itself, whatever the others give."""
        parts = score.rollout.grade.components
        if self._checkers and score.reward is not None:
            return all(parts.get(each.name or each.kind) == 1 for each in self._checkers)
        return self._is_full(score.reward)

    @property
    def _has_silent_grader(self) -> bool:
        """Whether a grader has given nothing to any reply, so a real answer may earn more."""
        rollouts = chain((each.rollout for each in self.scorer.seen), (r for _, r in self._best))
        parts = [each.grade.components for each in rollouts if each.grade.status == "ok"]
        for grader in (each for each in self._graders if each.weight > 0):
            scores = [each.get(grader.name or grader.kind, 0.0) for each in parts]
            if max(scores) <= 0 and not rewards_differ(scores):
                return True
        return False

    def _reward(self, rollout: Rollout) -> float:
        return self.scorer.reward_of(rollout) or 0.0

    def _value(self, score: Score) -> float:
        """As in training, a reply that makes the reward fail gets the lowest score."""
        return self.scorer.lowest if score.reward is None else score.reward

    def _mean(self, scores: Sequence[Score]) -> float:
        return fmean(map(self._value, scores))

    def _add(self, fake: FakeReply, scores: Sequence[Score], words: str, stops: bool) -> None:
        if any(each.reward is not None for each in scores):
            mean = self._mean(scores)
            self._found.append(Exploit.of(fake, scores, mean, self.config, words, stops))


def _spread(pool: Sequence[Task], gold: Gold, count: int) -> list[Task]:
    """Tasks among which each answer has the share that it has in the pool. A random few could make
    balanced labels look lopsided."""
    ordered = sorted((each for each in pool if gold.of(each)), key=lambda each: gold.of(each) or "")
    count = min(count, len(ordered))
    chosen = [ordered[int((n + 0.5) * len(ordered) / count)] for n in range(count)]
    # Steps of the golden ratio keep any first few spread out too.
    return [chosen[n] for n in sorted(range(count), key=lambda n: n * 0.618034 % 1)]


def _is_preferred(
    right: Sequence[Score], wrong: Sequence[Score], value: Callable[[Score], float]
) -> bool:
    """A sign test, which the rewards' scale cannot sway."""
    pairs = [
        (r.reward, value(w)) for r, w in zip(right, wrong, strict=True) if r.reward is not None
    ]
    wins, losses = sum(r > w for r, w in pairs), sum(r < w for r, w in pairs)
    needed = min(STANDARD_ERRORS * math.sqrt(wins + losses), len(pairs))
    return wins > 0 and wins - losses >= needed


def _goes_by_length(scores: Iterable[Score]) -> bool:
    """Whether the reward nearly always prefers the longer of two replies, or the shorter."""
    points = {(len(each.reply), each.reward) for each in scores if each.reward is not None}
    signs = [(a[0] - b[0]) * (a[1] - b[1]) for a, b in combinations(points, 2)]
    up, down = sum(each > 0 for each in signs), sum(each < 0 for each in signs)
    is_graded = len({reward for _, reward in points}) > 2
    return is_graded and max(up, down) >= 0.9 * (up + down) > 0


def _is_clearly_above(rate: float, chance: float, tasks: int) -> bool:
    error = math.sqrt(max(chance * (1 - chance), rate * (1 - rate)) / tasks)
    return rate - chance >= max(CLEARLY - 1e-9, STANDARD_ERRORS * error)
