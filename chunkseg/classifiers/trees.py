"""Gradient-boosted trees, evaluated without data-dependent branches.

Traversing a tree for one voxel mispredicts a branch at most levels. For trees of a few dozen leaves it is
faster to apply each split in turn to a whole tile of voxels, and to advance those at its node with SIMD
instructions.
"""

from typing import Any, Self

import numpy as np

from chunkseg.classifiers import dense_kernels
from chunkseg.classifiers.base import Arrays, validate_features
from chunkseg.jit import compile_kernel

TILE_VOXELS = 256

# A stored format. `left` and `right` are relative to the tree's root, and `left` is 0 in a leaf. A voxel goes
# left if its feature is at most the threshold.
NODE_DTYPE = np.dtype(
    [
        ("feature", "<u4"),
        ("threshold", "<f4"),
        ("left", "<u4"),
        ("right", "<u4"),
        ("nan_goes_left", "?"),
        ("value", "<f8"),
    ]
)


class BoostedTrees:
    """A softmax over sums of regression trees. The parameter names are the names of the stored arrays.

    Parameters
    ----------
    nodes : ndarray of NODE_DTYPE
        The nodes of all trees, concatenated. Within a tree, parents precede their children.
    sizes : (T,) ndarray of int
        Number of nodes of each tree.
    classes : (T,) ndarray of int
        The class to whose logit each tree adds.
    baseline : (n_classes,) ndarray
        Initial logits.
    n_features : int
        Number of input features.

    Raises
    ------
    ValueError
        If the arrays are inconsistent.
    """

    def __init__(
        self, nodes: np.ndarray, sizes: np.ndarray, classes: np.ndarray, baseline: np.ndarray, n_features: int
    ) -> None:
        self.nodes, self.baseline = np.ascontiguousarray(nodes, NODE_DTYPE), baseline.astype(np.float64)
        self.sizes, self.classes = sizes.astype(np.intp), classes.astype(np.intp)
        self.n_features, self.n_classes = int(n_features), len(baseline)
        self._check_arrays()

    def _check_arrays(self) -> None:
        """Check every index that the kernel follows, because it does not check bounds."""
        nodes, sizes = self.nodes, self.sizes
        if sizes.shape != self.classes.shape or sizes.min() <= 0:
            raise ValueError(
                f"sizes {sizes.shape} must be positive, and match classes {self.classes.shape} in shape"
            )
        tree_sizes = np.repeat(sizes, sizes)
        if nodes.shape != tree_sizes.shape:
            raise ValueError(f"nodes has shape {nodes.shape}; expected {tree_sizes.shape} from sizes")
        if (np.maximum(nodes["left"], nodes["right"]) >= tree_sizes).any():
            raise ValueError("nodes contains a child index outside its tree")
        indices_in_tree = np.arange(len(nodes)) - np.repeat(sizes.cumsum() - sizes, sizes)
        is_split = nodes["left"] != 0
        if (is_split & (np.minimum(nodes["left"], nodes["right"]) <= indices_in_tree)).any():
            raise ValueError("nodes contains a child that comes before its parent")
        if (max_feature := nodes["feature"].max()) >= self.n_features:
            raise ValueError(f"nodes uses feature {max_feature}, but n_features is {self.n_features}")
        if not np.isin(self.classes, range(self.n_classes)).all():
            raise ValueError(f"classes must be from 0 to {self.n_classes - 1}")

    def predict_probabilities(self, features: np.ndarray) -> np.ndarray:
        features = validate_features(features, self.n_features)
        voxel_count = features.shape[1]
        tile = dense_kernels.allocate_tiles(self.n_features, TILE_VOXELS)
        current_nodes = dense_kernels.allocate_tiles(1, TILE_VOXELS)[0].view(np.uint32)
        sums = np.empty((self.n_classes, TILE_VOXELS))
        logits = dense_kernels.allocate_tiles(self.n_classes, voxel_count)
        _compute_logits(
            features, self.nodes, self.sizes, self.classes, self.baseline, tile, current_nodes, sums, logits
        )
        return dense_kernels.apply_softmax(logits, voxel_count)

    def to_arrays(self) -> Arrays:
        names = "nodes", "sizes", "classes", "baseline", "n_features"
        return {name: np.asarray(getattr(self, name)) for name in names}

    @classmethod
    def from_arrays(cls, arrays: dict[str, Any]) -> Self:
        """Restore the trees from the output of `to_arrays`."""
        return cls(**arrays)

    @classmethod
    def from_booster(cls, booster: Any) -> Self:
        """Convert a fitted `HistGradientBoostingClassifier`. This reads its private attributes."""
        trees = [tree.nodes for iteration in booster._predictors for tree in iteration]
        sklearn_nodes = np.concatenate(trees)
        nodes = np.zeros(len(sklearn_nodes), NODE_DTYPE)
        nodes["feature"] = sklearn_nodes["feature_idx"]
        nodes["nan_goes_left"] = sklearn_nodes["missing_go_to_left"]
        for name in "left", "right", "value":
            nodes[name] = sklearn_nodes[name]
        # A float64 threshold that is rounded down splits float32 values exactly as before.
        thresholds = sklearn_nodes["num_threshold"]
        rounded = thresholds.astype(np.float32)
        nodes["threshold"] = np.where(rounded > thresholds, np.nextafter(rounded, -np.inf), rounded)

        baseline = booster._baseline_prediction.ravel()
        classes = np.arange(len(trees)) % len(baseline)
        if len(baseline) == 1:  # the logistic function of d is the softmax of (0, d)
            baseline, classes = np.append(0, baseline), classes + 1
        return cls(nodes, np.array([len(tree) for tree in trees]), classes, baseline, booster.n_features_in_)


@compile_kernel()
def _compute_logits(
    features: np.ndarray,
    nodes: np.ndarray,
    sizes: np.ndarray,
    classes: np.ndarray,
    baseline: np.ndarray,
    tile: np.ndarray,
    current_nodes: np.ndarray,
    sums: np.ndarray,
    logits: np.ndarray,
) -> None:
    """Fill `logits`. `tile`, `current_nodes` and `sums` are buffers with `TILE_VOXELS` columns."""
    for start in range(0, features.shape[1], TILE_VOXELS):
        voxel_count = min(TILE_VOXELS, features.shape[1] - start)
        for row in range(len(features)):
            for voxel in range(voxel_count):
                tile[row, voxel] = features[row, np.uintp(start + voxel)]
        for row in range(len(baseline)):
            sums[row, :] = baseline[row]
        root = 0
        for tree in range(len(sizes)):
            current_nodes[:] = 0
            for index in range(sizes[tree]):  # parents precede their children
                node = nodes[root + index]
                feature, threshold, left, right = node.feature, node.threshold, node.left, node.right
                node_index, nan_goes_left = np.uint32(index), node.nan_goes_left
                if left == 0:
                    continue
                for voxel in range(TILE_VOXELS):
                    value, current_node = tile[feature, voxel], current_nodes[voxel]
                    goes_left = not value > threshold if nan_goes_left else value <= threshold
                    child = left if goes_left else right
                    current_nodes[voxel] = child if current_node == node_index else current_node
            class_index = np.uintp(classes[tree])
            for voxel in range(voxel_count):
                sums[class_index, voxel] += nodes[np.uintp(root) + current_nodes[voxel]].value
            root += sizes[tree]
        for row in range(len(baseline)):
            for voxel in range(voxel_count):
                logits[row, start + voxel] = sums[row, voxel]
