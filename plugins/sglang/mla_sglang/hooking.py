"""Wraps SGLang's functions. Only a process that builds one of the plugin's backends does so."""

from collections.abc import Callable

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from mla_sglang import NAME, SGLANG_VERSION


def apply(hooks: dict[str, Callable], below: str = "sglang.srt") -> None:
    """Each key is a path `below` a module. Its hook takes the original, and then that one's arguments."""
    for target, hook in hooks.items():
        try:  # `apply_hooks` would only log a failure, and skip a target that another plugin has hooked.
            HookRegistry._apply_target(f"{below}.{target}", [(HookType.AROUND, hook, None)])
        except (ImportError, AttributeError) as error:
            advice = f"install an unmodified sglang=={SGLANG_VERSION}"
            raise RuntimeError(f"{NAME} could not hook {target}: {advice}") from error
