"""Kernel selection: replaces a rule's hook with a faster one that gives the same values."""

from deepshap.deep.optimise import winograd
from deepshap.deep.optimise.convolutions import (
    PackedConvolution,
    PackedDense,
    SinglePixelConvolution,
)
from deepshap.deep.optimise.fusion import FusedFormula
from deepshap.deep.rules.convolution import Convolution
from deepshap.deep.rules.dense import Dense
from deepshap.deep.rules.hook import Formula, Hook


def select_kernel(hook: Hook, is_part: bool = False) -> Hook:
    """Return the fastest equivalent of `hook`.

    Inside another rule (`is_part`), multipliers may differ too widely in magnitude for Winograd.
    """
    call, hook.parts = hook.call, [select_kernel(part, is_part=True) for part in hook.parts]
    match hook:
        case Formula():
            return FusedFormula(hook)
        case Dense():
            return PackedDense(call)
        case Convolution() if call["weight"].ndim == 4 and not call["transposed"]:
            if SinglePixelConvolution.is_applicable(call):
                return SinglePixelConvolution(call)
            uses_winograd = not is_part and winograd.is_profitable(call)
            return (winograd.WinogradConvolution if uses_winograd else PackedConvolution)(call)
    return hook
