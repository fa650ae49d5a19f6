"""Picks the prompts to time."""

import random
from collections import defaultdict
from itertools import zip_longest
from pathlib import Path

from specfast.text.prompt_files import Conversation

OWN_PROMPTS = Path(__file__).with_name("prompts.jsonl")


def mixed(conversations: list[Conversation], seed: int) -> list[Conversation]:
    """Returns the prompts in a random order, from each category in turn."""
    shuffled = list(conversations)
    categories = defaultdict(list)
    random.Random(seed).shuffle(shuffled)
    for conversation in shuffled:
        categories[conversation.category].append(conversation)
    return [each for one_of_each in zip_longest(*categories.values()) for each in one_of_each if each]
