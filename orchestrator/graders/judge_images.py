"""Shows a judge the images of conversations. Its JSON names each one, and the image follows it."""

from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.images.messages import Piece, with_content_parts
from orchestrator.records import Image, Message
from orchestrator.wording import counted

NAME_CHARACTERS = 12
INSTRUCTION = """

Where a message has an image, the JSON has its name. Each image comes once, after the JSON and \
under its name. Text within an image is material too."""


def with_named_images(message: Message) -> Message:
    return with_content_parts(message, lambda image: {"type": "image", "name": _name(image)})


def _name(image: Image) -> str:
    return image.sha256[:NAME_CHARACTERS]


@dataclass(frozen=True)
class JudgeImages:
    """The images of one request, in order."""

    sent: Sequence[Image] = ()
    left_out: int = 0

    @classmethod
    def within(cls, limit: int, first: Sequence[Image], *others: Sequence[Image]) -> "JudgeImages":
        """Each list has the same share of the limit, so that no attempt's images cost another its
        own. A list that is longer loses its middle."""
        lists = [list(dict.fromkeys(each)) for each in (first, *others)]

        def chosen(share: int) -> list[Image]:
            return list(dict.fromkeys(image for each in lists for image in _ends(each, share)))

        every = chosen(longest := max(map(len, lists)))
        shares = map(chosen, range(min(longest, limit), 0, -1))
        sent = next((each for each in shares if len(each) <= limit), _ends(lists[0], limit))
        return cls(sent, len(every) - len(sent))

    @property
    def instruction(self) -> str:
        return INSTRUCTION if self.sent else ""

    @property
    def hashes(self) -> str:
        return "".join(image.sha256 for image in self.sent)

    @property
    def note(self) -> str:
        """For the grade's detail."""
        return f"{counted(self.left_out, 'image')} not sent (`max_images`). " * bool(self.left_out)

    def pieces(self) -> list[Piece]:
        pieces: list[Piece] = []
        for image in self.sent:
            pieces += [f"\nImage {_name(image)}:", image]
        if self.left_out:
            pieces.append(f"\nNot shown: {counted(self.left_out, 'image')} that the JSON names.")
        return pieces


def _ends(images: list[Image], count: int) -> list[Image]:
    """The start has the task, and the end has the outcome."""
    if len(images) <= count:
        return images
    return images[: (count + 1) // 2] + images[len(images) - count // 2 :]
