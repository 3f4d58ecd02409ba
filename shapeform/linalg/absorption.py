"""Eliminate grouped effects exactly, by a Schur complement, without dense dummies.

The factor with the most levels has a diagonal Gram matrix, so group means eliminate it. The Schur
complement of the other factors is dense and is factored once, by pivoted Cholesky. Alternating
projections stop at a tolerance, which is too inexact for the KKT check. Random effects add a ridge
to the diagonal, as in Henderson's mixed model equations. With random slopes the largest Gram matrix
is block diagonal, and a small Cholesky factor for each level whitens it.

With one factor whose codes are 0, 0, 1, 1, the vector 1, 3, 5, 9 has the effects 2 and 7, and the
residuals -1, 1, -2, 2. A ridge of 2 halves the effects.
"""

from functools import cached_property
from itertools import combinations, product

import numpy as np
from scipy import linalg, sparse
from scipy.linalg import lapack

from shapeform.arrays import Array, Matrix, hstack_blocks, to_dense
from shapeform.errors import SolveError
from shapeform.linalg.design_matrix import DesignMatrix, as_design_matrix, iter_chunks
from shapeform.linalg.factor_codes import FactorCodes, multiply_levels
from shapeform.linalg.factorizations import factor_independent_columns

_PIVOT_RTOL = 1e-11  # a level with a smaller relative pivot is redundant
_MAX_DENSE_RATIO = 4  # up to this many entries per observation, a cross table is dense


class CrossTables:
    """The weighted dummies of ``effects`` and their Gram matrix by blocks, without any ridge.

    ``large`` spans the variables of the ``largest`` block of factors and ``rest`` lists the others.
    ``cross`` is the table between them, and ``pairs`` has the tables between two smaller factors.
    ``grams`` ``(level_count, width, width)`` are those of the largest block, if it has slopes.
    """

    def __init__(self, effects: FactorCodes, sqrt_w: Array) -> None:
        weights, csr, counts = sqrt_w**2, effects.indicators, effects.level_counts
        values = effects.values

        def tabulate(first: int, second: int) -> Matrix:
            codes = effects.codes[:, first], effects.codes[:, second]
            products = weights if values is None else weights * values[:, first] * values[:, second]
            table = sparse.coo_array((products, codes), (counts[first], counts[second]))
            is_dense = counts[first] * counts[second] <= _MAX_DENSE_RATIO * len(weights)
            return table.toarray() if is_dense else table.tocsr()

        data = np.repeat(sqrt_w, len(counts)) * csr.data
        self.dummies = sparse.csr_array((data, csr.indices, csr.indptr), csr.shape)
        self.weight_sums = weights @ (csr if values is None else csr.power(2))
        self.largest = max(effects.blocks, key=lambda block: np.sum(counts[block]))
        self.large = effects.get_variables(self.largest)
        self.rest = np.delete(np.arange(sum(counts)), self.large)
        members = range(len(counts))[self.largest]
        self.grams = effects.compute_block_grams(self.largest, weights) if members[1:] else None
        others = [factor for factor in range(len(counts)) if factor not in members]
        parts = [np.zeros((0, sum(counts[self.largest])))]
        for other in others:
            tables = [tabulate(other, member) for member in members]
            parts.append(hstack_blocks(tables) if members[1:] else tables[0])
        if any(map(sparse.issparse, parts)):
            self.cross = sparse.vstack([sparse.csr_array(part) for part in parts], format="csr")
        else:
            self.cross = np.vstack(parts)
        starts = np.cumsum([0, *(counts[k] for k in others)])
        spans = dict(zip(others, map(slice, starts, starts[1:])))
        self.pairs = [(spans[j], spans[k], tabulate(j, k)) for j, k in combinations(others, 2)]

    def compute_whitening(self, norms: Array) -> Array | None:
        """Return each level's inverse lower Cholesky factor ``(level_count, width, width)`` of
        ``grams``, scaled by ``norms`` to a unit diagonal that includes the ridge.
        """
        if self.grams is None:
            return None
        width = self.grams.shape[1]
        scales = norms[self.large].reshape(width, -1).T
        correlations = self.grams / scales[:, :, None] / scales[:, None]
        correlations[:, range(width), range(width)] = 1
        try:
            return np.tril(np.linalg.inv(np.linalg.cholesky(correlations)))
        except np.linalg.LinAlgError:
            raise SolveError(
                "the Hessian of a level's random slopes is singular to rounding error, as when they "
                "nearly separate the response; remove a slope"
            ) from None

    def compute_schur(self, norms: Array, whitening: Array | None) -> tuple[Array, Matrix]:
        """Return the Schur complement minus the identity, and ``cross``, for dummies that are
        divided by ``norms`` ``(level_count,)`` and, in the largest block, whitened.
        """
        scales = 1 / norms[self.rest]
        cross = _scale_rows(self.cross, scales)
        if not isinstance(cross, np.ndarray):
            cross.data /= norms[self.large][cross.indices]
        else:
            cross /= norms[self.large]
        cross = multiply_levels(whitening, cross.T).T
        schur = to_dense(cross @ cross.T)
        schur *= -1
        for first, second, table in self.pairs:
            schur[first, second] += to_dense(table) * scales[first, None] * scales[second]
            schur[second, first] = schur[first, second].T
        return schur, cross


class Absorption:
    """``dummies`` has one column per level, times ``sqrt_weights`` and scaled to norm one.

    A ``ridge`` per level shrinks the effects and counts toward that norm. The *sums* of columns are
    their products ``(level_count, k)`` with ``dummies``. Given the ``tables`` of ``effects``, the
    factorization for a new ridge needs no pass over the rows.
    """

    def __init__(
        self,
        effects: FactorCodes,
        sqrt_w: Array,
        ridge: Array | float = 0.0,
        tables: CrossTables | None = None,
    ) -> None:
        self._tables = tables = tables or CrossTables(effects, sqrt_w)
        self.effects, self.sqrt_weights = effects, sqrt_w
        self.ridge = np.full(len(tables.weight_sums), ridge)
        diagonal = tables.weight_sums + ridge
        self.norms = np.sqrt(np.where(diagonal > 0, diagonal, 1))
        self._whitening = tables.compute_whitening(self.norms)
        schur, cross = tables.compute_schur(self.norms, self._whitening)
        schur.flat[:: len(schur) + 1] += diagonal[tables.rest] > 0
        # The rounding of every row's weight adds up in the pivot of a redundant level.
        min_pivot = max(_PIVOT_RTOL, np.finfo(float).eps * len(sqrt_w))
        self._upper, kept = factor_independent_columns(schur, min_pivot)
        self._cross = cross[kept]
        self._weighted, self._large, self._small = tables.dummies, tables.large, tables.rest[kept]
        self.rank = len(kept) + int(np.count_nonzero(diagonal[self._large]))

    def compute_log_determinant(self) -> float:
        """Return the log-determinant of the independent levels' Hessian, less the ridge's."""
        pivots = np.concatenate([self.norms[self._large], self.norms[self._small]])
        log_pivots = np.log(pivots).sum() + np.log(np.abs(self._upper.diagonal())).sum()
        if self._whitening is not None:
            log_pivots -= np.log(self._whitening.diagonal(axis1=1, axis2=2)).sum()
        return float(2 * log_pivots - np.log(self.ridge[self.ridge > 0]).sum())

    def normalize_sums(self, level_sums: Matrix) -> Matrix:
        """Return the sums for ``level_sums`` ``(level_count, k)``, weighted totals by level."""
        return _scale_rows(level_sums, 1 / self.norms)

    @cached_property
    def dummies(self) -> Matrix:
        dummies = self._weighted.copy()
        dummies.data /= self.norms[dummies.indices]
        return dummies

    @cached_property
    def augmented(self) -> Matrix:
        """The unnormalized ``dummies``, then a row with ``sqrt(ridge)`` per penalized level."""
        if not self.ridge.any():
            return self._weighted
        roots = sparse.diags_array(np.sqrt(self.ridge), format="csr")[self.ridge > 0]
        return sparse.vstack([self._weighted, roots], format="csr")

    def residualize(self, vectors: Array) -> None:
        """Subtract the fitted effects from a vector, or from each row of a matrix, in place.

        Under a ridge this is an orthogonal projection only if each vector has one more entry per
        penalized level, from which ``sqrt(ridge)`` times the effect is subtracted.
        """
        is_augmented = vectors.shape[-1] > len(self.sqrt_weights)
        design = self.augmented if is_augmented else self._weighted
        vectors -= (design @ self._solve_unscaled(design.T @ vectors.T)).T

    def estimate_effects(self, values: Array) -> Array:
        """Return the effects ``(level_count,)`` of unweighted ``values``; 0 for an empty level."""
        weighted = self.sqrt_weights * values
        effects = self._solve_unscaled(weighted @ self._weighted)
        gradient = (weighted - self._weighted @ effects) @ self._weighted - self.ridge * effects
        return effects + self._solve_unscaled(gradient)  # iterative refinement

    def multiply_weighted(self, vectors: Array) -> Array:
        """Return ``dummies.T @ vectors``, for weighted ``vectors`` ``(row_count, ...)``."""
        return ((self._weighted.T @ vectors).T / self.norms).T

    def compute_cross_product(self, columns: Matrix | DesignMatrix) -> Matrix:
        """Return the products of ``dummies`` with unweighted ``columns`` ``(row_count, k)``."""
        totals = as_design_matrix(columns).compute_cross_product(self._weighted, self.sqrt_weights)
        return self.normalize_sums(totals)

    def compute_explained_gram(self, sums: Matrix) -> Array:
        """Return the explained part ``(k, k)`` of the Gram matrix of columns with ``sums``."""
        large = self._whiten(sums[self._large])
        gram = to_dense(as_design_matrix(large).compute_gram(np.ones(large.shape[0])))
        if not len(self._small):
            return gram
        rhs = to_dense(sums[self._small] - self._cross @ large)
        half = linalg.solve_triangular(self._upper, rhs, trans="T", check_finite=False)
        return np.asarray(gram + half.T @ half)

    def solve_normal_equations(self, sums: Array) -> Array:
        """Return the coefficients of ``dummies`` for the right-hand side ``sums`` ``(level_count,
        ...)``.
        """
        coef, large = np.zeros(sums.shape), self._whiten(sums[self._large])
        if len(self._small):
            rhs = sums[self._small] - self._cross @ large
            coef[self._small] = linalg.cho_solve((self._upper, False), rhs, check_finite=False)
        coef[self._large] = self._whiten(large - self._cross.T @ coef[self._small], transpose=True)
        return coef

    def compute_variances(self, sums: Matrix, covariance_factor: Array) -> Array:
        """Return the effects' variances ``(level_count,)``, relative to the noise, in a joint fit
        with ``k`` columns that have ``sums`` and the ``covariance_factor`` ``(k, any)``.
        """
        variances, coupling, factor = self._invert_jointly(sums, covariance_factor)
        variances[self._large] += as_design_matrix(coupling).compute_squared_row_norms(factor)
        return variances / self.norms**2

    def compute_covariances(self, sums: Matrix, covariance_factor: Array, block: slice) -> Array:
        """Return each level's covariance ``(level_count, width, width)`` of the effects of the
        factors ``block``. The other parameters are as in ``compute_variances``.
        """
        _, coupling, factor = self._invert_jointly(sums, covariance_factor)
        indices = np.arange(len(self.norms))[self.effects.get_variables(block)]
        indices = indices.reshape(block.stop - block.start, -1).T
        covariances = np.zeros((*indices.shape, indices.shape[1]))
        if block == self._tables.largest:
            rows, whitening = indices - self._large.start, self._whitening
            covariances += 1 if whitening is None else whitening.swapaxes(1, 2) @ whitening
        else:
            rows, count = indices, len(self._small)
            selection = np.ones(count), (self._small, np.arange(count))
            coupling = sparse.csr_array(selection, (len(self.norms), len(factor)))
        coupling = sparse.csr_array(coupling) if sparse.issparse(coupling) else coupling
        for chunk in iter_chunks(len(rows), rows.shape[1] * factor.shape[1]):
            loadings = (coupling[rows[chunk].ravel()] @ factor).reshape(*rows[chunk].shape, -1)
            covariances[chunk] += loadings @ loadings.swapaxes(1, 2)
        return covariances / self.norms[indices][:, :, None] / self.norms[indices][:, None]

    def compute_traces(self, sums: Matrix, covariance_factor: Array) -> Array:
        """Return each factor's edf, the trace of its block of the influence matrix.

        The parameters are as in ``compute_variances``, which costs more if ``sums`` is sparse.
        """
        variances, coupling, factor = self._invert_jointly(sums, covariance_factor)
        fractions = self.ridge / self.norms**2
        traces = np.add.reduceat(1 - fractions * variances, self.effects.offsets[:-1])
        if fractions[self._large].any():
            factors, covariance = range(len(traces))[self._tables.largest], factor @ factor.T
            coupling = sparse.csr_array(coupling) if sparse.issparse(coupling) else coupling
            for index, rows in zip(factors, np.split(np.arange(coupling.shape[0]), len(factors))):
                part = as_design_matrix(coupling[rows] if factors[1:] else coupling)
                gram = to_dense(part.compute_gram(fractions[self._large][rows]))
                traces[index] -= np.vdot(gram, covariance)
        return traces

    def _invert_jointly(self, sums: Matrix, factor: Array) -> tuple[Array, Matrix, Array]:
        """Extend the covariance ``factor`` of the columns to the smaller factors' levels.

        Return the variances of the coefficients of ``dummies``, the largest factor's ``coupling``
        with the extended variables, and the extended ``factor``. That factor's variances still lack
        the squared row norms of ``coupling @ factor``.
        """
        variances, count = np.ones(len(self.norms)), len(self._small)
        coupling = self._whiten(sums[self._large])
        if self._whitening is not None:
            variances[self._large] = (self._whitening**2).sum(axis=1).T.ravel()
        if count:
            inverse = lapack.dtrtri(self._upper)[0]
            rhs = to_dense(sums[self._small] - self._cross @ coupling) @ factor
            top = np.hstack([inverse, -inverse @ (inverse.T @ rhs)])
            variances[self._small] = np.einsum("ij,ij->i", top, top)
            factor = np.vstack([top, np.hstack([np.zeros((len(factor), count)), factor])])
            coupling = hstack_blocks([self._cross.T, coupling])
        return variances, self._whiten(coupling, transpose=True), factor

    @cached_property
    def unit_leverage(self) -> Array:
        """``(row_count,)``: the diagonal of the effects' hat matrix, divided by each row's weight.

        By block inversion it is ``a @ a + r @ inv(schur) @ r``. Here ``a`` has the row's whitened
        entries for the largest block, and ``r`` its other entries less their projection on it.
        """
        largest, values = self._tables.largest, self.effects.get_values()
        levels = self._weighted.indices.reshape(len(self.sqrt_weights), -1)
        codes = self.effects.codes[:, largest.start]
        large_entries = (values[:, largest] / self.norms[levels[:, largest]]).T
        if self._whitening is not None:
            by_factor = self._whitening.swapaxes(0, 1)
            large_entries = np.array(
                [np.einsum("ij,ji->i", w[codes], large_entries) for w in by_factor]
            )
        leverage, small_count = (large_entries**2).sum(axis=0), len(self._small)
        if not small_count:
            return leverage
        inverse = linalg.cho_solve((self._upper, False), np.eye(small_count), overwrite_b=True)
        # A redundant level has the entry zero, so its index is arbitrary.
        index_of_level, entry_of_level = np.zeros(len(self.norms), int), np.zeros(len(self.norms))
        index_of_level[self._small] = np.arange(small_count)
        entry_of_level[self._small] = 1 / self.norms[self._small]
        small_levels = np.delete(levels, largest, axis=1).T
        indices, entries = index_of_level[small_levels], entry_of_level[small_levels]
        entries *= np.delete(values, largest, axis=1).T
        for first, second in product(range(len(indices)), repeat=2):
            leverage += entries[first] * entries[second] * inverse[indices[first], indices[second]]

        # Chunks of the largest factor's levels bound the size of the dense product.
        large_count = self.effects.level_counts[largest.start]
        order = np.argsort(codes, kind="stable")
        row_starts = np.append(0, np.cumsum(np.bincount(codes, minlength=large_count)))
        cross = sparse.csr_array(self._cross.T) if sparse.issparse(self._cross) else self._cross.T
        for chunk in iter_chunks(large_count, small_count):
            start, stop, _ = chunk.indices(large_count)
            rows = order[row_starts[start] : row_starts[stop]]
            starts = range(0, cross.shape[0], large_count)
            parts = [cross[offset + start : offset + stop] for offset in starts]
            local_codes, weights = codes[rows] - start, large_entries[:, rows]
            for part, weight in zip(parts, weights):
                solved = part @ inverse
                products = np.array([(other * solved).sum(axis=1)[local_codes] for other in parts])
                mixed = (entries[:, rows] * solved[local_codes, indices[:, rows]]).sum(axis=0)
                leverage[rows] += weight * ((weights * products).sum(axis=0) - 2 * mixed)
        return leverage

    def _whiten(self, sums: Matrix, transpose: bool = False) -> Matrix:
        """Apply the whitening, or its transpose, to the largest block's ``sums``."""
        if self._whitening is None:
            return sums
        return multiply_levels(
            self._whitening.swapaxes(1, 2) if transpose else self._whitening, sums
        )

    def _solve_unscaled(self, level_sums: Array) -> Array:
        """Return the effects for the weighted totals ``level_sums`` ``(level_count, ...)``."""
        return (self.solve_normal_equations((level_sums.T / self.norms).T).T / self.norms).T


def _scale_rows(matrix: Matrix, scales: Array) -> Matrix:
    """Return ``diag(scales) @ matrix``, in CSR format if ``matrix`` is sparse."""
    if not sparse.issparse(matrix):
        return matrix * scales[:, None]
    csr = sparse.csr_array(matrix)
    data = csr.data * np.repeat(scales, np.diff(csr.indptr))
    return sparse.csr_array((data, csr.indices, csr.indptr), csr.shape)
