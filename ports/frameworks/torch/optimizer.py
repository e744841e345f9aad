"""A PyTorch training setup as the user gives it, and its optimizer as a record."""

import contextlib
import inspect
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from ports.errors import PortsError, explained
from ports.frameworks import user_code
from ports.frameworks.torch import load, losses
from ports.frameworks.torch.learner import Learner
from ports.graph import mapping
from ports.graph.core import Weight
from ports.graph.training import Optimizer, Parts, Schedule, UnportableError, rounded

KINDS = {name: name for name in ("SGD", "Adam", "RMSprop", "Adagrad", "Adadelta", "Adamax")}
KINDS |= {"AdamW": "Adam", "NAdam": "Nadam"}
SLOTS: tuple[str, ...] = (
    "exp_avg",
    "exp_avg_sq",
    "max_exp_avg_sq",
    "exp_inf",
    "square_avg",
    "acc_delta",
    "sum",
)
SLOTS += ("momentum_buffer", "grad_avg")
RENAMED = {"eps": "epsilon", "alpha": "rho"}
SAME_NAME: tuple[str, ...] = (
    "amsgrad",
    "rho",
    "momentum",
    "nesterov",
    "centered",
    "momentum_decay",
    "lr_decay",
)
SAME_NAME += ("initial_accumulator_value",)
SCHEDULES = {
    "StepLR": ("step_size", "gamma"),
    "MultiStepLR": ("milestones", "gamma"),
    "ExponentialLR": ("gamma",),
    "CosineAnnealingLR": ("T_max", "eta_min"),
    "CosineAnnealingWarmRestarts": ("T_0", "T_mult", "eta_min"),
    "LinearLR": ("start_factor", "end_factor", "total_iters"),
    "PolynomialLR": ("total_iters", "power"),
}


def _found(item: Any) -> Any:
    return user_code.look_up(item)[1] if isinstance(item, str) else item


def _made(item: Any, kind: Any, of: Any, what: str) -> Any:
    with explained(f"The {what} cannot be made"):
        item = _found(item)
        made = item if item is None or isinstance(item, kind) else item(of)
    if item is not None and not isinstance(made, kind):
        raise PortsError(f"Expected a PyTorch {what}, and got a {type(made).__name__}.")
    return made


class Training:
    """The user's parts, ready to take steps."""

    def __init__(
        self, model: nn.Module, call: Callable[..., Any], parts: Parts, trust: bool
    ) -> None:
        self.model, self.every = model, parts.steps_per_epoch
        self.optimizer = _made(parts.optimizer, torch.optim.Optimizer, model, "optimizer")
        self.names = {id(parameter): name for name, parameter in model.named_parameters()}
        self.parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
        if not all(id(parameter) in self.names for parameter in self.parameters):
            raise PortsError("The optimizer has parameters that are not this model's.")
        kind = torch.optim.lr_scheduler.LRScheduler
        self.scheduler = _made(parts.scheduler, kind, self.optimizer, "scheduler")
        if parts.optimizer_state:
            self._load(Path(parts.optimizer_state), trust)
        loss, clip = _found(parts.loss), _found(parts.clip)
        with explained("The loss cannot be made"):
            makes = inspect.isclass(loss) or (
                inspect.isfunction(loss) and not inspect.signature(loss).parameters
            )
            self.loss = loss() if makes else loss
        self.call, self.taken = call, self.step

        def backward(inputs: list[torch.Tensor], targets: list[Any]) -> Any:
            outputs = call(model, inputs)
            (total := self.loss(outputs, losses.shaped_as(outputs, targets))).backward()
            return total.detach()

        self.learner = Learner(
            model, self.optimizer, backward, lambda: clip and clip(model), self._advance
        )

    @property
    def step(self) -> int:
        counts = [int(state["step"]) for state in self.optimizer.state.values() if "step" in state]
        return max(counts, default=self.scheduler.last_epoch * self.every if self.scheduler else 0)

    def _advance(self) -> None:
        self.taken += 1
        if self.scheduler and self.taken % self.every == 0:
            self.scheduler.step()

    def rates(self, steps: int) -> list[float]:
        """The rate at each of the next steps. The caller restores the scheduler."""
        found: list[float] = []
        with warnings.catch_warnings(action="ignore"), contextlib.suppress(ValueError):  # it ends
            for step in range(1, steps + 1):
                found.append(float(self.optimizer.param_groups[0]["lr"]))
                if self.scheduler and step % self.every == 0:
                    self.scheduler.step()
        return found

    def reset(self) -> None:
        self.optimizer.state.clear()
        self.taken = 0

    def _load(self, path: Path, trust: bool) -> None:
        content = load.read(path, trust)
        items = [content, *content.values()] if isinstance(content, dict) else []
        states = [item for item in items if isinstance(item, dict)]
        saved = [state for state in states if "param_groups" in state]
        if len(saved) != 1:
            raise PortsError(f"{path} does not hold exactly one optimizer's state dict.")
        with explained(f"The state in {path} does not fit the optimizer"):
            self.optimizer.load_state_dict(saved[0])
        if self.scheduler:
            position = next((s["last_epoch"] for s in states if "last_epoch" in s), None)
            self.scheduler.last_epoch = self.step // self.every if position is None else position
            if hasattr(self.scheduler, "T_cur"):
                with warnings.catch_warnings(action="ignore"):
                    self.scheduler.step(self.scheduler.last_epoch)

    def clipping(self) -> tuple[str, float] | None:
        """How `clip` or a hook clips gradients, seen in what a step does to huge ones."""
        random, taken = np.random.default_rng(0), self.taken
        huge = {
            self.names[id(p)]: (1e6 * (2 + place) * random.choice([-1, 0.5, 1], p.shape)).astype(
                "f"
            )
            for place, p in enumerate(self.parameters)
        }
        with self.learner.restoring(self.scheduler):
            self.learner.apply(huge)
            after = [p.grad.cpu().numpy() for p in self.parameters if p.grad is not None]
        self.taken = taken
        norms = [float(np.linalg.norm(gradient)) for gradient in after]
        if min(norms) > 1e5:
            return None
        if np.ptp([np.abs(gradient).min() for gradient in after] + [np.abs(after[0]).max()]) == 0:
            return "clipvalue", rounded(float(np.abs(after[0]).max()))
        each = len(norms) > 1 and np.allclose(norms, norms[0], 1e-4)
        return ("clipnorm" if each else "global_clipnorm"), float(
            f"{norms[0] if each else np.linalg.norm(norms):.5g}"
        )

    def describe(self, weights: list[Weight], subclasses: bool = False) -> Optimizer:
        """With `subclasses`, one is taken for its stock base: enough to name a cause."""
        classes = type(self.optimizer).__mro__[: None if subclasses else 1]
        kind = next((c for c in classes if c.__module__.startswith("torch.")), classes[0])
        name, groups = kind.__name__, self.optimizer.param_groups
        if name not in KINDS or not kind.__module__.startswith("torch."):
            raise UnportableError(f"the optimizer {name} has no port")
        first, varying = groups[0], ("params", "param_names", "weight_decay")
        decays = {group["weight_decay"] for group in groups} - {0}
        unlike = [
            key
            for group in groups
            for key in group.keys() - varying
            if group[key] != first.get(key)
        ]
        if unlike or len(decays) > 1:
            raise UnportableError(
                f"its parameter groups differ in {[*unlike, 'weight_decay'][0]}, and Keras has one"
            )
        if unported := [key for key in ("maximize", "dampening") if first.get(key)]:
            raise UnportableError(f"the optimizer's {unported[0]} has no port")
        settings = {
            RENAMED.get(key, key): first[key] for key in (*RENAMED, *SAME_NAME) if key in first
        }
        settings |= dict(zip(("beta_1", "beta_2"), first.get("betas", ()), strict=False))
        record = Optimizer(KINDS[name], "torch", float(first["lr"]), settings, step=self.step)
        record.weight_decay, record.coupled = (
            max(decays, default=0.0),
            not first.get("decoupled_weight_decay"),
        )
        record.clipping, record.schedule = self.clipping(), self._schedule()
        by_name = {self.names[id(p)]: (p, group) for group in groups for p in group["params"]}
        trained = [weight for weight in weights if weight.trainable]
        if missing := [w.homes[0].name for w in trained if w.homes[0].name not in by_name]:
            raise UnportableError(
                f"the optimizer leaves out {missing[0]}; freeze it with requires_grad_"
            )
        record.undecayed = [
            w for w in trained if decays and not by_name[w.homes[0].name][1]["weight_decay"]
        ]
        for slot in SLOTS:
            states = {
                name: self.optimizer.state.get(p, {}).get(slot) for name, (p, _) in by_name.items()
            }
            if any(state is not None for state in states.values()):
                arrays = {
                    n: np.zeros(by_name[n][0].shape, "f") if s is None else s.cpu().numpy()
                    for n, s in states.items()
                }
                record.slots[slot] = {w: mapping.gather_one(w.homes, arrays) for w in trained}
        return record

    def _schedule(self) -> Schedule | None:
        if self.scheduler is None:
            return None
        name = type(self.scheduler).__name__
        if name not in SCHEDULES or not type(self.scheduler).__module__.startswith("torch."):
            raise UnportableError(f"the scheduler {name} has no port")
        settings = {key: getattr(self.scheduler, key) for key in SCHEDULES[name]}
        # The scheduler may have started later than the optimizer.
        start = (self.step // self.every - self.scheduler.last_epoch) * self.every
        return Schedule(
            name,
            {**settings, "rate": self.scheduler.base_lrs[0], "every": self.every, "start": start},
        )
