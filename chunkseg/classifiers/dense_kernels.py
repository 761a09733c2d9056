"""CPU kernels for the classifiers that are matrix products: perceptrons, and linear and RBF SVMs.

The rounding of BLAS depends on the shape of the batch, and it writes each layer's output to memory. Here each
voxel is one lane of a SIMD vector. All lanes perform the same operations in the same order, and a *tile* (one
vector per feature or unit) stays in the CPU cache. A *panel* holds the biases and weights of `PANEL_WIDTH`
units.

This module uses private parts of Numba: `numba.core.cgutils`, `numba.core.codegen` and `numba.core.config`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, config
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, models, register_model

from chunkseg.jit import compile_kernel


def _get_target_features() -> str:
    """Return the CPU features that Numba compiles for, and that are part of its cache key."""
    configured_features = vars(config)["CPU_FEATURES"]  # NUMBA_CPU_FEATURES, or "" for a generic CPU
    return get_host_cpu_features() if configured_features is None else configured_features


# PANEL_WIDTH accumulators of LANE_COUNT voxels must fit in the registers: 24 of 32 with AVX-512 or NEON, and
# 12 of 16 with AVX2. LANE_COUNT affects the speed, never a result.
LANE_COUNT = 64 if "+avx512f" in _get_target_features() else 16
PANEL_WIDTH = 6
CACHE_LINE_BYTES = 64
LOG2_E = 1.4426950408889634
MIN_EXPONENT = -80.0  # subnormal numbers are slow
EXP2_COEFFICIENTS = (
    1.3264727e-3,
    9.6715127e-3,
    5.5507336e-2,
    2.4022242e-1,
    6.9314698e-1,
)  # minimax fit on ±0.5

# Numba does not keep an array of accumulators in registers, so it is given an LLVM vector type, on any CPU.
_FLOAT_VECTOR = ir.VectorType(ir.FloatType(), LANE_COUNT)
_INTEGER_VECTOR = ir.VectorType(ir.IntType(32), LANE_COUNT)


class _VectorType(types.Type):
    """The Numba type of `LANE_COUNT` float32 values."""


_intrinsic: Any = intrinsic  # callers omit the typing context, which its type hints do not allow
_vector_type = _VectorType("Vector")
register_model(_VectorType)(
    lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, _FLOAT_VECTOR)
)


def _emit_broadcast(context: Any, builder: Any, value_type: Any, value: Any) -> Any:
    """Return a vector unchanged, and a scalar repeated in every lane."""
    if value_type == _vector_type:
        return value
    scalar = context.cast(builder, value, value_type, types.float32)
    first_lane = builder.insert_element(_FLOAT_VECTOR(None), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first_lane, first_lane, _INTEGER_VECTOR(None))


def _emit_pointer(context: Any, builder: Any, array_type: Any, array: Any, row: Any, column: Any) -> Any:
    """Return a vector pointer to `array[row, column]`."""
    array_struct = context.make_array(array_type)(context, builder, array)
    pointer = cgutils.get_item_pointer(context, builder, array_type, array_struct, [row, column])
    return builder.bitcast(pointer, _FLOAT_VECTOR.as_pointer())


@_intrinsic
def _load_vector(typing_context: Any, array: Any, row: Any, column: Any) -> Any:
    def emit_load(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_emit_pointer(context, builder, array, *arguments), align=4)

    return _vector_type(array, types.intp, types.intp), emit_load


@_intrinsic
def _store_vector(typing_context: Any, array: Any, row: Any, column: Any, vector: Any) -> Any:
    def emit_store(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[3], _emit_pointer(context, builder, array, *arguments[:3]), align=4)

    return types.void(array, types.intp, types.intp, _vector_type), emit_store


def _define_vector_operation(emit_instructions: Callable[..., Any]) -> Any:
    """Create an intrinsic on vectors and scalars from a function that emits LLVM instructions on vectors."""

    def emit_operation(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        operands = zip(signature.args[0], cgutils.unpack_tuple(builder, arguments[0]), strict=True)
        return emit_instructions(
            builder, *(_emit_broadcast(context, builder, *operand) for operand in operands)
        )

    def resolve_types(typing_context: Any, *operands: Any) -> Any:
        return _vector_type(types.StarArgTuple.from_types(operands)), emit_operation

    return _intrinsic(resolve_types)


@_define_vector_operation
def _multiply_add(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    function_type = ir.FunctionType(_FLOAT_VECTOR, [_FLOAT_VECTOR] * 3)
    function = cgutils.get_or_insert_function(builder.module, function_type, f"llvm.fmuladd.v{LANE_COUNT}f32")
    return builder.call(function, [left, right, addend])


@_define_vector_operation
def _clip_below(builder: Any, values: Any, minimum: Any) -> Any:
    """Raise `values` to `minimum`. NaN is preserved."""
    return builder.select(builder.fcmp_ordered("<", values, minimum), minimum, values)


@_define_vector_operation
def _shift_into_exponent(builder: Any, values: Any) -> Any:
    """Shift the lowest bits of each float32 into its exponent field."""
    shifted = builder.shl(builder.bitcast(values, _INTEGER_VECTOR), _INTEGER_VECTOR(23))
    return builder.bitcast(shifted, _FLOAT_VECTOR)


_broadcast = _define_vector_operation(lambda builder, values: values)
_add = _define_vector_operation(lambda builder, left, right: builder.fadd(left, right))
_subtract = _define_vector_operation(lambda builder, left, right: builder.fsub(left, right))
_multiply = _define_vector_operation(lambda builder, left, right: builder.fmul(left, right))
_divide = _define_vector_operation(lambda builder, left, right: builder.fdiv(left, right))


@compile_kernel(forceinline=True)
def _exp2(exponent: Any) -> Any:
    """Return 2 ** exponent, with a relative error of 2e-7 from `MIN_EXPONENT` to 127."""
    exponent = _clip_below(exponent, MIN_EXPONENT)
    rounding_offset = (
        1.5 * 2**23 + 127
    )  # adding it leaves round(exponent) + 127, the IEEE bias, in the low bits
    biased_integer = _add(exponent, rounding_offset)
    fraction = _subtract(exponent, _subtract(biased_integer, rounding_offset))
    polynomial = _multiply_add(fraction, EXP2_COEFFICIENTS[0], EXP2_COEFFICIENTS[1])
    polynomial = _multiply_add(polynomial, fraction, EXP2_COEFFICIENTS[2])
    polynomial = _multiply_add(polynomial, fraction, EXP2_COEFFICIENTS[3])
    polynomial = _multiply_add(polynomial, fraction, EXP2_COEFFICIENTS[4])
    return _multiply(_multiply_add(polynomial, fraction, 1.0), _shift_into_exponent(biased_integer))


@compile_kernel(forceinline=True)
def _apply_panel(
    panels: np.ndarray, panel_row: int, tile: np.ndarray, input_row: int, input_count: int
) -> Any:
    """Return the weighted sums of the panel at `panel_row`, over `input_count` tile rows from `input_row`."""
    sum0, sum1 = _broadcast(panels[panel_row, 0]), _broadcast(panels[panel_row, 1])
    sum2, sum3 = _broadcast(panels[panel_row, 2]), _broadcast(panels[panel_row, 3])
    sum4, sum5 = _broadcast(panels[panel_row, 4]), _broadcast(panels[panel_row, 5])
    for index in range(input_count):
        inputs, weight_row = _load_vector(tile, input_row + index, 0), np.uintp(panel_row + 1 + index)
        sum0 = _multiply_add(panels[weight_row, 0], inputs, sum0)
        sum1 = _multiply_add(panels[weight_row, 1], inputs, sum1)
        sum2 = _multiply_add(panels[weight_row, 2], inputs, sum2)
        sum3 = _multiply_add(panels[weight_row, 3], inputs, sum3)
        sum4 = _multiply_add(panels[weight_row, 4], inputs, sum4)
        sum5 = _multiply_add(panels[weight_row, 5], inputs, sum5)
    return sum0, sum1, sum2, sum3, sum4, sum5


@compile_kernel(forceinline=True)
def _standardise_features(
    features: np.ndarray, start: int, mean: np.ndarray, scale: np.ndarray, tile: np.ndarray
) -> None:
    """Standardise the voxels from `start` into the first rows of `tile`.

    The mean is not folded into the biases, because a large one would lose precision.
    """
    remaining_count = features.shape[1] - start
    for row in range(len(features)):
        if remaining_count >= LANE_COUNT:
            values = _load_vector(features, row, start)
        else:
            _store_vector(tile, row, 0, _broadcast(mean[row]))
            for lane in range(remaining_count):
                tile[row, lane] = features[row, start + lane]
            values = _load_vector(tile, row, 0)
        _store_vector(tile, row, 0, _multiply(_subtract(values, mean[row]), scale[row]))


@compile_kernel()
def compute_network_logits(
    features: np.ndarray,
    mean: np.ndarray,
    scale: np.ndarray,
    panels: np.ndarray,
    unit_counts: np.ndarray,
    tile: np.ndarray,
    logits: np.ndarray,
) -> None:
    """Evaluate fully connected layers, with ReLU after each but the last.

    Parameters
    ----------
    features : (F, N) ndarray of float32
        One column per voxel.
    mean, scale : (F,) ndarray of float32
        Inputs are ``(features - mean) * scale``.
    panels : ndarray
        The layers, from `pack_layers`.
    unit_counts : ndarray of int
        Number of units of each layer.
    tile : ndarray
        Buffer from `allocate_tiles`. Layers alternate between its halves, each of which must hold the widest
        layer plus `PANEL_WIDTH` rows.
    logits : ndarray
        Receives the last layer. It comes from ``allocate_tiles(unit_counts[-1], N)``.
    """
    for start in range(0, features.shape[1], LANE_COUNT):
        _standardise_features(features, start, mean, scale, tile)
        panel_row, input_row, output_row, input_count = 0, 0, len(tile) // 2, len(features)
        for layer in range(len(unit_counts)):
            min_activation = np.float32(0 if layer < len(unit_counts) - 1 else -np.inf)
            for unit_row in range(output_row, output_row + unit_counts[layer], PANEL_WIDTH):
                sums = _apply_panel(panels, panel_row, tile, input_row, input_count)
                for unit in range(PANEL_WIDTH):
                    _store_vector(tile, unit_row + unit, 0, _clip_below(sums[unit], min_activation))
                panel_row += input_count + 1
            input_row, output_row, input_count = output_row, input_row, unit_counts[layer]
        for row in range(len(logits)):
            _store_vector(logits, row, start, _load_vector(tile, input_row + row, 0))


@compile_kernel()
def compute_rbf_logits(
    features: np.ndarray,
    mean: np.ndarray,
    scale: np.ndarray,
    panels: np.ndarray,
    coefficients: np.ndarray,
    intercept: float,
    tile: np.ndarray,
    logits: np.ndarray,
) -> None:
    """Evaluate the decision function of an RBF SVM.

    Parameters
    ----------
    features : (F, N) ndarray of float32
        One column per voxel.
    mean, scale : (F,) ndarray of float32
        The input x is ``(features - mean) * scale``.
    panels : ndarray
        From `pack_layers`: a layer that maps x and |x|² to the base-2 logarithm of each kernel value.
    coefficients : ndarray of float32
        Dual coefficients, padded with zeros to a multiple of `PANEL_WIDTH`.
    intercept : float
        Offset of the decision value.
    tile : ndarray
        Buffer from ``allocate_tiles(F + 1)``.
    logits : ndarray
        Receives the decision values in its second row. It comes from ``allocate_tiles(2, N)``.
    """
    feature_count = len(features)
    input_count = feature_count + 1
    for start in range(0, features.shape[1], LANE_COUNT):
        _standardise_features(features, start, mean, scale, tile)
        squared_norm = _broadcast(0.0)
        for row in range(feature_count):
            values = _load_vector(tile, row, 0)
            squared_norm = _multiply_add(values, values, squared_norm)
        _store_vector(tile, feature_count, 0, squared_norm)
        decision = _broadcast(intercept)
        for panel in range(len(coefficients) // PANEL_WIDTH):
            exponents = _apply_panel(panels, panel * (input_count + 1), tile, 0, input_count)
            panel_sum = _broadcast(0.0)
            for unit in range(PANEL_WIDTH):
                coefficient = coefficients[panel * PANEL_WIDTH + unit]
                panel_sum = _multiply_add(coefficient, _exp2(exponents[unit]), panel_sum)
            decision = _add(decision, panel_sum)
        _store_vector(logits, 1, start, decision)


@compile_kernel()
def _apply_softmax_in_place(logits: np.ndarray) -> None:
    for start in range(0, logits.shape[1], LANE_COUNT):
        maximum, total = _broadcast(-np.inf), _broadcast(0.0)
        for row in range(len(logits)):
            maximum = _clip_below(_load_vector(logits, row, start), maximum)
        for row in range(len(logits)):
            exponential = _exp2(_multiply(_subtract(_load_vector(logits, row, start), maximum), LOG2_E))
            _store_vector(logits, row, start, exponential)
            total = _add(total, exponential)
        for row in range(len(logits)):
            _store_vector(logits, row, start, _divide(_load_vector(logits, row, start), total))


def apply_softmax(logits: np.ndarray, voxel_count: int) -> np.ndarray:
    """Return the softmax of `voxel_count` columns of `logits` (from `allocate_tiles`), overwriting it."""
    _apply_softmax_in_place(logits)
    return np.ascontiguousarray(logits[:, :voxel_count])


def allocate_tiles(row_count: int, voxel_count: int = LANE_COUNT) -> np.ndarray:
    """Return cache-aligned float32 zeros, with `voxel_count` columns rounded up to whole vectors."""
    column_count = voxel_count + -voxel_count % LANE_COUNT
    size, item_bytes = row_count * column_count, np.dtype(np.float32).itemsize
    buffer = np.zeros(size + CACHE_LINE_BYTES // item_bytes, np.float32)
    start = -buffer.ctypes.data % CACHE_LINE_BYTES // item_bytes
    return buffer[start : start + size].reshape(row_count, column_count)


def pack_layers(layers: Sequence[np.ndarray]) -> np.ndarray:
    """Split `layers` into panels, and stack those vertically.

    Parameters
    ----------
    layers : sequence of (1 + input_count, unit_count) ndarray
        The biases of each layer in the first row, then its weights.

    Returns
    -------
    (row_count, PANEL_WIDTH) ndarray of float32
        The panels of all layers, in order. Each layer is padded with zero units to whole panels.
    """
    panel_list = []
    for layer in layers:
        padded = np.pad(layer, [(0, 0), (0, -layer.shape[1] % PANEL_WIDTH)])
        panel_list += np.hsplit(padded, padded.shape[1] // PANEL_WIDTH)
    panels = np.vstack(panel_list)
    panels[np.abs(panels) < 1e-20] = 0  # weight decay leaves subnormal numbers in dead units
    return np.ascontiguousarray(panels, np.float32)
