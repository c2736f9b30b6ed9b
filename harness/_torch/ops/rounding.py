"""The table of how each of torch's ops rounds. tests/unit/_torch holds it against `op_db`."""

import functools
import re
from enum import Enum, auto
from typing import Any

import torch

from harness._torch.ops.dispatching import Dispatched, facts_of
from harness._torch.ops.library import Op


class Rounding(Enum):
    MOVES = auto()  # Each element of its result is one that it was given, or a constant.
    SELECTS = auto()  # It looks at the values, and rounds nothing.
    COMPARES = auto()
    STEPS = auto()  # A quotient decides which step it is on.
    CASTS = auto()
    SUMS = auto()
    MULTIPLIES = auto()  # A product of matrices, which may cut its operands to TF32.
    NEAR_ONE = auto()  # It is computed as a difference from one, so its error stays near zero.
    ASSERTS = auto()
    ROUNDS = auto()  # Any other. To take an exact op for one of these only adds noise.


_NAMES = {
    Rounding.MOVES: """
        clone cat stack flip roll repeat repeat_interleave tril triu diag_embed block_diag rot90
        select_scatter slice_scatter diagonal_scatter as_strided_scatter masked_scatter scatter
        gather index _unsafe_index _unsafe_masked_index index_select index_put _index_put_impl
        _unsafe_index_put index_copy index_fill take put embedding masked_fill masked_select where
        constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d
        replication_pad2d replication_pad3d im2col pixel_shuffle pixel_unshuffle channel_shuffle
        upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d
        _upsample_nearest_exact2d _upsample_nearest_exact3d select_backward slice_backward
        diagonal_backward fill zero empty empty_like empty_strided empty_permuted new_empty
        new_empty_strided zeros zeros_like new_zeros ones ones_like new_ones full full_like new_full
        scalar_tensor _local_scalar_dense resize resize_as set
    """,
    Rounding.SELECTS: """
        sort topk kthvalue median nanmedian mode _unique _unique2 unique_dim unique_consecutive
        cummax cummin max min amax amin aminmax argmax argmin maximum minimum fmax fmin clamp
        clamp_min clamp_max relu hardtanh hardtanh_backward threshold threshold_backward
        max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d
        abs neg sign sgn round floor ceil trunc frac nan_to_num nextafter copysign isnan isinf
        isposinf isneginf isin signbit searchsorted bucketize nonzero nonzero_static count_nonzero
        any all equal logical_not logical_and logical_or logical_xor _linalg_check_errors
    """,
    Rounding.COMPARES: "eq ne lt le gt ge",
    Rounding.STEPS: "floor_divide remainder fmod",
    Rounding.CASTS: "_to_copy copy convert_element_type",
    Rounding.SUMS: """
        sum nansum mean var std var_mean std_mean norm linalg_vector_norm cumsum logsumexp
        logcumsumexp trace dist renorm _softmax _safe_softmax _log_softmax _softmax_backward_data
        _log_softmax_backward_data native_layer_norm native_layer_norm_backward native_group_norm
        native_group_norm_backward native_batch_norm native_batch_norm_backward
        _native_batch_norm_legit _native_batch_norm_legit_functional _batch_norm_with_update
        _native_batch_norm_legit_no_training _batch_norm_no_update batch_norm_backward
        cudnn_batch_norm cudnn_batch_norm_backward _fused_rms_norm _fused_rms_norm_backward
        _weight_norm_interface _weight_norm_interface_backward mse_loss smooth_l1_loss huber_loss
        soft_margin_loss multi_margin_loss multilabel_margin_loss_forward nll_loss_forward
        nll_loss2d_forward binary_cross_entropy binary_cross_entropy_with_logits _ctc_loss
        _ctc_loss_backward dot vdot mv addmv
    """,
    Rounding.MULTIPLIES: """
        mm bmm addmm baddbmm addbmm _addmm_activation _scaled_mm _grouped_mm _scaled_grouped_mm
        _trilinear convolution _convolution convolution_backward conv_tbc mkldnn_rnn_layer
        mkldnn_rnn_layer_backward _cudnn_rnn _cudnn_rnn_backward _native_multi_head_attention
        _transformer_encoder_layer_fwd _scaled_dot_product_flash_attention_for_cpu
        _scaled_dot_product_flash_attention_for_cpu_backward _scaled_dot_product_flash_attention
        _scaled_dot_product_flash_attention_backward _scaled_dot_product_efficient_attention
        _scaled_dot_product_efficient_attention_backward _scaled_dot_product_cudnn_attention
        _scaled_dot_product_cudnn_attention_backward flex_attention flex_attention_backward
    """,
    Rounding.NEAR_ONE: "tanh sinh erf erfc expm1 lgamma digamma asinh atanh acosh",
    Rounding.ASSERTS: "_assert_async _assert_scalar _assert_tensor_metadata",
}
BY_NAME = {name: kind for kind, names in _NAMES.items() for name in names.split()}
# An argument that, if it is given, makes the op one of another kind.
_SWITCHES = {
    "div": ("rounding_mode", Rounding.STEPS),
    "round": ("decimals", Rounding.ROUNDS),
    "scatter": ("reduce", Rounding.ROUNDS),
    **dict.fromkeys(
        ["index_put", "_index_put_impl", "_unsafe_index_put", "put"],
        ("accumulate", Rounding.ROUNDS),
    ),
}
_BY_TAG = {"view_copy": Rounding.MOVES, "reduction": Rounding.SUMS}
_OF_COMPLEX = ("abs", "sgn")  # These compute a length.


def plain_name(call: Dispatched) -> str:
    """Returns the op's name, the same for its form in place and that for lists."""
    return call.facts.name.removeprefix("_foreach_").removesuffix("_")


def rounding_of(call: Dispatched) -> Rounding:
    if call.facts.is_kernel:
        return Rounding.ROUNDS
    name = plain_name(call)
    if name in _SWITCHES and call.named.get(_SWITCHES[name][0]):
        return _SWITCHES[name][1]
    if name in _OF_COMPLEX and any(each.is_complex() for each in call.tensors):
        return Rounding.ROUNDS
    return BY_NAME.get(name) or _by_tags(call.op)


@functools.cache
def _by_tags(op: Any) -> Rounding:
    if not isinstance(op, Op):
        return Rounding.ROUNDS
    if facts_of(op).is_view:
        return Rounding.MOVES
    return next((_BY_TAG[x.name] for x in op.tags if x.name in _BY_TAG), Rounding.ROUNDS)


@functools.cache
def is_pointwise(op: Any) -> bool:
    return isinstance(op, Op) and torch.Tag.pointwise in op.tags


def takes_running_mean(call: Dispatched) -> bool:
    """Returns whether a kernel for it divides at each term, and so rounds whole numbers too."""
    is_sum = rounding_of(call) is Rounding.SUMS
    return is_sum and bool(re.match(r"var|std|.*(layer|group|batch)_norm", plain_name(call)))
