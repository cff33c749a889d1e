"""Find the recordings and stills that depend on one another. `evaluation/evidence.py` turns them into units."""
