"""The three tasks, and where each sits in a row of labels or of model outputs."""

from collections.abc import Collection

EXPRESSIONS = ("Neutral", "Anger", "Disgust", "Fear", "Happiness", "Sadness", "Surprise", "Other")
AU_NUMBERS = (1, 2, 4, 6, 7, 10, 12, 15, 23, 24, 25, 26)
AUS = tuple(f"AU{number}" for number in AU_NUMBERS)

FACE_SIZE = 112  # the side of an aligned crop, in pixels
FRAME_RATE = 30.0  # gaps between frames are counted at this rate

# A row of labels has 15 numbers, in the annotation files' order, and NaN where one is missing.
LABEL_NAMES = ("valence", "arousal", "expression", *AUS)
LABEL_VA, LABEL_EXPRESSION, LABEL_AU = slice(0, 2), 2, slice(3, 15)

# A row of model outputs has 22.
OUTPUT_NAMES = ("valence", "arousal", *(f"p_{name.lower()}" for name in EXPRESSIONS), *AUS)
OUTPUTS = len(OUTPUT_NAMES)
VA, EXPRESSION, AU = slice(0, 2), slice(2, 10), slice(10, 22)
# The label that trains each output, and the task of each label.
OUTPUT_LABELS = ("valence", "arousal", *["expression"] * len(EXPRESSIONS), *AUS)
LABEL_TASKS = ("va", "va", "expression", *["au"] * len(AUS))
TASK_SIZES = {"va": 2, "expression": len(EXPRESSIONS), "au": len(AUS)}


def name_labels(labels: Collection[str]) -> str:
    """For a sentence: "valence, arousal, AUs"."""
    if set(AUS) <= set(labels):
        labels = [*(name for name in labels if name not in AUS), "AUs"]
    return ", ".join(labels) or "nothing"
