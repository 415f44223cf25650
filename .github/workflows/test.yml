name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        include:
          - {os: ubuntu-latest, python: "3.15", command: .ci/run}
          - {os: ubuntu-24.04-arm, python: "3.15", command: .ci/run}
          - {os: ubuntu-latest, python: "3.13", command: make test-ipex}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }}
      - run: ${{ matrix.command }}
