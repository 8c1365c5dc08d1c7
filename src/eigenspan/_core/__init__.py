"""PCA, written once against the Array API.

Y denotes the centered and scaled data. Sets of vectors are rows. Arrays are float64, except for
blocks of data. Those with one entry per component are on the host; those with one entry per
column, and matrices, are wherever `Backend.for_vector` and `Backend.for_matrix` put them.
"""
