"""The sampler in Lightning. Three regression tasks share a network; one is harder."""

import lightning
import torch
from torch import nn
from torch.utils.data import TensorDataset

from wcacl_fast.integrations import CurriculumLoader
from wcacl_fast.integrations.lightning import CurriculumCallback


class Regressor(lightning.LightningModule):
    def __init__(self, tasks):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(1, 32), nn.Tanh())
        self.heads = nn.ModuleDict({task: nn.Linear(32, 1) for task in tasks})

    def loss(self, task, batch):
        inputs, targets = batch
        return nn.functional.mse_loss(self.heads[task](self.trunk(inputs)), targets)

    def training_step(self, task_and_batch):
        return self.loss(*task_and_batch)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


torch.manual_seed(0)
x = torch.rand(512, 1) * 2 - 1
data = {
    "line": TensorDataset(x, x),
    "bowl": TensorDataset(x, x**2),
    "hard": TensorDataset(x, torch.sin(9 * x)),
}
module = Regressor(data)
loader = CurriculumLoader(data, module.loss, batch_size=16)
callbacks = [CurriculumCallback(loader)]
trainer = lightning.Trainer(max_epochs=3, devices=1, default_root_dir="runs/lightning", callbacks=callbacks)
trainer.fit(module, loader)
print(loader.shares)
