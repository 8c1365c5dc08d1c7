"""Orthonormal sets of row vectors."""

from .._backends import Array, Backend
from .._dtypes import get_dtype_name

# Entries whose magnitudes differ by less than this, relatively, are tied for the sign rule.
_SIGN_TIE_RTOL = 1e-4
# Added to the diagonal of a float64 Gram matrix, relatively, it outweighs the rounding errors.
_CHOLESKY_SHIFT = 1e-13


def generate_start_vectors(backend: Backend, n_vectors: int, size: int, seed: int = 0) -> Array:
    """Pseudo-random float64 values, uniform on (−½, ½), and the same on every backend."""
    xp = backend.xp
    counter = xp.arange(1, n_vectors * size + 1, dtype=xp.float64, device=backend.device)
    # The fractional part of a fast chirp takes only products, which round alike everywhere.
    phase = counter * (0.7548776662466927 + 0.1234567 * (seed % 1009))
    phase = (phase - xp.floor(phase)) * 9973.0 + 101.0
    phase = phase * phase
    return xp.reshape(phase - xp.round(phase), (n_vectors, size))


def project_out(vectors: Array, basis: Array | None) -> Array:
    """The parts of `vectors` that are orthogonal to an orthonormal basis."""
    return vectors if basis is None else vectors - (vectors @ basis.T) @ basis


def compute_inner_products(backend: Backend, vectors: Array) -> Array:
    """`vectors @ vectors.T` in float64."""
    vectors = backend.float64_backend.asarray(vectors, "float64")
    return vectors @ vectors.T


def orthonormalize_cholesky(
    backend: Backend, vectors: Array, products: Array | None = None, *, shift: bool = False
) -> Array:
    """Cholesky QR: removes the earlier vectors from each. `products` are their inner products.

    The result is orthonormal to roundoff times the squared condition number. With `shift` it also
    takes dependent vectors, and divides their condition number by about 3e6.
    """
    if vectors.shape[0] == 0:
        return vectors
    products = compute_inner_products(backend, vectors) if products is None else products
    if shift:
        xp, device = backend.float64_backend.xp, backend.float64_backend.device
        identity = xp.eye(products.shape[0], dtype=xp.float64, device=device)
        min_square = 1e-60 if get_dtype_name(vectors) == "float32" else 1e-290
        products = products + identity * (_CHOLESKY_SHIFT * products + min_square)
    return backend.solve_cholesky_factor(products, vectors)


def orthonormalize_against(
    backend: Backend,
    vectors: Array,
    basis: Array | None,
    noise: Array,
    products: Array | None = None,
) -> Array:
    """An orthonormal basis of `vectors`, made orthogonal to `basis`.

    Where the vectors are nearly dependent, a round amplifies their rounding errors, which the next
    round projects out again. `noise`, of the size of those errors, replaces a vector that vanishes.
    """
    xp = backend.float64_backend.xp
    for _ in range(3):
        vectors = orthonormalize_cholesky(backend, vectors, products, shift=True)
        vectors = project_out(vectors + noise, basis)
        products = compute_inner_products(backend, vectors)
        # By Gershgorin's theorem, the eigenvalues of the products are then above ½.
        margins = 2 * xp.linalg.diagonal(products) - xp.sum(abs(products), axis=1)
        if backend.tuning.is_synchronous and xp.all(margins > 0.5):
            break
    return orthonormalize_cholesky(backend, vectors, products)


def complete_basis(backend: Backend, basis: Array, count: int) -> Array:
    """`basis` and further orthonormal vectors, `count` in all, that depend only on its span."""
    xp, (rank, size) = backend.xp, basis.shape
    if count - rank <= rank:
        extra = generate_start_vectors(backend, count - rank, size)
        for _ in range(2):
            extra = xp.linalg.qr(project_out(extra, basis).T)[0].T
        return xp.concat([basis, extra])
    # These are rows of the block reflector that maps the first coordinate axes to the span, which
    # costs only `rank` operations an entry. The polar factor rotates the basis so that its first
    # columns are nearly positive definite; the random term makes that unique.
    identity = xp.eye(rank, dtype=xp.float64, device=backend.device)
    perturbation = basis @ generate_start_vectors(backend, rank, size).T / (3 * rank + 1) ** 0.5
    left, _, right = xp.linalg.svd(basis[:, :rank] + perturbation / 4) if rank else (identity,) * 3
    rotated = (left @ right).T @ basis
    reflected = xp.concat([rotated[:, :rank] + identity, rotated[:, rank:]], axis=1)
    result = xp.eye(count, size, dtype=xp.float64, device=backend.device)
    if rank:
        coefficients = xp.linalg.solve(reflected[:, :rank], rotated[:, :count])
        result -= coefficients.T @ reflected
    return backend.set_rows(result, 0, basis)


def normalize_signs(backend: Backend, vectors: Array) -> Array:
    """Make each vector's largest entry positive. The first entry wins a near-tie."""
    xp, magnitudes = backend.xp, abs(vectors)
    thresholds = (1 - _SIGN_TIE_RTOL) * xp.max(magnitudes, axis=1, keepdims=True)
    indices = xp.argmax(xp.minimum(magnitudes, thresholds), axis=1, keepdims=True)
    return vectors * xp.sign(backend.take_from_rows(vectors, indices))
