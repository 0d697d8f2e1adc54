"""What the tests of the mode rules build their jobs from."""

import torch
from torch import nn

from tests.checks.jobs import Job


class Apply(nn.Module):
    """Calls `function(inputs, training)`."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return self.function(inputs, self.training)


def around(*layers):
    return nn.Sequential(nn.Linear(4, 8), *layers, nn.Linear(8, 3))


def with_callbacks(job, *callbacks):
    job.trainer_options = lambda: {"callbacks": list(callbacks)}
    return job


class ScoresByHand(Job):
    """Has no validation but a loop of its own."""

    def trainer_options(self):
        return {"limit_val_batches": 0}

    @torch.no_grad()
    def on_train_epoch_end(self):
        self.eval()
        batches = ([part.to(self.device) for part in batch] for batch in self.val_dataloader())
        self.score = sum(self.loss(batch) for batch in batches)
        self.train()


class Gan(Job):
    """Freezes each network, and puts it in eval mode if asked, while the other one learns."""

    def __init__(self, switches_modes=False, critic_steps=1):
        super().__init__(around(nn.BatchNorm1d(8), nn.Dropout(0.1)))
        self.critic = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.1))
        self.critic.append(nn.Linear(8, 1))
        self.switches_modes, self.critic_steps = switches_modes, critic_steps
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.turn(1, self.critic, self.net, batch)
        if batch_idx % self.critic_steps == 0:
            self.turn(0, self.net, self.critic, batch)

    def turn(self, index, learner, other, batch):
        learner.requires_grad_(True).train()
        other.requires_grad_(False).train(not self.switches_modes)
        optimizer = self.optimizers()[index]
        optimizer.zero_grad()
        self.manual_backward((self.critic(self.net(batch[0])) - index).square().mean())
        optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), lr=0.05) for part in (self.net, self.critic)]
