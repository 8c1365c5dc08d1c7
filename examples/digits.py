"""PCA of scikit-learn's bundled handwritten digits (UCI; Alpaydin and Kaynak, 1998)."""

from sklearn.datasets import load_digits

from eigenspan import PCA

X = load_digits().data
pca = PCA(0.9).fit(X)
print(f"{pca.n_components_} of {X.shape[1]} directions hold 90% of the variance.")
print(pca.truncate(5).summary())
