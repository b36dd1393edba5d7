"""A method with its optimiser: one step at a time, and the state needed to go on later."""

import time
from collections import defaultdict
from contextlib import nullcontext
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from timm.layers import convert_sync_batchnorm
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from capsie_train.distributed import GlobalBatchNorm, World
from capsie_train.methods import Method
from capsie_train.methods.base import share_trunk
from capsie_train.methods.batches import Batch
from capsie_train.run.bad_steps import BadSteps
from capsie_train.run.muon import MuonAndAdam
from capsie_train.run.state import STORED_MODELS, write_state


def synchronize_batch_norms(method: Method) -> None:
    """The shared encoder is converted once: a second pass would drop the activations that timm fuses into its norms."""
    for model in method.models[1:]:
        model.encoder = nn.Identity()
    convert_sync_batchnorm(method)
    share_trunk(method.models)


class Trainer:
    def __init__(self, method: Method, world: World, steps: int, *, compiled: bool = False) -> None:
        self.world = world
        self.recipe = method.recipe
        self.steps = steps
        self.step = 0
        self.inputs: dict[str, Any] = {}  # the run's data and starting model, which are saved with its state
        self.started = time.monotonic()
        self.dtype = self.recipe.compute_dtype(world.device)
        on_gpus = world.device.type == "cuda"
        self.sync_on_cpu = world.size > 1 and not on_gpus
        if on_gpus:
            torch.backends.cudnn.benchmark = True
        if on_gpus and world.size > 1:
            synchronize_batch_norms(method)
        if compiled:
            method.features = torch.compile(method.features)
        self.method = method.to(world.device).train()
        self.module: nn.Module = method
        if world.size > 1:
            # A static graph allows parameters that the loss does not reach.
            parallel = DistributedDataParallel(method, gradient_as_bucket_view=True, static_graph=True)
            parallel.broadcast_buffers = False  # batch norm statistics are already the same everywhere
            self.module = parallel
        in_encoder = set(method.models[0].encoder.parameters())
        groups = defaultdict(list)
        for parameter in method.parameters():
            if parameter.requires_grad:
                groups[self.recipe.encoder_rate if parameter in in_encoder else 1.0].append(parameter)
        self.rate_multiples = list(groups)
        self.optimizer = _create_optimizer(method, [{"params": parameters} for parameters in groups.values()])
        self.scaler = torch.amp.GradScaler(world.device.type, enabled=self.dtype == torch.float16)
        self.bad_steps = BadSteps(method, world)

    def train_step(self, batch: Batch) -> dict[str, Tensor]:
        """Returns the metrics still on the device. A step that is not finite changes nothing but the count of steps."""
        # Seeding each step makes any dropout resumable without saving generators.
        torch.manual_seed(
            int(np.random.SeedSequence([self.recipe.seed, self.step, self.world.rank]).generate_state(1)[0])
        )
        for group, multiple in zip(self.optimizer.param_groups, self.rate_multiples, strict=True):
            group["lr"] = multiple * self.recipe.rate_at(self.step, self.steps)
        self.optimizer.zero_grad()
        buffers = self.bad_steps.copy_buffers()
        with GlobalBatchNorm() if self.sync_on_cpu else nullcontext():
            loss, metrics = self.module(batch)
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimizer)
        self._update_unless(self.bad_steps.undo_if_bad(loss, buffers, self.scaler.scale(loss.new_ones(()))))
        self.scaler.update()
        self.step += 1
        return metrics

    def _update_unless(self, skips: Tensor) -> None:
        if self.world.device.type != "mps":
            # As GradScaler does: the fused kernel reads the flag, so that nothing waits for the device.
            self.optimizer.found_inf = skips.float()  # type: ignore[attr-defined]
            self.optimizer.step()
        elif not skips:
            self.optimizer.step()

    def rewind(self) -> None:
        """To the last good step, so that a resumed run tries again those that were skipped since."""
        self.step -= int(self.bad_steps.in_a_row)
        self.bad_steps.total -= self.bad_steps.in_a_row
        self.bad_steps.in_a_row.zero_()

    def state(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "steps": self.steps,
            "recipe": self.recipe.to_dict(),
            "models": [model.config.to_dict() for model in self.method.models],
            "method": _renamed(self.method.state_dict(), "models.", STORED_MODELS),
            "optimizer": self.optimizer.state_dict(),
            "scaler": self.scaler.state_dict(),
            "skipped_steps": int(self.bad_steps.total),
        }

    def save(self, folder: Path) -> None:
        if self.world.is_first:
            write_state(folder, self.state() | {"inputs": self.inputs, "seconds": time.monotonic() - self.started})

    def restore(self, state: dict[str, Any]) -> None:
        self.step = state["step"]
        self.started -= state.get("seconds", 0)
        self.bad_steps.total.fill_(state.get("skipped_steps", 0))
        self.method.load_state_dict(_renamed(state["method"], STORED_MODELS, "models."))
        groups = [group | {"fused": True} for group in state["optimizer"]["param_groups"]]  # 0.3.0's Muon was not
        self.optimizer.load_state_dict(state["optimizer"] | {"param_groups": groups})
        if state["scaler"]:  # empty if saved on hardware that needed no loss scaling
            self.scaler.load_state_dict(state["scaler"])


def _create_optimizer(method: Method, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    recipe = method.recipe
    if recipe.optimizer == "adam":
        return torch.optim.Adam(groups, lr=recipe.learning_rate, weight_decay=recipe.weight_decay, fused=True)
    layers = [layer for model in method.models for layer in model.projector.modules() if isinstance(layer, nn.Linear)]
    matrices = [cast(nn.Parameter, layer.weight) for layer in layers]
    bf16 = recipe.compute_dtype(method.models[0].device) == torch.bfloat16
    return MuonAndAdam(groups, matrices, recipe.learning_rate, recipe.weight_decay, bf16)


def _renamed(weights: dict[str, Tensor], old: str, new: str) -> dict[str, Tensor]:
    return {new + key.removeprefix(old) if key.startswith(old) else key: value for key, value in weights.items()}
