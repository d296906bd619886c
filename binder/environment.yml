# postBuild installs the rest with pip, whose own torch would bring gigabytes of CUDA.
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pytorch-cpu=2.13
  - nodejs=22  # builds the JupyterLab extension
  - pip
