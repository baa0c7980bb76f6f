- id: rlrun-validate
  name: rlrun validate
  description: Check rlrun configs and templates, with the files that they extend and their data.
  language: python
  entry: rlrun validate
  args: ["."]
  # A change to a base file, a data file or a reward function can break a config that is not
  # in the commit, and so can a deletion.
  pass_filenames: false
  always_run: true
