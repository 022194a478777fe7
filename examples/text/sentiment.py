"""Fine-tunes a pretrained transformer to tell praise from complaint, in made-up reviews."""

import random

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

LABELS = ["negative", "positive"]
THINGS = ["soup", "bread", "coffee", "service", "music", "view", "room", "garden", "breakfast", "bed"]
OPENINGS = ["", "Honestly, ", "We came on Friday, and ", "I have to say that ", "As my sister told me, "]
# By label. Each split has its own, so only what the model knows of English can carry over.
ADJECTIVES = {
    "train": ["bad awful dull poor grim nasty lousy boring", "good lovely fine great superb nice tasty cosy"],
    "val": ["terrible dreadful miserable", "excellent pleasant delightful"],
    "test": ["horrible disgusting disappointing", "wonderful fantastic charming"],
}


def review(rng, adjectives):
    """Such as "Honestly, the soup was not good.", which is negative."""
    praises, denies = rng.randrange(2), rng.random() < 0.3
    adjective = rng.choice(adjectives[praises].split())
    text = f"{rng.choice(OPENINGS)}the {rng.choice(THINGS)} was {'not ' * denies}{adjective}."
    return {"text": text[0].upper() + text[1:], "label": praises ^ denies}


def reviews(size=480):
    """A list is a dataset. So is each split of a Hugging Face DatasetDict, which may be returned as it is."""
    rng, sizes = random.Random(0), {"train": size, "val": size // 4, "test": size // 4}
    return {split: [review(rng, ADJECTIVES[split]) for _ in range(count)] for split, count in sizes.items()}


class Tokenize:
    def __init__(self, pretrained):
        self.tokenizer = AutoTokenizer.from_pretrained(pretrained)

    def encode(self, texts):
        return self.tokenizer(texts, padding=True, truncation=True, return_tensors="pt")

    def __call__(self, samples):
        labels = torch.tensor([sample["label"] for sample in samples])
        return {**self.encode([sample["text"] for sample in samples]), "labels": labels}


def classifier(pretrained):
    # With use_kernels, transformers would download code from the Hub once the model is on a GPU.
    settings = {"id2label": dict(enumerate(LABELS)), "use_kernels": False}
    return AutoModelForSequenceClassification.from_pretrained(pretrained, **settings)


class Sentiment:
    monitor = "val/accuracy"

    def __init__(self, pretrained):
        self.tokenize = Tokenize(pretrained)

    def loss(self, model, batch):
        output = model(**batch)
        answers = output.logits.argmax(1)
        return {"loss": output.loss, "accuracy": answers == batch["labels"], "outputs": (answers,)}

    def predict(self, model, texts):
        logits = model(**self.tokenize.encode(texts).to(model.device)).logits
        confidences, answers = logits.float().softmax(1).max(1)
        pairs = zip(answers.tolist(), confidences.tolist(), strict=True)
        return [{"label": LABELS[answer], "confidence": confidence} for answer, confidence in pairs]

    def export(self, model, folder):
        model.save_pretrained(folder)
        self.tokenize.tokenizer.save_pretrained(folder)

    def visualize(self, batch, outputs):
        texts = self.tokenize.tokenizer.batch_decode(batch["input_ids"], skip_special_tokens=True)
        shown = [f"{text}\nis {LABELS[label]}" for text, label in zip(texts, batch["labels"], strict=True)]
        if outputs is None:
            return shown
        return [f"{text}, said {LABELS[answer]}" for text, answer in zip(shown, outputs[0], strict=True)]
