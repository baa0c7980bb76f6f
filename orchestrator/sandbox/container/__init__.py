"""The `container` backend: one podman, Docker or Apptainer container for each sandbox."""
