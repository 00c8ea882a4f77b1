name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  ci:
    runs-on: ubuntu-latest
    # .ci/run installs Debian's packages and starts a Slurm of its own, both as root.
    container:
      image: python:3.11-bookworm
      options: --privileged  # for the network namespaces of the torchrun tests
    timeout-minutes: 120
    env:
      PIP_NO_CACHE_DIR: "1"  # it would keep a second copy of torch's wheels, on a disk of 14 GB
    steps:
      - uses: actions/checkout@v4
      - run: .ci/run
