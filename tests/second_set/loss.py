"""Jobs for what reaches the loss: its kind, its shape and its neighbours in the batch."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from .models import IMAGE, SEQUENCE, Job, ManualJob, Recurrent, RegressionJob, Transformer, cnn, mlp


class SoftmaxBeforeCrossEntropy(Job):
    """A nested CNN ends in Softmax and feeds cross-entropy."""

    expected = "loss-input"
    shape = IMAGE

    def build(self):
        return nn.Sequential(cnn(outputs=12), nn.Sequential(nn.Linear(12, 3), nn.Softmax(1)))


class LogitsIntoNll(ManualJob):
    """An LSTM's raw scores feed NLLLoss."""

    expected = "loss-input"
    shape = SEQUENCE

    def __init__(self):
        super().__init__()
        self.criterion = nn.NLLLoss()

    def build(self):
        return Recurrent()

    def loss(self, x, y):
        return self.criterion(self(x), y)


class DistillsFromProbabilities(Job):
    """From the second epoch, kl_div gets the student's probabilities instead of their logs."""

    expected = "loss-input"

    def __init__(self):
        super().__init__()
        self.teacher = mlp().requires_grad_(False).eval()

    def loss(self, x, y):
        logits = self(x)
        loss = F.cross_entropy(logits, y)
        if self.current_epoch >= 1:
            student, teacher = (logits / 2).softmax(1), (self.teacher(x) / 2).softmax(1)
            loss = loss + F.kl_div(student, teacher, reduction="batchmean")
        return loss


class SimilaritiesAsLogits(Job):
    """Cosine similarities between positive vectors, all within [0, 1], serve as logits."""

    expected = None

    def __init__(self):
        super().__init__()
        self.prototypes = nn.Parameter(torch.randn(3, 6))

    def build(self):
        return nn.Sequential(mlp(10, 6), nn.Softplus())

    def forward(self, x):
        return F.normalize(self.net(x)) @ F.normalize(F.softplus(self.prototypes)).T


class SoftTargets(Job):
    """Cross-entropy and kl_div get the right inputs, with probabilities as their targets."""

    expected = None

    def target(self, x):
        return (2 * x[:, :3]).softmax(1)

    def loss(self, x, y):
        logits = self(x)
        divergence = F.kl_div(logits.log_softmax(1), y, reduction="batchmean")
        return F.cross_entropy(logits, y) + divergence


class MixtureOfSoftmaxes(Job):
    """Two heads' probabilities are averaged, and their log feeds nll_loss."""

    expected = None
    shape = SEQUENCE

    def build(self):
        return Recurrent(6)

    def loss(self, x, y):
        probabilities = self(x).view(-1, 2, 3).softmax(-1).mean(1)
        return F.nll_loss((probabilities + 1e-8).log(), y)


class ColumnAgainstVector(RegressionJob):
    """mse_loss gets a column of predictions and a vector of targets."""

    expected = "loss-broadcast"

    def loss(self, x, y):
        return F.mse_loss(self(x), y)


class LateHandWrittenError(RegressionJob):
    """In the last epoch the loss becomes a hand-written absolute error that lacks a squeeze."""

    expected = "loss-broadcast"
    shape = SEQUENCE

    def build(self):
        return Recurrent(1)

    def loss(self, x, y):
        if self.current_epoch < 2:
            return super().loss(x, y)
        return (y - self(x)).abs().mean()


class Dice(nn.Module):
    def forward(self, logits, mask):
        p = logits.sigmoid()
        return 1 - 2 * (p * mask).mean() / (p.mean() + mask.mean())


class DiceAcrossTheBatch(ManualJob):
    """A Dice loss multiplies maps with a channel axis by masks without one."""

    expected = "loss-broadcast"
    shape = IMAGE

    def __init__(self):
        super().__init__()
        self.criterion = Dice()

    def build(self):
        return nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 1, 1))

    def target(self, x):
        return (x[:, 0] > 0).float()

    def loss(self, x, y):
        return self.criterion(self(x), y)


class PairwiseRanking(RegressionJob):
    """A ranking loss compares all score differences with all target differences."""

    expected = None

    def loss(self, x, y):
        scores = self(x)
        return F.softplus(-(scores - scores.T) * (y[:, None] - y).sign()).mean()


class BalancedMse(RegressionJob):
    """Balanced MSE contrasts each prediction with every target of the batch."""

    expected = None

    def loss(self, x, y):
        logits = -0.5 * (self(x) - y[None]).pow(2)
        return F.cross_entropy(logits, torch.arange(len(y), device=y.device))


class QuantileRegression(RegressionJob):
    """Each sample's three quantiles are compared with its own single target."""

    expected = None
    shape = SEQUENCE

    def build(self):
        return Recurrent(3)

    def loss(self, x, y):
        levels, error = x.new_tensor([0.1, 0.5, 0.9]), y[:, None] - self(x)
        return torch.maximum(levels * error, (levels - 1) * error).mean()


class AttendsAcrossTheBatch(Job):
    """A time-first transformer layer is fed batch-first data."""

    expected = "batch-mixing"
    shape = SEQUENCE

    def build(self):
        return Transformer(batch_first=False)


class AttentionPool(nn.Module):
    def __init__(self):
        super().__init__()
        self.score = nn.Linear(10, 1, bias=False)

    def forward(self, x):
        return (self.score(x).softmax(0) * x).sum(1)


class SoftmaxOverTheBatch(ManualJob):
    """A hand-written attention pool normalizes over samples instead of time."""

    expected = "batch-mixing"
    shape = SEQUENCE

    def build(self):
        return nn.Sequential(AttentionPool(), mlp())


class ReshapeInsteadOfPermute(Job):
    """Image rows are made time-first for a GRU with reshape, which scrambles the samples."""

    expected = "batch-mixing"
    shape = IMAGE

    def build(self):
        conv, rnn = nn.Conv2d(3, 1, 3, padding=1), nn.GRU(8, 12)
        return nn.ModuleDict({"conv": conv, "rnn": rnn, "head": nn.Linear(12, 3)})

    def forward(self, x):
        rows = self.net.conv(x).reshape(8, len(x), 8)
        return self.net.head(self.net.rnn(rows)[0][-1])


def join_rings(graphs):
    nodes = torch.cat([x for x, _ in graphs])
    index = torch.arange(len(nodes)).view(len(graphs), -1)
    edges = torch.stack([index.flatten(), index.roll(1, 1).flatten()])
    return nodes, edges, torch.cat([y for _, y in graphs])


class MessagePassing(Job):
    """The rows of a batch are graph nodes, and each hears from its neighbour."""

    expected = None
    shape = SEQUENCE

    def build(self):
        return nn.ModuleDict({"message": nn.Linear(10, 10), "head": mlp()})

    def target(self, x):
        return x[..., :3].argmax(-1)

    def forward(self, x, edge_index):
        source, destination = edge_index
        return self.net.head(x.index_add(0, destination, self.net.message(x)[source]))

    def loss(self, x, edge_index, y):
        return F.cross_entropy(self(x, edge_index), y)

    def train_dataloader(self):
        return DataLoader(self.dataset(32, seed=1), 4, shuffle=True, collate_fn=join_rings)

    def val_dataloader(self):
        return DataLoader(self.dataset(12, seed=2), 4, collate_fn=join_rings)


class TimeFirstThroughout(Job):
    """A time-first GRU gets time-first data, with as many time steps as samples."""

    expected = None
    shape = (16, 10)

    def build(self):
        return nn.ModuleDict({"rnn": nn.GRU(10, 12), "head": nn.Linear(12, 3)})

    def target(self, x):
        return x[..., :3].argmax(-1)

    def forward(self, x):
        return self.net.head(self.net.rnn(x)[0])

    def loss(self, x, y):
        return F.cross_entropy(self(x.transpose(0, 1)).flatten(0, 1), y.T.flatten())


class TwoTowers(Job):
    """As in CLIP, forward returns the similarity of each sample to all in its batch."""

    expected = None

    def build(self):
        return nn.ModuleDict({"left": mlp(5, 6), "right": mlp(5, 6)})

    def forward(self, x):
        left, right = self.net.left(x[:, :5]), self.net.right(x[:, 5:])
        return F.normalize(left) @ F.normalize(right).T / 0.1

    def loss(self, x, y):
        logits, pairs = self(x), torch.arange(len(x), device=x.device)
        return F.cross_entropy(logits, pairs) + F.cross_entropy(logits.T, pairs)
