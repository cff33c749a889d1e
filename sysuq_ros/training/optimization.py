"""The training loop that every model shares: AdamW with a one-cycle schedule."""

from collections.abc import Callable

import torch

from sysuq_ros.core.errors import InputError
from sysuq_ros.core.progress import ProgressCallback

WEIGHT_DECAY = 0.03
WARMUP_FRACTION = 0.15
MAX_GRADIENT_NORM = 5.0


def train_network(
    network: torch.nn.Module,
    compute_batch_loss: Callable[[], torch.Tensor],
    step_count: int,
    max_learning_rate: float,
    progress: ProgressCallback,
) -> None:
    """Train `network` in place, and leave it on the CPU in evaluation mode.

    `compute_batch_loss` samples a new batch at each call. Its tensors are created on the GPU, if one is available.
    """
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    advance = progress("Training", step_count)
    optimizer = torch.optim.AdamW(network.to(device).train().parameters(), weight_decay=WEIGHT_DECAY, fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, max_learning_rate, total_steps=step_count + 1, pct_start=WARMUP_FRACTION
    )
    for step in range(step_count):
        with device:
            loss = compute_batch_loss()
        if not loss.isfinite():
            raise InputError(f"training diverged at step {step + 1}: check the labels, or try another `seed=`")
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(network.parameters(), MAX_GRADIENT_NORM)
        optimizer.step()
        scheduler.step()
        advance()
    network.cpu().eval()
