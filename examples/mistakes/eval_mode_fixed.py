"""Fixed: the evaluation runs in eval mode without gradients, and restores the mode."""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def points(count):
    inputs = torch.randn(count, 16)
    return TensorDataset(inputs, (inputs.sum(1) > 0).long())


class Classifier(pl.LightningModule):
    """Tells whether a point's coordinates add up to more than zero."""

    def __init__(self, held_out):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 2))
        self.held_out = held_out

    def loss(self, batch):
        inputs, labels = (part.to(self.device) for part in batch)
        return nn.functional.cross_entropy(self.net(inputs), labels)

    def training_step(self, batch):
        return self.loss(batch)

    def on_train_epoch_end(self):
        self.eval()
        with torch.no_grad():
            losses = [self.loss(batch) for batch in self.held_out]
        self.train()
        self.log("val_loss", torch.stack(losses).mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


if __name__ == "__main__":
    pl.seed_everything(0)
    train = DataLoader(points(20_000), batch_size=32, shuffle=True)
    held_out = DataLoader(points(2_000), batch_size=100)
    pl.Trainer(max_epochs=100).fit(Classifier(held_out), train)
