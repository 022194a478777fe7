"""A GAN that learns to draw points from eight clusters on a ring."""

import json
import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

NOISE, SPREAD = 8, 0.1


def on_circle(count, turn=2 * math.pi):
    angles = torch.arange(count) * turn / count
    return torch.stack([angles.cos(), angles.sin()], 1)


CENTRES = 2 * on_circle(8)


def points(size=8192):
    """Crosstrain seeds torch before it calls this, with the same seed on every rank."""
    drawn = CENTRES[torch.randint(len(CENTRES), (size,))] + SPREAD * torch.randn(size, 2)
    return {"train": TensorDataset(drawn)}


def networks(width=64):
    def net(inputs, outputs):
        hidden = [nn.Linear(inputs, width), nn.LeakyReLU(0.2), nn.Linear(width, width), nn.LeakyReLU(0.2)]
        return nn.Sequential(*hidden, nn.Linear(width, outputs))

    return nn.ModuleDict({"generator": net(NOISE, 2), "critic": net(2, 1)})


class Gan:
    monitor = "val/ring/distance"

    def __init__(self, lr=0.002):
        self.lr = lr
        # Applied to the critic's inputs. FadingNoise replaces it.
        self.add_noise = lambda points: points

    def optimizers(self, model):
        return {name: torch.optim.Adam(net.parameters(), self.lr, (0.5, 0.99)) for name, net in model.items()}

    def step(self, model, batch, update):
        (real,) = batch
        fake = self.draw(model, real)
        real_scores = model.critic(self.add_noise(real))
        fake_scores = model.critic(self.add_noise(fake.detach()))
        critic_loss = F.softplus(-real_scores).mean() + F.softplus(fake_scores).mean()
        update(critic_loss, "critic")
        loss = F.softplus(-model.critic(self.add_noise(fake))).mean()
        update(loss, "generator")
        return {"loss": loss, "critic_loss": critic_loss}

    def loss(self, model, batch):
        """Used for validation, where `outputs` is passed to the metric."""
        (real,) = batch
        fake = self.draw(model, real)
        return {"loss": F.softplus(-model.critic(fake)).mean(), "outputs": (fake, real)}

    def metrics(self):
        return {"ring": RingScore()}

    def draw(self, model, real):
        return model.generator(torch.randn(len(real), NOISE, device=real.device))


class RingScore:
    """Compares generated and real points, since a GAN's losses say little. It gets all ranks' outputs."""

    def reset(self):
        self.fake, self.real = [], []

    def update(self, fake, real):
        self.fake.append(fake.float().cpu())
        self.real.append(real.cpu())

    def compute(self):
        fake, real = torch.cat(self.fake), torch.cat(self.real)
        # The sliced Wasserstein distance: how far the points are from the real ones, along 16 lines.
        ours, theirs = ((one @ on_circle(16, math.pi).T).sort(0).values for one in (fake, real))
        shares = (torch.cdist(fake, CENTRES) < 3 * SPREAD).float().mean(0)
        return {"distance": (ours - theirs).abs().mean(), "clusters": (shares > 0.02).sum()}


class FadingNoise:
    """Adds noise to the critic's inputs, and lowers it after each epoch that the critic did not win."""

    def __init__(self, start=0.5, decay=0.7, critic_wins_below=1.0):
        # The noise level of each epoch. Training uses the last one, so a resume must restore it.
        self.levels = [start]
        self.decay, self.critic_wins_below = decay, critic_wins_below

    def on_start(self, event):
        event.run.task.add_noise = lambda points: points + self.levels[-1] * torch.randn_like(points)

    def on_epoch_end(self, event):
        # Metrics are the same on every rank, so all take the same decision.
        has_won = event.metrics["train/critic_loss"] < self.critic_wins_below
        self.levels.append(self.levels[-1] * (1 if has_won else self.decay))

    def on_end(self, event):
        if event.run.is_main:
            (event.run.dir / "noise.json").write_text(json.dumps(self.levels), encoding="utf-8")

    def state_dict(self):
        return {"levels": self.levels}

    def load_state_dict(self, state):
        self.levels = state["levels"]
