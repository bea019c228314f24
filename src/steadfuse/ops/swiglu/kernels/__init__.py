"""The Triton code of the gated activation."""
