# Written by mfud. Python runs this file at start-up when its folder is on PYTHONPATH.
#
# Every Python process of a job passes through here, old versions too, and most of them never train. So this file
# imports next to nothing, and loads mfud only once the process has imported a framework.
import os
import sys

_WATCHED = (
    "torch",
    "deepspeed.runtime.engine",
    "safetensors.torch",
    "torch.distributed.checkpoint.state_dict_saver",
    "transformers.trainer",
    "lightning.pytorch.trainer.trainer",
    "pytorch_lightning.trainer.trainer",
)
_LEAST_VERSION = (3, 9)


class _Finder:
    """Has the other finders find a watched module, and asks to hear when it has been imported."""

    def __init__(self) -> None:
        self.asking: set[str] = set()

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        # Another tool's finder may ask all the others in turn, as this one does.
        if name not in _WATCHED or name in self.asking:
            return None
        self.asking.add(name)
        try:
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec: Any = next((spec for spec in specs if spec is not None), None)
        finally:
            self.asking.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(name, spec.loader)
        return spec


class _Loader:
    def __init__(self, name: str, loader: "Any") -> None:
        self._name, self._loader = name, loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: "Any") -> None:
        if getattr(module.__spec__, "loader", None) is self:
            module.__spec__.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        try:
            from mfud import inject

            inject.attach(self._name, module)
        except Exception as error:
            print("mfud: cannot watch", self._name, "and training goes on:", repr(error), file=sys.stderr)


def _run_hidden_sitecustomize() -> None:
    """Python runs only the first file of this name, so this one runs the next, which then takes its place."""
    from importlib.machinery import PathFinder

    here = os.path.realpath(os.path.dirname(__file__))
    folders = [os.path.realpath(folder) for folder in sys.path]
    rest = [entry for entry in sys.path[folders.index(here) :] if os.path.realpath(entry) != here]
    spec = PathFinder.find_spec("sitecustomize", rest)
    if spec is not None and spec.loader is not None:
        from importlib.util import module_from_spec

        sys.modules["sitecustomize"] = hidden = module_from_spec(spec)
        spec.loader.exec_module(hidden)


TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

if __name__ == "sitecustomize":
    if sys.version_info >= _LEAST_VERSION:
        sys.meta_path.insert(0, _Finder())
    _run_hidden_sitecustomize()
