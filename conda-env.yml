# micromamba create -f conda-env.yml, then in the environment: pip install --no-deps -e .
# For a GPU, see docs/gpu.md.
name: eigenspan
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11
  - pip
  - array-api-compat>=1.12
  - narwhals>=2.23
  - numpy>=2.1
  - psutil>=6
  - safetensors>=0.5
  - scikit-learn>=1.6.1
  - scipy>=1.16
  - threadpoolctl>=3.5
  - tqdm>=4.66
  - typing_extensions>=4.5
  # The extras.
  - pytorch-cpu>=2.9
  - dask-core
  - distributed
  - matplotlib-base
  - ml_dtypes
  - anndata>=0.12
  - xarray>=2025.1
  - chardet>=7.4.3
  - pyarrow>=18
  - python-calamine>=0.6.1
  - xopen>=2.1
  # For the tests.
  - array-api-strict
  - h5py
  - hypothesis
  - netcdf4
  - openpyxl
  - pandas
  - polars
  - pytest
  - pytest-xdist
  - zarr
