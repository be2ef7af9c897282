"""Decoding methods, one file each."""

from ict.methods.contrast import ContrastConfig
from ict.methods.opera import OperaConfig


class MethodConfigs(ContrastConfig, OperaConfig):
    """The options of every built-in method. A new method is one more base of this class."""
