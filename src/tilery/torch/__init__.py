"""Running a PyTorch model's linear layers on Tilery."""

from importlib.util import find_spec

from tilery.errors import missing_extra

if find_spec("torch") is None:
    raise missing_extra("PyTorch", "torch")

from tilery.torch.conversion import accelerate
from tilery.torch.layers import Conv1D, Linear

__all__ = ["Conv1D", "Linear", "accelerate"]
