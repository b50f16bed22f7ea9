"""The peers: their installs, their settings, and the programs that run inside their environments."""
