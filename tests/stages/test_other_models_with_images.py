"""Teachers, critics and reward models beside a policy that sees."""

import shutil

import pytest

from orchestrator.errors import RunError
from orchestrator.images.messages import with_pieces
from tests import tiny_vision
from tests.loopback import Loopback, Reply
from tests.project import write_lines
from tests.reward_models import classifiers


@pytest.fixture
def launch(project, vision_model):
    for number in range(12):
        tiny_vision.picture(number).save(project.folder / f"{number}.png")
    rows = [{"prompt": f"what is {n}", "image": f"{n}.png"} for n in range(12)]
    write_lines(project.folder / "train.jsonl", rows)
    own = (f"model.base='{vision_model('idefics3')}'", "evaluation.instances=2", "training.steps=1")
    return lambda *overrides, expect=0: project.run(*own, *overrides, expect=expect)


def distill(teacher):
    return f"stages=[{{kind='distill', teacher='{teacher}'}}]"


def refusal(launch, *overrides):
    run = launch(*overrides, expect=2)
    assert not list(run.path.glob("rollouts/**/*.jsonl"))
    return " ".join(run.result.output.split())


def test_a_teacher_reads_images_within_the_students_budget(launch, vision_model):
    run = launch(distill(vision_model("idefics3")), "model.max_pixels=256")
    assert run.metrics[0]["teacher_kl"] == pytest.approx(0, abs=1e-5)


def test_a_teacher_or_critic_that_cannot_see_alike_is_refused_by_preflight(
    launch, vision_model, tmp_path
):
    teacher = shutil.copytree(vision_model("idefics3"), tmp_path / "teacher")
    settings = teacher / "preprocessor_config.json"
    settings.write_text(settings.read_text().replace('"longest_edge": 32', '"longest_edge": 16'))
    assert "has another processor: an image is" in refusal(launch, distill(teacher))
    ppo = f"algorithm={{name='ppo', critic={{model='{teacher}', warmup_steps=0}}}}"
    assert "critic.model: has another processor" in refusal(launch, ppo)
    settings.unlink()
    assert "cannot read images, and the prompts have some" in refusal(launch, distill(teacher))
    with Loopback(lambda _: Reply({})) as server:
        assert "on a server cannot be shown images" in refusal(launch, distill(server.url))


def test_a_reward_model_reads_only_the_reply_to_an_image(launch, tmp_path):
    folder = classifiers.save(tmp_path / "reward")
    grader = f"environment.graders=[{{kind='reward_model', model='{folder}'}}]"
    assert "a reward model cannot read images" in refusal(launch, grader)
    seen = with_pieces({"role": "user"}, [tiny_vision.image(0), "say"])
    chat = classifiers.chat("say", "yes")
    alone = classifiers.scores(folder, [chat], input="reply")
    assert classifiers.scores(folder, [[seen, chat[1]]], input="reply") == alone
    with pytest.raises(RunError, match="a reward model cannot read images"):
        classifiers.scores(folder, [[seen, chat[1]]])
    with pytest.raises(RunError, match="the images of observations"):
        classifiers.scores(folder, [[*chat, seen, chat[1]]], input="reply")
