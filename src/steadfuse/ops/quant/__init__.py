"""FP8 and MXFP8: recipes, casts, and the layouts of scales."""
