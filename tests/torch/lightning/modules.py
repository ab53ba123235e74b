"""LightningModules that know nothing of this package but `gather`."""

import lightning.pytorch as pl
import torch
from torch.nn import functional
from torch.optim import lr_scheduler
from torchmetrics.classification import MulticlassAccuracy

from spark_dl_ml import gather
from tests.kits.torch_kit import mlp


class Classifier(pl.LightningModule):
    def __init__(self, schedule="step", dropout=0.0):
        super().__init__()
        self.save_hyperparameters()
        self.layers, self.accuracy = (
            mlp(4, 8, 3, dropout=dropout),
            MulticlassAccuracy(3, average="micro"),
        )

    def forward(self, x):
        return self.layers(x)

    def training_step(self, batch, index):
        x, y = batch
        loss = functional.cross_entropy(self(x), y)
        self.log("train_loss", loss)
        self.log_dict({"mean_label": y.float().mean()}, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, index):
        x, y = batch
        self.accuracy(self(x), y)
        self.log("val_loss", functional.cross_entropy(self(x), y))
        self.log("val_accuracy", self.accuracy)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.5)
        steps = self.trainer.estimated_stepping_batches
        schedules = {
            "step": lambda: {"scheduler": lr_scheduler.StepLR(optimizer, 1, 0.5)},
            "cycle": lambda: {
                "scheduler": lr_scheduler.OneCycleLR(optimizer, 0.1, steps),
                "interval": "step",
            },
            "plateau": lambda: {
                "scheduler": lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, 0),
                "monitor": "val_loss",
            },
        }
        return {"optimizer": optimizer, "lr_scheduler": schedules[self.hparams.schedule]()}


class Gan(pl.LightningModule):
    """Its noise is a function of the row, so that it is the same on any worker."""

    def __init__(self, backward="manual_backward"):
        super().__init__()
        self.automatic_optimization, self.backward_by = False, backward
        self.generator, self.critic = mlp(2, 8, 4), mlp(4, 8, 1)

    def training_step(self, real, index):
        def loss(rows, target):
            scores = self.critic(rows)
            return functional.binary_cross_entropy_with_logits(
                scores, torch.full_like(scores, target)
            )

        noise = (100 * real[:, :2]).sin()
        losses = {
            "g_loss": lambda: loss(self.generator(noise), 1),
            "d_loss": lambda: loss(real, 1) + loss(self.generator(noise).detach(), 0),
        }
        for optimizer, (name, compute) in zip(self.optimizers(), losses.items(), strict=True):
            self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.log(name, value := compute(), on_epoch=True)
            getattr(self, self.backward_by, torch.Tensor.backward)(value)
            optimizer.step()
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return [torch.optim.Adam(each.parameters(), 0.01) for each in (self.generator, self.critic)]


class Notes(pl.Callback):
    def __init__(self, action):
        self.action = action

    def on_train_epoch_start(self, trainer, module):
        self.action(rank=trainer.global_rank, epoch=trainer.current_epoch + 1)


def plainly(module, train, held_out=None, batch=10, **arguments):
    """Fit with a Trainer and DataLoaders in this process. Returns what was logged last."""

    def loader(columns):
        rows = columns[0] if len(columns) == 1 else torch.utils.data.TensorDataset(*columns)
        return torch.utils.data.DataLoader(rows, batch)

    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    trainer = pl.Trainer(accelerator="cpu", num_sanity_val_steps=0, **quiet | arguments)
    trainer.fit(module, loader(train), held_out and loader(held_out))
    return {name: value.item() for name, value in trainer.callback_metrics.items()}


class Normalized(Classifier):
    def __init__(self):
        super().__init__()
        self.layers = mlp(4, 8, 3, batch_norm=True)


class Contrasting(Classifier):
    def training_step(self, batch, index):
        codes = self(batch[0])
        return functional.cross_entropy(codes @ gather(codes).T, torch.arange(len(codes)))


class Chatty(Classifier):
    """It logs a metric as an object, and one name only in steps with a row of class 2."""

    def training_step(self, batch, index):
        x, y = batch
        self.accuracy(self(x), y)
        self.log_dict({"accuracy": self.accuracy, "epoch": 77.0})
        self.log("hits", (self(x).argmax(1) == y).float().mean())
        if (y == 2).any():
            self.log("rare", 1.0, on_step=not self.by_epoch, on_epoch=self.by_epoch)
        return functional.cross_entropy(self(x), y)
