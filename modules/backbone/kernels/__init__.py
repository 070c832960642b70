"""Fast paths: faster or leaner versions of PEFT's and transformers' layers, which give the plain ones' results.

GLASSFIT_FAST_PATHS=0 in the environment turns all of them off. See `switch`.
"""
