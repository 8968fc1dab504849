"""Full float32 arithmetic. A GPU's convolutions default to TF32, too coarse for additivity."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch

# The functions behind `fp32_precision`. In some versions of torch, importing the module
# `torch.backends.cudnn.rnn`, as an LSTM on a GPU does, can hide the setting of that name.
_get_precision = torch._C._get_fp32_precision_getter
_set_precision = torch._C._set_fp32_precision_setter
_read_legacy_flag = torch._C._get_cudnn_allow_tf32
_LEGACY_FLAG_DESCRIPTOR = vars(type(torch.backends.cudnn))["allow_tf32"]

_PARENT_SETTINGS = ("generic", "all"), ("cuda", "all")  # an operator inherits from these
_MATMUL_SETTINGS = ("cuda", "matmul"), ("mkldnn", "matmul")
_OTHER_SETTINGS = ("cuda", "conv"), ("cuda", "rnn"), ("mkldnn", "conv"), ("mkldnn", "rnn")


@contextmanager
def use_full_precision() -> Iterator[None]:
    """Disable TF32 and bfloat16 arithmetic on float32 tensors, for the whole process.

    Reading `fp32_precision` gives the inherited value, and cuDNN's initial value cannot be
    assigned. So the parents are set first, and an operator only if it does not follow them.
    """
    with ExitStack() as stack:

        def override_precision(setting: tuple[str, str], precision: str) -> None:
            stack.callback(_set_precision, *setting, _get_precision(*setting))
            _set_precision(*setting, precision)

        if _is_legacy_flag_set():
            stack.callback(_restore_legacy_flag)
        # `cudnn.allow_tf32` raises while it disagrees with `fp32_precision`, and assigning it would
        # end cuDNN's inheritance permanently. So its getter is replaced, in both of its locations.
        for owner, name in (torch._C, "_get_cudnn_allow_tf32"), (_LEGACY_FLAG_DESCRIPTOR, "getter"):
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, lambda: _get_precision("cuda", "conv") == "tf32")
        for setting in _PARENT_SETTINGS:
            override_precision(setting, "none")
        with suppress(RuntimeError):  # the user has set only `fp32_precision`
            if (matmul_precision := torch.get_float32_matmul_precision()) != "highest":
                for setting in _MATMUL_SETTINGS:
                    override_precision(setting, _get_precision(*setting))
                stack.callback(torch.set_float32_matmul_precision, matmul_precision)
                torch.set_float32_matmul_precision("highest")
        _set_precision("generic", "all", "ieee")
        for setting in (*_MATMUL_SETTINGS, *_OTHER_SETTINGS):
            if _get_precision(*setting) != "ieee":
                override_precision(setting, "ieee")
        yield


def _is_legacy_flag_set() -> bool:
    with suppress(RuntimeError):
        return _read_legacy_flag()
    return False


def _restore_legacy_flag() -> None:
    """Undo a model's `cudnn.flags` block, which ends by assigning the False that it has read."""
    if not _is_legacy_flag_set():
        torch._C._set_cudnn_allow_tf32(True)
