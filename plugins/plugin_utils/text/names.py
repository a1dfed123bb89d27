"""The functions of `module_utils.common.names`."""

from ...module_utils.common.names import counted, listed, natural_key

__all__ = ["counted", "listed", "natural_key"]
