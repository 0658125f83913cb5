"""Every use of a name that another library keeps private."""

import copy
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import chainer
import numpy

# Half the cost of Variable(), for arrays that we made.
new_variable = chainer.Variable._init_unchecked
as_initializer = chainer.initializers._get_initializer
_thread_config, _global_config = chainer.config._local, chainer.global_config


def call_modes() -> tuple[bool, bool]:
    """Whether a graph is being built, and whether anything wants to see each node applied.

    That is a function hook, debug mode or ``static_graph``. Through ``chainer.config``, these
    lookups would be an eighth of a small call.
    """
    own, default = _thread_config.__dict__.get, _global_config
    watched = (
        own("debug", default.debug)
        or own("schedule_func", default.schedule_func) is not None
        or chainer.get_function_hooks()
    )
    return own("enable_backprop", default.enable_backprop), bool(watched)


def is_hooked(link: chainer.Link) -> bool:
    return bool(link._local_link_hooks or chainer._get_link_hooks())


def record(node: chainer.FunctionNode, inputs: Sequence[Any], y: chainer.Variable) -> None:
    """Put ``node`` in the graph as ``apply`` would, retaining its first two inputs.

    This leaves out the checks and device changes that make ``apply`` half of a small call.
    """
    variables = [
        v if isinstance(v, chainer.Variable) else new_variable(v, requires_grad=False)
        for v in inputs
    ]
    node.inputs = sources = tuple([v._node for v in variables])
    node.outputs, node._output_count = (weakref.ref(y._node),), 1
    node._input_layouts, node._output_layouts = (None,) * len(sources), (None,)
    node._input_indexes_to_retain, node.rank = (0, 1), max([source._rank for source in sources])
    sources[0]._data, sources[1]._data = variables[0]._data[0], variables[1]._data[0]
    y._node._creator_node, y._node._rank = node, node.rank + 1


def retain_nothing(node: chainer.FunctionNode) -> None:
    """After its ``forward``: the node joins the graph, but keeps no array for a backward pass."""
    node._input_indexes_to_retain = node._output_indexes_to_retain = None


def parameter_names(link: chainer.Link) -> set[str]:
    return link._params


def persistent_names(link: chainer.Link) -> set[str]:
    return link._persistent


def copy_settings(source: chainer.Parameter, target: chainer.Parameter) -> None:
    """Give ``target`` the update rule of ``source``, without its history, and freeze it alike."""
    target._requires_grad = target.node._requires_grad = source.requires_grad
    rule = copy.copy(source.update_rule)
    if rule is not None:
        rule.t, rule._state, rule._fp32_param = 0, None, None
    target.update_rule = copy.deepcopy(rule)


def copy_parameter(param: chainer.Parameter, memo: dict[int, object]) -> chainer.Parameter:
    """A deep copy, without the gradient or the optimizer's history."""
    if isinstance(param.initializer, chainer.Initializer):
        memo[id(param.initializer)] = param.initializer  # it may hold a large constant
    memo.update({id(param._grad): None, id(param.update_rule): None})
    twin = copy.deepcopy(param, memo)
    copy_settings(param, twin)
    return twin


def wrap_rnn(link: chainer.Link, wrapper: Callable[..., Any]) -> None:
    """An n-step RNN then calls ``wrapper(run, states, sequences)`` instead of ``run``."""
    link._call = functools.partial(wrapper, link._call)


def bit_generator(state: numpy.random.RandomState) -> Any:
    return state._bit_generator
