"""Embeds texts of mixed length through the whole server, and by sentence-transformers in process.

It needs `pip install sentence-transformers`.
"""

import argparse
import base64
import pydoc_data.topics
import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def mixed_texts(count: int) -> list[str]:
    """Runs of Python's manual, of 4 to 200 words. Each doubling of length is as likely."""
    words = " ".join(pydoc_data.topics.topics.values()).split()
    words = [word for word in words if word.strip(".,").isalpha()]
    chance = random.Random(0)
    spans = ((chance.randrange(len(words) - 200), 4 * 50 ** chance.random()) for _ in range(count))
    return [" ".join(words[start : start + round(length)]) for start, length in spans]
