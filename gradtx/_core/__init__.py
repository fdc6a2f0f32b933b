"""Transforms, chains, and the engine that runs rules. Imports nothing else from gradtx."""
