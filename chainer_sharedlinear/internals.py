"""Every use of a name that Chainer keeps private."""

from __future__ import annotations

import copy

import chainer

# Half the cost of Variable(), for arrays that we made.
new_variable = chainer.Variable._init_unchecked
as_initializer = chainer.initializers._get_initializer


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
