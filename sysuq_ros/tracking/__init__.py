"""Multi-object tracking with four existence tests, the zones' advisory and the onboard risk estimate."""
