# Uses the rlrun that is installed. `pre-commit install` turns it on.
repos:
  - repo: local
    hooks:
      - id: rlrun-validate
        name: rlrun validate
        language: system
        entry: rlrun validate --strict configs
        pass_filenames: false
        always_run: true
