"""Decoding methods, one file each."""

from ict.methods.contrast import ContrastConfig
from ict.methods.deco import DecoConfig
from ict.methods.opera import OperaConfig
from ict.methods.pai import PaiConfig
from ict.methods.vti import VtiConfig


class MethodConfigs(VtiConfig, DecoConfig, PaiConfig, OperaConfig, ContrastConfig):
    """The options of every built-in method. A new method is one more base of this class."""
