"""Clears away what killed runs left of their launches."""

from spendgate.gateway.launch.codex import hand_back
from spendgate.gateway.launch.folder import sweep

sweep(hand_back)
