"""The images and prompts that both sides are given, and TRL's side."""

import random
from pathlib import Path

from tests.benchmarks.speed import training

# It draws a reply that runs to the token limit, so that both sides sample about as much.
REQUEST = "Describe this image in detail."
BLOCKS = 4


def draw_images(workload, folder):
    """Returns the files of all steps, and the pixels of a tile."""
    import PIL.Image

    side, files = one_tile_processor(workload).image_processor.size["longest_edge"], []
    for number in range(workload.prompts * workload.steps):
        colors = random.Random(number).randbytes(3 * BLOCKS**2)
        picture = PIL.Image.frombytes("RGB", (BLOCKS, BLOCKS), colors)
        files.append(str(Path(folder, f"{number}.png")))
        picture.resize((side, side), PIL.Image.Resampling.NEAREST).save(files[-1])
    return files, side**2


def one_tile_processor(workload):
    from transformers import AutoProcessor

    processor = AutoProcessor.from_pretrained(workload.model, backend="pil")
    images = processor.image_processor
    images.do_image_splitting, images.size.longest_edge = (
        False,
        images.max_image_size["longest_edge"],
    )
    return processor


def conversation(**image):
    parts = [{"type": "image", **image}, {"type": "text", "text": REQUEST}]
    return [{"role": "user", "content": parts}]


def train_with_trl(workload, settings, files):
    """Also returns how many tiles the tower encoded in a step."""
    import PIL.Image
    from transformers import AutoModelForImageTextToText

    processor, tiles, rows = one_tile_processor(workload), [], []
    model = AutoModelForImageTextToText.from_pretrained(workload.model, dtype=workload.dtype)
    for part in (model.model.vision_model, model.model.connector):
        part.requires_grad_(False)
    model.model.connector.register_forward_pre_hook(lambda _, given: tiles.append(len(given[0])))
    text = processor.apply_chat_template(conversation(), add_generation_prompt=True)
    for picture in map(PIL.Image.open, files):
        (ids,) = processor(text=[text], images=[[picture]], add_special_tokens=False)["input_ids"]
        rows.append(
            {"prompt": [{"role": "user", "content": REQUEST}], "image": picture, "ids": ids}
        )
    seconds, rollouts = training.train_on_rows(workload, settings, model, processor, rows)
    return seconds, rollouts, sum(tiles) / len(seconds)
