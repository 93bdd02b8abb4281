"""The optimizers of torch, without their `torch.compile` decorators.

Those decorators import `torch._dynamo` at the first call, which takes over a second, and have no
effect in eager mode. The classes here subclass torch's and run the same undecorated methods.
"""

import inspect
from typing import Any

import torch

_DECORATED_METHODS = ("add_param_group", "load_state_dict", "state_dict", "zero_grad")


def _create_eager_subclass(base: type[torch.optim.Optimizer]) -> Any:
    members = {name: inspect.unwrap(getattr(base, name)) for name in _DECORATED_METHODS}
    members["step"] = torch.no_grad()(inspect.unwrap(base.step))
    return type(base.__name__, (base,), members | {"__module__": __name__})


Adagrad = _create_eager_subclass(torch.optim.Adagrad)
Adam = _create_eager_subclass(torch.optim.Adam)
AdamW = _create_eager_subclass(torch.optim.AdamW)
LBFGS = _create_eager_subclass(torch.optim.LBFGS)
RMSprop = _create_eager_subclass(torch.optim.RMSprop)
SGD = _create_eager_subclass(torch.optim.SGD)
SparseAdam = _create_eager_subclass(torch.optim.SparseAdam)
