"""Floating-point tolerances that several numerical modules share.

A tolerance that belongs to one algorithm is defined in that algorithm's module.
"""

# The largest KKT residual of a certified fit, relative to the norm of the centered response.
KKT_TOLERANCE = 1e-7
# A solver may stop at this residual, which leaves a margin for the certificate's recomputation.
SAFE_KKT_TOLERANCE = 3e-8
# A smaller relative difference between the objectives of two fits is solver error.
OBJECTIVE_RTOL = 1e-9

# The minimum rounding error of a residual, if the centered response has norm one.
RESIDUAL_ATOL = 1e-14
# The rounding error of a sum, relative to the magnitude of its terms: about 500 epsilons.
CANCELLATION_RTOL = 1e-13
# A smaller relative pivot or eigenvalue of a Gram matrix means linear dependence.
DEPENDENCE_RTOL = 1e-13
# A smaller relative singular value or QR pivot of a matrix of columns means linear dependence.
RANK_RTOL = 1e-10
