"""Whole PyTorch models on this engine.

>>> import torch
>>> model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.ReLU()).eval()
>>> fast = optimize(model)
>>> fast(torch.zeros(2, 3, 10, 12)).shape
torch.Size([2, 8, 8, 10])
>>> print(fast)
Optimized(
  Sequential: 1 layer in 1 call of the engine
    0: conv2d + batch_norm + relu
)
"""

from ._model import Optimized, optimize

__all__ = ["Optimized", "optimize"]
