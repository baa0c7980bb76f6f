"""Other people's systems, and the games. The core reaches them only through the registry."""
