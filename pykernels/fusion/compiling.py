"""A fused model under torch.compile.

Dynamo traces the stock model, with its usual guards. The graph that it makes is then run inside a
scope, so the compiler behind it sees our ops in place of the patterns.
"""

import operator
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar
from unittest import mock

import torch
from torch import fx
from torch._C._dynamo import eval_frame
from torch._guards import detect_fake_mode
from torch.utils._pytree import tree_map_only

from .graph import Pending
from .scope import Scope, paused

F = TypeVar("F", bound=Callable[..., Any])

# None unless torch.compile would take the next Python frame, as it would that of a wrapper here.
frame_callback = eval_frame.get_eval_frame_callback


def begin_no_graph_in(function: F) -> F:
    """Or all its callers would share one limit on recompilations."""
    actions = eval_frame._FrameAction
    strategy = eval_frame._FrameExecStrategy(actions.SKIP, actions.DEFAULT)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def fuse_this_graph() -> None:
    """Dynamo calls this as it traces, and records nothing for it."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    output = InstructionTranslator.current_tx().output
    if not output.export and _run_in_scope not in output.register_finalizer_fns:
        output.add_graph_finalizer(_run_in_scope)


def _run_in_scope(module: fx.GraphModule) -> None:
    """Leaves one call in the graph, which runs a copy of what was there."""
    graph, copy = module.graph, fx.Graph()
    copy.output(copy.graph_copy(graph, {}))
    body = fx.GraphModule(module, copy)

    def fused(*inputs: Any) -> Any:
        # Torch 2.11 does not set the flag while it traces this, and 2.16 does not have it.
        is_unset = detect_fake_mode(inputs) is not None and not torch.compiler.is_compiling()
        flag = mock.patch.object(torch.compiler, "_is_compiling_flag", True)
        with flag if is_unset else nullcontext():
            return _results(_TracedScope(None).call(_Interpreter(body).run, *inputs))

    output = graph.output_node()
    inputs = graph.find_nodes(op="placeholder")
    replaced = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
    with graph.inserting_before(output):
        call = graph.call_function(fused, tuple(inputs))
        results = []
        for index, result in enumerate(output.args[0]):  # type: ignore[arg-type]
            results.append(graph.call_function(operator.getitem, (call, index)))
            results[-1].meta.update(getattr(result, "meta", {}))
    output.args = (tuple(results),)
    for node in reversed(replaced):
        graph.erase_node(node)
    module.recompile()


def _results(values: Any) -> Any:
    return tree_map_only(Pending, lambda x: x if x.result is None else x.result, values)


class _Interpreter(fx.Interpreter):
    """Keeps stand-ins from the graph's forms of what escapes.py watches."""

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        is_transform = "functorch" in (getattr(target, "__module__", None) or "")
        if not (is_transform or isinstance(target, torch._ops.HigherOrderOperator)):
            return target(*args, **kwargs)
        with paused():
            return target(*_results(args), **_results(kwargs))


class _TracedScope(Scope):
    """A stand-in cannot become a compiler's tensor, so each call gets the result in its place."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return super().__torch_function__(func, types, *_results((args, kwargs)))

    def pass_on(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return super().pass_on(func, *_results((args, kwargs)))
