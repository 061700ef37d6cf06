"""Labels from where files lie: CLASS/photo.jpg, or CLASS/PERSON/photo.jpg."""

from pathlib import Path

from twoaspect_jax.errors import UserError
from twoaspect_jax.importing.labelled import Labelled, LeftOut, Span, class_names
from twoaspect_jax.inference.media import find_clips
from twoaspect_jax.labels import LabelSet


def read_class_folders(root: Path) -> Labelled:
    folders, left_out = {}, []
    for clip in find_clips(root, aligned=False):
        if parts := clip.files[0].relative_to(root).parts[:-1]:
            folders[clip] = parts
        else:
            left_out.append(LeftOut(str(clip.files[0]), "", "in no class's folder"))
    names = class_names(dict.fromkeys(parts[0] for parts in folders.values()))
    classes = tuple(dict.fromkeys(names.values()))
    if len(classes) < 2:
        raise UserError(
            f"{root} needs a folder of photos for each class, two at least; or give --labels SHEET."
        )
    spans = {
        clip: [Span((classes.index(names[name]),), person="".join(person[:1]))]
        for clip, (name, *person) in folders.items()
    }
    return Labelled(LabelSet(classes), spans, left_out)
