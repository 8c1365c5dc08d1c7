"""Symmetric eigensolvers, written against the Array API. They know nothing of PCA.

Sets of vectors are rows. An iterative solver misses an eigenvalue that is larger than one that it
returns with a probability below `MISS_PROBABILITY`, over its pseudo-random start vectors.
"""
