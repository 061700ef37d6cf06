"""Trains on seven classes of one's own: python seven_classes.py CROPS DATA [FLAG ...]

CROPS holds aligned faces as training/CLASS/*.jpg and validation/CLASS/*.jpg. This lays them out as
the new data folder DATA, and trains on that. Any flags go to `twoaspect train`.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

CLASSES = ["Neutral", "Happiness", "Surprise", "Contempt", "Pain", "Boredom", "Deep thought"]


def write_data_folder(crops, data):
    data.mkdir(parents=True)
    (data / "label_set.json").write_text(json.dumps({"expressions": CLASSES}))
    for split in ("training", "validation"):
        lines = ["image,expression"]
        for name in CLASSES:
            for photo in sorted((crops / split / name).glob("*.jpg")):
                video = f"{split}-{len(lines)}"  # a photo is a video of one frame
                (data / "cropped_aligned" / video).mkdir(parents=True)
                shutil.copy(photo, data / "cropped_aligned" / video / "0.jpg")
                lines.append(f"{video}/0.jpg,{name}")
        (data / f"{split}_set_annotations.txt").write_text("\n".join(lines), encoding="utf-8")


if __name__ == "__main__":
    crops, data, *flags = sys.argv[1:]
    if not Path(data).exists():
        write_data_folder(Path(crops), Path(data))
    train = [sys.executable, "-m", "twoaspect_jax", "train", "--config=small"]
    places = [f"--config.data.root={data}", "--workdir=runs/seven_classes"]
    sys.exit(subprocess.call([*train, *places, *flags]))
