"""Routing: one layer of capsules in, the next out. A new algorithm is an entry in ROUTERS, or a plug-in."""

import inspect
from collections.abc import Callable, Sequence

from capsie_hub.errors import CapsIEError
from capsie_hub.layers.routing.attention import (
    InvertedAttentionRouting,
    ProtoCapsRouting,
    SlotAttentionRouting,
    StarCapsRouting,
)
from capsie_hub.layers.routing.base import Router, routing_penalty
from capsie_hub.layers.routing.dynamic import DynamicRouting
from capsie_hub.layers.routing.gaussian import EMRouting, UncertaintyRouting, VariationalBayesRouting
from capsie_hub.layers.routing.self_routing import SelfRouting
from capsie_hub.plugins import Registry

MAX_SETTING = 1024  # a config may come from a stranger

BUILT_IN: dict[str, Callable[..., Router]] = {
    "self": SelfRouting,
    "dynamic": DynamicRouting,
    "em": EMRouting,
    "variational-bayes": VariationalBayesRouting,
    "uncertainty": UncertaintyRouting,
    "protocaps": ProtoCapsRouting,
    "star-caps": StarCapsRouting,
    "inverted-attention": InvertedAttentionRouting,
    "slot-attention": SlotAttentionRouting,
}
ROUTERS = Registry("router", callable, BUILT_IN)

__all__ = ["ROUTERS", "Router", "SelfRouting", "create_router", "routing_penalty"]


def create_router(name: str, inputs: int, outputs: int, pose_values: int, settings: Sequence[str] = ()) -> Router:
    """`settings` are NAME=VALUE, for the router's keyword-only arguments whose defaults are numbers."""
    kinds = {
        parameter.name: type(parameter.default)
        for parameter in inspect.signature(ROUTERS[name]).parameters.values()
        if parameter.kind is parameter.KEYWORD_ONLY and type(parameter.default) in (int, float)
    }
    arguments = {}
    for setting in settings:
        key, _, text = setting.partition("=")
        try:
            is_valid = key not in arguments and abs(value := kinds[key](text)) <= MAX_SETTING
        except (KeyError, ValueError):
            is_valid = False
        if not is_valid:
            offered = ", ".join(f"{key}={kind.__name__.upper()}" for key, kind in kinds.items())
            takes = f"{offered}, each once and at most {MAX_SETTING}" if kinds else "no settings"
            raise CapsIEError(f"routing_settings has {setting!r}, but the router {name!r} takes {takes}.")
        arguments[key] = value
    return ROUTERS[name](inputs, outputs, pose_values, **arguments)
