"""Tells whether a made-up review ends well. Sentences differ in length, and the order of words matters."""

import random

import torch
import torch.nn.functional as F
from torch import nn

THINGS = ["soup", "bread", "coffee", "service", "music", "view", "room", "price"]
ADVERBS = ["really", "very", "quite", "always", "honestly"]
# By label: 0 is bad, and 1 is good.
ADJECTIVES = [["bad", "awful", "dull", "poor", "grim"], ["good", "lovely", "fine", "great", "superb"]]
WORDS = ["<pad>", "the", "was", "not", "and", "but", *THINGS, *ADVERBS, *ADJECTIVES[0], *ADJECTIVES[1]]


def review(rng):
    """Such as "the soup was good but the room was not very fine". The last clause decides the label."""
    words = []
    for _ in range(rng.randint(1, 4)):
        praises, denies = rng.randrange(2), rng.randrange(2)
        words += [rng.choice(["and", "but"])] if words else []
        words += ["the", rng.choice(THINGS), "was", *["not"] * denies]
        words += [*rng.sample(ADVERBS, rng.randint(0, 2)), rng.choice(ADJECTIVES[praises])]
    return " ".join(words), praises ^ denies


def encode(text):
    return [WORDS.index(word) for word in text.split()]


def splits(size=3000):
    """A list is a dataset. The reviews don't depend on the run's seed, and none is in two splits."""
    rng, labels = random.Random(0), {}
    while len(labels) < size:
        text, label = review(rng)
        labels[text] = label
    samples = [{"tokens": encode(text), "label": label} for text, label in labels.items()]
    tenth = size // 10
    return {"test": samples[:tenth], "val": samples[tenth : 2 * tenth], "train": samples[2 * tenth :]}


class Reader(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.embed = nn.Embedding(len(WORDS), width, padding_idx=0)
        self.gru = nn.GRU(width, width, batch_first=True)
        self.head = nn.Linear(width, 2)

    def forward(self, tokens, mask):
        states, _ = self.gru(self.embed(tokens))
        # The state at each review's last word, so that padding does not affect the result.
        last = mask.sum(1) - 1
        return self.head(states[torch.arange(len(tokens), device=tokens.device), last])


class Sentiment:
    monitor = "val/accuracy"

    def loss(self, model, batch):
        # PadCollate has padded "tokens", and put a mask beside it.
        logits = model(batch["tokens"], batch["tokens_mask"])
        is_right = logits.argmax(1) == batch["label"]
        return {"loss": F.cross_entropy(logits, batch["label"]), "accuracy": is_right}
