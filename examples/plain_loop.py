"""The sampler in a plain PyTorch loop. Three regression tasks share a network; one is harder."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

from wcacl_fast.integrations import CurriculumLoader

torch.manual_seed(0)
x = torch.rand(512, 1) * 2 - 1
data = {
    "line": TensorDataset(x, x),
    "bowl": TensorDataset(x, x**2),
    "hard": TensorDataset(x, torch.sin(9 * x)),
}
trunk = nn.Sequential(nn.Linear(1, 32), nn.Tanh())
model = nn.ModuleDict({task: nn.Sequential(trunk, nn.Linear(32, 1)) for task in data})
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)


def loss_of(task, batch):
    inputs, targets = batch
    return nn.functional.mse_loss(model[task](inputs), targets)


loader = CurriculumLoader(data, loss_of, model, batch_size=16)
for epoch in range(3):
    for task, batch in loader:
        loss = loss_of(task, batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loader.observe(loss)
    print(epoch, loader.shares)
