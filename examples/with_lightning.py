"""Log calibration after each epoch of a Lightning module."""

import lightning
import torch
from torch import Tensor
from torch.utils.data import DataLoader

import calsweep
import toy


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network, self.meter = toy.network(), calsweep.Accumulator()

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return torch.nn.functional.cross_entropy(self.network(batch[0]), batch[1])

    def validation_step(self, batch: list[Tensor]) -> None:
        self.meter.update(self.network(batch[0]), batch[1])

    def on_validation_epoch_end(self) -> None:
        self.log_dict(self.meter.compute().to_dict())  # already over all ranks
        self.meter.reset()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 0.1)


training, validation = toy.datasets()
trainer = lightning.Trainer(max_epochs=3, devices=1, logger=False, enable_progress_bar=False)
trainer.fit(Classifier(), DataLoader(training, 32), DataLoader(validation, 256))
print({name: float(figure) for name, figure in trainer.callback_metrics.items()})
