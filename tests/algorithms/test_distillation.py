import asyncio
import copy
import itertools
import threading
from dataclasses import replace

import pytest
import torch

from orchestrator.algorithms import teachers
from orchestrator.algorithms.advantages import GroupBaseline
from orchestrator.algorithms.distillation import Distillation
from orchestrator.algorithms.policy_gradient import policy_gradient_step
from orchestrator.algorithms.teachers import (
    MIN_LOGPROB,
    LocalTeacher,
    ServerTeacher,
    check_local_teacher,
)
from orchestrator.errors import InputError, RunError
from orchestrator.models.source import ModelSource
from orchestrator.openai_api import client
from orchestrator.openai_api.client import Endpoint
from orchestrator.records import Group, Segment, Turn
from orchestrator.rollout.chat_templates import Renderer
from tests import tiny
from tests.loopback import HANG_UP, Loopback, Reply
from tests.teachers import echo_server, teacher_model
from tests.trainers import flat, in_groups, optimizer_of, trainer, trainers, with_random_lora

SIZE = len(tiny.VOCABULARY)
STUDENT = Renderer(tiny.tokenizer(), {})


def local(model):
    return LocalTeacher(trainer(model), model.config.vocab_size)


def gradient_of_step(student, teacher, groups, coef=1.0, with_rewards=False, **sections):
    """The step's metrics, and the gradient that it would apply."""
    config, seen = tiny.config(**sections), []
    models = trainers(student, config)
    weights = [each for each in student.parameters() if each.requires_grad]

    def record(step):
        seen.append(flat(each.grad for each in weights))
        student.zero_grad()
        return seen[0].norm()

    optimizer_of(models["policy"]).update = record
    sources = [Distillation(models["policy"], local(teacher), coef)]
    sources += [GroupBaseline(config.algorithm)] * with_rewards
    metrics = asyncio.run(policy_gradient_step(config, models, groups, groups[0], 1, sources))
    return metrics, seen[0] if seen else None


def gradient_of(loss, model):
    return flat(torch.autograd.grad(loss, [w for w in model.parameters() if w.requires_grad]))


def plain(model, rollout, temperature=1.0):
    return torch.cat(
        [
            tiny.plain_logprobs(model, s.prompt_token_ids, s.response_token_ids, temperature)[
                torch.tensor(s.loss_mask).bool()
            ]
            for s in rollout.segments
        ]
    )


def two_turns():
    """The first segment has an observation within it."""
    segments = [
        Segment([0, 9], [7, 8, 20, 21, 6], [1, 1, 0, 0, 1], [0.0] * 5),
        Segment([0, 11, 12], [13, 1], [1, 1], [0.0] * 2),
    ]
    turns = [Turn("", count, "stop", 0) for count in (2, 1, 2)]
    return replace(tiny.rollout([0], [1]), segments=segments, turns=turns)


@pytest.mark.parametrize(
    ("architecture", "budget", "lora"),
    [("llama", None, False), ("llama", 1, True), ("gpt2", 30, False)],
)
def test_the_loss_and_gradient_equal_the_formula_in_any_split(architecture, budget, lora):
    student, teacher = tiny.model(architecture), teacher_model()
    student = with_random_lora(student) if lora else student
    rollouts = tiny.sampled_rollouts(student)
    groups = [*in_groups(rollouts), Group([two_turns()])]
    metrics, gradient = gradient_of_step(
        student,
        teacher,
        groups,
        coef=0.5,
        with_rewards=True,
        algorithm={"advantage": "centered", "aggregation": "token_mean"},
        training={"micro_batch_tokens": budget},
    )

    ours, theirs, baselined = [], [], []
    for group in groups:
        for rollout in group.rollouts:
            ours.append(plain(student, rollout))
            theirs.append(plain(teacher, rollout))
            advantage = rollout.grade.reward - sum(group.rewards) / len(group.rewards)
            baselined.append(torch.full_like(ours[-1], advantage))
    ours, theirs = torch.cat(ours), torch.cat(theirs)
    advantages = (0.5 * (theirs - ours) + torch.cat(baselined)).detach()
    loss = -((ours - ours.detach()).exp() * advantages).mean()
    assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert metrics["teacher_kl"] == pytest.approx((ours - theirs).mean().item(), abs=1e-5)
    torch.testing.assert_close(gradient, gradient_of(loss, student), atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("temperature", [1.0, 0.6])
def test_the_expected_gradient_is_that_of_the_reverse_kl_at_each_token(temperature):
    """Every reply of two tokens is trained on, and weighted by its probability."""
    sizes = {"vocab_size": 3, "num_hidden_layers": 1}
    student, teacher, prompt = tiny.model(**sizes), teacher_model(**sizes), [0, 2]
    expected = 0
    for reply in map(list, itertools.product(range(3), repeat=2)):
        groups, sampling = [Group([tiny.rollout(prompt, reply)])], {"temperature": temperature}
        _, gradient = gradient_of_step(student, teacher, groups, rollout=sampling)
        chance = tiny.plain_logprobs(student, prompt, reply, temperature).sum().exp()
        expected += chance.detach() * gradient

    def next_token(model, ids):
        return (model(torch.tensor([ids])).logits[0, -1] / temperature).log_softmax(-1)

    def kl(ids):
        ours = next_token(student, ids)
        return (ours.exp() * (ours - next_token(teacher, ids).detach())).sum()

    first = next_token(student, prompt).exp().detach()
    mean_kl = (kl(prompt) + sum(first[token] * kl([*prompt, token]) for token in range(3))) / 2
    assert expected.norm() > 0.1
    wanted = temperature * gradient_of(mean_kl, student)
    torch.testing.assert_close(expected, wanted, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("temperature", [1.0, 0.6])
def test_a_teacher_that_equals_the_student_changes_nothing(temperature):
    student = tiny.model()
    groups = in_groups(tiny.sampled_rollouts(student, temperature))
    metrics, gradient = gradient_of_step(
        student, copy.deepcopy(student), groups, rollout={"temperature": temperature}
    )
    assert (metrics["teacher_kl"], metrics["grad_norm"], gradient) == (0, 0, None)


def test_an_id_beyond_the_teachers_embeddings_is_the_least_likely_and_is_skipped():
    teacher = teacher_model()
    rollouts = [tiny.rollout([0, 9], [7, SIZE + 3, 8]), tiny.rollout([0, 9], [SIZE])]
    first, last = tiny.plain_logprobs(teacher, [0, 9], [7, 8]).tolist()
    padded, only_padding = asyncio.run(local(teacher).logprobs(rollouts))
    assert padded == pytest.approx([first, MIN_LOGPROB, last], abs=1e-5)
    assert only_padding == [MIN_LOGPROB]


def test_a_teacher_that_computes_nan_stops_the_run():
    teacher = teacher_model()
    teacher.lm_head.weight.data[3] = torch.nan
    with pytest.raises(RunError, match="NaN"):
        asyncio.run(local(teacher).logprobs([two_turns()]))


# The vocabulary of a local teacher


def check_saved(folder, student=STUDENT, rows=SIZE):
    check_local_teacher(ModelSource(str(folder)), student, rows)


def test_embeddings_may_be_padded_and_the_teacher_may_know_more_tokens(tmp_path):
    check_saved(tiny.save(tmp_path / "padded", vocab_size=SIZE + 14), rows=SIZE + 30)
    check_saved(tiny.save_agent(tmp_path / "larger"))


def test_a_vocabulary_of_the_same_size_in_which_two_ids_are_swapped_is_refused(tmp_path):
    file = tiny.save(tmp_path) / "tokenizer.json"
    text = file.read_text()
    file.write_text(text.replace('"y"', '"?"').replace('"z"', '"y"').replace('"?"', '"z"'))
    with pytest.raises(InputError, match=r"id 30 is 'y' to the student, and 'z' .*\(2 of 50"):
        check_saved(tmp_path)


def test_a_token_that_only_the_student_has_is_refused_though_the_teacher_has_a_row(tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<think>"])
    with pytest.raises(InputError, match="'<think>' to the student, and the teacher lacks it"):
        check_saved(tiny.save(tmp_path, vocab_size=64), Renderer(tokenizer, {}), rows=64)


def test_a_teacher_whose_end_of_turn_does_not_stop_the_student_is_refused(tmp_path):
    tiny.save(tmp_path, template=tiny.TEMPLATE.replace("</s>", "<system>"))
    with pytest.raises(InputError, match="ends its turn with '<system>', and the student with"):
        check_saved(tmp_path)


# A teacher on a server


@pytest.fixture(autouse=True)
def _retries_at_once(monkeypatch):
    monkeypatch.setattr(client, "FIRST_DELAY_S", 0)
    monkeypatch.setattr(teachers, "OUTAGE_PAUSE_S", 0)


def ask(answer, act, outage_timeout_s=0, concurrency=4, key=None, model=""):
    async def run():
        endpoint = Endpoint(f"{server.url}/v1", model, key, concurrency, 60)
        teacher = ServerTeacher(endpoint, outage_timeout_s, STUDENT, SIZE)
        try:
            return await act(teacher)
        finally:
            await teacher.close()

    with Loopback(answer) as server:
        return asyncio.run(run())


async def preflight(teacher):
    name, context = await teacher.identify()
    await teacher.check(context)
    return name, context


def score_two_turns(teacher):
    return teacher.logprobs([two_turns()])


def test_a_server_gives_the_local_numbers_over_a_bounded_number_of_requests():
    model, rollouts = teacher_model(), [*tiny.sampled_rollouts(tiny.model()), two_turns()]
    answer, slots = echo_server(model), threading.BoundedSemaphore(2)

    def bounded(request):
        if not slots.acquire(blocking=False):
            return Reply(400)
        try:
            return answer(request)
        finally:
            slots.release()

    remote = ask(bounded, lambda teacher: teacher.logprobs(rollouts), concurrency=2)
    for theirs, ours in zip(remote, asyncio.run(local(model).logprobs(rollouts)), strict=True):
        assert theirs == pytest.approx(ours, abs=1e-4)


def test_an_outage_is_waited_out():
    answer, failures = echo_server(teacher_model()), [HANG_UP, *[Reply(503)] * 20]

    def recovering(request):
        return failures.pop() if failures else answer(request)

    recovered = ask(recovering, score_two_turns, outage_timeout_s=600, concurrency=1)
    assert not failures
    assert recovered == ask(answer, score_two_turns)


def spoilt(change):
    answer = echo_server(teacher_model())

    def spoil(request):
        reply = answer(request)
        if request.method == "POST":
            change(reply.body["choices"][0]["logprobs"])
        return reply

    return spoil


def set_item(name, index, value):
    return lambda logprobs: logprobs[name].__setitem__(index, value)


@pytest.mark.parametrize(
    "change",
    [
        set_item("token_logprobs", 3, None),  # vLLM's answer to a request that it has aborted
        set_item("token_logprobs", 3, 7.5),  # logits
        set_item("token_logprobs", 3, float("nan")),
        lambda logprobs: logprobs.update({key: each[1:] for key, each in logprobs.items()}),
        lambda logprobs: logprobs.update({key: each[:-2] for key, each in logprobs.items()}),
        dict.clear,
    ],
)
def test_an_answer_with_missing_or_shifted_logprobs_never_becomes_an_advantage(change):
    with pytest.raises(RunError, match="lacks what was asked for"):
        ask(spoilt(change), score_two_turns)


def test_a_token_that_the_server_reads_differently_stops_training_too():
    with pytest.raises(RunError, match=r"another vocabulary: id .* and 'q' to the teacher"):
        ask(spoilt(set_item("tokens", 3, "q")), score_two_turns)


def test_a_server_is_checked_by_what_its_ids_mean():
    model = teacher_model()
    assert ask(echo_server(model, context=40), preflight) == ("big", 40)
    swapped = [{"y": "z", "z": "y"}.get(token, token) for token in tiny.VOCABULARY]
    with pytest.raises(InputError, match="id 30 is 'y' to the student, and 'z' to the teacher"):
        ask(echo_server(model, swapped), preflight)
    with pytest.raises(InputError, match="id 49 is 'ab' to the student, and the teacher lacks it"):
        ask(echo_server(model, [*tiny.VOCABULARY[:-1], ""]), preflight)
    with pytest.raises(InputError, match="out of vocabulary"):
        ask(echo_server(model, tiny.VOCABULARY[:-1]), preflight)


def test_a_server_that_ends_its_turn_with_another_token_is_refused():
    def ending_with(token):
        model = teacher_model("phi")
        model.lm_head.bias.data[tiny.VOCABULARY.index(token)] = 20
        return echo_server(model)

    ask(ending_with("</s>"), preflight)
    with pytest.raises(InputError, match="ends its turn with '<system>'"):
        ask(ending_with("<system>"), preflight)


def test_one_of_several_served_models_must_be_named():
    answer = echo_server(teacher_model(), names=("big", "other"))
    with pytest.raises(InputError, match=r"lists 2 models \(big, other\); name one"):
        ask(answer, preflight)
    assert ask(answer, preflight, model="other")[0] == "other"
    with pytest.raises(InputError, match="and not `gone`"):
        ask(answer, preflight, model="gone")


def test_a_key_that_the_server_quotes_is_not_shown(monkeypatch):
    monkeypatch.setenv("TEACHER_KEY", "sk-a-long-secret-value")
    refusal = Reply(401, {"error": {"message": "sk-a-long-secret-value is wrong"}})
    for act, error in ((preflight, InputError), (score_two_turns, RunError)):
        with pytest.raises(error, match="check the key in TEACHER_KEY") as raised:
            ask(lambda _: refusal, act, key="TEACHER_KEY")
        assert "secret-value" not in str(raised.value)
