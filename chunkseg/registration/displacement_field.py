"""Kernels on a displacement field of shape (3, Z, Y, X): components z, y and x, in units of its node spacing.

A cell is the box between eight adjacent nodes, identified by the flat index of its first node.
"""

import numpy as np

from chunkseg.jit import compile_kernel


def locate_cells(shape: tuple[int, ...], points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find the cell of each point. Points outside the field are clipped to it.

    Parameters
    ----------
    shape : tuple of int
        Number of nodes along z, y and x.
    points : (3, N) ndarray of float32
        Continuous node indices.

    Returns
    -------
    cells : (N,) ndarray of uint32
        Flat index of each cell.
    fractions : (3, N) ndarray of float32
        Position within the cell, from 0 to 1.
    """
    last_node = np.array(shape, np.float32)[:, None] - 1
    clipped_points = np.clip(points, 0, last_node)
    first_nodes = np.minimum(np.floor(clipped_points), np.maximum(last_node - 1, 0))
    z, y, x = first_nodes.astype(np.uint32)
    return (z * shape[1] + y) * shape[2] + x, clipped_points - first_nodes


@compile_kernel(fastmath={"contract"})
def displace_points(
    field: np.ndarray, cells: np.ndarray, fractions: np.ndarray, points: np.ndarray
) -> np.ndarray:
    """Return `points` (3, N) plus `field`, interpolated linearly at the output of `locate_cells`."""
    _, depth, height, width = field.shape
    dz, dy, dx = (
        np.uint64(height * width * (depth > 1)),
        np.uint64(width * (height > 1)),
        np.uint64(width > 1),
    )
    output = np.empty_like(points)
    for axis in range(3):
        flat = field[axis].reshape(-1)
        for i in range(len(cells)):
            cell = np.uint64(cells[i])
            weight_z, weight_y, weight_x = fractions[0, i], fractions[1, i], fractions[2, i]
            z0_y0 = flat[cell] + weight_x * (flat[cell + dx] - flat[cell])
            z0_y1 = flat[cell + dy] + weight_x * (flat[cell + dy + dx] - flat[cell + dy])
            z1_y0 = flat[cell + dz] + weight_x * (flat[cell + dz + dx] - flat[cell + dz])
            z1_y1 = flat[cell + dz + dy] + weight_x * (flat[cell + dz + dy + dx] - flat[cell + dz + dy])
            z0 = z0_y0 + weight_y * (z0_y1 - z0_y0)
            z1 = z1_y0 + weight_y * (z1_y1 - z1_y0)
            output[axis, i] = points[axis, i] + z0 + weight_z * (z1 - z0)
    return output


@compile_kernel(fastmath={"contract"})
def scatter_to_nodes(
    vectors: np.ndarray, cells: np.ndarray, fractions: np.ndarray, field: np.ndarray
) -> None:
    """Add `vectors` (3, N) to the nodes of their cells in `field`: the transpose of the interpolation."""
    _, depth, height, width = field.shape
    dz, dy, dx = (
        np.uint64(height * width * (depth > 1)),
        np.uint64(width * (height > 1)),
        np.uint64(width > 1),
    )
    flat, channel_stride = field.reshape(-1), np.uint64(depth * height * width)
    for i in range(len(cells)):
        cell = np.uint64(cells[i])
        weight_z, weight_y, weight_x = fractions[0, i], fractions[1, i], fractions[2, i]
        for axis in range(3):
            z1 = vectors[axis, i] * weight_z
            z0 = vectors[axis, i] - z1
            z0_y1, z1_y1 = z0 * weight_y, z1 * weight_y
            for node, value in (
                (cell, z0 - z0_y1),
                (cell + dy, z0_y1),
                (cell + dz, z1 - z1_y1),
                (cell + dz + dy, z1_y1),
            ):
                flat[node] += value - value * weight_x
                flat[node + dx] += value * weight_x
            cell += channel_stride


@compile_kernel(fastmath={"contract"})
def add_jacobian_penalty_gradient(field: np.ndarray, weight: float, gradient: np.ndarray) -> bool:
    """Add the gradient of `weight` × Σ (J − 1)² / J to `gradient`.

    Parameters
    ----------
    field : (3, Z, Y, X) ndarray of float32
        Displacements. J is their Jacobian determinant at the first node of each cell, by forward differences.
    weight : float
        Weight of the penalty.
    gradient : (3, Z, Y, X) ndarray of float32
        Updated in place.

    Returns
    -------
    bool
        False if a cell is folded (J ≤ 0). `gradient` is then meaningless.
    """
    _, depth, height, width = field.shape
    strides = (height * width * (depth > 1), width * (height > 1), int(width > 1))
    flat_field, flat_gradient = field.reshape(3, -1), gradient.reshape(3, -1)
    one, penalty_weight = np.float32(1), np.float32(weight)
    node_count = (max(height - 1, 1) - 1) * width + max(width - 1, 1)  # up to the last cell of a plane
    starts_cell = np.ones(node_count, np.float32)
    if width > 1:
        starts_cell[width - 1 :: width] = 0
    # Each entry of the 3 × 3 matrices is a row that spans a whole plane, so that the loops vectorise.
    jacobian, cofactors = np.empty((9, node_count), np.float32), np.empty((9, node_count), np.float32)
    folded_count = 0
    for start in range(0, max(depth - 1, 1) * height * width, height * width):
        for entry in range(9):
            component, axis = entry // 3, entry % 3
            at_node, at_next_node = (
                flat_field[component, start:],
                flat_field[component, start + strides[axis] :],
            )
            identity, jacobian_entry = np.float32(component == axis), jacobian[entry]
            for i in range(node_count):
                jacobian_entry[i] = (at_next_node[i] - at_node[i]) * starts_cell[i] + identity
        for entry in range(9):
            # Cyclic indices give the minor its sign.
            top, bottom = (entry // 3 + 1) % 3 * 3, (entry // 3 + 2) % 3 * 3
            left, right = (entry + 1) % 3, (entry + 2) % 3
            top_left, top_right = jacobian[top + left], jacobian[top + right]
            bottom_left, bottom_right = jacobian[bottom + left], jacobian[bottom + right]
            cofactor = cofactors[entry]
            for i in range(node_count):
                cofactor[i] = top_left[i] * bottom_right[i] - top_right[i] * bottom_left[i]
        penalty_derivative = jacobian[8]  # reuses a row that is no longer needed
        for i in range(node_count):
            determinant = (
                jacobian[0, i] * cofactors[0, i]
                + jacobian[1, i] * cofactors[1, i]
                + jacobian[2, i] * cofactors[2, i]
            )
            folded_count += determinant <= 0
            penalty_derivative[i] = penalty_weight * (one - one / (determinant * determinant))
        for entry in range(9):
            component, axis, cofactor = entry // 3, entry % 3, cofactors[entry]
            at_node = flat_gradient[component, start:]
            at_next_node = flat_gradient[component, start + strides[axis] :]
            for i in range(node_count):
                at_node[i] -= penalty_derivative[i] * cofactor[i]
            for i in range(node_count):
                at_next_node[i] += penalty_derivative[i] * cofactor[i]
    return folded_count == 0


@compile_kernel()
def compute_min_jacobian(field: np.ndarray) -> float:
    """Return the smallest Jacobian determinant of `field` at any corner of any cell."""
    _, depth, height, width = field.shape
    field_z, field_y, field_x = field[0], field[1], field[2]
    minimum = np.inf
    for z in range(depth):
        for y in range(height):
            for x in range(width):
                for corner in range(8):  # each bit selects the backward or forward difference along one axis
                    z0 = min(max(z - (corner & 1), 0), max(depth - 2, 0))
                    y0 = min(max(y - (corner >> 1 & 1), 0), max(height - 2, 0))
                    x0 = min(max(x - (corner >> 2), 0), max(width - 2, 0))
                    z1, y1, x1 = z0 + (depth > 1), y0 + (height > 1), x0 + (width > 1)
                    # Entries of the Jacobian: `zy` is the derivative of the new z with respect to y.
                    zz = field_z[z1, y, x] - field_z[z0, y, x] + 1
                    zy = field_z[z, y1, x] - field_z[z, y0, x]
                    zx = field_z[z, y, x1] - field_z[z, y, x0]
                    yz = field_y[z1, y, x] - field_y[z0, y, x]
                    yy = field_y[z, y1, x] - field_y[z, y0, x] + 1
                    yx = field_y[z, y, x1] - field_y[z, y, x0]
                    xz = field_x[z1, y, x] - field_x[z0, y, x]
                    xy = field_x[z, y1, x] - field_x[z, y0, x]
                    xx = field_x[z, y, x1] - field_x[z, y, x0] + 1
                    determinant = (
                        zz * (yy * xx - yx * xy) - zy * (yz * xx - yx * xz) + zx * (yz * xy - yy * xz)
                    )
                    minimum = min(minimum, determinant)
    return minimum
