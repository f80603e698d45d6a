"""What the headers of label tables say. They are compared in lower case and without punctuation."""

import re

MOST_TITLE_ROWS = 20
"""Above a header."""

# Each in order of preference.
IMAGE = ("filename", "filepath", "file", "imagepath", "path", "imagename", "imageid", "image", "img", "id", "name")
LABEL = (
    *("truelabel", "label", "labels", "finelabel", "trueclass", "class", "classid", "classname", "category"),
    *("target", "y"),
)
TARGET = ("targetclass", "targetlabel", "targetedlabel", "target")
SPLIT = ("split", "subset", "set", "partition", "phase", "usage", "dataset", "datasplit")
FLAGS = {
    **dict.fromkeys(("isvalid", "isval"), ("train", "val")),
    **dict.fromkeys(("istrain", "istraining"), ("test", "train")),
    "istest": ("train", "test"),
}
"""Columns of yes and no, with the split for no and the one for yes."""

IMAGE_LIKE = re.compile(r"image|img|file|path|photo|picture|^id|id$|name")
LABEL_LIKE = re.compile(r"label|class|categor|breed|species|diagnosis|synset|wnid|truth|predictionstring|^(dx|gt)$")
NOT_LABEL = re.compile(
    r"(image|img|bbox|box|roi|original)?(width|height|size|[whxy]\d?|[xy]m(in|ax))|(img|image|row|patient|user)?(id|index)"
    r"|.*(caption|text|prompt|description|url|author|licen[cs]e|source|date|time|note|comment|hash|fold|score|confidence)s?"
    r"|unnamed\d*|age|channels|bytes|pred(icted|iction)?(label|class)?|target(ed)?(class|label)|aim"
)


def plain(header: str) -> str:
    return re.sub(r"[\W_]", "", header.lower())
