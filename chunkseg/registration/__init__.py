"""Linear and deformable registration of volumes and slices.

A resulting transform maps world points of the fixed images to world points of the moving image. The fixed
side may be several images in one space, such as three orthogonal slices, each with its own intensity scale.
Two slices are registered within their planes. NaN voxels and points outside an image are unknown, and are
excluded from every metric. Samples are drawn with a fixed seed, so results are reproducible.

Notes
-----
**Pyramid and samples** (`pyramid`, `image_pair`). Each image is binned to about 8, 4 and 2 mm, smoothed, and
scaled to [0, 1] between robust percentiles. The images are compared at a few thousand points that are spread
evenly over the fixed foreground and jittered within their cells, so that no transform gains by aligning the
two voxel grids. The moving image is interpolated linearly, with its analytic gradient (`interpolation`).

**Metrics** (`metrics`). Normalised mutual information (Studholme et al.), with a quadratic B-spline Parzen
window on the moving intensities, or Pearson correlation. Both have analytic derivatives.

**Linear registration** (`linear`, `level`, `parameterisation`):

1. Without an initial transform, align the centroids of the two cranial vaults, and score a grid of rotations,
   translations and scales at 8 mm, on locally normalised contrast. A pose's score is its similarity above
   chance times the square root of its overlap.
2. Refine the best distinct poses at 8 mm, and the best of those, with the headers' own pose, at 4 mm.
3. Restart from rotations of the best pose by ±16° until that gains little: a head is nearly spherical, so
   rotations have local optima.
4. Refine the result at 2 mm, with 40,000 samples.

An initial transform replaces steps 1 to 3: it is refined at 4 mm, both directly and after refinement at 8 mm,
and the better result is kept. The parameters are a translation, a Cayley rotation and a symmetric strain. A
quadratic prior on the strain determines scales and shears that the images do not constrain.

**Deformable registration** (`deformable`, `dct_basis`, `displacement_field`). A displacement field on 6 mm
nodes is added to a given matrix. It is a sum of low-frequency cosines (Ashburner and Friston), whose shortest
wavelength falls from 48 to 30 to 20 mm over the three levels. The cost is the negative correlation of the
locally normalised images, plus `stiffness` times two penalties: bending energy, which is diagonal in this
basis, and Σ (J − 1)² / J over the cells' Jacobian determinants J. A step that folds a cell is rejected, and
the final field is scaled down until J is at least 0.1 at every corner of every cell.

**Optimiser** (`optimiser`). Both use preconditioned L-BFGS that evaluates only gradients, with steps bounded
in mm, because the similarity is discontinuous where samples enter or leave the overlap.
"""

from chunkseg.registration.deformable import register_deformable
from chunkseg.registration.image_pair import RegistrationResult, compute_similarity
from chunkseg.registration.linear import register_linear

__all__ = ["RegistrationResult", "compute_similarity", "register_deformable", "register_linear"]
