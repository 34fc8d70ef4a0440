"""Every private name of PyTorch that mfud uses. They are known in PyTorch 2.3 to `NEWEST_KNOWN`.

Importing this module does not import PyTorch.
"""

from __future__ import annotations

import functools
import importlib
import operator
import pkgutil
import sys
import traceback
from types import FunctionType
from typing import Any, Callable

from mfud._guard import guarded, warn_of, warn_once

NEWEST_KNOWN = (2, 16)
# The hooks are only put in if all of these are there.
_FOR_HOOKS = {
    "call_slot": "torch.nn:Module._compiled_call_impl",
    "plain_call": "torch.nn:Module._call_impl",
    "LoaderIterator": "torch.utils.data.dataloader:_BaseDataLoaderIter",
    "backward_pass_id": "torch._C:_current_graph_task_id",
    "has_forward_gradients": "torch._C:_is_fwd_grad_enabled",
    "is_jit_tracing": "torch._C:_get_tracing_state",
    "count_dispatch_modes": "torch._C:_len_torch_dispatch_stack",
    "get_dispatch_mode": "torch._C:_get_dispatch_mode",
    "PROXY_MODE": "torch._C:_TorchDispatchModeKey.PROXY",
    "FAKE_MODE": "torch._C:_TorchDispatchModeKey.FAKE",
    "without_dispatch_modes": "torch.utils._python_dispatch:_disable_current_modes",
    "set_frame_compiler": "torch._C._dynamo.eval_frame:set_eval_frame",
}
# Without one of these, the part of the step or the pause that it shows is not seen.
_FOR_TIMING = {
    "run_backward": "torch.autograd:_engine_run_backward",
    "recomputation": "torch.utils.checkpoint:_recomputation_hook.__init__",
    "after_update": "torch.optim:Optimizer._optimizer_step_code",
    "open_saved_file": "torch.serialization:_open_zipfile_writer",
}
# `measure` and `mfud.bench` raise where they miss one of these.
_FOR_TOOLS = {
    "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "tree_leaves": "torch.utils._pytree:tree_leaves",
    "tree_map_only": "torch.utils._pytree:tree_map_only",
    "CompiledModule": "torch._dynamo.eval_frame:OptimizedModule",
    "autograd_node": "torch._C:_current_autograd_node",
    "scaled_mm": "torch:_scaled_mm",
}
# Without one of these, nothing is recorded.
_FOR_RECORDING = {
    "add_observer": "torch._C._profiler:_add_execution_trace_observer",
    "enable_observer": "torch._C._profiler:_enable_execution_trace_observer",
    "disable_observer": "torch._C._profiler:_disable_execution_trace_observer",
    "remove_observer": "torch._C._profiler:_remove_execution_trace_observer",
    "enter_marker": "torch._C._autograd:_record_function_with_args_enter",
    "exit_marker": "torch._C._autograd:_record_function_with_args_exit",
    "is_profiling": "torch._C._autograd:_profiler_enabled",
    "compiler_callbacks": "torch._dynamo.callback:callback_handler",
}
# Without one of these, `mfud profile` is refused.
_FOR_TRACING = {
    "is_profiling": _FOR_RECORDING["is_profiling"],
    "prepare_profiler": "torch.autograd.profiler:profile._prepare_trace",
    "set_operator_callbacks": "torch._C._autograd:_enable_record_function",
    "is_compiling": "torch.compiler:is_compiling",
}
CALL_SLOT = "_compiled_call_impl"
"""The attribute through which `Module.compile` diverts a module's calls."""
COMPILED_CHILD, FSDP_CHILD = "_orig_mod", "_fsdp_wrapped_module"
writes_to_input = operator.attrgetter("_schema.is_mutable")
declared_arguments = operator.attrgetter("_schema.arguments")


@functools.cache
def get(name: str) -> Any:
    return pkgutil.resolve_name({**_FOR_HOOKS, **_FOR_TOOLS, **_FOR_RECORDING, **_FOR_TRACING}[name])


@functools.cache
def can_be_hooked() -> bool:
    """Ask before anything is changed, since a hook that missed a name would raise into the script. Warns if not."""
    if not hasattr(getattr(sys.modules.get("torch"), "compiler", None), "is_compiling"):
        warn_once("training goes on untracked: it takes PyTorch 2.3 or newer, or a mfud.Tracker in the script")
        return False
    if path := _first_missing(_FOR_HOOKS):
        warn_once(f"training goes on untracked: this PyTorch has no {path}. Upgrade mfud, or use a mfud.Tracker.")
    return not path


def is_ready_for_tracker_hooks() -> bool:
    """Making an optimizer loads the compiler. Before that, a process is not training with PyTorch."""
    has_compiler = "torch._dynamo.eval_frame" in sys.modules
    return has_compiler and hasattr(sys.modules["torch"].compiler, "is_compiling") and not _first_missing(_FOR_HOOKS)


def missing_for_recording() -> str | None:
    return _first_missing(_FOR_RECORDING)


def missing_for_tracing() -> str | None:
    return _first_missing(_FOR_TRACING)


def profiler_starts() -> list[tuple[type, str]]:
    """The methods through which a script starts a profiler. `torch.profiler` goes through the first."""
    own = sys.modules["torch"].autograd.profiler
    return [(own.profile, "_prepare_trace"), (own.emit_nvtx, "__enter__"), (own.emit_itt, "__enter__")]


def _first_missing(paths: dict[str, str]) -> str | None:
    for name, path in paths.items():
        try:
            get(name)
        except (ImportError, AttributeError):
            return path
    return None


def place_of(name: str) -> tuple[Any, str] | None:
    """The module or class that holds one of `_FOR_TIMING`, and its name there."""
    owner, _, attribute = _FOR_TIMING[name].replace(":", ".").rpartition(".")
    try:
        holder = pkgutil.resolve_name(owner)
        return (holder, attribute) if hasattr(holder, attribute) else None
    except (ImportError, AttributeError):
        return None


def compile_seconds() -> list[float]:
    """Of each compilation that torch.compile has made."""
    times = getattr(sys.modules.get("torch._dynamo.utils"), "compilation_time_metrics", {})
    return times.get("_compile.compile_inner") or times.get("_compile.<locals>.compile_inner") or []


def asks_if_compiling() -> Callable[[], bool]:
    """A quicker `is_compiling`, for hooks. It does not tell of tracers that really run the code, such as export's."""
    return sys.modules["torch"].compiler.is_dynamo_compiling  # type: ignore[no-any-return]


def is_compiling() -> bool:
    """Whether torch.compile is tracing the caller. Any state touched then would recompile the graph, or break it."""
    ask = getattr(sys.modules.get("torch.compiler"), "is_compiling", None)  # since PyTorch 2.3
    return ask is not None and ask()


def will_have_gradients() -> bool:
    """Whether a backward pass can go through a call made now. A reentrant checkpoint makes it without gradients."""
    torch = sys.modules["torch"]
    if torch.is_grad_enabled():
        return True
    # Unlike `no_grad`, an autograd function also turns off forward gradients.
    if get("has_forward_gradients")() or torch.is_inference_mode_enabled():
        return False
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_varnames[:1] == ("ctx",))
    context = next((frame.f_locals.get("ctx") for frame in frames if frame.f_code.co_name == "forward"), None)
    return "checkpoint" in type(context).__name__.lower() and bool(getattr(context, "next_functions", ()))


@guarded
def keep_eager(*functions: Callable[..., Any]) -> None:
    """Beside a graph break, torch.compile tries to compile every function that is called. It will leave these alone.

    PyTorch does the same for its own `Module.__call__`. What they call is still compiled.
    """
    if compiler := sys.modules.get("torch._dynamo.eval_frame"):
        for function in functions:
            compiler.skip_code(function.__code__)


def keep_all_eager(*owners: Any) -> None:
    """As `keep_eager`, for every function of these classes and modules."""
    keep_eager(*(each for owner in owners for each in vars(owner).values() if isinstance(each, FunctionType)))


def for_call_slot(around: Callable[..., Any], is_busy: list[bool]) -> Callable[..., Any]:
    """A value for `CALL_SLOT` that sends each eager call to `around(call, module, args, kwargs)`.

    While `is_busy` holds anything, calls are passed straight on.
    """
    is_compiling = asks_if_compiling()

    def divert(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or is_busy:
            return module._call_impl(*args, **kwargs)
        return around(module._call_impl, module, args, kwargs)

    keep_eager(divert, around)
    return divert


def hook_safe(procedure: Callable[..., None]) -> Callable[..., None]:
    """`procedure`, made safe to call from an eager hook: it raises nothing, and nothing of it is compiled or traced."""
    importlib.import_module("torch._dynamo")  # for `keep_eager`
    set_frame_compiler, count_dispatch_modes = get("set_frame_compiler"), get("count_dispatch_modes")

    def safe(*args: Any) -> None:
        compiler = set_frame_compiler(None)  # what `torch.compiler.disable` does, at a tenth of its cost
        try:
            if not count_dispatch_modes():
                procedure(*args)
            # A call under a tracer, or on fake tensors, is no training, and is passed over.
            elif all(get("get_dispatch_mode")(get(key)) is None for key in ("PROXY_MODE", "FAKE_MODE")):
                # Selective checkpointing would record the copy of a mask, and miss it when it recomputes.
                with get("without_dispatch_modes")():
                    procedure(*args)
        except Exception as error:
            warn_of(procedure.__name__.strip("_"), error)
        finally:
            set_frame_compiler(compiler)

    keep_eager(safe)
    return safe


def fsdp2_state(module: Any) -> Any:
    return module._get_fsdp_state() if hasattr(type(module), "_get_fsdp_state") else None


def fsdp_dtype(module: Any) -> Any:
    """The type to which either version of FSDP casts this module's parameters, or None."""
    policy = getattr(fsdp2_state(module), "_mp_policy", None) or vars(module).get("mixed_precision")
    return getattr(policy, "param_dtype", None)


def is_shard(parameter: Any) -> bool:
    return hasattr(parameter, "device_mesh") or is_flattened(parameter)


def is_flattened(parameter: Any) -> bool:
    return hasattr(parameter, "_fsdp_flattened")


def is_compiled(module: Any) -> bool:
    """Whether calls of this module go through torch.compile, by a wrapper or in place."""
    return vars(module).get(CALL_SLOT) is not None or COMPILED_CHILD in vars(module).get("_modules", ())
