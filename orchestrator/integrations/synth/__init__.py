"""synth-ai's task apps and hosted environments, and a server for its protocol."""
