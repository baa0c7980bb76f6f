"""Images, and rollouts that have them, which no model made."""

from io import BytesIO

from orchestrator.images.files import read_image
from orchestrator.images.messages import with_pieces
from orchestrator.records import Grade, Group, ImageSpan, Rollout, Segment, Turn
from orchestrator.reporting.evaluations import evaluation_record
from tests.reporting.synthetic import SyntheticRun, step_line


def picture(colour, size=(64, 48), kind="PNG", **options):
    import PIL.Image

    PIL.Image.new("RGB", size, colour).save(buffer := BytesIO(), kind, **options)
    return read_image(buffer.getvalue())


def seen(task, *pieces, reward=1.0, reply="red", sample=0, later=()):
    """A rollout whose prompt has these pieces. `later` are those of a tool's result."""
    answer = {"role": "assistant", "content": reply}
    messages = [with_pieces({"role": "user"}, pieces), answer]
    messages += [with_pieces({"role": "tool"}, later), answer] if later else []
    spans = [ImageSpan(image, n, n + 1) for n, image in enumerate(messages[0].get("images", ()))]
    segment = Segment([1, 2], [3], [1], [-0.5], spans)
    turns = [Turn(reply, 1, "stop", 0) for _ in messages[::2]]
    return Rollout(task, "sums", sample, 1, messages, [segment], turns, Grade(reward), "done", 0)


def train_on(run, *groups, **changes):
    """Adds a step to a `SyntheticRun`. Each group is a list of rollouts."""
    run.steps += 1
    line = step_line(run.steps, rollouts=sum(map(len, groups)), **changes)
    run.folder.results.add_step(line, [Group(list(each)) for each in groups])
    return run


def evaluate_on(run, rollouts):
    groups = [Group([each]) for each in rollouts]
    record = evaluation_record("sums", run.steps, groups, 1.0, {})
    run.folder.results.add_evaluation(record | {"stage": "rl" if run.steps else None}, groups)
    return run


def seeing_run(path):
    """A finished run with two images in its prompts and one in a tool's result, and those images."""
    images = picture("red"), picture("blue", (600, 400), "JPEG"), picture("green", (8, 8))
    red, blue, green = images

    def rollout(reward, sample=0):
        pieces, later = ("Is ", red, " like ", blue, "?"), ("It is ", green)
        reply = "red" if reward else "grey"
        return seen("alike", *pieces, reward=reward, reply=reply, sample=sample, later=later)

    run = evaluate_on(SyntheticRun(path), [rollout(0.0)])
    return evaluate_on(train_on(run, [rollout(1.0), rollout(0.0, 1)]), [rollout(1.0)]).end(), images
