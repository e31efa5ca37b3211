"""Real sentences of mixed lengths. They are those of Python's own reference manual, so nothing is downloaded."""

import random
import re
from pydoc_data.topics import topics

_SENTENCE = re.compile(r"(?<=[.?]) +(?=[A-Z])")


def real_sentences(count: int) -> list[str]:
    found = set()
    for page in topics.values():
        for paragraph in page.split("\n\n"):
            if paragraph[:1].isupper() and paragraph.endswith("."):  # Code and tables are indented or framed.
                found.update(_SENTENCE.split(" ".join(paragraph.split())))
    return random.Random(0).sample(sorted(found), count)
