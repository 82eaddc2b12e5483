"""A neural feature extractor with `MultiTaskKRR` as its head, trained end to end by a stock Lightning `Trainer`.

The risk is logged on validation rows: the rows that train the network flatter it, even when left out of the solve.
Run it twice with the same folder and more epochs, and it resumes from the checkpoint there:

    python examples/deep_kernel.py FOLDER [EPOCHS]
    tensorboard --logdir FOLDER
"""

import sys
from pathlib import Path

import lightning
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchmtl as tm
from torchmtl.training import RiskLogger

FEATURES, TASKS = 8, 3


def make_rows(count, seed):
    """Three tasks that all depend on one hidden direction of eight features."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, FEATURES, dtype=torch.float64, generator=generator)
    task, hidden = torch.arange(count) % TASKS, x.sum(1) / FEATURES**0.5
    noise = 0.05 * torch.randn(count, dtype=torch.float64, generator=generator)
    return x, torch.sin(2 * hidden) + 0.3 * (task - 1) * hidden + noise, task


class DeepKRR(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Linear(FEATURES, 16), nn.Tanh(), nn.Linear(16, 2)).double()
        kernel = tm.MultiTaskKernel(tm.base_kernel("rbf"), tm.CentralOffset(TASKS, lambda_s=1.0, lambda_p=1.0))
        self.head = tm.MultiTaskKRR(kernel, ridge=0.05)

    def training_step(self, batch):
        x, y, task = batch
        posterior = self.head.condition(self.features(x), y, task)  # keeps the graph and stores nothing
        return posterior.leave_one_out().residual.square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.02)

    def fit_head(self, x, y, task):
        """Solve on all rows. The solution becomes part of this module's `state_dict`."""
        self.head.fit(self.features(x.to(self.device)), y, task)
        return self

    def evaluate(self, x, y, task):
        """A report whose errors are measured on these rows."""
        return self.head.evaluate(self.features(x.to(self.device)), y, task)

    def forward(self, x, task):
        return self.head(self.features(x), task)


def train(folder, epochs, make_rows=make_rows, callbacks=()):
    torch.manual_seed(0)
    model, rows, checkpoint = DeepKRR(), make_rows(240, seed=0), Path(folder) / "last.ckpt"
    validation = make_rows(600, seed=2)
    risks = RiskLogger(lambda module: module.fit_head(*rows).evaluate(*validation), every_n_epochs=5)
    logger = TensorBoardLogger(folder, "", "", default_hp_metric=False)
    trainer = lightning.Trainer(
        max_epochs=epochs,
        devices=1,
        logger=logger,
        callbacks=[risks, *callbacks],
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    loader = DataLoader(TensorDataset(*rows), batch_size=120)
    trainer.fit(model, loader, ckpt_path=checkpoint if checkpoint.exists() else None)
    model.fit_head(*rows)
    trainer.save_checkpoint(checkpoint)
    return model


@torch.no_grad()
def error(model):
    x, y, task = make_rows(600, seed=1)
    return (model(x, task) - y).square().mean().sqrt().item()


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    print(f"Test RMSE: {error(train(sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 40)):.3f}")
