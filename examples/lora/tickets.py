"""Teaches a small language model, through a LoRA adapter, to turn made-up orders into kitchen tickets."""

import itertools
import random

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPT = "Order: {}\nTicket:"
# The label of a token that the loss leaves out.
IGNORED = -100
NAMES = ["Ann", "Ben", "Carla", "David", "Emma", "Frank", "Grace", "Hugo", "Ivy", "Jack", "Kim", "Leo"]
COUNTS = {"two": 2, "three": 3, "four": 4, "five": 5, "six": 6}
SIZES = ["small", "medium", "large"]
DISHES = ["pizza", "salad", "burger", "soup", "coffee", "lemonade"]
WORDINGS = [
    "{things} for {name}.",
    "{name} would like {things}, please.",
    "Hello, this is {name}. Could you bring us {things} when you have a moment?",
]


def orders(pretrained, size=800):
    """Each sample is a prompt and its ticket, and only the ticket has labels. No order is in two splits."""
    tokenizer, rng, samples = AutoTokenizer.from_pretrained(pretrained), random.Random(0), []
    for name, count, portion, dish in rng.sample([*itertools.product(NAMES, COUNTS, SIZES, DISHES)], size):
        order = rng.choice(WORDINGS).format(name=name, things=f"{count} {portion} {dish}s")
        prompt = tokenizer.encode(PROMPT.format(order))
        ticket = tokenizer.encode(f" {COUNTS[count]} x {dish} ({portion}), {name}", add_special_tokens=False)
        ticket.append(tokenizer.eos_token_id)
        samples.append({"input_ids": prompt + ticket, "labels": [IGNORED] * len(prompt) + ticket})
    held = size // 16
    return {"test": samples[:held], "val": samples[held : 2 * held], "train": samples[2 * held :]}


def adapted(pretrained, rank=16):
    """peft freezes the model, and knows which layers to adapt in the usual architectures."""
    # fan_in_fan_out is for GPT-2, whose weights are transposed.
    lora = LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, fan_in_fan_out=True)
    # With use_kernels, transformers would download code from the Hub once the model is on a GPU.
    return get_peft_model(AutoModelForCausalLM.from_pretrained(pretrained, use_kernels=False), lora)


class Tickets:
    def __init__(self, pretrained):
        # Generation goes on from each prompt's last token, so padding belongs before the first.
        self.tokenizer = AutoTokenizer.from_pretrained(pretrained, padding_side="left")
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token

    def loss(self, model, batch):
        ids, labels = batch["input_ids"], batch["labels"]
        output = model(input_ids=ids, attention_mask=batch["input_ids_mask"], labels=labels, use_cache=False)
        # Each position predicts the next token.
        guesses, targets = output.logits[:, :-1].argmax(2), labels[:, 1:]
        # The loss is a mean over these tokens. Their count keeps it so when a batch is split among ranks.
        count = (targets != IGNORED).sum()
        accuracy = (guesses == targets).sum() / count
        return {"loss": output.loss, "count": count, "accuracy": accuracy, "outputs": (guesses,)}

    def predict(self, model, texts):
        prompts = self.tokenizer([PROMPT.format(text) for text in texts], padding=True, return_tensors="pt")
        settings = {"max_new_tokens": 16, "do_sample": False, "pad_token_id": self.tokenizer.pad_token_id}
        tokens = model.generate(**prompts.to(model.device), **settings)
        return [{"ticket": self.decode(row[prompts["input_ids"].shape[1] :])} for row in tokens]

    def export(self, model, folder):
        model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)

    def visualize(self, batch, outputs):
        rows = zip(batch["input_ids"], batch["input_ids_mask"], strict=True)
        shown = [self.decode(ids[is_real]) for ids, is_real in rows]
        if outputs is None:
            return shown
        rows = zip(shown, outputs[0], batch["labels"][:, 1:] != IGNORED, strict=True)
        return [f"{text}\nGuessed: {self.decode(guesses[counts])}" for text, guesses, counts in rows]

    def decode(self, tokens):
        return self.tokenizer.decode(tokens, skip_special_tokens=True).strip()
