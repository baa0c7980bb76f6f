name: Validate configs
on: [push, pull_request]
permissions:
  contents: read
jobs:
  validate:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      # Set the repository variable RLRUN_SOURCE to a git URL or a wheel, as pip takes it.
      # Without an extra, rlrun brings no torch.
      - run: pip install "${RLRUN_SOURCE:?set the repository variable RLRUN_SOURCE}"
        env:
          RLRUN_SOURCE: ${{ vars.RLRUN_SOURCE }}
      - run: rlrun validate --strict --format github configs
