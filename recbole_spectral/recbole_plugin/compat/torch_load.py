"""Let RecBole's modules load trusted pickles.

RecBole pickles its `Config` into each checkpoint, so its `torch.load` calls fail under torch's
default `weights_only=True`.
"""

from pathlib import Path
from types import ModuleType

import torch
from recbole.trainer import trainer

from recbole_spectral.checkpoint import pickles
from recbole_spectral.recbole_plugin.patching import create_module_proxy, replace_attribute


def install_torch_proxy(module: ModuleType) -> None:
    """If `module` calls `torch.load`, make its `load` and `save` track which files are trusted."""
    path = Path(str(module.__file__))
    if vars(module).get("torch") is torch and "torch.load(" in path.read_text(encoding="utf-8"):
        proxy = create_module_proxy(torch, load=pickles.load_file, save=pickles.save_file)
        replace_attribute(module, "torch", proxy)


install_torch_proxy(trainer)
