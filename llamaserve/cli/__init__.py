"""The llamaserve command."""
