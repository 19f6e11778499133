"""A model that `torch.distributed.pipelining` runs in two stages."""

import torch
from torch import nn
from torch.nn import functional

import dumpd

BATCH = torch.arange(32).view(4, 8)


class Layers(nn.Module):
    def __init__(self, held):
        super().__init__()
        torch.manual_seed(0)
        layers = [nn.Embedding(32, 16), *(nn.Linear(16, 16) for _ in range(3))]
        self.layers = nn.ModuleDict({str(number): layers[number] for number in held})

    def forward(self, x):
        for layer in self.layers.values():
            x = layer(x)
        return x


def run_pipeline(rank, _, folder, trains):
    model = Layers((2 * rank, 2 * rank + 1))
    with torch.set_grad_enabled(trains), dumpd.record(folder, model, parallel={"pp": (rank, 2)}, grads=trains):
        from torch.distributed.pipelining import PipelineStage, ScheduleGPipe  # After dumpd has begun.

        stage = PipelineStage(model, rank, 2, torch.device("cpu"))
        schedule = ScheduleGPipe(stage, 2, functional.mse_loss if trains else None)
        schedule.step(*([] if rank else [BATCH]), target=torch.ones(4, 8, 16) if rank and trains else None)
