"""Connected components of a chunked mask, with 6-connectivity."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

ChunkIndex = tuple[int, ...]


def label_components(mask: np.ndarray) -> tuple[np.ndarray, int]:
    """Return the component labels of `mask` (0 for background), and the number of components."""
    from scipy import ndimage

    return ndimage.label(mask)


@dataclass(frozen=True)
class ChunkComponents:
    """The connected components of one chunk.

    Attributes
    ----------
    sizes : ndarray of int
        Voxel count of each component, in the order of the labels from `label_components`.
    faces : list of ndarray
        For each axis, the labels on the chunk's first and last face, stacked along a leading axis.
    """

    sizes: np.ndarray
    faces: list[np.ndarray]

    @classmethod
    def from_mask(cls, mask: np.ndarray) -> Self:
        """Label the 3D boolean `mask` of one chunk."""
        labels, component_count = label_components(mask)
        sizes = np.bincount(labels[mask], minlength=component_count + 1)[1:]
        label_dtype = np.min_scalar_type(component_count)
        faces = [labels.take([0, -1], axis).swapaxes(0, axis).astype(label_dtype) for axis in range(3)]
        return cls(sizes, faces)


def merge_chunk_components(
    chunks: Mapping[ChunkIndex, ChunkComponents],
) -> tuple[dict[ChunkIndex, np.ndarray], np.ndarray]:
    """Merge the components that touch across chunk faces.

    Parameters
    ----------
    chunks : mapping of ChunkIndex to ChunkComponents
        Components of each chunk, by its position in the grid of chunks.

    Returns
    -------
    merged_indices : dict of ChunkIndex to ndarray
        For each chunk, the index of the merged component to which each of its components belongs.
    sizes : ndarray
        Voxel count of each merged component.
    """
    from scipy.sparse import coo_array, csgraph

    # Each component of each chunk is a node of a graph, with an edge where two components touch.
    node_offsets = np.cumsum([0, *(len(components.sizes) for components in chunks.values())])
    first_nodes = dict(zip(chunks, node_offsets[:-1], strict=True))
    edge_lists = [np.empty((2, 0), int)]
    for index, components in chunks.items():
        for axis in range(3):
            next_index = (*index[:axis], index[axis] + 1, *index[axis + 1 :])
            if next_index not in chunks:
                continue
            last_face = components.faces[axis][1].astype(int)
            next_face = chunks[next_index].faces[axis][0].astype(int)
            is_touching = (last_face > 0) & (next_face > 0)
            nodes = last_face[is_touching] + first_nodes[index] - 1
            next_nodes = next_face[is_touching] + first_nodes[next_index] - 1
            edge_lists.append(np.unique([nodes, next_nodes], axis=1))
    edges, node_count = np.hstack(edge_lists), node_offsets[-1]
    graph = coo_array((np.ones(edges.shape[1]), tuple(edges)), shape=(node_count, node_count))
    _, merged_indices = csgraph.connected_components(graph, directed=False)
    node_sizes = np.concatenate([components.sizes for components in chunks.values()])
    indices_by_chunk = dict(zip(chunks, np.split(merged_indices, node_offsets[1:-1]), strict=True))
    return indices_by_chunk, np.bincount(merged_indices, node_sizes)
